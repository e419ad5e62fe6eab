"""What the model takes in, turned back into something to look at."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxinput.errors import ConfigError
from jaxinput.transforms.audio import ToSpectrogram
from jaxinput.transforms.base import Transform
from jaxinput.transforms.values import Normalize
from jaxinput.transforms.video import NormalizeVideo
from jaxinput.transforms.views import Views

#: Light enough for black text, and apart from the colours that photographs are full of.
PALETTE = (
    "#ffc53d",
    "#b6f24a",
    "#4de1ff",
    "#ff8ad8",
    "#ff9060",
    "#b9a2ff",
    "#4af2c0",
    "#fff27a",
    "#ff7a90",
    "#84b6ff",
    "#e3b98a",
)
_MOST_FRAMES = 16
_LETTER, _LINE = 6.5, 11  # About the size of a letter of a tag, in pixels of the screen.
_GAP, _GROUND, _TAG = 2, (20, 22, 28), "#f2f3f5"
_RISING = np.array([(4, 4, 20), (70, 16, 110), (180, 54, 122), (250, 136, 96), (252, 250, 190)])
_DIVERGING = np.array([(130, 220, 255), (30, 100, 190), (16, 16, 24), (200, 80, 40), (255, 215, 130)])


class Tag(NamedTuple):
    """A line of text at a point of the canvas."""

    text: str
    top: float
    left: float
    colour: str


def colour(number: int) -> str:
    return PALETTE[(number - 1) % len(PALETTE)]


def legible(tags: Sequence[Tag], scale: float) -> list[bool]:
    """Which tags would cover no earlier one that is drawn, with the canvas shown at `scale`."""
    drawn: list[tuple[float, float, float]] = []
    flags = []
    for text, top, left, _ in tags:
        y, x, length = top * scale, left * scale, _LETTER * len(text)
        flags.append(not any(abs(y - at) < _LINE and x < end and start < x + length for at, start, end in drawn))
        drawn += [(y, x, x + length)] * flags[-1]
    return flags


def photograph(values: np.ndarray, steps: Sequence[Transform]) -> Image.Image:
    if values.ndim not in (2, 3):
        raise ConfigError(f"An image to draw must be [H, W] or [H, W, C], but `images` has rows of {values.shape}.")
    return Image.fromarray(_pixels(np.atleast_3d(values), steps))


def film(values: np.ndarray, steps: Sequence[Transform]) -> tuple[Image.Image, list[Tag]]:
    """Up to 16 evenly spaced frames of a [T, H, W, C] clip, in reading order."""
    chosen = np.linspace(0, len(values) - 1, min(len(values), _MOST_FRAMES)).round().astype(int)
    return _grid(list(_pixels(values[chosen], steps)), list(map(str, chosen)), math.ceil(math.sqrt(len(chosen))))


def views(row: Mapping[str, np.ndarray], steps: Sequence[Transform]) -> Image.Image:
    """The views in `images` side by side, and those of each other `Views` below them, at their own sizes."""
    lists = {"images": [steps] * len(row["images"])} | {e.key: e.views for e in steps if isinstance(e, Views)}
    grids, width = [], min(len(row["images"]), 4) * (row["images"].shape[2] + _GAP)
    for key in (key for key in lists if key in row):
        panels = [_pixels(view, own) for view, own in zip(row[key], lists[key], strict=True)]
        grids.append(_grid(panels, [""] * len(panels), max(width // (panels[0].shape[1] + _GAP), 1))[0])
    tops = np.cumsum([0, *(grid.height + _GAP for grid in grids)]).tolist()
    picture = Image.new("RGB", (max(grid.width for grid in grids), tops[-1] - _GAP), _GROUND)
    for grid, top in zip(grids, tops, strict=False):
        picture.paste(grid, (0, top))
    return picture


def spectrogram(values: np.ndarray, steps: Sequence[Transform]) -> tuple[Image.Image, list[Tag]]:
    """Both channels of [frames, bins, 2] side by side, each over its own range, with low pitches at the bottom."""
    step = next((step for step in steps if isinstance(step, ToSpectrogram)), ToSpectrogram())
    level, angle = np.nan_to_num(values.astype(np.float32)).transpose(2, 1, 0)[:, ::-1]
    reach = max(float(np.abs(angle).max()), 1e-12)
    panels = [_coloured(_stretched(level), _RISING), _coloured(angle / (2 * reach) + 0.5, _DIVERGING)]
    return _grid(panels, ["log magnitude", "instantaneous frequency" if step._ifreq else "phase"], 2)


def heat_map(values: np.ndarray) -> Image.Image:
    """The first channel of a dense map, over its own range."""
    plane = np.nan_to_num(np.atleast_3d(values)[..., 0].astype(np.float32), posinf=0, neginf=0)
    return Image.fromarray(_coloured(_stretched(plane), _RISING))


def _pixels(values: np.ndarray, steps: Sequence[Transform]) -> np.ndarray:
    """uint8 RGB. The recipe's normalisation is undone; values that a user's step has rescaled are stretched."""
    pixels = values.astype(np.float32)
    for step in reversed(steps):
        if isinstance(step, Normalize | NormalizeVideo):
            pixels = pixels * np.array(step.stddev_rgb, np.float32) + np.array(step.mean_rgb, np.float32)
    pixels = np.nan_to_num(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1].repeat(3, axis=-1))
    normalised = any(isinstance(step, Normalize | NormalizeVideo) for step in steps)
    if values.dtype != np.uint8 and not normalised and not 16 < pixels.max() < 512:
        pixels = _stretched(pixels) * 255
    return pixels.round().clip(0, 255).astype(np.uint8)


def _stretched(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / max(float(np.ptp(values)), 1e-12)


def _coloured(shares: np.ndarray, stops: np.ndarray) -> np.ndarray:
    table = [np.interp(np.arange(256), np.linspace(0, 255, len(stops)), channel) for channel in stops.T]
    return np.array(table, np.uint8).T[(shares * 255).astype(np.uint8)]


def _grid(panels: Sequence[np.ndarray], texts: Sequence[str], columns: int) -> tuple[Image.Image, list[Tag]]:
    down, across = (side + _GAP for side in panels[0].shape[:2])
    picture = Image.new("RGB", (columns * across - _GAP, math.ceil(len(panels) / columns) * down - _GAP), _GROUND)
    tags = []
    for number, (panel, text) in enumerate(zip(panels, texts, strict=True)):
        top, left = number // columns * down, number % columns * across
        picture.paste(Image.fromarray(panel), (left, top))
        tags.append(Tag(text, top, left, _TAG))
    return picture, tags
