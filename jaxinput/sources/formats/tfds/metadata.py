"""What a prepared TFDS folder says of itself: `dataset_info.json` and the label files."""

import msgspec

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import pairing
from jaxinput.sources.discovery.listing import Listing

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


def read_info(listing: Listing, folder: str) -> Info:
    path = paths.join(folder, INFO_NAME)
    try:
        info = msgspec.json.decode(listing.read_text(path), type=Info, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"This is not valid TFDS metadata: {error}. Prepare the dataset again.", path) from None
    lengths = [length for split in info.splits for length in split.shard_lengths]
    if not any(lengths) or min(lengths) < 0:
        raise DataError("This lists no usable splits. Prepare the dataset again.", path)
    return info


def class_names(listing: Listing, folder: str, key: str, count: int | None) -> list[str]:
    """The names of a ClassLabel feature's values, from 0; their numbers if it has only a `count`."""
    if file := pairing.find(listing, folder, f"{key.replace('/', '-')}.labels.txt"):
        return [line.strip() for line in listing.read_text(file.path).splitlines() if line.strip()]
    return [str(number) for number in range(count if count and count <= _MAX_CLASSES else 0)]
