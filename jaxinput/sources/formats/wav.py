"""WAV files, loose or in folders.

A sound's label is the pitch in its name if all the files are named as NSynth's are, and otherwise its folder
if they all lie in folders of classes.
"""

import functools
import io
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinput import counters
from jaxinput.errors import MAX_RECORD_BYTES, ConfigError, DataError
from jaxinput.example import Example
from jaxinput.source import Source
from jaxinput.sources import paths
from jaxinput.sources.discovery import class_folders, classes, image_files, unread
from jaxinput.sources.discovery.listing import Listing, spread
from jaxinput.sources.indexing import index_file, index_store
from jaxinput.sources.storage import Entry, Storage

_SUFFIXES = (".wav", ".wave")
_OTHER_SOUNDS = (".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff")
_CONTAINERS = (b"RIFF", b"RIFX", b"RF64")
_NSYNTH_NAME = re.compile(r"[a-z_]+_[0-9]{3}-([0-9]{3})-[0-9]{3}\.wav")
# Programs that write to a pipe cannot know the length, and put a number from here up in its place.
_UNKNOWN_LENGTH = 0x7FFF0000


class WavSource(Source):
    """Gives `audio` (the channels' mean, with integers scaled to -1..1), `sample_rate` and any `label`."""

    def __init__(self, index: index_file.Index, root: str, storage: Storage) -> None:
        self._index, self._root, self._storage = index, root, storage
        self.class_names = dict(index.metadata["class_names"])
        self.remote = paths.is_remote(root)
        self.fields = frozenset({"audio", "sample_rate", *(["label"] if "labels" in index else [])})

    def __len__(self) -> int:
        return len(self._index["sizes"])

    def read(self, index: int) -> Example:
        wave, rate = decode(self._storage.read(self.locate(index), limit=MAX_RECORD_BYTES))
        label = {"label": self._index["labels"][index]} if "labels" in self._index else {}
        return {"audio": wave, "sample_rate": rate, **label}

    def read_id(self, index: int) -> str:
        return self._index.text("names", index)

    def locate(self, index: int) -> str:
        return paths.join(self._root, self.read_id(index))

    @property
    def fingerprint(self) -> str:
        return self._index.fingerprint

    def instance_classes(self) -> tuple[np.ndarray, np.ndarray]:
        labels = self._index["labels"] if "labels" in self._index else np.empty(0, np.int32)
        return np.arange(len(labels), dtype=np.int32), labels


def recognises(listing: Listing) -> bool:
    """Not for a folder of pictures with a stray sound among them."""
    sounds = _sounds(listing, image_files.others(listing))
    is_wav = any(_is_wav(listing.head(entry)) for entry in spread(sounds, 8))
    return is_wav and len(sounds) >= image_files.count_named(listing)


def open(listing: Listing, *, split: str | None = None, class_names: classes.ClassNames | None = None) -> Source:
    """Opens WAV files.

    Args:
        split: Which folder to take, where the files are divided into folders such as `train` and `test`.
        class_names: The labels to give the folders of classes, such as another dataset's `class_names`.
    """
    _soundfile()
    found = class_folders.find(listing, split, functools.partial(_sounds, listing), _OTHER_SOUNDS, unwrap=False)
    if not found.members:
        raise DataError("There is no .wav file here. Check the path.", listing.name)
    root, sounds = found.root, class_folders.in_split(listing, found)
    listing.claim(sounds)
    names = [paths.relative(entry.path, root) for entry in sounds]
    labels, label_names = _labels(listing, found, names, class_names)

    def build() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        columns = {**index_file.pack("names", names), "sizes": np.array([entry.size for entry in sounds])}
        return columns | ({} if labels is None else {"labels": labels}), {"class_names": settings}

    storage, settings = listing.storage, list(label_names.items())
    index = index_store.load("wav-1", build, storage=storage, root=root, listed=sounds, settings=settings)
    return WavSource(index, root, storage)


