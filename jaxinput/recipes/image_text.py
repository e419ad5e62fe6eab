"""Images with captions, for CLIP, SigLIP and captioning."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

from jaxinput import transforms as t
from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.recipes.base import Mode
from jaxinput.recipes.fitting import require_one_of
from jaxinput.recipes.images import ImageRecipe
from jaxinput.settings import Channels, Natural, Positive, Size, Threshold, height_width
from jaxinput.source import Source
from jaxinput.transforms.base import Transform
from jaxinput.transforms.resizes import Interpolation
from jaxinput.transforms.text import MaxTokens, Token, tokenizing, utf8_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageText(ImageRecipe):
    """Gives `images`, and except in predict mode `tokens` and `token_mask`. The defaults are CLIP's.

    Attributes:
        tokenize: A function from a string to its token ids, or a Hugging Face tokenizer. "bytes" gives each UTF-8
            byte plus 3, between a 1 and a 2. So does None, with a warning.
        max_tokens, pad_token, keep_last_token: See `transforms.PadTokens`.
        eval_caption: Which of an image's captions evaluation takes, from 0. Training draws one.
        area_range, aspect_range: Of the training crop; see `transforms.RandomResizedCrop`.
        eval_crop: The centre as "torchvision" places it, which CLIP was trained with, or as "transformers" does, up to
            a pixel away. "squash" stretches the whole image, as for SigLIP.
    """

    tokenize: Any = None
    max_tokens: MaxTokens = 77
    pad_token: Token = 0
    keep_last_token: bool = True
    eval_caption: Natural = 0
    image_size: Size = 224
    area_range: tuple[Threshold, Threshold] = (0.9, 1.0)
    aspect_range: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    eval_crop: Literal["torchvision", "transformers", "squash"] = "torchvision"
    interpolation: Interpolation = "bicubic"
    input_rand_hflip: bool = False
    mean_rgb: Channels = (122.7709383, 116.7460125, 104.09373615)
    stddev_rgb: Channels = (68.5005327, 66.6321579, 70.32316305)

    spellings: ClassVar[Mapping[str, str]] = {
        **ImageRecipe.spellings,
        "tokenizer": "tokenize",
        "context_length": "max_tokens",
        "max_length": "max_tokens",
        "pad_token_id": "pad_token",
    }

    def validate(self) -> None:
        if not (callable(self.tokenize) or self.tokenize in (None, "bytes")):
            raise ConfigError(
                f'tokenize={self.tokenize!r:.60} is not valid. Give a function from a string to ids, or "bytes". A '
                "config file cannot name a function: pass it to jaxinput.load."
            )
        super().validate()
        self._layout().check_canvas(*height_width(self.image_size))

    def changed_settings(self) -> dict[str, Any]:
        """A saved state tells the user's tokenizer from bytes, but not from another."""
        settings = {name: value for name, value in super().changed_settings().items() if name != "tokenize"}
        return {**settings, "tokenize": "a function"} if callable(self.tokenize) else settings

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        train = mode == "train"
        text = [
            t.PickCaption(number=None if train else self.eval_caption),
            tokenizing(self.tokenize if callable(self.tokenize) else utf8_tokens),
            t.PadTokens(max_tokens=self.max_tokens, pad_token=self.pad_token, keep_last_token=self.keep_last_token),
        ]
        return [
            t.Decode(scaled=self.scaled_decoding),
            self._crop(train),
            t.RandomFlip() if train and self.input_rand_hflip else None,
            self._normalize(),
            t.Cast(dtype=self.dtype),
            *(text if mode != "predict" else ()),
            self._layout(),
        ]

    def _crop(self, train: bool) -> Transform:
        shared: dict[str, Any] = {"image_size": self.image_size, "interpolation": self.interpolation}
        if train:
            return t.RandomResizedCrop(**shared, area_range=self.area_range, aspect_range=self.aspect_range)
        if self.eval_crop == "squash":
            return t.ResizedCenterCrop(**shared, crop_fraction=1.0, squash=True)
        return t.ResizedCenterCrop(**shared, crop_fraction=1.0, rounding=self.eval_crop)

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("images",)

    def check_source(self, source: Source, mode: Mode) -> None:
        super().check_source(source, mode)
        if mode != "predict":
            require_one_of(source, ("text",), self, mode)
            if self.tokenize is None:
                logger.warning('The tokens are UTF-8 bytes. Give your model\'s tokenizer as tokenize=, or "bytes".')
