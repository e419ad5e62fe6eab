"""What every kind of storage says about a file."""

from typing import NamedTuple

from jaxinput.errors import DataError
from jaxinput.sources.paths import basename


class Entry(NamedTuple):
    """A file or folder. `stamp` changes whenever the file's content does, and may when it is copied."""

    path: str
    size: int
    stamp: str
    is_dir: bool

    @property
    def name(self) -> str:
        return basename(self.path)


class GzipEncoded(Exception):
    """The object has `Content-Encoding: gzip`, so its size and ranges are not those of its content."""


def is_gzip_encoded(path: str, encoding: str | None) -> bool:
    """Uploaders also give this encoding to files named .gz, whose readers expect the stored bytes."""
    return (encoding or "").lower() == "gzip" and not path.lower().endswith((".gz", ".gzip"))


def check_size(path: str, size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise DataError(f"{path} is larger than the limit of {limit:,} bytes.")
