import cloudpickle
import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, DataError, Loader, mix
from jaxinput.recipes import MaskRCNN
from tests.promises import check_promises


class Records:
    """A user's own source: a tiny image and a list of classes a record."""

    def __init__(self, classes, names=None, ids=None, portrait=lambda index: False, **fields):
        self.classes, self.portrait, self.more = classes, portrait, fields
        if names:
            self.class_names = names
        if ids:
            self.id_at = ids.__getitem__

    def __len__(self):
        return len(self.classes)

    def __getitem__(self, index):
        classes = np.array(self.classes[index], np.int32)
        image = np.zeros((6, 4, 3) if self.portrait(index) else (4, 6, 3), np.uint8)
        return {"image": image, "boxes": np.tile([0.0, 0, 3, 3], (len(classes), 1)), "classes": classes, **self.more}


BUCKETED = MaskRCNN(
    resize="short_long",
    image_size=(64, 128),
    short_side_image_size=64,
    long_side_max_image_size=128,
    include_mask=False,
)
SETUPS = pytest.mark.parametrize(
    ("recipe", "locality"),
    [([], None), ([], 4), (BUCKETED, None), (BUCKETED, 4)],
    ids=str.split("plain local buckets both"),
)


def draws(source, recipe, steps=3000, **options):
    """How often the plan of a real loader draws each record."""
    plan = Loader(source, recipe, global_batch_size=8, **options).builder.plan
    records = np.concatenate([plan.records(step, np.arange(8)) for step in range(steps)])
    return np.bincount(records, minlength=len(source)) / len(records)


@SETUPS
def test_datasets_are_drawn_by_weight_and_their_records_evenly(recipe, locality):
    sizes, weights = [40, 9, 20, 12], [1, 6, 3, 0]
    source = mix([Records([[1]] * size, portrait=lambda index: index % 3 == 0) for size in sizes], weights)
    shares = draws(source, recipe, locality=locality)
    np.testing.assert_allclose(shares, np.repeat(np.array(weights) / 10 / sizes, sizes), rtol=0.04)


@SETUPS
def test_repeat_factors_follow_the_rarest_class(recipe, locality):
    # Class 2 is in 4% of the images and class 3 in 1%, so a threshold of 0.16 repeats them twice and four times.
    classes = [[1]] * 96 + [[1, 2, 2]] * 3 + [[2, 3]]
    source = Records(classes, portrait=lambda index: index % 2)
    factors = np.array([1] * 96 + [2] * 3 + [4])
    shares = draws(source, recipe, locality=locality, repeat_factor_threshold=0.16)
    np.testing.assert_allclose(shares, factors / factors.sum(), rtol=0.02)


def test_repeat_factors_work_within_each_dataset_and_keep_its_weight():
    source = mix([Records([[1]] * 15 + [[2]]), Records([[2]] * 10)], [1, 3])
    expected = [0.25 / 17] * 15 + [0.5 / 17] + [0.075] * 10
    np.testing.assert_allclose(draws(source, [], repeat_factor_threshold=0.25), expected, rtol=0.01)


def test_default_weights_draw_every_record_alike_and_nested_ones_multiply():
    a, b, c = (Records([[1]] * size) for size in (5, 10, 25))
    np.testing.assert_allclose(draws(mix([a, b, c]), [], 500), 1 / 40, rtol=0.02)
    assert mix([mix([a, b], [3, 1]), c], [2, 1]).mixture == ((5, 1.5), (10, 0.5), (25, 1.0))


def test_classes_merge_by_name_and_the_index_leads_back():
    pets = Records([[1, 5], [5]], {1: "cat", 5: "dog"}, ids=["a.jpg", "b.jpg"])
    farm = Records([[1, 2], [], [3]], {1: "cow", 2: "cat", 3: "ant"}, ids=[7, 8, 9])
    source = cloudpickle.loads(cloudpickle.dumps(mix([pets, farm])))
    assert source.class_names == {1: "cat", 5: "dog", 6: "cow", 7: "ant"}
    assert [source[index]["classes"].tolist() for index in range(5)] == [[1, 5], [5], [6, 1], [], [7]]
    assert [source.origin(np.int32(index)) for index in (1, 2, 4)] == [(0, 1, "b.jpg"), (1, 0, 7), (1, 2, 9)]
    assert source.id_at(3) == 8
    assert source.locate(3) == "dataset 1 of the mixture: record 1"
    assert [column.tolist() for column in source.instance_classes()] == [[0, 0, 1, 2, 2, 4], [1, 5, 5, 6, 1, 7]]
    assert source.instance_counts().tolist() == [2, 1, 2, 0, 1]
    assert source.image_sizes().tolist() == [[4, 6]] * 5
    with pytest.raises(IndexError, match="padding row"):
        source.origin(-1)


