"""From stored bytes to pixels."""

import dataclasses

from jaxinput.example import Example, require
from jaxinput.ops import codecs
from jaxinput.ops.image import DeferredImage, Encoded
from jaxinput.ops.masks import DeferredMasks
from jaxinput.transforms.base import Map


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode(Map):
    """Decodes `image` to upright RGB. An image that is already an array passes.

    Attributes:
        masks: Whether `masks` stay in the example, to follow the image's geometry.
        scaled: Lets libjpeg-turbo decode at a half, a quarter or an eighth of the size when the output is at
            least that much smaller. It is faster on large photographs, and changes pixels but no box or target.
    """

    name: str = "decode"
    masks: bool = False
    scaled: bool = False

    def map(self, example: Example) -> Example:
        stored = require(example, "image", "Decode")
        example = dict(example)
        orientation = example.pop("orientation", 1)
        if not isinstance(stored, bytes | bytearray | memoryview):
            image = DeferredImage.of(stored)
        elif self.scaled:
            image = DeferredImage(Encoded(bytes(stored), orientation))
        else:
            image = DeferredImage(codecs.decode(bytes(stored), orientation=orientation))
        example["image"] = image
        masks = example.pop("masks", None)
        if self.masks and masks is not None:
            example["masks"] = DeferredMasks.of(masks, image.size)
        return example
