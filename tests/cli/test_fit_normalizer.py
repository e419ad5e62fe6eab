import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from jaxinput import load
from jaxinput.cli.main import main


@pytest.fixture
def config(tmp_path):
    (tmp_path / "sounds").mkdir()
    for number, wave in enumerate(np.random.default_rng(0).uniform(-1, 1, (8, 1000))):
        soundfile.write(tmp_path / f"sounds/{number}.wav", wave, 16000)
    path = tmp_path / "notes.yaml"
    path.write_text(
        "base: gansynth\naudio_length: 1000\nspec_shape: [32, 64]\n"
        "data_normalizer: specgrams_freq_normalizer\n"
        f"train_root_dir: {tmp_path / 'run'}\ndata: {tmp_path / 'sounds'}\n"
    )
    return path


def run(*arguments):
    return CliRunner().invoke(main, ["fit-normalizer", *map(str, arguments)])


def test_it_fits_once_and_a_loader_uses_the_table(config):
    table = config.parent / "run/assets/specgrams_freq_normalizer.npz"
    assert run(config).stdout == f"Wrote {table}\n"
    again = run(config)
    assert (again.exit_code, "fitted already" in again.stdout) == (0, True)
    batch = load(config, global_batch_size=8, mode="eval").batch_at(0, local=True)
    assert set(batch) == {"spectrograms", "valid", "index"}
    np.testing.assert_allclose(batch["spectrograms"][:, :, 10:].max(axis=(0, 1)), 0.8, 1e-5)
    table.write_bytes(b"damaged")
    assert (run(config).exit_code, f"{table}: This is not an .npz" in run(config).stderr) == (1, True)


def test_a_bad_file_is_named_or_skipped_on_request(config):
    (config.parent / "sounds/3.wav").write_bytes(b"")
    failed = run(config)
    assert (failed.exit_code, "sounds/3.wav: This is not a WAV file" in failed.stderr) == (1, True)
    assert not (config.parent / "run").exists()
    assert run(config, "--set", "on_error=skip").stdout.startswith("Wrote")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs no fitting"),
        (["efficientdet_d0"], "makes no spectrograms"),
        (["--set", "data_normalizer=specgrams_freq_normalizer"], "needs train_root_dir"),
    ],
)
def test_a_config_with_nothing_to_fit_is_explained(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
