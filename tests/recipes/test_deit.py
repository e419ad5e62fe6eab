"""Mixing between rows, the transforms that repaint, top-k accuracy, and a recipe on one image."""

import io

import jax
import numpy as np
import pytest
from PIL import Image

import jaxinput
from jaxinput import ConfigError, DataError, Loader, recipes
from jaxinput import transforms as t
from jaxinput.evaluation import ClassificationEvaluator
from jaxinput.ops.augment import timm
from tests.promises import assert_same
from tests.transforms.scenes import FIELDS, SCENES, assert_on_objects, rows_of

FLAT = [{"image": np.full((40, 50, 3), 15 * label, np.uint8), "label": label} for label in range(13)]
LEVELS = {"mean_rgb": 0, "stddev_rgb": 1}


@pytest.mark.parametrize("microbatches", [None, 2])
def test_soft_labels_give_each_image_its_share_of_the_pixels(microbatches):
    recipe = recipes.DeiT(image_size=32, num_classes=13, label_smoothing=0, erase_probability=0, **LEVELS)
    loader = Loader(FLAT, recipe.remove("rand_augment"), global_batch_size=16, num_epochs=1, microbatches=microbatches)
    assert_same(loader.batch_at(0), loader.batch_at(0, local=True))
    batch = {key: np.reshape(np.asarray(value), (16, -1)) for key, value in loader.batch_at(0).items()}
    np.testing.assert_allclose(batch["images"].mean(axis=1), batch["soft_labels"] @ (15 * np.arange(13)), atol=0.03)
    np.testing.assert_allclose(batch["soft_labels"].sum(axis=1), batch["valid"][:, 0], atol=1e-6)
    labels, shares = batch["labels"][:, 0], batch["mix_shares"][:, 0]
    np.testing.assert_allclose(batch["soft_labels"][range(3, 13), labels[12:2:-1]], shares[3:13], atol=1e-6)
    assert not shares[:3].any()  # Their partners are padding.
    assert 0 < batch["mix_boxes"].any(axis=1).sum() < 10


def test_deit_is_the_same_when_compact_and_laid_out(shapes):
    source = [{"image": example["image"], "label": 1} for example in shapes]
    settings = {"data": source, "global_batch_size": 16, "image_size": 32, "erase_probability": 0.5}
    compact = jaxinput.load("deit", compact=True, layout="NCHW", **settings)
    images = jax.jit(compact.finish)(compact.batch_at(0))["images"].transpose(0, 2, 3, 1)
    np.testing.assert_allclose(images, jaxinput.load("deit", **settings).batch_at(0)["images"], atol=0.01)


def test_mixing_that_cannot_work_is_refused():
    for recipe, words in [
        (recipes.DeiT().remove("draw_mix"), "needs draws"),
        (recipes.DeiT(layout="NCHW").remove("mix_rows").insert(t.MixRows(), modes="train"), 'before="layout"'),
        (recipes.DeiT().insert(t.RandomFlip(), modes="train"), "comes after"),
        (recipes.DeiT(num_classes=5), "num_classes=13"),
    ]:
        source = type("Named", (list,), {"class_names": dict(enumerate("abcdefghijklm"))})(FLAT)
        with pytest.raises(ConfigError, match=words):
            Loader(source, recipe, global_batch_size=8)


def test_every_field_follows_the_moves_of_rand_augment(monkeypatch):
    monkeypatch.setattr(timm, "NAMES", tuple(timm.MOVES))
    recipe = recipes.RetinaNet(image_size=128, fields=FIELDS, keep=["boxes", "classes", "masks"])
    recipe = recipe.insert(t.TimmRandAugment(probability=1, magnitude=6), before="flip")
    rows = rows_of(Loader(SCENES, recipe, global_batch_size=8).batch_at(0, local=True))
    assert sum(assert_on_objects(row, tight=False) for row in rows) > 12


