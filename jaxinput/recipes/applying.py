"""A recipe on one example, without a loader."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grain
import numpy as np
from PIL import Image, ImageOps

from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example
from jaxinput.ops import codecs
from jaxinput.transforms.access import matching
from jaxinput.transforms.base import BATCH_NAMES, Batch, BatchStep, Combine
from jaxinput.user_source import as_source

if TYPE_CHECKING:
    from jaxinput.recipes.base import Mode, Recipe


def apply(recipe: "Recipe", given: Any, mode: "Mode", seed: int) -> Batch:
    """See `Recipe.apply`."""
    example, rng = _example(given), np.random.default_rng(seed)
    source = as_source([example])
    transforms, outputs = recipe._prepared(source, mode)
    if (buckets := recipe._planned(source, mode)) is not None:
        example = {**example, **buckets.fields[max(int(buckets.assignment[0]), 0)]}
    for each in transforms:
        if isinstance(each, Combine):
            raise ConfigError(f"{each.name!r} needs further records, which only a Loader has. Remove it first.")
        if not isinstance(each, BatchStep):
            example = each.map(example) if isinstance(each, grain.transforms.Map) else each.random_map(example, rng)  # type: ignore[attr-defined]
    batch, kept = {"valid": np.ones(1, bool)}, recipe._kept(mode)
    for key, value in example.items():
        name = key if BATCH_NAMES.get(key) in example else BATCH_NAMES.get(key, key)
        if matching(outputs, (name,)) or key in kept or name in kept:
            batch[name] = _narrowed(np.asarray(value))[None]
    for each in transforms:
        batch = each.finish(batch) if isinstance(each, BatchStep) else batch
    return batch


def _example(given: Any) -> Example:
    example = dict(given) if isinstance(given, Mapping) else {"image": given}
    image = example.get("image")
    if isinstance(image, str | os.PathLike):
        try:
            image = example["image"] = Path(image).read_bytes()
        except OSError as error:
            raise DataError(f"The image cannot be read: {error.strerror}.", str(image)) from None
    if isinstance(image, bytes | bytearray | memoryview):
        example.setdefault("orientation", codecs.exif_orientation(bytes(image)))
    elif isinstance(image, Image.Image):
        if image.mode.startswith(("I", "F")):
            raise DataError(f"The Pillow image has mode {image.mode}, not 8 bits. Give the file's path or its bytes.")
        example["image"] = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    return example


def _narrowed(array: np.ndarray) -> np.ndarray:
    """In 32 bits, as a loader gives it, unless integers would wrap."""
    if array.itemsize != 8 or array.dtype.kind not in "fiu":
        return array
    narrow = array.astype(f"{array.dtype.kind}4")
    return narrow if array.dtype.kind == "f" or np.array_equal(narrow, array) else array
