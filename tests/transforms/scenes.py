"""Pictures whose objects can be found by colour, with a field of every kind, and the checks that these lie on them."""

import math

import numpy as np
from scipy import ndimage

from jaxinput import fields
from jaxinput.transforms.values import IMAGENET_MEAN, IMAGENET_STDDEV

#: Of the background, then of the classes. No blend of two, or of one and a grey, is near a third.
COLOURS = np.array([(0, 0, 255), (255, 0, 0), (0, 255, 0), (255, 255, 0), (255, 0, 255)])
FIELDS = {
    "parts": fields.LabelMap(fill=9),
    "heat": fields.Dense(fill=-1),
    "tips": fields.Points(flip_pairs=[(0, 1)], per_instance=True),
}


def scene(seed):
    """Up to four rectangles, each of its own class. `tips` are a left, a right and a lower point of each."""
    rng = np.random.default_rng(seed)
    height, width = rng.permutation([rng.integers(96, 112), rng.integers(116, 128)]).tolist()
    classes = rng.permutation(4)[: rng.integers(2, 5)] + 1
    labels, boxes = np.zeros((height, width), np.uint8), []
    for number, cell in zip(classes, rng.permutation(4), strict=False):
        top, left = np.array([cell // 2 * height // 2, cell % 2 * width // 2]) + rng.integers(1, 7, 2)
        bottom, right = np.array([top, left]) + rng.integers(32, 41, 2)
        labels[top:bottom, left:right] = number
        boxes.append((top, left, bottom, right))
    boxes = np.array(boxes, np.float64)
    places = (
        boxes[:, None, :2] + np.array([(0.35, 0.3), (0.35, 0.7), (0.7, 0.5)]) * (boxes[:, 2:] - boxes[:, :2])[:, None]
    )
    return {
        "image": COLOURS[labels].astype(np.uint8),
        "boxes": boxes,
        "classes": classes,
        "masks": labels == classes[:, None, None],
        "parts": labels,
        "heat": np.stack([labels * 10.0, labels * -5.0], axis=-1),
        "tips": np.concatenate([places, np.full((len(boxes), 3, 1), 2)], axis=-1),
    }


SCENES = [scene(seed) for seed in range(8)]


def found_by_colour(image):
    """Each pixel's class, 0 for the background, and -1 for padding and blends."""
    pixels = np.asarray(image, np.float32) * IMAGENET_STDDEV + IMAGENET_MEAN
    near = np.abs(pixels[:, :, None] - COLOURS).max(axis=-1) < 40
    return np.where(near.any(axis=-1), near.argmax(axis=-1), -1)


def core(region, margin=3):
    return ndimage.binary_erosion(region, iterations=margin)


def bounds(region):
    rows, columns = np.nonzero(region)
    return np.array([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1])


def assert_on_objects(row, *, tight=True, whole=True, blur=0):
    """Returns how many instances were seen. Boxes are `tight` unless turned; `whole` says no object was dropped.

    Resampling may have moved edges by `blur` pixels. Up to 4 are always allowed for.
    """
    found, seen, reach = found_by_colour(row["images"]), 0, max(blur, 4)
    half = math.ceil(reach / 2)  # An erosion takes this much from both sides of a strip.
    for number in range(len(COLOURS)):
        inside, heat = core(found == number, half + 1), np.abs(row["heat"] - (10 * number, -5 * number))
        assert not core((row["parts"] == number) != (found == number), half).any()
        assert not core((found == number) & (heat > 4).any(axis=2), half).any()
        if whole and number and inside.any():
            assert row["masks"][row["classes"] == number].any(axis=0)[inside].all()
    for box, number, mask, tips in zip(row["boxes"], row["classes"], row["masks"], row["tips"], strict=True):
        if number < 1:
            assert not mask.any()
            assert not tips[:, 2].any()
            continue
        assert not core((mask > 0) & (found != number), half + 1).any()
        near = ndimage.binary_dilation(found == number, iterations=half + 1)
        visible = tips[:, 2] > 0
        if core(mask).any():
            seen += 1
            slack = (bounds(mask) - box) * (1, 1, -1, -1)
            assert slack.min() > -reach
            assert not tight or slack.max() < reach
            assert all(near[min(int(y), len(near) - 1), min(int(x), near.shape[1] - 1)] for y, x, _ in tips[visible])
        assert ((tips[visible, :2] >= 0) & (tips[visible, :2] <= found.shape)).all()
        if visible.all():  # Left, right and lower keep their sense of rotation only if a mirror swaps the pair.
            (a, b), (c, d) = tips[1:, :2] - tips[0, :2]
            assert b * c - a * d > 0
    return seen


def rows_of(batch):
    return [{key: np.asarray(value[at]) for key, value in batch.items()} for at in np.flatnonzero(batch["valid"])]
