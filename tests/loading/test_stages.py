"""Rows pass through each stage together, and still get what each would get alone."""

import dataclasses
import gc
import logging
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import jaxinput
from jaxinput import DataError, transforms
from jaxinput.loading.cache import Cache
from jaxinput.loading.thread_state import ThreadState
from jaxinput.ops.deferred import Deferred
from jaxinput.transforms.warping import stages
from jaxinput.user_source import as_source


class Late(Deferred):
    """Fails only when it is written, if its value is negative."""

    shape, dtype = (2,), np.dtype(np.int32)

    def __init__(self, value):
        self.value = value

    def write(self, out):
        if self.value < 0:
            raise DataError(f"Field {-self.value} is junk.")
        out[:] = self.value


def late(example):
    x = int(example["x"])
    return {"x": example["x"], "a": Late(-1 if x == 5 else x), "b": Late(-2 if x in (2, 5) else x)}


def late_loader(**options):
    records = [{"x": np.int32(x)} for x in range(8)]
    return jaxinput.Loader(records, [late], global_batch_size=8, num_workers=0, num_threads=1, **options)


def test_the_first_bad_row_is_reported_though_a_later_one_fails_in_an_earlier_field():
    with pytest.raises(DataError, match=r"record 2.*Field 2 is junk"):
        list(late_loader(mode="eval"))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_nothing_stays_of_a_row_that_fails_half_way(mode, caplog):
    with caplog.at_level(logging.WARNING), iter(late_loader(mode=mode, on_error="skip")) as batches:
        batch = {key: np.asarray(value) for key, value in next(batches).items()}
    assert set(batch["index"][batch["valid"]].tolist()) == {0, 1, 3, 4, 6, 7}
    expected = np.where(batch["valid"], batch["index"], 0)
    assert batch["x"].tolist() == batch["a"][:, 1].tolist() == batch["b"][:, 1].tolist() == expected.tolist()
    assert "record 5: Field 1" in caplog.text and "record 2: Field 2" in caplog.text


def filled(loader, thread):
    builder, rows = loader.builder, loader.devices.rows
    builder.learn(0, rows)
    (schema,) = builder.schemas.values()
    return builder.fill(0, rows, schema.views(np.empty(schema.nbytes(8), np.uint8), 8), 0, thread)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_skipped_record_keeps_no_example_alive(mode, monkeypatch):
    loader, made = late_loader(mode=mode, on_error="skip"), weakref.WeakSet()
    filled(loader, ThreadState())
    monkeypatch.setattr(Late, "__init__", lambda self, value: (setattr(self, "value", value), made.add(self))[0])
    gc.disable()
    try:
        assert len(filled(loader, ThreadState()).skipped) >= 2 and not made
    finally:
        gc.enable()


def test_closing_stops_after_the_row_in_hand(monkeypatch):
    loader, stop, written = late_loader(mode="eval"), threading.Event(), []
    loader.builder.learn(0, loader.devices.rows)
    monkeypatch.setattr(Late, "write", lambda self, out: (written.append(self.value), stop.set()))
    assert isinstance(filled(loader, ThreadState(stop=stop)).error, InterruptedError) and written == [0]


def test_a_transform_that_changes_its_method_is_not_split_into_stages():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Flip(transforms.RandomFlip):
        def random_map(self, example, rng):
            return example

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Pad(transforms.Pad):
        def map(self, example):
            return example

    assert stages(transforms.RandomFlip()) and stages(transforms.Pad(image_size=8))
    assert stages(Flip()) is stages(Pad(image_size=8)) is stages(transforms.Normalize()) is None


@pytest.mark.parametrize("image", [(5, 7, 3), (5, 7), (0, 0, 3)])
def test_the_cache_gives_back_every_kind_of_field(image):
    rng = np.random.default_rng(0)
    record = {
        "odd": rng.integers(0, 2, 3).astype(bool),
        "image": rng.integers(0, 256, image, np.uint8),
        "transposed": rng.random((3, 4)).T,
        "text": "a",
        "swapped": np.arange(3, dtype=">i4"),
        "scalar": np.array(1.5, np.float16),
        "names": np.array(["a", "bc"]),
        "masked": np.ma.masked_array([1, 2], [True, False]),
        "narrow": np.ones(3, ml_dtypes.float8_e5m2),
        "none": np.zeros((0, 4), np.float32),
    }
    reads = []

    class Source:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            reads.append(index)
            return record

    cache = Cache(as_source(Source(), as_given=True), decoded=False, size=1 << 20)
    cache[0]["text"] = "changed"
    reads.clear()
    cache[0]["transposed"][:] = 0
    cached = cache[0]
    assert list(cached) == list(record) and not reads
    for key, value in record.items():
        assert repr(cached[key]) == repr(value) and np.shape(cached[key]) == np.shape(value), key
    assert cached["image"].flags.writeable == (len(image) == 2)
