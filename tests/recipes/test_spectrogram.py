import functools
import os

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from jaxinput import Loader, counters, open_source, transforms
from jaxinput.config import resolve
from jaxinput.errors import ConfigError, DataError
from jaxinput.recipes import Spectrogram
from tests.promises import check_promises
from tests.sources.records import write_tfrecord

SMALL = {"audio_length": 1000, "spec_shape": (32, 64)}
FREQ, SIMPLE = "specgrams_freq_normalizer", "specgrams_simple_normalizer"


def notes(count=8, gain=1.0):
    waves = np.random.default_rng(0).uniform(-gain, gain, (count, 1000)).astype(np.float32)
    return [{"audio": wave, "sample_rate": 16000, "label": 60 + n} for n, wave in enumerate(waves)]


def first_batch(source, recipe, mode="eval", size=8):
    return Loader(source, recipe, global_batch_size=size, mode=mode, num_workers=0).batch_at(0, local=True)


def test_a_batch_equals_its_spec_and_leads_back_to_its_sounds():
    recipe, source = Spectrogram(**SMALL, data_type="linear", discard_dc=False), notes(6, gain=0.1)
    loader = Loader(source, recipe, global_batch_size=8, mode="eval", num_workers=0)
    (batch,) = list(loader)
    assert {key: (value.shape, value.dtype) for key, value in batch.items()} == {
        key: (spec.shape, spec.dtype) for key, spec in loader.element_spec.items()
    }
    assert set(batch) == {"spectrograms", "labels", "valid", "index"}
    assert batch["labels"].tolist()[:6] == list(range(60, 66))
    waves = recipe.to_waves(np.asarray(batch["spectrograms"]))
    assert waves.shape == (8, 1000, 1)
    for wave, note in zip(waves, source, strict=False):  # White noise loses its share in the bin left out.
        assert np.corrcoef(wave[:900, 0], note["audio"][:900])[0, 1] > 0.99


def test_nsynth_records_keep_the_loaders_promises(tmp_path):
    records = [{"audio": note["audio"], "pitch": note["label"]} for note in notes()]
    source, recipe = open_source(write_tfrecord(tmp_path / "nsynth.tfrecord", records)), Spectrogram(**SMALL)
    batch = check_promises(functools.partial(Loader, source, recipe, global_batch_size=8))[0]
    expected, order = first_batch(notes(), recipe), np.asarray(batch["index"])
    for key in ("spectrograms", "labels"):
        np.testing.assert_array_equal(batch[key], expected[key][order])


def test_records_without_a_sample_rate_are_told_theirs(tmp_path):
    path = write_tfrecord(tmp_path / "sounds.tfrecord", [{"audio": note["audio"]} for note in notes()])
    with pytest.raises(DataError, match="give it to open_source as sample_rate="):
        first_batch(open_source(path), Spectrogram(**SMALL))
    assert first_batch(open_source(path, sample_rate=16000), Spectrogram(**SMALL))["valid"].all()


def test_the_dtype_rounds_the_batch_and_the_way_back_is_float32():
    recipe = Spectrogram(**SMALL, dtype="bfloat16")
    rounded, exact = first_batch(notes(), recipe), first_batch(notes(), Spectrogram(**SMALL))
    np.testing.assert_array_equal(
        rounded["spectrograms"], exact["spectrograms"].astype(ml_dtypes.bfloat16), strict=True
    )
    assert recipe.to_waves(rounded["spectrograms"]).dtype == np.float32


def test_a_training_loader_fits_and_an_evaluation_loader_only_reads(tmp_path):
    def recipe():
        return Spectrogram(**SMALL, data_normalizer=SIMPLE, train_root_dir=tmp_path)

    with pytest.raises(ConfigError, match=r"does not exist.*fit-normalizer"):
        first_batch(notes(), recipe())
    values = first_batch(notes(), recipe(), "train")["spectrograms"]
    np.testing.assert_allclose([values.min(axis=(0, 1, 2)), values.max(axis=(0, 1, 2))], [[-0.8] * 2, [0.8] * 2], 1e-5)
    assert first_batch(notes(gain=100), recipe())["spectrograms"][..., 0].max() > 0.95


def test_the_fit_is_spread_over_the_data_and_follows_the_users_steps(tmp_path):
    seen = []

    def note_label(example):
        seen.append(example["label"])
        return {**example, "spectrogram": np.full((32, 64, 2), example["label"], np.float32)}

    recipe = Spectrogram(**SMALL, data_normalizer=SIMPLE, train_root_dir=tmp_path, normalizer_num_examples=4)
    recipe = recipe.insert(note_label, before="normalize")
    recipe.fit_normalizer(notes(8))
    assert sorted(seen) == [60, 62, 64, 66]
    np.testing.assert_allclose(recipe.normalizer.denormalize(np.float32([[-0.8, 0.8]])), [[60, 66]], 1e-6)


