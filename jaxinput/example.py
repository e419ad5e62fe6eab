"""The example contract: a flat dict, in which keys that a dataset lacks are absent.

`image`        Encoded bytes or an [H, W, 3] array; between built-in transforms, a deferred image.
`orientation`  The EXIF orientation, 2 to 8, to apply when `image` is decoded. Absent means none.
`boxes`        float64 [N, 4], (ymin, xmin, ymax, xmax) in pixels of the current, upright image.
`classes`      int32 [N], from 1.
`is_crowd`     bool [N].
`areas`        float32 [N], in pixels of the stored image.
`masks`        An [N, H, W] array, or a list of N encoded masks. Each of those is an image file's bytes, a COCO
               `segmentation` value (polygons or RLE) parsed or as JSON bytes, or None for "not annotated".
`label`        One class for the whole example, from 0; -1 for none.
`video`        [T, H, W, C].
`audio`        float32 [L], with its `sample_rate`.
"""

from typing import Any

import numpy as np

from jaxinput.errors import DataError

Example = dict[str, Any]

INSTANCE_KEYS = ("boxes", "classes", "is_crowd", "areas", "masks")
# Holds the names of the user's own per-instance fields, as a tuple.
EXTRA_INSTANCE_KEYS = "_instance_keys"


def instance_keys(example: Example) -> list[str]:
    """The keys of `example` that have one entry per instance."""
    return [key for key in dict.fromkeys(INSTANCE_KEYS + example.get(EXTRA_INSTANCE_KEYS, ())) if key in example]


def select_instances(example: Example, rows: np.ndarray) -> Example:
    """Keeps the instances at the integer `rows`, in every per-instance field alike."""
    selected = dict(example)
    for key in instance_keys(example):
        value = example[key]
        if len(value) != len(example["boxes"]):
            raise DataError(f"There are {len(example['boxes'])} boxes, but {key!r} has {len(value)} entries.")
        selected[key] = [value[row] for row in rows.tolist()] if isinstance(value, list | tuple) else value[rows]
    return selected


def require(example: Example, key: str, user: str) -> Any:
    """Returns `example[key]`, or says who needs it and what the example has instead."""
    try:
        return example[key]
    except KeyError:
        present = ", ".join(name for name in example if not name.startswith("_"))
        raise DataError(f"{user} needs the field {key!r}, but the example has only: {present}.") from None
