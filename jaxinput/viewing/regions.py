"""The targets of segmentation and depth as maps to draw, with a name on each large region."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from jaxinput.transforms.base import Transform
from jaxinput.transforms.label_maps import CleanLabelMap
from jaxinput.viewing.labellers import name_of
from jaxinput.viewing.pictures import Tag, colour
from jaxinput.viewing.rows import Fields

_MOST_NAMES, _GRID = 16, 128


def drawable(fields: Fields, steps: Sequence[Transform], names: Mapping[int, str]) -> tuple[Fields, list[Tag]]:
    """The fields under the standard keys, whose kinds say how they are drawn."""
    if "depths" in fields:
        return {**fields, "depth": fields["depths"]}, []
    if "segment_maps" in fields:
        classes = enumerate(fields.get("segment_classes", np.zeros(0)).tolist(), 1)
        texts = {number: name_of(each, names) for number, each in classes if each}
        return {**fields, "segment_map": fields["segment_maps"]}, _tags(fields["segment_maps"], texts)
    labels = fields.get("label_maps", fields.get("label_map"))
    if labels is None or labels.ndim != 2 or labels.dtype.kind not in "iu":
        return fields, []
    clean = next((each for each in steps if isinstance(each, CleanLabelMap)), CleanLabelMap())
    stored = np.where(labels == clean.ignore_value, 0, labels.astype(np.int32) + clean.reduce_zero_label)
    texts = {number: name_of(number, names) for number in np.unique(stored).tolist() if number}
    return {**fields, "label_map": stored} if "label_maps" in fields else fields, _tags(stored, texts)


def _tags(numbers: np.ndarray, texts: Mapping[int, str]) -> list[Tag]:
    """Each lies where its region is widest. The largest come first."""
    step, tags = max(max(numbers.shape) // _GRID, 1), []
    present, areas = np.unique(coarse := numbers[::step, ::step], return_counts=True)
    for number in [each for each in present[np.argsort(-areas)].tolist() if each in texts][:_MOST_NAMES]:
        depths = ndimage.distance_transform_edt(np.pad(coarse == number, 1))[1:-1, 1:-1]
        top, left = divmod(int(depths.argmax()), coarse.shape[1])
        tags.append(Tag(texts[number], top * step, left * step, colour(number)))
    return tags
