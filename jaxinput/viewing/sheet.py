"""The cards as one picture."""

import functools
import itertools
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from jaxinput.errors import MAX_PIXELS, ConfigError
from jaxinput.viewing.cards import Card, Marks
from jaxinput.viewing.markup import printable
from jaxinput.viewing.pictures import colour, legible

_GROUND, _INK, _FAINT = "#14161c", "#e9ebf0", "#98a0b0"
_GAP, _LINE, _LEAST_SIDE = 8, 15, 32
_ANCHOR_OPACITY = "48"

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def contact_sheet(cards: Sequence[Card], columns: int | None, width: int) -> Image.Image:
    columns = columns or min(2 ** math.ceil(math.log2(len(cards)) / 2), 8)
    side = (width - _GAP) // columns - _GAP
    tallest = max((card.canvas[0] / card.canvas[1] for card in cards if card.where), default=1)
    height = max(round(side * min(tallest, 2)), 1)
    down = height + 2 * _LINE + _GAP + 4
    size = columns * (side + _GAP) + _GAP, math.ceil(len(cards) / columns) * down + _GAP
    if side < _LEAST_SIDE or math.prod(size) > MAX_PIXELS:
        raise ConfigError(f"{len(cards)} pictures in {columns} columns do not suit a width of {width}. Change either.")
    sheet = Image.new("RGB", size, _GROUND)
    draw = ImageDraw.Draw(sheet)
    for number, card in enumerate(cards):
        left, top = _GAP + number % columns * (side + _GAP), _GAP + number // columns * down
        sheet.paste(_drawn(card, side, height), (left, top))
        for line, (text, ink) in enumerate(((card.title, _INK), (card.detail, _FAINT))):
            draw.text((left, top + height + 4 + line * _LINE), _fitted(text, _font(12), side), ink, _font(12))
    return sheet


def _drawn(card: Card, width: int, height: int) -> Image.Image:
    scale = min(height / card.canvas[0], width / card.canvas[1])
    size = max(round(card.canvas[1] * scale), 1), max(round(card.canvas[0] * scale), 1)
    picture = card.picture.resize(size, Image.Resampling.BILINEAR).convert("RGBA")
    if card.masks is not None:
        picture.alpha_composite(card.masks.resize(size, Image.Resampling.BILINEAR))
    # Drawn on a layer of their own, overlapping anchors do not add up to hide the picture.
    picture.alpha_composite(_outlines(card.anchors, size, scale, _ANCHOR_OPACITY, 1))
    picture.alpha_composite(_outlines(card.instances, size, scale, "ff", 2))
    draw, font = ImageDraw.Draw(picture), _font(10)
    for text, top, left, ground in itertools.compress(card.tags, legible(card.tags, scale)):
        text = _fitted(text, font, 0.6 * size[0])
        length = round(font.getlength(text)) + 4
        x = max(min(round(left * scale), size[0] - length), 0)
        y = max(round(top * scale) - (12 if len(card.instances.boxes) else 0), 0)
        draw.rectangle((x, y, x + length, y + 12), ground)
        draw.text((x + 2, y), text, _GROUND, font)
    return picture


def _outlines(marks: Marks, size: tuple[int, int], scale: float, opacity: str, width: int) -> Image.Image:
    layer = Image.new("RGBA", size)
    draw = ImageDraw.Draw(layer)
    for (top, left, bottom, right), number in zip((marks.boxes * scale).round(), marks.classes, strict=True):
        if bottom >= top and right >= left:  # A user's step may leave a box inverted, or not a number.
            draw.rectangle((left - 1, top - 1, right, bottom), outline=colour(number) + opacity, width=width)
    return layer


def _fitted(text: str, font: Font, width: float) -> str:
    text = printable(text)[:200]
    while len(text) > 3 and font.getlength(text) > width:
        text = text[:-4] + "..."
    return text


@functools.cache
def _font(size: int) -> Font:
    """Pillow's own font has Latin letters only, so a system's is tried first."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
