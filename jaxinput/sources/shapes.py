"""Draws a small detection dataset, so that the demo, the examples and the tests need no download."""

import json
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from jaxinput.errors import ConfigError

_NAMES = ("circle", "square", "triangle")
_TURNS = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_OUTLINES = (
    np.stack([np.cos(_TURNS), np.sin(_TURNS)], axis=1) / 2 + 0.5,
    np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    np.array([(0.5, 0), (1, 1), (0, 1)]),
)


def write_shapes(
    folder: str | os.PathLike[str],
    count: int = 256,
    *,
    seed: int = 0,
    image_sides: tuple[int, int] = (320, 640),
    object_sides: tuple[int, int] = (40, 160),
) -> Path:
    """Writes `count` JPEGs and COCO annotations with masks into an empty or new folder; returns the JSON's path.

    Each picture is grey, with one to five red circles, green squares and blue triangles that do not overlap.
    The sides of pictures and of objects are drawn from the given ranges of pixels.
    """
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty. Give a new folder for the shapes.")
    if not 0 < object_sides[0] <= object_sides[1] <= image_sides[0] <= image_sides[1]:
        raise ConfigError(f"Objects of {object_sides} pixels must fit pictures of {image_sides}.")
    (folder / "images").mkdir(parents=True)
    rng = np.random.default_rng(seed)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id in range(1, count + 1):
        width, height = rng.integers(*image_sides, 2, endpoint=True).tolist()
        clouds = Image.fromarray(rng.integers(70, 190, (5, 5), np.uint8))
        picture = clouds.resize((width, height), Image.Resampling.BICUBIC).convert("RGB")
        for corner, sides in _places(rng, np.array([width, height]), object_sides):
            kind = int(rng.integers(len(_NAMES)))
            colour = rng.integers(0, 70, 3) + 185 * np.eye(3, dtype=int)[kind]
            outline = corner + _OUTLINES[kind] * sides
            # Pillow takes the centres of the outermost pixels, and COCO their outer edges.
            drawn = corner + _OUTLINES[kind] * (sides - 1)
            ImageDraw.Draw(picture).polygon(drawn.round().ravel().tolist(), fill=tuple(colour.tolist()))
            x, y = outline.T
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": kind + 1,
                "bbox": [*corner.tolist(), *sides.tolist()],
                "area": round(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2, 2),
                "iscrowd": 0,
                "segmentation": [outline.round(2).ravel().tolist()],
            }
            annotations.append(annotation)
        name = f"{image_id:06d}.jpg"
        picture.save(folder / "images" / name, quality=90)
        images.append({"id": image_id, "file_name": name, "height": height, "width": width})
    categories = [{"id": number, "name": name} for number, name in enumerate(_NAMES, 1)]
    path = folder / "annotations.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def _places(
    rng: np.random.Generator, canvas: np.ndarray, object_sides: tuple[int, int]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The (x, y) corners and the sides of boxes that do not overlap."""
    places: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(rng.integers(1, 6)):
        sides = (rng.uniform(*object_sides) * rng.uniform(0.8, 1.25, 2)).round().clip(*object_sides).astype(int)
        corner = rng.integers(0, canvas - sides, endpoint=True)
        if all((corner >= at + size).any() or (at >= corner + sides).any() for at, size in places):
            places.append((corner, sides))
    return places
