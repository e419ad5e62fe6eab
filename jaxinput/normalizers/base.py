"""What every normalizer can do, and the two that need no fitting."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, require
from jaxinput.ops.spectrogram import Array
from jaxinput.source import Source
from jaxinput.transforms.base import Map, Transform

DEFAULT_TIMEOUT = 1800.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normalizer(Map):
    """The normalizer `none`, which changes nothing, and the base of the others.

    As a transform, a normalizer acts on the example's `spectrogram`.
    """

    name: str = "normalize"

    def normalize(self, spectrograms: Array) -> Array:
        """Brings [..., bins, 2] NumPy or JAX values into [-1, 1], and keeps their dtype."""
        return spectrograms

    def denormalize(self, spectrograms: Array) -> Array:
        """Undoes `normalize`, wherever that did not clip."""
        return spectrograms

    def exists(self) -> bool:
        """Whether no fitting is left to do."""
        return True

    def save(self, batches: Iterable[Array]) -> np.ndarray | None:
        """Fits on [batch, frames, bins, 2] arrays, stores the table and returns it, unless `exists()`."""
        return None

    def save_or_wait(
        self, batches: Iterable[Array], *, timeout: float = DEFAULT_TIMEOUT, process_index: int | None = None
    ) -> None:
        """`save` for many hosts: process 0 fits, and the others wait for it for at most `timeout` seconds.

        The others never touch `batches`. `process_index` is JAX's unless it is given.
        """

    def load(self) -> np.ndarray | None:
        """The stored table, if this kind has one. The file is read once."""
        return None

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        self.load()  # Now, so that workers are handed the table and a bad file is never taken for a bad record.

    def map(self, example: Example) -> Example:
        spectrogram = np.asarray(require(example, "spectrogram", "A normalizer"))
        return {**example, "spectrogram": self.normalize(spectrogram)}


class Affine(Normalizer, abc.ABC):
    """clip(a * x + b, -1, 1), with a and b rounded to the dtype of x."""

    @abc.abstractmethod
    def _table(self, num_bins: int) -> np.ndarray:
        """(4,) or (num_bins, 4): a and b of channel 0, then a and b of channel 1."""

    def normalize(self, spectrograms: Array) -> Array:
        a, b = self._coefficients(spectrograms)
        return (spectrograms * a + b).clip(-1, 1).astype(spectrograms.dtype)

    def denormalize(self, spectrograms: Array) -> Array:
        a, b = self._coefficients(spectrograms)
        return (spectrograms - b) / a

    def _coefficients(self, values: Array) -> tuple[np.ndarray, np.ndarray]:
        floating = values.dtype.kind == "f" or values.dtype == ml_dtypes.bfloat16
        if not floating or values.ndim < 2 or values.shape[-1] != 2:
            raise ConfigError(
                f"A normalizer takes floats of shape [..., bins, 2], not {values.dtype} {list(values.shape)}."
            )
        # With a row for every bin, NumPy's inner loop runs over a whole frame instead of over two channels.
        table = np.broadcast_to(self._table(values.shape[-2]), (values.shape[-2], 4))
        return table[:, 0::2].astype(values.dtype, order="C"), table[:, 1::2].astype(values.dtype, order="C")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coefficients:
    """a and b of the magnitude channel and of the phase channel. The defaults are GANSynth's, for NSynth."""

    mag_normalizer_a: float = 0.0661371661726
    mag_normalizer_b: float = 0.113718730221
    p_normalizer_a: float = 0.8
    p_normalizer_b: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrespecifiedNormalizer(Coefficients, Affine):
    """`specgrams_prespecified_normalizer`: a given pair for each channel."""

    def validate(self) -> None:
        if not (self.mag_normalizer_a and self.p_normalizer_a):
            raise ConfigError("Neither mag_normalizer_a nor p_normalizer_a may be 0, which cannot be undone.")

    def _table(self, num_bins: int) -> np.ndarray:
        return np.array([self.mag_normalizer_a, self.mag_normalizer_b, self.p_normalizer_a, self.p_normalizer_b])
