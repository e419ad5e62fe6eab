"""Judges on the whole dataset how its label maps hold their classes, so that all splits agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, ConfigError, DataError
from jaxinput.ops import map_codecs
from jaxinput.ops.map_codecs import IGNORED, Coding, colour_of
from jaxinput.progress import progress
from jaxinput.sources.discovery.listing import Listing, some, spread
from jaxinput.sources.formats.label_maps import palettes
from jaxinput.sources.formats.label_maps.palettes import ClassList
from jaxinput.sources.indexing import index_store
from jaxinput.sources.storage import Entry

_CODINGS = ("auto", "indexes", "binary", "threshold", "colours")
_SAMPLED = 64
_MOST_COLOURS = 255
_BINARY_NAMES = {0: "background", 1: "foreground"}


def check_coding(coding: str) -> None:
    if coding not in _CODINGS:
        raise ConfigError(f"coding must be one of {', '.join(map(repr, _CODINGS))}, not {coding!r}.")


def looks_like_map(listing: Listing, file: Entry) -> bool:
    """Whether an image has flat regions of few values, as a photograph has not."""
    values = _pixels(listing, file)
    if values is None:
        return False
    numbers = map_codecs.packed(values) if values.dtype == np.uint8 else values
    flat = numbers.size < 2 or (numbers.ravel()[1:] == numbers.ravel()[:-1]).mean() > 0.5
    few = len(np.unique(numbers))
    return bool(_is_soft(values) or few <= 32 or (flat and few <= (256 if values.dtype == np.uint8 else 4096)))


def looks_like_depth(listing: Listing, file: Entry) -> bool:
    return (values := _pixels(listing, file)) is not None and values.ndim == 2


def judge(
    listing: Listing, files: Sequence[Entry], root: str, listed: ClassList | None, coding: str
) -> tuple[Coding, dict[int, str]]:
    """The coding of the maps of all splits, and the names of the classes that it gives."""
    facts, names = _survey(listing, spread(files, _SAMPLED), root), dict(listed.names) if listed else {}
    greys, colours, kind = set(facts["values"]), set(facts["colours"]), coding
    if "_labelIds." in files[0].name and coding == "auto" and not listed:
        return Coding("indexes", classes=tuple(palettes.CITYSCAPES_TRAIN_IDS.items())), palettes.CITYSCAPES_NAMES
    if "_labelTrainIds." in files[0].name and not listed:
        names = palettes.CITYSCAPES_NAMES
    if coding == "auto":
        has_many = len(names) > 2  # Then 0 and 255 are a class and the ignored pixels.
        if facts["is_soft"] and len(colours) > 16 and not has_many:
            kind = "threshold"
            listing.note(
                "soft_label_maps",
                "The label maps are black and white with blurred edges, so they are divided at 128. Pass "
                "coding='threshold' to silence this.",
            )
        elif facts["has_colour"] or (listed and listed.colours and colours <= listed.colours.keys() and has_many):
            kind = "colours"
        else:
            kind = "binary" if IGNORED in greys and greys <= {0, IGNORED} and not has_many else "indexes"
    if kind == "colours":
        table = _colours(listing, files, root, listed, colours)
        return Coding("colours", tuple(table.items()), wide=max(table.values()) > IGNORED), names
    if kind != "indexes":
        return Coding(kind), dict(enumerate(names.values())) if len(names) == 2 else _BINARY_NAMES  # type: ignore[arg-type]
    if coding == "auto" and not names and len(greys) < 16 and IGNORED in greys and min(greys - {0}) >= 32:
        listing.note(
            "grey_label_maps",
            f"The label maps have the values {some(sorted(greys))}, which are read as class ids, with 255 ignored. If "
            "they are shades for classes, pass coding='colours'; if not, coding='indexes'.",
        )
    return Coding("indexes", wide=facts["is_wide"]), names


def _colours(
    listing: Listing, files: Sequence[Entry], root: str, listed: ClassList | None, sampled: set[int]
) -> dict[int, int]:
    """By the dataset's list, or VOC's colours, or else all the colours that occur, in order."""
    if listed and listed.colours:
        return {colour: index for colour, index in palettes.VOC_COLOURS.items() if index == IGNORED} | listed.colours
    if sampled <= palettes.VOC_COLOURS.keys():
        return palettes.VOC_COLOURS
    advice = "Name the classes' colours, as in colours={'background': (0, 0, 0), 'road': (128, 64, 128)}."
    if listed:
        raise DataError(f"The label maps have colours, and the list of classes has none. {advice}", listing.name)
    colours = sampled if len(sampled) > _MOST_COLOURS else _survey(listing, files, root)["colours"]
    if len(colours) > _MOST_COLOURS:
        raise DataError(
            f"The label maps have more than {_MOST_COLOURS} colours, as after resizing or JPEG compression, so they "
            "cannot be told into classes. Export them again as PNG.",
            listing.name,
        )
    ordered = sorted(colours, key=colour_of)
    listing.note(
        "unnamed_colours",
        f"The label maps' colours are numbered from 0 in this order: {some(list(map(colour_of, ordered)))}. A further "
        f"colour would change the numbers. {advice}",
    )
    return {colour: number for number, colour in enumerate(ordered)}


def _survey(listing: Listing, files: Sequence[Entry], root: str) -> dict[str, Any]:
    def one(file: Entry) -> tuple[np.ndarray, list[int], list[int]] | None:
        values, shown = _pixels(listing, file), _pixels(listing, file, colours=True)
        if values is None or shown is None:
            return None
        colours = _distinct(map_codecs.packed(shown)) if shown.dtype == np.uint8 else []
        return values, _distinct(values) if values.ndim == 2 else [], colours

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        facts: dict[str, Any] = {"has_colour": False, "is_wide": False, "is_soft": True}
        greys, colours = set[int](), set[int]()
        surveys = progress(listing.storage.map(one, files, near=root), label="Reading label maps", total=len(files))
        for values, own_greys, own_colours in filter(None, surveys):
            facts["has_colour"] |= values.ndim == 3
            facts["is_wide"] |= values.dtype != np.uint8
            facts["is_soft"] &= _is_soft(values) or not values.any()
            greys.update(own_greys)
            colours.update(own_colours if len(colours) <= _MOST_COLOURS else ())
        return {}, {**facts, "values": sorted(greys), "colours": sorted(colours)}

    return index_store.load("label-values-1", build, storage=listing.storage, root=root, sampled=files).metadata


def _distinct(values: np.ndarray) -> list[int]:
    flat = values.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))[: _MOST_COLOURS + 1].tolist()


def _is_soft(values: np.ndarray) -> bool:
    """Whether nearly all pixels are almost black or almost white, and some are neither exactly."""
    if values.dtype != np.uint8 or values.max() < 224:
        return False
    shades = np.count_nonzero(np.bincount(values.ravel(), minlength=256)[128:IGNORED])
    return bool(shades > 8 and ((values < 32) | (values > 223)).mean() > 0.9 and (values > 223).any())


def _pixels(listing: Listing, file: Entry, *, colours: bool = False) -> np.ndarray | None:
    """None for a damaged file, which is reported with its record."""
    try:
        return map_codecs.pixels(listing.storage.read(file.path, limit=MAX_RECORD_BYTES), colours=colours)
    except DataError:
        return None
