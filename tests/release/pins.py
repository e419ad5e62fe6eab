"""Streams whose batches no release may change. As a program, it records those that `pins.json` lacks.

The pictures in `shapes/` were drawn by `write_shapes`, and are stored because JPEG encoders differ.
"""

import hashlib
import json
from pathlib import Path

import jax
import numpy as np

import jaxinput
from jaxinput import recipes
from jaxinput.config import resolve
from jaxinput.config_files import presets
from jaxinput.source import image_size
from tests.parity.drawn_objects import with_points

FOLDER = Path(__file__).parent
PINS = FOLDER / "pins.json"
STEP = 3


def inserted(*names, **place):
    return {"image_size": 128, "insert": [{"transform": name, "modes": "train", **place} for name in names]}


SOFT = {"SoftLabels": {"num_classes": 4}}
STREAMS = {
    **{name: (name, {}) for name in presets()},
    **{f"{name} eval": (name, {"mode": "eval"}) for name in presets() if not name.startswith("efficientdet")},
    "efficientdet_d0 eval": ("efficientdet_d0", {"mode": "eval"}),
    "masks": ("efficientdet_d0", {"image_size": 128, "include_mask": True, "autoaugment_policy": "v1"}),
    "randaug": ("efficientdet_d0", {"image_size": 128, "autoaugment_policy": "randaug", "grid_mask": True}),
    "mosaic": ("mask_rcnn", inserted("Mosaic", after="resize")),
    "copy-paste": ("efficientdet_d0", inserted("CopyPaste", after="resize")),
    "blends": ("classification_imagenet", inserted(SOFT, "MixUp", "CutMix")),
}


def with_text_and_depth(example):
    depth = np.indices(image_size(example)).sum(axis=0).astype(np.uint16)
    return {"image": example["image"], "text": [f"shape {each}" for each in example["classes"]], "depth": depth}


def make_loader(name):
    preset, settings = STREAMS[name]
    recipe, source = resolve(preset, {}).recipe, jaxinput.open_source(FOLDER / "shapes/annotations.json")
    rng = np.random.default_rng(0)
    if isinstance(recipe, recipes.Classification):
        source = [{"image": example["image"], "label": int(example["classes"][0])} for example in source]
    elif isinstance(recipe, recipes.ImageText) or getattr(recipe, "task", None) == "depth":
        source = [with_text_and_depth(example) for example in source]
    elif isinstance(recipe, recipes.VideoClips):
        source = [{"video": (rng.random((2, 120, 130, 3)) * 256).astype(np.uint8), "label": n} for n in range(8)]
    elif isinstance(recipe, recipes.Spectrogram):
        source = [{"audio": rng.random(64_000) - 0.5, "sample_rate": 16_000, "label": 60 + n} for n in range(8)]
    elif {"keypoints", "quads"} & set(recipe.keep):
        source = with_points(source)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("data",)), jax.P("data"))
    return jaxinput.load(preset, data=source, global_batch_size=2, seed=11, sharding=sharding, **settings)


def summary(value):
    """Whole numbers by digest. Others by a randomly weighted mean, since rounding may differ between processors."""
    form = f"{value.dtype}{list(value.shape)}"
    if value.dtype.kind in "iub" or not value.size:
        return [form, hashlib.sha256(value.tobytes()).hexdigest()[:12]]
    flat = value.astype(np.float32).ravel()
    weights = np.resize(np.random.default_rng(0).random(10_007).astype(np.float32) - 0.5, flat.size)
    return [form, round(float((flat * weights).sum(dtype=np.float64) / np.linalg.norm(flat.astype(float)).clip(1)), 6)]


if __name__ == "__main__":
    pins = json.loads(PINS.read_text()) if PINS.exists() else {}
    for name in STREAMS.keys() - pins.keys():
        loader = make_loader(name)
        with iter(loader) as batches:
            state = {**batches.get_state(), "step": STEP}
        batch = loader.batch_at(STEP, local=True)
        pins[name] = {"state": state, "batch": {key: summary(value) for key, value in batch.items()}}
    PINS.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(pins[name])}' for name in sorted(pins)) + "\n}\n")
