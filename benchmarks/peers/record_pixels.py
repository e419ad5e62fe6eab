"""Records torchvision, timm, Hugging Face's processors and two scoring libraries, for tests/parity/test_pixels.py."""

import contextlib
import io
import json
import random
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import torch
import torchmetrics
import transformers
from cityscapesscripts.evaluation.evalPanopticSemanticLabeling import evaluatePanoptic
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torchvision import transforms as tv
from torchvision.transforms import v2

PARITY = Path(__file__).parents[2] / "tests/parity"
sys.path.insert(0, str(PARITY))
import drawn_pictures as drawn  # noqa: E402

Recordings = Iterator[tuple[str, Any]]
BICUBIC, F = tv.InterpolationMode.BICUBIC, v2.functional
PICTURES = [Image.fromarray(drawn.picture(seed, size)) for seed, size in enumerate(drawn.SIZES)]
SMALL = Image.fromarray(drawn.picture(7, (30, 40)))


def sampled(channels_first: Any) -> np.ndarray:
    """Pixels in 0..1 as levels."""
    pixels = np.asarray(channels_first).transpose(1, 2, 0)[:: drawn.STRIDE, :: drawn.STRIDE]
    return np.rint(255 * pixels).astype(np.uint8)


def evaluation() -> Recordings:
    for number, (size, crop_pct, method, mode) in enumerate(drawn.CHECKPOINTS):
        transform = timm.data.create_transform(
            (3, *size), crop_pct=crop_pct, interpolation=method, crop_mode=mode, mean=(0, 0, 0), std=(1, 1, 1)
        )
        yield f"timm/{number}", [sampled(transform(each)) for each in PICTURES]
    for name, processor in ("clip", transformers.CLIPImageProcessor()), ("siglip", transformers.SiglipImageProcessor()):
        yield name, [sampled(each) for each in processor(PICTURES, do_normalize=False)["pixel_values"]]
    clip = transformers.CLIPImageProcessor()
    yield "clip/tone", [clip.image_mean, clip.image_std]
    transform = tv.Compose([tv.Resize(224, BICUBIC), tv.CenterCrop(224), tv.ToTensor()])
    yield "clip/torchvision", [sampled(transform(each)) for each in PICTURES]
    maps = [Image.fromarray(drawn.labels(seed, size)) for seed, size in enumerate(drawn.SIZES)]
    processor = transformers.SegformerImageProcessor(do_reduce_labels=True, do_normalize=False)
    batch = processor(PICTURES, segmentation_maps=maps, return_tensors="pt")
    yield "segformer/images", [sampled(each) for each in batch["pixel_values"]]
    yield "segformer/labels", batch["labels"].numpy().astype(np.uint8)
    for number, (picture, labels) in enumerate(zip(PICTURES, maps, strict=True)):
        yield f"short_side/images/{number}", sampled(tv.ToTensor()(F.resize(picture, 260, max_size=380)))
        yield f"short_side/labels/{number}", F.resize(labels, 260, tv.InterpolationMode.NEAREST, max_size=380)


def colours() -> Recordings:
    tensor = F.pil_to_tensor(SMALL)
    changes = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
    for number, (change, amounts) in enumerate(zip(changes, [(0.4, 1.7)] * 3 + [(-0.2, 0.07)], strict=True)):
        yield f"jitter/{number}", [F.to_pil_image((255 * change(tensor / 255, x)).round().byte()) for x in amounts]
    yield "blur", [F.to_pil_image(F.gaussian_blur(tensor, size, sigma)) for size, sigma in [(23, 1.7), (3, 0.6)]]
    yield "grey", F.rgb_to_grayscale(SMALL, 3)
    yield "solarize", F.solarize(SMALL, 128)
    for level in drawn.LEVELS:
        for operation in rand_augment().ops:
            operation.prob, operation.magnitude, operation.magnitude_std = 1.0, level, 0
            results = np.unique([np.asarray(operation(SMALL)) for _ in range(30)], axis=0)  # One for each sign.
            yield f"operation/{operation.name.removesuffix('Increasing').removesuffix('Rel')}/{level}", results


def rand_augment() -> Any:
    return rand_augment_transform("rand-m9-mstd0.5-inc1", {"img_mean": (124, 116, 104), "interpolation": Image.BICUBIC})


