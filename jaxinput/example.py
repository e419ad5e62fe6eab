"""The example contract: a flat dict, in which keys that a dataset lacks are absent.

`image`        Encoded bytes, a path or an [H, W, 3] array; between built-in transforms, a deferred image.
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

`jaxinput.fields` describes label maps, depth, keypoints and the user's own fields.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxinput.errors import DataError

if TYPE_CHECKING:
    from jaxinput.fields import Kind
    from jaxinput.ops.warp import Warp

Example = dict[str, Any]

INSTANCE_KEYS = ("boxes", "classes", "is_crowd", "areas", "masks")
#: [N, K, 2 or 3] points, which belong to the N instances without being declared.
INSTANCE_POINT_KEYS = ("keypoints", "quads")
#: A stored record may name its own per-instance fields under this key.
EXTRA_INSTANCE_KEYS = "_instance_keys"
#: A source names under this key the annotations that `Decode` drops unless a recipe asks for them.
OPTIONAL_KEYS = "_optional"
#: A record that `convert` has shrunk has its original height and width under this key, and then the stored ones.
SHRUNK = "_shrunk"
GEOMETRY = "_geometry"


class Geometry(NamedTuple):
    """All that the transforms note about an example, under the key `GEOMETRY`."""

    #: The declared fields.
    kinds: Mapping[str, "Kind"] = {}
    #: The fields that have one entry per box, besides the standard ones.
    instance_keys: tuple[str, ...] = ()
    #: Shell-style patterns of the fields that the user wants in the batch.
    kept: tuple[str, ...] = ()
    #: The height and width that the example's size bucket pads to.
    canvas: tuple[int, int] | None = None
    #: The warps so far. They start again where a user's function has changed the image's size.
    warps: tuple["Warp", ...] = ()
    #: The transform that has mixed other records in.
    combined_by: str | None = None
    #: The transform that has made targets for the canvas as it is.
    labelled_by: str | None = None
    #: While the way back is traced: each user's transform that did something without a warp, and what.
    unexplained: tuple[tuple[str, str], ...] = ()
    #: The scales and the biases of a normalisation that is in the pixels already, since they have been rendered.
    levels: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    #: The masks before the resize, for the one reference that samples those.
    unresized: Any = None


_UNTOUCHED = Geometry()


def geometry_of(example: Example) -> Geometry:
    return example.get(GEOMETRY, _UNTOUCHED)


def noted(example: Example, **changes: Any) -> Example:
    """A new example, with these changes to its `Geometry`."""
    return {**example, GEOMETRY: geometry_of(example)._replace(**changes)}


def original_size(example: Example, size: tuple[int, int]) -> tuple[int, int]:
    """What the example's image, which came from its source with this `size`, measured before it was shrunk."""
    sides = example.get(SHRUNK)
    return (sides[0], sides[1]) if sides is not None and (sides[2], sides[3]) == size else size


def is_declared(example: Example, key: str) -> bool:
    kind = geometry_of(example).kinds.get(key)
    return kind is not None and not kind._implied


def instance_keys(example: Example) -> list[str]:
    """The keys of `example` that have one entry per instance."""
    geometry = geometry_of(example)
    keys = INSTANCE_KEYS + geometry.instance_keys + example.get(EXTRA_INSTANCE_KEYS, ())
    for key in INSTANCE_POINT_KEYS:
        if key in example and "boxes" in example and (key not in geometry.kinds or geometry.kinds[key].moves):
            shape = shape_of(example[key])
            keys += (key,) if len(shape) == 3 and shape[0] == len(example["boxes"]) else ()
    return list(filter(example.__contains__, dict.fromkeys(keys)))


def with_instance_field(example: Example, key: str, values: Any) -> Example:
    """Adds a field that is filtered and padded with `boxes` from now on."""
    others = geometry_of(example).instance_keys
    example = dict(example) if key in others else noted(example, instance_keys=(*others, key))
    example[key] = values
    return example


def shape_of(value: Any) -> tuple[int, ...]:
    """() for what is no array, such as a ragged list."""
    try:
        return value.shape if hasattr(value, "shape") else np.shape(value)
    except ValueError:
        return ()


def select_instances(example: Example, rows: np.ndarray) -> Example:
    """Keeps the instances at the integer `rows`, in every per-instance field alike."""
    selected = dict(example)
    for key in instance_keys(example):
        value = example[key]
        if len(value) != len(example["boxes"]):
            raise DataError(f"There are {len(example['boxes'])} boxes, but {key!r} has {len(value)} entries.")
        if type(value) is np.ndarray:
            selected[key] = value.take(rows, 0)
        else:
            selected[key] = [value[row] for row in rows.tolist()] if isinstance(value, (list, tuple)) else value[rows]
    return selected


def require(example: Example, key: str, user: str) -> Any:
    """Returns `example[key]`, or says who needs it and what the example has instead."""
    try:
        return example[key]
    except KeyError:
        present = ", ".join(name for name in example if not name.startswith("_"))
        raise DataError(f"{user} needs the field {key!r}, but the example has only: {present}.") from None