def test_labels_merge_too_and_a_repeated_name_stays_two_classes():
    class Labelled(list):
        pass

    first, second = (Labelled({"label": label} for label in (0, 1, -1)) for _ in range(2))
    first.class_names, second.class_names = {0: "crane", 1: "heron"}, {0: "crane", 1: "crane"}
    source = mix([first, second])
    assert [int(source[index]["label"]) for index in range(6)] == [0, 1, -1, 0, 2, -1]
    assert source.class_names == {0: "crane", 1: "heron", 2: "crane"}
    second[0]["label"] = [1, 0]
    with pytest.raises(DataError, match="dataset 1 of the mixture: record 0: The label is a vector"):
        source[3]


def test_ids_are_numeric_only_if_no_two_datasets_share_one():
    a, b = Records([[1]] * 2, ids=[3, 4]), Records([[1]], ids=["9.jpg"])
    assert mix([a, b]).numeric_ids().tolist() == [3, 4, 9]
    assert mix([a, a]).numeric_ids() is None


def test_an_unnamed_class_is_an_error_of_its_record():
    source = mix([Records([[1]], {1: "cat"}), Records([[1], [4]], {1: "dog"})])
    assert source.instance_classes()[1].tolist() == [1, 2]
    with pytest.raises(DataError, match="dataset 1 of the mixture: record 1: The class 4 has no name"):
        source[2]


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        ([1, -1], "negative"),
        ([0, 0.0], "all zero"),
        ([1], "2 sources and 1 weights"),
        ([1, float("nan")], "finite"),
        (["1", 2], "not valid"),
    ],
)
def test_bad_weights_are_refused(weights, reason):
    with pytest.raises(ConfigError, match=reason):
        mix([Records([[1]])] * 2, weights)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ([{"image": np.zeros((2, 2, 3)), "label": 0}], "dataset 0 has 'boxes', and dataset 1 has only: image, label"),
        (Records([[1]], {1: "cat"}, weight=1.0), "dataset 1 has 'weight'"),
        (Records([[1]]), "Dataset 1 has no class names"),
        (Records([[1]], ["cat"]), "must be a mapping"),
        ([], "Dataset 1 of the mixture has no records"),
        ("train.json", "is a path"),
    ],
)
def test_datasets_that_do_not_agree_are_refused(other, reason):
    with pytest.raises(ConfigError, match=reason):
        mix([Records([[1]], {1: "cat"}), other])


def test_optional_fields_may_differ_but_masks_need_every_dataset(shapes, caplog):
    source = mix([shapes, Records([[1]], {1: "square"})])
    assert "Dataset 1 has no masks" in caplog.text
    assert "masks" not in source[0]
    assert source[len(shapes)]["classes"].tolist() == [2]
    with pytest.raises(ConfigError, match="needs 'masks'"):
        Loader(source, MaskRCNN(), global_batch_size=8)


def test_a_mixture_keeps_the_promises_and_evaluates_each_record_once(shapes):
    other = Records([[1], [2], [1, 2]], {1: "star", 2: "circle"})
    recipe = jaxinput.recipes.EfficientDet(image_size=64, max_level=5)

    def make(weights=(1, 1), **options):
        return Loader(mix([shapes, other], weights), recipe, global_batch_size=8, **options)

    batches = check_promises(lambda **options: make(repeat_factor_threshold=0.9, locality=2, **options))
    assert all(3 <= np.sum(batch["index"] >= len(shapes)) <= 5 for batch in batches)

    with iter(make()) as first, iter(make((1, 2))) as second, pytest.raises(ConfigError, match="mixture was"):
        second.set_state(first.get_state())
    loader = make((1, 0), mode="eval")
    indices = np.concatenate([loader.batch_at(step, local=True)["index"] for step in range(loader.num_steps)])
    assert indices.tolist() == list(range(40))


def test_keypoint_names_and_flip_order_are_kept_where_the_datasets_agree():
    def poses(names, flip_idx):
        records = type("Poses", (list,), {"keypoint_names": names, "flip_idx": flip_idx})
        return records([{"label": 0}])

    alike = jaxinput.mix([poses(["left", "right"], np.array([1, 0])), poses(("left", "right"), [1, 0])])
    assert (alike.keypoint_names, alike.flip_idx) == (("left", "right"), (1, 0))
    unlike = jaxinput.mix([poses(["left", "right"], [1, 0]), poses(["head", "tail"], [0, 1])])
    assert (unlike.keypoint_names, unlike.flip_idx) == (None, None)
