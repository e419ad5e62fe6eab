"""GANSynth's spectrograms: a log magnitude and a phase feature, on a linear or a mel scale, and back.

Waves are [..., L] and spectrograms [..., T, F, 2], both float32. Every function takes NumPy or JAX arrays and
answers in kind, so the same code runs in the loader and under `jit`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

Array = Any  # A NumPy array, a JAX array or a tracer.

_FLOOR = 1e-6
_MEL_BREAK_HERTZ = 700.0
_MEL_SCALE = 1127.0


class Framing(NamedTuple):
    """How a wave of `audio_length` samples is cut into `num_frames` frames of `2 * num_bins` samples."""

    audio_length: int
    num_frames: int
    num_bins: int
    overlap: float = 0.75
    discard_dc: bool = True

    @property
    def frame_length(self) -> int:
        return 2 * self.num_bins

    @property
    def hop(self) -> int:
        return int((1 - self.overlap) * self.frame_length)

    @property
    def span(self) -> int:
        """The samples that the frames cover. Zeros in front of the wave make up the difference."""
        return self.hop * (self.num_frames - 1) + self.frame_length


class MelScale(NamedTuple):
    """`num_bands` mel bands over the `num_bins` bins of a linear spectrogram."""

    num_bins: int
    num_bands: int
    sample_rate: int


def wave_to_linear(wave: Array, framing: Framing, *, ifreq: bool = True) -> Array:
    """The log magnitude, and the instantaneous frequency (or the phase, without `ifreq`) in units of pi."""
    xp = wave.__array_namespace__()
    padded = _pad(wave, -1, framing.span - framing.audio_length, 0)
    spectrum = xp.fft.rfft(xp.take(padded, _frame_samples(framing), axis=-1) * _window(framing.frame_length))
    spectrum = spectrum[..., 1:] if framing.discard_dc else spectrum[..., :-1]
    magnitude = xp.abs(spectrum)
    phase = xp.where(magnitude > 0, xp.angle(spectrum), 0) / math.pi  # The angle of -0.0 would be pi.
    return xp.stack([xp.log(magnitude + _FLOOR), _wrapped_steps(phase) if ifreq else phase], axis=-1)


def linear_to_wave(linear: Array, framing: Framing, *, ifreq: bool = True) -> Array:
    """Undoes `wave_to_linear`, but for the dropped bin and a fade over the end of the last frame."""
    xp = linear.__array_namespace__()
    phase = xp.cumsum(linear[..., 1], axis=-2) if ifreq else linear[..., 1]
    spectrum = xp.exp(linear[..., 0]) * xp.exp(1j * (math.pi * phase))
    spectrum = _pad(spectrum, -1, *((1, 0) if framing.discard_dc else (0, 1)))
    frames = xp.fft.irfft(spectrum) * _synthesis_window(framing.frame_length, framing.hop)
    return _overlap_add(frames, framing.hop)[..., framing.span - framing.audio_length : framing.span]


def linear_to_mel(linear: Array, scale: MelScale) -> Array:
    """The log power and the instantaneous frequency of each mel band."""
    xp = linear.__array_namespace__()
    weights = _sparse_weights(scale, inverse=False)
    power = _project(xp.exp(2 * linear[..., 0]), *weights)
    return xp.stack([xp.log(power + _FLOOR), _project_frequency(linear[..., 1], *weights)], axis=-1)


def mel_to_linear(mel: Array, scale: MelScale) -> Array:
    """Roughly undoes `linear_to_mel`."""
    xp = mel.__array_namespace__()
    weights = _sparse_weights(scale, inverse=True)
    power = _project(xp.exp(mel[..., 0]), *weights)
    return xp.stack([0.5 * xp.log(power + _FLOOR), _project_frequency(mel[..., 1], *weights)], axis=-1)


def mel_matrix(scale: MelScale) -> np.ndarray:
    """float64 [bins, bands]: GANSynth's triangles, which no library's mel filter bank matches.

    Widening a narrow band moves its neighbours' edges too, and the bins' frequencies are not quite the true
    ones. Both look accidental, but trained models and the default normalizer depend on them.
    """
    nyquist = scale.sample_rate / 2
    narrowest = 1.5 * nyquist / scale.num_bins
    edges = np.linspace(0, _MEL_SCALE * math.log1p(nyquist / _MEL_BREAK_HERTZ), scale.num_bands + 2)
    for band in range(scale.num_bands):
        low, peak, high = _hertz(edges[band : band + 3])
        if high - low < narrowest:
            reach = _MEL_SCALE * math.asinh(narrowest / (2 * (peak + _MEL_BREAK_HERTZ)))
            edges[band], edges[band + 2] = edges[band + 1] - reach, edges[band + 1] + reach
    hertz = _hertz(edges)
    low, peak, high = hertz[:-2], hertz[1:-1], hertz[2:]
    bins = np.linspace(0, nyquist, scale.num_bins)[:, None]
    matrix = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clip(min=0)
    matrix[0] = 0
    return matrix


def mel_inverse_matrix(scale: MelScale) -> np.ndarray:
    """float64 [bands, bins]: the transpose of `mel_matrix`, scaled so that a flat spectrum comes back."""
    matrix = mel_matrix(scale)
    gains = (matrix * matrix.sum(axis=0)).sum(axis=1)
    return np.divide(matrix.T, gains, out=np.zeros(matrix.T.shape), where=gains > 1e-8)


def _hertz(mels: np.ndarray) -> np.ndarray:
    return _MEL_BREAK_HERTZ * np.expm1(mels / _MEL_SCALE)


@functools.lru_cache(maxsize=8)
def _sparse_weights(scale: MelScale, *, inverse: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the float32 values of each column's few entries, both [most entries, columns]."""
    matrix = mel_inverse_matrix(scale) if inverse else mel_matrix(scale)
    most = max(np.count_nonzero(matrix, axis=0).max(), 1)
    rows = np.argsort(matrix == 0, axis=0, kind="stable")[:most].copy()
    return rows, np.take_along_axis(matrix, rows, axis=0).astype(np.float32)


