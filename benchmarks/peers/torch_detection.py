"""The training pipelines of DETR, RT-DETR and YOLO in the peers' libraries, for timing and for recording."""

import os
import random
from pathlib import Path
from typing import Any

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", HF_HUB_DISABLE_TELEMETRY="1")

import torch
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
