"""The normalizers that are fitted on data, and kept in GANSynth's files."""

import dataclasses
import functools
import os
import time
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError
from jaxinput.normalizers import tables
from jaxinput.normalizers.base import DEFAULT_TIMEOUT, Affine
from jaxinput.ops.spectrogram import Array
from jaxinput.settings import Count, Threshold
from jaxinput.sources import paths
from jaxinput.sources.storage import Storage

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitting:
    """
    Attributes:
        train_root_dir: The folder, a path or a URL, in whose `assets` the table is kept.
        normalizer_margin: Where the extremes of the data go. The room up to 1 is for values not yet seen.
        normalizer_num_examples: How many examples to fit on.
    """

    train_root_dir: Any = None
    normalizer_margin: Threshold = 0.8
    normalizer_num_examples: Count = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitted(Fitting, Affine):
    """The table is written whole and then marked by an empty file, so a fit that is killed leaves no half."""

    upstream_name: ClassVar[str]
    per_bin: ClassVar[bool]

    def validate(self) -> None:
        if not isinstance(self.train_root_dir, str | os.PathLike) or self.train_root_dir == "":
            raise ConfigError(
                f"{self.upstream_name} needs train_root_dir, a folder to keep its table in, not "
                f"{self.train_root_dir!r}."
            )
        object.__setattr__(self, "train_root_dir", paths.normalise(self.train_root_dir))

    @property
    def path(self) -> str:
        """Of the table's file."""
        return paths.join(self.train_root_dir, "assets", f"{self.upstream_name}.npz")

    @property
    def marker(self) -> str:
        """The path of the empty file that says that the table is complete. Delete it to fit again."""
        return paths.join(self.train_root_dir, "assets", f"DONE_{self.upstream_name}.npz")

    def exists(self) -> bool:
        return Storage().exists(self.marker)

    def save(self, batches: Iterable[Array]) -> np.ndarray | None:
        if self.exists():
            return None
        table = tables.fit(
            batches,
            num_examples=self.normalizer_num_examples,
            margin=self.normalizer_margin,
            per_bin=self.per_bin,
        )
        storage = Storage()
        storage.write(self.path, tables.encode(table))
        storage.write(self.marker, b"")
        self.__dict__["_stored"] = table
        return self.load()

    def save_or_wait(
        self, batches: Iterable[Array], *, timeout: float = DEFAULT_TIMEOUT, process_index: int | None = None
    ) -> None:
        if self.exists():
            return
        if process_index is None:
            import jax

            process_index = jax.process_index()
        if process_index == 0:
            self.save(batches)
        else:
            self._wait(timeout)

    def load(self) -> np.ndarray:
        return self._stored.copy()

    def _table(self, num_bins: int) -> np.ndarray:
        if self.per_bin and len(self._stored) != num_bins:
            raise ConfigError(
                f"{self.path} was fitted on {len(self._stored)} bins, but the spectrograms have {num_bins}. "
                f"Use another train_root_dir, or delete {self.marker} and fit again."
            )
        return self._stored

    @functools.cached_property
    def _stored(self) -> np.ndarray:
        storage = Storage()
        if not storage.exists(self.path):
            first = f"delete {self.marker} and " if self.exists() else ""
            raise ConfigError(
                f"{self.path} does not exist. Check train_root_dir, or {first}fit the normalizer on the "
                "training data with `jaxinput fit-normalizer`."
            )
        try:
            return tables.decode(storage.read(self.path, limit=tables.MAX_FILE_BYTES), per_bin=self.per_bin)
        except DataError as error:
            raise DataError(f"{error.cause} Delete {self.marker} and fit again.", self.path) from None

    def _wait(self, timeout: float) -> None:
        logger.warning("Waiting up to %g seconds for process 0 to fit the normalizer in %s.", timeout, self.path)
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        while not self.exists():
            left = deadline - time.monotonic()
            if not left > 0:
                raise TimeoutError(
                    f"Process 0 did not write {self.marker} within {timeout:g} seconds. See its log, and "
                    "check that all hosts share train_root_dir. `jaxinput fit-normalizer` fits ahead of time."
                )
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)
        self.__dict__.pop("_stored", None)


class ChannelNormalizer(Fitted):
    """`specgrams_simple_normalizer`: a fitted pair for each channel."""

    upstream_name = "specgrams_simple_normalizer"
    per_bin = False


class FrequencyNormalizer(Fitted):
    """`specgrams_freq_normalizer`: a fitted pair for each channel of each bin."""

    upstream_name = "specgrams_freq_normalizer"
    per_bin = True
