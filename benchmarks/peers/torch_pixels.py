"""Segmentation and DeiT through torchvision's `DataLoader`, for `../pixels.py`. See README.md."""

import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import rounds
import timm.data
import torch
import torchvision
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

MEAN, STDDEV = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
SIDE, PREFETCH = 512, 2


class Segmentation(torch.utils.data.Dataset):
    """Uint8 tensors until the last step, as torchvision advises. It takes any window, whatever its classes."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted((folder / "images").iterdir())
        crop = v2.RandomCrop(SIDE, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
        types = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int32}, scale=True)
        normalize = v2.Normalize(MEAN, STDDEV, inplace=True)
        self.transform = v2.Compose(
            [v2.RandomResize(SIDE // 2, 2 * SIDE), crop, v2.RandomHorizontalFlip(), types, normalize]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        file = self.files[index]
        image = tv_tensors.Image(torchvision.io.decode_image(str(file), "RGB"))
        labels = tv_tensors.Mask(np.array(Image.open(file.parents[1] / "annotations" / f"{file.stem}.png")))
        return [each.as_subclass(torch.Tensor) for each in self.transform(image, labels)]


def batches(dataset: Any) -> Any:
    order = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)  # No pause between epochs.
    settings = {"num_workers": rounds.CORES, "prefetch_factor": PREFETCH}
    return iter(torch.utils.data.DataLoader(dataset, rounds.BATCH_SIZE, sampler=order, **settings))


def deit(folder: Path) -> Any:
    transform = timm.data.create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    mix = timm.data.Mixup(0.8, 1.0, label_smoothing=0.1, num_classes=1000)
    return itertools.starmap(mix, batches(torchvision.datasets.ImageFolder(folder, transform)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    name, folder = sys.argv[1], Path(sys.argv[2])
    stream, buffered = deit(folder) if name == "deit" else batches(Segmentation(folder)), rounds.CORES * PREFETCH
    rounds.run_round(stream.__next__, 1, buffered)
    print("ready", flush=True)
    for line in sys.stdin:
        print(f"{rounds.run_round(stream.__next__, float(line), buffered):.2f}", flush=True)
