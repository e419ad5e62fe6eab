"""Pascal VOC: an XML file for each image."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jaxinput.errors import DataError
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.annotated_images import AnnotatedImages
from jaxinput.sources.discovery import class_lists, classes, image_files, pairing, splits
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, PathLike, Reason, some
from jaxinput.sources.formats.label_maps import palettes
from jaxinput.sources.formats.label_maps import reader as label_maps
from jaxinput.sources.formats.voc import layout, voc_xml
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry

_CLASS_LISTS = ("class_names.txt", "labelmap.txt", "classes.txt", "labels.txt", "predefined_classes.txt")
_BARE_IMAGES = Reason(
    "images_without_annotations",
    "Images without an XML file",
    "To train on one as background, give it an XML file without objects.",
)
_IMAGES_A_FILE = 4
_MISSED = "read only the first box of an object, and did not apply CVAT's rotations"


def recognises(listing: Listing) -> bool:
    """Not for many images with a few stray XML files that belong to none of them."""
    files = layout.annotation_files(listing)
    if not files or _IMAGES_A_FILE * len(files) >= image_files.count_named(listing, ANY_DEPTH):
        return bool(files)
    pictures = listing.with_suffix(*image_files.SUFFIXES, depth=ANY_DEPTH)
    return not set(map(image_files.stem_key, files)).isdisjoint(map(image_files.stem_key, pictures))


def open(
    listing: Listing,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    label_map: PathLike | Literal[False] | None = None,
    difficult_as_crowd: bool = False,
    drop_duplicates: bool = False,
    ids: str = "stem",
    box_format: str = "xyxy",
    exif: str = "auto",
    check_sizes: bool = True,
) -> Source:
    orientation.check_setting(exif)
    table.check_box_format(box_format)
    table.check_ids(ids)
    every = layout.annotation_files(listing)
    if not every:
        raise DataError("This holds no Pascal VOC files: XML whose root is <annotation>.", listing.name)
    root = listing.folder or paths.common_folder(entry.path for entry in every)
    files = layout.in_split(listing, root, every, split)
    places, elsewhere = layout.pictures_of(listing, files, every, images)
    usual = {place: image_files.images_in(listing, place) if place else [] for place in dict.fromkeys(places.values())}

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        found = table.Table()
        annotations, encoding_note = voc_xml.read(listing, files)
        finders = {place: _finder(pictures) for place, pictures in usual.items()}
        record_ids = table.record_ids([file.path for file in files], ids)
        for record_id, file, annotation in zip(record_ids, files, annotations, strict=True):
            picture = elsewhere.get(file.path) or finders[places[paths.parent(file.path)]](file, annotation.filename)
            name = paths.relative(picture.path, root) if picture else paths.stem(file.name)
            size = {"height": annotation.height, "width": annotation.width}
            record = found.add_image(record_id, name, origin=paths.relative(file.path, root), **size)
            if annotation.problem or picture is None:
                lost = f"There is no image named {annotation.filename or name!r:.200} or like the XML file. Restore it."
                found.problems[record] = annotation.problem or lost
            elif annotation.objects:
                names, boxes, rotations, difficult = zip(*annotation.objects, strict=True)
                corners = table.corners(boxes, box_format)
                quads = {"quads": table.as_blobs(table.quads_of(corners, rotations))} if any(rotations) else None
                corners = table.turned(corners, np.array(rotations)) if any(rotations) else corners
                is_crowd = difficult_as_crowd and difficult
                found.add_instances([record] * len(names), corners, names, is_crowd=is_crowd, further=quads)
        if encoding_note:
            found.notes["encoding"] = encoding_note
        if tags := sorted({f"<{tag}>" for annotation in annotations for tag in annotation.unread_tags}):
            found.notes["unread_fields"] = f"The {', '.join(tags)} elements of objects are not read."
        table.note_repeated_ids(found)
        columns, metadata = found.finish(drop_duplicates=drop_duplicates)
        found.notes.update(table.box_format_notes(columns, box_format))
        return columns, metadata

    settings = [box_format, bool(difficult_as_crowd)]
    former = index_store.Former(
        "voc-1", [*settings, files == every and bool(listing.folder)], missed=lambda old: _MISSED
    )
    index = index_store.load(
        "voc-2",
        build,
        storage=listing.storage,
        root=root,
        files=files,
        listed=[*(entry for entries in usual.values() for entry in entries), *elsewhere.values()],
        settings=[*settings, bool(drop_duplicates), ids, listing.encoding],
        former=None if drop_duplicates or ids != "stem" or listing.encoding else former,
    )
    listing.claim(file for file in files if file.stamp or file.size)
    listing.unused_images = _BARE_IMAGES
    image_files.set_aside_with(listing, every)
    used = index.metadata["used"]
    if class_names is None:
        class_map = _classes(listing, root, every, files, used, label_map)
    else:
        class_map = classes.resolve(
            {name: name for name in sorted(used)}, where=root, used=used, class_names=class_names
        )
    pictures = pairing.or_missing(listing, [paths.join(root, name) for name in index.texts("files")])
    tops = {paths.parent(paths.parent(file.path)) for file in files}
    is_challenge = set(used) <= set(palettes.VOC_NAMES.values())
    maps = label_maps.for_voc(listing, pictures, tops, is_challenge, class_map.names)
    return AnnotatedImages.of(
        listing,
        index,
        pictures,
        maps=maps,
        name=listing.name,
        root=root,
        classes=class_map,
        exif=exif,
        check_sizes=check_sizes,
    )


def _finder(pictures: list[Entry]) -> Callable[[Entry, str], Entry | None]:
    """Finds an XML file's image by its name or its stem; the more exact spelling wins."""
    spellings = (lambda name: pairing.folded(paths.stem(name)), pairing.folded, paths.stem, str)
    by_name = {spell(entry.name): entry for spell in spellings for entry in pictures}

    def find(file: Entry, named: str) -> Entry | None:
        # <filename> goes stale when files are renamed, so the XML file's own name comes first.
        own = paths.stem(file.name)
        guesses = [named if paths.stem(named) == own else own, own, pairing.folded(own)]
        guesses += [named, pairing.folded(named), paths.stem(named)]
        return next((by_name[name] for name in guesses if name in by_name), None)

    return find


