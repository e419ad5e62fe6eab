"""The inputs of the recordings in `peers/pixels.npz`, and what is measured on the outputs. It needs only NumPy."""

import numpy as np

DRAWS = 2000
SIZES = [(333, 500), (481, 360), (150, 203), (701, 1030)]
#: Of timm's evaluation: the size, crop_pct, the interpolation and crop_mode.
CHECKPOINTS = [
    ((224, 224), 0.95, "bicubic", "center"),
    ((224, 224), 0.875, "bicubic", "center"),
    ((224, 224), 0.9, "bilinear", "center"),
    ((288, 288), 1.0, "bicubic", "squash"),
    ((256, 192), 0.95, "bicubic", "center"),
]
LEVELS = (9.0, 3.7)
STRIDE = 11  # Large outputs are recorded at these rows and columns.
NUM_CLASSES = 6


def labels(seed, size, count=12):
    """Ellipses numbered from 1, on 0."""
    rng, (y, x), drawn = np.random.default_rng(seed), np.indices(size), np.zeros(size, np.uint8)
    for number, (down, across, tall, wide) in enumerate(rng.random((count, 4)), 1):
        away = np.hypot((y / size[0] - down) / (0.05 + tall / 4), (x / size[1] - across) / (0.05 + wide / 4))
        drawn[away < 1] = number
    return drawn


def picture(seed, size):
    """Coloured ellipses with sharp edges, and a fine pattern that shows any shift."""
    colours, (y, x) = 30 + 190 * np.random.default_rng(seed).random((13, 3)), np.indices(size)
    return (colours[labels(seed, size)] + 25 * np.sin(y / 2.3 + np.cos(x / 3.1))[..., None]).astype(np.uint8)


def ramp(size):
    """Red grows with the row and green with the column. Blue is 255."""
    y, x = (np.indices(size) + 0.5) / np.reshape(size, (2, 1, 1))
    return np.rint(255 * np.stack([y, x, np.ones(size)], axis=-1)).astype(np.uint8)


def window(pixels):
    """Which part of a `ramp` is shown: its centre, its height and its signed width; and the share that is padding."""
    pixels = np.asarray(pixels, np.float64).round()
    shown = pixels[..., 2] > 250
    part = pixels[shown.any(axis=1)][:, shown.any(axis=0)]
    height, width = part[-1, :, 0].mean() - part[0, :, 0].mean(), part[:, -1, 1].mean() - part[:, 0, 1].mean()
    return [part[..., 0].mean(), part[..., 1].mean(), height, width, 1 - shown.mean()]


def looks(pixels):
    """The mean, the contrast, the colourfulness, the sharpness and the redness, in whole levels."""
    pixels = np.asarray(pixels, np.float64)
    edges, red = np.abs(np.diff(pixels, axis=0)).mean(), (pixels[..., 0] - pixels[..., 2]).mean()
    return [pixels.mean(), pixels.std(), np.ptp(pixels, axis=2).mean(), edges, red]


def rectangle(changed):
    """The top, left, height and width of the flags that are set."""
    rows, columns = np.flatnonzero(changed.any(axis=1)), np.flatnonzero(changed.any(axis=0))
    return [rows[0], columns[0], len(rows), len(columns)] if len(rows) else [0] * 4


def semantic_case(seed):
    """A label map with ignored pixels, and noisy logits for it on a 16 x 16 grid."""
    size = (50 + 7 * seed, 90 - 5 * seed)
    true = labels(seed, size) % NUM_CLASSES
    coarse = true[(np.arange(16) * size[0] + size[0] // 2) // 16][:, (np.arange(16) * size[1] + size[1] // 2) // 16]
    logits = np.eye(NUM_CLASSES)[coarse] + 1.2 * np.random.default_rng(seed).random((16, 16, NUM_CLASSES))
    return np.where(labels(seed + 50, size, 1), np.uint8(255), true), logits.astype(np.float32)


def panoptic_case(seed):
    """A map of segments with void, their classes and crowds; then a shifted prediction, with some classes wrong."""
    rng, true = np.random.default_rng(seed), labels(seed, (64, 64))
    classes, crowds = (1 + NUM_CLASSES * rng.random(12)).astype(np.int32), np.arange(12) == seed % 12
    found = np.roll(true, (1 + seed % 4, seed % 3), axis=(0, 1))
    found = np.where(extra := labels(seed + 50, (64, 64), 2), extra + 12, found)
    guesses = (1 + NUM_CLASSES * rng.random(14)).astype(np.int32)
    return true, classes, crowds, found, np.where(rng.random(14) < 0.8, np.resize(classes, 14), guesses)
