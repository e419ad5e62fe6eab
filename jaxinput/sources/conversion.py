"""Writes any source as ArrayRecord shards, in a way that can be split across machines and continued."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Generator, Iterator, Mapping
from typing import Annotated, Any

import msgspec

from jaxinput import machine, settings
from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.example import SHRUNK
from jaxinput.fields import Kind, declared
from jaxinput.parallel import parallel_map
from jaxinput.parallel.threads import JOIN_TIMEOUT_SECONDS, ThreadPool
from jaxinput.progress import progress
from jaxinput.source import Source
from jaxinput.sources import paths
from jaxinput.sources.discovery.listing import PathLike
from jaxinput.sources.formats import converted
from jaxinput.sources.formats.converted import MANIFEST_NAME, PLAN_NAME, Manifest, Plan
from jaxinput.sources.formats.records import files, tfrecord
from jaxinput.sources.formats.records.files import CONVERTED_PREFIX
from jaxinput.sources.indexing import index_store
from jaxinput.sources.indexing.cache_files import cache_folder, scratch_file
from jaxinput.sources.shrinking import DEFAULT_QUALITY, Shrink
from jaxinput.sources.storage import Storage, replacing
from jaxinput.sources.views.in_memory import as_source

_RECORDS_PER_SHARD = 2048
_MAX_DEFAULT_SHARDS = 4096
_READS_IN_FLIGHT = 32
_SETTINGS = ("source_records", "num_shards", "max_side", "quality", "fields")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversion:
    """How far a conversion has come."""

    num_shards: int
    #: The shards that this call wrote, and those that no machine has written yet.
    written: int
    missing: int
    #: The records in the finished dataset; None while shards are missing.
    records: int | None


def convert(
    source: Any,
    output: PathLike,
    *,
    max_side: int | None = None,
    quality: int | None = None,
    fields: Mapping[str, Kind] | None = None,
    num_shards: int | None = None,
    part: tuple[int, int] = (0, 1),
    on_error: str = "raise",
    overwrite: bool = False,
    num_threads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Conversion:
    """Writes `source` into the folder `output`, keeping the shards that an earlier, equal call finished.

    Args:
        source: A source or a view, or anything that `as_source` takes.
        max_side: Shrinks each image with a longer side to this many pixels, with its annotations, and stores it as a
            JPEG. Evaluation still leads back to the original's pixels.
        quality: Of those JPEGs, from 1 to 100. By default 85.
        fields: With `max_side`, the kinds of your own fields that lie on the image, as a recipe takes them.
        num_shards: By default one for every 2,048 records, and at most 4,096.
        part: `(i, n)` makes this the i-th of n machines, from 0. The last to finish completes the dataset.
        on_error: "skip" leaves unreadable records out, and logs each.
        overwrite: Replaces an earlier conversion in `output`, and allows other files to be there.
        num_threads: How many shards are written at once.
    """
    source = as_source(source)
    shrink = _shrink(source, max_side, quality, fields)
    plan = _plan(source, num_shards, shrink)
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    if not 0 <= part[0] < part[1]:
        raise ConfigError(f"The part is {part[0]} of {part[1]}, but parts count from 0 to {part[1] - 1}.")
    if overwrite and part[1] > 1:
        raise ConfigError("With several parts, one would overwrite another's work. Remove the old folder first.")
    storage, folder = Storage(storage_options), paths.normalise(output)
    if overwrite:
        _clear(storage, folder, source)
    is_in_doubt = _claim(storage, folder, plan, source, overwrite)

    present = _names(storage, folder)
    todo = [number for number in range(part[0], plan.num_shards, part[1]) if plan.shard_name(number) not in present]
    _remove_leftovers(storage, folder, {plan.shard_name(number) for number in todo})
    writer = _Writer(source, storage, folder, plan, shrink, skip=on_error == "skip")
    if is_in_doubt:
        writer.verify(
            [number for number in range(part[0], plan.num_shards, part[1]) if plan.shard_name(number) in present]
        )
    writer.write(todo, num_threads or min(machine.usable_cores(), 16))

    present = _names(storage, folder)
    missing = sum(plan.shard_name(number) not in present for number in range(plan.num_shards))
    manifest = None
    if not missing:
        manifest = None if todo else converted.read_note(storage, folder, MANIFEST_NAME, Manifest)
        manifest = manifest or _finish(source, storage, folder, plan)
    records = manifest.records if manifest else None
    return Conversion(num_shards=plan.num_shards, written=len(todo), missing=missing, records=records)


def _shrink(source: Source, max_side: Any, quality: Any, fields: Any) -> Shrink | None:
    if max_side is None:
        if quality is not None or fields is not None:
            raise ConfigError("quality and fields are for the images that are shrunk. Give max_side (--max-side) too.")
        return None
    if "image" not in source.fields:
        raise ConfigError(f"max_side shrinks images, but the examples have only: {', '.join(sorted(source.fields))}.")
    percent = Annotated[int, msgspec.Meta(ge=1, le=100)]
    return Shrink(
        settings.convert(max_side, settings.Count, "max_side"),
        settings.convert(DEFAULT_QUALITY if quality is None else quality, percent, "quality"),
        declared(fields or {}),
    )


def _plan(source: Source, num_shards: int | None, shrink: Shrink | None) -> Plan:
    size = len(source)
    if num_shards is None:
        num_shards = min(-(-size // _RECORDS_PER_SHARD), _MAX_DEFAULT_SHARDS)
    if not 1 <= num_shards <= size:
        raise ConfigError(f"{size} records cannot fill {num_shards} shards. Choose from 1 to {size}.")
    return Plan(
        version=converted.SHRUNK_VERSION if shrink else converted.FORMAT_VERSION,
        source_fingerprint=source.fingerprint,
        source_records=size,
        num_shards=num_shards,
        fingerprint_version=2,
        source_stamps=source.file_stamps,
        max_side=shrink.max_side if shrink else None,
        quality=shrink.quality if shrink else None,
        fields={key: type(kind).__name__ for key, kind in shrink.kinds.items()} if shrink else {},
    )


def _names(storage: Storage, folder: str, hidden: bool = False) -> set[str]:
    entry = storage.find(folder)
    if entry is not None and not entry.is_dir:
        raise ConfigError(f"{folder} is a file. Give a folder to write into.")
    return {found.name for found in storage.listdir(folder, hidden=hidden)} if entry else set()


def _claim(storage: Storage, folder: str, plan: Plan, source: Source, overwrite: bool) -> bool:
    """Writes the plan, or makes sure that the one that is there is the same.

    Returns whether the source's files may have changed since then in a way that the fingerprint does not show.
    """
    names = _names(storage, folder)
    earlier = converted.read_note(storage, folder, PLAN_NAME, Plan)
    if earlier is None:
        if names and not overwrite:
            raise ConfigError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")
        converted.write_note(storage, folder, PLAN_NAME, plan)
        return False
    fingerprint = source.fingerprint_v1 if earlier.fingerprint_version == 1 else plan.source_fingerprint
    changed = ["source_fingerprint"] * (fingerprint not in (None, earlier.source_fingerprint))
    changed += [name for name in _SETTINGS if getattr(plan, name) != getattr(earlier, name)]
    if changed:
        raise _other_conversion(
            folder, "its " + ", ".join(f"{name} was {getattr(earlier, name)!r}" for name in changed)
        )
    return plan.source_stamps is None or plan.source_stamps not in ("", earlier.source_stamps)


def _other_conversion(folder: str, difference: str) -> ConfigError:
    return ConfigError(f"{folder} holds another conversion: {difference}. Choose another folder, or pass --overwrite.")


def _clear(storage: Storage, folder: str, source: Source) -> None:
    """Removes an earlier conversion, and nothing else. The manifest goes first, so no remnant opens."""
    read_from = source.locate(0).rpartition(f"/{CONVERTED_PREFIX}")[0]
    if read_from and os.path.realpath(read_from) == os.path.realpath(folder):
        raise ConfigError(f"{folder} is the dataset that is being read. Write to another folder.")
    shards = sorted(name for name in _names(storage, folder) if name.startswith(CONVERTED_PREFIX))
    for name in (MANIFEST_NAME, *shards, PLAN_NAME):
        storage.remove(paths.join(folder, name))


def _remove_leftovers(storage: Storage, folder: str, shards: set[str]) -> None:
    """Removes what a killed run had written of these shards."""
    for name in _names(storage, folder, hidden=True):
        if name.endswith(".partial") and name[1:].rsplit(".", 2)[0] in shards:
            storage.remove(paths.join(folder, name))


def _finish(source: Source, storage: Storage, folder: str, plan: Plan) -> Manifest:
    present = {entry.name: entry for entry in storage.listdir(folder)}
    entries = [present[plan.shard_name(number)] for number in range(plan.num_shards)]
    with index_store.publishing():
        index = converted.load_index(storage, entries)
    counts = index["counts"]
    if not len(counts):
        raise DataError("Every record was unreadable. Run `jaxinput check` on the source.", folder)
    manifest = Manifest(
        # The records may come from an earlier conversion that shrank them.
        version=converted.SHRUNK_VERSION if SHRUNK in index.metadata["fields"] else plan.version,
        records=len(counts),
        shards={entry.name: entry.size for entry in entries},
        class_names=dict(source.class_names),
        category_ids=dict(source.category_ids),
        keypoint_names=source.keypoint_names,
        flip_idx=source.flip_idx,
        thing_classes=None if source.thing_classes is None else sorted(source.thing_classes),
        class_frequencies=dict(source.class_frequencies),
    )
    converted.write_note(storage, folder, MANIFEST_NAME, manifest)
    return manifest


class _Writer:
    """Writes shards, each of which appears whole or not at all."""

    def __init__(
        self, source: Source, storage: Storage, folder: str, plan: Plan, shrink: Shrink | None, *, skip: bool
    ) -> None:
        self._source, self._storage, self._folder, self._plan = source, storage, folder, plan
        self._shrink, self._skip, self._stopped = shrink, skip, threading.Event()
        self._threads_per_shard = 1

    def write(self, numbers: list[int], num_threads: int) -> None:
        total = sum(len(self._indices(number)) for number in numbers)
        if self._shrink and numbers:  # Few shards would leave cores idle.
            self._threads_per_shard = -(-num_threads // len(numbers))
        with progress(label="Converting", total=total, unit=" records") as bar:
            pool = ThreadPool(num_threads)
            try:
                for task in [pool.submit(self._write_shard, number, bar) for number in numbers]:
                    task.result()
            finally:
                self._stopped.set()
                pool.close()
                pool.join(JOIN_TIMEOUT_SECONDS)

    def verify(self, numbers: list[int]) -> None:
        """Makes sure that these finished shards hold what would be written now."""
        for number in progress(numbers, label="Comparing", total=len(numbers), unit=" shards"):
            shard = self._storage.stat(paths.join(self._folder, self._plan.shard_name(number)))
            with files.scanning(self._storage, shard) as (_, frames):
                stored = {frame.checksum for frame in frames}
            indices = self._indices(number)
            with contextlib.closing(self._records(indices)) as records:
                for index, record in zip(indices, records, strict=True):
                    if record is not None and tfrecord.checksum(record) not in stored:
                        raise _other_conversion(self._folder, f"{self._source.locate(index)} has changed since")

    def _indices(self, number: int) -> range:
        size, count = self._plan.source_records, self._plan.num_shards
        return range(number * size // count, (number + 1) * size // count)

    def _write_shard(self, number: int, bar: Any) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        path = paths.join(self._folder, self._plan.shard_name(number))
        with self._staged(path) as local, contextlib.closing(self._records(self._indices(number))) as records:
            with _writing(path):
                writer = ArrayRecordWriter(local, "group_size:1,uncompressed")
            try:
                for record in records:
                    if self._stopped.is_set():
                        raise InterruptedError
                    if record is not None:
                        with _writing(path):
                            writer.write(record)
                    bar.update()
            finally:
                with _writing(path):
                    writer.close()

    def _records(self, indices: range) -> Generator[bytes | None, None, None]:
        threads = self._threads_per_shard
        if self._source.remote:  # A read that is being shrunk holds a whole picture.
            threads = threads + 1 if self._shrink else _READS_IN_FLIGHT
        if threads > 1:
            yield from parallel_map(self._record, indices, num_threads=threads)
        else:
            yield from map(self._record, indices)

    def _record(self, index: int) -> bytes | None:
        try:
            example = self._source[index]
            return converted.encode(self._shrink(example) if self._shrink else example, self._source.id_at(index))
        except DataError as error:
            error.at(self._source.locate(index))
            if not self._skip:
                raise
            logger.warning("Left out %s", error)
            return None

    @contextlib.contextmanager
    def _staged(self, path: str) -> Iterator[str]:
        if not paths.is_remote(path):
            with replacing(path) as local:
                yield local
            return
        with scratch_file(cache_folder()) as file:
            yield file.name
            self._storage.upload(file.name, path)


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StorageError(f"Cannot write {path}: {error}. Make room, then run the same command again.") from None
