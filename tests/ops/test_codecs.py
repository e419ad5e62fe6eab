import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from jaxinput import counters
from jaxinput.errors import DataError
from jaxinput.ops import codecs
from tests.sources.loose_files import encode, noise, picture

FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"]
SAMPLES = [picture(format=name, orientation=6) for name in FORMATS] + [picture(progressive=True)]


def with_pillow(data):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_decodes_as_pillow_does(format):
    data = picture(format=format)
    pixels = codecs.decode(data)
    np.testing.assert_array_equal(pixels, with_pillow(data))
    assert codecs.image_size(data) == (20, 40)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientations_come_upright(format, orientation):
    data = picture(format=format, orientation=orientation)
    found = codecs.exif_orientation(data)
    assert found == (1 if format == "TIFF" else orientation)
    pixels = codecs.decode(data, orientation=found)
    np.testing.assert_array_equal(pixels, with_pillow(data))
    assert pixels.flags.c_contiguous
    assert codecs.image_size(data, orientation=found) == pixels.shape[:2] == ((40, 20) if orientation > 4 else (20, 40))


def test_a_red_cmyk_jpeg_is_red():
    pixels = codecs.decode(encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), quality=100))
    np.testing.assert_allclose(pixels, np.broadcast_to([255, 0, 0], (8, 8, 3)), atol=1)


@pytest.mark.parametrize(
    ("mode", "value", "format", "expected"),
    [
        ("L", 77, "JPEG", [77] * 3),
        ("LA", (77, 0), "PNG", [77] * 3),
        ("RGBA", (1, 2, 3, 0), "PNG", [1, 2, 3]),
        ("P", (9, 8, 7), "PNG", [9, 8, 7]),
        ("1", 1, "PNG", [255] * 3),
        ("I;16", 0x8000, "PNG", [128] * 3),
        ("I;16B", 0x4001, "TIFF", [64] * 3),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(mode, value, format, expected):
    pixels = codecs.decode(encode(Image.new(mode, (3, 2), value), format))
    np.testing.assert_array_equal(pixels, np.broadcast_to(expected, (2, 3, 3)))


def test_float_pixels_are_refused():
    with pytest.raises(DataError, match="8 or 16 bits"):
        codecs.decode(encode(Image.new("F", (3, 2), 0.5), "TIFF"))


@pytest.mark.parametrize(
    ("least", "orientation", "shape"),
    [((13, 21), 1, (13, 21)), ((14, 21), 1, (25, 41)), ((60, 1), 1, (100, 161)), ((41, 20), 6, (41, 25))],
)
def test_scaled_decoding_halves_while_it_can(least, orientation, shape):
    assert codecs.decode(picture(100, 161), orientation=orientation, min_size=least).shape[:2] == shape


def oddities(data):
    tables, scan, version = data.index(b"\xff\xdb"), data.index(b"\xff\xda"), data.index(b"JFIF") + 5
    return {
        "between segments": data[:tables] + b"abc" + data[tables:],
        "before the end": data[:-2] + bytes(range(1, 30)) + data[-2:],
        "after the end": data + b"trailer",
        "zeroed scan header": data[: scan + 11] + bytes(3) + data[scan + 14 :],
        "unknown version": data[:version] + b"\x02" + data[version + 1 :],
    }


def test_harmless_stray_bytes_change_no_pixel():
    data = picture()
    with counters.collecting() as tally:
        for odd in oddities(data).values():
            np.testing.assert_array_equal(codecs.decode(odd), codecs.decode(data))
    assert tally.counts == {"stray_jpeg_bytes": 1}


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_truncated_jpeg_is_an_error_even_behind_a_harmless_warning(ending):
    for data in [picture(64, 64), picture(64, 64, progressive=True), *oddities(picture(64, 64)).values()]:
        with pytest.raises(DataError, match=r"truncated|premature end"):
            codecs.decode(data[: len(data) // 2] + ending)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_refuses_half_a_file(format):
    data = picture(64, 64, format=format)
    with pytest.raises(DataError, match="truncated"):
        codecs.decode(data[: len(data) // 2])


@pytest.mark.parametrize(("data", "cause"), [(b"", "is empty"), (b"<html>Not found", "<html>")])
def test_what_is_no_image_is_named(data, cause):
    with pytest.raises(DataError, match=cause):
        codecs.decode(data)


def test_the_pixel_limit_is_judged_by_the_header():
    def jpeg(side):
        frame = picture().index(b"\xff\xc0") + 5
        return picture()[:frame] + struct.pack(">HH", side, side) + picture()[frame + 4 :]

    def png(side):
        data = picture(format="PNG")
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]

    for make in (jpeg, png):
        assert codecs.image_size(make(14_142)) == (14_142, 14_142)
        with pytest.raises(DataError, match="200 megapixels"):
            codecs.decode(make(14_143))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(0, 700), st.binary(max_size=3)), max_size=4))
def test_damaged_bytes_give_pixels_of_the_stated_size_or_a_data_error(data, edits):
    for position, new in edits:
        data = data[:position] + new + data[position + (len(new) or 1) :]
    try:
        orientation = codecs.exif_orientation(data)
        size = codecs.image_size(data, orientation=orientation)
        if size[0] * size[1] < 10**6:
            assert codecs.decode(data, orientation=orientation).shape == (*size, 3)
    except DataError:
        pass


@pytest.mark.filterwarnings("ignore")
def test_real_files_of_every_kind(shared):
    files = [path for path in (shared / "data/foreign/images").glob("*/*") if path.parent.name != "exif"]
    assert len(files) == 26
    for path in files:
        image, pixels = Image.open(path), codecs.decode(path.read_bytes())
        expected = np.array(image)[..., None] >> 8 if image.mode.startswith("I") else np.array(image.convert("RGB"))
        assert np.abs(pixels.astype(int) - expected).max() <= (2 if image.mode == "CMYK" else 0), path


def test_a_mask_image_is_inside_wherever_it_is_not_zero():
    values = noise(4, 6)[..., 0] % 3
    indexed = Image.fromarray(values).convert("P")
    indexed.putpalette([255, 255, 255, 0, 0, 0, 0, 0, 0])
    for image in (values, values.astype(np.uint16), indexed, np.stack([0 * values, 0 * values, values], -1)):
        np.testing.assert_array_equal(codecs.decode_nonzero(encode(image, "PNG")), values != 0)


@pytest.mark.parametrize(
    ("format", "options"), [("AVIF", {"quality": 100}), ("JPEG2000", {}), ("JPEG2000", {"no_jp2": True}), ("PPM", {})]
)
def test_avif_jpeg_2000_and_ppm_decode(format, options):
    pixels = np.broadcast_to(np.uint8([200, 100, 30]), (20, 40, 3))
    data = encode(pixels.copy(), format, **options)
    assert codecs.is_image(data[:64]) and codecs.image_size(data) == (20, 40)
    np.testing.assert_allclose(codecs.decode(data), pixels, atol=2 * (format == "AVIF"))
    with pytest.raises(DataError, match="truncated or damaged"):
        codecs.decode(data[: len(data) * 3 // 4])


def test_avif_has_an_orientation_and_a_grey_ppm_may_have_16_bits():
    assert codecs.exif_orientation(encode(np.zeros((20, 40, 3), np.uint8), "AVIF", orientation=6)) == 6
    data = b"P5 2 1 65535\n\x01\x00\xff\xff"
    assert codecs.decode(data)[0, :, 0].tolist() == [1, 255] and codecs.has_16_bits(data)