def _classes(
    listing: Listing,
    root: str,
    every: list[Entry],
    files: list[Entry],
    used: list[str],
    label_map: PathLike | Literal[False] | None,
) -> classes.ClassMap:
    """By the list that lies with the data, or else by the names in all of the splits, so that the splits agree."""

    def listed(path: str, content: str) -> classes.ClassMap:
        names = class_lists.by_name(content, path, used)
        found = classes.resolve({name: name for name in names.values()}, where=path, used=used, class_names=names)
        for name in found.problems:
            found.problems[name] = f"The class {name!r} is not one of the dataset's classes. Declare it in {path}."
        return found

    if label_map:
        path = paths.normalise(label_map)
        return listed(path, listing.read_text(path))
    folder = paths.parent(files[0].path)
    folders = [root, folder, paths.parent(folder)]
    for entry in class_lists.nearby(listing, folders, _CLASS_LISTS) if label_map is None else ():
        found = listed(entry.path, listing.peek_text(entry.path))
        if not used or len(found.problems) < len(used):
            listing.read_text(entry.path)
            if training := splits.counterparts(listing, entry.path).get("train"):
                listing.watch(training)
                found = class_lists.follow_training(
                    listing, found, listed(training, listing.peek_text(training)), training
                )
            break
    else:
        names = _names_in_all_splits(listing, root, every, files, used)
        challenge = list(palettes.VOC_NAMES.values())
        is_challenge = paths.basename(folder) == "Annotations" and set(names) <= set(challenge)
        found = classes.resolve({name: name for name in (challenge if is_challenge else names)}, where=root, used=used)
    if label_map is None:
        class_lists.compare(
            listing, folders, found.names, "Pass label_map={path!r} to follow it, or label_map=False not to."
        )
    spellings = {pairing.folded(name): name for name in found.names.values()}
    if alike := [name for name in found.names.values() if spellings[pairing.folded(name)] != name]:
        pairs = [(name, spellings[pairing.folded(name)]) for name in alike]
        listing.note(
            "similar_classes",
            f"Classes differ only in spelling: {some(pairs)}. If each pair is one class, respell it in the XML files.",
        )
    return found


def _names_in_all_splits(
    listing: Listing, root: str, every: list[Entry], files: list[Entry], used: list[str]
) -> list[str]:
    for sibling in splits.counterparts(listing, root, 2).values():
        every = every + layout.voc_files(listing, listing.walk(sibling))
    if every == files:
        return sorted(used)

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return {}, {"names": sorted({name for each in voc_xml.read(listing, every)[0] for name in each.names})}

    former = index_store.Former("voc-names-1", usable=lambda old: all(map(str.isascii, old.metadata["names"])))
    storage, settings = listing.storage, listing.encoding
    index = index_store.load(
        "voc-names-2", build, storage=storage, root=root, files=every, settings=settings, former=former
    )
    return sorted({*index.metadata["names"], *used})
