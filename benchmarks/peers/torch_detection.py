"""The training pipelines of DETR, RT-DETR and YOLO in the peers' libraries, for timing and for recording.

As a program, it serves rounds of "detr" or "yolo" on a folder in YOLO's layout.
"""

import os
import random
import sys
from pathlib import Path
from typing import Any

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import rounds
import torch
import torchvision
from torchvision import tv_tensors
from torchvision.transforms import v2


class RandomSizeCrop(v2.Transform):
    """DETR's crop, which torchvision lacks: each side is drawn from 384 to 600, as far as the image reaches."""

    def forward(self, *inputs: Any) -> Any:
        size = [random.randint(min(384, side), min(600, side)) for side in v2.query_size(list(inputs))]
        return v2.RandomCrop(size)(*inputs)


def detr_geometry() -> v2.Transform:
    resize = v2.RandomShortestSize(list(range(480, 801, 32)), max_size=1333)
    cropped = v2.Compose([v2.RandomShortestSize([400, 500, 600]), RandomSizeCrop(), resize])
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=None)
    return v2.Compose([v2.RandomHorizontalFlip(), v2.RandomChoice([resize, cropped]), sanitize])


def rt_detr_geometry() -> v2.Transform:
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=None)
    crop = v2.RandomApply([v2.RandomIoUCrop()], 0.8)
    return v2.Compose([v2.RandomZoomOut(), crop, sanitize, v2.RandomHorizontalFlip(), v2.Resize((640, 640)), sanitize])


def as_boxes(xyxy: Any, size: tuple[int, int]) -> tv_tensors.BoundingBoxes:
    corners = torch.as_tensor(xyxy, dtype=torch.float32).reshape(-1, 4)
    return tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)


def yolo_dataset(images: Path, mode: str, data: dict[str, Any], **settings: Any) -> Any:
    """Ultralytics' own dataset, with its default settings but for `settings`."""
    import ultralytics

    ultralytics.settings.update({"sync": False})
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    return build_yolo_dataset(get_cfg(overrides=settings), str(images), 16, {"channels": 3, **data}, mode=mode)


class Detr(torch.utils.data.Dataset):
    """Uint8 tensors until they are normalised, as torchvision advises."""

    def __init__(self, folder: Path) -> None:
        self.files, self.geometry = sorted((folder / "images").iterdir()), detr_geometry()
        lines = ((folder / f"labels/{file.stem}.txt").read_text() for file in self.files)
        self.labels = [np.array(text.split(), np.float32).reshape(-1, 5) for text in lines]
        normalize = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), inplace=True)
        self.finish = v2.Compose([v2.ToDtype(torch.float32, scale=True), normalize])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        image = torchvision.io.decode_image(str(self.files[index]), "RGB")
        centres, sides = (self.labels[index][:, at : at + 2] * image.shape[:0:-1] for at in (1, 3))
        boxes = as_boxes(np.hstack([centres - sides / 2, centres + sides / 2]), image.shape[1:])
        image, boxes = self.geometry(image, boxes)
        return self.finish(image), boxes.as_subclass(torch.Tensor)


def padded(examples: list[Any]) -> Any:
    """To the batch's largest image, which is less than jaxinput's canvas. Shared memory saves a copy."""
    height, width = (max(image.shape[axis] for image, _ in examples) for axis in (1, 2))
    storage = torch.UntypedStorage._new_shared(len(examples) * 12 * height * width)
    images = torch.empty(0).set_(storage).view(len(examples), 3, height, width)
    mask = torch.zeros(len(examples), height, width, dtype=torch.bool)
    for row, (image, _) in enumerate(examples):
        images[row, :, : image.shape[1], : image.shape[2]] = image
        mask[row, : image.shape[1], : image.shape[2]] = True
    return images, mask, [boxes for _, boxes in examples]


def batches(name: str, folder: Path) -> Any:
    if name == "yolo":
        dataset = yolo_dataset(folder / "images", "train", {"names": dict(enumerate(map(str, range(90)))), "nc": 90})
    else:
        dataset = Detr(folder)
    order = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)  # No pause between epochs.
    settings = {"num_workers": rounds.CORES, "collate_fn": getattr(dataset, "collate_fn", padded)}
    return iter(torch.utils.data.DataLoader(dataset, rounds.BATCH_SIZE, sampler=order, **settings))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with os.fdopen(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)  # Whatever the peer prints goes to stderr.
        stream, buffered = batches(sys.argv[1], Path(sys.argv[2])), 2 * rounds.CORES
        rounds.run_round(stream.__next__, 1, buffered)
        print("ready", file=results)
        for line in sys.stdin:
            print(f"{rounds.run_round(stream.__next__, float(line), buffered):.2f}", file=results)
