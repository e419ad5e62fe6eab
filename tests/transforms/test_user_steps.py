import dataclasses
import pickle
import random

import grain
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import ConfigError, DataError, recipes, transforms
from tests.loading.numbered import noise, numbers
from tests.promises import assert_same

RECIPE = recipes.EfficientDet(image_size=64, max_level=5, include_mask=True, max_instances_per_image=6)


def first(source, recipe, **options):
    return jaxinput.Loader(source, recipe, global_batch_size=8, **options).batch_at(0, local=True)


def names(recipe, mode="train"):
    return [step.name for step in recipe.transforms(mode)]


@pytest.mark.parametrize("name", names(RECIPE))
def test_a_step_fits_anywhere_sees_real_arrays_and_leaves_other_draws_alone(shapes, name):
    def inspect(example, rng):
        assert all(isinstance(value, np.ndarray | np.generic | bytes | list) for value in example.values())
        rng.random()
        return example

    actual, expected = first(shapes, RECIPE.insert(inspect, before=name)), first(shapes, RECIPE)
    assert_allclose(actual.pop("images"), expected.pop("images"), atol=1e-5)
    assert_same(actual, expected)


def test_grain_transforms_and_array_functions_change_the_spec(shapes):
    class Grey(grain.transforms.Map):
        def map(self, example):
            return {**example, "image": example["image"].mean(axis=-1)}

    class Coin(grain.transforms.RandomMap):
        def random_map(self, example, rng):
            return {**example, "coin": rng.integers(2), "unasked": 1}

    recipe = dataclasses.replace(RECIPE.insert(Grey()).insert(Coin()), keep=["coin"])
    recipe = recipe.insert(transforms.Apply(lambda image: image[::2].astype(np.float16), key="image"))
    spec = jaxinput.Loader(shapes, recipe, global_batch_size=8).element_spec
    assert names(recipe)[-3:] == ["Grey", "Coin", "lambda"]
    assert (spec["images"].shape, spec["images"].dtype, spec["coin"].dtype) == ((8, 32, 64), np.float16, np.int32)
    assert "unasked" not in spec


def test_edits_make_new_recipes_with_stable_names():
    doubled = RECIPE.insert(transforms.RandomFlip(), before="flip")
    assert names(doubled)[3:5] == ["flip_2", "flip"]
    assert names(doubled, "eval") == names(RECIPE, "eval")
    assert "noise" in names(RECIPE.insert(noise, modes="eval"), "eval")
    assert "noise" not in names(RECIPE.insert(noise, modes="eval"))
    assert names(RECIPE.replace("flip", noise)) == names(RECIPE)
    assert "flip" not in names(RECIPE.remove("flip"))
    assert pickle.loads(pickle.dumps(doubled)) == doubled
    with pytest.raises(ConfigError, match=r"no step 'flop'. Did you mean 'flip'"):
        RECIPE.remove("flop")


def test_a_step_can_be_turned_off_from_a_given_step():
    loader = numbers(steps=[transforms.Apply(np.negative, key="x", until_step=2)])
    assert [int(np.sign(loader.batch_at(step, local=True)["x"].sum())) for step in range(4)] == [-1, -1, 1, 1]


