"""labelme: a JSON file for each image, which may hold the image itself."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.annotated_images import AnnotatedImages
from jaxinput.sources.discovery import classes, pairing, text
from jaxinput.sources.discovery.listing import Listing, PathLike, by_folder, spread
from jaxinput.sources.formats import per_image
from jaxinput.sources.formats.shapes_table import Shape, joined, points
from jaxinput.sources.storage import Entry

_KEY = re.compile(r'"(shapes|imagePath)"\s*:')
_NO_OBJECTS = ("__ignore__", "_background_")


class _Labelme(AnnotatedImages):
    """A record whose image is missing has its annotation file as its path."""

    def _stored(self, index: int) -> bytes:
        data = super()._stored(index)
        if paths.suffix(self.path(index)) != ".json":
            return data
        try:
            return base64.b64decode(json.loads(text.decode(data))["imageData"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DataError(f"The embedded imageData cannot be read ({error}). Restore the image.") from None


def recognises(listing: Listing) -> bool:
    return bool(_files(listing, listing.with_suffix(".json")))


def open(
    listing: Listing,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    exif: str = "auto",
    check_sizes: bool = True,
) -> Source:
    format, exif = per_image.Format("labelme-2", parse, _files), orientation.check_setting(exif)
    return per_image.open(listing, format, split, images, class_names, _Labelme, exif=exif, check_sizes=check_sizes)


def parse(content: str) -> per_image.Annotation:
    """Shapes of one label and group_id are one object."""
    shapes: list[tuple[str | None, Shape]] = []
    unread = set()
    try:
        stored = json.loads(content.rstrip("\x1a"))
        for item in stored["shapes"]:
            name, kind, group = str(item["label"]), str(item.get("shape_type") or "polygon"), item.get("group_id")
            if item["label"] in (None, ""):
                raise DataError("A shape has no label. Give it one, or remove it.")
            if name in _NO_OBJECTS or (shape := _shape(name, kind, item["points"])) is None:
                unread.add(name if name in _NO_OBJECTS else kind[:40])
            else:
                shapes.append((None if group is None else str(group), shape))
        if isinstance(stored.get("flags"), dict) and any(stored["flags"].values()):
            unread.add("flags")
        image = pairing.portable(str(stored.get("imagePath") or ""))
        size, has_image = (stored.get("imageHeight"), stored.get("imageWidth")), bool(stored.get("imageData"))
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"This is not labelme's JSON ({type(error).__name__}: {error}). Save it again.") from None
    return per_image.Annotation(joined(shapes), size, image, has_image, sorted(unread))


def _shape(name: str, kind: str, values: Any) -> Shape | None:
    if kind == "rectangle":
        return Shape(name, points(values, 2))
    if kind in ("rotation", "oriented_rectangle"):
        return Shape(name, points(values, 4)[:4], is_quad=True)
    if kind == "polygon":
        return Shape(name, outline := points(values, 2), [outline] * (len(outline) > 2))
    if kind != "circle":
        return None
    (centre, edge, *_), steps = points(values, 2), np.linspace(0, 2 * np.pi, 64, endpoint=False)
    outline = centre + np.hypot(*(edge - centre)) * np.stack([np.cos(steps), np.sin(steps)], axis=1)
    return Shape(name, outline, [outline])


def _files(listing: Listing, files: Sequence[Entry]) -> list[Entry]:
    def is_labelme(group: list[Entry]) -> bool:
        return any(_KEY.search(text.decode(listing.head(file))) for file in spread(group, 8))

    groups = by_folder(file for file in files if paths.suffix(file.path) == ".json")
    return [file for group in groups.values() if is_labelme(group) for file in group]
