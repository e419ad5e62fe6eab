"""From stored bytes to pixels."""

import dataclasses

from jaxinput.example import EXTRA_INSTANCE_KEYS, OPTIONAL_KEYS, Example, require
from jaxinput.image_paths import with_image_read
from jaxinput.ops import jpeg
from jaxinput.ops.image import DeferredImage, Encoded
from jaxinput.ops.masks import DeferredMasks
from jaxinput.ops.stored_maps import loaded
from jaxinput.transforms.base import Map


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode(Map):
    """Decodes `image` to upright RGB. A path is read first, and an image that is already an array passes.

    Attributes:
        masks: Whether `masks` stay in the example, to follow the image's geometry.
        scaled: Lets libjpeg-turbo decode at a half, a quarter or an eighth of the size when the output is at
            least that much smaller. It is faster on large photographs, and changes pixels but no box or target.
        fields: The source's further annotations that stay, such as "keypoints" or "label_map". A loader adds those
            that its recipe asks for.
    """

    name: str = "decode"
    masks: bool = False
    scaled: bool = False
    fields: tuple[str, ...] = ()

    def map(self, example: Example) -> Example:
        example = with_image_read(only_fields(example, self.fields))
        stored = require(example, "image", "Decode")
        orientation = example.pop("orientation", 1)
        if not isinstance(stored, (bytes, bytearray, memoryview)):
            image = DeferredImage.of(stored)
        elif self.scaled:
            image = DeferredImage(Encoded(bytes(stored), orientation))
        else:
            image = DeferredImage(jpeg.decode(bytes(stored), orientation=orientation))
        example["image"] = image
        masks = example.pop("masks", None)
        if self.masks and masks is not None:
            example["masks"] = DeferredMasks.of(masks, image.size)
        return example


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChooseFields(Map):
    """Does for a list without `Decode` what that does about a source's further annotations."""

    name: str = "choose_fields"
    fields: tuple[str, ...] = ()

    def map(self, example: Example) -> Example:
        return only_fields(example, self.fields)


def only_fields(example: Example, wanted: tuple[str, ...]) -> Example:
    """A new example, in which the optional annotations that are `wanted` are decoded and the others are gone."""
    example = dict(example)
    for key in example.pop(OPTIONAL_KEYS, ()):
        if key not in wanted:
            example.pop(key, None)
            if key in example.get(EXTRA_INSTANCE_KEYS, ()):
                example[EXTRA_INSTANCE_KEYS] = tuple(each for each in example[EXTRA_INSTANCE_KEYS] if each != key)
        elif key in example:
            example[key] = loaded(example[key])
    return example
