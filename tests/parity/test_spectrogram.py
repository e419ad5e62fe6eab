"""Spectrograms and normalizers against the recorded outputs of GANSynth."""

import json

import numpy as np
import pytest

from jaxinput import normalizers
from jaxinput.ops import spectrogram
from jaxinput.recipes.spectrogram import Spectrogram

SMALL = ["small", "small_downscale2"]
WITH_MEL = ["default_128x1024", "low_res_256x512", *SMALL]
NORMALIZERS = {
    "none": "none",
    "prespecified": "specgrams_prespecified_normalizer",
    "simple": "specgrams_simple_normalizer",
    "freq": "specgrams_freq_normalizer",
}


def load(recording, name):
    arrays = dict(np.load(recording(f"spectrogram/{name}.npz")))
    return arrays, json.loads(str(arrays.get("params", "{}")))


def spectrograms(recipe, pcm):
    examples = [{"audio": wave / np.float32(32768), "sample_rate": 16000} for wave in pcm]
    for step in recipe.transforms("eval"):
        examples = [step.map(example) for example in examples]
    return np.stack([example["spectrogram"] for example in examples])


def errors(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    difference = ours - theirs
    difference[..., 1] = (difference[..., 1] + 1) % 2 - 1
    return np.abs(difference)


def mel_scale(params):
    bins = params["spec_shape"][1]
    return spectrogram.MelScale(bins, bins // params["mel_downscale"], params["sample_rate"])


@pytest.mark.parametrize(
    ("name", "data_type"),
    [*((name, kind) for name in WITH_MEL for kind in ("linear", "mel")), ("small_phase_keep_dc", "phase")],
)
def test_spectrograms_and_their_inverses(recording, name, data_type):
    golden, params = load(recording, name)
    recipe = Spectrogram(**params, data_type=data_type, data_normalizer="none")
    ours = spectrograms(recipe, golden["pcm"])
    error = errors(ours[:, golden["frames"]], golden["mel" if data_type == "mel" else "linear"])
    assert (error <= 1e-3).mean() >= 0.999
    assert error.max() <= 2e-2
    if data_type != "mel":
        np.testing.assert_allclose(recipe.to_waves(ours), golden["linear_to_wave"], 0, 2e-4, strict=True)


@pytest.mark.parametrize("name", SMALL)
def test_mel_conversions(recording, name):
    golden, params = load(recording, name)
    assert errors(spectrogram.linear_to_mel(golden["linear"], mel_scale(params)), golden["mel"]).max() <= 1e-4
    assert errors(spectrogram.mel_to_linear(golden["mel"], mel_scale(params)), golden["mel_to_linear"]).max() <= 1e-4
    waves = Spectrogram(**params, data_normalizer="none").to_waves(golden["mel"])
    np.testing.assert_allclose(waves, golden["mel_to_wave"], 0, 1e-4, strict=True)


@pytest.mark.parametrize("name", WITH_MEL)
def test_mel_matrices(recording, name):
    golden, params = load(recording, name)
    matrices = spectrogram.mel_matrix(mel_scale(params)), spectrogram.mel_inverse_matrix(mel_scale(params)).T
    for ours, key in zip(matrices, ("mel_matrix_values", "mel_inverse_values"), strict=True):
        theirs = np.zeros(golden["mel_matrix_shape"])
        theirs[golden["mel_matrix_rows"], golden["mel_matrix_cols"]] = golden[key]
        np.testing.assert_allclose(ours, theirs, 0, 1e-9, strict=True)


@pytest.mark.parametrize("kind", NORMALIZERS)
@pytest.mark.parametrize("files", ["fitted here", "written by GANSynth"])
def test_normalizers(recording, tmp_path, kind, files):
    golden, _ = load(recording, "normalizers")
    root = tmp_path if files == "fitted here" else recording("spectrogram/run")
    normalizer = normalizers.create(
        NORMALIZERS[kind],
        train_root_dir=root,
        normalizer_margin=golden["margin"],
        normalizer_num_examples=golden["num_examples"],
    )
    if files == "fitted here":
        normalizer.save(np.split(golden["fit_data"], len(golden["fit_data"]) // golden["fit_batch_size"]))
    assert normalizer.exists()
    if f"{kind}_table" in golden:
        np.testing.assert_allclose(normalizer.load(), golden[f"{kind}_table"], 1e-5, 1e-5)
    normalized = normalizer.normalize(golden["x"])
    np.testing.assert_allclose(normalized, golden[f"{kind}_normalized"], 0, 1e-5, strict=True)
    np.testing.assert_allclose(normalizer.denormalize(normalized), golden[f"{kind}_denormalized"], 0, 1e-4, strict=True)


def test_the_files_are_laid_out_as_gansynth_lays_them_out(recording, tmp_path):
    golden, _ = load(recording, "normalizers")
    for kind in ("simple", "freq"):
        normalizers.create(NORMALIZERS[kind], train_root_dir=tmp_path).save([golden["fit_data"]])

    def layout(root):
        files = (root / "assets").iterdir()
        return {file.name: file.stat().st_size and {k: v.shape for k, v in np.load(file).items()} for file in files}

    assert layout(tmp_path) == layout(recording("spectrogram/run"))
