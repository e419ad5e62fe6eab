"""The errors that jaxinput raises, and the limits past which input is refused."""

import logging
import re

MAX_PIXELS = 200_000_000
MAX_RECORD_BYTES = 1 << 30
MAX_INSTANCES = 100_000
MAX_CONFIG_BYTES = 1 << 20

# Control characters, those that reorder text, and the bytes of a name that is not UTF-8.
_UNPRINTABLE = re.compile(r"\n(?!  )|[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with escapes for what could steer a terminal. A line break stays only before an indented line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_arguments(record: logging.LogRecord) -> bool:
    """A logging filter. Names from the data reach a log as arguments, and this makes those `printable`."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            printable(str(value)) if isinstance(value, str | Exception) and _UNPRINTABLE.search(str(value)) else value
            for value in record.args
        )
    return True


class DataError(ValueError):
    """The data is bad. The message names the file, the record and the cause.

    Code that sees only bytes or arrays raises it with the cause alone; whoever knows the record calls `at`.
    """

    def __init__(self, cause: str, where: str | None = None) -> None:
        super().__init__(cause, where)
        self.cause = cause
        self.where = where

    def __str__(self) -> str:
        return printable(f"{self.where}: {self.cause}" if self.where else self.cause)

    def at(self, where: str) -> "DataError":
        """Gives the error a location, unless it has one already, and returns it."""
        self.where = self.where or where
        return self


class StorageError(OSError):
    """Storage kept failing after retries. Never skipped: the record may be fine, and other hosts may read it."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(ValueError):
    """A setting cannot work. The message gives the value, the expectation and the way out."""

    def __str__(self) -> str:
        return printable(super().__str__())
