"""Formats with a file of named objects for each image, whose images have the same names."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxinput.errors import DataError
from jaxinput.progress import progress
from jaxinput.sources import paths
from jaxinput.sources.annotated_images import AnnotatedImages
from jaxinput.sources.discovery import classes, delimited, image_files, pairing, split_lists, splits
from jaxinput.sources.discovery.listing import Listing, PathLike, by_folder
from jaxinput.sources.formats import shapes_table
from jaxinput.sources.formats.shapes_table import Shape
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.storage import Entry

MAX_BYTES = 1 << 28


class Annotation(NamedTuple):
    shapes: Sequence[Shape]
    size: tuple[object, object] = (None, None)
    #: The name that it gives to its image, and whether it holds the image too.
    image: str = ""
    has_image: bool = False
    unread: Sequence[str] = ()


class Format(NamedTuple):
    #: Names the index.
    kind: str
    parse: Callable[[str], Annotation]
    #: The format's files among some.
    own_files: Callable[[Listing, Sequence[Entry]], list[Entry]]
    #: The classes of the dataset that the format is named for, in order.
    usual_classes: Sequence[str] = ()


def open(
    listing: Listing,
    format: Format,
    split: str | None,
    images: PathLike | None,
    class_names: classes.ClassNames | None,
    kind: type[AnnotatedImages] = AnnotatedImages,
    **fields: object,
) -> AnnotatedImages:
    if not (every := format.own_files(listing, listing.files())):
        raise DataError(f"This holds no {format.kind.partition('-')[0]} annotation files.", listing.name)
    root, folders = listing.root, by_folder(every)
    files = split_lists.annotation_files(listing, folders, splits.by_folders(listing, folders, root), split)
    index = _index(listing, format, files, root)
    listing.claim(files)
    pictures = _pictures(listing, files, index, images)
    image_files.set_aside_with(listing, every)
    used = index.metadata["used"]

    def of_all_splits() -> Iterable[classes.CategoryId]:
        beside = [file for top in splits.counterparts(listing, root, 2).values() for file in listing.walk(top)]
        others = sorted({*every, *format.own_files(listing, beside)} - set(files))
        return _index(listing, format, others, root).metadata["used"] if others else []

    folder = paths.parent(files[0].path)
    class_map = shapes_table.class_map(listing, [folder, root, paths.parent(folder)], used, class_names, of_all_splits)
    names, usual = list(class_map.names.values()), format.usual_classes
    if class_names is None and names == sorted(names) and usual and set(names) <= set(usual):
        count = max([15, *(usual.index(name) + 1 for name in names)])
        class_map = classes.resolve({name: name for name in usual[:count]}, where=root, used=used)
    return kind.of(listing, index, pictures, name=listing.name, root=root, classes=class_map, **fields)


def _index(listing: Listing, format: Format, files: Sequence[Entry], root: str) -> Index:
    def read(file: Entry) -> Annotation | str:
        try:
            return format.parse(delimited.text_of(listing, file, MAX_BYTES))
        except DataError as error:
            return error.cause.replace(file.path, file.name)

    def build() -> shapes_table.Built:
        records, unread, embedded = table.Table(), set[str](), []
        parsed = progress(listing.storage.map(read, files, near=root), label="Indexing labels", total=len(files))
        for file, found in zip(files, parsed, strict=True):
            own = Annotation([]) if isinstance(found, str) else found
            origin = paths.relative(file.path, root)
            record = records.add_image(
                paths.stem(file.name), own.image, height=own.size[0], width=own.size[1], origin=origin
            )
            shapes_table.add(records, record, own.shapes)
            unread.update(own.unread)
            embedded += [record] * own.has_image
            if isinstance(found, str):
                records.problems[record] = found
        if unread:
            records.notes["unread_fields"] = (
                f"Shapes that are no objects are not read: {', '.join(sorted(unread)[:10])}."
            )
        columns, metadata = records.finish()
        return columns, {**metadata, "embedded": embedded}

    return index_store.load(
        format.kind, build, storage=listing.storage, root=root, files=files, settings=listing.encoding
    )


def _pictures(listing: Listing, files: Sequence[Entry], index: Index, images: PathLike | None) -> list[Entry]:
    """The image of the same name, else the one that is named, else the annotation file if it holds the image."""
    near: dict[str, dict[str, Entry]] = {}
    for folder, group in by_folder(files).items():
        place = image_files.beside(listing, folder, group, images)
        found = image_files.images_in(listing, place) if place else []
        near[folder] = {image_files.stem_key(file): file for file in found} | {file.name: file for file in found}
        listing.cover([place] if place and listing.folder and paths.is_inside(place, listing.root) else [])
    pictures, embedded = [], set(index.metadata["embedded"])
    for record, (file, name) in enumerate(zip(files, index.texts("files"), strict=True)):
        folder, stem = paths.parent(file.path), image_files.stem_key(file)
        same = pairing.folded(paths.stem(paths.basename(name))) == stem
        picture = (near[folder].get(paths.basename(name)) if same else None) or near[folder].get(stem)
        with contextlib.suppress(ValueError):
            picture = picture or (listing.find(paths.join(folder, name)) if name and "\0" not in name else None)
        lost = file if record in embedded else pairing.missing(paths.join(folder, paths.stem(file.name)))
        pictures.append(picture if picture and not picture.is_dir else lost)
    if all(picture.size < 0 for picture in pictures):
        raise image_files.no_images(listing, paths.parent(files[0].path), images)
    return pictures
