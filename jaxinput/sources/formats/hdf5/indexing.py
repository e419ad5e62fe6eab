"""Builds the index of some HDF5 files. It reads their headers and labels, and no picture.

Columns: `names` (packed), `starts` (each file's first record, and the total), `samples` (a checksum of a piece of
each file), any `labels`, and for each field `FIELD.forms` (each file's place in the metadata's list of `Form`s),
`FIELD.places` (all files' blocks) and `FIELD.starts` (each file's first block, and the total).
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, ConfigError, DataError
from jaxinput.sources import paths
from jaxinput.sources.formats.hdf5 import access, blocks, naming
from jaxinput.sources.indexing import index_file
from jaxinput.sources.storage import Entry, Storage

_SAMPLE_BYTES = 4096
_WASTEFUL_CHUNK = 8  # Records in a compressed chunk, all of which are unpacked to read one.
_SMALL_CHUNK_BYTES = 1 << 18


class Form(NamedTuple):
    """How one file stores one field."""

    dataset: str
    dtype: str
    shape: Sequence[int]  # Of one record, as stored.
    rows: int  # With `deflated`, as in `blocks.Blocks`.
    deflated: bool


class _Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: blocks.Blocks
    labels: np.ndarray | None  # The values of a label dataset with one number or string for each entry.
    packed_together: int  # How many entries must be unpacked to read one, where that is slow.


def build(
    entries: Sequence[Entry],
    storage: Storage,
    root: str,
    *,
    fields: Mapping[str, str] | None,
    axes: str | None,
    split: str | None,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    notes = []
    if fields is None:
        with access.opened(entries[0], storage) as file:
            found = access.datasets(file)
            fields = naming.find_fields(found, split, entries[0].path)
            if "label" not in fields and (others := naming.beside(found, fields[naming.PICTURE])):
                notes.append(
                    f"No dataset is named as labels are. If one of {naming.listing(others)} holds them, say so, as in "
                    'fields={"video": NAME, "label": NAME}, with "image" for still images.'
                )
    files = [_describe(entry, storage, fields) for entry in entries]
    picture = next((field for field in (*naming.PICTURES, naming.PICTURE) if field in fields), None)
    axes = _axes(entries, files, picture, axes)
    whole = not axes.startswith("N")
    counts = [1 if whole else _count(entry, file) for entry, file in zip(entries, files, strict=True)]
    if sum(counts) >= 2**31:
        raise DataError(f"There are {sum(counts):,} records, which is past the limit of 2**31.", root)

    samples = (storage.read_range(entry.path, entry.size // 2, _SAMPLE_BYTES) for entry in entries)
    columns = {
        **index_file.pack("names", (paths.relative(entry.path, root) for entry in entries)),
        "starts": np.cumsum([0, *counts]),
        "samples": np.array([zlib.crc32(sample) for sample in samples]),
    }
    metadata: dict[str, Any] = {"axes": axes, "forms": {}, "label_names": [], "notes": notes}
    for field in fields:
        stored = [file[field] for file in files]
        labels = [each.labels for each in stored if each.labels is not None]
        if list(map(len, labels)) == counts and (numbered := _numbered(labels, root)):
            columns["labels"], metadata["label_names"] = numbered
            continue
        name = field if field != naming.PICTURE else "video" if "T" in axes else "image"
        forms: dict[Form, int] = {}
        numbers = [
            forms.setdefault(_form(entry, each, name, whole), len(forms))
            for entry, each in zip(entries, stored, strict=True)
        ]
        metadata["forms"][name] = list(forms)
        columns[f"{name}.forms"] = np.array(numbers)
        columns[f"{name}.places"] = np.concatenate([each.blocks.places for each in stored])
        columns[f"{name}.starts"] = np.cumsum([0, *(len(each.blocks.places) for each in stored)])
        if not whole and (together := max(each.packed_together for each in stored)) >= _WASTEFUL_CHUNK:
            note = f"Reading one record of {stored[0].name!r} unpacks {together} of them, which is slow."
            notes.append(f"{note} {access.REPACK}")
    return columns, metadata


def _describe(entry: Entry, storage: Storage, fields: Mapping[str, str]) -> dict[str, _Stored]:
    described = {}
    with access.opened(entry, storage) as file:
        for field, name in fields.items():
            dataset = access.dataset(file, name)
            if dataset is None or dataset.shape is None:
                raise DataError(f"There is no dataset {name!r}. There are: {naming.listing(access.datasets(file))}.")
            text = access.h5py().check_string_dtype(dataset.dtype) is not None
            if not (dataset.dtype.kind in "buif" or naming.is_encoded(dataset) or (text and field == "label")):
                raise DataError(f"{name!r} holds {dataset.dtype!s:.60}, not numbers. Choose datasets with fields=.")
            if (dataset.shape or (0,))[0] >= 2**31:
                raise DataError(f"{name!r} has {len(dataset):,} entries, which is past the limit of 2**31.")
            found, labels = blocks.find(dataset), None
            if field == "label" and math.prod(dataset.shape[1:]) == 1 and not naming.is_encoded(dataset):
                labels = np.reshape((dataset.asstr("utf-8") if text else dataset)[()], -1)
            chunk = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
            scattered = dataset.chunks and dataset.chunks[1:] != dataset.shape[1:]
            slow = dataset.compression and (scattered or chunk > _SMALL_CHUNK_BYTES)
            together = dataset.chunks[0] if slow else 1
            described[field] = _Stored(name, dataset.shape, dataset.dtype, found, labels, together)
    return described


def _axes(entries: Sequence[Entry], files: list[dict[str, _Stored]], picture: str | None, given: str | None) -> str:
    """The picture's axes; just "N" where it is encoded or there is none."""
    if picture is None or files[0][picture].dtype.kind == "O":
        if given:
            raise ConfigError("axes= describes an array of pixels, and none of these fields is one. Leave it out.")
        if picture == "video":
            raise DataError("Encoded videos cannot be read. Store each clip's frames as an array.", entries[0].path)
        return "N"
    name, shapes = files[0][picture].name, dict.fromkeys(file[picture].shape for file in files)
    labels = (files[0]["label"].shape or (1,))[0] if "label" in files[0] else None
    try:
        axes = given or naming.guess_axes(name, shapes, field=picture, labels=labels)
    except DataError as error:
        raise error.at(entries[0].path) from None
    for entry, file in zip(entries, files, strict=True):
        shape = list(file[picture].shape)
        if len(shape) != len(axes) or picture == ("image" if "T" in axes else "video"):
            field = "" if picture == naming.PICTURE else f" as the field {picture!r}"
            raise DataError(f"{name!r} {shape} cannot have the axes {axes}{field}. Say which by axes=.", entry.path)
    return axes