def _project(values: Array, rows: np.ndarray, weights: np.ndarray) -> Array:
    """`values @ matrix`. Unlike a dense product, it skips the zeros and stays float32 on accelerators."""
    return (values.__array_namespace__().take(values, rows, axis=-1) * weights).sum(axis=-2)


def _project_frequency(steps: Array, rows: np.ndarray, weights: np.ndarray) -> Array:
    """The instantaneous frequency of the projected phase.

    The phase is the running sum of `steps` and the projection is linear, so the steps can be projected
    directly, without the rounding of sums that reach hundreds of radians.
    """
    projected = _project(steps, rows, weights)
    xp = projected.__array_namespace__()
    return xp.concatenate([projected[..., :1, :], _wrap(projected[..., 1:, :])], axis=-2)


def _wrapped_steps(phase: Array) -> Array:
    """The first frame's phase, and then the change from frame to frame."""
    xp = phase.__array_namespace__()
    return xp.concatenate([phase[..., :1, :], _wrap(xp.diff(phase, axis=-2))], axis=-2)


def _wrap(turns: Array) -> Array:
    """Brings angles in units of pi into [-1, 1]. Half a turn keeps its sign."""
    xp = turns.__array_namespace__()
    return turns - 2 * xp.sign(turns) * xp.ceil((xp.abs(turns) - 1) / 2)


def _pad(array: Array, axis: int, before: int, after: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (before, after)
    return array.__array_namespace__().pad(array, widths)


@functools.lru_cache(maxsize=8)
def _frame_samples(framing: Framing) -> np.ndarray:
    return framing.hop * np.arange(framing.num_frames)[:, None] + np.arange(framing.frame_length)


@functools.lru_cache(maxsize=8)
def _window(length: int) -> np.ndarray:
    """The periodic Hann window."""
    return np.hanning(length + 1)[:-1].astype(np.float32)


def _synthesis_window(length: int, hop: int) -> np.ndarray:
    """The window that undoes `_window` once the frames are overlapped and added."""
    window, offsets = _window(length), np.arange(length) % hop
    energy = np.bincount(offsets, window**2)[offsets]
    return np.divide(window, energy, out=np.zeros(length), where=energy > 0).astype(np.float32)


def _overlap_add(frames: Array, hop: int) -> Array:
    """Sums [..., T, n] frames that start `hop` apart. The result is padded to whole hops."""
    count = -(-frames.shape[-1] // hop)
    frames = _pad(frames, -1, 0, count * hop - frames.shape[-1])
    parts = [_pad(frames[..., k * hop : (k + 1) * hop], -2, k, count - 1 - k) for k in range(count)]
    total = sum(parts[1:], start=parts[0])
    return total.reshape(*total.shape[:-2], total.shape[-2] * hop)
