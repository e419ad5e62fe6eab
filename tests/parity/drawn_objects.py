"""The pictures that the detection references were run on. It needs only NumPy, since their environment imports it."""

import numpy as np

SIZES = [(480, 640), (333, 500), (640, 427), (375, 375), (201, 613), (900, 1400), (500, 281), (427, 640)]
#: Of a pixel grid, the part that the recordings hold.
SAMPLED = np.s_[3::23, 5::23]
#: The colours that a change of hue, saturation and value is recorded on, as an image.
COLOURS = (np.random.default_rng(0).random((16, 16, 3)) * 256).astype(np.uint8)
FLIP_IDX = (1, 0, 2)
QUANTILES = np.linspace(0, 1, 101)


def drawn(number):
    """Waves with some rectangles on them. Each has three keypoints."""
    rng, (height, width) = np.random.default_rng(number), SIZES[number]
    y, x = np.mgrid[:height, :width]
    image = 128 + 100 * np.sin(y[..., None] / (9, 14, 23) + x[..., None] / (17, 8, 11) + number)
    count = 2 + number
    sides = np.rint(0.04 * 15 ** rng.random((count, 2)) * (height, width))
    corners = np.rint(rng.random((count, 2)) * ((height, width) - sides))
    boxes = np.concatenate([corners, corners + sides], axis=1)
    for top, left, bottom, right in boxes.astype(int):
        image[top:bottom, left:right] = rng.random(3) * 255
    places = corners[:, None] + sides[:, None] * np.array([(0.2, 0.3), (0.3, 0.8), (0.9, 0.5)])
    return {
        "image": image.astype(np.uint8),
        "boxes": boxes,
        "classes": 1 + np.arange(count) % 3,
        "keypoints": np.concatenate([places, np.full((count, 3, 1), 2)], axis=-1),
    }


def with_points(source):
    """The examples with a turned box inside each box, and three of its corners as keypoints."""
    examples = []
    for example in source:
        low, high = np.asarray(example["boxes"]).reshape(-1, 1, 2, 2).transpose(2, 0, 1, 3)
        quads = low + (high - low) * np.array([(0, 0.3), (0.3, 1), (1, 0.7), (0.7, 0)])
        keypoints = np.concatenate([quads[:, :3], np.full((len(quads), 3, 1), 2)], axis=-1)
        examples.append({key: example[key] for key in ("image", "boxes", "classes")})
        examples[-1] |= {"quads": quads, "keypoints": keypoints}
    return examples


def measures(draws):
    """What is compared of training draws, each a (height, width) and [N, 4] cxcywh boxes in fractions of it."""
    sizes = np.array([size for size, _ in draws], np.float64)
    boxes = np.concatenate([boxes for _, boxes in draws])
    sides = boxes[:, 2:] * np.repeat(sizes[:, ::-1], [len(boxes) for _, boxes in draws], axis=0)
    return {
        "short_side": sizes.min(axis=1),
        "aspect": sizes[:, 1] / sizes[:, 0],
        "boxes_kept": np.array([len(boxes) for _, boxes in draws], np.float64),
        "box_scale": np.sqrt(sides.prod(axis=1)),
        "box_aspect": sides[:, 0] / sides[:, 1],
        "box_x": boxes[:, 0],
        "box_y": boxes[:, 1],
    }


FREQUENCIES = {1: "r", 2: "c", 3: "c", 4: "f", 5: "f"}


def federated(number):
    """An LVIS-like example, and 320 (boxes, scores, classes) near its objects."""
    rng = np.random.default_rng(number)
    corners, order = rng.random((4, 2)) * 100, rng.permutation(5) + 1
    boxes = np.concatenate([corners, corners + 10 + rng.random((4, 2)) * 140], axis=1).round()
    classes, picks = order[[0, 0, 1, 2]], rng.integers(0, 4, 320)
    noise = rng.random(320)
    found = boxes[picks] + (rng.random((320, 4)) * (-1, -1, 1, 1) * 150 * noise[:, None])
    guessed = np.where(rng.random(320) < 0.3, classes[picks], rng.integers(1, 6, 320))
    example = {"image": np.zeros((256, 256, 3), np.uint8), "boxes": boxes, "classes": classes}
    example |= {"negative_classes": order[3:4], "not_exhaustive_classes": order[1:2]}
    return example, (found, rng.random(320) ** 4 * 0.3 - noise, guessed)