@pytest.mark.parametrize(
    "draw", [np.random.rand, lambda: random.random() < 1e-9, lambda: np.random.default_rng().random()]
)
def test_hidden_randomness_is_refused(draw):
    with pytest.raises(ConfigError, match="second argument `rng`"):
        next(iter(numbers(steps=[lambda example: {"y": draw()}])))


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda e: None, ConfigError, "returned NoneType"),
        (lambda e: {"y": "cat"}, DataError, "record 0: The field 'y' holds 'cat'"),
        (lambda e: {"y": b"ab\0"}, DataError, "'y' holds b'ab"),
        (lambda e: {"y": [[1], [2, 3]]}, DataError, "'y' is ragged"),
        (lambda e: {"y": 2**31 - 3 + int(e["x"])}, DataError, "record 3: .*2147483648, which would wrap"),
        (lambda e: {"y": np.zeros(1 + e["x"] // 5)}, DataError, r"record 5: .*'y' is float32 \(2,\) here.* \(1,\)"),
        (lambda e: {"y": 1 if e["x"] < 2 else 1.5}, DataError, r"record 2: .*float32 \(\) here, but int32"),
        (lambda e: {"y": 1} if e["x"] < 4 else {}, DataError, "record 4: The field 'y' is missing"),
        (lambda e: {"y": 1} if e["x"] == 4 else {}, DataError, "record 4: The field 'y' is here, but"),
    ],
)
def test_what_cannot_be_a_batch_is_refused_by_name(step, error, message):
    with pytest.raises(error, match=message):
        list(numbers(steps=[step], mode="eval"))


@pytest.mark.parametrize("seed", range(5))
def test_hidden_randomness_behind_a_coin_is_refused(seed):
    with pytest.raises(ConfigError, match="random by itself"):
        numbers(steps=[lambda e, rng: {"y": np.random.rand() if rng.random() < 0.3 else 0.0}], seed=seed).batch_at(0)


def test_a_step_that_uses_jax_computes_on_the_cpu_whatever_the_program_s_device():
    def note_device(example):
        return {**example, "device": jax.numpy.zeros(1).device.id}

    jax.config.update("jax_default_device", jax.devices()[3])  # It stands for an accelerator.
    try:
        loader = numbers(steps=[note_device], max_steps=1)
        assert note_device({})["device"] == 3
        assert not any(batch["device"].any() for batch in (*loader, loader.batch_at(0)))
    finally:
        jax.config.update("jax_default_device", None)


def test_a_step_cannot_change_the_source():
    def step(example):
        example["meta"]["counts"][0] += 1
        return {"y": example["meta"]["counts"][0]}

    source = [{"meta": {"counts": [np.zeros(1)]}}]
    assert first(source, [step])["y"].tolist() == [[1]] * 8


def test_a_field_that_the_loader_would_overwrite_is_refused():
    with pytest.raises(ConfigError, match="field 'index'"):
        first([{"index": 5}], [])


def test_an_inserted_step_does_not_vanish_with_its_neighbour():
    with pytest.raises(ConfigError, match="no step 'flip' for 'noise'"):
        dataclasses.replace(RECIPE.insert(noise, before="flip"), input_rand_hflip=False)


def test_boxes_moved_off_the_canvas_are_counted_and_can_be_cleaned(shapes):
    recipe = RECIPE.insert(transforms.Apply(lambda boxes: boxes + 999, key="boxes", name="away"), after="pad")
    for each, kind in (
        (recipe, "boxes_off_canvas"),
        (recipe.insert(transforms.CleanBoxes(), after="away"), "boxes_dropped"),
    ):
        with iter(jaxinput.Loader(shapes, each, global_batch_size=8)) as iterator:
            positives = float(next(iterator)["mean_num_positives"][0, 0])
        assert (list(iterator.counters), positives > 0) == ([kind], kind == "boxes_off_canvas")


def test_the_transforms_work_in_a_plain_grain_chain(shapes):
    steps = [*RECIPE.transforms("eval"), transforms.Render()]
    example = grain.MapDataset.source(shapes).seed(0).apply(steps)[3]
    batch = first(shapes, RECIPE, mode="eval")
    assert all(isinstance(value, np.ndarray | np.generic) for value in example.values())
    assert_array_equal(example["image"], batch["images"][3])
    assert_array_equal(example["box_targets_3"], batch["box_targets_3"][3])


def test_a_plain_list_gives_every_field_that_it_leaves(shapes):
    steps = [transforms.Decode(), transforms.ScaleJitter(image_size=32), transforms.Pad(image_size=32)]
    batch = first(shapes, [*steps, transforms.PadInstances(max_instances_per_image=5)])
    assert (batch["images"].shape, batch["boxes"].shape, batch["classes"].shape) == ((8, 32, 32, 3), (8, 5, 4), (8, 5))
