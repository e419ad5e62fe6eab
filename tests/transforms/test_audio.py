import numpy as np
import pytest

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.transforms import FitAudio, ToSpectrogram


def tone(hertz, rate, seconds=0.25):
    times = np.arange(int(rate * seconds)) / rate
    return {"audio": np.sin(2 * np.pi * hertz * times).astype(np.float32), "sample_rate": rate}


def test_a_short_sound_is_followed_by_silence_and_counted():
    with counters.collecting() as tally:
        result = FitAudio(audio_length=4).map({"audio": [[0.5], [0.25]], "sample_rate": 16000})
    np.testing.assert_array_equal(result["audio"], np.float32([0.5, 0.25, 0, 0]), strict=True)
    assert tally.counts == {"audio_padded": 1}


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_resampling_and_cropping_keep_the_pitch(rate):
    result = FitAudio(audio_length=2000, resample=True, crop_long_audio=True).map(tone(440, rate))
    assert (result["audio"].dtype, result["sample_rate"]) == (np.float32, 16000)
    np.testing.assert_allclose(result["audio"][40:], tone(440, 16000)["audio"][40:2000], atol=3e-3)


def test_resampling_removes_what_the_new_rate_cannot_hold():
    result = FitAudio(audio_length=4000, resample=True).map(tone(12000, 44100))
    assert np.abs(result["audio"][40:-40]).max() < 3e-3


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (tone(440, 44100), "sampled at 44100 Hz, but sample_rate is 16000.*resample=True"),
        (tone(440, 16000, 5), "80000 samples long at 16000 Hz, but audio_length is 64000.*crop_long_audio"),
        ({"audio": np.zeros(4)}, "no `sample_rate`"),
        ({"audio": np.zeros(4), "sample_rate": 0}, "sample rate is 0"),
        ({"audio": np.zeros(4, np.int16), "sample_rate": 16000}, "int16 .* 32768"),
        ({"audio": np.zeros((4, 2)), "sample_rate": 16000}, "average several channels"),
        ({"audio": np.array([0, np.nan]), "sample_rate": 16000}, "not finite"),
    ],
)
def test_a_sound_that_would_be_misread_is_refused(example, message):
    with pytest.raises(DataError, match=message):
        FitAudio().map(example)


def test_the_data_types_differ_only_as_described():
    def make(**settings):
        step = ToSpectrogram(audio_length=4000, spec_shape=(64, 128), **settings)
        result = step.map(tone(440, 16000))["spectrogram"]
        assert result.shape == step.shape
        return result

    linear, phase = make(data_type="linear"), make(data_type="phase")
    np.testing.assert_array_equal(make(mel_downscale=None), linear)
    np.testing.assert_array_equal(make(data_type="linear", ifreq=False), phase)
    np.testing.assert_allclose(np.cos(np.pi * linear[..., 1].cumsum(axis=0)), np.cos(np.pi * phase[..., 1]), atol=1e-4)
    assert make(mel_downscale=3).shape == (64, 42, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spec_shape": (256, 500)}, "power of two"),
        ({"overlap": 0.9999}, "less than a sample"),
        ({"mel_downscale": 513}, "leaves no band"),
        ({"ifreq": False}, 'data_type="phase"'),
        ({"audio_length": 70000}, r"audio_length is 70000.* only 66304 samples. Use spec_shape=\(271, 512\)"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        ToSpectrogram(**settings)


def test_the_advised_shape_is_the_smallest_that_works():
    assert ToSpectrogram(audio_length=70000, spec_shape=(271, 512)).shape == (271, 512, 2)
    with pytest.raises(ConfigError):
        ToSpectrogram(audio_length=70000, spec_shape=(270, 512))


def test_shapes_that_do_not_match_the_settings_are_refused():
    with pytest.raises(DataError, match=r"4000 samples .* expects 64000"):
        ToSpectrogram().map(tone(440, 16000))
    with pytest.raises(ConfigError, match=r"\(256, 512, 2\), but the array is \(1, 128, 1024, 2\)"):
        ToSpectrogram().to_waves(np.zeros((1, 128, 1024, 2), np.float32))
