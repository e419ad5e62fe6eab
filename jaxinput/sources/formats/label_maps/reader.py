"""Label maps and depth: `images/` beside `masks/`, VOC, ADE20K, Cityscapes, or `a.jpg` beside `a_mask.png`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.ops.map_codecs import Coding
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import classes, image_files, pairing, split_lists, splits
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, PathLike, Reason, by_folder, spread
from jaxinput.sources.formats.label_maps import codings, layout, palettes
from jaxinput.sources.formats.label_maps.layout import DEPTH, LABEL_MAP, Pairs
from jaxinput.sources.image_sources import LabelledImages
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.map_files import MapFiles
from jaxinput.sources.storage import Entry

_WITHOUT_MAP = Reason("images_without_maps", "Images without a map", "Give each a map of the same name to use it.")
_WITHOUT_IMAGE = Reason("unread_label_maps", "Maps without an image of the same name", "Restore the images.")
_OTHER_MAPS = Reason("other_maps", "Other forms of the label maps")
_INSTANCES = Reason("unread_masks", "Maps of instances", "To train on instances, export the dataset as COCO JSON.")
_OF_INSTANCES = re.compile("instance(train)?id|segmentationobject", re.IGNORECASE)
_SNIFFED = 5


def recognises(listing: Listing) -> bool:
    """Class folders named "mask" and "image" hold photographs, so the files are looked into as well."""
    if not listing.folder or not image_files.count_named(listing, ANY_DEPTH) or not layout.may_be_present(listing):
        return False
    pairs = _pairs(listing, None, None)
    found = {
        key: [(a, b) for a, b in zip(pairs.pictures, files, strict=True) if b] for key, files in pairs.maps.items()
    }
    if 2 * sum(map(len, found.values())) < max(pairs.candidates, 1):
        return False
    for key, both in found.items():
        test = codings.looks_like_depth if key == DEPTH else codings.looks_like_map
        sample, is_twin = spread(both, _SNIFFED), paths.stem(both[0][0].path) == paths.stem(both[0][1].path)
        if is_twin and 2 * len(both) < len(pairs.pictures):
            continue
        if 2 * sum(test(listing, file) for _, file in sample) > len(sample):
            return True
    return False


def open(
    listing: Listing,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    maps: PathLike | None = None,
    class_names: classes.ClassNames | None = None,
    colours: Mapping[str, Sequence[int]] | None = None,
    coding: str = "auto",
    exif: str = "auto",
) -> Source:
    orientation.check_setting(exif)
    codings.check_coding(coding)
    pairs, root = _pairs(listing, images, maps), listing.root
    if not pairs.maps:
        raise DataError(
            "No image has a label map or depth of the same name. Open the images' folder, and pass that of the maps as "
            "maps=.",
            listing.name,
        )
    places = _in_split(listing, pairs, split)
    pictures = [pairs.pictures[place] for place in places]
    has_maps = any(files[place] for files in pairs.maps.values() for place in places)
    kind = "label-maps-1" if has_maps else "without-maps-1"
    index = index_store.load(
        kind, lambda: _build(root, pictures, has_maps), storage=listing.storage, root=root, listed=pictures
    )
    names: dict[int, str] = {}
    found = {}
    for key, files in pairs.maps.items():
        how = Coding("depth")
        if key == LABEL_MAP:
            how, names = _coding(listing, [file for file in files if file], colours, coding)
        if any(own := [files[place] for place in places]):
            found[key] = MapFiles(listing, own, how, root)
    class_map = classes.resolve({}, where=root, class_names=names if class_names is None else class_names, first=0)
    listing.set_aside(
        (file.path for file in pairs.others if _OF_INSTANCES.search(listing.relative(file.path))), _INSTANCES
    )
    listing.set_aside((file.path for file in pairs.others), _OTHER_MAPS)
    listing.unused_images = _WITHOUT_IMAGE
    return LabelledImages.of(listing, index, pictures, root=root, name=root, classes=class_map, exif=exif, maps=found)


def for_voc(
    listing: Listing, pictures: Sequence[Entry], tops: set[str], is_challenge: bool, wanted: Mapping[int, str]
) -> dict[str, MapFiles]:
    """The maps in the SegmentationClass of the folders `tops`, with the class ids of `wanted`."""
    near = sorted(top for top in tops if paths.is_inside(top, listing.root))
    found = [entry.path for top in near if (entry := pairing.find(listing, top, "SegmentationClass")) and entry.is_dir]
    if not found:
        return {}
    every, folder = [file for top in found for file in image_files.images_in(listing, top)], paths.parent(found[0])
    by_stem = {image_files.stem_key(file): file for file in every}
    files = [by_stem.get(image_files.stem_key(picture)) for picture in pictures]
    listing.set_aside(found, OTHER_SPLIT if listing.split else _WITHOUT_IMAGE)
    listing.set_aside([paths.join(top, "SegmentationObject") for top in near], _OTHER_MAPS)
    if not any(files):
        return {}
    try:
        listed = palettes.class_list(listing, [folder])
        how, names = codings.judge(listing, every, folder, listed, "auto")
    except DataError as error:  # The boxes are still of use.
        listing.note("unread_label_maps", f"The label maps are not read. {error.cause}")
        return {}
    names, numbers = names if listed else palettes.VOC_NAMES, {name: number for number, name in wanted.items()}
    if not listed and not is_challenge:
        listing.note("unread_label_maps", "The label maps are not read, since no class_names.txt names their values.")
        return {}
    moves = {0: 0, 255: 255} | {value: numbers.get(name, 0) for value, name in names.items()}
    if any(old != new for old, new in moves.items()):
        how = dataclasses.replace(how, classes=tuple(moves.items()), wide=max(moves.values()) > 255)
    return {LABEL_MAP: MapFiles(listing, files, how, folder)}


def _pairs(listing: Listing, images: PathLike | None, maps: PathLike | None) -> Pairs:
    own = image_files.images(listing, listing.files(ANY_DEPTH))
    if images is None and maps is None:
        return layout.pair(listing, own, listing.root)
    tops = [
        listing.root if each is None else image_files.given_folder(listing, each, listing.root)
        for each in (images, maps)
    ]
    pictures, files = (image_files.images(listing, listing.walk(top)) for top in tops)
    if paths.is_inside(tops[1], tops[0]):
        pictures = [file for file in pictures if not paths.is_inside(file.path, tops[1])]
    else:
        files = [file for file in files if not paths.is_inside(file.path, tops[0])]
    return layout.pair_with(pictures, tops[0], files, tops[1])


def _in_split(listing: Listing, pairs: Pairs, split: str | None) -> list[int]:
    """The places of the split's pictures. Those without a map are left out, unless the split has no map at all."""
    pictures, places = pairs.pictures, list(range(len(pairs.pictures)))
    parts = splits.by_folders(listing, by_folder(pictures), listing.root)
    is_chosen = any(parts) and (len(parts) > 1 or bool(split and splits.matching(parts, split)))
    lists = pairing.find(listing, listing.root, "ImageSets/Segmentation")
    if lists and split != splits.ALL:
        named = {paths.stem(file.name): file.path for file in listing.listdir(lists.path) if not file.is_dir}
        listing.set_aside([paths.parent(lists.path)], OTHER_SPLIT)
        stems = [paths.stem(picture.name) for picture in pictures]
        path = named[splits.select(listing, {name: [path] for name, path in named.items()}, split)]
        lines = split_lists.names_in(listing.read_text(path), stems)
        found = pairing.match(lines, stems)
        if None in found or not found:
            lost = next((line for line, place in zip(lines, found, strict=True) if place is None), "any")
            raise DataError(f"There is no image for {lost!r}. Restore it, or remove the line.", path)
        places = [place for place in found if place is not None]
    else:
        folder = split_lists.choose_folder(listing, dict.fromkeys(parts, ()), split) if is_chosen else None
        if folder is not None:
            folders = set(parts[folder])
            places = [place for place in places if paths.parent(pictures[place].path) in folders]
        inner = split_lists.apply(listing, [pictures[place].path for place in places], split, folder)
        if inner is None and not is_chosen and not lists:
            splits.select(listing, parts, split)
        places = places if inner is None else [places[place] for place in inner]
    outside = set(range(len(pictures))) - set(places)
    columns: list[Sequence[Entry | None]] = [pictures, *pairs.maps.values()]
    for files in columns:
        listing.set_aside((file.path for place in outside if (file := files[place])), OTHER_SPLIT)
    main = next(iter(pairs.maps.values()))
    if not any(main[place] for place in places):
        listing.note("no_annotations", "The images of this split have no maps.")
        return places
    listing.set_aside((pictures[place].path for place in places if not main[place]), _WITHOUT_MAP)
    return [place for place in places if main[place]]


def _coding(listing: Listing, files: list[Entry], colours: Any, coding: str) -> tuple[Coding, dict[int, str]]:
    folder = paths.parent(files[0].path)
    if colours is None:
        listed = palettes.class_list(listing, [listing.root, paths.parent(folder), folder])
        if (
            not listed
            and paths.basename(folder).startswith("SegmentationClass")
            and files[0].name[:3] in ("200", "201")
        ):
            listed = palettes.ClassList(palettes.VOC_NAMES, {})
    else:
        try:
            listed = palettes.of_colours([(str(name), tuple(map(int, rgb))) for name, rgb in colours.items()])
        except (TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"colours must map names to (red, green, blue), not {colours!r:.80}. {error}") from None
        coding = "colours"
    return codings.judge(listing, files, listing.root, listed, coding)


def _build(root: str, pictures: list[Entry], has_maps: bool) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """A split without maps is a plain folder of images, and has the ids of one."""
    found, top = table.Table(), paths.common_folder(picture.path for picture in pictures)
    for picture in pictures:
        name = paths.relative(picture.path, top)
        found.add_image(paths.stem(name) if has_maps else name, paths.relative(picture.path, root))
    return found.finish()
