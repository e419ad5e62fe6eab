"""Zip files and compressed tars, which are unpacked once into the cache."""

import bz2
import contextlib
import gzip
import lzma
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from jaxinput.counters import logger
from jaxinput.errors import DataError, StorageError
from jaxinput.progress import progress
from jaxinput.sources import paths
from jaxinput.sources.formats.records.unpacking import check_ratio, check_room
from jaxinput.sources.indexing import cache_files
from jaxinput.sources.indexing.index_file import short_hash
from jaxinput.sources.ranged_file import ranged_file
from jaxinput.sources.storage import Entry, Storage

_ZIP = re.compile(r"(.*?\.zip)(?:/(.*))?", re.IGNORECASE | re.DOTALL)
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, OSError, ValueError, OverflowError)
_PIECE_BYTES = 1 << 20


def unzipped(path: Any, storage: Storage) -> Any:
    """For a zip file, or a path inside one, its place in the cache. Anything else is returned as it is."""
    match = _ZIP.fullmatch(paths.normalise(path)) if isinstance(path, str | os.PathLike) and str(path) else None
    entry = storage.find(match[1]) if match else None
    if match is None or entry is None or entry.is_dir:
        return path

    def make(folder: str) -> None:
        partial = f"{folder}.partial"
        try:
            _unzip(storage, entry, os.path.join(partial, "_" * entry.name.startswith(".") + paths.stem(entry.name)))
            os.rename(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    folder = once(entry, "zip", make)
    return paths.join(folder, os.listdir(folder)[0], match[2] or ".")


def is_compressed(head: bytes) -> bool:
    return head[:3] in _OPENERS and head[257:262] != b"ustar"


def decompressed(storage: Storage, entry: Entry) -> str:
    """The path of a plain copy. That of a cut-off file has what is there."""

    def make(path: str) -> None:
        with ranged_file(storage, entry.path, entry.size, 8 << 20) as file, cache_files.writing(path) as copy:
            opener = _OPENERS.get(file.read(3), gzip.open)
            file.seek(0)
            try:
                for piece in _pieces(opener(file)):
                    check_ratio(copy.tell(), file.tell())
                    check_room(entry, paths.parent(path), len(piece))
                    copy.write(piece)
            except _Damaged as error:  # A checksum comes last, and tells nothing of where the damage lies.
                if not isinstance(error.args[0], EOFError):
                    raise DataError(f"The compressed tar is damaged ({error}).") from None

    return once(entry, "tar", make)


def once(entry: Entry, part: str, make: Callable[[str], None]) -> str:
    """The path in the cache of something made from `entry`. One process of a host calls `make(path)`."""
    cache = cache_files.cache_folder()
    if cache is None:
        raise StorageError(f"{entry.path} must be unpacked. Set JAXINPUT_CACHE to a folder that can be written.")
    top = os.path.join(cache, "unpacked", short_hash(entry.path))
    version = short_hash([entry.size, entry.stamp])
    path = os.path.join(top, version, part)
    if not os.path.exists(path):
        os.makedirs(paths.parent(path), exist_ok=True)
        with cache_files.exclusively(path):
            if not os.path.exists(path):
                for outdated in set(os.listdir(top)) - {version}:
                    shutil.rmtree(os.path.join(top, outdated), ignore_errors=True)
                make(path)
    return path


class _Damaged(Exception):
    pass


def _pieces(file: Any) -> Iterator[bytes]:
    try:
        while piece := file.read1(_PIECE_BYTES):
            yield piece
    except (StorageError, DataError):
        raise
    except _DAMAGE as error:
        raise _Damaged(error) from None


def _unzip(storage: Storage, entry: Entry, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with ranged_file(storage, entry.path, entry.size, 4 << 20) as file:
        try:
            archive = zipfile.ZipFile(file)
            members = [each for each in archive.infolist() if not stat.S_ISLNK(each.external_attr >> 16)]
            check_ratio(size := sum(each.file_size for each in members), entry.size)
            check_room(entry, folder, size)
            if links := len(archive.infolist()) - len(members):
                logger.warning("%s: symbolic links are not unpacked (%d).", entry.path, links)
            for member in progress(members, label=f"Unpacking {entry.name}", total=len(members)):
                _extract(archive, member, folder, entry)
        except DataError as error:
            raise error.at(entry.path) from None
        except (zipfile.BadZipFile, ValueError, EOFError, RuntimeError, FileExistsError, NotADirectoryError) as error:
            cause = f"The zip file cannot be unpacked ({error}). If it is cut off, copy it again."
            raise DataError(cause, entry.path) from None


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, folder: str, entry: Entry) -> None:
    name = member.filename
    if not member.flag_bits & 0x800:  # Many tools write UTF-8 without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    parts = name.replace("\\", "/").split("/")
    if ".." in parts or any(len(os.fsencode(part)) > 255 for part in parts) or len(name) > 2000:
        raise DataError(f"The member {name[:200]!r} leads outside the archive, or its name is too long. Pack it again.")
    path = os.path.join(folder, *parts)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.isdir(path):
        return
    copy: IO[bytes]
    with open(path, "wb") as copy:
        try:
            copy.writelines(_pieces(archive.open(member)))
        except (_Damaged, zipfile.BadZipFile) as error:  # An empty file fails with its own record.
            copy.truncate(0)
            logger.warning("%s: the member %s is damaged (%s), and is left empty.", entry.path, name, error)
