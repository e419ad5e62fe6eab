"""Label maps, dense maps and points, drawn over a picture."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from jaxinput import fields
from jaxinput.ops.box_formats import BoxFormat
from jaxinput.transforms.base import Transform
from jaxinput.transforms.declaring import DeclareFields
from jaxinput.viewing import pictures

_LABEL_OPACITY = 115
_INSET = 4  # A dense map is drawn this many times smaller, along the bottom.
_DOT = 1 / 120  # A point's radius, as a share of the picture's longer side.


def kinds_among(transforms: Sequence[Transform]) -> dict[str, fields.Kind]:
    declarations = [each.fields for each in transforms if isinstance(each, DeclareFields)]
    return {key: kind for kinds in (fields.STANDARD, *declarations) for key, kind in kinds.items()}


def overlay(
    row: Mapping[str, np.ndarray],
    kinds: Mapping[str, fields.Kind],
    canvas: tuple[int, int],
    size: tuple[int, int],
    form: BoxFormat,
) -> Image.Image | None:
    """RGBA of `size`, (width, height), for a row whose images are `canvas`; None if it has no such field."""
    present = [(row[key], kind) for key, kind in kinds.items() if key in row and not kind.problem(row[key], canvas)]
    layer, insets = Image.new("RGBA", size), 0
    for values, kind in present:
        if isinstance(kind, fields.LabelMap):
            layer.alpha_composite(_labels(values, kind.fill).resize(size, Image.Resampling.NEAREST))
    for values, kind in present:
        if isinstance(kind, fields.Dense):
            inset = pictures.heat_map(values).resize((max(size[0] // _INSET, 1), max(size[1] // _INSET, 1)))
            insets += 1
            layer.paste(inset, (size[0] - insets * inset.width, size[1] - inset.height))
    for values, kind in present:
        if isinstance(kind, fields.Points):
            _draw_points(layer, form.points_to_pixels(values), size[0] / canvas[1])
    return layer if layer.getbbox() else None


def _labels(values: np.ndarray, fill: int) -> Image.Image:
    """Class 0 is mostly a background, and stays clear like the fill."""
    colours = np.array([(*ImageColor.getrgb(each), _LABEL_OPACITY) for each in pictures.PALETTE], np.uint8)
    numbers = values.astype(np.int64)
    return Image.fromarray(colours[(numbers - 1) % len(colours)] * ((numbers != fill) & (numbers != 0))[..., None])


def _draw_points(layer: Image.Image, points: np.ndarray, scale: float) -> None:
    """Each point has the colour of its number, so that a left and a right one can be told apart."""
    draw, radius = ImageDraw.Draw(layer), max(_DOT * max(layer.size), 2)
    points = np.atleast_2d(points).astype(np.float64)
    shown = (points[..., 2:] > 0).all(axis=-1) & (points[..., :2] >= 0).all(axis=-1) & np.isfinite(points).all(axis=-1)
    for place in np.argwhere(shown):
        y, x = points[tuple(place)][:2] * scale
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), pictures.colour(place[-1] + 1), "#000")
