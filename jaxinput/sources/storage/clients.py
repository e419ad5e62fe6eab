"""obstore's clients for gs:// and s3://, made from the options that gcsfs and s3fs take."""

import datetime
import os
import pathlib
import threading
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

from jaxinput.errors import ConfigError
from jaxinput.sources.storage.credentials import Grant

CLOUDS = {"gs": "gs", "gcs": "gs", "s3": "s3", "s3a": "s3"}
#: How long a connection may be silent before the request is made again.
SILENCE_SECONDS = 10.0
_UPLOAD_SILENCE_SECONDS = 300.0  # The answer to an upload comes only when all of it is sent.
_OWN_OPTIONS = {"client", "client_options", "base_url", "silence_seconds"}
_OPTIONS = {
    "gs": {"token", "project", "access", "requester_pays"},
    "s3": {"anon", "key", "secret", "token", "profile", "endpoint_url", "requester_pays", "client_kwargs"},
}
_S3_CLIENT_OPTIONS = {"endpoint_url", "region_name"}

_starting = threading.Lock()
_started_in: int | None = None  # The process that has obstore's threads.


def takes(cloud: str, options: Mapping[str, Any]) -> bool:
    """Whether obstore can stand in for fsspec with these options, in this process."""
    if options.get("client", "obstore") not in ("obstore", "fsspec"):
        raise ConfigError(f"The `client` of storage_options is {options['client']!r}. Use 'obstore' or 'fsspec'.")
    if options.get("client") == "fsspec" or options.keys() - _OPTIONS[cloud] - _OWN_OPTIONS:
        return False
    if _started_in not in (None, os.getpid()):  # A fork has left obstore's threads behind, so it would hang.
        return False
    if cloud == "s3":
        return options.get("client_kwargs", {}).keys() <= _S3_CLIENT_OPTIONS
    # Emulators of Cloud Storage have its JSON API, and obstore uses its XML API.
    emulated = "base_url" not in options and os.environ.get("STORAGE_EMULATOR_HOST", "default") != "default"
    return not emulated and options.get("token") not in ("cache", "browser")


def for_fsspec(options: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
    return {"endpoint_url": options["base_url"], **kept} if "base_url" in options else kept


def make(cloud: str, bucket: str, options: Mapping[str, Any], grant: Grant, region: str | None, writing: bool) -> Any:
    """A client that makes each request once."""
    import obstore.exceptions
    import obstore.store

    _start_threads()
    # Otherwise Cloud Storage decodes objects that are stored encoded, and sends them without a length.
    headers = {"Accept-Encoding": "gzip"}
    config: dict[str, Any] = {}
    client: dict[str, Any] = {}
    endpoint = _endpoint(cloud, options, grant)
    if cloud == "gs":
        config["base_url"] = endpoint
        if payer := options.get("requester_pays"):
            project = payer if isinstance(payer, str) else options.get("project") or grant.settings.get("project")
            if not project:
                raise ConfigError("No project is known to bill. Give its name as `requester_pays`.")
            headers["x-goog-user-project"] = project
    else:
        region = region or options.get("client_kwargs", {}).get("region_name") or _region_in_environment(grant)
        config |= {"endpoint": endpoint, "region": region, "request_payer": bool(options.get("requester_pays"))}
    if grant.secret is None:
        config["skip_signature"] = True
    try:
        if cloud == "s3" and (bundle := os.environ.get("AWS_CA_BUNDLE")):
            client["root_certificate"] = pathlib.Path(bundle).read_bytes()
        silence = float(options.get("silence_seconds", SILENCE_SECONDS))
        client |= {
            "allow_http": (endpoint or "").startswith("http://"),
            "default_headers": headers,
            "connect_timeout": datetime.timedelta(seconds=silence),
            "read_timeout": datetime.timedelta(seconds=max(silence, _UPLOAD_SILENCE_SECONDS if writing else 0)),
            "timeout": datetime.timedelta(hours=1),
        }
        store: Any = obstore.store.GCSStore if cloud == "gs" else obstore.store.S3Store
        return store(
            bucket,
            config={name: value for name, value in config.items() if value},
            client_options={**client, **options.get("client_options", {})},
            retry_config={"max_retries": 0},
            # With a provider, obstore looks for no credentials of its own, and mixes in none from the environment.
            credential_provider=lambda: {**(grant.secret or {"token": ""}), "expires_at": None},
        )
    except (obstore.exceptions.BaseError, ValueError, TypeError, OverflowError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"Cannot open {cloud}://{bucket}: {cause}. Check the URL and storage_options.") from error


def bucket_region(bucket: str, options: Mapping[str, Any], grant: Grant) -> str | None:
    """Where an S3 bucket is. S3 tells anyone that, even as it refuses them."""
    endpoint = _endpoint("s3", options, grant) or "https://s3.amazonaws.com"
    request = urllib.request.Request(f"{endpoint}/{bucket}", method="HEAD")
    try:
        answer = urllib.request.urlopen(request, timeout=SILENCE_SECONDS)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.headers.get("x-amz-bucket-region")


def _endpoint(cloud: str, options: Mapping[str, Any], grant: Grant) -> str | None:
    named = [options.get("base_url")]
    if cloud == "s3":
        named += [options.get("endpoint_url"), options.get("client_kwargs", {}).get("endpoint_url")]
        named += [os.environ.get("AWS_ENDPOINT_URL_S3"), os.environ.get("AWS_ENDPOINT_URL")]
        named += [grant.settings.get("endpoint_url")]
    endpoint = next((str(url).rstrip("/") for url in named if url), None)
    if endpoint and not endpoint.startswith(("http://", "https://")):
        raise ConfigError(f"The storage endpoint {endpoint!r} is no URL. Start it with https:// or http://.")
    return endpoint


def _region_in_environment(grant: Grant) -> str | None:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or grant.settings.get("region")


def _start_threads() -> None:
    """obstore would start a thread for every core in every worker, of which a host may have one for every core."""
    global _started_in
    import obstore.store

    with _starting:
        if _started_in is None:
            _started_in, chosen = os.getpid(), "TOKIO_WORKER_THREADS" in os.environ
            os.environ.setdefault("TOKIO_WORKER_THREADS", "1")
            try:
                obstore.store.MemoryStore().list_with_delimiter()
            finally:
                if not chosen:
                    del os.environ["TOKIO_WORKER_THREADS"]
