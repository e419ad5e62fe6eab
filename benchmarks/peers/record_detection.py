"""Records what the references make of drawn pictures, as tests/parity/peers/detection.npz."""

import json
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch_detection as peers
from PIL import Image

PARITY = Path(__file__).parents[2] / "tests/parity"
sys.path.append(str(PARITY))
from drawn_objects import COLOURS, FLIP_IDX, FREQUENCIES, QUANTILES, SAMPLED, SIZES, drawn, federated, measures  # noqa: E402

DRAWS = 2000
EXAMPLES = [drawn(number) for number in range(len(SIZES))]
XY = [1, 0, 3, 2]


def quantiles(name: str, draws: list) -> dict:
    return {f"{name}/train/{key}": np.quantile(values, QUANTILES) for key, values in measures(draws).items()}


def hugging_face() -> dict:
    from transformers import DetrImageProcessor, RTDetrImageProcessor

    found = {}
    for name, processor in ("detr", DetrImageProcessor()), ("rt_detr", RTDetrImageProcessor()):
        for number, example in enumerate(EXAMPLES):
            objects = [
                {"bbox": [x, y, right - x, bottom - y], "category_id": 1, "area": 1, "iscrowd": 0}
                for y, x, bottom, right in example["boxes"].tolist()
            ]
            image = Image.fromarray(example["image"])
            out = processor(image, annotations={"image_id": 0, "annotations": objects}, return_tensors="pt")
            pixels = out["pixel_values"][0].permute(1, 2, 0).numpy()
            found[f"{name}/{number}/size"] = pixels.shape[:2]
            found[f"{name}/{number}/pixels"] = pixels[SAMPLED].astype(np.float16)
            found[f"{name}/{number}/boxes"] = out["labels"][0]["boxes"].numpy()
    sizes = np.random.default_rng(0).integers(40, 700, (300, 2)).tolist()
    resize = DetrImageProcessor(do_normalize=False, do_rescale=False, do_pad=False, resample=0)
    made = [resize(Image.new("RGB", size[::-1]), return_tensors="pt")["pixel_values"].shape[2:] for size in sizes]
    return found | {"detr/sizes": np.concatenate([sizes, made], axis=1).astype(np.int16)}


def torchvision_draws() -> dict:
    found = {}
    for name, geometry in ("detr", peers.detr_geometry()), ("rt_detr", peers.rt_detr_geometry()):
        draws = []
        for count in range(DRAWS):
            number = count % len(SIZES)
            blank = torch.zeros(1, *SIZES[number], dtype=torch.uint8)
            _, boxes = geometry(blank, peers.as_boxes(EXAMPLES[number]["boxes"][:, XY], SIZES[number]))
            low, high = (boxes.numpy() / (tuple(boxes.canvas_size[::-1]) * 2)).reshape(-1, 2, 2).transpose(1, 0, 2)
            draws.append((boxes.canvas_size, np.concatenate([(low + high) / 2, high - low], axis=1)))
        found |= quantiles(name, draws)
    return found


def write_yolo(folder: Path, *, pose: bool) -> Path:
    for kind in "images", "labels":
        (folder / kind).mkdir(parents=True)
    for number, example in enumerate(EXAMPLES):
        Image.fromarray(example["image"]).save(folder / f"images/{number}.png", compress_level=0)
        low, high = (example["boxes"] / (SIZES[number] * 2))[:, XY].reshape(-1, 2, 2).transpose(1, 0, 2)
        points = (example["keypoints"] / (*SIZES[number], 1))[..., [1, 0, 2]].reshape(len(low), -1)
        columns = [example["classes"][:, None] - 1, (low + high) / 2, high - low, *([points] if pose else [])]
        np.savetxt(folder / f"labels/{number}.txt", np.concatenate(columns, axis=1), "%.9g")
    return folder / "images"


