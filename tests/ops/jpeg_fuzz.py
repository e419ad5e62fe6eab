"""Draws JPEGs, damages them, and compares our decoder with libjpeg-turbo between guard pages.

NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m tests.ops.jpeg_fuzz 1000000 [SEED]
"""

import collections
import contextlib
import ctypes
import faulthandler
import io
import itertools
import math
import mmap
import random
import re
import sys
from unittest import mock

import numpy as np
import simplejpeg
from PIL import Image

from jaxinput.errors import DataError
from jaxinput.ops import jpeg
from jaxinput.ops.jpeg import entropy, pixels

_ARENA = 64 << 20


def drawn(rng, largest=96):
    """An ordinary JPEG of any size, content, quality, sampling and restart interval."""
    height, width = rng.randint(1, largest), rng.randint(5, largest)
    grain, numbers = rng.choice([1, 1, 2, 5, 30]), np.random.default_rng(rng.getrandbits(32))
    values = numbers.integers(0, 256, (-(-height // grain), -(-width // grain), 3), np.uint8)
    image = Image.fromarray(values // 128 * 255 if rng.random() < 0.3 else values).resize((width, height))
    options = {"optimize": rng.random() < 0.5, "subsampling": rng.randrange(3)}
    if rng.random() < 0.2:
        options["qtables"] = numbers.integers(1, rng.choice([3, 256]), (rng.randint(1, 3), 64)).tolist()
    else:
        options["quality"] = rng.choice([100, rng.randint(1, 100)])
    if rng.random() < 0.4:
        options[rng.choice(["restart_marker_blocks", "restart_marker_rows"])] = rng.randint(1, 9)
    file = io.BytesIO()
    with mock.patch("PIL.ImageFile.MAXBLOCK", 1 << 22):  # Optimised noise outgrows Pillow's own guess.
        (image.convert("L") if rng.random() < 0.15 else image).save(file, "JPEG", **options)
    return file.getvalue()


def box_in(rng, shape):
    (top, bottom), (left, right) = (sorted(rng.sample(range(side + 1), 2)) for side in shape[:2])
    return top, left, bottom, right


def mutated(rng, original):
    data = bytearray(original)
    markers = [match.start() for match in re.finditer(rb"\xff[\xc0-\xfe]", original)]
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        near_marker = rng.choice(markers) + rng.randrange(rng.choice([4, 12, 70]))
        at, kind = min(rng.choice([near_marker, rng.randrange(len(original))]), len(data) - 1), rng.randrange(12)
        if kind < 4:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 7:
            data[at] = rng.choice([0, 1, 0x11, 0x22, 0xFF, rng.randrange(256)])
        elif kind == 7:
            data[at:at] = rng.choice([rng.randbytes(rng.randint(1, 4)), bytes([0xFF, rng.randrange(0xC0, 0x100)])])
        elif kind == 8:
            del data[max(at, 2) : at + rng.choice([1, 2, 40, len(data)])]
        elif kind == 9:
            start = rng.randrange(len(original))
            data[at:at] = original[start : start + rng.randrange(200)]
        elif (table := data.find(b"\xff\xdb")) >= 0:  # Products that overflow, in a file that is otherwise sound.
            data[table + 5 : table + 69] = rng.choice([b"\xff" * 64, rng.randbytes(64)])
    return bytes(data)


class Guarded:
    """Stands in for NumPy in the decoder. Each array begins or ends at a page that cannot be touched."""

    def __init__(self, rng):
        self._rng, arenas = rng, []
        for _ in range(24):  # More than one picture takes.
            arena = np.frombuffer(mmap.mmap(-1, _ARENA + 2 * mmap.PAGESIZE), np.uint8)
            for page in (arena.ctypes.data, arena.ctypes.data + mmap.PAGESIZE + _ARENA):
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
            arenas.append(arena[mmap.PAGESIZE : -mmap.PAGESIZE])
        self._arenas = itertools.cycle(arenas)

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        size, arena = math.prod(np.atleast_1d(shape)) * np.dtype(dtype).itemsize, next(self._arenas)
        memory = arena[:size] if self._rng.random() < 0.3 else arena[_ARENA - size :]
        memory[:] = self._rng.choice([0, 0xFF, 0x5A])
        return memory.view(dtype).reshape(shape)

    def frombuffer(self, data, dtype):
        copy = self.empty(len(data), dtype)
        copy[:] = np.frombuffer(data, dtype)
        copy.flags.writeable = False
        return copy


def fuzz(count, seed):
    """How many files were decoded, left to libjpeg-turbo, and refused."""
    rng, verdicts = random.Random(seed), collections.Counter()
    np.asarray(jpeg.Jpeg.read(drawn(rng, 16)))  # Compiles, which needs the real NumPy.
    with contextlib.ExitStack() as stack:
        guarded = Guarded(rng)
        for module in (jpeg, entropy, pixels):
            stack.enter_context(mock.patch.object(module, "np", guarded))
        for number in range(count):
            if number % 100 == 0:
                original = drawn(rng, 160 if number % 1000 == 0 else 48)
            data = mutated(rng, original)
            try:
                ours = jpeg.Jpeg.read(data)
            except DataError:
                verdicts["refused"] += 1
                continue
            verdicts["left" if ours is None else "decoded"] += 1
            if ours is not None:
                theirs, (top, left, bottom, right) = simplejpeg.decode_jpeg(data), (box := box_in(rng, ours.shape))
                part = slice(top, bottom), slice(left, right)
                assert np.array_equal(ours.region(*box)[part], theirs[part]), (seed, number, data.hex())
                assert np.array_equal(ours, theirs), (seed, number, data.hex())
    return verdicts


if __name__ == "__main__":
    faulthandler.enable()
    print(dict(fuzz(int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)))
