"""Credentials that expire, fail and are shared. Every one is made up, and issued on loopback."""

import collections
import http.server
import json
import pickle
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxinput import ConfigError, StorageError, open_source
from jaxinput.sources.storage import Storage, credentials
from tests.promises import assert_same
from tests.sources import emulator
from tests.sources.buckets import sizes, upload, write
from tests.sources.records import numbered, write_tfrecord


class _Issue(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        issuer = self.server
        status, cause = issuer.failures.pop(0) if issuer.failures else (200, None)
        issuer.count += status == 200
        token = f"token-{issuer.count}"
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
        answer = {"access_token": token, "expires_in": 3600, "Token": token, "Expiration": expiry}
        answer |= {"AccessKeyId": "made-up", "SecretAccessKey": "made-up"}
        body = json.dumps({"error": cause} if cause else answer).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST


@pytest.fixture
def issuer(monkeypatch, tmp_path):
    """The default credentials of both clouds come from this server."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    with emulator.serving(http.server.HTTPServer(("127.0.0.1", 0), _Issue)) as server:
        server.count, server.failures, url = 0, [], f"http://127.0.0.1:{server.server_port}"
        formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        server.account = {
            "type": "service_account",
            "project_id": "test",
            "client_email": "trainer@example.com",
            "private_key": rsa.generate_private_key(65537, 2048).private_bytes(*formats).decode(),
            "token_uri": url,
        }
        (tmp_path / "key.json").write_text(json.dumps(server.account))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        yield server


def token_of(headers):
    return headers.get("x-amz-security-token") or headers.get("Authorization", "").removeprefix("Bearer ")


def test_an_expired_token_is_renewed_once_for_all_threads(bucket, issuer):
    write(bucket, {"a": b"abc"})
    storage, path = Storage(bucket.endpoint), f"{bucket.root}/a"
    assert storage.read(path) == b"abc"
    bucket.rule = lambda request: bucket.expired if token_of(request.headers) == "token-1" else None
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(storage.read, [path] * 8)) == [b"abc"] * 8
    assert issuer.count == 2
    bucket.rule = lambda request: bucket.expired if token_of(request.headers) == "token-2" else None
    assert storage.stat(path).size == 3
    bucket.rule = lambda request: bucket.expired
    with pytest.raises(StorageError, match="credentials have expired or are wrong"):
        storage.read(path)


def test_workers_start_with_the_host_s_token_and_renew_it_at_different_times(bucket, issuer, monkeypatch):
    write(bucket, {"a": b"abc"})
    storage, path = Storage(bucket.endpoint), f"{bucket.root}/a"
    storage.read(path)
    workers = [pickle.loads(pickle.dumps(storage)) for _ in range(200)]
    assert workers[0].read(path) == b"abc" and issuer.count == 1
    (shared,) = storage._credentials.values()
    expires, renewed = shared.current().expires, []
    monkeypatch.setattr(credentials, "_google", lambda *_, **__: renewed.append(now) or credentials.Grant({}))
    monkeypatch.setattr(credentials, "_amazon", credentials._google)
    for now in range(int(expires) - 300, int(expires), 10):
        monkeypatch.setattr(credentials, "time", types.SimpleNamespace(time=lambda now=now: now))
        for worker in workers:
            next(iter(worker._credentials.values())).current()
    assert len(renewed) == 200 and max(collections.Counter(renewed).values()) < 50


def test_a_look_up_that_fails_is_made_again(cloud, issuer):
    write(cloud, {"a": b"abc"})
    issuer.failures += [(404, "not_now")] * 2
    assert Storage(cloud.endpoint).read("gs://bucket/a") == b"abc"
    assert token_of(cloud.downloads[-1][1]) == "token-1"


def test_credentials_that_are_not_found_at_first(cloud, issuer, monkeypatch, tmp_path):
    import google.auth

    def default(scopes):
        if next(misses, False):
            raise google.auth.exceptions.DefaultCredentialsError
        return google.oauth2.service_account.Credentials.from_service_account_info(issuer.account, scopes=scopes), None

    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.setattr(google.auth, "default", default)
    write(cloud, {"a": b"abc"})
    misses = iter([True] * 9)
    assert Storage(cloud.endpoint).read("gs://bucket/a") == b"abc"  # A public bucket needs none.
    cloud.rule = lambda request: None if token_of(request.headers) else 401
    with pytest.raises(StorageError, match="No credentials were found"):
        Storage(cloud.endpoint).read("gs://bucket/a")
    misses, storage = iter([True]), Storage(cloud.endpoint)
    assert storage.read("gs://bucket/a") == b"abc"
    misses, cloud.failures = iter([True] * 3), [401]  # Once it has had credentials, it never goes without.
    cloud.downloads.clear()
    assert storage.read("gs://bucket/a") == b"abc"
    assert [token_of(headers) for _, headers in cloud.downloads] == ["token-1", "token-2"]


def test_a_rejected_key_is_not_tried_again(cloud, issuer):
    issuer.failures += [(400, "invalid_grant")] * 2
    with pytest.raises(StorageError, match=r"rejects the credentials.*invalid_grant"):
        Storage(cloud.endpoint).read("gs://bucket/a")
    assert len(issuer.failures) == 1


def test_each_form_of_google_s_token(cloud, issuer, tmp_path):
    from google.oauth2.credentials import Credentials

    write(cloud, {"a": b"abc"})
    for token in ("as-is", Credentials("in-object"), str(tmp_path / "key.json"), issuer.account, "google_default"):
        Storage({**cloud.endpoint, "token": token}).read("gs://bucket/a")
    used = [token_of(headers) for _, headers in cloud.downloads]
    assert used == ["as-is", "in-object", "token-1", "token-2", "token-3"]
    with pytest.raises(ConfigError, match=r"no key of Google's.*missing.json"):
        Storage({**cloud.endpoint, "token": str(tmp_path / "missing.json")}).read("gs://bucket/a")


def test_a_key_that_only_google_s_library_knows_does_not_disturb_the_client(cloud, issuer, tmp_path):
    (tmp_path / "key.json").write_text('{"type": "external_account"}')
    assert write(cloud, {"a": b"abc"}).read("gs://bucket/a") == b"abc"
    assert Storage({**cloud.endpoint, "token": "made-up"}).read("gs://bucket/a") == b"abc"


def test_an_aws_profile_gives_keys_region_and_endpoint(issuer, tmp_path, monkeypatch):
    with emulator.running("s3") as server:
        write(server, {"a": b"abc"})
        (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-north-1\nendpoint_url = {server.url}\n")
        (tmp_path / "credentials").write_text("[lab]\naws_access_key_id = of-lab\naws_secret_access_key = made-up\n")
        for name in ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.delenv(name, raising=False)
        assert credentials.Credentials("s3", {"profile": "lab"}).current().settings["endpoint_url"] == server.url
        assert Storage({"profile": "lab", **server.endpoint}).read("s3://bucket/a") == b"abc"
        assert "of-lab/" in (signature := server.downloads[-1][1]["Authorization"]) and "/eu-north-1/" in signature
        with pytest.raises(ConfigError, match="other"):
            Storage({"profile": "other", **server.endpoint}).read("s3://bucket/a")
        monkeypatch.setitem(sys.modules, "botocore.session", None)
        with pytest.raises(ConfigError, match=r"jaxinput\[s3\]"):
            Storage(server.endpoint).read("s3://bucket/a")


def test_batches_are_the_same_when_a_twentieth_of_the_requests_fail_in_each_way(bucket, issuer, tmp_path):
    upload(bucket, write_tfrecord(tmp_path / "a", numbered(120)), "data/a.tfrecord")
    options = {"num_workers": 2} if bucket.root.startswith("gs") else {"cache": "encoded"}
    rng, failed, met = random.Random(0), collections.Counter(), set()

    def rule(request):
        faults = [429, 503, "cut", "reset", "silence", "expired"]
        draw, same = int(rng.random() * 20), (request.command, request.path, request.headers.get("Range"))
        if draw >= len(faults) or failed[same] == 2:  # So that no read runs out of tries by chance.
            return None
        failed[same] += 1
        met.add(faults[draw])
        return bucket.expired if faults[draw] == "expired" else faults[draw]

    bucket.rule = rule
    remote = open_source(f"{bucket.root}/data", storage_options={**bucket.endpoint, "silence_seconds": 1})
    expected = sizes(open_source(tmp_path / "a"), num_epochs=1)
    for actual, wanted in zip(sizes(remote, num_epochs=1, reads_in_flight=16, **options), expected, strict=True):
        assert_same(actual, wanted)
    assert len(met) == 6
