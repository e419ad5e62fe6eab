"""Gathers images and their instances into the columns of an index, with no Python object per instance.

Per image: `ids` and `id_is_text`, `files`, `origins` (its own annotation file, if it has one), `sizes` (as
annotated; zeros if not), `problems` (why it cannot be read; usually empty) and `starts` (its first instance).
Per instance: `boxes` (corners, in pixels or as fractions), `categories` (a place in the metadata's `used`),
`is_crowd`, `areas`, and `mask_spans` (where its mask is in `masks`). Where a dataset has them, `keypoints`, `quads`
and `segment_ids` are bytes with such spans too, and `further` has each image's other annotations as MessagePack.
"""

import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from jaxinput.errors import MAX_INSTANCES, MAX_PIXELS, ConfigError, DataError
from jaxinput.source import numeric_ids
from jaxinput.sources import paths
from jaxinput.sources.discovery.classes import CategoryId
from jaxinput.sources.discovery.listing import some
from jaxinput.sources.indexing import index_file

#: Well past any rounding or overhang, so larger numbers are pixels.
LARGEST_FRACTION = 2.0
MAX_KEYPOINTS = 1000

_FAR = 1e18  # Past this, a coordinate or an area would overflow float32 somewhere.
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BOX_FORMATS = ("xywh", "xyxy")


