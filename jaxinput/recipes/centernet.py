"""CenterNet's input ("Objects as Points")."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from jaxinput import transforms as t
from jaxinput.errors import ConfigError
from jaxinput.recipes.base import Mode
from jaxinput.recipes.detectors import Detector
from jaxinput.settings import Count, Positive, Size, height_width
from jaxinput.transforms.base import Transform


@dataclasses.dataclass(frozen=True, kw_only=True)
class CenterNet(Detector):
    """CenterNet's images, heat maps and per-object targets, with `boxes` and `classes`. Unused slots are 0.

    Attributes:
        num_classes, stride: See `transforms.LabelCenters`.
        jitter_min, jitter_max: The range of the image's scale in training, as a factor of that which fits the canvas.
    """

    image_size: Size = 512
    num_classes: Count | None = None
    stride: Count = 4
    jitter_min: Positive = 0.7
    jitter_max: Positive = 1.6
    max_instances_per_image: Count = 128

    spellings: ClassVar[Mapping[str, str]] = {**Detector.spellings, "down_ratio": "stride"}

    def validate(self) -> None:
        super().validate()
        self._layout().check_canvas(*height_width(self.image_size))

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train, scales = mode == "train", (self.jitter_min, self.jitter_max)
        view = t.RandomAffine(name="resize", image_size=self.image_size, scale_range=scales, translate=0.25, fill=0)
        return [
            t.Decode(masks="masks" in self.keep, scaled=self.scaled_decoding),
            self._clean_boxes(mode),
            t.DropCrowds(),
            t.RandomFlip() if train and self.input_rand_hflip else None,
            view if train else t.Letterbox(image_size=self.image_size, fill=0),
            t.TorchvisionColorJitter(brightness=0.4, contrast=0.4, saturation=0.4) if train else None,
            self._normalize(),
            t.LabelCenters(num_classes=self.num_classes, stride=self.stride) if mode != "predict" else None,
            self._pad_instances(fill=0),
            t.Cast(dtype=self.dtype),
            self._layout(("heatmaps",)),
        ]

    def decode_boxes(self, indices: Any, offsets: Any, sizes: Any) -> Any:
        """[..., K] cells with their [..., K, 2] offsets and sizes, as boxes in the canvas's pixels. NumPy or JAX."""
        xp, canvas = offsets.__array_namespace__(), height_width(self.image_size)
        for each in self.transforms("train"):
            if isinstance(each, t.Geometric):
                canvas = each.output_size or canvas
            elif isinstance(each, t.LabelCenters):
                centres = xp.stack(divmod(indices, -(-canvas[1] // each.stride)), axis=-1) + offsets
                return xp.concat([centres - sizes / 2, centres + sizes / 2], axis=-1) * each.stride
        raise ConfigError("decode_boxes takes its stride from LabelCenters, and this recipe's list has none.")
