"""DOTA: a text file for each image, with a line for each object: four corners in pixels, a class and a difficulty."""

import functools
from collections.abc import Sequence

from jaxinput.errors import DataError
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import classes, signatures, text
from jaxinput.sources.discovery.listing import Listing, PathLike, by_folder, spread
from jaxinput.sources.formats import per_image
from jaxinput.sources.formats.shapes_table import Shape, points
from jaxinput.sources.storage import Entry

# Version 1.0 has the first 15, and later versions add the others.
_CLASSES = (
    "plane baseball-diamond bridge ground-track-field small-vehicle large-vehicle ship tennis-court basketball-court "
    "storage-tank soccer-ball-field roundabout harbor swimming-pool helicopter container-crane airport helipad"
)


def recognises(listing: Listing) -> bool:
    return bool(_files(listing, listing.with_suffix(".txt")))


def open(
    listing: Listing,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    difficult_as_crowd: bool = False,
    exif: str = "auto",
) -> Source:
    read = functools.partial(parse, difficult_as_crowd=bool(difficult_as_crowd))
    format = per_image.Format("dota-crowds-1" if difficult_as_crowd else "dota-1", read, _files, _CLASSES.split())
    return per_image.open(listing, format, split, images, class_names, exif=orientation.check_setting(exif))


def parse(content: str, difficult_as_crowd: bool = False) -> per_image.Annotation:
    shapes = []
    for line in text.lines(content):
        if line.startswith(("imagesource", "gsd", "acquisition")):
            continue
        words = line.split()
        if len(words) < 9:
            raise DataError(f"The line {line!r:.60} is not eight numbers and a class. Correct or remove it.")
        difficult = words.pop() if len(words) > 9 and words[-1].isdigit() else "0"
        corners = points([text.number(word) for word in words[:8]])
        shapes.append(
            Shape(" ".join(words[8:]), corners, is_quad=True, is_crowd=difficult_as_crowd and difficult != "0")
        )
    return per_image.Annotation(shapes)


def _files(listing: Listing, files: Sequence[Entry]) -> list[Entry]:
    def is_dota(group: list[Entry]) -> bool:
        sample = spread([file for file in group if file.size > 16], 8)
        return any(signatures.DOTA_LINE.search(text.decode(listing.head(file))) for file in sample)

    texts = (
        file for file in files if paths.suffix(file.path) == ".txt" and file.name not in ("classes.txt", "labels.txt")
    )
    return [file for group in by_folder(texts).values() if is_dota(group) for file in group]
