import numpy as np
import pytest

from jaxinput import ConfigError, DataError, Loader
from jaxinput.recipes import Classification
from jaxinput.transforms import CutMix, MixUp, SoftLabels
from tests.promises import assert_same, check_promises

#: An image of class k is 240 in channel k and 0 in the others, so a blend's mean colour is its soft label.
SOURCE = [{"image": np.tile(240 * np.eye(3, dtype=np.uint8)[n % 3], (40, 30 + n, 1)), "label": n % 3} for n in range(9)]
BASE = Classification(image_size=32, mean_rgb=0, stddev_rgb=240).insert(SoftLabels(num_classes=3), after="label")


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("steps", [[MixUp(alpha=1)], [CutMix()], [CutMix(probability=0.5), MixUp()]], ids=str)
def test_soft_labels_are_the_images_shares(steps, compact):
    recipe = BASE
    for step in steps:
        recipe = recipe.insert(step)
    loader = Loader(SOURCE, recipe, global_batch_size=64, compact=compact)
    batch = loader.finish(loader.batch_at(0, local=True))
    np.testing.assert_allclose(batch["images"].mean(axis=(1, 2)), batch["soft_labels"], atol=1 / 240)
    np.testing.assert_allclose(batch["soft_labels"].sum(axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal(batch["labels"], batch["index"] % 3)
    assert (batch["soft_labels"].max(axis=1) < 0.95).sum() > 16


def test_mix_up_draws_its_weight_from_beta():
    first, second = ({"image": np.zeros((1, 1, 3), np.uint8), "soft_labels": np.float32([n])} for n in (0, 1))
    rng = np.random.default_rng(0)
    shares = [MixUp(alpha=0.2).combine(first, rng, lambda _: second)["soft_labels"][0] for _ in range(2000)]
    assert np.mean(shares) == pytest.approx(0.5, abs=0.03)
    assert np.var(shares) == pytest.approx(1 / (4 * (2 * 0.2 + 1)), rel=0.05)


@pytest.mark.parametrize("kind", [MixUp, CutMix])
def test_the_promises_hold_and_the_batch_keeps_its_form_when_the_step_ends(kind):
    recipe = BASE.insert(kind(alpha=2, until_step=2))
    batches = check_promises(lambda **options: Loader(SOURCE, recipe, global_batch_size=8, **options))
    assert batches[1]["soft_labels"].max(axis=1).min() < 1
    assert_same(batches[2], Loader(SOURCE, BASE, global_batch_size=8).batch_at(2))
    np.testing.assert_array_equal(batches[2]["soft_labels"], np.eye(3)[batches[2]["labels"]])


def test_worker_processes_blend_alike():
    recipe = BASE.insert(CutMix(probability=0.5)).insert(MixUp())
    check_promises(lambda **options: Loader(SOURCE, recipe, global_batch_size=8, **options), workers=True)


def test_soft_labels_are_smoothed_and_checked():
    step = SoftLabels(num_classes=4, smoothing=0.2)
    for label in (1, [0, 1, 0, 0]):
        np.testing.assert_allclose(step.map({"label": label})["soft_labels"], [0.05, 0.85, 0.05, 0.05], rtol=1e-6)
    for label, reason in ((4, "does not fit num_classes=4"), ([0, 1], "does not fit"), (-1, "stands for none")):
        with pytest.raises(DataError, match=reason):
            step.map({"label": label})


def test_what_cannot_work_is_refused(shapes):
    alone = Classification(image_size=32).insert(MixUp())
    with pytest.raises(ConfigError, match=r'SoftLabels\(num_classes=...\), before="mix_up"'):
        Loader(SOURCE, alone, global_batch_size=8)
    mended = Loader(SOURCE, alone.insert(SoftLabels(num_classes=3), before="mix_up"), global_batch_size=8)
    assert mended.element_spec["soft_labels"].shape == (8, 3)
    with pytest.raises(ConfigError, match="needs a label per image"):
        Loader(shapes, BASE.insert(CutMix()), global_batch_size=8)
    any_size = Classification(image_size=None).insert(SoftLabels(num_classes=3)).insert(MixUp())
    with pytest.raises(ConfigError, match="Set an image_size"):
        Loader(SOURCE, any_size, global_batch_size=8)
    early = Classification().insert(MixUp(), after="decode").insert(SoftLabels(num_classes=3), before="mix_up")
    with pytest.raises(ConfigError, match="brings them to one size"):
        Loader(SOURCE, early, global_batch_size=8).batch_at(0, local=True)