@pytest.mark.parametrize("kind", [t.GaussianBlur, t.RandomGrayscale, t.RandomSolarize, t.RandomErasing])
def test_repainting_leaves_padding_and_its_input_alone_and_stays_compact(kind):
    image = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    image.flags.writeable = False
    steps = [t.Decode(), t.ColorJitter(), t.Pad(image_size=16, fill=200), kind(probability=0.5), t.Normalize()]
    for transforms in (steps, steps[:1] + steps[2:]):
        plain, compact = (
            Loader([{"image": image}], transforms, global_batch_size=16, compact=c) for c in (False, True)
        )
        images = plain.batch_at(0, local=True)["images"]
        np.testing.assert_allclose(compact.finish(compact.batch_at(0, local=True))["images"], images, atol=1e-5)
        assert len(np.unique(images[:, 9:].reshape(-1, 3), axis=0)) == 1
    assert len(np.unique(images, axis=0)) > 1
    assert np.shape(kind(probability=1).random_map({"image": image[:1, :1]}, np.random.default_rng(0))["image"]) == (
        1,
        1,
        3,
    )


def test_erasing_after_normalize_gives_zeros_or_standard_noise():
    example = t.Normalize(mean_rgb=128, stddev_rgb=30).map({"image": np.zeros((200, 200, 3), np.uint8)})
    for fill, deviation in ((None, 0), ("noise", 1)):
        erase = t.RandomErasing(probability=1, fill=fill, area_range=(0.3, 0.3))
        pixels = np.asarray(erase.random_map(example, np.random.default_rng(0))["image"])
        patch = pixels[(pixels > -4.2).any(axis=2)]
        assert len(patch) == pytest.approx(12_000, rel=0.02)
        np.testing.assert_allclose([*np.cov(patch.T), patch.mean(axis=0)], deviation * np.eye(4, 3), atol=0.04)


def test_top_k():
    loader = Loader(FLAT[:5], recipes.Classification(image_size=8), global_batch_size=8, mode="eval")
    logits, evaluator = np.zeros((8, 6), np.float32), ClassificationEvaluator(loader, top_k=(1, 2, 6))
    logits[2, 2], logits[3, [3, 5]], logits[4, [4, 0]] = 1, (1, 2), (1, np.nan)
    with pytest.raises(DataError, match=r"record 4.*logits have 4 classes"):
        evaluator.add(loader.batch_at(0), logits[:, :4])
    evaluator.add(loader.batch_at(0), logits)
    assert evaluator.scores() == {"top1": 0.4, "top2": 0.8, "top6": 0.8, "mean_class_accuracy": 0.4}


@pytest.mark.parametrize("mode", ["eval", "predict"])
@pytest.mark.parametrize(
    "preset", ["classification_any_size", "deit", "retinanet", "ssd_tpu", "mask_rcnn_short_long", "panoptic", "dino"]
)
def test_a_recipe_on_one_example_gives_the_loaders_batch(preset, mode, shapes):
    mode = "predict" if preset.startswith("mask_rcnn") else mode  # Its evaluation samples anchors.
    example, sharding = {**shapes[0], "label": 2}, jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    loader = jaxinput.load(preset, data=[example], global_batch_size=1, mode=mode, sharding=sharding)
    expected = {
        key: value for key, value in loader.batch_at(0, local=True).items() if key not in ("index", "source_ids")
    }
    assert_same(loader.recipe.apply(example, mode=mode), expected)


def test_an_image_may_come_in_any_form_and_is_turned_upright(tmp_path):
    upright, exif, path = SCENES[0]["image"], Image.Exif(), tmp_path / "turned.png"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path, exif=exif)
    recipe = recipes.Classification(image_size=32)
    for image in (path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes())), {"image": path}):
        assert_same(recipe.apply(image), recipe.apply(upright))
    for image in (tmp_path / "missing.png", b"junk", np.zeros((3, 8, 8)), Image.new("I;16", (4, 4))):
        with pytest.raises(DataError):
            recipe.apply(image)