class Table:
    """Instances may be added before their image. Each names it by a number, which `finish` can translate."""

    def __init__(self) -> None:
        self.ids: list[int | str] = []
        self.files: list[str] = []
        self.problems: dict[int, str] = {}
        #: What was found in the dataset as a whole, as kind and message. Messages hold no absolute path.
        self.notes: dict[str, str] = {}
        self._origins: list[str] = []
        self._sizes = array.array("i")
        self._used: dict[CategoryId, int] = {}
        self._owners, self._categories, self._mask_lengths = (array.array("i") for _ in range(3))
        self._boxes, self._is_crowd, self._areas, self._masks = (bytearray() for _ in range(4))
        #: For some records, annotations of the whole image, such as `text`, as plain values.
        self.further: dict[int, dict[str, Any]] = {}
        self._blobs: dict[str, tuple[bytearray, array.array]] = {}

    def add_image(
        self, image_id: int | str, file: str, *, height: Any = None, width: Any = None, origin: str = ""
    ) -> int:
        """Returns the new record's index. A size that is absent, empty or not positive counts as unknown."""
        record = len(self.ids)
        self.ids.append(image_id)
        self.files.append(file)
        self._origins.append(origin)
        try:
            size = [round(float(side or 0)) for side in (height, width)]
        except (TypeError, ValueError, OverflowError):
            self.problems[record] = f"The annotated size, {width!r:.20} by {height!r:.20}, is not two numbers."
            size = [0, 0]
        if min(size) > 0 and size[0] * size[1] > MAX_PIXELS:
            self.problems[record] = (
                f"The image is annotated as {size[1]:.6g}x{size[0]:.6g}, past the limit of "
                f"{MAX_PIXELS // 10**6} megapixels. Scale it down or cut it into tiles."
            )
        self._sizes.extend(size if min(size) > 0 and record not in self.problems else (0, 0))
        return record

    def categories(self) -> list[CategoryId]:
        """Those that have occurred."""
        return list(self._used)

    def origin(self, record: int) -> str:
        """The record's own annotation file, or else its image."""
        return self._origins[record] or self.files[record]

    def add_instances(
        self,
        owners: Iterable[int],
        boxes: Any,
        categories: Iterable[CategoryId],
        *,
        is_crowd: Any = False,
        areas: Any = np.nan,
        masks: Sequence[Any] | None = None,
        further: Mapping[str, Sequence[bytes]] | None = None,
    ) -> None:
        """`boxes` are (ymin, xmin, ymax, xmax). A NaN area means the box's, and an empty mask means none.

        `further` may have each instance's `keypoints` (float32 y, x, visibility), `quads` (float32 y, x) or
        `segment_ids` (int32) as bytes, in the unit of the boxes. Empty ones mean no keypoints, or the box's corners.
        """
        for name, values in (further or {}).items():
            data, lengths = self._blobs.setdefault(name, (bytearray(), array.array("i")))
            lengths.frombytes(bytes(lengths.itemsize * (len(self._owners) - len(lengths))))
            lengths.extend(map(len, values))
            data += b"".join(values)
        boxes = _bounded(np.asarray(boxes, np.float64).reshape(-1, 4))
        with np.errstate(invalid="ignore"):
            box_areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
        areas = np.nan_to_num(_bounded(np.where(np.isnan(areas), box_areas, areas)), posinf=0, neginf=0)
        used = self._used
        self._owners.extend(owners)
        self._categories.extend([used.setdefault(category, len(used)) for category in categories])
        self._boxes += boxes.tobytes()
        self._is_crowd += np.broadcast_to(np.asarray(is_crowd, bool), len(boxes)).tobytes()
        self._areas += areas.astype(np.float32).tobytes()
        self._mask_lengths.extend([0] * len(boxes) if masks is None else map(len, masks))
        self._masks += b"".join(masks or ())

    def finish(
        self, records: np.ndarray | None = None, *, drop_duplicates: bool = False
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The columns and the metadata. `records[owner]` is an instance's record, or -1 to leave it out."""
        if not self.ids:
            raise DataError("The dataset lists no images.")
        owners = np.frombuffer(self._owners, np.int32)
        owners = owners if records is None else records[owners]
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        mask_ends = np.cumsum(np.frombuffer(self._mask_lengths, np.int32), dtype=np.int64)
        mask_starts = mask_ends - np.frombuffer(self._mask_lengths, np.int32)
        if repeats := self._repeats(owners, order, mask_starts, mask_ends):
            if drop_duplicates:
                order = order[~np.isin(order, repeats)]
            else:
                where = [self.origin(record) for record in np.unique(owners[repeats])[:11].tolist()]
                self.notes["duplicate_boxes"] = (
                    f"Objects are annotated twice, with the same class and box ({len(repeats):,}, in {some(where)}). "
                    "A model that finds each once loses score. Pass drop_duplicates=True to read them once."
                )
        counts = np.bincount(owners[order], minlength=len(self.ids))
        for record in np.flatnonzero(counts > MAX_INSTANCES).tolist():
            self.problems[record] = (
                f"The image has {counts[record]:,} instances, past the limit of {MAX_INSTANCES:,}. Cut it into tiles."
            )
        columns = {
            **index_file.pack("ids", map(str, self.ids)),
            **index_file.pack("files", self.files),
            **index_file.pack("origins", self._origins),
            **index_file.pack("problems", (self.problems.get(record, "") for record in range(len(self.ids)))),
            "id_is_text": np.array([isinstance(value, str) for value in self.ids]),
            "sizes": np.frombuffer(self._sizes, np.int32).reshape(-1, 2),
            "starts": np.concatenate([[0], np.cumsum(counts)]),
            "boxes": np.frombuffer(self._boxes, np.float64).reshape(-1, 4)[order],
            "categories": np.frombuffer(self._categories, np.int32)[order],
            "is_crowd": np.frombuffer(self._is_crowd, bool)[order],
            "areas": np.frombuffer(self._areas, np.float32)[order],
        }
        if self._masks:
            columns["masks"] = np.frombuffer(self._masks, np.uint8)
            columns["mask_spans"] = np.stack([mask_starts[order], mask_ends[order]], axis=1)
        for name, (data, own) in self._blobs.items():
            if data:
                lengths = np.pad(np.frombuffer(own, np.int32), (0, len(owners) - len(own)))
                ends = np.cumsum(lengths, dtype=np.int64)
                columns[name], columns[f"{name}.longest"] = np.frombuffer(data, np.uint8), lengths.max(keepdims=True)
                columns[f"{name}.spans"] = np.stack([(ends - lengths)[order], ends[order]], axis=1)
        if keys := sorted({key for values in self.further.values() for key in values}):
            values = (msgspec.msgpack.encode(self.further.get(record, {})) for record in range(len(self.ids)))
            columns |= index_file.pack("further", values) | index_file.pack("further.keys", keys)
        if (numbers := numeric_ids(self.ids)) is not None:
            columns["numeric_ids"] = numbers
        return columns, {"used": list(self._used), "notes": self.notes}

    def _repeats(
        self, owners: np.ndarray, rows: np.ndarray, mask_starts: np.ndarray, mask_ends: np.ndarray
    ) -> list[int]:
        """Those of `rows` that are equal in everything to an earlier instance of their image."""
        boxes = np.frombuffer(self._boxes, np.uint64).reshape(-1, 4)
        hashes = owners.astype(np.uint64)
        for column in (np.frombuffer(self._categories, np.uint32), *boxes.T):
            hashes *= _ODD_MULTIPLIER
            hashes ^= hashes >> np.uint64(29)
            hashes += column
        ordered = np.sort(hashes)
        suspects = rows[np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])[rows]]
        seen: dict[tuple[Any, ...], int] = {}
        for row in suspects.tolist():
            mask = bytes(self._masks[mask_starts[row] : mask_ends[row]])
            seen.setdefault((owners[row], self._categories[row], self._is_crowd[row], boxes[row].tobytes(), mask), row)
        return sorted(set(suspects.tolist()) - set(seen.values()))


def not_a_fraction(value: float) -> str:
    return f"{value:g} is not a fraction of the image. Divide pixels by the width and the height."


