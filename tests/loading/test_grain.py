"""The loader as a Grain dataset, with Grain's and Orbax's checkpoint handlers."""

import itertools
import json

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from jaxinput import ConfigError, DataError
from jaxinput.checkpoints import Checkpoints
from tests.loading.numbered import Numbers, column, numbers
from tests.promises import assert_same


def test_it_maps_and_mixes():
    doubled = numbers(mode="eval").map(lambda batch: {"index": batch["index"] * 2})
    assert isinstance(doubled.parents[0], grain.IterDataset)
    assert column(doubled)[:37] == list(range(0, 74, 2))
    one, other = numbers(seed=1), numbers(seed=2)
    mixed = iter(grain.IterDataset.mix([one, other]))
    for step, loader in itertools.product(range(3), (one, other)):
        assert_same(next(mixed), loader.batch_at(step))
    mixed.close()
    assert grain.experimental.get_element_spec(one) == one.element_spec


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loader: loader,
        lambda loader: grain.IterDataset.mix([loader, numbers(max_steps=2).map(jax.device_get)]),
        lambda loader: grain.experimental.ThreadPrefetchIterDataset(loader, prefetch_buffer_size=2),
    ],
)
def test_grains_resume_checker_passes(wrap):
    grain.experimental.assert_equal_output_after_checkpoint(wrap(numbers(num_epochs=1, as_numpy=True)))


def test_an_error_passes_through_a_prefetcher():
    loader = numbers(Numbers(37, bad=[20]), mode="eval")
    with pytest.raises(DataError, match="record 20"):
        list(grain.experimental.ThreadPrefetchIterDataset(loader, prefetch_buffer_size=2))


def test_grains_processes_are_refused():
    with pytest.raises((ConfigError, TypeError), match="num_workers"):
        next(iter(numbers().mp_prefetch(grain.MultiprocessingOptions(num_workers=1))))


def test_grains_handler_saves_and_restores(tmp_path):
    loader = numbers()
    with ocp.CheckpointManager(tmp_path) as manager, iter(loader) as saved, iter(loader) as restored:
        next(saved), next(saved)
        manager.save(2, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(saved)))
        manager.wait_until_finished()
        manager.restore(2, args=ocp.args.Composite(data=grain.checkpoint.CheckpointRestore(restored)))
        assert_same(next(restored), next(saved))


def test_orbaxs_newer_api_saves_one_file_for_all_hosts(tmp_path):
    loader = numbers()
    with iter(loader) as saved, iter(loader) as restored:
        next(saved), next(saved)
        v1.save_checkpointables(tmp_path / "2", {"data": saved})
        assert json.loads((tmp_path / "2/data/state.json").read_text()) == saved.get_state()
        v1.load_checkpointables(tmp_path / "2", {"data": restored})
        assert_same(next(restored), next(saved))
        (tmp_path / "2/data/state.json").write_text("{")
        with pytest.raises(Exception, match="data") as caught:  # Orbax raises its own, from ours.
            v1.load_checkpointables(tmp_path / "2", {"data": restored})
        assert "state.json: The iterator's state is missing or damaged" in str(caught.value.__cause__)


def test_length_truth_and_repr():
    assert len(numbers(num_epochs=2)) == 10
    assert numbers() and numbers(max_steps=0)
    with pytest.raises(TypeError, match="endless"):
        len(numbers())
    assert repr(numbers(mode="eval", seed=3)) == (
        "<Loader of 37 records, PlainList, global_batch_size=8, mode='eval', seed=3, num_workers=0, 5 steps>"
    )
    assert np.array_equal(numbers().rows, range(8))


def test_checkpoints_refuse_a_wrapped_iterator_before_training_begins(tmp_path):
    with Checkpoints(tmp_path) as checkpoints, pytest.raises(ConfigError, match=r"iter\(loader\).*JsonSave"):
        checkpoints.restore({}, iter(numbers().map(dict)))
