import logging
import os
import pickle
import subprocess
import sys

import grain
import jax
import ml_dtypes
import numpy as np
import pytest

from jaxinput import normalizers
from jaxinput.errors import ConfigError, DataError
from jaxinput.normalizers import ChannelNormalizer, FrequencyNormalizer, PrespecifiedNormalizer


def ramp(low, high, examples=1):
    """Two frames of three bins. Channel 0 spans low..high, times the bin's number; channel 1 is constant."""
    values = np.full((examples, 2, 3, 2), 0.25, np.float32)
    values[..., 0] = np.outer([low, high], [1, 2, 3])
    return values


def untouchable():
    raise AssertionError("The data was read.")
    yield


def test_a_fit_takes_the_extremes_to_the_margin_and_a_constant_to_zero(tmp_path):
    normalizer = FrequencyNormalizer(train_root_dir=tmp_path / "new", normalizer_margin=0.5)
    table = normalizer.save([ramp(1, 2), ramp(0, 1)])
    np.testing.assert_allclose(table, [[0.5 / k, -0.5, 1, -0.25] for k in (1, 2, 3)])
    normalized = normalizer.normalize(ramp(0, 2))
    np.testing.assert_allclose(normalized[0, :, 1], [[-0.5, 0], [0.5, 0]])
    np.testing.assert_allclose(normalizer.denormalize(normalized), ramp(0, 2))


def test_a_fit_takes_whole_batches_and_no_more(tmp_path):
    batches = iter([ramp(0, 1, 2), np.concatenate([ramp(0, 1), ramp(0, 2)]), ramp(0, 9, 2)])
    table = ChannelNormalizer(train_root_dir=tmp_path, normalizer_num_examples=3).save(batches)
    assert table[0] == pytest.approx(1.6 / 6)
    assert len(list(batches)) == 1


def test_data_that_ends_early_is_used_with_a_warning(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        ChannelNormalizer(train_root_dir=tmp_path).save([ramp(0, 1, 4)])
    assert "all 4 examples, not the 1000" in caplog.text


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no spectrograms"),
        ([ramp(0, 1, 2), ramp(0, np.inf)], "Example 2 .* not finite"),
        ([ramp(0, 1)[0]], r"\[batch, frames, bins, 2\]"),
        ([ramp(0, 1), ramp(0, 1)[:, :, :1]], r"\[batch, frames, 3, 2\]"),
        ([{"spectrograms": ramp(0, 1)}], "is a dict"),
    ],
)
def test_unusable_data_is_refused_and_leaves_no_file(tmp_path, batches, message):
    with pytest.raises(DataError, match=message):
        ChannelNormalizer(train_root_dir=tmp_path).save(batches)
    assert not list(tmp_path.iterdir())


def test_the_marker_alone_decides_whether_to_fit(tmp_path):
    normalizer = ChannelNormalizer(train_root_dir=tmp_path)
    first = normalizer.save([ramp(0, 1)])
    assert normalizer.save(untouchable()) is None
    os.remove(normalizer.marker)
    assert not normalizer.exists()
    np.testing.assert_array_equal(ChannelNormalizer(train_root_dir=tmp_path).load(), first)
    normalizer.save([ramp(0, 2)])
    assert normalizer.load()[0] == first[0] / 2


def test_the_file_is_read_once_and_the_table_travels_to_workers(tmp_path):
    table = ChannelNormalizer(train_root_dir=tmp_path).save([ramp(0, 1)])
    normalizer = ChannelNormalizer(train_root_dir=tmp_path)
    normalizer.load()
    os.remove(normalizer.path)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(normalizer)).load(), table)
    with pytest.raises(ConfigError, match=r"does not exist.*delete .*DONE_.*fit-normalizer"):
        ChannelNormalizer(train_root_dir=tmp_path).load()


