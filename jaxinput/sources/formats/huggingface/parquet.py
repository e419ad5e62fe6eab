"""Parquet shards with embedded images, read one image at a time.

Annotations go into the index. An image that is stored uncompressed is read where it lies. Any other row group's
images are unpacked into the cache when the first of them is read, so a shuffled epoch decodes each group once.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, ConfigError, DataError, StorageError
from jaxinput.ops.stored_maps import StoredMap
from jaxinput.progress import progress
from jaxinput.sources import archives, map_files, orientation, paths
from jaxinput.sources.formats.huggingface.columns import Roles
from jaxinput.sources.formats.records.unpacking import check_ratio, check_room
from jaxinput.sources.indexing import cache_files, table
from jaxinput.sources.indexing.index_file import Index
from jaxinput.sources.ranged_file import ranged_file
from jaxinput.sources.storage import Entry, Storage

PICTURES = ("image", "label_map", "depth")


class Embedded:
    """One column of pictures. The index has for each record its file, row group, offset, size and whether it is in
    place. Otherwise the offset is into the group's copy."""

    def __init__(self, index: Index, role: str, storage: Storage, files: Sequence[Entry]) -> None:
        self._index, self._role, self._storage, self._files = index, role, storage, files
        self._copies: dict[tuple[int, int], str] = {}
        self.remote = paths.is_remote(files[0].path)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_copies": {}}

    def read(self, record: int) -> bytes:
        number, group, offset, size, in_place = self._index[f"{self._role}.places"][record].tolist()
        path = self._files[number].path if in_place else self._copies.get((number, group))
        if path is None:
            column = self._index.metadata["roles"][self._role]
            make = functools.partial(_unpack, self._storage, self._files[number], group, column)
            path = self._copies[number, group] = archives.once(
                self._files[number], f"{self._role}-{column.encode().hex()[:80]}-{group}", make
            )
        data = self._storage.read_range(path, offset, size, keep_open=True)
        if len(data) < size:
            raise DataError(
                f"{path} has become shorter since it was indexed. Restore it, or if it is a copy, remove it."
            )
        return data

    def locate(self, record: int) -> str:
        return self._files[self._index["image.places"][record, 0]].path

    def facts(self) -> object:
        return self._role, int(self._index[f"{self._role}.places"][:, 3].sum())

    def get(self, record: int, size: tuple[int, int], turn: int) -> StoredMap | None:
        if not self._index[f"{self._role}.places"][record, 3]:
            return None
        return StoredMap(size, functools.partial(self._map, record, size, turn))

    def _map(self, record: int, size: tuple[int, int], turn: int) -> np.ndarray:
        return map_files.decoded(self.read(record), map_files.as_stored(self._role), size, turn)


