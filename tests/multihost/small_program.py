"""What each host runs in `test_grain_and_failures.py`, on records that cost nothing."""

import sys
import time
from pathlib import Path

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils
from orbax.checkpoint import v1

import jaxinput
from jaxinput.parallel import hosts


class Records:
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return 256

    def __getitem__(self, index):
        if index in self.bad:
            raise jaxinput.DataError("It is junk.")
        return {"x": np.int32(index), "mean_num_positives": np.int32([index])}


def loader(bad=(), **options):
    transforms = [jaxinput.transforms.GlobalMeans()]
    return jaxinput.Loader(Records(bad), transforms, **{"global_batch_size": 16, **options})


def check(batch, whole):
    for key, value in batch.items():
        for shard in value.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[key][shard.index])


def wrapped():
    return grain.IterDataset.mix([loader(), loader(seed=1)]).map(dict)


def save(folder):
    with iter(loader()) as batches, ocp.CheckpointManager(folder / "v0") as manager:
        for _ in range(3):
            next(batches)
        manager.save(3, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(batches)))
        manager.wait_until_finished()
        v1.save_checkpointables(folder / "v1", {"data": batches})
    with ocp.CheckpointManager(folder / "wrapped") as manager:
        batches = iter(wrapped())
        for _ in range(6):
            next(batches)
        state = ocp.args.JsonSave(batches.get_state())
        manager.save(6, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(batches), state=state))
        batches.close()


def resume(folder):
    expected = loader().batch_at(3, local=True)
    with iter(loader()) as batches, ocp.CheckpointManager(folder / "v0") as manager:
        manager.restore(3, args=ocp.args.Composite(data=grain.checkpoint.CheckpointRestore(batches)))
        check(next(batches), expected)
    with iter(loader()) as batches:
        v1.load_checkpointables(folder / "v1", {"data": batches})
        check(next(batches), expected)
    with ocp.CheckpointManager(folder / "wrapped") as manager:
        batches = iter(wrapped())
        batches.set_state(manager.restore(6, args=ocp.args.Composite(state=ocp.args.JsonRestore())).state)
        check(next(batches), expected)
        batches.close()


def deliver():
    whole = loader().batch_at(0, local=True)
    check(loader(microbatches=2).batch_at(0), {key: x.reshape(2, 8, *x.shape[1:]) for key, x in whole.items()})
    on_host = loader(as_numpy=True, max_steps=1)
    for batch in on_host:
        np.testing.assert_equal(batch, {key: value[on_host.rows] for key, value in whole.items()})

    def prefetched(**options):
        return grain.experimental.ThreadPrefetchIterDataset(loader(max_steps=2, **options), prefetch_buffer_size=2)

    with pytest.raises(jaxinput.ConfigError, match="compact=True"):
        list(prefetched())
    check(loader(compact=True).finish(list(prefetched(compact=True))[0]), whole)  # noqa: RUF015
    hosts._DISAGREEMENT_SECONDS = 0.5
    with pytest.raises(jaxinput.ConfigError, match=r"differs from .* in seed"):
        list(prefetched(compact=True, seed=1 + jax.process_index()))


def meet_one_error_together():
    with pytest.raises(jaxinput.DataError, match="It is junk"):
        list(loader(bad=range(16, 32), mode="eval"))
    time.sleep(hosts._GRACE_SECONDS + 3 * hosts._POLL_SECONDS)


def fail(how):
    """The last host's rows hold record 45, at step 2."""
    multihost_utils.sync_global_devices("before failing")
    print(f"Failing at {time.time()}", flush=True)
    for step, batch in enumerate(loader(bad=[45] if how == "record" else [], mode="eval")):
        jax.block_until_ready(batch)
        if step == 2 and jax.process_index() == 1:
            raise SystemExit(0) if how == "exit" else ZeroDivisionError("The program's own.")


if __name__ == "__main__":
    folder, port, count, number, how = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, int(count), int(number), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    if how == "record":
        resume(Path(folder))
    elif how == "program":
        save(Path(folder))
        deliver()
        meet_one_error_together()
    fail(how)
