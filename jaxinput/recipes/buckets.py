"""Groups of records, such as those of one orientation, that share the steps of a stream between them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from jaxinput.example import GEOMETRY, Geometry
from jaxinput.ops import canvases
from jaxinput.settings import Size, height_width
from jaxinput.source import Source
from jaxinput.transforms.canvas_resizes import is_landscape

MaxShapes = Annotated[int, msgspec.Meta(ge=1, le=32)]


class Buckets(NamedTuple):
    """Groups of records. All the rows of one step come from one group.

    Attributes:
        assignment: Integers [N]: each record's group, or -1 to leave the record out.
        fields: Per group, the fields that its examples start with.
    """

    assignment: np.ndarray
    fields: Sequence[Mapping[str, Any]] = ({},)

    @staticmethod
    def with_canvases(assignment: np.ndarray, canvases: Sequence[Size]) -> "Buckets":
        """Size buckets: a `Pad()` without a size pads each group to its own canvas."""
        return Buckets(assignment, [{GEOMETRY: Geometry(canvas=height_width(canvas))} for canvas in canvases])

    @staticmethod
    def by_size(source: Source, resized: Callable[[np.ndarray], np.ndarray], count: int, multiple: int) -> "Buckets":
        """At most `count` size buckets that waste little. `resized` gives what the [N, 2] stored sizes become."""
        sizes = source.image_sizes()
        known = np.minimum(*sizes.T) > 0
        sizes = sizes[known].astype(np.int64) if known.any() else np.ones((1, 2), np.int64)
        chosen, shapes = canvases.choose(resized(sizes), count=count, multiple=multiple)
        # An unreadable record stays in the plan, to fail or be skipped at its step, where most substitutes are.
        assignment = np.full(len(source), np.bincount(chosen).argmax(), np.int8)
        assignment[known] = chosen
        return Buckets.with_canvases(assignment, shapes)

    @staticmethod
    def by_orientation(source: Source, canvas: Size) -> "Buckets":
        """Two size buckets: landscape images on `canvas`, and the others on that canvas turned."""
        (heights, widths), (height, width) = source.image_sizes().T, height_width(canvas)
        portrait, readable = np.logical_not(is_landscape(heights, widths)), heights > 0
        # Unreadable records join the larger bucket, which has substitutes for them.
        portrait[~readable] = 2 * np.count_nonzero(portrait & readable) > np.count_nonzero(readable)
        return Buckets.with_canvases(portrait.astype(np.int8), [(height, width), (width, height)])
