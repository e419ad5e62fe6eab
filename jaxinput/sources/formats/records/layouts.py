"""Which tf.Example keys mean what, and the example that a record then gives."""

import base64
import binascii
import contextlib
import difflib
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinput.errors import MAX_INSTANCES, MAX_RECORD_BYTES, ConfigError, DataError
from jaxinput.example import Example
from jaxinput.ops import boxes, codecs
from jaxinput.sources import orientation
from jaxinput.sources.formats.records import packed_fields
from jaxinput.sources.formats.records.tf_example import BYTES, FLOATS, INTEGERS, Features

#: An image's upright height and width, and the orientation that makes it so, or `_UNENCODED`.
Geometry = Sequence[int]
_UNENCODED = 0

CORNERS = ("ymin", "xmin", "ymax", "xmax")
_OBJECTS = ("objects", "panoptic_objects")
# For each role, the keys that may play it. The first is the one of the TensorFlow Object Detection API, or of
# its ImageNet converter; the others are those of TFDS, Magenta, TFRecorder and TensorFlow's tutorial.
KEYS = {
    "image": ("image/encoded", "image", "image_raw"),
    "id": ("image/source_id", "image/id", "note_str", "id"),
    "file_name": ("image/filename", "file_name", "image_name"),
    "height": ("image/height", "image_height", "height"),
    "width": ("image/width", "image_width", "width"),
    **{corner: (f"image/object/bbox/{corner}",) for corner in CORNERS},
    "boxes": tuple(f"{name}/bbox" for name in _OBJECTS),
    "classes": ("image/object/class/label", *(f"{name}/label" for name in _OBJECTS)),
    "class_text": ("image/object/class/text",),
    "is_crowd": ("image/object/is_crowd", *(f"{name}/is_crowd" for name in _OBJECTS)),
    "areas": ("image/object/area", *(f"{name}/area" for name in _OBJECTS)),
    "masks": ("image/object/mask", "objects/segmentation"),
    "label": ("image/class/label", "label", "pitch"),
    "label_text": ("image/class/text", "image/class/synset"),
    "audio": ("audio",),
    "sample_rate": ("sample_rate",),
}
#: The keys of a converted dataset that the table lacks.
CONVERTED_KEYS = {
    "orientation": "jaxinput/orientation",
    "masks": "jaxinput/masks",
    "packed": "jaxinput/fields",
    "exact_id": "jaxinput/id",
}
#: The roles that only TFDS's `features.json` assigns, and the field that each is decoded into.
DECODED_ROLES = {"video_frames": "video", "label_image": "label_map"}
#: As the key of `classes`: the objects' classes are their `class_text`, or are all the same.
BY_TEXT, ONE_CLASS = "(class_text)", "(one class)"
_NSYNTH_SAMPLE_RATE = 16_000


class BoxForm(NamedTuple):
    """How the four numbers of a box are stored."""

    order: str = "yxyx"
    in_pixels: bool = False
    #: Whether y counts from the bottom edge.
    upside_down: bool = False

    def fractions(self, stored: np.ndarray, height: int, width: int) -> np.ndarray:
        """float32 (ymin, xmin, ymax, xmax)."""
        corners = stored if self.order == "yxyx" else stored[:, [1, 0, 3, 2]]
        if self.order == "xywh":
            corners = np.hstack([corners[:, :2], corners[:, :2] + corners[:, 2:]])
        if self.in_pixels:
            corners = (corners / np.array([height, width, height, width], np.float64)).astype(np.float32)
        if self.upside_down:
            corners = np.stack([1 - corners[:, 2], corners[:, 1], 1 - corners[:, 0], corners[:, 3]], axis=1)
        return corners


def text_id(text: str) -> int:
    """The number that stands for a class which the records only spell out."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def checked_keys(keys: Mapping[str, str | None] | None) -> dict[str, str | None]:
    """The user's `keys=`, as a dict."""
    if keys is not None and not (
        isinstance(keys, Mapping)
        and all(isinstance(name, str) and isinstance(key, str | None) for name, key in keys.items())
    ):
        raise ConfigError(f"keys must map names to record keys, as in {{'image': 'jpeg'}}, not be {keys!r}.")
    return dict(keys or {})