def dino_view(blur: float, solarize: float) -> Callable[[Image.Image], Image.Image]:
    return tv.Compose(
        [
            tv.RandomResizedCrop(32, (0.4, 1), interpolation=BICUBIC),
            tv.RandomHorizontalFlip(),
            tv.RandomApply([tv.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            tv.RandomGrayscale(0.2),
            tv.RandomApply([tv.GaussianBlur(13)], blur),
            tv.RandomSolarize(128, solarize),
        ]
    )


def mix() -> list[float]:
    """The other image's share in the labels, and the share of the pixels that are its own unchanged."""
    images = torch.stack([torch.zeros(3, 32, 32), torch.ones(3, 32, 32)])
    images, labels = timm.data.Mixup(0.8, 1.0, label_smoothing=0.1, num_classes=2)(images, torch.arange(2))
    return [labels[0, 1].item(), (images[0] == 1).float().mean().item()]


def training() -> Recordings:
    ramp, picture = Image.fromarray(drawn.ramp((90, 140))), Image.fromarray(drawn.picture(7, (60, 80)))
    deit = timm.data.create_transform(
        32, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", separate=True
    )
    clip = tv.RandomResizedCrop(32, (0.9, 1), interpolation=BICUBIC)
    resize, erase, noise = v2.RandomResize(32, 128), v2.RandomErasing(), RandomErasing(0.25, mode="pixel", device="cpu")

    def segmentation() -> Image.Image:
        image = resize(ramp)
        image = F.pad(image, [0, 0, max(64 - image.width, 0), max(64 - image.height, 0)])
        return v2.RandomHorizontalFlip()(v2.RandomCrop(64)(image))

    cases = {
        "deit/window": lambda: drawn.window(deit[0](ramp)),
        "deit/looks": lambda: drawn.looks(deit[1](deit[0](picture))),
        "deit/erasing": lambda: drawn.rectangle((noise(torch.zeros(3, 32, 32)) != 0).any(0).numpy()),
        "deit/mix": mix,
        "erasing": lambda: drawn.rectangle((erase(torch.ones(3, 30, 40)) != 1).any(0).numpy()),
        "clip/window": lambda: drawn.window(clip(ramp)),
        "segmentation/window": lambda: drawn.window(segmentation()),
        "dino/first": lambda: drawn.looks(dino_view(1.0, 0.0)(picture)),
        "dino/second": lambda: drawn.looks(dino_view(0.1, 0.2)(picture)),
    }
    for name, draw in cases.items():
        yield name, np.array([draw() for _ in range(drawn.DRAWS)], np.float16)


def scores() -> Recordings:
    iou = torchmetrics.JaccardIndex("multiclass", num_classes=drawn.NUM_CLASSES, ignore_index=255, average="none")
    for true, logits in map(drawn.semantic_case, range(8)):
        outputs = types.SimpleNamespace(logits=torch.tensor(logits).permute(2, 0, 1)[None])
        (found,) = transformers.SegformerImageProcessor().post_process_semantic_segmentation(outputs, [true.shape])
        iou.update(found, torch.tensor(true).long())
    yield "iou", iou.compute().numpy()
    categories = [{"id": n, "name": str(n), "isthing": int(n < 4)} for n in range(1, drawn.NUM_CLASSES + 1)]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        lists: dict[str, list[Any]] = {"true": [], "found": []}
        for seed in range(24):
            true, classes, crowds, found, guesses = drawn.panoptic_case(seed)
            for name, ids, numbers, flags in ("true", true, classes, crowds), ("found", found, guesses, [0] * 14):
                Image.fromarray(np.dstack([ids, 0 * ids, 0 * ids])).save(f"{folder}/{name}{seed}.png")
                segments = [
                    {"id": n, "category_id": int(numbers[n - 1]), "iscrowd": int(flags[n - 1]), "area": area}
                    for n, area in enumerate(np.bincount(ids.ravel()).tolist())
                    if n and area
                ]
                lists[name].append({"image_id": seed, "file_name": f"{name}{seed}.png", "segments_info": segments})
        for name, entries in lists.items():
            Path(f"{folder}/{name}.json").write_text(json.dumps({"annotations": entries, "categories": categories}))
        result = evaluatePanoptic(f"{folder}/true.json", folder, f"{folder}/found.json", folder, f"{folder}/out.json")
    yield "pq", [[result[group][name] for name in ("pq", "sq", "rq")] for group in ("All", "Things", "Stuff")]


if __name__ == "__main__":
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    recordings = {name: np.asarray(value) for part in (scores, evaluation, colours, training) for name, value in part()}
    (PARITY / "peers").mkdir(exist_ok=True)
    np.savez_compressed(PARITY / "peers/pixels.npz", **recordings)
