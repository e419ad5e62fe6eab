"""A recipe that has been edited, or written by a user, is right or refused."""

import dataclasses

import grain
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import ConfigError, DataError, Loader, counters, recipes
from jaxinput import transforms as t
from jaxinput.evaluation import CocoEvaluator
from tests.transforms.scenes import SCENES

SMALL = recipes.EfficientDet(image_size=128, keep=["boxes", "classes"])


def first(source, recipe, **options):
    return Loader(source, recipe, global_batch_size=8, **options).batch_at(0, local=True)


def perfect_score(source, recipe):
    loader = Loader(source, recipe, global_batch_size=8, mode="eval")
    evaluator = CocoEvaluator(loader)
    for step in range(loader.num_steps):
        batch = loader.batch_at(step, local=True)
        classes = batch["classes"].reshape(8, -1)
        evaluator.add(batch, batch["boxes"], np.ones(classes.shape), classes)
    return evaluator.scores()["AP"]


def with_step(step, **place):
    return SMALL.insert(step, modes=["eval", "predict"], **place or {"before": "resize"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Boxes(recipes.Recipe):
    """Written with the hooks' older names."""

    last_output: str = "source_ids"

    def _transforms(self, mode):
        return [t.Decode(), t.CleanBoxes(), t.ScaleJitter(image_size=96), t.Pad(image_size=96), t.PadInstances()]

    def _outputs(self, mode):
        return ("images", "boxes", "classes", self.last_output)


def pad_right(example):
    return {**example, "image": np.pad(example["image"], ((0, 0), (0, 9), (0, 0)))}


def as_xyxy(example):
    return {**example, "boxes": example["boxes"][:, [1, 0, 3, 2]]}


@pytest.mark.parametrize(
    "recipe",
    [
        with_step(t.LimitSize(max_side=64)),
        with_step(t.RandomFlip(vertical=True)),
        with_step(t.RandomQuarterTurn()),
        with_step(pad_right),
        with_step(t.Apply(lambda image: image // 2, key="image")),
        with_step(t.Apply(lambda image: image.transpose(2, 0, 1), key="image"), after="cast"),
        SMALL.replace("resize", t.Squeeze(image_size=128)),
        SMALL.replace("resize", t.Letterbox(image_size=128)),
        recipes.SSD().insert(t.Letterbox(image_size=200), before="resize"),
        Boxes(),
        [t.Decode(), t.CleanBoxes(), t.Letterbox(image_size=64), t.PadInstances()],
    ],
)
def test_a_perfect_model_scores_full_marks(shapes, recipe):
    assert perfect_score(shapes, recipe) > 0.99


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (lambda e: {**e, "image": e["image"][::2, ::2], "boxes": e["boxes"] / 2}, "size.*Geometric"),
        (
            lambda e: {**e, "image": np.pad(e["image"], ((9, 9), (0, 0), (0, 0))), "boxes": e["boxes"] + (9, 0, 9, 0)},
            "Geometric",
        ),
        (as_xyxy, "moved boxes.*Geometric"),
        (lambda e: {**e, "classes": e["classes"] % 3 + 1}, "map_classes"),
        (t.Mosaic(), "mixed in other images"),
    ],
)
def test_what_has_no_way_back_is_not_scored(shapes, step, advice):
    with pytest.raises(ConfigError, match=advice):
        perfect_score(shapes, with_step(step))


def test_a_change_of_format_after_the_padding_keeps_the_way_back(shapes):
    loader = Loader(shapes, Boxes().insert(as_xyxy), global_batch_size=8, mode="eval")
    batch = loader.batch_at(0)
    assert_allclose(
        loader.to_original(batch, np.asarray(batch["boxes"])[..., [1, 0, 3, 2]])[0, 0], shapes[0]["boxes"][0], atol=0.01
    )


def test_scales_and_sizes_derive_from_all_the_resizes():
    once, twice = (
        first(SCENES, each, mode="eval")
        for each in (
            recipes.RetinaNet(image_size=128),
            recipes.RetinaNet(image_size=128).insert(t.LimitSize(max_side=64), before="resize"),
        )
    )
    assert_allclose(twice["image_scales"], once["image_scales"], rtol=0.01)
    assert_array_equal(twice["image_info"][:, 3:], once["image_info"][:, 3:])
    assert_allclose(twice["groundtruth_data"], once["groundtruth_data"], atol=1.5)


@pytest.mark.parametrize("modes", ["eval", "predict"])
@pytest.mark.parametrize("resize", [t.Letterbox(image_size=128), t.ScaleJitter(image_size=128, jitter_max=2)])
def test_original_boxes_refuses_what_it_cannot_undo(resize, modes):
    recipe = SMALL.replace("resize", resize, modes=modes)
    batch = first(SCENES, recipe, mode="eval")
    with pytest.raises(ConfigError, match=r"resize.*to_original"):
        recipe.original_boxes(batch["boxes"], batch)


def test_a_training_batch_is_traced_to_its_step():
    loader = Loader(SCENES * 4, SMALL, global_batch_size=8)
    early, _ = loader.batch_at(3), loader.batch_at(4)
    other = Loader(SCENES * 4, SMALL, global_batch_size=8)
    assert_array_equal(loader.to_original(early, early["boxes"]), other.to_original(early, early["boxes"], step=3))
    for step in (None, 4):
        with pytest.raises(ConfigError, match="step="):
            other.to_original(early, early["boxes"], step=step)
    with pytest.raises(ConfigError, match=r"\[8, \.\.\., 4\]"):
        loader.to_original(early, np.zeros((4, 4)))


@pytest.mark.parametrize("mode", ["train", "eval", "predict"])
@pytest.mark.parametrize("recipe", [SMALL, recipes.MaskRCNN(image_size=128), Boxes()])
def test_geometry_after_the_targets_is_refused_with_a_place_that_works(recipe, mode):
    with pytest.raises(ConfigError, match=r'RandomFlip.*comes after.*before="resize"'):
        Loader(SCENES, recipe.insert(t.RandomFlip()), global_batch_size=8, mode=mode)
    assert first(SCENES, recipe.insert(t.RandomFlip(), before="resize"), mode=mode)["valid"].all()


def test_geometry_after_the_targets_is_refused_in_a_grain_chain():
    steps = [*SMALL.transforms("eval")[:6], t.RandomFlip(probability=1)]
    with pytest.raises(ConfigError, match="'label_anchors' cannot follow"):
        grain.MapDataset.source(SCENES).seed(0).apply(steps)[0]


@pytest.mark.parametrize(
    "recipe",
    [
        SMALL.replace("label_anchors", t.LabelAnchors(anchor_scale=3, max_level=5)),
        SMALL.replace("pad", t.Pad(image_size=(256, 128))),
        SMALL.insert(t.RandomCrop(image_size=90), before="resize", modes="train"),
    ],
)
def test_boxes_are_decoded_by_the_labeller_in_the_list(recipe):
    batch, levels = first(SCENES, recipe), recipe.anchors.level_shapes
    targets = np.concatenate([batch[f"box_targets_{level}"].reshape(8, -1, 4) for level in levels], 1)
    positive = np.concatenate([batch[f"cls_targets_{level}"].reshape(8, -1) for level in levels], 1) >= 0
    apart = np.abs(recipe.decode_boxes(targets)[:, :, None] - batch["boxes"][:, None, :4]).max(axis=3).min(axis=2)
    assert apart[positive].max() < 0.01


def test_a_recipe_of_ones_own_predicts_keeps_instance_keys_and_warns_of_a_misspelt_output(caplog):
    assert first([{"image": SCENES[0]["image"]}], Boxes(), mode="predict")["valid"][0]
    tagged = [{**scene, "tag": scene["classes"] * 10} for scene in SCENES]
    batch = first(tagged, Boxes(instance_keys=["tag"], last_output="image_scale"))
    assert_array_equal(batch["tag"], np.where(batch["classes"] > 0, batch["classes"] * 10, -1))
    assert "'image_scale'. Did you mean 'image_scales'?" in caplog.text


def test_a_subclass_may_override_a_hook_by_either_name():
    class Old(recipes.EfficientDet):
        def _outputs(self, mode):
            return (*super()._outputs(mode), "boxes")

        def _buckets(self, source, mode):
            return recipes.Buckets(np.arange(len(source)) % 2, [{"_canvas": (128, 128)}, {"_canvas": (128, 256)}])

    class New(recipes.EfficientDet):
        def batch_keys(self, mode):
            return (*super().batch_keys(mode), "boxes")

        def make_buckets(self, source, mode):
            return recipes.Buckets.with_canvases(np.arange(len(source)) % 2, [128, (128, 256)])

    old, new = (
        Loader(SCENES * 2, kind(image_size=128).replace("pad", t.Pad()), global_batch_size=8) for kind in (Old, New)
    )
    assert old.element_specs == new.element_specs
    assert [(spec["images"].shape[2], "boxes" in spec) for spec in new.element_specs] == [(128, True), (256, True)]


def test_a_subclass_with_settings_of_its_own_has_the_same_transforms():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Named(recipes.EfficientDet):
        name: str = "mine"
        fields: tuple[str, ...] = ("a",)

    assert Named().transforms("train") == recipes.EfficientDet().transforms("train")


@pytest.mark.parametrize(
    ("step", "options", "warned"),
    [
        (t.ColorJitter(), {}, True),
        (lambda example, rng: example, {}, True),
        (t.ColorJitter(), {"modes": ["train", "eval"]}, False),
        (lambda example: example, {}, False),
        (t.LimitSize(), {}, False),
    ],
)
def test_evaluation_that_is_augmented_by_default_is_warned_of(step, options, warned, caplog):
    Loader(SCENES, SMALL.insert(step, before="normalize", **options), global_batch_size=8, mode="eval")
    assert ('modes="train"' in caplog.text) == warned


def test_a_batch_step_says_when_it_cannot_do_as_asked(caplog):
    Loader(SCENES, SMALL.insert(t.ToBGR(until_step=1), before="layout"), global_batch_size=8)
    assert "until_step has no effect on 'bgr'" in caplog.text
    with counters.collecting() as tally:
        for step in (t.GlobalMeans(), t.Layout(layout="NCHW"), t.Layout(name="idle")):
            step.map({"image": 0, "mean_num_positives": 0})
    assert set(tally.counts) == {"global_means_skipped", "layout_skipped"}


def test_fractions_in_place_of_pixels_are_warned_of(caplog):
    source = [
        {"image": scene["image"] / 255, "boxes": scene["boxes"] / 128, "classes": scene["classes"]} for scene in SCENES
    ]
    first(source, SMALL)
    assert "probably fractions" in caplog.text
    assert "pixels lie in 0..1" in caplog.text
    assert {"boxes_in_fractions", "pixels_in_fractions"} <= {each.kind for each in jaxinput.check(source).findings}
    caplog.clear()
    first(
        [{**each, "boxes": each["boxes"] * 128} for each in source],
        dataclasses.replace(SMALL, mean_rgb=0.5, stddev_rgb=0.2),
    )
    assert not caplog.text


@pytest.mark.parametrize(
    "name", ["tf_random_seed", "drop_remainder", "dynamic_input_shapes", "augmix_params", "num_shards"]
)
def test_the_references_settings_get_hints(name):
    with pytest.raises(ConfigError, match=f"{name}'. Use "):
        recipes.EfficientDet(**{name: 1})


def test_the_advice_for_augmix_gives_one_augmentation():
    with pytest.raises(ConfigError, match=r'before="resize", modes="train"\) on a recipe without autoaugment_policy'):
        recipes.EfficientDet(use_augmix=True, autoaugment_policy="v0")
    recipe = recipes.EfficientDet(input_rand_hflip=False).insert(t.AugMix(policy="v0"), before="resize", modes="train")
    assert [each.name for each in recipe.transforms("train") if "aug" in each.name] == ["aug_mix"]


def test_classification_without_its_resize_is_told_of_any_size():
    with pytest.raises(DataError, match="image_size=None"):
        first([{**scene, "label": 0} for scene in SCENES], recipes.Classification().remove("crop"))


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (lambda e: {**e, "classes": np.where(e["classes"] > 0, e["classes"] % 3 + 1, 0)}, "map_classes"),
        (lambda e: {**e, "image": e["image"][::2, ::2]}, "Geometric"),
    ],
)
def test_a_last_function_is_watched_too(shapes, step, advice):
    with pytest.raises(ConfigError, match=advice):
        perfect_score(shapes, Boxes().insert(step))


