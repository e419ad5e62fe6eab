"""Runs examples/train_detector.py unchanged, noting every row that it trains on. As a program, it is one host.

    watched_training.py NOTES_FOLDER SIGNAL STEP EXAMPLE_ARGUMENTS...

The last host sends itself the signal on receiving that step's batch.
"""

import hashlib
import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxinput
from jaxinput.checkpoints import Preempted
from jaxinput.evaluation import CocoEvaluator
from jaxinput.loading.iterator import LoaderIterator

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/train_detector.py"


def run_example(arguments, notes, on_step=lambda step: None):
    """Appends to a file in `notes` a line for each row of each field: its step, key, row and digest."""
    original = LoaderIterator.__next__

    def watched(iterator):
        step, batch = iterator.step, original(iterator)
        if iterator.loader.mode == "train":
            lines = [
                f"{step} {key} {row} {hashlib.sha256(values.tobytes()).hexdigest()}\n"
                for key, array in batch.items()
                for shard in array.addressable_shards
                for row, values in enumerate(np.asarray(shard.data), shard.index[0].start or 0)
            ]
            with open(notes / f"rows-{jax.process_index()}", "a") as file:
                file.writelines(lines)
            on_step(step)
        return batch

    notes.mkdir(exist_ok=True)
    with mock.patch.object(LoaderIterator, "__next__", watched), mock.patch("sys.argv", [EXAMPLE.name, *arguments]):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def evaluate_with_replicas(data):
    """Results and scores for made-up detections, on a mesh whose rows are each held by several hosts."""
    mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("model", "data"))
    recipe = jaxinput.recipes.RetinaNet(image_size=64, max_level=4)
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    loader = jaxinput.Loader(jaxinput.open_source(data), recipe, global_batch_size=6, mode="eval", sharding=sharding)

    @jax.jit(out_shardings=(NamedSharding(mesh, PartitionSpec("data", "model")), sharding, sharding))
    def detect(table, scales):
        return table[..., :4] / scales[:, None, None] + 1, table[..., 5], table[..., 6]

    with jax.set_mesh(mesh):
        evaluator = CocoEvaluator(loader)
        for batch in loader:
            evaluator.add(batch, *detect(batch["groundtruth_data"], batch["image_scales"]), np.ones((6, 100, 2, 2)))
        return [evaluator.results(), evaluator.scores()]


def main():
    notes, name, at, *arguments = sys.argv[1:]
    checkpoints, data, every = (arguments[arguments.index(f"--{o}") + 1] for o in ("checkpoints", "data", "save-every"))

    def on_step(step):
        if step == int(at) and jax.process_index() == jax.process_count() - 1:
            while not Path(checkpoints, str(step - step % int(every))).exists():  # It is written in the background.
                time.sleep(0.05)
            os.kill(os.getpid(), signal.Signals[name])
        if step >= int(at):
            time.sleep(0.3)  # The notice takes a moment to go round, and the run must not end before.

    try:
        run_example(arguments, Path(notes), on_step)
    except Preempted:  # Hosts are dear to start, so these also try the evaluator.
        Path(notes, f"evaluation-{jax.process_index()}").write_text(json.dumps(evaluate_with_replicas(data)))
        raise


if __name__ == "__main__":
    main()
