"""GANSynth's input: normalised spectrograms of short sounds."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from jaxinput import counters, normalizers
from jaxinput import transforms as t
from jaxinput.errors import DataError
from jaxinput.example import require
from jaxinput.normalizers import names
from jaxinput.normalizers.base import DEFAULT_TIMEOUT, Coefficients
from jaxinput.normalizers.fitted import Fitted, Fitting
from jaxinput.ops.spectrogram import Array
from jaxinput.parallel import parallel_map
from jaxinput.progress import progress
from jaxinput.recipes.base import Mode, Recipe, require_fields
from jaxinput.settings import Positive, convert, settings_of
from jaxinput.source import Source
from jaxinput.transforms.audio import SpectrogramFormat
from jaxinput.transforms.base import Transform
from jaxinput.user_source import as_source

OnError = Literal["raise", "skip"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spectrogram(SpectrogramFormat, Coefficients, Fitting, Recipe):
    """Gives `spectrograms`, [B, frames, bins or bands, 2], and `labels` if the data has any.

    Attributes:
        resample, crop_long_audio: See `transforms.FitAudio`.
        data_normalizer: A name in `normalizers.registry`. One that needs fitting and has no table yet is
            fitted when a training loader is made.
        normalizer_timeout: The seconds that the other hosts wait while process 0 fits.
    """

    resample: bool = False
    crop_long_audio: bool = False
    data_normalizer: str = names.DEFAULT
    normalizer_timeout: Positive = DEFAULT_TIMEOUT

    spellings: ClassVar[Mapping[str, str]] = {
        **Recipe.spellings,
        "train_data_path": "the data that the loader is given",
    }
    presentation: ClassVar[frozenset[str]] = Recipe.presentation | {"train_root_dir", "normalizer_timeout"}

    @property
    def normalizer(self) -> normalizers.Normalizer:
        """The normalizer among the training steps; `none` if it has been removed."""
        found = (step for step in self.transforms("train") if isinstance(step, normalizers.Normalizer))
        return next(found, normalizers.Normalizer())

    def to_waves(self, spectrograms: Array) -> Array:
        """A batch's or a model's spectrograms as sound, float32 [..., audio_length, 1], in NumPy or JAX."""
        found = (step for step in self.transforms("train") if isinstance(step, t.ToSpectrogram))
        step = next(found, None) or self._to_spectrogram()
        return step.to_waves(self.normalizer.denormalize(spectrograms.astype(np.float32)))

    def fit_normalizer(self, source: Any, *, on_error: OnError = "raise", process_index: int | None = None) -> None:
        """Fits and stores the normalizer, unless that is done. Process 0 fits, and any others wait.

        The records are spread evenly over `source`, and go through the training steps before the normalizer.
        With `on_error="skip"`, those that cannot be read are counted and left out, unless most cannot.
        """
        normalizer, on_error = self.normalizer, convert(on_error, OnError, "on_error")
        if isinstance(normalizer, Fitted):
            batches = self._unnormalised(as_source(source), normalizer, on_error)
            normalizer.save_or_wait(batches, timeout=self.normalizer_timeout, process_index=process_index)

    def changed_settings(self) -> dict[str, Any]:
        """With the checksum of a fitted table, so that a saved state does not resume on another one."""
        normalizer, settings = self.normalizer, super().changed_settings()
        if isinstance(normalizer, Fitted) and normalizer.exists():
            settings["normalizer_table"] = f"{zlib.crc32(normalizer.load().tobytes()):08x}"
        return settings

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        return [
            t.FitAudio(
                audio_length=self.audio_length,
                sample_rate=self.sample_rate,
                resample=self.resample,
                crop_long_audio=self.crop_long_audio,
            ),
            self._to_spectrogram(),
            self._own_normalizer,
            t.Cast(dtype=self.dtype, keys=("spectrogram",)),
        ]

    def _to_spectrogram(self) -> t.ToSpectrogram:
        return t.ToSpectrogram(**settings_of(self, SpectrogramFormat))

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("spectrograms", "labels")

    def check_source(self, source: Source, mode: Mode) -> None:
        _require_audio(source)
        if mode == "train":
            # An unreadable record stays in the plan, where the loader's on_error decides its fate at its step.
            self.fit_normalizer(source, on_error="skip")

    @functools.cached_property
    def _own_normalizer(self) -> normalizers.Normalizer:
        """One object for every mode, so that its file is read once."""
        fields = dataclasses.fields(Coefficients) + dataclasses.fields(Fitting)
        return normalizers.create(self.data_normalizer, **{field.name: getattr(self, field.name) for field in fields})

    def _unnormalised(self, source: Source, normalizer: Fitted, on_error: OnError) -> Iterator[np.ndarray]:
        """Batches of one spectrogram each."""
        # The builder takes recipes, so it cannot be imported before they are.
        from jaxinput.loading.builder import Builder
        from jaxinput.loading.options import BuilderOptions

        _require_audio(source)
        earlier = list(itertools.takewhile(lambda each: each.name != normalizer.name, self.transforms("train")))
        builder = Builder(source, earlier, BuilderOptions(global_batch_size=len(source), shuffle=False))
        count, skipped = min(normalizer.normalizer_num_examples, len(source)), []

        def read(index: int) -> np.ndarray | None:
            try:
                return np.asarray(require(builder.run(index, 0, index), "spectrogram", "A normalizer"))
            except DataError as error:
                error.at(source.locate(index))
                if on_error == "raise":
                    raise
                skipped.append(error)
                counters.count("fit_records_skipped", f"The normalizer is fitted without {error}")
                return None

        indices = [k * len(source) // count for k in range(count)]
        for found in progress(parallel_map(read, indices, remote=source.remote), label="Fitting", total=count):
            if found is not None:
                yield found[None]
        if 2 * len(skipped) > count:
            raise DataError(f"{len(skipped)} of the {count} records to fit on cannot be used, such as {skipped[0]}")


def _require_audio(source: Source) -> None:
    require_fields(source, ["audio"], "Spectrogram", "Give it WAV files or NSynth records.")