def test_image_info_covers_the_picture_after_its_padding_is_mirrored():
    recipe = recipes.RetinaNet(image_size=128, keep=["boxes"]).insert(
        t.RandomFlip(probability=1), after="pad", modes="eval"
    )
    batch = first(SCENES, recipe, mode="eval")
    assert (batch["boxes"][..., 2:].max(axis=1) <= batch["image_info"][:, :2] + 0.01).all()


def test_a_grain_chain_refuses_geometry_after_masks_too():
    steps = [t.Decode(masks=True), t.ImageMasks(), t.RandomFlip(probability=1)]
    with pytest.raises(ConfigError, match="'image_masks' cannot follow"):
        grain.MapDataset.source(SCENES).seed(0).apply(steps)[0]


def test_anchors_that_differ_by_mode_must_be_named():
    recipe = SMALL.replace("label_anchors", t.LabelAnchors(anchor_scale=3), modes="eval")
    with pytest.raises(ConfigError, match="different anchors"):
        recipe.decode_boxes(np.zeros((len(recipe.anchors), 4)))


def test_a_geometric_transform_may_have_a_setting_named_output_size():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Stretch(t.Geometric):
        output_size: int

        def warp(self, size, example, rng):
            return t.Warp.resize(size, (self.output_size, self.output_size))

    recipe = SMALL.replace("pad", Stretch(output_size=256))
    assert first(SCENES, recipe)["cls_targets_3"].shape[1:] == recipe.anchors.level_shapes[3] == (32, 32, 9)


def test_a_squeeze_in_place_of_the_resize_says_that_image_scales_is_gone(shapes, caplog):
    Loader(shapes, SMALL, global_batch_size=8, mode="eval")
    assert "image_scales" not in caplog.text
    Loader(shapes, SMALL.replace("resize", t.Squeeze(image_size=128)), global_batch_size=8, mode="eval")
    assert "`image_scales` is absent" in caplog.text and "to_original" in caplog.text


def test_boxes_that_may_be_pixels_or_fractions_have_no_way_back(shapes):
    loader = Loader(shapes, recipes.SSD(), global_batch_size=8, mode="eval")
    batch = loader.batch_at(0)
    np.testing.assert_allclose(loader.to_original(batch, boxes=batch["boxes"])[0, 0], shapes[0]["boxes"][0], atol=0.01)
    in_pixels = Loader(shapes, recipes.SSD().remove("ground_truth"), global_batch_size=8, mode="eval")
    with pytest.raises(ConfigError, match=r"cannot tell which.*ground_truth"):
        in_pixels.to_original(batch, boxes=in_pixels.batch_at(0)["boxes"])
