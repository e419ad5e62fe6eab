"""Helpers for tests that read an emulated bucket."""

import zlib

import pytest

from jaxinput import Loader
from jaxinput.sources.storage import Storage, retries
from tests.sources import emulator


def running(scheme, monkeypatch, tls=None):
    pytest.importorskip({"gs": "gcp_storage_emulator", "s3": "moto"}[scheme])
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0, 0, 0, 0, 0))
    return emulator.running(scheme, tls)


def upload(bucket, local, name):
    Storage(bucket.options).upload(str(local), f"{bucket.root}/{name}")


def write(bucket, files):
    storage = Storage(bucket.options)
    for name, content in files.items():
        storage.write(f"{bucket.root}/{name}", content)
    return storage


def sizes(source, **options):
    transforms = [lambda example: {"crc": zlib.crc32(example["image"]) >> 1, "classes": example["classes"][0]}]
    return list(Loader(source, transforms, global_batch_size=8, **{"num_epochs": 3, "num_workers": 0, **options}))
