import numpy as np
import pytest
import simplejpeg
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from jaxinput import ConfigError
from jaxinput.ops import codecs
from jaxinput.ops.image import DeferredImage, Encoded
from jaxinput.ops.maps import DeferredMap
from jaxinput.ops.warp import Warp, boxes_back, move_boxes, move_picture, points_back

SIZE = (23, 31)
PIXELS = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)


def shown(warp, pixels=PIXELS):
    return np.asarray(move_picture(warp, DeferredImage(pixels)))


def test_a_box_follows_each_part():
    warp = Warp.flip((10, 20)).crop(2, 4, 8, 16).resize((16, 8)).pad((20, 20), 1, 3).flip(vertical=True)
    boxes, rows = move_boxes(warp, np.array([[0.0, 17, 1, 19], [4, 2, 8, 10]]))
    assert (boxes.tolist(), rows.tolist(), warp.output_size) == ([[7, 6, 15, 10]], [1], (20, 20))
    assert_allclose(boxes_back(warp, boxes), [[4, 2, 8, 10]])
    assert_allclose(points_back(warp, np.array([15.0, 10])), [4, 2])


def test_a_turned_box_bounds_only_what_stays_in_view():
    turn = np.array([[1, -1, 0], [1, 1, 0]]) / np.sqrt(2)
    boxes, _ = move_boxes(Warp.projective((10, 10), turn, (20, 2)), np.array([[0.0, 0, 10, 10]]))
    assert_allclose(boxes, [[0, 0, 2, 2]], atol=1e-9)


def test_a_box_behind_the_horizon_is_dropped():
    warp = Warp.projective((10, 100), [[1, 0, 0], [0, 1, 0], [0, -0.0125, 1]], (500, 500))
    assert move_boxes(warp, np.array([[0.0, 85, 10, 95], [0, 0, 10, 10]]))[1].tolist() == [1]


@pytest.mark.parametrize("count", range(-1, 5))
def test_quarter_turns_are_numpys(count):
    result = shown(Warp.quarter_turns(SIZE, count))
    assert result.dtype == np.uint8
    assert_array_equal(result, np.rot90(PIXELS, count))


@pytest.mark.parametrize("new", [(9, 14), (40, 77), (23, 31)])
@pytest.mark.parametrize("method", ["bicubic", "nearest"])
def test_bicubic_and_nearest_are_pillows(method, new):
    smooth = ndimage.gaussian_filter(PIXELS, (1, 1, 0))
    expected = Image.fromarray(smooth).resize(new[::-1], Image.Resampling[method.upper()])
    assert_allclose(shown(Warp.resize(SIZE, new, method), smooth), expected, atol=1.2 * (method == "bicubic"))


def test_bicubic_stays_within_bytes():
    edges = np.where(PIXELS > 128, 255, 0).astype(np.uint8)
    for warp in (
        Warp.resize(SIZE, (50, 50), "bicubic"),
        Warp.projective(SIZE, 2 * np.eye(2, 3), interpolation="bicubic"),
    ):
        image = move_picture(warp, DeferredImage(edges))
        assert (np.min(image), np.max(image)) == (0, 255)
        assert_allclose(image.astype(np.uint8), image, atol=0.501)


@pytest.mark.parametrize("seed", range(40))
def test_projection_is_scipys_sampling(seed):
    rng = np.random.default_rng(seed)
    size, canvas = (tuple(rng.integers(1, 30, 2).tolist()) for _ in range(2))
    matrix = np.eye(3) + rng.normal(0, [[0.4, 0.4, 4], [0.4, 0.4, 4], [0.01, 0.01, 0]])
    order, pixels = seed % 2, rng.integers(0, 256, (*size, 3)).astype(np.float32 if seed % 3 == 0 else np.uint8)
    warp = Warp.projective(size, matrix, canvas, interpolation=["nearest", "bilinear"][order], fill=(1, 2, 3))
    y, x, depth = np.tensordot(np.linalg.inv(warp.matrix), [*np.indices(canvas) + 0.5, np.ones(canvas)], 1)
    places = np.stack([y, x]) / depth
    inside = (depth > 0) & (places >= 0).all(0) & (places[0] < size[0]) & (places[1] < size[1])
    planes = [
        ndimage.map_coordinates(each, places - 0.5, float, order, "nearest") for each in pixels.transpose(2, 0, 1)
    ]
    expected = np.where(inside[..., None], np.stack(planes, -1), (1, 2, 3))
    assert_allclose(shown(warp, pixels), expected, atol=0.05)
    as_map = move_picture(warp, DeferredMap(pixels[..., 0].astype(np.float32), 1, nearest=not order))
    assert_allclose(as_map, expected[..., 0], atol=0.02)


def test_edits_around_a_projection_take_one_pass_and_agree_with_several():
    ramp = (np.indices((*SIZE, 3)) * np.array([4, 3, 20])[:, None, None, None]).sum(axis=0).astype(np.uint8)
    before = Warp.flip(SIZE).crop(1, 2, 20, 24).resize((30, 30))
    turn = Warp.projective((30, 30), [[0.9, 0.2, -1], [-0.2, 0.9, 4]], fill=7)
    after = Warp.crop((30, 30), 9, 8, 14, 15).flip(vertical=True).resize((20, 21)).pad((25, 25), 2, 3, fill=9)
    image = move_picture(before.then(turn).then(after), DeferredImage(ramp))
    assert image.pixels is ramp
    assert_allclose(image, shown(after, shown(turn, shown(before, ramp))), atol=1)


def test_a_projection_of_a_reduced_decode_lies_in_the_same_place():
    ramp = (np.indices((160, 200, 3))[:2].sum(axis=0) * 0.7).astype(np.uint8)
    data = simplejpeg.encode_jpeg(ramp, 95)
    warp = Warp.projective((160, 200), [[0.2, 0.05, 2], [-0.05, 0.2, 9]], (48, 48))
    assert np.abs(shown(warp, Encoded(data, 1)) - shown(warp, codecs.decode(data))).mean() < 0.4


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float16, np.int64])
def test_a_map_keeps_its_dtype_and_its_channels(dtype):
    values = PIXELS[..., :2].astype(dtype)
    moved = np.asarray(
        move_picture(Warp.resize(SIZE, (46, 62)).pad((50, 70), 4, 8), DeferredMap(values, 1, nearest=True))
    )
    assert moved.dtype == dtype
    assert_array_equal(moved, np.pad(values.repeat(2, 0).repeat(2, 1), ((4, 0), (8, 0), (0, 0)), constant_values=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Warp.crop(SIZE, 20, 0, 5, 5), "leaves a picture of 23 x 31"),
        (lambda: Warp.resize(SIZE, (10.5, 3)), "whole numbers"),
        (lambda: Warp.resize(SIZE, (0, 3)), "0 x 3"),
        (lambda: Warp.resize(SIZE, (4, 3), "cubic"), "'bicubic'"),
        (lambda: Warp.pad(SIZE, (23, 31), 1), "does not fit"),
        (lambda: Warp.pad(SIZE, (40, 40), fill=300), "0..255"),
        (lambda: Warp.projective(SIZE, np.ones((3, 3))), "invertible"),
        (lambda: Warp.flip(SIZE).then(Warp.flip((5, 5))), "cannot be followed"),
    ],
)
def test_an_impossible_warp_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
