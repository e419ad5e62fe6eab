import contextlib
import gc
import json
import re
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxinput
from jaxinput import ConfigError, DataError, StorageError
from jaxinput.checkpoints import Checkpoints, Preempted


def batches(size=21, seed=0):
    return iter(jaxinput.Loader([{"x": np.int32(n)} for n in range(size)], [], global_batch_size=8, seed=seed))


def split(array, devices):
    return jax.device_put(array, NamedSharding(Mesh(np.array(jax.devices()[:devices]), ("a",)), PartitionSpec("a")))


def weights(seed=0, shape=(8, 512), dtype=np.float32):
    return {"w": jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with checkpoints of steps 1 and 2, whose weights have those seeds."""
    folder = tmp_path_factory.mktemp("saved")
    with Checkpoints(folder, every=1) as checkpoints, batches() as iterator:
        for step in (1, 2):
            next(iterator)
            checkpoints.save(weights(step), iterator)
    return folder


def restore(folder, state=None, iterator=None, **options):
    iterator = iterator or batches()
    with Checkpoints(folder) as checkpoints:
        return checkpoints.restore(state or weights(), iterator, **options), iterator.step


def test_every_kind_of_leaf_comes_back_on_other_devices_with_the_next_batch(tmp_path, monkeypatch):
    def state(n, devices):
        return {
            "split": split(np.arange(16, dtype=np.float32) * n, devices),
            "half": jnp.full(3, n / 3, jnp.bfloat16),
            "others": [jnp.asarray([bool(n)]), jnp.asarray([n + 2j]), np.full(2, n / 7), n, n / 3],
            "key": jax.random.key(n),
        }

    monkeypatch.chdir(tmp_path)
    with Checkpoints("run", every=2, keep=2) as checkpoints, batches() as iterator:
        start = state(0, 8)
        assert checkpoints.restore(start, iterator) is start
        done = [next(iterator) and checkpoints.save(state(step, 8), iterator) for step in range(1, 6)]
        assert done == [False, True, False, True, False]
        assert [checkpoints.save(state(5, 8), iterator, force=True) for _ in range(2)] == [True, False]
        following = next(iterator)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["4", "5"]

    with batches() as iterator:
        restored, _ = restore("run", state(0, 2), iterator)
        np.testing.assert_array_equal(next(iterator)["x"], following["x"])
    assert len(restored["split"].sharding.device_set) == 2
    assert not restored["half"].committed and not restored["key"].committed  # Free to join a sharded batch.
    assert jax.tree.all(jax.tree.map(lambda a, b: np.all(a == b), restored, state(5, 2)))


def test_a_step_may_donate_the_state_while_it_is_being_saved(tmp_path):
    step, state = jax.jit(lambda state: {"w": state["w"] + 1}, donate_argnums=0), weights()
    with Checkpoints(tmp_path) as checkpoints, batches() as iterator:
        checkpoints.save(state, iterator)
        for _ in range(20):
            state = step(state)
    np.testing.assert_array_equal(restore(tmp_path, weights(1))[0]["w"], weights()["w"])


@pytest.mark.parametrize(
    ("state", "other", "message"),
    [
        ({}, {"seed": 3}, "seed was 0 and is now 3"),
        ({}, {"size": 22}, "records was 21 and is now 22"),
        ({"shape": (8, 4)}, {}, "w was float32[8, 512] and is now float32[8, 4]"),
        ({"dtype": np.float16}, {}, "w was float32[8, 512] and is now float16[8, 512]"),
    ],
)
def test_another_runs_checkpoint_is_refused_with_what_differs(saved, state, other, message):
    iterator = batches(**other)
    with pytest.raises(ConfigError, match=f"{re.escape(str(saved))}/2: .*{re.escape(message)}"):
        restore(saved, weights(**state), iterator)
    assert iterator.step == 0


def test_strict_false_continues_with_other_settings(saved):
    state, step = restore(saved, iterator=batches(seed=3), strict=False)
    assert step == 2
    np.testing.assert_array_equal(state["w"], weights(2)["w"])


def test_a_run_that_has_not_restored_cannot_save_among_anothers_checkpoints(saved):
    with Checkpoints(saved) as checkpoints, pytest.raises(ConfigError, match="Call restore first"):
        checkpoints.save(weights(), batches())


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax drops its other reads.
@pytest.mark.parametrize("damage", [flipped, lambda data: data[: len(data) // 2], None])
def test_damage_to_any_file_is_refused_or_harmless(saved, tmp_path, damage):
    folder = shutil.copytree(saved, tmp_path / "run")
    files = sorted(filter(lambda path: path.is_file(), (folder / "2").rglob("*")), key=lambda path: path.stat().st_size)
    refused = []
    for file in files:
        whole, iterator = file.read_bytes(), batches()
        file.write_bytes(damage(whole)) if damage else file.unlink()
        try:
            state, step = restore(folder, iterator=iterator)
        except (ConfigError, DataError) as error:
            assert str(error).startswith(str(folder / "2")) and iterator.step == 0
            refused.append(file)
        else:
            assert step == 2
            np.testing.assert_array_equal(state["w"], weights(2)["w"])
        file.write_bytes(whole)
    gc.collect()  # While the warnings are filtered.
    assert {files[-1], folder / "2/jaxinput/metadata"} <= set(refused)


def test_moving_a_damaged_checkpoint_away_resumes_from_the_one_before(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "run")
    shutil.rmtree(folder / "2/state")
    with pytest.raises(DataError, match=r"damaged.*Move this folder away"):
        restore(folder)
    (folder / "2").rename(tmp_path / "damaged")
    state, step = restore(folder)
    assert step == 1
    np.testing.assert_array_equal(state["w"], weights(1)["w"])


def test_a_save_that_was_cut_short_is_passed_over_and_made_again(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "run")
    (folder / "2").rename(folder / "2.orbax-checkpoint-tmp")
    with Checkpoints(folder, every=1) as checkpoints, batches() as iterator:
        checkpoints.restore(weights(), iterator)
        assert iterator.step == 1
        next(iterator)
        checkpoints.save(weights(7), iterator)
    np.testing.assert_array_equal(restore(folder)[0]["w"], weights(7)["w"])


def test_an_unknown_version_is_refused(saved, tmp_path):
    file = shutil.copytree(saved, tmp_path / "run") / "2/jaxinput/metadata"
    file.write_text(json.dumps({**json.loads(file.read_text()), "version": 2}))
    with pytest.raises(ConfigError, match="format version 2"):
        restore(tmp_path / "run")


@pytest.fixture
def notices():
    """The SIGTERMs that reach the program's own handler."""
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
    yield seen
    signal.signal(signal.SIGTERM, previous)


def test_sigterm_saves_the_step_in_hand_and_exits(tmp_path, notices):
    with pytest.raises(Preempted) as caught, Checkpoints(tmp_path) as checkpoints, batches() as iterator:
        for step, _ in zip(range(1, 9), iterator, strict=False):
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
            checkpoints.save(weights(step), iterator)
    assert (caught.value.code, notices) == (143, [])
    state, step = restore(tmp_path)
    assert step == 3
    np.testing.assert_array_equal(state["w"], weights(3)["w"])


def test_sigterm_after_the_last_step_reaches_the_program(tmp_path, notices):
    with Checkpoints(tmp_path):
        signal.raise_signal(signal.SIGTERM)
        assert not notices
    assert notices == [True]


def save_once(folder, state):
    with Checkpoints(folder, every=1) as checkpoints, batches() as iterator:
        next(iterator)
        checkpoints.save(state, iterator)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_under_a_set_mesh_with_a_key_from_before_it(tmp_path, axis_type):
    key, mesh = jax.random.key(3), jax.make_mesh((8,), ("data",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        make = jax.jit(lambda: jnp.arange(16.0), out_shardings=PartitionSpec("data"))
        save_once(tmp_path, {"key": key, "w": make()})
        for form in (make() * 0, jax.eval_shape(make)):
            state, step = restore(tmp_path, {"key": key, "w": form})
            assert (step, state["key"].committed, state["w"].sharding) == (1, False, make().sharding)
            drawn = jax.jit(lambda state: state["w"] + jax.random.uniform(state["key"]))
            np.testing.assert_array_equal(drawn(state), drawn({"key": key, "w": make()}))


def test_offloaded_arrays_and_a_transfer_guard(tmp_path):
    on_host = split(np.ones(8), 8).sharding.with_memory_kind("pinned_host")
    state = {"moments": jax.device_put(np.arange(16, dtype=np.float32), on_host), "count": 3, **weights()}
    with jax.transfer_guard("disallow"):
        save_once(tmp_path, state)
        restored, _ = restore(tmp_path, state)
    assert restored["moments"].sharding.memory_kind == "pinned_host"
    jax.tree.map(np.testing.assert_array_equal, restored, state)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (PermissionError(13, "Permission denied"), StorageError),
        (ValueError("UNAVAILABLE: Error reading gs://bucket/1: 503"), StorageError),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), jax.errors.JaxRuntimeError),
    ],
)
def test_only_damage_is_called_damage(saved, monkeypatch, failure, raised):
    def fail(*_, **__):
        raise Exception("Encountered error while reading array") from failure

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", fail)
    iterator = batches()
    with pytest.raises(Exception) as caught:
        restore(saved, iterator=iterator)
    assert raised in (caught.type, type(caught.value.__cause__))
    assert "damaged" not in str(caught.value) and iterator.step == 0


def test_a_sharding_that_does_not_fit_is_no_damage(saved):
    thirds = NamedSharding(Mesh(np.array(jax.devices()[:3]), ("a",)), PartitionSpec("a"))
    with pytest.raises(ConfigError, match=r"w \(8, 512\) does not fit its sharding"):
        restore(saved, {"w": jax.ShapeDtypeStruct((8, 512), np.float32, sharding=thirds)})


def test_a_cluster_without_the_preemption_service_is_warned(tmp_path, monkeypatch, caplog):
    jax.config.update("jax_enable_preemption_service", False)
    try:
        checkpoints = Checkpoints(tmp_path)
    finally:
        jax.config.update("jax_enable_preemption_service", True)
    with contextlib.ExitStack() as stack, monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "is_initialized", lambda: True)
        patch.setattr(jax, "process_count", lambda: 2)
        stack.enter_context(checkpoints)
    assert "No checkpoint will be saved on SIGTERM, since jax_enable_preemption_service is off" in caplog.text
