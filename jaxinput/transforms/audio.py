"""From sound to spectrograms."""

import dataclasses
import functools
from typing import Annotated, Literal

import msgspec
import numpy as np

from jaxinput import counters
from jaxinput.errors import MAX_PIXELS, ConfigError, DataError
from jaxinput.example import Example, require
from jaxinput.ops import spectrogram
from jaxinput.ops.spectrogram import Array, Framing, MelScale
from jaxinput.settings import Count
from jaxinput.transforms.base import Map

_LOWEST_RATE, _HIGHEST_RATE = 100, 1_000_000
_MOST_BINS = 8192
_FILTER_REACH = 16  # Output samples past the end that are enough for the resampling filter to settle.

SampleRate = Annotated[int, msgspec.Meta(ge=_LOWEST_RATE, le=_HIGHEST_RATE)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitAudio(Map):
    """Makes `audio` float32 [audio_length] at `sample_rate`. A short one is padded with zeros and counted.

    Attributes:
        resample: Convert a sound of another sample rate, instead of refusing it.
        crop_long_audio: Keep the start of a sound that is too long, instead of refusing it.
    """

    name: str = "fit_audio"
    audio_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_PIXELS)] = 64000
    sample_rate: SampleRate = 16000
    resample: bool = False
    crop_long_audio: bool = False

    def map(self, example: Example) -> Example:
        wave, rate = _wave(example, "FitAudio"), self._rate(example)
        length = -(-len(wave) * self.sample_rate // rate)
        if length > self.audio_length and not self.crop_long_audio:
            raise DataError(
                f"The sound is {length} samples long at {self.sample_rate} Hz, but audio_length is "
                f"{self.audio_length}. Raise audio_length, or keep only the start with crop_long_audio=True."
            )
        if rate != self.sample_rate:
            from scipy import signal  # Slow to import, and seldom needed.

            needed = (self.audio_length + _FILTER_REACH) * rate // self.sample_rate + _FILTER_REACH
            wave = signal.resample_poly(wave[:needed], self.sample_rate, rate)
        if length < self.audio_length:
            message = f"A sound of {length} samples was followed by silence up to {self.audio_length}."
            counters.count("audio_padded", message)
            wave = np.pad(wave, (0, self.audio_length - length))
        return {**example, "audio": wave[: self.audio_length], "sample_rate": self.sample_rate}

    def _rate(self, example: Example) -> int:
        if "sample_rate" not in example:
            raise DataError(
                "The sound has no `sample_rate`. For record files, give it to open_source as sample_rate=; "
                "in a source of your own, put it in each example."
            )
        rate = example["sample_rate"]
        if rate != self.sample_rate and not (_LOWEST_RATE <= rate <= _HIGHEST_RATE and rate == int(rate)):
            raise DataError(f"The sample rate is {rate}, not whole hertz from {_LOWEST_RATE} to {_HIGHEST_RATE:,}.")
        if rate != self.sample_rate and not self.resample:
            raise DataError(
                f"The sound is sampled at {rate} Hz, but sample_rate is {self.sample_rate}. Set "
                f"sample_rate={rate}, or convert it with resample=True."
            )
        return int(rate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpectrogramFormat:
    """The settings that decide what a spectrogram holds. They have GANSynth's names and defaults.

    Attributes:
        data_type: "linear" is the log magnitude and the instantaneous frequency of each bin; "phase" has the
            phase in place of that frequency; "mel" is the log power and the instantaneous frequency of each
            mel band.
        spec_shape: The frames, and the linear bins: a power of two, and half the length of a frame.
        overlap: The part of a frame that the next one shares.
        mel_downscale: The bins for each mel band. With None, "mel" is the same as "linear".
        ifreq: False turns "linear" into "phase".
        discard_dc: Whether the bin that is left out is the lowest, not the highest.
    """

    data_type: Literal["mel", "linear", "phase"] = "mel"
    audio_length: Count = 64000
    sample_rate: SampleRate = 16000
    spec_shape: tuple[Count, Count] = (256, 512)
    overlap: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.75
    mel_downscale: Count | None = 1
    ifreq: bool = True
    discard_dc: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToSpectrogram(SpectrogramFormat, Map):
    """Adds `spectrogram`, float32 [frames, bins or bands, 2], from `audio` as `FitAudio` leaves it."""

    name: str = "spectrogram"

    def validate(self) -> None:
        framing, (frames, bins) = self._framing, self.spec_shape
        if bins & (bins - 1) or not 2 <= bins <= _MOST_BINS or frames * bins > MAX_PIXELS:
            raise ConfigError(
                f"spec_shape={self.spec_shape} is not valid. It is (frames, bins), where the bins are a "
                f"power of two from 2 to {_MOST_BINS}, and the product is at most {MAX_PIXELS:,}."
            )
        if framing.hop < 1:
            raise ConfigError(f"overlap={self.overlap} leaves less than a sample between frames. Lower it.")
        if framing.span < self.audio_length:
            needed = 1 - (framing.frame_length - self.audio_length) // framing.hop
            raise ConfigError(
                f"audio_length is {self.audio_length}, but spec_shape={self.spec_shape} at "
                f"overlap={self.overlap} covers only {framing.span} samples. Use "
                f"spec_shape=({needed}, {bins}), or a shorter audio_length."
            )
        if self._mel and not self._mel.num_bands:
            raise ConfigError(f"mel_downscale={self.mel_downscale} leaves no band of {bins} bins. Lower it.")
        if self._mel and not self.ifreq:
            raise ConfigError('Mel bands need ifreq=True. For the plain phase, use data_type="phase".')

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one spectrogram."""
        return self.spec_shape[0], self._mel.num_bands if self._mel else self.spec_shape[1], 2

    def map(self, example: Example) -> Example:
        wave, rate = _wave(example, "ToSpectrogram"), example.get("sample_rate", self.sample_rate)
        if (len(wave), rate) != (self.audio_length, self.sample_rate):
            raise DataError(
                f"The sound is {len(wave)} samples at {rate} Hz, but ToSpectrogram expects "
                f"{self.audio_length} at {self.sample_rate} Hz. Put a FitAudio with these settings before it."
            )
        linear = spectrogram.wave_to_linear(wave, self._framing, ifreq=self._ifreq)
        return {
            **example,
            "spectrogram": spectrogram.linear_to_mel(linear, self._mel) if self._mel else linear,
        }

    def to_waves(self, spectrograms: Array) -> Array:
        """The way back, in NumPy or JAX: float32 [..., *shape] to [..., audio_length, 1]."""
        if spectrograms.shape[-3:] != self.shape:
            raise ConfigError(f"These settings give the shape {self.shape}, but the array is {spectrograms.shape}.")
        linear = spectrogram.mel_to_linear(spectrograms, self._mel) if self._mel else spectrograms
        return spectrogram.linear_to_wave(linear, self._framing, ifreq=self._ifreq)[..., None]

    @property
    def _ifreq(self) -> bool:
        return self.ifreq and self.data_type != "phase"

    @functools.cached_property
    def _framing(self) -> Framing:
        return Framing(self.audio_length, *self.spec_shape, self.overlap, self.discard_dc)

    @functools.cached_property
    def _mel(self) -> MelScale | None:
        if self.data_type != "mel" or self.mel_downscale is None:
            return None
        return MelScale(self.spec_shape[1], self.spec_shape[1] // self.mel_downscale, self.sample_rate)


def _wave(example: Example, user: str) -> np.ndarray:
    wave = np.asarray(require(example, "audio", user))
    if wave.dtype.kind != "f" or wave.shape[1:] not in ((), (1,)) or not wave.ndim or not wave.size:
        raise DataError(
            f"`audio` must be floats of shape [samples], in about -1..1, but it is {wave.dtype} "
            f"{list(wave.shape)}. Divide 16-bit samples by 32768, and average several channels."
        )
    # Past this, the power in a band could overflow. No recording comes near it.
    if not (np.abs(wave) < np.float32(1e12)).all():
        raise DataError("The sound has samples that are not finite, or huge. Repair or remove it.")
    return wave.reshape(-1).astype(np.float32, copy=False)
