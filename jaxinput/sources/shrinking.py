"""Shrinks a photograph with its annotations, and takes the annotations back to the original size."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import SHRUNK, Example, original_size, shape_of
from jaxinput.fields import STANDARD, Dense, Kind, LabelMap, Points, Target
from jaxinput.image_paths import with_image_read
from jaxinput.ops import codecs
from jaxinput.ops.maps import DeferredMap
from jaxinput.ops.mask_codecs import resized_mask
from jaxinput.ops.picture import Size
from jaxinput.ops.stored_maps import StoredMap
from jaxinput.ops.warp_parts import Resize
from jaxinput.source import Source, image_size
from jaxinput.sources.discovery.listing import spread

DEFAULT_QUALITY = 85
_MAX_JPEG_SIDE = 65_500
_SAMPLED = 32


@dataclasses.dataclass(frozen=True)
class Shrink:
    """Brings an example's longer side down to `max_side`. `kinds` are those of the user's own fields."""

    max_side: int
    quality: int
    kinds: Mapping[str, Kind]

    def __post_init__(self) -> None:
        if self.max_side > _MAX_JPEG_SIDE:
            raise ConfigError(f"max_side is {self.max_side:,}, but a JPEG's sides end at {_MAX_JPEG_SIDE:,}.")
        for key in (key for key, kind in self.kinds.items() if isinstance(kind, Target)):
            raise ConfigError(f"{key!r} is a target, which cannot be shrunk. Make it in a transform.")

    def __call__(self, example: Example) -> Example:
        example = with_image_read(example)
        size = image_size(example)
        if max(size) <= self.max_side:
            return example
        height, width = (max(round(side * self.max_side / max(size)), 1) for side in size)
        self._check_fields(example, size)
        result = resized_annotations(example, size, (height, width), self.kinds)
        pixels = _resized_image(example["image"], result.pop("orientation", 1), size, (height, width))
        result["image"] = simplejpeg.encode_jpeg(pixels, quality=self.quality, colorsubsampling="420")
        result[SHRUNK] = [*map(int, original_size(example, size)), height, width]
        return result

    def _check_fields(self, example: Example, size: Size) -> None:
        """Refuses what lies on the image, or seems to, and would not follow it."""
        for key in sorted(example.keys() - {"image", "masks", "boxes"}):
            shape = shape_of(example[key])
            if kind := self.kinds.get(key) or STANDARD.get(key):
                if kind.moves and 0 not in shape and not _fits(kind, shape, size):
                    problem = kind.problem(example[key], size)
                    raise DataError(f"The field {key!r} cannot be shrunk as {type(kind).__name__}: {problem}.")
            elif size in (shape[:2], shape[-2:]) or (len(shape) > 1 and shape[-1] in (2, 3, 4)):
                raise ConfigError(
                    f"The field {key!r} seems to lie on the image, but has no kind. Give jaxinput.convert one, as in "
                    f"fields={{{key!r}: fields.Dense()}}: LabelMap, Dense or Points to shrink it, or Plain to leave it."
                )


def shrinking_advice(source: Source, output_side: int) -> str:
    """A sentence, if shrinking would at least halve the pixels and still leave room to zoom in by two."""
    max_side = max(2 * output_side, 512)
    sides = Source.select(source, spread(range(len(source)), _SAMPLED))._scan(image_size, (0, 0))
    before = sum(height * width for height, width in sides)
    after = sum(height * width * min(max_side / max(height, width, 1), 1) ** 2 for height, width in sides)
    if before <= 2 * after:
        return ""
    return f" `jaxinput convert --max-side {max_side}` would leave {after / before:.0%} of the pixels to decode."


def with_original_annotations(example: Example) -> Example:
    """The example's annotations in the pixels that its image had before it was shrunk. The image stays."""
    if SHRUNK not in example:
        return example
    size = image_size(example)
    return resized_annotations(example, size, original_size(example, size), {})


def resized_annotations(example: Example, size: Size, new_size: Size, kinds: Mapping[str, Kind]) -> Example:
    """Nothing is clipped or dropped. Maps are resampled by nearest neighbour, and only when they are used."""
    result, resize = dict(example), Resize(size, new_size, "nearest")
    if "boxes" in example:
        corners = np.asarray(example["boxes"], np.float64).reshape(-1, 2, 2)  # As points, they are not rounded.
        result["boxes"] = resize.points(corners)[0].reshape(-1, 4)
    if "areas" in example:
        result["areas"] = (np.asarray(example["areas"]) * np.divide(new_size, size).prod()).astype(np.float32)
    if isinstance(example.get("masks"), list | tuple | np.ndarray):  # Not those that a transform has taken up.
        result["masks"] = [resized_mask(mask, size, new_size) for mask in example["masks"]]
    for key, kind in {**STANDARD, **kinds}.items():
        if key not in example or not _fits(kind, shape_of(example[key]), size):
            continue
        if isinstance(kind, Points):
            result[key] = np.array(example[key], np.float32)
            result[key][..., :2] = resize.points(result[key][..., :2].astype(np.float64))[0]
        else:
            result[key] = _resized_map(example[key], resize)
    return result


def _fits(kind: Kind, shape: tuple[int, ...], size: Size) -> bool:
    if isinstance(kind, Points):
        return shape[-1:] in ((2,), (3,))
    return isinstance(kind, LabelMap | Dense) and shape[:2] == size


def _resized_map(values: Any, resize: Resize) -> Any:
    def load() -> np.ndarray:
        return np.asarray(resize.picture(DeferredMap(np.asarray(values), 0, nearest=True)))

    return StoredMap(resize.output, load) if isinstance(values, StoredMap) else load()


def _resized_image(image: Any, orientation: int, size: Size, new_size: Size) -> np.ndarray:
    """Upright. A JPEG is decoded at a reduced size, whose last row and column may reach past the picture."""
    if isinstance(image, bytes | bytearray | memoryview):
        size, new_size = (size[::-1], new_size[::-1]) if orientation > 4 else (size, new_size)
        pixels = codecs.decode(bytes(image), min_size=new_size)
    else:
        pixels, orientation = np.asarray(image), 1
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise DataError(f"The image is {pixels.dtype} {list(pixels.shape)}. Only uint8 RGB is shrunk to a JPEG.")
    factor = next(each for each in (1, 2, 4, 8) if pixels.shape[:2] == (-(-size[0] // each), -(-size[1] // each)))
    window = (0, 0, size[1] / factor, size[0] / factor)
    resized = Image.fromarray(pixels).resize(new_size[::-1], Image.Resampling.BICUBIC, window)
    return codecs.upright(np.asarray(resized), orientation)
