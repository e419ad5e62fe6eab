"""SSD's and Mask R-CNN's positive targets, decoded, on shapes, whose classes 1, 2 and 3 are red, green and blue."""

import numpy as np

from jaxinput import Loader
from jaxinput.recipes import SSD, MaskRCNN

RAW = {"mean_rgb": 0, "stddev_rgb": 1}


def assert_on_objects(image, boxes, classes):
    """Each box that the picture's edge does not cut is well filled by its class's colour, on all four sides."""
    whole = (boxes[:, :2] > 2).all(axis=1) & (boxes[:, 2:] < np.array(image.shape[:2]) - 2).all(axis=1)
    for (top, left, bottom, right), kind in zip(boxes[whole].round().astype(int), classes[whole], strict=True):
        inside = image[top:bottom, left:right]
        coloured = inside[..., kind - 1] - np.delete(inside, kind - 1, axis=-1).max(axis=-1) > 50
        assert coloured.mean() > 0.4
        assert coloured.any(axis=0).mean() > 0.8 and coloured.any(axis=1).mean() > 0.8
    return whole.sum()


def test_ssd(shapes):
    recipe = SSD(**RAW, brightness=0, contrast=0, saturation=0, hue=0)
    batch = Loader(shapes, recipe, global_batch_size=16).batch_at(0, local=True)
    rows = zip(batch["images"], 300 * recipe.decode_boxes(batch["boxes"]), batch["classes"], strict=True)
    assert sum(assert_on_objects(image, boxes[kinds > 0], kinds[kinds > 0]) for image, boxes, kinds in rows) > 50


def test_mask_rcnn(shapes):
    recipe = MaskRCNN(**RAW, image_size=192, anchor_scale=4, jitter_min=0.8, jitter_max=1.3, include_mask=False)
    batch, checked = Loader(shapes, recipe, global_batch_size=32).batch_at(0, local=True), 0
    scores = np.concatenate([batch[f"score_targets_{level}"].reshape(32, -1) for level in range(2, 7)], axis=1)
    targets = np.concatenate([batch[f"box_targets_{level}"].reshape(32, -1, 4) for level in range(2, 7)], axis=1)
    for row, decoded in enumerate(recipe.decode_boxes(targets)):
        # These targets have no class, so each takes that of the ground truth box that it equals.
        boxes, truth = decoded[scores[row] == 1], batch["gt_boxes"][row] / batch["image_info"][row, 2]
        distances = np.abs(boxes[:, None] - truth).max(axis=2)
        assert (distances.min(axis=1) < 1e-2).all()
        classes = batch["gt_classes"][row, distances.argmin(axis=1), 0].astype(int)
        checked += assert_on_objects(batch["images"][row], boxes, classes)
    assert checked > 50
