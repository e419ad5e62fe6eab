"""Parses YOLO label files. What the numbers after the first four mean is judged on all lines of the dataset."""

import array
import math
import re

import numpy as np

from jaxinput.errors import MAX_INSTANCES, ConfigError, DataError
from jaxinput.sources.discovery import text
from jaxinput.sources.discovery.listing import some
from jaxinput.sources.indexing.table import LARGEST_FRACTION, MAX_KEYPOINTS, Table, as_blobs, not_a_fraction

_OWN_FORMAT = "If the lines are not a class, a centre and a size, they are in another format: convert them."
_MOST = 0.9
_SEPARATOR = re.compile(r"[,;](\s|$)|;")
_AS_BOXES = "Pass line_format='box' to read the first four as a box and pass over the rest"


def check_line_format(line_format: str) -> None:
    if line_format not in ("auto", "box", "polygon"):
        raise ConfigError(f"line_format must be 'auto', 'box' or 'polygon', not {line_format!r}.")


class Lines:
    """Gathers the lines of all files, and then adds their objects to `table`.

    With `line_format="box"`, all after a line's first four numbers is passed over. With "polygon", more than four
    are a polygon. With "pose" they are keypoints, and `shape` is the dataset's kpt_shape.
    """

    def __init__(self, table: Table, line_format: str, shape: tuple[int, int] | None = None) -> None:
        self._table, self._format, self._shape = table, line_format, shape
        self._records, self._numbers, self._classes = (array.array("i") for _ in range(3))
        self._values, self._starts = array.array("d"), array.array("q", [0])
        self._ends_in_integer = bytearray()

    def add(self, record: int, content: str) -> None:
        """A file that cannot be parsed marks its record as bad."""
        rows = []
        for number, line in enumerate(content.replace("\x1a", "").splitlines(), 1):
            line = line.partition("#")[0]
            words = (_SEPARATOR.sub(" ", line) if "," in line or ";" in line else line).split()
            try:
                if words:
                    rows.append((number, *self._parse(words[0].split(",") if len(words) == 1 else words)))
            except DataError as error:
                self._refuse(record, number, f"{error.cause} Correct or remove the line.")
                return
            if len(rows) > MAX_INSTANCES:
                self._table.problems[record] = (
                    f"The image has instances past the limit of {MAX_INSTANCES:,}. Cut it into tiles."
                )
                return
        for number, category, values, ends_in_integer in rows:
            self._records.append(record)
            self._numbers.append(number)
            self._classes.append(category)
            self._values.extend(values)
            self._starts.append(len(self._values))
            self._ends_in_integer.append(ends_in_integer)

    def finish(self) -> None:
        values, starts = np.frombuffer(self._values), np.frombuffer(self._starts, np.int64)
        counts, records = np.diff(starts), np.frombuffer(self._records, np.int32)
        first_four = values[starts[:-1, None] + np.arange(4)]
        long = np.flatnonzero(counts > 4).tolist()
        rows = [values[starts[row] : starts[row + 1]] for row in long]
        reading = self._judge(long, rows) if long and self._format == "auto" else self._format

        with np.errstate(invalid="ignore"):
            centres, halves = first_four[:, 1::-1], first_four[:, :1:-1] / 2
            boxes = np.hstack([centres - halves, centres + halves])
        masks = [b""] * len(counts)
        causes = {
            row: _far(first_four[row])
            for row in np.flatnonzero((np.abs(first_four) > LARGEST_FRACTION).any(axis=1)).tolist()
        }
        for row, numbers in zip(long, rows, strict=True):
            if cause := self._why_not(reading, numbers):
                causes[row] = cause
            elif reading == "polygon":
                points = numbers.reshape(-1, 2)
                boxes[row], masks[row] = [*points.min(axis=0)[::-1], *points.max(axis=0)[::-1]], points.tobytes()
        for row, cause in sorted(causes.items()):
            if cause:
                self._refuse(self._records[row], self._numbers[row], cause)
        good = np.flatnonzero(~np.isin(records, list(self._table.problems)))
        categories = np.frombuffer(self._classes, np.int32)[good].tolist()
        further = {}
        if reading == "pose":
            by_row = self._keypoints(long, rows)
            further["keypoints"] = [by_row.get(row, b"") for row in good.tolist()]
        elif reading == "polygon" and len(good) and (counts[good] == 8).all():
            further["quads"] = as_blobs(values[starts[good, None] + np.arange(8)].reshape(-1, 4, 2)[..., ::-1])
        self._table.add_instances(
            records[good].tolist(),
            boxes[good],
            categories,
            masks=[masks[row] for row in good.tolist()],
            further=further,
        )
        self._note_corners(first_four[good][counts[good] == 4])

    def _keypoints(self, long: list[int], rows: list[np.ndarray]) -> dict[int, bytes]:
        """Points without a visibility are visible, unless they are negative or at (0, 0)."""
        usual = int(np.bincount([4, *map(len, rows), *map(len, rows)]).argmax()) - 4
        count, width = self._shape or (min(usual // 3, MAX_KEYPOINTS), 3)
        points, others = {}, []
        for row, numbers in zip(long, rows, strict=True):
            if len(numbers) != 4 + count * width or not np.isfinite(numbers).all():
                others.append(f"{self._table.origin(self._records[row])}, line {self._numbers[row]}")
                continue
            own = numbers[4:].reshape(count, width)
            visible = own[:, 2] if width == 3 else 2.0 * (own.any(axis=1) & (own >= 0).all(axis=1))
            (points[row],) = as_blobs(np.stack([own[:, 1], own[:, 0], visible], axis=1)[None])
        if others:
            self._table.notes["unread_fields"] = (
                f"Lines do not have {count} keypoints of {width} numbers, so theirs are read as unlabelled "
                f"({len(others):,}: {some(others)}). Correct them, or kpt_shape."
            )
        return points

    def _parse(self, words: list[str]) -> tuple[int, list[float], bool]:
        words = words[:5] if self._format == "box" else words
        try:
            category, *values = map(float, words)
        except ValueError:
            category, *values = map(text.number, words)
        if not 0 <= category < 2**31 - 1 or not category.is_integer():
            raise DataError(f"The class is {words[0]:.20}, not a whole number from 0.")
        if len(values) < 4:
            raise DataError(_wrong_count(len(values)))
        return int(category), values, words[-1].isdigit()

    def _refuse(self, record: int, number: int, cause: str) -> None:
        self._table.problems.setdefault(record, f"Line {number}: {cause}")

    def _judge(self, long: list[int], rows: list[np.ndarray]) -> str:
        """What the lines of more than four numbers are: "polygon", "pose" or "tracks"."""
        usual = int(np.bincount([len(numbers) for numbers in rows]).argmax())
        alike = [numbers for numbers in rows if len(numbers) == usual]
        example = f"as in {self._table.origin(self._records[long[0]])!r}"
        if sum(map(_is_pose, alike)) >= _MOST * len(rows):
            self._table.notes["two_readings"] = (
                f"Lines are read as a box and {(usual - 4) // 3} keypoints, {example}. Add kpt_shape to the YAML file "
                "to silence this; or, if they are polygons, pass line_format='polygon'."
            )
            return "pose"
        is_tracked = usual == 6 and len(alike) == len(self._records) and all(self._ends_in_integer)
        if is_tracked and any(0 < numbers[4] < 1 for numbers in rows):
            return "tracks"
        if usual % 2 == 0 and len(alike) == len(rows) and _are_points_in_box(np.array(alike)):
            self._table.notes["two_readings"] = (
                f"Lines of {usual} numbers are read as polygons, but also fit a box with keypoints inside it, "
                f"{example}. {_AS_BOXES}, or line_format='polygon' to silence this."
            )
        return "polygon"

    def _why_not(self, reading: str, numbers: np.ndarray) -> str | None:
        if reading == "pose":
            return (
                None
                if self._format == "pose" or _is_pose(numbers)
                else "It is no box with keypoints, as the other lines are. Correct or remove the line."
            )
        if reading == "tracks":
            return (
                "The class is followed by 6 numbers that end in a whole one, as in a tracker's output, but confidences "
                f"are not labels. {_AS_BOXES}, or line_format='polygon' if they are triangles."
            )
        if len(numbers) % 2 or (self._format == "auto" and _is_pose(numbers) and (numbers[6::3] == 2).any()):
            return f"{_wrong_count(len(numbers))} {_AS_BOXES}."
        return _far(numbers)

    def _note_corners(self, numbers: np.ndarray) -> None:
        numbers = numbers[np.isfinite(numbers).all(axis=1)]
        first, second = numbers[:, :2], numbers[:, 2:]
        outside = ((first - second / 2 < -0.02) | (first + second / 2 > 1.02)).any(axis=1)
        if len(numbers) and outside.mean() > 0.5:
            meant = "two corners" if (second > first).all() else "a corner and a size"
            self._table.notes["box_format"] = (
                f"{outside.mean():.0%} of the boxes reach outside their image. If their numbers are {meant}, convert "
                "them to a centre, a width and a height."
            )


def _wrong_count(count: int) -> str:
    return (
        f"The class is followed by {count} numbers, but a box has 4 and a polygon 6, 8, ... Keypoints need kpt_shape "
        "in the YAML file, and confidences are not labels."
    )


def _far(numbers: np.ndarray) -> str | None:
    if not (np.abs(numbers) > LARGEST_FRACTION).any():
        return None
    far = next((value for value in numbers.tolist() if math.isfinite(value) and abs(value) > LARGEST_FRACTION), None)
    return None if far is None else f"{not_a_fraction(far)} {_OWN_FORMAT}"


def _is_pose(numbers: np.ndarray) -> bool:
    """Whether every third number after the box is a visibility."""
    return len(numbers) % 3 == 1 and set(numbers[6::3].tolist()) <= {0, 1, 2}


def _are_points_in_box(lines: np.ndarray) -> bool:
    """Whether the lines' points lie in their boxes. In a polygon the second pair would too, which here is a size."""
    points = lines.reshape(len(lines), -1, 2)
    with np.errstate(invalid="ignore"):
        inside = (np.abs(points - points[:, :1]) <= points[:, 1:2] / 2 + 0.01).all(axis=2)
    return bool((inside[:, 2:] | ~points[:, 2:].any(axis=2)).all(axis=1).mean() >= _MOST and inside[:, 1].mean() < 0.5)
