import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from jaxinput import transforms
from jaxinput.errors import DataError
from jaxinput.ops import codecs, jpeg
from jaxinput.ops.image import DeferredImage
from jaxinput.ops.jpeg import Jpeg, entropy, pixels
from jaxinput.ops.jpeg.header import read_header
from tests.ops.jpeg_fuzz import box_in, drawn, fuzz
from tests.sources.loose_files import encode


def photograph(height=150, width=210, mode="RGB", **options):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return encode(Image.fromarray(noise).convert(mode), **{"quality": 90, **options})


def assert_regions_equal(data, rng):
    """Regions asked for in turn, of which the later ones add to the earlier."""
    whole, picture = simplejpeg.decode_jpeg(data), Jpeg.read(data)
    for _ in range(2):
        top, left, bottom, right = box = box_in(rng, whole.shape)
        assert np.array_equal(picture.region(*box)[top:bottom, left:right], whole[top:bottom, left:right]), box
    assert np.array_equal(picture, whole)


def test_regions_of_drawn_jpegs_equal_those_of_a_full_decode():
    rng, ours, others = random.Random(0), 0, 0
    while ours < 10_000:
        data = drawn(rng, 700 if (ours + others) % 200 == 0 else 80)
        if Jpeg.read(data) is None:
            layout = read_header(data).layout  # Only noise is left, whose blocks seldom end early.
            assert len(data) > 32 * layout.mcu_rows * layout.mcu_columns * layout.mcu_blocks
            others += 1
        else:
            assert_regions_equal(data, rng)
            ours += 1


@pytest.mark.parametrize("options", [{}, {"subsampling": 0, "optimize": True}, {"restart_marker_rows": 3}])
@pytest.mark.parametrize("noisy_rows", [slice(0), slice(300), slice(-300, None), slice(500, 520)])
def test_a_picture_with_large_flat_parts_is_ours(noisy_rows, options):
    canvas = np.full((1200, 900, 3), 255, np.uint8)
    canvas[noisy_rows] = np.random.default_rng(0).integers(100, 160, canvas[noisy_rows].shape)
    assert_regions_equal(encode(Image.fromarray(canvas), **options), random.Random(0))


def test_regions_of_every_shared_jpeg_equal_those_of_a_full_decode(shared):
    rng, ours, others = random.Random(0), 0, 0
    for path in sorted(shared.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg") and path.is_file():
            data = path.read_bytes()
            if Jpeg.read(data) is None:
                others += 1
            else:
                assert_regions_equal(data, rng)
                ours += 1
    assert ours > max(400, 10 * others)


def test_damaged_jpegs_give_libjpeg_turbos_pixels_or_are_left_to_it():
    verdicts = fuzz(10_000, seed=1)
    assert verdicts["decoded"] > 1000 and verdicts["left"] > 1000


def test_a_generic_processor_gives_the_same_bytes_within_bounds_and_the_kernels_compile_for_arm(tmp_path):
    program = """
import llvmlite.binding as llvm, re
from jaxinput.ops.jpeg import entropy, pixels
from tests.ops.jpeg_fuzz import fuzz

assert fuzz(3000, seed=2)["decoded"] > 300
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
for kernel in (entropy._read, pixels._draw):
    # Making code for x86 has left its mark on Numba's counting of references.
    code = kernel.inspect_llvm(kernel.signatures[0]).replace("llvm.x86.atomic", "atomic")
    assert "llvm.x86" not in code
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    module = llvm.parse_assembly(re.sub(r"(?m)^target .*", "", code))
    assert target.create_target_machine().emit_object(module)[18] == 183  # The ELF number of AArch64.
"""
    environment = {
        **os.environ,
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    "data",
    [
        photograph(progressive=True),
        photograph(mode="CMYK"),
        photograph(keep_rgb=True, subsampling=0),
        encode(Image.new("RGB", (40, 40)), qtables=[[300] * 64]),
        photograph(4000, 4),
        photograph()[:-2] + b"stray\xff\xd9",
        *(simplejpeg.encode_jpeg(codecs.decode(photograph()), colorsubsampling=each) for each in ("440", "411")),
    ],
    ids=["progressive", "CMYK", "RGB", "16-bit tables", "narrow", "stray bytes", "4:4:0", "4:1:1"],
)
def test_an_unusual_jpeg_is_left_to_libjpeg_turbo(data):
    assert Jpeg.read(data) is None
    np.testing.assert_array_equal(jpeg.decode(data), codecs.decode(data))


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: data[:-300] + data[-2:]])
def test_damage_in_the_last_rows_is_an_error_before_any_crop_is_known(damage):
    with pytest.raises(DataError, match=r"truncated|damaged"):
        transforms.Decode().map({"image": damage(photograph())})


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_decode_gives_the_same_image_as_libjpeg_turbo(orientation):
    image = transforms.Decode().map({"image": photograph(), "orientation": orientation})["image"]
    copy = pickle.loads(pickle.dumps(image))
    assert isinstance(image.pixels, Jpeg) == (orientation == 1)
    for each in (image, copy):
        np.testing.assert_array_equal(each, codecs.decode(photograph(), orientation=orientation))


def test_only_the_pixels_around_a_crop_are_made_and_each_once(monkeypatch):
    made, draw = np.zeros((150, 210), int), pixels.draw

    def counted(scan, header, box, out):
        made[box[0] : box[2], box[1] : box[3]] += 1
        draw(scan, header, box, out)

    monkeypatch.setattr(pixels, "draw", counted)
    image = DeferredImage(jpeg.decode(photograph()))
    np.asarray(image.cropped(40, 70, 30, 20).resized(16, 16, "bilinear"))
    assert 0 < made.sum() <= 30 * 32
    np.asarray(image)
    assert (made == 1).all()


def edited(image, rng):
    top, left, bottom, right = box_in(rng, image.size)
    image = image.cropped(top, left, bottom - top, right - left)
    image = image.flipped(rng.randrange(2)) if rng.random() < 0.5 else image
    size, method = (rng.randint(1, 90), rng.randint(1, 90)), rng.choice(["bilinear", "bicubic", "nearest"])
    if rng.random() < 0.5:
        image = image.resized(*size, rng.choice([method, "legacy", "antialias", "corners"]))
    if rng.random() < 0.5:
        tilt = rng.choice([0, 0.002, 0.05])
        rows = [[rng.gauss(0, 0.7), rng.gauss(0, 0.7), rng.uniform(0, side)] for side in image.size]
        return image.projected(np.array([*rows, [rng.gauss(0, tilt), rng.gauss(0, tilt), 1]]), size, method)
    return image.flipped() if rng.random() < 0.5 else image


def test_no_edit_shows_a_pixel_that_was_not_made(monkeypatch):
    data, draw = photograph(), pixels.draw
    whole = codecs.decode(data)
    monkeypatch.setattr(pixels, "draw", lambda *arguments: (arguments[-1].fill(7), draw(*arguments)))
    for seed in range(1000):
        ours, theirs = (edited(DeferredImage(each), random.Random(seed)) for each in (jpeg.decode(data), whole))
        assert np.array_equal(ours, theirs), seed


def test_a_file_past_the_size_limit_is_left_to_libjpeg_turbo():
    data = photograph()
    assert jpeg.Jpeg.read(data + bytes(1000)) is not None
    assert jpeg.Jpeg.read(data + bytes(entropy._MAX_BYTES)) is None
