"""Scans tars into the columns of an index.

Per sample: `keys`, `labels`, `starts` (its first member) and `problems`. Per member: `members`, as its offset, its
size, and its extension's place in the metadata's list. Per shard: `shard_starts`.
"""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput.errors import MAX_RECORD_BYTES, DataError
from jaxinput.progress import progress
from jaxinput.sources import archives, paths
from jaxinput.sources.formats.webdataset import tar
from jaxinput.sources.storage import Entry, Storage

LABELS = (b"cls", b"cls2", b"class", b"label")
_MOST_EXTENSIONS = 1000


class _Shard:
    def __init__(self) -> None:
        self.keys, self.key_ends = bytearray(), array.array("q")
        self.labels, self.starts, self.members = array.array("i"), array.array("q"), array.array("q")
        self.extensions: dict[bytes, int] = {}
        self.problems: dict[int, str] = {}
        self.is_compressed, self.damage = False, ""

    def begin(self, key: bytes) -> None:
        self.keys += key
        self.key_ends.append(len(self.keys))
        self.starts.append(len(self.members) // 3)
        self.labels.append(-1)


def build(storage: Storage, files: Sequence[Entry]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    scans = storage.map(lambda file: _scan(storage, file), files, near=files[0].path)
    extensions: dict[bytes, int] = {}
    parts: dict[str, list[np.ndarray]] = {name: [] for name in ("keys", "keys.offsets", "labels", "starts", "members")}
    problems, damage, compressed, counts = dict[int, str](), [], [], [0]
    key_bytes = members = 0
    for file, shard in zip(files, progress(scans, label="Indexing tars", total=len(files)), strict=True):
        own = np.frombuffer(shard.members, np.int64).reshape(-1, 3)
        own[:, 2] = np.array([extensions.setdefault(name, len(extensions)) for name in shard.extensions], int)[
            own[:, 2]
        ]
        parts["members"].append(own)
        parts["keys"].append(np.frombuffer(shard.keys, np.uint8))
        parts["keys.offsets"].append(np.frombuffer(shard.key_ends, np.int64) + key_bytes)
        parts["labels"].append(np.frombuffer(shard.labels, np.int32))
        parts["starts"].append(np.frombuffer(shard.starts, np.int64) + members)
        problems |= {counts[-1] + sample: problem for sample, problem in shard.problems.items()}
        damage += [f"{file.name}: {shard.damage}"] if shard.damage else []
        compressed.append(shard.is_compressed)
        counts.append(counts[-1] + len(shard.labels))
        key_bytes, members = key_bytes + len(shard.keys), members + len(own)
    parts["keys.offsets"].insert(0, np.zeros(1, np.int64))
    parts["starts"].append(np.array([members]))
    columns = {name: np.concatenate(each) for name, each in parts.items()}
    columns |= {"shard_starts": np.array(counts), "compressed": np.array(compressed)}
    names = [name.decode(errors="replace") for name in extensions]
    return columns, {"extensions": names, "problems": list(problems.items()), "damage": damage}


def _scan(storage: Storage, file: Entry) -> _Shard:
    shard, path, size = _Shard(), file.path, file.size
    shard.is_compressed = archives.is_compressed(storage.read_range(path, 0, 512))
    read = tar.windowed(
        lambda start, length: (
            storage.read_range(path, start, min(length, size - start), keep_open=True) if start < size else b""
        ),
        4 << 20 if paths.is_remote(path) else 8192,
    )
    current, seen = None, set[bytes]()
    try:
        if shard.is_compressed:
            path = archives.decompressed(storage, file)
            size = storage.stat(path).size
        for name, offset, length in tar.members(read, size):
            folder, slash, base = name.removeprefix(b"./").rpartition(b"/")
            stem, _, extension = base.partition(b".")
            if not stem or not extension or folder.startswith(b"__MACOSX"):
                continue
            if (key := folder + slash + stem) != current:
                shard.begin(key)
                current, seen = key, set()
            extension, sample = extension.lower(), len(shard.labels) - 1
            if extension in seen or not 0 <= length <= MAX_RECORD_BYTES:
                fault = "occurs twice" if extension in seen else "is a link, or is too large"
                shard.problems[sample] = f"The member {name.decode(errors='replace')!r} {fault}. Pack it again."
            elif extension in LABELS:
                word = read(offset, min(length, 32)).strip()
                if word == b"-1" or (word.isdigit() and len(word) < 10):
                    shard.labels[sample] = int(word)
                else:
                    shard.problems[sample] = f"The class is {word!r}, not a whole number from 0."
            seen.add(extension)
            shard.members.extend((offset, length, shard.extensions.setdefault(extension, len(shard.extensions))))
            if len(shard.extensions) > _MOST_EXTENSIONS:
                raise DataError("The members' names have dots in their keys, so samples cannot be told apart.")
    except DataError as error:  # The last sample may lack members, and stands for all that are lost.
        if current is None:
            shard.begin(b"")
        shard.damage = shard.problems[len(shard.labels) - 1] = f"{error.cause} Copy or write it again."
    return shard