def _count(entry: Entry, file: Mapping[str, _Stored]) -> int:
    lengths = {each.name: each.shape[0] if each.shape else None for each in file.values()}
    length, *others = set(lengths.values())
    if others or length is None:
        told = ", ".join(f"{name!r} has {'no axis' if count is None else count}" for name, count in lengths.items())
        raise DataError(
            f"The datasets need one entry for each record, but {told}. Choose others with fields=, or, if the "
            'first axis does not count records, say so, as in axes="THWC".',
            entry.path,
        )
    return length


def _numbered(parts: list[np.ndarray], root: str) -> tuple[np.ndarray, list[str]] | None:
    """Labels as int32, with the names that they stand for if they are text. None if they are not classes."""
    kinds = {part.dtype.kind in "OU" for part in parts}
    if len(kinds) > 1:
        raise DataError("The labels are text in some files and numbers in others. Make them alike.", root)
    values = np.concatenate(parts)
    if kinds == {True}:
        texts = [text.strip() for text in values.tolist()]
        names = sorted(set(texts) - {""})
        if all(name.isascii() and name.isdecimal() and len(name) < 10 for name in names):
            return np.array([int(text or -1) for text in texts], np.int32), []
        numbers = {name: number for number, name in enumerate(names)}
        return np.array([numbers.get(text, -1) for text in texts], np.int32), names
    with np.errstate(invalid="ignore"):
        values = np.where(np.isnan(values), -1.0, values)
        labels = values.astype(np.int32)
    return (labels, []) if np.array_equal(labels, values) else None


def _form(entry: Entry, stored: _Stored, field: str, whole: bool) -> Form:
    shape, (rows, deflated, places) = stored.shape if whole else stored.shape[1:], stored.blocks
    if math.prod(shape) * stored.dtype.itemsize > MAX_RECORD_BYTES:
        raise DataError(
            f"A record of {stored.name!r} is {list(shape)}, past the limit of {MAX_RECORD_BYTES:,} bytes. Cut it up.",
            entry.path,
        )
    if field == "label" and stored.dtype.kind in "OS":
        raise DataError(f"{stored.name!r} {list(stored.shape)} is not one label for each record.", entry.path)
    if whole:
        rows = int(rows == (stored.shape or (1,))[0])
    if field not in naming.PICTURES and not places[:, 1].all():
        rows = 0  # Sparse datasets leave chunks to the fill value, which h5py supplies.
    if not rows and all(stored.shape) and paths.is_remote(entry.path):
        raise DataError(
            f"The way {stored.name!r} is stored cannot be read from a URL. Copy the file to a local disk or mount "
            f"the bucket. Or, for an array of numbers: {access.REPACK}",
            entry.path,
        )
    return Form(stored.name, stored.dtype.str, shape, rows, deflated)
