"""Credentials for buckets: looked up once a host, handed to its workers, and renewed by each at a time of its own."""

import datetime
import json
import os
import random
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxinput.errors import ConfigError, StorageError

# Google's servers give the same token until about four minutes before its end, so asking earlier gains nothing.
_RENEWAL_SECONDS = (30, 210)
_AWS_SECONDS = 600  # botocore's temporary credentials last at least this long when it gives them out.
_REJECTED = ("invalid_grant", "invalid_client", "unauthorized_client", "do not contain the necessary fields")


class Grant(NamedTuple):
    """What signs requests. Without `secret` they are anonymous."""

    secret: Mapping[str, str | None] | None = None
    expires: float | None = None
    settings: Mapping[str, str] = {}  # The project, region or endpoint that came with the credentials.
    renewable: bool = False  # Whether another look-up could give other credentials.


class Credentials:
    """The current `Grant` of a cloud, "gs" or "s3". Thread-safe. A pickled copy starts with this one's grant."""

    def __init__(self, cloud: str, options: Mapping[str, Any], grant: Grant | None = None) -> None:
        self._cloud, self._options, self._lock = cloud, options, threading.Lock()
        self._grant, self._renew_at = grant, _renewal_time(grant)

    def __reduce__(self) -> tuple[Any, ...]:
        return Credentials, (self._cloud, self._options, self._grant)

    def current(self) -> Grant:
        """Raises `StorageError` or `ConfigError` if asking again cannot help."""
        with self._lock:
            if self._grant is None or time.time() >= self._renew_at:
                if self._cloud == "gs":
                    grant = _google(self._options, renewing=self._grant is not None)
                else:
                    grant = _amazon(self._options)
                if grant.secret is None and self._grant is not None and self._grant.secret is not None:
                    raise ConnectionError("The credentials that were found before cannot be found now")
                self._grant, self._renew_at = grant, _renewal_time(grant)
            return self._grant

    def is_current(self, grant: Grant | None) -> bool:
        """Whether `current` would give it. It never waits."""
        return grant is not None and grant is self._grant and time.time() < self._renew_at

    def discard(self, grant: Grant) -> None:
        """Says that the server refused `grant`. Many threads that say so cause one look-up."""
        with self._lock:
            if grant is self._grant:
                self._renew_at = 0.0


def _renewal_time(grant: Grant | None) -> float:
    if grant is None or grant.expires is None:
        return float("inf")
    early, left = random.SystemRandom().uniform(*_RENEWAL_SECONDS), grant.expires - time.time()
    return grant.expires - min(early, max(left, 0) / 2)


def _google(options: Mapping[str, Any], *, renewing: bool) -> Grant:
    """`token` means what it does to gcsfs."""
    token = options.get("token")
    if token == "anon":
        return Grant()
    if isinstance(token, str) and token not in ("google_default", "cloud") and not _names_a_file(token):
        return Grant({"token": token})
    try:
        import google.auth.exceptions
        import google.auth.transport.requests
    except ImportError as error:
        raise ConfigError(
            "Google's credentials need `pip install 'jaxinput[gcs]'`. A public bucket needs only "
            "storage_options={'token': 'anon'}."
        ) from error
    try:
        credentials, project = _google_source(token, options.get("access", "full_control"))
    except google.auth.exceptions.DefaultCredentialsError as error:
        if token is None and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            return Grant(renewable=True)  # The bucket may be public.
        raise ConfigError(f"Cannot load Google's credentials: {error}") from error
    except (OSError, ValueError) as error:
        raise ConfigError(f"The `token` of storage_options is no key of Google's: {error}") from error
    try:
        if renewing or not credentials.valid:
            credentials.refresh(google.auth.transport.requests.Request())
    except google.auth.exceptions.GoogleAuthError as error:
        if any(sign in str(error) for sign in _REJECTED):
            raise StorageError(f"Google rejects the credentials: {error}. Log in again, or replace the key.") from error
        raise
    expires = credentials.expiry.replace(tzinfo=datetime.UTC).timestamp() if credentials.expiry else None
    settings = {"project": project} if project else {}
    return Grant({"token": credentials.token} if credentials.token else None, expires, settings, renewable=True)


def _names_a_file(token: str) -> bool:
    return token.endswith(".json") or os.path.exists(token)


def _google_source(token: Any, access: str) -> tuple[Any, str | None]:
    import google.auth.compute_engine
    import google.oauth2.credentials
    import google.oauth2.service_account

    scopes = [f"https://www.googleapis.com/auth/devstorage.{access}"]
    if token in (None, "google_default"):
        return google.auth.default(scopes=scopes)
    if token == "cloud":
        return google.auth.compute_engine.Credentials(), None
    if isinstance(token, str | os.PathLike):
        with open(os.path.expanduser(token), "rb") as file:
            token = json.load(file)
    if not isinstance(token, Mapping):
        return token, None
    if "private_key" in token:
        account = google.oauth2.service_account.Credentials.from_service_account_info(token, scopes=scopes)
        return account, account.project_id
    # gcsfs also takes the attributes of a credentials object, whose names start with an underscore.
    fields = {name.lstrip("_"): value for name, value in token.items()}
    return google.oauth2.credentials.Credentials.from_authorized_user_info(fields), None


def _amazon(options: Mapping[str, Any]) -> Grant:
    """`anon`, `key`, `secret`, `token` and `profile` mean what they do to s3fs."""
    if options.get("anon"):
        return Grant()
    if options.get("key") or options.get("secret"):
        if not (options.get("key") and options.get("secret")):
            raise ConfigError("storage_options has only one of `key` and `secret`. Give both, or neither.")
        return Grant(_amazon_secret(options["key"], options["secret"], options.get("token")))
    try:
        import botocore.exceptions
        import botocore.session
    except ImportError as error:
        raise ConfigError(
            "Finding AWS credentials needs `pip install 'jaxinput[s3]'`. Or pass storage_options with `key` and "
            "`secret`, or {'anon': True} for a public bucket."
        ) from error
    try:
        session = botocore.session.Session(profile=options.get("profile"))
        found, profile = session.get_credentials(), session.get_scoped_config()
        keys = found and found.get_frozen_credentials()
    except (botocore.exceptions.ProfileNotFound, botocore.exceptions.PartialCredentialsError) as error:
        raise ConfigError(f"Cannot load the AWS credentials: {error}.") from error
    settings = {name: profile[name] for name in ("region", "endpoint_url") if name in profile}
    if keys is None:
        return Grant(settings=settings, renewable=True)
    expires = time.time() + _AWS_SECONDS if keys.token else None
    return Grant(_amazon_secret(keys.access_key, keys.secret_key, keys.token), expires, settings, renewable=True)


def _amazon_secret(key: str, secret: str, token: str | None) -> dict[str, str | None]:
    return {"access_key_id": key, "secret_access_key": secret, "token": token}
