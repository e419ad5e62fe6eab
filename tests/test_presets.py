"""Every preset keeps the same promises, at its own size."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxinput
from jaxinput import recipes
from jaxinput.config import resolve
from jaxinput.config_files import presets
from tests.parity.drawn_objects import with_points
from tests.promises import check_promises
from tests.release.pins import with_text_and_depth

#: A preset of each recipe also runs in worker processes, which take seconds to start.
WITH_WORKERS = {"efficientdet_d0", "retinanet_weights", "ssd_tpu", "mask_rcnn_short_long"}
WITH_WORKERS |= {"classification_any_size", "video_clips", "gansynth_low_res", "panoptic", "clip", "dino"}
WITH_WORKERS |= {"yolo_pose"}


def data_for(recipe, shapes):
    rng = np.random.default_rng(0)
    if isinstance(recipe, recipes.Classification):
        return [{"image": example["image"], "label": int(example["classes"][0])} for example in shapes]
    if isinstance(recipe, recipes.ImageText) or getattr(recipe, "task", None) == "depth":
        return [with_text_and_depth(example) for example in shapes]
    if isinstance(recipe, recipes.VideoClips):
        return [{"video": rng.integers(0, 256, (4, 128, 171, 3), np.uint8), "label": label} for label in range(5)]
    if isinstance(recipe, recipes.Spectrogram):
        return [{"audio": rng.uniform(-1, 1, 64_000), "sample_rate": 16_000, "label": 60} for _ in range(5)]
    if isinstance(recipe, recipes.Detection) and {"keypoints", "quads"} & set(recipe.keep):
        return with_points(shapes)
    return shapes


@pytest.mark.parametrize("name", presets())
def test_a_preset_keeps_the_promises(name, shapes):
    data = data_for(resolve(name, {}).recipe, shapes)
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:3]), ("data",)), PartitionSpec("data"))

    def make_loader(**options):
        return jaxinput.load(name, data=data, global_batch_size=3, sharding=sharding, **options)

    assert len(check_promises(make_loader, steps=2, workers=name in WITH_WORKERS)) == 2


@pytest.mark.parametrize(
    ("name", "size", "max_level", "anchor_scale"),
    [
        *((f"d{n}", size, 7, 4) for n, size in enumerate([512, 640, 768, 896, 1024, 1280, 1280])),
        ("d7", 1536, 7, 5),
        ("d7x", 1536, 8, 4),
        *((f"lite{n}", size, 7, 3) for n, size in [(0, 320), (1, 384), (2, 448), ("3x", 640)]),
        ("lite3", 512, 7, 4),
        ("lite4", 640, 7, 4),
    ],
)
def test_efficientdet_presets_are_the_published_ones(name, size, max_level, anchor_scale):
    tone = {"mean_rgb": 127, "stddev_rgb": 128} if name.startswith("lite") else {}
    expected = recipes.EfficientDet(image_size=size, max_level=max_level, anchor_scale=anchor_scale, **tone)
    assert resolve(f"efficientdet-{name}", {}).recipe == expected