def test_a_bad_record_stops_the_fit_by_name_or_is_counted(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(counters, "_warned", set())
    source, recipe = notes(), Spectrogram(**SMALL, data_normalizer=FREQ, train_root_dir=tmp_path)
    source[3]["sample_rate"] = 8000
    with pytest.raises(DataError, match=r"record 3.*8000 Hz"):
        recipe.fit_normalizer(source)
    assert not recipe.normalizer.exists()
    recipe.fit_normalizer(source, on_error="skip")
    assert "record 3" in caplog.text
    assert "all 7 examples" in caplog.text


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_loaders_fit_leaves_a_bad_record_to_its_on_error(tmp_path, on_error):
    source, recipe = notes(), Spectrogram(**SMALL, data_normalizer=SIMPLE, train_root_dir=tmp_path)
    source[3]["sample_rate"] = 8000
    loader = Loader(source, recipe, global_batch_size=8, on_error=on_error)
    if on_error == "skip":
        assert np.abs(loader.batch_at(0, local=True)["spectrograms"]).max() == pytest.approx(0.8, abs=1e-5)
    else:
        with pytest.raises(DataError, match=r"record 3.*8000 Hz"):
            loader.batch_at(0, local=True)


def test_nothing_is_stored_if_most_records_are_unusable(tmp_path):
    source = [{**note, "sample_rate": 8000} for note in notes(5)] + notes(3)
    recipe = Spectrogram(**SMALL, data_normalizer=SIMPLE, train_root_dir=tmp_path)
    with pytest.raises(DataError, match=r"5 of the 8 records.*resample=True"):
        first_batch(source, recipe, "train")
    assert not recipe.normalizer.exists()


def test_a_config_lists_a_normalizer_by_name(tmp_path):
    steps = [{"ToSpectrogram": SMALL}, {"ChannelNormalizer": {"train_root_dir": str(tmp_path)}}]
    recipe = resolve("gansynth", {"transforms": {"train": steps}}).recipe
    assert np.abs(first_batch(notes(), recipe, "train")["spectrograms"]).max() == pytest.approx(0.8, abs=1e-5)


def test_the_way_back_follows_a_replaced_step():
    linear = Spectrogram(**SMALL, data_type="linear")
    replaced = Spectrogram(**SMALL).replace("spectrogram", transforms.ToSpectrogram(**SMALL, data_type="linear"))
    values = first_batch(notes(), replaced)["spectrograms"]
    np.testing.assert_array_equal(replaced.to_waves(values), linear.to_waves(values))


def test_a_state_survives_moving_the_table_but_not_fitting_it_again(tmp_path):
    def fingerprint(root, source):
        recipe = Spectrogram(**SMALL, data_normalizer=SIMPLE, train_root_dir=root)
        recipe.fit_normalizer(source)
        with iter(Loader(notes(), recipe, global_batch_size=8, num_workers=0)) as batches:
            return batches.get_state()

    before = fingerprint(tmp_path / "here", notes())
    os.rename(tmp_path / "here", tmp_path / "there")
    assert fingerprint(tmp_path / "there", notes()) == before
    assert fingerprint(tmp_path / "other", notes(gain=0.5)) != before


@pytest.mark.parametrize("name", ["none", "specgrams_prespecified_normalizer", SIMPLE, FREQ])
def test_silence_is_finite_all_the_way_even_when_fitted_on(tmp_path, name):
    recipe = Spectrogram(**SMALL, data_normalizer=name, train_root_dir=tmp_path)
    values = first_batch(notes(gain=0), recipe, "train")["spectrograms"]
    assert np.isfinite(values).all()
    assert np.abs(recipe.to_waves(values)).max() < 1e-3


def test_data_without_sound_is_refused(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(ConfigError, match="Spectrogram needs 'audio'"):
        first_batch(open_source(tmp_path), Spectrogram())


def magnitudes(waves):
    frames = np.lib.stride_tricks.sliding_window_view(waves, 1024, axis=-1)[:, ::512]
    return np.abs(np.fft.rfft(frames * np.hanning(1024))).reshape(len(waves), -1)


@pytest.mark.parametrize(("data_type", "name"), [("linear", SIMPLE), ("mel", FREQ)])
def test_real_notes_are_fitted_normalised_and_heard_again(shared, tmp_path, data_type, name):
    source = open_source(shared / "data/foreign/audio/nsynth")
    settings = {"data_type": data_type, "data_normalizer": name, "train_root_dir": tmp_path}
    recipe = resolve("gansynth", settings).recipe
    recipe.fit_normalizer(source)
    batch = first_batch(source, recipe, size=16)
    values = batch["spectrograms"][batch["valid"]]
    assert values.shape == (13, 128, 1024, 2)
    assert batch["labels"][:13].tolist() == [60] * 13
    assert np.abs(values).max() == pytest.approx(0.8, abs=1e-4)
    plain = first_batch(source, recipe.remove("normalize"), size=16)["spectrograms"][:13]
    np.testing.assert_allclose(recipe.normalizer.denormalize(values), plain, atol=1e-5)
    heard = recipe.to_waves(values)[:, :62000, 0]  # The end fades out.
    played = np.stack([source[index]["audio"] for index in range(13)])[:, :62000]
    if data_type == "linear":
        assert np.corrcoef(heard, played)[:13, 13:].diagonal().min() > 0.99
    # Mel bands lose the shape of the wave, but each note must still sound more like itself than like another.
    likeness = np.corrcoef(magnitudes(heard), magnitudes(played))[:13, 13:]
    assert likeness.argmax(axis=1).tolist() == list(range(13))
