import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxinput.loading.schema import aligned_bytes
from jaxinput.ops.hsv import Change, change_hsv
from jaxinput.ops.render_tiles import FIRST, LAST, STOP, render_tiles
from jaxinput.ops.scanlines import PLAIN

TONE = np.float32([[0.5, 2, 3], [1, -2, 3], [0, 0, 0]])


def scene(seed):
    """Up to four pictures around a point, in any order, each scaled and perhaps mirrored."""
    rng = np.random.default_rng(seed)
    size = rng.integers(1, (12, 150)).tolist()
    centre, pictures, lines = [rng.integers(side + 1) for side in size], [], []
    for corner in rng.permutation(4)[: rng.integers(1, 5)]:
        pixels, axes = rng.integers(256, size=(*rng.integers(1, (9, 90)), 3), dtype=np.uint8), []
        for after, side, middle, stored in zip(divmod(corner, 2), size, centre, pixels.shape, strict=False):
            start, stop = (middle, rng.integers(middle, side + 1)) if after else (rng.integers(middle + 1), middle)
            first, last = np.sort(rng.integers(stored, size=2)) if rng.random() < 0.5 else (0, stored - 1)
            axes.append((start, stop, rng.uniform(-2.5, 2.5), rng.uniform(-1, stored), first, last))
        if all(start < stop for start, stop, *_ in axes):
            pictures.append(pixels)
            lines.append(axes)
    change = Change(rng.uniform(-0.5, 0.5), *rng.uniform(0, 2, 2))
    return pictures, np.array(lines, float).reshape(-1, 2, 6), tuple(rng.integers(256, size=3).tolist()), change, size


def drawn(pictures, lines, fill, change, size):
    out = np.empty((*size, 3), np.uint8)
    render_tiles(pictures, lines, fill, change, PLAIN, out, (0, 0, *size))
    return out


def digest():
    return hashlib.sha256(
        b"".join(drawn(*scene(seed)).tobytes() + toned(seed).tobytes() for seed in range(300))
    ).hexdigest()


def toned(seed):
    """The scene in floats, inside a border of -1, at some alignment."""
    *arguments, (height, width) = scene(seed)
    out = aligned_bytes(12 * (height + 3) * (width + 5) + 64).view(np.float32)[seed % 16 :][
        : 3 * (height + 3) * (width + 5)
    ]
    out = out.reshape(height + 3, width + 5, 3)
    out[:] = -1
    render_tiles(*arguments, TONE, out, (1, 2, height, width))
    return out


def test_tiles_are_sampled_bilinearly():
    for seed in range(300):
        pictures, lines, fill, _, size = scene(seed)
        expected = np.full((*size, 3), fill, float)
        for pixels, axes in zip(pictures, lines, strict=True):
            for axis, (start, stop, step, origin, first, last) in enumerate(axes):
                places, stored = (step * np.arange(stop - start) + origin).clip(first, last), pixels.shape[axis]
                weights = np.maximum(1 - np.abs(places[:, None] - np.arange(stored)), 0)
                pixels = np.moveaxis(np.tensordot(weights, pixels, (1, axis)), 0, axis)
            expected[tuple(slice(int(start), int(stop)) for start, stop, *_ in axes)] = pixels
        apart = np.abs(drawn(pictures, lines, fill, Change(), size) - expected)
        assert apart.max() < 1.55, seed  # Half a level for rounding, and a 256th of a pixel across the sharpest edge.
        assert apart.mean() < 0.4, seed


@pytest.mark.parametrize(
    "change", [(0, 1, 1), (0.015, 1.7, 0.6), (-0.015, 0.3, 1.4), (1 / 6, 2, 2), (-0.5, 0, 1), (0.4, 2, 0), (-0.3, 1, 1)]
)
def test_colours_change_as_in_floating_point(change):
    levels = np.uint8([0, 1, 2, 3, *range(10, 250, 9), 253, 254, 255])
    pixels = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(len(levels), -1, 3)
    lines = np.array([[(0, side, 1, 0, 0, side - 1) for side in pixels.shape[:2]]], float)
    apart = drawn([pixels], lines, (0, 0, 0), Change(*change), pixels.shape[:2]) - change_hsv(pixels, *change).astype(
        int
    )
    assert np.abs(apart).max() <= (change != (0, 1, 1))
    assert np.abs(apart).mean() < 0.06


def test_floats_are_the_toned_bytes_at_any_alignment_and_stay_on_their_canvas():
    for seed in range(300):
        out = toned(seed)
        np.testing.assert_array_equal(out[1:-2, 2:-3], drawn(*scene(seed)) * TONE[0] + TONE[1])
        out[1:-2, 2:-3] = -1
        assert (out == -1).all()


@pytest.mark.parametrize(("column", "value"), [(STOP, 5), (FIRST, -1), (LAST, 4), (LAST, np.nan)])
def test_lines_that_leave_the_canvas_or_the_picture_are_refused(column, value):
    lines = np.array([[(0, 4, 1, 0, 0, 3)] * 2], float)
    lines[0, 1, column] = value
    with pytest.raises(ValueError, match="outside"):
        drawn([np.zeros((4, 4, 3), np.uint8)], lines, (0, 0, 0), Change(), (4, 4))


def test_a_generic_processor_gives_the_same_bytes_within_bounds_and_the_kernel_compiles_for_arm(tmp_path):
    program = f"""
import llvmlite.binding as llvm, re
from jaxinput.ops.render_tiles import _draw
from tests.ops.test_render_tiles import digest

assert digest() == {digest()!r}
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
code = _draw.inspect_llvm(_draw.signatures[0]).replace("llvm.x86.atomic", "atomic")
assert "llvm.x86" not in code
module = llvm.parse_assembly(re.sub(r"(?m)^target .*", "", code))
assert llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine().emit_object(module)[18] == 183
"""
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | settings, cwd=Path(__file__).parents[2], check=True
    )
