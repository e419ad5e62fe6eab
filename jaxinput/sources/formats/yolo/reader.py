"""YOLO: a text file for each image, with a line for each object: its class, then fractions of the image."""

import math
import re
from typing import Any

import numpy as np

from jaxinput.errors import MAX_INSTANCES, DataError
from jaxinput.example import Example
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import classes, image_files, text
from jaxinput.sources.discovery.listing import PathLike, Target
from jaxinput.sources.formats.yolo import yolo_layout
from jaxinput.sources.image_sources import AnnotatedImages
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry

_LARGEST_FRACTION = 2.0  # Well past any rounding or overhang, so such numbers are pixels.


class _YoloImages(AnnotatedImages):
    """The index holds boxes, areas and polygons (as float64 x, y pairs) in fractions of the image."""

    def _instances(self, index: int, height: int, width: int) -> Example:
        example = super()._instances(index, height, width)
        example["areas"] *= height * width
        if "masks" in example:
            example["masks"] = [
                mask and [(np.frombuffer(mask).reshape(-1, 2) * (width, height)).ravel().tolist()]
                for mask in example["masks"]
            ]
        return example

    def _fractions(self, stored: np.ndarray, height: int, width: int) -> np.ndarray:
        return stored

    def _box_frames(self) -> np.ndarray:
        return np.ones((len(self), 2), np.int32)


def recognises(target: Target) -> bool:
    return yolo_layout.is_present(target)


def open(
    target: Target,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    exif: str = "auto",
) -> Source:
    orientation.check_setting(exif)
    layout = yolo_layout.find(target, split, images)
    root, labels = layout.root, [label for _, label in layout.pairs if label]

    def read(label: Entry | None) -> bytes | DataError:
        try:
            return target.storage.read(label.path, limit=text.MAX_TEXT_BYTES) if label else b""
        except DataError as error:  # It is kept in the index, which must not depend on where the data lies.
            return DataError(error.cause.replace(f"{root}/", ""))

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        found = table.Table()
        contents = target.storage.map(read, [label for _, label in layout.pairs], near=root)
        shown = progress(contents, label="Indexing labels", total=len(layout.pairs))
        for (picture, label), content in zip(layout.pairs, shown, strict=True):
            record = found.add_image(
                image_files.stem(picture.name),
                paths.relative(picture.path, root),
                origin=paths.relative(label.path, root) if label else "",
            )
            try:
                _add_objects(found, record, content, layout.has_keypoints)
            except DataError as error:
                found.problems[record] = error.cause
        if bare := [picture.name for picture, label in layout.pairs if label is None]:
            found.notes["images_without_labels"] = (
                f"Images without a label file are read as background ({len(bare)}: {table.some(bare)})."
            )
        if layout.spare_labels:
            found.notes["labels_without_images"] = (
                f"Label files without an image are left out ({len(layout.spare_labels)}: "
                f"{table.some(layout.spare_labels)}). Restore the images, or remove the files."
            )
        return found.finish()

    index = index_store.load(
        "yolo-1",
        build,
        storage=target.storage,
        root=root,
        files=labels,
        listed=[picture for picture, _ in layout.pairs],
        settings=[layout.has_keypoints, layout.spare_labels],
    )
    return _YoloImages(
        index=index,
        storage=target.storage,
        name=target.name,
        root=root,
        location=image_files.Location(root),
        classes=classes.resolve(
            layout.names,
            where=target.name,
            used=index.metadata["used"],
            class_offset=1,
            class_names=class_names,
        ),
        exif=exif,
    )


def _add_objects(found: table.Table, record: int, content: bytes | DataError, has_keypoints: bool) -> None:
    if isinstance(content, DataError):
        raise content
    lines = text.decode(content).replace("\x1a", "").splitlines()
    objects = []
    for number, line in enumerate(lines, 1):
        if words := re.sub(r"[,;](\s|$)|;", " ", line.partition("#")[0]).split():
            try:
                objects.append(_object(words[0].split(",") if len(words) == 1 else words, has_keypoints))
            except DataError as error:
                raise DataError(f"Line {number}: {error.cause} Correct or remove the line.") from None
        if len(objects) > MAX_INSTANCES:
            raise DataError(f"The image has instances past the limit of {MAX_INSTANCES:,}. Cut it into tiles.")
    if objects:
        categories, boxes, masks = zip(*objects, strict=True)
        found.add_instances([record] * len(objects), boxes, categories, masks=masks)


def _object(words: list[str], has_keypoints: bool) -> tuple[int, list[float], bytes]:
    """A line's class, its corners, and its polygon if it is one."""
    category, *values = map(text.number, words[:5] if has_keypoints else words)
    if not 0 <= category < 2**31 - 1 or not category.is_integer():
        raise DataError(f"The class is {words[0]:.20}, not a whole number from 0.")
    if len(values) < 4 or len(values) % 2:
        raise DataError(
            f"The class is followed by {len(values)} numbers, but a box has 4 and a polygon 6, 8, ... "
            "Keypoints need kpt_shape in the YAML file, and confidences are not labels."
        )
    if far := [value for value in values if math.isfinite(value) and abs(value) > _LARGEST_FRACTION]:
        raise DataError(f"{far[0]:g} is not a fraction of the image. Divide pixels by the width and the height.")
    if len(values) == 4:
        x, y, width, height = values
        return int(category), [y - height / 2, x - width / 2, y + height / 2, x + width / 2], b""
    points = np.array(values).reshape(-1, 2)
    return int(category), [*points.min(axis=0)[::-1], *points.max(axis=0)[::-1]], points.tobytes()
