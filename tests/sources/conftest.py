"""Emulated buckets."""

import pytest

from jaxinput import open_source
from tests.sources.buckets import running, upload
from tests.sources.records import numbered, write_tfrecord


@pytest.fixture
def cloud(monkeypatch):
    """An empty gs://bucket."""
    with running("gs", monkeypatch) as server:
        yield server


@pytest.fixture(params=["gs", "s3"])
def bucket(request, monkeypatch):
    with running(request.param, monkeypatch) as server:
        yield server


@pytest.fixture
def source(bucket, tmp_path):
    upload(bucket, write_tfrecord(tmp_path / "a", numbered(24)), "data/a.tfrecord")
    return open_source(f"{bucket.root}/data", storage_options=bucket.options)