def ultralytics(folder: Path) -> dict:
    found, data = {}, {"names": dict(enumerate("abc")), "nc": 3, "kpt_shape": [3, 3], "flip_idx": list(FLIP_IDX)}
    for number, out in enumerate(peers.yolo_dataset(write_yolo(folder / "pose", pose=True), "val", data, task="pose")):
        found[f"yolo/{number}/size"] = out["img"].shape[1:]
        found[f"yolo/{number}/pixels"] = out["img"].permute(1, 2, 0).numpy()[SAMPLED]
        found[f"yolo/{number}/boxes"], found[f"yolo/{number}/keypoints"] = out["bboxes"], out["keypoints"]
    images, plain = write_yolo(folder / "boxes", pose=False), {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0, "cache": "ram"}
    for name, settings in ("yolo", {}), ("yolo_no_mosaic", {"mosaic": 0}), ("yolo_mixup", {"mixup": 0.5}):
        dataset = peers.yolo_dataset(images, "train", data, **plain, **settings)
        found |= quantiles(name, [((640, 640), dataset[n % len(SIZES)]["bboxes"].numpy()) for n in range(DRAWS)])

    from ultralytics.data.augment import RandomHSV

    draws, changed = np.random.default_rng(0).random((8, 3)), []
    for draw in draws:
        with mock.patch("numpy.random.uniform", return_value=2 * draw - 1):
            changed.append(RandomHSV(0.015, 0.7, 0.4)({"img": COLOURS[..., ::-1].copy()})["img"][..., ::-1])
    return found | {"hsv/draws": draws, "hsv/pixels": changed}


def photometric() -> dict:
    from torchvision.transforms import v2

    distort, image = v2.RandomPhotometricDistort(), torch.from_numpy(COLOURS // (1, 2, 3)).byte().permute(2, 0, 1)
    changed = np.array([distort(image).numpy() for _ in range(DRAWS)], np.float64)
    statistics = {"red": changed[:, 0].mean(axis=(1, 2)), "spread": changed.std(axis=(1, 2, 3))}
    return {f"photometric/{key}": np.quantile(values, QUANTILES) for key, values in statistics.items()}


def fcos() -> dict:
    """Which box each location gets, as the model hands that to its loss."""
    from torchvision.models.detection import fcos_resnet50_fpn
    from torchvision.models.detection.image_list import ImageList

    model, found = fcos_resnet50_fpn(weights_backbone=None), {}
    grids = [torch.zeros(1, 1, 1024 >> level, 1408 >> level) for level in range(3, 8)]
    anchors = model.anchor_generator(ImageList(torch.zeros(1, 3, 1024, 1408), [(1024, 1408)]), grids)
    for number, example in enumerate(EXAMPLES):
        boxes = torch.tensor(example["boxes"][:, XY], dtype=torch.float32)
        with mock.patch.object(model.head, "compute_loss") as loss:
            model.compute_loss([{"boxes": boxes}], {}, anchors, [grid.numel() for grid in grids])
        owners = loss.call_args.args[-1][0]
        found[f"fcos/{number}/owners"] = owners.numpy().astype(np.int8)
        found[f"fcos/{number}/distances"] = model.box_coder.encode(anchors[0][owners >= 0], boxes[owners[owners >= 0]])
    return found


def lvis(folder: Path) -> dict:
    np.float = float  # The LVIS API is older than its removal.
    from lvis import LVISEval

    images, objects, results = [], [], []
    for number in range(12):
        example, (boxes, scores, classes) = federated(number)
        lists = {"neg_category_ids": "negative_classes", "not_exhaustive_category_ids": "not_exhaustive_classes"}
        images.append({"id": number, **{name: example[key].tolist() for name, key in lists.items()}})
        for entries, *columns in (
            (objects, example["boxes"], example["classes"], [1] * 4),
            (results, boxes, classes, scores),
        ):
            for (y, x, bottom, right), category, score in zip(*columns, strict=True):
                box, ids = [x, y, right - x, bottom - y], {"id": len(entries) + 1, "image_id": number}
                entries.append(
                    {**ids, "category_id": int(category), "bbox": box, "area": box[2] * box[3], "score": score}
                )
    categories = [{"id": number, "frequency": group} for number, group in FREQUENCIES.items()]
    (path := folder / "lvis.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    evaluation = LVISEval(str(path), results, "bbox")
    evaluation.run()
    return {"lvis/scores": list(evaluation.get_results().values())}


if __name__ == "__main__":
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        arrays = fcos() | photometric() | hugging_face() | torchvision_draws() | ultralytics(Path(scratch))
        arrays |= lvis(Path(scratch))
    np.savez_compressed(PARITY / "peers/detection.npz", **{key: np.asarray(each) for key, each in arrays.items()})