def decode(data: bytes) -> tuple[np.ndarray, int]:
    """A WAV file's float32 samples, in one channel, and its sample rate."""
    soundfile = _soundfile()
    if not _is_wav(data):
        start = f"starts with {data[:12]!r}" if data else "is empty"
        raise DataError(f"This is not a WAV file: it {start}. Convert it, or remove it.")
    _check_complete(data)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.frames * file.channels * 4 > MAX_RECORD_BYTES:
                raise DataError(f"The samples are past the limit of {MAX_RECORD_BYTES:,} bytes. Cut the sound up.")
            samples, rate = file.read(file.frames, dtype="float32", always_2d=True), file.samplerate
    except soundfile.LibsndfileError as error:
        raise DataError(f"The WAV file cannot be decoded: {error.error_string} Save it again as PCM.") from None
    if not samples.size:
        raise DataError("The WAV file holds no samples, or its header was never finished. Save it again.")
    if samples.shape[1] == 1:
        return samples[:, 0], rate
    counters.count("audio_mixed_to_mono", f"A sound has {samples.shape[1]} channels, which were averaged.")
    return samples.mean(axis=1), rate


def _sounds(listing: Listing, files: Sequence[Entry]) -> list[Entry]:
    """The files with a WAV suffix; or a single named file, whatever its suffix."""
    if len(listing.entries) == 1 and not listing.folder:
        return list(files)
    return [entry for entry in files if entry.path[-5:].lower().endswith(_SUFFIXES) and not entry.is_dir]


def _labels(
    listing: Listing, found: class_folders.Found, names: list[str], class_names: classes.ClassNames | None
) -> tuple[np.ndarray | None, dict[int, str]]:
    """Each sound's label, if there are labels, and their names."""
    root = found.root
    pitches = [int(match[1]) for name in names if (match := _NSYNTH_NAME.fullmatch(paths.basename(name)))]
    if len(pitches) == len(names) and class_names is None:
        return np.array(pitches, np.int32), {}
    folders = [name.partition("/")[0] for name in names if "/" in name]
    if len(folders) < len(names):
        loose = paths.join(root, next(name for name in names if "/" not in name))
        if class_names is not None:
            raise ConfigError(f"class_names needs each sound in the folder of a class, but {loose} is in none.")
        if folders:
            listing.note(
                "sounds_without_class", f"The sounds get no labels, because {loose} is in no folder of a class."
            )
        return None, {}
    unread.check(listing, found, "wav")
    declared = class_folders.declared(listing, found, training_first=False)
    class_map = classes.resolve(declared, where=root, class_names=class_names, first=0)
    try:
        return class_map.convert(folders), class_map.names
    except DataError as error:
        raise error.at(root) from None


def _is_wav(head: bytes) -> bool:
    return head[:4] in _CONTAINERS and head[8:12] == b"WAVE"


def _check_complete(data: bytes) -> None:
    """Refuses a file that ends before its samples do. libsndfile would read it as a shorter sound."""
    header, start, long_size = struct.Struct(">4sI" if data[:4] == b"RIFX" else "<4sI"), 12, None
    while start + header.size <= len(data):
        kind, size = header.unpack_from(data, start)
        start += header.size
        if kind == b"ds64":  # RF64 keeps the size of the samples here.
            long_size = int.from_bytes(data[start + 8 : start + 16], "little")
        if kind == b"data":
            if len(data) - start < (long_size or size) < _UNKNOWN_LENGTH:
                raise DataError(
                    f"The WAV file is cut short: it has {len(data) - start:,} of {long_size or size:,} "
                    "bytes of samples. Copy or download it again."
                )
            return
        start += size + size % 2


def _soundfile() -> Any:
    try:
        import soundfile
    except ImportError as error:
        raise ImportError("Reading WAV files needs soundfile: pip install 'jaxinput[audio]'.") from error
    return soundfile