def check_box_format(box_format: str) -> None:
    if box_format not in _BOX_FORMATS:
        raise ConfigError(f"box_format must be 'xywh' or 'xyxy', not {box_format!r}.")


def corners(values: Any, box_format: str) -> np.ndarray:
    """float64 (ymin, xmin, ymax, xmax) from (x, y, width, height) or from (xmin, ymin, xmax, ymax)."""
    boxes = _bounded(np.asarray(values, np.float64).reshape(-1, 4)[:, [1, 0, 3, 2]])
    if box_format == "xywh":
        with np.errstate(invalid="ignore"):
            boxes[:, 2:] += boxes[:, :2]
    return boxes


def quads_of(boxes: np.ndarray, degrees: Any = 0) -> np.ndarray:
    """[N, 4, 2]: the corners as (y, x), clockwise from the top left, after a clockwise turn about the centre."""
    corners = boxes[:, [0, 1, 0, 3, 2, 3, 2, 1]].reshape(-1, 4, 2)
    if not np.any(degrees):
        return corners
    with np.errstate(invalid="ignore"):
        centres, angles = corners.mean(axis=1, keepdims=True), np.radians(degrees).reshape(-1, 1)
        y, x = np.moveaxis(corners - centres, 2, 0)
        return centres + np.stack([x * np.sin(angles) + y * np.cos(angles), x * np.cos(angles) - y * np.sin(angles)], 2)


def as_blobs(values: np.ndarray) -> list[bytes]:
    """Each instance's points, for `add_instances`."""
    return [each.tobytes() for each in _bounded(values).astype(np.float32)]


def turned(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """The bounds of boxes that are turned about their centres. Those with an angle of 0 stay exactly as they are."""
    with np.errstate(invalid="ignore"):
        cos, sin = (np.abs(function(np.radians(degrees))).round(12)[:, None] for function in (np.cos, np.sin))
        centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
        halves = halves * cos + halves[:, ::-1] * sin
        return np.where(degrees[:, None] == 0, boxes, np.hstack([centres - halves, centres + halves]))


def check_ids(ids: str) -> None:
    if ids not in ("stem", "path"):
        raise ConfigError(f"ids must be 'stem' or 'path', not {ids!r}.")


def record_ids(files: Sequence[str], ids: str) -> list[str]:
    """The ids of the records that are named after `files`, as the user's `ids=` asks."""
    top = paths.common_folder(files) if ids == "path" else None
    return [paths.stem(paths.relative(file, top) if top else paths.basename(file)) for file in files]


def note_repeated_ids(table: Table) -> None:
    """For formats whose ids are the stems of files."""
    files: dict[int | str, str] = {}
    shared = [file for key, file in zip(table.ids, table.files, strict=True) if files.setdefault(key, file) != file]
    if shared:
        table.notes["repeated_ids"] = (
            f"Images have the same id as an earlier one, so results cannot tell them apart ({len(shared):,}: "
            f"{some(shared)}). If they are in different folders, pass ids='path' for ids that include those."
        )


def box_format_notes(columns: dict[str, np.ndarray], box_format: str) -> dict[str, str]:
    """Says so if pixel boxes look as if they were written in another format than they were read in."""
    rows = np.arange(0, len(columns["boxes"]), len(columns["boxes"]) // 10_000 + 1)
    rows = rows[np.isfinite(columns["boxes"][rows]).all(axis=1)]
    if not len(rows):
        return {}
    near, far = np.hsplit(columns["boxes"][rows], 2)
    sizes = columns["sizes"][np.searchsorted(columns["starts"], rows, side="right") - 1]
    outside = ((far > sizes + 2) & (sizes > 0)).any(axis=1).mean()
    inverted = (far < near).any(axis=1).mean()
    if box_format == "xyxy" and inverted > 0.2:
        message = (
            f"{inverted:.0%} of the boxes end before they start, and will be dropped. If their last two "
            "numbers are a width and a height, pass box_format='xywh'."
        )
    elif box_format == "xywh" and outside > 0.2 and (far - near >= near).all():
        message = (
            f"{outside:.0%} of the boxes reach outside their image. If their last two numbers are the far "
            "corner and not a width and a height, pass box_format='xyxy'."
        )
    elif box_format == "xywh" and not sizes.any() and (far > 2 * near).all() and near.all(axis=1).sum() >= 20:
        message = (
            "Every box's last two numbers are above its first two. If they are the far corner and not a width and a "
            "height, pass box_format='xyxy'."
        )
    elif far.max() <= 2 and (far % 1).any():
        message = "No box reaches past the second pixel. If they are fractions, convert them to pixels."
    else:
        return {}
    return {"box_format": message}


def _bounded(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) > _FAR, np.copysign(np.inf, values), values)
