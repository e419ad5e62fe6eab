"""Scores each preset's own targets by its metric, on real data, and prints the scores as JSON.

    python benchmarks/ground_truth.py DATA
    jaxinput launch local -n 2 -- python benchmarks/ground_truth.py DATA

DATA is the folder of the samples that `CASES` names. Both commands must print the same scores, of at least 0.98.
"""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxinput
from jaxinput import evaluation
from jaxinput.loading.originals import on_host

COCO = "coco/instances.json"
#: Each preset's data, and the score to print.
CASES = {
    **dict.fromkeys(("detr", "rt_detr", "yolo", "fcos", "centernet"), (COCO, "AP")),
    "yolo_pose": ("coco/person_keypoints.json", "keypoint_AP"),
    "yolo_obb": ("foreign/yolo/dota8/dota8.yaml", "quad_AP"),
    "segmentation": (COCO, "mIoU"),
    "panoptic": (COCO, "PQ"),
    "depth": ("foreign/depth/seven_scenes", "delta1"),
    "deit": ("foreign/imagefolder/dali", "top1"),
}


def detector_scores(loader: jaxinput.Loader) -> dict[str, float]:
    evaluator = evaluation.CocoEvaluator(loader)
    for batch in loader:
        points = {key: on_host(batch[key]) for key in ("keypoints", "quads") if key in batch}
        classes = on_host(batch["classes"])
        if "keypoints" in points:  # COCO does not score a person who has none.
            classes = classes * points["keypoints"][..., 2].any(axis=2)
        evaluator.add(batch, batch["boxes"], np.ones(classes.shape), classes, **points)
    return evaluator.scores()


def scores(preset: str, loader: jaxinput.Loader) -> dict[str, float]:
    kinds: dict[str, Any] = {
        "segmentation": (evaluation.SegmentationEvaluator, lambda batch: [batch["label_maps"]]),
        "panoptic": (evaluation.PanopticEvaluator, lambda batch: [batch["segment_maps"], batch["segment_classes"]]),
        "depth": (evaluation.DepthEvaluator, lambda batch: [batch["depths"]]),
        "deit": (evaluation.ClassificationEvaluator, lambda batch: [np.eye(1000)[on_host(batch["labels"])]]),
    }
    if preset not in kinds:
        return detector_scores(loader)
    evaluator = kinds[preset][0](loader)
    for batch in loader:
        evaluator.add(batch, *kinds[preset][1](batch))
    return evaluator.scores()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--presets", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        host, count = int(os.environ["JAXINPUT_PROCESS_ID"]), int(os.environ["JAXINPUT_NUM_PROCESSES"])
        jax.distributed.initialize(address, count, host, cluster_detection_method="deactivate")
    for preset in args.presets:
        path, name = CASES[preset]
        settings = {"split": "val"} if path.endswith(".yaml") else {}
        loader = jaxinput.load(
            preset, data=args.data / path, mode="eval", global_batch_size=8, num_workers=0, **settings
        )
        score = scores(preset, loader)[name]
        if jax.process_index() == 0:
            print(json.dumps({"preset": preset, "images": len(loader.source), name: score}), flush=True)


if __name__ == "__main__":
    main()
