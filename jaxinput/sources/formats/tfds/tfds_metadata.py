"""What a prepared TFDS folder says of itself: `dataset_info.json`, `features.json` and the label files."""

import contextlib
import json
from typing import Any

import msgspec

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import text
from jaxinput.sources.storage import Storage

INFO_NAME = "dataset_info.json"
_MAX_CLASSES = 1_000_000


class Split(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[int] = []
    filepath_template: str = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Info(msgspec.Struct, rename="camel"):
    name: str
    splits: list[Split]
    file_format: str = "tfrecord"
    alternative_file_formats: list[str] = []

    def shard_names(self, split: Split, file_format: str) -> list[str]:
        count = len(split.shard_lengths)
        template = split.filepath_template
        for key, value in {"DATASET": self.name, "SPLIT": split.name, "FILEFORMAT": file_format}.items():
            template = template.replace(f"{{{key}}}", value)
        width = max(5, len(str(count)))
        template = template.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
        template = template.replace("{NUM_SHARDS}", f"{count:0{width}}")
        return [template.replace("{SHARD_INDEX}", f"{number:0{width}}") for number in range(count)]


def read_info(storage: Storage, folder: str) -> Info:
    path = paths.join(folder, INFO_NAME)
    try:
        info = msgspec.json.decode(_text(storage, path), type=Info, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"This is not valid TFDS metadata: {error}. Prepare the dataset again.", path) from None
    lengths = [length for split in info.splits for length in split.shard_lengths]
    if not any(lengths) or min(lengths) < 0:
        raise DataError("This lists no usable splits. Prepare the dataset again.", path)
    return info


def class_names(storage: Storage, folder: str, key: str) -> list[str]:
    """The names of a ClassLabel feature's values, from 0; their numbers if it has only a count."""
    path = paths.join(folder, f"{key.replace('/', '-')}.labels.txt")
    if storage.exists(path):
        return [line.strip() for line in _text(storage, path).splitlines() if line.strip()]
    count = setting(storage, folder, key, "numClasses", "num_classes") or 0
    return [str(number) for number in range(count if count <= _MAX_CLASSES else 0)]


def setting(storage: Storage, folder: str, key: str, *spellings: str) -> int | None:
    """An integer in a feature's description, in either generation of `features.json`."""
    path = paths.join(folder, "features.json")
    if not storage.exists(path):
        return None
    try:
        node = json.loads(_text(storage, path))
        for name in key.split("/"):
            node = _nearest(node, name)
    except (ValueError, RecursionError) as error:
        raise DataError(f"This is not valid JSON: {error}. Prepare the dataset again.", path) from None
    for spelling in spellings:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return int(_nearest(node, spelling))
    return None


def _nearest(node: Any, name: str) -> Any:
    """The value under the key `name` that is the fewest levels down."""
    level = [node]
    while level := [item for item in level if isinstance(item, dict)]:
        for item in level:
            if name in item:
                return item[name]
        level = [value for item in level for value in item.values()]
    return None


def _text(storage: Storage, path: str) -> str:
    return text.decode(storage.read(path, limit=text.MAX_TEXT_BYTES))
