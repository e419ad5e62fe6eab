"""The errors that jaxinput raises, and the limits past which input is refused."""

MAX_PIXELS = 200_000_000
MAX_RECORD_BYTES = 1 << 30
MAX_INSTANCES = 100_000
MAX_CONFIG_BYTES = 1 << 20


class DataError(ValueError):
    """The data is bad. The message names the file, the record and the cause.

    Code that sees only bytes or arrays raises it with the cause alone; whoever knows the record calls `at`.
    """

    def __init__(self, cause: str, where: str | None = None) -> None:
        super().__init__(cause, where)
        self.cause = cause
        self.where = where

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause

    def at(self, where: str) -> "DataError":
        """Gives the error a location, unless it has one already, and returns it."""
        self.where = self.where or where
        return self


class StorageError(OSError):
    """Storage kept failing after retries. Never skipped: the record may be fine, and other hosts may read it."""


class ConfigError(ValueError):
    """A setting cannot work. The message gives the value, the expectation and the way out."""
