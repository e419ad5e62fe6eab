"""`open_source`: lists the data, hands it to the format that recognises it, and reports the files that are left."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError
from jaxinput.source import Source
from jaxinput.sources import archives, formats, paths
from jaxinput.sources.discovery import class_lists, image_files, leftovers, shards, signatures, splits
from jaxinput.sources.discovery.listing import ANY_DEPTH, NEAR, Listing, PathLike, by_folder, spread
from jaxinput.sources.formats.tfds import reader as tfds
from jaxinput.sources.indexing import index_store, snapshot
from jaxinput.sources.storage import ListingRefused, Storage
from jaxinput.sources.views import expressions
from jaxinput.user_source import as_source

#: The notes that only `check` shows.
_QUIET_NOTES = {"repeated_annotation_ids", "other_keys"}
# The formats in so many rows are looked for at any depth, before those that have no annotation files.
_ANNOTATED_ROWS = 2
_FILE_FOR_EACH_IMAGE = {"voc": ".xml", "yolo": ".txt"}
_MOST_STRAYS = 8


def open_source(
    path: Any,
    *,
    format: str | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Source:
    """Opens a dataset for random access.

    Args:
        path: A file, folder, glob pattern or URL, or a list of them; a TFDS name such as "coco/2017"; or the
            result of `tfds.data_source`.
        format: The format's name, needed only where the content fits several.
        images: The folder of the images that an annotation file names, if it is not in a usual place.
        split: Which split of a dataset that has several. It may be an expression, such as "train[:10%]".
        encoding: The code page of the text files that are not in Unicode. By default it is guessed, with a warning.
        storage_options: For a URL: its credentials, endpoint and the like, named as gcsfs and s3fs name them.
        **options: The format's own, such as `class_names`, `class_offset` and `exif`.
    """
    options.update({key: value for key, value in (("images", images), ("split", split)) if value is not None})
    return _open_source(path, format, storage_options, encoding, options)


def _open_source(
    path: Any,
    format: str | None,
    storage_options: Mapping[str, Any] | None,
    encoding: str | None,
    options: dict[str, Any],
    *,
    is_in_sum: bool = False,
) -> Source:
    images, split = options.get("images"), options.get("split")
    arguments = {"format": format, "encoding": encoding, **options}
    storage = Storage(storage_options)
    name = None if format is None else formats.known(format)
    if tfds.is_data_source(path):
        if split is not None:
            raise ConfigError("A tfds.data_source has its split already. Leave split= out.")
        path, options["split"] = tfds.folder_and_split(path)
    elif name in (None, "tfds"):
        path = tfds.locate(path, options.pop("data_dir", None), storage)
    if isinstance(path, str | os.PathLike | list | tuple):
        path = _expanded(path, storage)
    if images is not None:
        options["images"] = arguments["images"] = archives.unzipped(images, storage)
    listing = Listing(path, storage, encoding)
    again = {"path": [entry.path for entry in listing.entries], "storage_options": storage_options, **arguments}
    again.pop("data_dir", None)

    def open_term(term: str | None) -> Source:
        own = {key: value for key, value in {**options, "split": term}.items() if value is not None}
        return _open_source(again["path"], format, storage_options, encoding, own, is_in_sum="+" in str(split))

    if expressions.has_slices(split) and not (name == "tfds" or (name is None and tfds.recognises(listing))):
        return expressions.open_expression(open_term, str(split))
    source = None if index_store.is_publishing() else snapshot.reopen(listing, arguments)
    if source is None:
        try:
            source = _open(listing, name, options)
        except DataError as error:
            if listing.refused and paths.is_remote(listing.root):
                cause = f"Listing is not allowed in {listing.root}, so files may have been overlooked. Allow it."
                raise ListingRefused(f"{cause} Without it: {error}") from None
            raise
        except ConfigError as error:  # A folder may be named "train+val", so that is tried first.
            if not expressions.is_unknown_sum(split, error):
                raise
            return expressions.open_expression(open_term, str(split))
        if index_store.is_publishing() and snapshot.store(listing, arguments, source):
            source = snapshot.reopen(listing, arguments) or source
    source.other_splits = {
        name: functools.partial(open_source, **{**again, **changes}) for name, changes in listing.other_splits.items()
    }
    if is_in_sum:
        source.notes = {kind: message for kind, message in source.notes.items() if kind != splits.MORE_OF_SPLIT}
    for kind, message in source.notes.items():
        if kind not in _QUIET_NOTES:
            logger.warning("%s", message if kind == "bad_records" else f"{listing.name}: {message}")
    return source


def _expanded(path: Any, storage: Storage) -> list[Any]:
    """The paths that braces stand for, and zip files as their unpacked folders."""
    names: list[Any] = []
    for item in path if isinstance(path, list | tuple) else [path]:
        names += shards.expanded(paths.normalise(item), storage) if isinstance(item, str | os.PathLike) else [item]
    return [archives.unzipped(name, storage) for name in names]


def _open(listing: Listing, name: str | None, options: Mapping[str, Any]) -> Source:
    listing.format_given = name is not None
    if name is None:
        name = _recognise(listing)
    elif listing.folder and not formats.get(name).recognises(listing):
        listing.reach = ANY_DEPTH
    source = as_source(_call(formats.get(name).open, name, options, listing))
    for kind, message in source.notes.items():
        listing.note(kind, message)
    class_lists.note_alike(listing, source.class_names.values())
    splits.offer_counterparts(listing)
    if not source.class_names and (lists := class_lists.unclaimed(listing)) and {"label", "classes"} & source.fields:
        listing.note(
            "class_list_missing",
            f"The classes have no names, and {listing.relative(lists[0])} is not read. Pass its names as class_names=.",
        )
    source.file_usage = leftovers.account(listing)
    source.notes, source.file_stamps = listing.notes, f"{listing.stamps:08x}"
    return source


def _recognise(listing: Listing) -> str:
    rows = formats.rows()
    for reach, asked in ((NEAR, rows[:_ANNOTATED_ROWS]), (ANY_DEPTH, rows)):
        listing.reach = reach
        for row in asked:
            matches = [name for name in row if formats.get(name).recognises(listing)]
            if len(matches) == 1:
                return _without_strays(listing, matches[0])
            if matches:
                choices = " or ".join(f"format={name!r}" for name in matches)
                raise DataError(
                    f"This holds data in several formats{_examples(listing)}. Pass {choices}, or name the files.",
                    listing.name,
                )
    raise DataError(_why_unknown(listing), listing.name)


def _without_strays(listing: Listing, name: str) -> str:
    """A few label files without images do not outweigh data in a format that is asked later."""
    files = listing.with_suffix(_FILE_FOR_EACH_IMAGE[name]) if name in _FILE_FOR_EACH_IMAGE else []
    if not 0 < len(files) <= _MOST_STRAYS:
        return name
    pictures = listing.with_suffix(*image_files.SUFFIXES, depth=ANY_DEPTH)
    if not set(map(image_files.stem_key, files)).isdisjoint(map(image_files.stem_key, pictures)):
        return name
    if not any((signature := signatures.signature_of(listing, file)) and signature.per_image for file in files):
        return name
    later = (other for row in formats.rows()[_ANNOTATED_ROWS:-1] for other in row)
    return next((other for other in later if formats.get(other).recognises(listing)), name)


def _examples(listing: Listing) -> str:
    """One file of each kind of annotations, in brackets."""
    examples: dict[str, str] = {}
    for suffix in (".json", ".xml", ".txt"):
        groups = spread(list(by_folder(listing.with_suffix(suffix)).values()), 16)
        for file in (file for group in groups for file in spread(group, 8)):
            if (signature := signatures.signature_of(listing, file)) and signature.reason.text.endswith(
                ("annotations", "labels")
            ):
                examples.setdefault(signature.reason.text, listing.relative(file.path))
    return f" ({', '.join(f'{kind} in {name}' for kind, name in examples.items())})" if examples else ""


def _why_unknown(listing: Listing) -> str:
    files = [entry for entry in listing.files() if entry.size]
    if not files:
        return "This is empty. Check the path, and that the copy or download finished."
    unknown = f"This is in no format that jaxinput recognises ({', '.join(formats.names())})"
    for file in spread(files, 32):
        if (reason := signatures.reason_for(listing, file)).advice:
            return f"{unknown}. {reason.text}, such as {file.name}, are not read. {reason.advice}"
    return (
        f"{unknown}; {files[0].name} starts with {listing.head(files[0])[:16]!r}. If it is in one of them, pass "
        "format= to learn what is amiss. If not, read it yourself and call jaxinput.as_source."
    )


def _call(function: Callable[..., Source], format: str, options: Mapping[str, Any], listing: Listing) -> Source:
    parameters = inspect.signature(function).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for key in options:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Its options are: {', '.join(known) or 'none'}."
            raise ConfigError(f"The {format} format has no option {key!r}. {advice}")
    return function(listing, **options)
