"""Image files alone. Where they lie in subfolders, each subfolder is a class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput.errors import DataError
from jaxinput.ops import codecs
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.discovery import class_folders, class_lists, classes, image_files, signatures, unread
from jaxinput.sources.discovery.listing import Listing, Reason, some, spread
from jaxinput.sources.image_sources import LabelledImages
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry

_OUTSIDE = Reason("unused_images", "Images outside the dataset's folders", "Move them in, or open their own folder.")


def recognises(listing: Listing) -> bool:
    return image_files.count_named(listing) > 0 or bool(image_files.images(listing, spread(listing.files(), 256)))


def open(
    listing: Listing,
    *,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    exif: str = "auto",
) -> Source:
    orientation.check_setting(exif)

    def members(files: Sequence[Entry]) -> list[Entry]:
        return image_files.images(listing, files)

    found = class_folders.find(listing, split, members, signatures.UNREADABLE_IMAGE_SUFFIXES)
    root, pictures = found.root, found.members
    if not pictures:
        raise DataError(f"This holds no {codecs.FORMAT_NAMES} images.", root)
    pictures = class_folders.in_split(listing, found)
    unread.check(listing, found, "folder")
    listing.unused_images = _OUTSIDE
    index = index_store.load(
        "folder-2",
        lambda: _build(root, pictures),
        storage=listing.storage,
        root=root,
        listed=pictures,
        former=index_store.Former(
            "folder-1", usable=lambda old: len(old["sizes"]) == len(pictures), listed=found.files
        ),
    )
    used = index.metadata["used"]
    declared = class_folders.declared(listing, found, training_first=True) if used else {}
    class_map = classes.resolve(declared, where=root, used=used, class_names=class_names, first=0)
    if class_names is None:
        class_lists.compare(listing, [root, listing.root], class_map.names, "To follow it, pass it as class_names=.")
    return LabelledImages.of(listing, index, pictures, root=root, name=root, classes=class_map, exif=exif)


def _build(root: str, pictures: list[Entry]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    found = table.Table()
    for picture in pictures:
        name = paths.relative(picture.path, root)
        found.add_image(name, name)
    labels = {record: label for record, name in enumerate(found.files) if (label := class_folders.class_of(name))}
    found.add_instances(labels, np.zeros((len(labels), 4)), labels.values())
    if 0 < len(labels) < len(found.ids):
        loose = [name for name in found.files if not class_folders.class_of(name)]
        found.notes["images_without_class"] = (
            f"Images outside the class folders have the label -1 ({len(loose)}: {some(loose)})."
        )
    return found.finish()
