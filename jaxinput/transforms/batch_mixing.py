"""MixUp and CutMix between the rows of a batch, which needs no second decode."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jaxinput.errors import ConfigError
from jaxinput.example import Example, noted
from jaxinput.ops.augment.draws import Draws
from jaxinput.settings import Probability
from jaxinput.source import Source
from jaxinput.transforms.access import image_of
from jaxinput.transforms.base import Batch, BatchStep, RandomMap, Transform
from jaxinput.transforms.batch_steps import Layout
from jaxinput.transforms.blending import Alpha, check_blendable, refuse_located_fields

_STEPS = 4096  # A share has 12 bits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrawMix(RandomMap):
    """Draws how `MixRows` will mix this example: by MixUp or by CutMix, as timm's `Mixup` does for DeiT.

    Adds `mix_shares`, the other image's share, and `mix_boxes`, CutMix's rectangle, which is empty for MixUp.

    Attributes:
        probability: The share of examples that are mixed.
        cut_mix_probability: The share of those that get CutMix.
        mix_up_alpha, cut_mix_alpha: As `alpha` in `MixUp` and in `CutMix`.
    """

    name: str = "draw_mix"
    probability: Probability = 1.0
    cut_mix_probability: Probability = 0.5
    mix_up_alpha: Alpha = 0.8
    cut_mix_alpha: Alpha = 1.0

    makes_targets: ClassVar[bool] = True

    def validate(self) -> None:
        if self.until_step is not None:
            raise ConfigError("DrawMix cannot stop at a step, since the batch needs it. MixUp and CutMix can.")

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        check_blendable(self, source, earlier)

    def outputs(self) -> tuple[str, ...]:
        return ("mix_shares", "mix_boxes")

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        refuse_located_fields(self, example)
        draws, size, share, box = Draws(rng), image_of(example).size, 0.0, np.zeros(4, np.int32)
        if draws.chance(self.probability):
            cut = draws.chance(self.cut_mix_probability)
            share = draws.dirichlet(self.cut_mix_alpha if cut else self.mix_up_alpha, 2)[0]
            for axis, side in enumerate(size) if cut else ():
                centre, half = draws.integer(0, side - 1), int(side * math.sqrt(share)) // 2
                box[axis::2] = max(centre - half, 0), min(centre + half, side)
            share = math.prod((box[2:] - box[:2]).tolist()) / math.prod(size) if cut else share
        share = round(share * _STEPS) / _STEPS
        return {**noted(example, combined_by=self.name), "mix_shares": np.float32(share), "mix_boxes": box}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixRows(BatchStep):
    """Mixes the `images` and `soft_labels` of row i with those of row B - 1 - i, on the devices, as `DrawMix` drew.

    A row is left alone if that one is padding.
    """

    name: str = "mix_rows"

    def check(self, source: Source, earlier: Sequence[Transform]) -> None:
        super().check(source, earlier)
        if not any(isinstance(each, DrawMix) for each in earlier):
            raise ConfigError(f'MixRows needs draws. Add them: insert(transforms.DrawMix(), before="{self.name}").')
        for layout in (each for each in earlier if isinstance(each, Layout) and each.touches("images")):
            raise ConfigError(f'MixRows needs images as [B, H, W, 3]. Put it before="{layout.name}".')

    def touches(self, key: str) -> bool:
        return key in ("images", "soft_labels", "mix_shares", "mix_boxes")

    def finish(self, batch: Batch) -> Batch:
        images, labels, paired = batch["images"], batch["soft_labels"], batch["valid"] & batch["valid"][::-1]
        xp = images.__array_namespace__()
        shares, boxes = xp.where(paired, batch["mix_shares"], 0), xp.where(paired[:, None], batch["mix_boxes"], 0)
        # With the channels merged into the rows, the innermost axis is long enough for vector units.
        rows = images.reshape(*images.shape[:2], -1)
        top, left, bottom, right = (boxes[:, c, None, None] for c in range(4))
        left, right = left * images.shape[3], right * images.shape[3]
        y, x = xp.arange(rows.shape[1])[:, None], xp.arange(rows.shape[2])
        blended = _between(rows, rows[::-1], xp.where(bottom > top, 0, shares[:, None, None]))
        mixed = xp.where((top <= y) & (y < bottom) & (left <= x) & (x < right), rows[::-1], blended)
        changed = {
            "images": mixed.reshape(images.shape),
            "soft_labels": _between(labels, labels[::-1], shares[:, None]),
        }
        return {**batch, **changed, "mix_shares": shares, "mix_boxes": boxes}


def _between(own: Any, other: Any, share: Any) -> Any:
    """Both products are of 12 bits by 12, and so exact: a device that fuses them with the sums gives the same bits."""
    start = own.astype(np.float32)
    span = other.astype(np.float32) - start
    high = (span.view(np.uint32) & np.uint32(0xFFFFF000)).view(np.float32)
    return (start + share * high + share * (span - high)).astype(own.dtype)