def test_a_url_serves_as_the_folder():
    table = ChannelNormalizer(train_root_dir="memory://normalizer-run").save([ramp(0, 1)])
    again = ChannelNormalizer(train_root_dir="memory://normalizer-run/")
    assert again.exists()
    np.testing.assert_array_equal(again.load(), table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"normalizer": [[1, 0, np.inf, 0]]}, r"inf at \[0, 2\]"),
        ({"normalizer": [[1, np.nan, 1, 0]]}, r"nan at \[0, 1\]"),
        ({"normalizer": [[1.0, 0, 1, 0], [0, 0, 1, 0]]}, r"0.0 at \[1, 0\]"),
        ({"normalizer": [1.0, 0, 1, 0]}, r"shape \(4,\), not floats of shape \(bins, 4\)"),
        ({"normalizer": np.array([{}], object)}, "not an .npz file with an array of numbers"),
        ({"table": [[1.0, 0, 1, 0]]}, "named 'normalizer'"),
        (b"", "not an .npz file"),
        (b"PK\x03\x04 cut short", "not an .npz file"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    path = tmp_path / "assets/specgrams_freq_normalizer.npz"
    path.parent.mkdir()
    path.write_bytes(content) if isinstance(content, bytes) else np.savez(path, **content)
    with pytest.raises(DataError, match=message) as caught:
        FrequencyNormalizer(train_root_dir=tmp_path).load()
    assert str(caught.value).startswith(str(path))


def test_a_table_for_other_bins_is_refused(tmp_path):
    normalizer = FrequencyNormalizer(train_root_dir=tmp_path)
    normalizer.save([ramp(0, 1)[:, :, :1]])
    with pytest.raises(ConfigError, match="fitted on 1 bins, but the spectrograms have 3"):
        normalizer.normalize(ramp(0, 1))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_dtype_stays(dtype):
    normalizer = PrespecifiedNormalizer(mag_normalizer_a=0.5, mag_normalizer_b=0.25, p_normalizer_a=2)
    normalized = normalizer.normalize(np.array([[1, -0.25], [4, -3]], dtype))
    np.testing.assert_array_equal(normalized, np.array([[0.75, -0.5], [1, -1]], dtype), strict=True)
    back = normalizer.denormalize(normalized)
    np.testing.assert_array_equal(back, np.array([[1, -0.25], [1.5, -0.5]], dtype), strict=True)


def test_jit_and_grad(tmp_path):
    FrequencyNormalizer(train_root_dir=tmp_path, normalizer_margin=0.5).save([ramp(0, 1)])
    normalizer, values = FrequencyNormalizer(train_root_dir=tmp_path), ramp(0.5, 9)
    gradient = jax.jit(jax.grad(lambda x: normalizer.normalize(x).sum()))(values)
    np.testing.assert_allclose(gradient[0, :, :, 0], [[1, 1 / 2, 1 / 3], [0, 0, 0]], rtol=1e-6)  # Frame 1 is clipped.
    gradient = jax.jit(jax.grad(lambda y: normalizer.denormalize(y).sum()))(values)
    np.testing.assert_allclose(gradient[0, 0, :, 0], [1, 2, 3], rtol=1e-6)
    assert jax.eval_shape(normalizer.normalize, values.astype(ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16


def test_a_normalizer_is_a_grain_transform():
    dataset = grain.MapDataset.source([{"spectrogram": np.float32([[[0, 1]]]), "label": 3}])
    example = dataset.map(normalizers.create())[0]
    np.testing.assert_allclose(example["spectrogram"], [[[0.113718730221, 0.8]]])
    assert example["label"] == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: normalizers.create("specgram_freq_normalizer"), "Did you mean 'specgrams_freq_normalizer'"),
        (lambda: normalizers.create("specgrams_simple_normalizer"), "needs train_root_dir"),
        (lambda: normalizers.create("none", margin=0.5), "no setting 'margin'"),
        (lambda: normalizers.create(p_normalizer_a=0), "may be 0"),
        (lambda: ChannelNormalizer(train_root_dir="run", normalizer_margin=1.5), "normalizer_margin=1.5"),
        (lambda: normalizers.create().normalize(np.zeros((4, 2), int)), "takes floats"),
        (lambda: normalizers.create().normalize(np.zeros((2, 4, 1))), r"\[..., bins, 2\]"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_waiting_has_a_deadline(tmp_path):
    with pytest.raises(TimeoutError, match=r"DONE_specgrams_simple_normalizer\.npz within 0\.01 seconds"):
        ChannelNormalizer(train_root_dir=tmp_path).save_or_wait(untouchable(), timeout=0.01, process_index=1)


HOST = """
import os, signal, sys
import numpy as np
from jaxinput.normalizers import ChannelNormalizer

root, process_index, replaces_left = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

def replace(*paths, replace=os.replace):
    global replaces_left
    if replaces_left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    replaces_left -= 1
    replace(*paths)

def batches():
    print("fitting")
    yield np.float32([[[[0, 0], [4, 2]]]])

os.replace = replace
normalizer = ChannelNormalizer(train_root_dir=root, normalizer_num_examples=1)
normalizer.save_or_wait(batches(), timeout=120, process_index=process_index)
print(normalizer.load().tolist())
"""


def host(root, process_index, killed_at_rename=-1):
    command = [sys.executable, "-c", HOST, str(root), str(process_index), str(killed_at_rename)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_one_process_fits_while_another_waits_even_if_the_first_try_is_killed(tmp_path):
    waiter = host(tmp_path, 1)
    try:
        assert any("Waiting" in line for line in waiter.stderr)
        killed = host(tmp_path, 0, killed_at_rename=0)
        killed.communicate(timeout=120)
        assert killed.returncode == -9
        assert [path.name for path in (tmp_path / "assets").glob("[!.]*")] == []
        assert waiter.poll() is None
        table = "[0.4, -0.8, 0.8, -0.8]\n"
        assert host(tmp_path, 0).communicate(timeout=120)[0] == "fitting\n" + table
        assert waiter.communicate(timeout=120)[0] == table
    finally:
        waiter.kill()