def choose_keys(sample: Features, given: Mapping[str, str | None]) -> dict[str, str]:
    """Each role's key, judged from a sample record. `given` overrides, and None turns a role off."""
    for name, key in given.items():
        if key is not None and key not in sample and name in ("image", "audio"):
            close = difflib.get_close_matches(key, list(sample), n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"They have: {', '.join(sample)}."
            raise ConfigError(f"keys maps {name!r} to {key!r}, which the records lack. {advice}")
    keys = {role: next((key for key in options if key in sample), options[0]) for role, options in KEYS.items()}
    wanted = {"image": BYTES, "audio": FLOATS, "label": INTEGERS}
    for role, kind in wanted.items():
        if sample.kind(keys[role]) != kind and (role != "label" or keys[role] in sample):
            del keys[role]
    if keys["boxes"] in sample or given.get("boxes"):
        keys = {role: key for role, key in keys.items() if role not in CORNERS}
    else:
        del keys["boxes"]
    keys = {role: key for role, key in {**keys, **given}.items() if key is not None}
    if not keys.keys() & {"image", "audio", "video_frames"}:
        return {}
    has_boxes = keys.get("boxes", keys.get("ymin", "")) in sample
    is_labelled = sample.kind(keys.get("label", "")) and "classes" not in given
    if keys.get("classes", "") not in sample and not given.get("classes") and not is_labelled:
        if keys.get("class_text", "") in sample:
            keys["classes"] = BY_TEXT
        elif any(given.get(role) for role in ("boxes", *CORNERS)) or ("classes" in given and has_boxes):
            keys["classes"] = ONE_CLASS
    return keys


class Layout:
    """Turns a record's features into an example, with class ids as they are stored.

    With no `keys`, the records hold no image or sound that we know of, and every feature is given as stored.
    """

    def __init__(
        self,
        keys: Mapping[str, str],
        exif: str = "auto",
        sample_rate: int | None = None,
        box_form: BoxForm | None = None,
    ) -> None:
        self.keys, self.exif, self.sample_rate, self.box_form = dict(keys), exif, sample_rate, box_form or BoxForm()
        self._extras = {name: key for name, key in keys.items() if name not in {*KEYS, *CONVERTED_KEYS, *DECODED_ROLES}}

    def read(
        self, features: Features, geometry: Geometry | None = None, *, decode: bool = True
    ) -> tuple[Example, Geometry | None]:
        """The example, and its image's geometry, which need not be found again if it is passed in.

        Without `decode`, a video and a label map are None.
        """
        keys = self.keys
        if not keys:
            return {key: features.as_stored(key) for key in features}, None
        example = {name: _extra(features, key) for name, key in self._extras.items()}
        if "packed" in keys:
            example.update(packed_fields.unpack(features.one(keys["packed"], BYTES)))
        if "audio" in keys:
            example.update(self._sound(features))
        if "image" in keys and ("packed" not in keys or keys["image"] in features):
            example["image"], geometry = self._image(features, geometry)
            if geometry[2] > 1:
                example["orientation"] = geometry[2]
        elif isinstance(example.get("image"), np.ndarray) and example["image"].ndim >= 2:
            geometry = (*example["image"].shape[:2], 1)
        if "video_frames" in keys:
            example["video"] = _video(features.values(keys["video_frames"], BYTES)) if decode else None
        if "label_image" in keys and geometry is not None:
            example["label_map"] = _label_map(features.one(keys["label_image"], BYTES), geometry) if decode else None
        labels = features.values(keys.get("label"), INTEGERS)
        if geometry is not None:
            self._add_instances(example, features, geometry, labelled=len(labels) == 1)
        # A detection record may list several classes for the whole image, which is no label.
        if len(labels) == 1 or (labels and "boxes" not in example):
            example["label"] = features.one(keys["label"], INTEGERS)
        return example, geometry

    def identify(self, features: Features) -> int | str | None:
        """The record's id, or else its file name."""
        if exact := features.one(self.keys.get("exact_id"), BYTES):
            return packed_fields.unpack_id(exact)
        for key in filter(None, (self.keys.get("id"), self.keys.get("file_name"))):
            kind = features.kind(key)
            values = features.values(key, kind) if kind in (BYTES, INTEGERS) else ()
            if len(values) == 1 and values[0] != b"":
                return values[0] if kind == INTEGERS else values[0].decode(errors="surrogateescape")
        return None

    def texts(self, features: Features, role: str) -> list[str]:
        """The class names that the record spells out under `role`."""
        key = self.keys.get(role)
        spelt = features.values(key, BYTES) if key and features.kind(key) == BYTES else ()
        return [text.decode(errors="replace") for text in spelt]

    def _image(self, features: Features, geometry: Geometry | None) -> tuple[bytes | np.ndarray, Geometry]:
        keys = self.keys
        data = features.one(keys["image"], BYTES)
        if data is None:
            raise DataError(f"The record has no {keys['image']!r}. Its keys are: {', '.join(features)}.")
        if geometry is not None and geometry[2] != _UNENCODED:
            return data, geometry
        height, width = (self._number(features, role) for role in ("height", "width"))
        if "orientation" in keys:
            turn = self._number(features, "orientation") or 1
            return data, (*codecs.image_size(data, orientation=turn), turn)
        try:
            turn, size = orientation.orient(data, exif=self.exif, loose=False, annotated=(height, width))
        except DataError:
            if (pixels := _raw_pixels(data, height, width)) is None:
                raise
            return pixels, (height, width, _UNENCODED)
        return data, (*size, turn)

    def _number(self, features: Features, role: str) -> int:
        key = self.keys.get(role)
        return (features.one(key, INTEGERS) or 0) if key and features.kind(key) == INTEGERS else 0

    def _sound(self, features: Features) -> Example:
        samples = features.values(self.keys["audio"], FLOATS)
        if not samples:
            raise DataError(f"The record has no samples in {self.keys['audio']!r}.")
        is_nsynth = self.keys.get("label") == "pitch"
        rate = self.sample_rate or self._number(features, "sample_rate") or is_nsynth * _NSYNTH_SAMPLE_RATE
        return {"audio": np.array(samples, np.float32), **({"sample_rate": rate} if rate > 0 else {})}

    def _add_instances(self, example: Example, features: Features, geometry: Geometry, labelled: bool) -> None:
        keys = self.keys
        classes = self._classes(features)
        count = len(classes)
        if labelled and not count:  # ImageNet's converter also writes boxes without classes, as cropping hints.
            return
        if count > MAX_INSTANCES:
            raise DataError(f"The record has {count:,} objects, past the limit of {MAX_INSTANCES:,}.")
        if "boxes" in keys:
            fractions = np.array(self._column(features, "boxes", FLOATS, count, 4), np.float32).reshape(count, 4)
        else:
            columns = [self._column(features, corner, FLOATS, count) for corner in CORNERS]
            fractions = np.array(list(zip(*columns, strict=True)), np.float32).reshape(count, 4)
        if not count and keys.get("classes", "") not in features and keys.get("classes") not in (BY_TEXT, ONE_CLASS):
            return
        example["boxes"] = boxes.to_pixels(
            self.box_form.fractions(fractions, geometry[0], geometry[1]), geometry[0], geometry[1]
        )
        example["classes"] = classes[:] if count else []
        if crowds := self._column(features, "is_crowd", INTEGERS, count, optional=True):
            example["is_crowd"] = np.array(crowds, np.bool_)
        kind = INTEGERS if "areas" in keys and features.kind(keys["areas"]) == INTEGERS else FLOATS
        if areas := self._column(features, "areas", kind, count, optional=True):
            example["areas"] = np.array(areas, np.float32)
        if masks := self._column(features, "masks", BYTES, count, optional=True):
            example["masks"] = [mask or None for mask in masks]

    def _classes(self, features: Features) -> Sequence[int]:
        key = self.keys.get("classes")
        if key == BY_TEXT:
            return [text_id(text) for text in self.texts(features, "class_text")]
        if key == ONE_CLASS:
            each = 4 if "boxes" in self.keys else 1
            return [1] * (len(features.values(self.keys.get("boxes", self.keys.get("ymin")), FLOATS)) // each)
        return features.values(key, INTEGERS)

    def _column(
        self, features: Features, role: str, kind: str, count: int, each: int = 1, optional: bool = False
    ) -> Sequence[Any]:
        values = features.values(self.keys.get(role), kind)
        if len(values) != count * each and (values or not optional):
            raise DataError(
                f"{self.keys.get(role, role)!r} has {len(values)} values, but {self.keys.get('classes')!r} "
                f"has {count}. Every object needs a class and a box; fix the writer, or see keys=."
            )
        return values[:] if values else []


def _video(frames: Sequence[bytes]) -> np.ndarray:
    if not frames:
        raise DataError("The video has no frames.")
    size = codecs.image_size(frames[0])
    if len(frames) * math.prod(size) * 3 > MAX_RECORD_BYTES:
        raise DataError(
            f"The video's {len(frames):,} frames are past the limit of {MAX_RECORD_BYTES:,} bytes. Cut it up."
        )
    video = np.empty((len(frames), *size, 3), np.uint8)
    for number, frame in enumerate(frames):
        if codecs.image_size(frame) != size:
            raise DataError(f"Frame {number} of the video has another size than the first.")
        video[number] = codecs.decode(frame)
    return video


def _label_map(data: bytes | None, geometry: Geometry) -> np.ndarray:
    values = codecs.decode_values(data or b"")
    if values.shape != tuple(geometry[:2]):
        raise DataError(f"The label map has the size {values.shape}, but its image has {tuple(geometry[:2])}.")
    return values


def _extra(features: Features, key: str) -> Any:
    value = features.as_stored(key)
    if key.startswith(("image/object/", *(f"{name}/" for name in _OBJECTS))):
        return value
    return value[0] if len(value) == 1 else value


def _raw_pixels(data: bytes, height: int, width: int) -> np.ndarray | None:
    """RGB from unencoded 8-bit pixels, plain or in base64, if the bytes are as many as the size calls for."""
    if height < 1 or width < 1:
        return None
    codecs.check_size(height, width)
    area = height * width
    if len(data) in [4 * math.ceil(area * channels / 3) for channels in (1, 3, 4)]:
        with contextlib.suppress(binascii.Error):
            data = base64.b64decode(data, altchars=b"-_", validate=True)
    if len(data) not in (area, 3 * area, 4 * area):
        return None
    pixels = np.frombuffer(data, np.uint8).reshape(height, width, -1)
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3].copy()
