"""Opens Parquet shards, or an image folder with metadata."""

from collections.abc import Mapping
from typing import Any

from jaxinput.errors import DataError
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.annotated_images import AnnotatedImages
from jaxinput.sources.discovery import classes, named_images, pairing, shards, splits
from jaxinput.sources.discovery.listing import Listing, PathLike, by_folder
from jaxinput.sources.formats import shapes_table
from jaxinput.sources.formats.huggingface import metadata, parquet
from jaxinput.sources.formats.huggingface.columns import Roles
from jaxinput.sources.image_sources import LabelledImages
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.map_files import MapFiles, as_stored


def recognises(listing: Listing) -> bool:
    if shards.outweigh_images(listing, listing.with_suffix(".parquet")):
        return True
    return any(not listing.folder or metadata.adds_to_folders(listing, file) for file in metadata.files(listing)[:4])


def open(
    listing: Listing,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    keys: Mapping[str, str | None] | None = None,
    class_names: classes.ClassNames | None = None,
    class_offset: int | None = None,
    box_format: str = "xywh",
    exif: str = "auto",
) -> Source:
    orientation.check_setting(exif)
    table.check_box_format(box_format)
    storage, settings = listing.storage, [repr(keys), box_format, exif, listing.encoding]

    def parts(index: Index, where: str) -> tuple[Any, dict[str, Any]]:
        facts = index.metadata
        class_map = Roles(facts["roles"], facts["names"], []).class_map(
            facts["every"], where, class_names, class_offset
        )
        kind = AnnotatedImages if "objects" in facts["roles"] else LabelledImages
        return kind, {"name": where, "classes": class_map, "exif": exif}

    if described := metadata.files(listing):
        groups = by_folder(described)
        named = {
            name: [groups[each][0].path for each in own]
            for name, own in splits.by_folders(listing, groups, listing.root).items()
        }
        if len(chosen := named[splits.select(listing, named, split)]) > 1:
            raise DataError(
                f"There are several metadata files, such as {chosen[1]}. Open each by itself.", listing.name
            )
        (file,), root = [each for each in described if each.path == chosen[0]], paths.parent(chosen[0])
        others = shapes_table.other_tables(listing, file, described)
        listing.describe([file.path])

        def build() -> Any:
            try:
                return metadata.build(listing, file, others, keys, box_format)
            except DataError as error:
                raise error.at(file.path) from None

        index = index_store.load(
            "metadata-2", build, storage=storage, root=root, files=[file, *others], settings=settings
        )
        if class_names is None and any(isinstance(each, str) for each in index.metadata["used"]):
            shapes_table.note_lost_tables(listing, file, others)
        maps: dict[str, Any] = {}
        for role in ("label_map", "depth"):
            if f"{role}.files" in index:
                names = index.texts(f"{role}.files")
                found = pairing.or_missing(listing, [paths.join(root, name or ".") for name in names])
                own = [entry if name else None for entry, name in zip(found, names, strict=True)]
                maps[role] = MapFiles(listing, own, as_stored(role), root)
        kind, fields = parts(index, file.path)
        pictures = named_images.find(
            listing, named_images.with_suffixes(listing, index.texts("files")), file.path, images
        )
        return kind.of(listing, index, pictures, root=root, maps=maps, **fields)

    if not (every := sorted(listing.with_suffix(".parquet")) or listing.files(0)):
        raise DataError("This holds no Parquet files, and no metadata.jsonl or metadata.csv.", listing.name)
    files = shards.in_split(listing, every, split)
    listing.claim(files)
    root, others = paths.common_folder(file.path for file in files), sorted(set(every) - set(files))
    index = index_store.load(
        "parquet-2",
        lambda: parquet.build(storage, files, others, keys, box_format, exif),
        storage=storage,
        root=root,
        sampled=files,
        listed=others,
        settings=settings,
    )
    if class_names is None and not index.metadata["names"] and any(isinstance(n, str) for n in index.metadata["used"]):
        shapes_table.note_without_training(listing, files[0], others)
    maps = {
        role: parquet.Embedded(index, role, storage, files) for role in parquet.PICTURES if f"{role}.places" in index
    }
    kind, fields = parts(index, listing.name)
    contents = maps.pop("image")
    return kind.embedded(listing, index, contents, index["image.places"][:, 3], root=root, maps=maps, **fields)