def build(
    storage: Storage, files: Sequence[Entry], others: Sequence[Entry], keys: Any, box_format: str, exif: str
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """A damaged file or row group is one bad record, and a note."""
    records, roles, damage = table.Table(), None, []
    places: dict[str, list[tuple[int, ...]]] = {role: [] for role in PICTURES}
    for number, file in enumerate(progress(files, label="Indexing Parquet", total=len(files))):
        try:
            with _opened(storage, file) as shard:
                own = _roles(shard, keys)
                if roles and (own.columns, own.names) != (roles.columns, roles.names):
                    raise ConfigError(
                        f"{file.path} has other columns or classes than {files[0].name}. Open each by itself."
                    )
                roles = own
                for group in range(shard.num_row_groups):
                    _add_group(storage, file, number, shard, group, roles, records, places, box_format, exif)
        except DataError as error:
            damage.append(f"{file.name}: {error.cause}")
            records.problems[records.add_image(-len(damage), "")] = error.cause
            for each in places.values():
                each += [(number, 0, 0, 0, 1)] * (len(records.ids) - len(each))
    if roles is None or len(damage) == len(records.ids):
        raise DataError(damage[0] if damage else "The dataset has no rows.", paths.parent(files[0].path))
    records.notes |= roles.note()
    if damage:
        records.notes["damaged_shards"] = f"{damage[0]} Rows are lost (damaged files in all: {len(damage)})."
    columns, metadata = roles.finish(records, box_format)
    columns |= {f"{role}.places": np.array(places[role], np.int64) for role in PICTURES if role in roles.columns}
    every = metadata["used"]
    if not roles.names and any(isinstance(each, str) for each in every):
        every = list({*every, *_categories(storage, others, roles, box_format, metadata["notes"])})
    return columns, {**metadata, "roles": roles.columns, "names": roles.names, "every": sorted(every, key=str)}


def _add_group(
    storage: Storage,
    file: Entry,
    number: int,
    shard: Any,
    group: int,
    roles: Roles,
    records: table.Table,
    places: dict[str, list[tuple[int, ...]]],
    box_format: str,
    exif: str,
) -> None:
    check_ratio(shard.metadata.row_group(group).total_byte_size, file.size)
    plain = [name for role, name in roles.columns.items() if role not in PICTURES]
    pictures = {role: _values(shard, group, name) for role, name in roles.columns.items() if role in PICTURES}
    rows = shard.read_row_group(group, plain).to_pylist() if plain else [{}] * len(pictures["image"])
    found = {role: _places(storage, file, shard, group, roles.columns[role], each) for role, each in pictures.items()}
    for row, data in zip(rows, pictures["image"], strict=True):
        identity, size, problem = row.get(roles.columns.get("id", "")), (0, 0), ""
        try:
            size = orientation.orient(data, exif=exif, loose=True)[1]
        except DataError as error:
            problem = error.cause if data else "The row has no embedded image. Write the dataset with its images."
        identity = identity if isinstance(identity, int | str) else len(records.ids)
        record = records.add_image(identity, "", height=size[0], width=size[1])
        roles.add(records, record, row, box_format)
        if problem:
            records.problems[record] = problem
    for role, own in found.items():
        places[role] += [(0, 0, 0, 0, 1)] * (len(records.ids) - len(own) - len(places[role]))
        places[role] += [(number, group, *each) for each in own]


def _places(
    storage: Storage, file: Entry, shard: Any, group: int, column: str, values: list[bytes]
) -> list[tuple[int, int, int]]:
    """Offset, size and whether in place. A place in the file is taken only where the very bytes are found."""
    facts = shard.metadata.row_group(group)
    chunks = (facts.column(number) for number in range(facts.num_columns))
    chunk = next((each for each in chunks if each.path_in_schema in (column, f"{column}.bytes")), None)
    if chunk is not None and chunk.compression == "UNCOMPRESSED" and chunk.total_compressed_size <= file.size:
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        raw, at, found = storage.read_range(file.path, max(start, 0), max(chunk.total_compressed_size, 0)), 0, []
        for value in values:
            if (at := raw.find(value, at)) < 0:
                break
            found.append((start + at, len(value), 1))
            at += len(value)
        else:
            return found
    ends = np.cumsum([len(value) for value in values], dtype=np.int64).tolist()
    return [(end - len(value), len(value), 0) for end, value in zip(ends, values, strict=True)]


def _values(shard: Any, group: int, column: str) -> list[bytes]:
    stored = shard.read_row_group(group, [column], use_threads=False).column(0).to_pylist()
    values = [(each.get("bytes") if isinstance(each, dict) else each) or b"" for each in stored]
    return [value if len(value) <= MAX_RECORD_BYTES else b"" for value in values]


def _unpack(storage: Storage, file: Entry, group: int, column: str, path: str) -> None:
    with _opened(storage, file) as shard:
        values = _values(shard, group, column)
    check_room(file, os.path.dirname(path), sum(map(len, values)))
    with cache_files.writing(path) as copy:
        copy.writelines(values)


def _categories(
    storage: Storage, files: Sequence[Entry], roles: Roles, box_format: str, notes: dict[str, str]
) -> list[Any]:
    """Those of the other splits, so that classes which are text get the same numbers in each."""
    records, column = table.Table(), roles.columns.get("objects") or roles.columns["label"]
    records.add_image(0, "")
    for file in files:
        try:
            with _opened(storage, file) as shard:
                for row in shard.read([column]).to_pylist():
                    roles.add(records, 0, row, box_format)
        except DataError as error:
            notes["splits_disagree"] = f"The class ids cannot be compared with those of {file.name}. {error.cause}"
    return records.categories()


def _roles(shard: Any, keys: Any) -> Roles:
    import pyarrow

    def is_picture(kind: Any) -> bool:
        kind = (
            kind.field("bytes").type if pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
        )
        return kind in (pyarrow.binary(), pyarrow.large_binary())

    schema, features = shard.schema_arrow, {}
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return Roles.of(schema.names, [field.name for field in schema if is_picture(field.type)], features, keys)


@contextlib.contextmanager
def _opened(storage: Storage, file: Entry) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow: pip install 'jaxinput[parquet]'.") from None
    with ranged_file(storage, file.path, file.size, 1 << 16) as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        except (StorageError, DataError, ConfigError):
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise DataError(f"The Parquet file is cut off or damaged ({error}). Copy it again.") from None
