import colorsys

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.ops import colour_jitter
from jaxinput.ops.image import DeferredImage, JitteredImage
from jaxinput.transforms import ColorJitter
from tests.parity.replay import one_device

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)
PIXELS[0, :6] = [(0, 0, 0), (255, 255, 255), (255, 0, 0), (9, 9, 200), (200, 200, 9), (7, 7, 7)]
AMOUNTS = np.float32([-0.1, 1.3, 1.2, 0.04])
TONE = np.float32([[0.5, 2, 3], [1, -2, 3], [0, 0, 0]])


def through_hsv(pixels, brightness, contrast, saturation, hue):
    """The four steps one pixel at a time, by the standard library's HSV."""
    values = pixels / 255 + brightness
    mean = values.mean(axis=(0, 1))
    values = (values - mean) * contrast + mean
    for pixel in values.reshape(-1, 3):
        if pixel.max() <= 0:
            pixel[:] = pixel.max()
        else:
            h, s, v = colorsys.rgb_to_hsv(*pixel)
            pixel[:] = colorsys.hsv_to_rgb((h + hue) % 1, min(s * saturation, 1), v)
    return values * 255


@settings(max_examples=40)
@given(st.tuples(st.floats(-1, 1), st.floats(0, 2), st.floats(0, 2), st.floats(-0.5, 0.5)))
def test_both_implementations_follow_hsv(amounts):
    expected, amounts = through_hsv(PIXELS, *amounts), np.float32(amounts)
    assert_allclose(JitteredImage(DeferredImage(PIXELS), amounts), expected, rtol=0, atol=2e-3)
    batch = colour_jitter.jitter_batch(PIXELS[None], amounts[None], np.array([9 * 13]))
    assert batch.dtype == np.float32
    assert_allclose(batch[0], expected, rtol=0, atol=2e-3)


def test_a_hue_of_exactly_one_turn_keeps_its_colour():
    red = np.float32([[[200, 100, np.nextafter(np.float32(100), 101)]]])
    assert_allclose(JitteredImage(DeferredImage(red), np.float32([0, 1, 1, 0])), red, rtol=0, atol=1e-4)


EDITS = {
    "tone": lambda image: image.toned(TONE),
    "flip": lambda image: image.flipped(),
    "pad": lambda image: image.flipped().toned(TONE).padded(12, 16),
    "crop": lambda image: image.cropped(1, 2, 5, 6),
    "resize": lambda image: image.resized(9, 13, "corners", (0.1, 0.2, 0.8, 0.9)),
    "flip after pad": lambda image: image.padded(12, 16).flipped(),
    "again": lambda image: JitteredImage(image, AMOUNTS),
}


@pytest.mark.parametrize("name", EDITS)
def test_later_edits_act_on_the_jittered_pixels(name):
    jittered = JitteredImage(DeferredImage(PIXELS), AMOUNTS)
    image, expected = EDITS[name](jittered), np.asarray(EDITS[name](DeferredImage(np.asarray(jittered))))
    assert_allclose(image, expected, rtol=0, atol=1e-4)
    assert_array_equal(np.asarray(image.astype("bfloat16")), np.asarray(image).astype(ml_dtypes.bfloat16))
    parts = image.compact("images", 0)
    assert (parts is not None) == (name in ("tone", "flip", "pad"))
    if parts:
        expanded = image.expander("images")({key: jnp.asarray(np.asarray(part))[None] for key, part in parts.items()})
        assert_allclose(expanded[0], expected, rtol=0, atol=1e-3)


def test_a_jitter_that_ends_gives_the_same_batches_when_compact():
    steps = [t.Decode(), ColorJitter(until_step=1), t.Cast()]
    dense, compact = (
        jaxinput.Loader([{"image": PIXELS}], steps, global_batch_size=1, sharding=one_device(), compact=compact)
        for compact in (False, True)
    )
    assert_array_equal(compact.finish(compact.batch_at(0))["images"], dense.batch_at(0)["images"])
    assert not np.array_equal(dense.batch_at(0)["images"][0], PIXELS)
    assert_array_equal(compact.finish(compact.batch_at(1))["images"][0], PIXELS)


def test_a_normalised_image_is_refused():
    with pytest.raises(ConfigError, match='before="normalize", modes="train"'):
        ColorJitter().random_map(t.Normalize().map({"image": PIXELS}), np.random.default_rng(0))


def as_torchvision_documents_it(pixels, change, amount):
    grey = pixels @ np.array([[0.2989], [0.587], [0.114]])
    if change == 3:
        hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3)]
        return np.reshape([colorsys.hsv_to_rgb((h + amount) % 1, s, v) for h, s, v in hsv], pixels.shape)
    return (amount * pixels + (1 - amount) * (0, grey.mean(), grey)[change]).clip(0, 255)


@pytest.mark.parametrize("seed", range(12))
def test_torchvisions_numbers_scale_and_clip_in_a_random_order(seed):
    draws, expected = np.random.default_rng(seed).random(8), PIXELS.astype(float)
    amounts = np.array([0.2, 0.2, 0, -0.3]) + draws[:4] * (1.6, 1.6, 2.5, 0.6)
    for change in np.argsort(draws[4:]):
        expected = as_torchvision_documents_it(expected, change, amounts[change])
    step = t.TorchvisionColorJitter(brightness=0.8, contrast=0.8, saturation=1.5, hue=0.3)
    image = np.asarray(
        step.random_map({"image": DeferredImage(PIXELS).padded(11, 16, (2, 3), 114)}, np.random.default_rng(seed))[
            "image"
        ]
    )
    assert_allclose(image[2:, 3:], expected, atol=0.51)
    assert (image[:2] == 114).all()


@pytest.mark.parametrize("later", [t.RandomFlip(vertical=True), t.RandomQuarterTurn(), t.Mosaic(probability=0.5)])
def test_compact_batches_agree_whatever_follows_the_jitter(shapes, later):
    recipe = jaxinput.recipes.SSD().insert(later, after="color_jitter")
    dense, compact = (jaxinput.Loader(shapes, recipe, global_batch_size=8, compact=each) for each in (False, True))
    expanded = compact.finish(compact.batch_at(0, local=True))
    assert_allclose(expanded["images"], dense.batch_at(0, local=True)["images"], atol=0.06)
