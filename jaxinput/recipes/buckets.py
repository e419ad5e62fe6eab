"""Groups of records, such as those of one orientation, that share the steps of a stream between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.example import GEOMETRY, Geometry
from jaxinput.settings import Size, height_width
from jaxinput.source import Source
from jaxinput.transforms.canvas_resizes import is_landscape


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
    def by_orientation(source: Source, canvas: Size) -> "Buckets":
        """Two size buckets: landscape images on `canvas`, and the others on that canvas turned."""
        (heights, widths), (height, width) = source.image_sizes().T, height_width(canvas)
        portrait, readable = np.logical_not(is_landscape(heights, widths)), heights > 0
        # Unreadable records join the larger bucket, which has substitutes for them.
        portrait[~readable] = 2 * np.count_nonzero(portrait & readable) > np.count_nonzero(readable)
        return Buckets.with_canvases(portrait.astype(np.int8), [(height, width), (width, height)])
