"""Scores imperfect predictions with each evaluator. As a program, it is one of several hosts."""

import hashlib
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxinput
from jaxinput import evaluation
from jaxinput.loading.originals import on_host
from jaxinput.source import image_size
from tests.parity.drawn_objects import with_points


def shifted(maps):
    return jnp.roll(maps, 2, axis=2)


CASES = {
    "segmentation": (
        evaluation.SegmentationEvaluator,
        lambda batch: [jax.nn.one_hot(shifted(batch["label_maps"]), 91)],
    ),
    "panoptic": (
        evaluation.PanopticEvaluator,
        lambda batch: [shifted(batch["segment_maps"]), batch["segment_classes"]],
    ),
    "depth": (evaluation.DepthEvaluator, lambda batch: [shifted(batch["depths"])]),
    "deit": (evaluation.ClassificationEvaluator, lambda batch: [batch["images"][:, 0, :30].reshape(-1, 90)]),
}


def detector_scores(source, mesh):
    lists = {"negative_classes": [1], "not_exhaustive_classes": [2]}
    data, keep = [each | lists for each in with_points(source)], ["keypoints", "quads"]
    settings = {"global_batch_size": 8, "mode": "eval", "image_size": 64, "max_instances_per_image": 16}
    loader = jaxinput.load("yolo", data=data, keep=keep, **settings)
    evaluator = evaluation.CocoEvaluator(loader)
    near = jax.jit(lambda values: values + 0.02, out_shardings=jax.NamedSharding(mesh, jax.P("data")))
    for batch in loader:
        points = {key: near(batch[key]) for key in keep}
        evaluator.add(batch, near(batch["boxes"]), np.ones((8, 16)), batch["classes"], **points)
    return [evaluator.scores(), evaluator.scores(federated=True), list(evaluator.class_scores("quad").values())]


def run(data):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, -1), ("model", "data"))
    source = [
        {**each, "label": each["classes"][0], "depth": 1 + np.indices(image_size(each)).sum(axis=0) % 7}
        for each in jaxinput.open_source(data)
    ]
    results = {}
    # Rows are held by one host, by both, and in halves.
    specs = [("model", "data")], ["data"], ["data", "model"], [("model", "data")]
    for (preset, (kind, answer)), spec in zip(CASES.items(), specs, strict=True):
        sizes = {"short_side": 64, "max_shapes": 1} if preset in ("segmentation", "depth") else {}
        loader = jaxinput.load(preset, data=source, global_batch_size=8, mode="eval", image_size=64, **sizes)
        evaluator, predict = kind(loader), jax.jit(answer, out_shardings=jax.NamedSharding(mesh, jax.P(*spec)))
        for batch in loader:
            evaluator.add(batch, *predict(batch))
        results[preset] = evaluator.scores()
    results["yolo"] = detector_scores(source, mesh)
    mixed = jaxinput.load("deit", data=source, global_batch_size=8, image_size=32).batch_at(0)
    return results | {key: hashlib.sha256(on_host(mixed[key])).hexdigest() for key in ("images", "soft_labels")}


if __name__ == "__main__":
    host, count = int(os.environ["JAXINPUT_PROCESS_ID"]), int(os.environ["JAXINPUT_NUM_PROCESSES"])
    address = os.environ["JAX_COORDINATOR_ADDRESS"]
    jax.distributed.initialize(address, count, host, cluster_detection_method="deactivate")
    Path(sys.argv[2], f"{host}.json").write_text(json.dumps(run(sys.argv[1])))
