"""Scores facebook/detr-resnet-50 on jaxinput's batches, and on those of its own processor with pycocotools.

DETR's answers depend on the padding, so each side is run with the preset's canvas and with none. The answers are
kept in the work folder, and an interrupted run goes on from there.
"""

import argparse
import contextlib
import io
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jaxinput
from jaxinput.evaluation import CocoEvaluator

Model = Callable[..., dict[str, np.ndarray]]


def ours(loader: jaxinput.Loader, model: Model, *, padded: bool) -> float:
    evaluator = CocoEvaluator(loader)
    for batch in loader:
        height, width = batch["pixel_mask"].shape[1:] if padded else batch["image_sizes"][0].tolist()
        inputs = {key: np.asarray(batch[key])[0, :height, :width] for key in ("images", "pixel_mask")}
        found = model(f"jaxinput-{padded}-{loader.source.id_at(int(batch['index'][0]))}", **inputs)
        evaluator.add(batch, *(found[key][None] for key in ("boxes", "scores", "classes")))
    return evaluator.scores()["AP"]


def theirs(source: Any, annotations: Path, model: Model, *, padded: bool) -> float:
    ids, results = [source.id_at(record) for record in range(len(source))], []
    for example, image_id, (height, width) in zip(source, ids, source.image_sizes(), strict=True):
        canvas = {"canvas": (800, 1333) if height < width else (1333, 800)} if padded else {}
        found = model(f"processor-{padded}-{image_id}", encoded=np.frombuffer(example["image"], np.uint8), **canvas)
        for (x, y, right, bottom), score, number in zip(*(each.tolist() for each in found.values()), strict=True):
            box = [x, y, right - x, bottom - y]
            results.append({"image_id": image_id, "category_id": number, "bbox": box, "score": score})
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.params.imgIds = ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="a COCO instances file, beside its images")
    parser.add_argument("--python", required=True, help="the interpreter of the peers' torch environment")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the model's answers")
    parser.add_argument("--images", type=int, default=50, help="how many, evenly spread over the dataset")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    source = jaxinput.open_source(args.annotations)
    source = source.select(np.arange(args.images) * len(source) // args.images)
    loader = jaxinput.load("detr", data=source, mode="eval", global_batch_size=1, num_workers=0)
    command = [args.python, str(Path(__file__).parent / "peers/detr_model.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def model(name: str, **inputs: Any) -> dict[str, np.ndarray]:
            if not (answer := args.work / f"{name}.npz").exists():
                np.savez(task := args.work / "task.npz", **inputs)
                print(task, file=process.stdin, flush=True)
                if process.stdout.readline() != "done\n":
                    raise SystemExit("The model has failed.")
                task.rename(answer)
            return dict(np.load(answer))

        for padded in True, False:
            a, b = ours(loader, model, padded=padded), theirs(source, args.annotations, model, padded=padded)
            print(
                f"{'padded' if padded else 'unpadded'}: jaxinput {100 * a:.2f} AP, processor {100 * b:.2f} AP",
                flush=True,
            )


if __name__ == "__main__":
    main()
