"""A classifier's list for many rows at once gives the bytes of the list itself."""

import io

import numpy as np
import pytest
from PIL import Image

from jaxinput import DataError, Loader, recipes
from jaxinput.loading import seeds
from jaxinput.loading.thread_state import ThreadState
from jaxinput.ops import jpeg
from jaxinput.transforms.fused_crops import FusedCrops
from tests.promises import assert_same


def encoded(pixels, kind):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def records():
    rng = np.random.default_rng(0)
    sizes = [(28, 28)] * 8 + [(1, 1), (3, 90), (90, 3), *rng.integers(1, 100, (13, 2)).tolist()]
    plain = [{"image": rng.integers(0, 256, (*size, 3), np.uint8), "label": n} for n, size in enumerate(sizes)]
    pixels = plain[0]["image"]
    images = [pixels[..., 0], pixels[::-1], pixels.astype(np.float32), encoded(pixels, "PNG"), encoded(pixels, "JPEG")]
    return [
        *plain,
        *({"image": image, "label": np.int64(7)} for image in images),
        {"image": encoded(pixels[:9], "JPEG"), "orientation": 6, "label": 1},
        {"image": pixels, "label": 2.0},
        {"image": pixels, "label": 3, "name": "a"},
        {"image": pixels, "label": -1},
        {"image": pixels[..., :2], "label": 0},
        {"image": encoded(pixels, "JPEG")[:-60], "label": 0},
    ]


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(
    "settings",
    [
        {"image_size": 28},
        {"image_size": (9, 70), "interpolation": "bicubic", "dtype": "bfloat16", "crop_pct": 0.9},
        {"image_size": 16, "interpolation": "nearest", "input_rand_hflip": False, "layout": "NCHW", "mean_rgb": 3},
    ],
    ids=str,
)
def test_the_batches_are_those_of_the_list(settings, mode, monkeypatch):
    def batches():
        recipe = recipes.Classification(**settings)
        loader = Loader(records(), recipe, global_batch_size=40, mode=mode, seed=5, on_error="skip", num_workers=0)
        with iter(loader) as stream:
            return next(stream), stream.counters["records_skipped"]

    written, write = [], FusedCrops.write
    monkeypatch.setattr(FusedCrops, "write", lambda *args: written.extend(rows := write(*args)) or rows)
    fused, skipped = batches()
    assert len(set(written)) >= 29
    monkeypatch.setattr(FusedCrops, "of", lambda transforms: None)
    expected, expected_skips = batches()
    assert_same(fused, expected)
    assert skipped == expected_skips >= 3


def test_a_bad_record_is_named():
    source = [*records()[:7], {"image": b"no picture", "label": 0}]
    with pytest.raises(DataError, match=r"^record 7: "):
        Loader(source, recipes.Classification(image_size=8), global_batch_size=8).batch_at(0)


def test_a_class_is_not_spread_over_a_vector():
    source = [{"image": np.zeros((8, 8, 3), np.uint8), "label": label} for label in (np.int32([0, 1, 1]), *range(7))]
    with pytest.raises(DataError, match="The field 'labels' is int32"):
        Loader(source, recipes.Classification(image_size=8), global_batch_size=8, mode="eval").batch_at(0)


@pytest.mark.parametrize("settings", [{}, {"keep": ["name"]}], ids=["fused", "listed"])
def test_large_files_after_small_ones_are_not_decoded_together(settings, monkeypatch):
    large = encoded(np.zeros((8, 8, 3), np.uint8), "PNG") + bytes(2 << 20)
    source = [{"image": large, "label": 0, **dict.fromkeys(settings.get("keep", ()), 1)}] * 8
    builder = Loader(source, recipes.Classification(image_size=8, **settings), global_batch_size=8).builder
    builder.learn(0, rows := np.arange(8))
    (schema,), thread, stages = builder.schemas.values(), ThreadState(), []
    thread.seconds_per_row = 1e-6
    monkeypatch.setattr(thread, "enter", stages.append)
    assert builder.fill(0, rows, schema.views(np.empty(schema.nbytes(8), np.uint8), 8), 0, thread).error is None
    assert stages.count("decode") == (8 if settings else 4)


def test_draws_for_many_positions_are_the_generators():
    positions = [*range(200), 2**61]
    expected = [seeds.generator(2**70, position, "crop \udc80é").random(22) for position in positions]
    np.testing.assert_array_equal(seeds.uniform(2**70, positions, "crop \udc80é", 22), expected)


@pytest.mark.parametrize("damage", [lambda data: data[:-500], lambda data: data[:-2] + b"stray\xff\xd9"])
def test_a_jpeg_whose_scan_proves_flawed_gets_the_verdict_of_the_list(damage):
    noise = np.random.default_rng(0).integers(0, 256, (220, 220, 3), np.uint8)
    source = [{"image": image, "label": 1} for image in (encoded(noise, "JPEG"), damage(encoded(noise, "JPEG")))] * 4
    assert jpeg.Unread.of(source[1]["image"]) and len(source[1]["image"]) >= jpeg.MIN_BYTES
    recipe = recipes.Classification(image_size=32)
    fused, listed = (Loader(source, recipe, global_batch_size=8, on_error="skip") for _ in range(2))
    for pipeline in listed.builder._pipelines.values():
        pipeline.fused = None
    np.testing.assert_equal(*({k: np.asarray(v) for k, v in each.batch_at(0).items()} for each in (fused, listed)))
