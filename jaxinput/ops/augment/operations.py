"""The named operations of the policies: what each does to a scene at a level, where 10 is full strength."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxinput.ops.augment import colour, geometry
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.warp_parts import InsideMove, Part, PolicyMove

_INSIDE = "in:"


class Step(NamedTuple):
    """An operation of a policy. A name that starts with `in:` acts inside each box, not on the image."""

    name: str
    probability: float
    level: float


@dataclasses.dataclass(frozen=True)
class Scene:
    """An image with the boxes that some operations act in, and the moves that the other fields are to follow."""

    #: uint8 [H, W, 3], C-contiguous.
    image: np.ndarray
    #: float32 [N, 4], fractions of the image.
    boxes: np.ndarray
    #: Whether a box that leaves the image comes back as a strip on the border instead of being dropped.
    keep_border_strips: bool = False
    moves: tuple[Part, ...] = ()


def _factor(strength: float) -> float:
    return strength * 1.8 + 0.1


def _solarize(image: np.ndarray, strength: float) -> np.ndarray:
    # Past full strength the threshold wraps, as in the reference: RandAugment's level 15 relies on it.
    # At full strength exactly nothing is inverted, where the reference inverts everything.
    threshold = int(strength * 256)
    return colour.solarize(image, threshold if threshold == 256 else threshold % 256)


# Each takes the image and the strength, which is a tenth of the level.
_COLOUR: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "AutoContrast": lambda image, _: colour.auto_contrast(image),
    "Equalize": lambda image, _: colour.equalize(image),
    "Posterize": lambda image, strength: colour.posterize(image, int(strength * 4)),
    "Solarize": _solarize,
    "SolarizeAdd": lambda image, strength: colour.solarize_add(image, int(strength * 110)),
    "Color": lambda image, strength: colour.saturation(image, _factor(strength)),
    "Contrast": lambda image, strength: colour.contrast(image, _factor(strength)),
    "Brightness": lambda image, strength: colour.brightness(image, _factor(strength)),
    "Sharpness": lambda image, strength: colour.sharpness(image, _factor(strength)),
}

# Each takes the strength with its sign.
MOVES: dict[str, Callable[[float], geometry.Move]] = {
    "TranslateY": lambda strength: geometry.Translate(0, strength * 250),
    "TranslateX": lambda strength: geometry.Translate(1, strength * 250),
    "ShearY": lambda strength: geometry.Shear(0, strength * 0.3),
    "ShearX": lambda strength: geometry.Shear(1, strength * 0.3),
    "Rotate": lambda strength: geometry.Rotate(strength * 30),
}

_MOVES_INSIDE: dict[str, Callable[[float], geometry.Move]] = {
    **MOVES,
    "TranslateY": lambda strength: geometry.Translate(0, strength * 120),
    "TranslateX": lambda strength: geometry.Translate(1, strength * 120),
    "Flip": lambda _: geometry.Mirror(),
}


def apply(scene: Scene, step: Step, sign: int, draws: Draws) -> Scene:
    """Applies `step` with its probability. `sign`, 1 or -1, is the direction of a move."""
    name, strength = step.name, step.level / 10
    if name.startswith(_INSIDE):
        return _inside_boxes(scene, name.removeprefix(_INSIDE), step.probability / 3, strength, sign, draws)
    if not draws.chance(step.probability):
        return scene
    if name in MOVES:
        return _move(scene, MOVES[name](sign * strength))
    if name == "Cutout":
        image = _cutout(scene.image, int(strength * 100), draws)
    elif name == "BoxCutout":
        image = _box_cutout(scene, strength * 0.75, draws)
    else:
        image = _COLOUR[name](scene.image, strength)
    return dataclasses.replace(scene, image=image)


def _move(scene: Scene, move: geometry.Move) -> Scene:
    part = PolicyMove(scene.image.shape[:2], move, scene.keep_border_strips)
    boxes, kept = part.fractions(scene.boxes)
    image = geometry.move_image(scene.image, move)
    return dataclasses.replace(scene, image=image, boxes=boxes[kept], moves=(*scene.moves, part))


def _inside_boxes(scene: Scene, name: str, probability: float, strength: float, sign: int, draws: Draws) -> Scene:
    chosen = [_pixel_corners(scene, row) for row in draws.order(len(scene.boxes)) if draws.chance(probability)]
    regions = [(slice(y0, y1 + 1), slice(x0, x1 + 1)) for y0, x0, y1, x1 in filter(None, chosen)]
    if not regions:
        return scene
    image, moves = scene.image.copy(), list(scene.moves)
    for region in regions:
        patch = image[region].copy()
        if name in _MOVES_INSIDE:
            move = _MOVES_INSIDE[name](sign * strength)
            moves.append(InsideMove(image.shape[:2], move, region))
            image[region] = geometry.move_image(patch, move)
        elif name == "Cutout":
            image[region] = _cutout(patch, int(strength * 50), draws)
        else:
            image[region] = _COLOUR[name](patch, strength)
    return dataclasses.replace(scene, image=image, moves=tuple(moves))


def _cutout(image: np.ndarray, reach: int, draws: Draws) -> np.ndarray:
    height, width = image.shape[:2]
    return colour.cutout(image, (draws.integer(0, height - 1), draws.integer(0, width - 1)), (reach, reach))


def _box_cutout(scene: Scene, fraction: float, draws: Draws) -> np.ndarray:
    corners = _pixel_corners(scene, draws.integer(0, len(scene.boxes) - 1)) if len(scene.boxes) else None
    if corners is None:
        return scene.image
    y0, x0, y1, x1 = corners
    reach = int(fraction * ((y1 - y0 + 1) / 2)), int(fraction * ((x1 - x0 + 1) / 2))
    return colour.cutout(scene.image, (draws.integer(y0, y1), draws.integer(x0, x1)), reach)


def _pixel_corners(scene: Scene, row: int) -> tuple[int, int, int, int] | None:
    """A box's first and last row and column, or None if it holds no pixel."""
    height, width = scene.image.shape[:2]
    y0, x0, y1, x1 = (scene.boxes[row].clip(0, 1) * np.array([height, width] * 2, np.float32)).tolist()
    if y0 <= y1 and x0 <= x1 and y0 < height and x0 < width:
        return int(y0), int(x0), int(y1), int(x1)
    return None
