import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinput.ops import spectrogram
from jaxinput.ops.spectrogram import Framing, MelScale

FRAMING = Framing(1000, 32, 64)
SCALE = MelScale(64, 32, 16000)


def tone(cycles_a_frame, length=1000):
    return np.cos(2 * np.pi * cycles_a_frame / 128 * np.arange(length)).astype(np.float32)


def test_a_tone_has_its_bin_its_magnitude_and_its_phase_advance():
    steady = spectrogram.wave_to_linear(tone(9), FRAMING)[10:]
    assert set(steady[..., 0].argmax(axis=1)) == {8}  # Bin 0 is dropped.
    np.testing.assert_allclose(np.exp(steady[:, 8, 0]), 128 / 4, rtol=1e-5)
    np.testing.assert_allclose(steady[:, 8, 1], 0.5, atol=1e-5)  # 2.25 turns a hop.


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_silence_has_the_floor_and_no_phase(zero):
    linear = spectrogram.wave_to_linear(np.full(1000, zero, np.float32), FRAMING)
    np.testing.assert_allclose(linear[..., 0], np.log(1e-6), rtol=1e-6)
    np.testing.assert_array_equal(linear[..., 1], 0)
    back = spectrogram.mel_to_linear(spectrogram.linear_to_mel(linear, SCALE), SCALE)
    assert np.abs(spectrogram.linear_to_wave(back, FRAMING)).max() < 1e-3


def test_half_a_turn_keeps_its_sign():
    turns = np.float32([-3, -1.5, -1, 0, 0.25, 1, 1.5, 3, 4.25])
    assert spectrogram._wrap(turns).tolist() == [-1, 0.5, -1, 0, 0.25, 1, -0.5, 1, 0.25]


@settings(max_examples=30)
@given(overlap=st.floats(0.5, 0.9), ifreq=st.booleans(), discard_dc=st.booleans(), cycles=st.integers(16, 48))
def test_the_inverse_gives_the_wave_back_where_frames_overlap_fully(overlap, ifreq, discard_dc, cycles):
    framing = Framing(400, 48, 64, overlap, discard_dc)
    wave = tone(cycles, 400) * np.hanning(400).astype(np.float32)  # Far from the bin that is dropped.
    linear = spectrogram.wave_to_linear(wave, framing, ifreq=ifreq)
    back = spectrogram.linear_to_wave(linear, framing, ifreq=ifreq)
    np.testing.assert_allclose(back[:-128], wave[:-128], atol=5e-4)


def test_jit_gives_what_numpy_gives_and_the_inverse_has_a_gradient():
    def forward(waves):
        return spectrogram.linear_to_mel(spectrogram.wave_to_linear(waves, FRAMING), SCALE)

    def backward(mel):
        return spectrogram.linear_to_wave(spectrogram.mel_to_linear(mel, SCALE), FRAMING)

    waves = np.random.default_rng(0).uniform(-1, 1, (2, 1000)).astype(np.float32)
    mel = forward(waves)
    np.testing.assert_allclose(jax.jit(forward)(waves)[..., 0], mel[..., 0], atol=1e-3)
    np.testing.assert_allclose(jax.jit(backward)(mel), backward(mel), atol=1e-4)
    # Energy grows with the power, whose logarithm channel 0 is.
    energy, gradient = jax.jit(jax.value_and_grad(lambda mel: (backward(mel) ** 2).sum()))(mel)
    assert np.asarray(gradient)[..., 0].sum() == pytest.approx(float(energy), rel=1e-3)
