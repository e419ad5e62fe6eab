import json
import pickle
from pathlib import Path

import grain
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxinput
from jaxinput import ConfigError, DataError, Loader, as_source, fields, recipes, transforms
from jaxinput.cli.main import main
from jaxinput.evaluation import CocoEvaluator
from jaxinput.ops import hashing
from jaxinput.ops.stored_maps import StoredMap
from jaxinput.source import Source
from jaxinput.sources.views import rows
from tests.promises import assert_same, check_promises

SMALL = recipes.EfficientDet(image_size=128)
SHARES = {"train": 0.8, "val": 0.2}
FIVE = {"car": "vehicle", "truck": "vehicle", "person": "person", "dog": "dog", "chair": "chair"}


def ids(source):
    return [source.id_at(index) for index in range(len(source))]


def numbered(count, **columns):
    return as_source({"label": np.arange(count) % 3, **columns}, class_names=["a", "b", "c"])


def assert_index_is_true(source):
    assert np.array_equal(source.image_sizes(), Source.image_sizes(source))
    assert np.array_equal(source.instance_counts(), Source.instance_counts(source))
    assert np.array_equal(source.instance_classes(), Source.instance_classes(source))
    assert np.array_equal(source._id_hashes(), hashing.of_values(ids(source)))


def perfectly_evaluated(source):
    loader = Loader(source, SMALL, global_batch_size=8, mode="eval")
    evaluator = CocoEvaluator(loader)
    for batch in loader:
        truth, scales = np.asarray(batch["groundtruth_data"]), np.where(batch["valid"], batch["image_scales"], 1)
        evaluator.add(batch, truth[..., :4] / scales[:, None, None], 1 - truth[..., 4], truth[..., 6])
    return evaluator


def test_a_split_of_merged_classes_equals_a_file_that_was_edited_so(coco, shared, tmp_path):
    val = coco.map_classes(FIVE).split(SHARES)["val"]
    stored, numbers = json.loads(Path(coco.name).read_text()), {"vehicle": 1, "person": 2, "dog": 3, "chair": 4}
    new = {each["id"]: numbers[FIVE[each["name"]]] for each in stored["categories"] if each["name"] in FIVE}
    objects = [each for each in stored["annotations"] if each["category_id"] in new]
    edited = {
        "images": [each for each in stored["images"] if each["id"] in ids(val)],
        "annotations": [{**each, "category_id": new[each["category_id"]]} for each in objects],
        "categories": [{"id": number, "name": name} for name, number in numbers.items()],
    }
    (tmp_path / "val.json").write_text(json.dumps(edited))
    expected = perfectly_evaluated(jaxinput.open_source(tmp_path / "val.json", images=shared / "data/coco/images"))
    evaluator = perfectly_evaluated(val)
    assert (evaluator.results(), evaluator.scores()) == (expected.results(), expected.scores())
    assert evaluator.scores()["AP50"] == pytest.approx(1)
    assert_index_is_true(val)


def test_a_subset_of_classes_keeps_the_datasets_category_ids(coco):
    source = coco.map_classes(["dog", "person"]).filter(min_instances=1)[:8]
    assert (source.class_names, source.category_ids) == ({1: "dog", 2: "person"}, {1: 18, 2: 1})
    assert {each["category_id"] for each in perfectly_evaluated(source).results()} <= {1, 18}


def test_views_keep_the_promises_and_refuse_another_splits_state(shapes):
    def view(seed=0):
        source = shapes.map_classes(list(shapes.class_names.values())[:2]).map(lambda example: example)
        return source.split(SHARES, seed)["train"][:16]

    check_promises(lambda **options: Loader(view(), SMALL, global_batch_size=8, **options), workers=True)
    first, second = (iter(Loader(view(seed), SMALL, global_batch_size=8)) for seed in (0, 1))
    with first, second, pytest.raises(ConfigError, match="another stream"):
        second.set_state(first.get_state())


@given(st.lists(st.slices(37) | st.lists(st.integers(-500, 500)), max_size=3))
def test_selections_compose_like_lists(shapes, steps):
    view, expected = shapes, list(range(37))
    for step in steps:
        if isinstance(step, slice):
            view, expected = view[step], expected[step]
        elif expected:
            places = [at % (2 * len(expected)) - len(expected) for at in step]
            view, expected = view.select(places), [expected[at] for at in places]
    assert ids(view) == [shapes.id_at(at) for at in expected] == view.numeric_ids().tolist()
    assert np.array_equal(view.image_sizes(), shapes.image_sizes()[expected])
    records, classes = view.instance_classes()
    assert [classes[records == at].tolist() for at in range(len(view))] == [
        shapes[at]["classes"].tolist() for at in expected
    ]


@given(st.lists(st.booleans(), max_size=1500))
def test_marked_rows_equal_the_marks(marks):
    marked, expected = rows._Marked(np.array(marks, bool)), np.flatnonzero(marks).tolist()
    assert [marked[at] for at in range(len(marked))] == np.asarray(marked).tolist() == expected


class Counted(Source):
    def __len__(self):
        return 2_000_000

    def read(self, index):
        return {"label": index}


def test_large_views_pickle_small():
    for view in (Counted().split(SHARES)["train"], Counted()[::2], Counted().select(np.arange(10**6)[::-1])):
        assert len(pickle.dumps(view)) < 400_000
        assert pickle.loads(pickle.dumps(view))[900_000]["label"] == view.id_at(900_000)


@pytest.mark.parametrize("count", [0, 1, 10, 11, 99, 100, 1234])
def test_an_index_hashes_as_its_text(count):
    assert np.array_equal(hashing.of_indices(count), hashing.of_values(range(count)))


def test_sides_are_fixed_for_ever():
    assert hashing.of_values(["a"]).tolist() == [0xAF63DC4C8601EC8C]  # FNV's own test vector.
    assert ids(numbered(40).split(SHARES)["val"]) == [12, 18, 26, 33, 34, 38, 39]


def test_a_side_depends_on_the_id_and_the_seed_alone():
    names = [f"photo{number}" for number in range(5000)]
    parts = numbered(5000, id=names).split({"train": 0.7, "val": 0.2, "test": 0.1}, seed=3)
    assert sorted(name for part in parts.values() for name in ids(part)) == sorted(names)
    assert [len(part) / 5000 for part in parts.values()] == pytest.approx([0.7, 0.2, 0.1], abs=0.02)
    fewer = numbered(2500, id=names[::-2]).split({"test": 0.1, "val": 0.2, "train": 0.7}, seed=3)
    assert all(set(ids(fewer[name])) <= set(ids(parts[name])) for name in parts)
    again = parts["train"].split({"a": 0.5, "b": 0.5}, seed=3)
    assert len(again["a"]) / len(parts["train"]) == pytest.approx(0.5, abs=0.03)


def test_groups_stay_together():
    videos = np.arange(600) // 10
    source = numbered(600, id=[f"{video}_{at}" for at, video in enumerate(videos)], video=videos)
    ways = ["video", videos, videos.tolist(), lambda name: name.split("_")[0]]
    (found,) = {tuple(ids(source.split(SHARES, group=group)["val"])) for group in ways}
    assert len(found) == 10 * len({name.split("_")[0] for name in found}) > 0


def test_filters(shapes):
    examples, name = [shapes[at] for at in range(37)], shapes.class_names[2]

    def passing(test):
        return [shapes.id_at(at) for at, example in enumerate(examples) if test(at, example)]

    twice = passing(lambda _, example: (example["classes"] == 2).sum() >= 2)
    assert 0 < len(twice) < 37
    assert ids(shapes.filter(classes=[name], min_instances=2)) == twice
    assert ids(shapes.filter(lambda example: (example["classes"] == 2).sum() >= 2)) == twice
    assert ids(shapes.filter(classes=name)) == passing(lambda _, example: 2 in example["classes"])
    assert ids(shapes.filter(min_instances=4)) == passing(lambda _, example: len(example["boxes"]) >= 4)
    assert ids(shapes.filter(min_size=110)) == passing(lambda at, _: shapes.image_sizes()[at].min() >= 110)


def test_counts_leave_out_boxes_without_area():
    class Indexed(Source):
        class_names = {1: "a", 2: "b"}  # noqa: RUF012

        def __len__(self):
            return 2

        def read(self, index):
            boxes = [[0, 0, 4, 4], [2, 2, 2, 2]][:: 1 - 2 * index]
            return {"image": np.zeros((8, 8, 3), np.uint8), "boxes": np.array(boxes), "classes": np.array([1, 2])}

        def _is_indexed(self, method):
            return True

    assert Indexed().map_classes(["a"]).instance_counts().tolist() == [1, 0]


def test_labels_count_from_0_and_other_records_go():
    view = numbered(9).map_classes({"c": "x", "a": "y"})
    assert view.class_names == {0: "x", 1: "y"}
    assert [(view.id_at(at), int(view[at]["label"])) for at in range(4)] == [(0, 1), (2, 0), (3, 1), (5, 0)]


def test_further_annotations_follow_the_classes():
    example = {
        "boxes": np.arange(12.0).reshape(3, 4),
        "classes": np.array([1, 2, 3]),
        "keypoints": np.arange(9.0).reshape(3, 1, 3),
        "label_map": np.array([[0, 1, 2, 3, 255]], np.uint8),
        "segment_map": np.array([[0, 70, 80, 90, 0]]),
        "segment_ids": np.array([70, 80, 90]),
        "_instance_keys": ("segment_ids",),
        "negative_classes": np.array([3, 4]),
        "not_exhaustive_classes": np.array([1, 2]),
    }
    mapped = as_source([example], class_names=list("abcd")).map_classes({"c": "x", "a": "x", "d": "y"})[0]
    assert mapped["classes"].tolist() == [1, 1]
    assert mapped["keypoints"][:, 0, 0].tolist() == [0, 6]
    assert mapped["label_map"].tolist() == [[0, 1, 0, 1, 255]]
    assert mapped["segment_map"].tolist() == [[0, 70, 0, 90, 0]]
    assert (mapped["negative_classes"].tolist(), mapped["not_exhaustive_classes"].tolist()) == ([2], [1])


def test_map_changes_the_ground_truth_and_the_fingerprint(shapes):
    def first(count):
        return lambda example: {**example, **{key: example[key][:count] for key in INSTANCES}}

    view = shapes.map(first(1))
    assert view.instance_counts().max() == 1 and ids(view) == ids(shapes)
    assert (
        len({shapes.fingerprint, view.fingerprint, shapes.map(first(1)).fingerprint, shapes.map(first(2)).fingerprint})
        == 3
    )


INSTANCES = ("boxes", "classes", "is_crowd", "areas", "masks")


def test_a_view_of_a_mixture_keeps_its_weights():
    mixed = jaxinput.mix([numbered(10), numbered(20)], [3, 1])
    assert mixed[5:12].mixture == ((5, 3), (2, 1))
    assert jaxinput.mix([numbered(10), numbered(20)])[5:12].mixture == ((5, 5), (2, 2))
    with pytest.raises(ConfigError, match="Sort them"):
        mixed.select([20, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda source: source.split({"train": 0.8, "val": 0.1}), "add up to 0.9"),
        (lambda source: source.split({"train": 80, "val": 20}), "not percentages"),
        (lambda source: source.split({"train": 1.5, "val": -0.5}), "names with shares"),
        (lambda source: source.split(SHARES, group=[1]), "one value for each"),
        (lambda source: source.map_classes({"Trucks": "x"}), "The nearest are: 'truck'"),
        (lambda source: source.map_classes({"car": "x", 3: "y"}), "two new names"),
        (lambda source: source.map_classes({"car": None}), "leave it out"),
        (lambda source: source.filter(classes=["persn"]), "The nearest are: 'person'"),
        (lambda source: source[:2].filter(lambda example: None), "True or False"),
        (lambda source: source.map(lambda example: None)[0], "use filter"),
        (lambda source: source.select([0.5]), "list of indices"),
        (lambda source: source[:0.8], "whole numbers"),
    ],
)
def test_mistakes_are_refused(coco, make, message):
    with pytest.raises(ConfigError, match=message):
        make(coco)


def test_grain_slices_and_shuffles_keep_ids_and_classes(shapes):
    dataset = grain.MapDataset.source(shapes).seed(1).shuffle()[3:30:2].repeat(2).shuffle(seed=5)
    view = as_source(dataset)
    assert view.class_names == shapes.class_names and view.fingerprint not in ("", shapes.fingerprint)
    by_id = {shapes.id_at(at): shapes[at]["image"] for at in range(37)}
    assert [by_id[each] for each in ids(view)] == [each["image"] for each in dataset]
    mapped = dataset.map(lambda example: {**example, "classes": example["classes"] * 0 + 1})
    batch = Loader(mapped, SMALL, global_batch_size=8, mode="eval").batch_at(0)
    assert batch["source_ids"].tolist() == ids(view)[:8]
    assert np.asarray(batch["groundtruth_data"])[..., 6].max() == 1


def test_an_image_may_be_a_path(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (8, 20, 30, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    for number, each in enumerate(pixels):
        Image.fromarray(np.rot90(each)).save(tmp_path / f"{number}.png", exif=exif)
    names, labels = [f"{number}.png" for number in range(8)], np.arange(8) % 2
    frame = pd.DataFrame({"image": names, "label": ["cat", "dog"] * 4}, index=range(8, 0, -1))
    sources = [
        {"image": pixels, "label": labels},
        [{"image": tmp_path / name, "label": label} for name, label in zip(names, labels, strict=True)],
        as_source(frame, images=tmp_path),
    ]
    recipe = recipes.Classification(image_size=16)
    first, *others = (Loader(source, recipe, global_batch_size=8).batch_at(0) for source in sources)
    for batch in others:
        assert_same(batch, first)
    assert sources[2].class_names == {0: "cat", 1: "dog"} and not jaxinput.check(sources[1]).findings
    with pytest.raises(DataError, match=r"record 3.*3\.png"):
        as_source(frame, images=tmp_path / "elsewhere")[3]


def test_optional_annotations_are_decoded_only_on_request():
    loads = []

    def load():
        loads.append(1)
        return np.ones((8, 8), np.uint8)

    def keys(recipe):
        example = {"image": np.zeros((8, 8, 3), np.uint8), "label": 0, "label_map": StoredMap((8, 8), load)}
        return set(Loader([{**example, "_optional": ("label_map",)}], recipe, global_batch_size=8).batch_at(0))

    for recipe in (recipes.Classification(image_size=8), [transforms.Decode()], [lambda example: example]):
        assert keys(recipe) == {"images", "labels", "valid", "index"}
    assert not loads
    declared = transforms.DeclareFields(fields={"label_map": fields.LabelMap()})
    assert "label_map" in keys(recipes.Classification(image_size=8, keep=["label_map"]))
    assert "label_map" in keys([transforms.Decode(fields=["label_map"])]) & keys([declared])


def test_configs_and_commands_name_views(shapes, tmp_path):
    a, b, *_ = shapes.class_names.values()
    (tmp_path / "job.yaml").write_text(
        f"base: efficientdet_d0\nglobal_batch_size: 8\ndata: {shapes.name}\nshares: {{train: 0.8, val: 0.2}}\n"
        f"class_map: {{{a}: x, {b}: x}}\nfilter: {{min_instances: 1}}\n"
    )
    expected = {
        name: part.map_classes({a: "x", b: "x"}).filter(min_instances=1) for name, part in shapes.split(SHARES).items()
    }
    assert jaxinput.load(tmp_path / "job.yaml").source.fingerprint == expected["train"].fingerprint
    assert jaxinput.load(tmp_path / "job.yaml", mode="eval").source.fingerprint == expected["val"].fingerprint
    with pytest.raises(ConfigError, match="Did you mean 'val'"):
        jaxinput.load(tmp_path / "job.yaml", subset="vall")
    flags = f"--shares train=0.8,val=0.2 --subset val --class-map {a}=x,{b}=x --filter min_instances=1".split()
    result = CliRunner().invoke(main, ["convert", "--data", shapes.name, *flags, "-o", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    converted = jaxinput.open_source(tmp_path / "out")
    assert (ids(converted), converted.class_names) == (ids(expected["val"]), {1: "x"})


def test_split_expressions_work_for_every_format(shapes, tmp_path, caplog):
    assert ids(jaxinput.open_source(shapes.name, split="train[:80%]")) == ids(shapes)[:30]
    assert ids(jaxinput.open_source(shapes.name, split="[-2:]+train[3:5]")) == ids(shapes)[-2:] + ids(shapes)[3:5]
    for name in ("train/a/1", "train/a/2", "train/b/3", "train/b/4", "val/a/5", "val/b/6"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
    assert ids(jaxinput.open_source(tmp_path, split="train+val"))[3:] == ["b/4.png", "a/5.png", "b/6.png"]
    assert not caplog.text
    assert ids(jaxinput.open_source(tmp_path, split="train[:50%]")) == ["a/1.png", "a/2.png"]
    assert "only 1 of the 2 classes" in caplog.text
    for split, message in (("train[:9]", "outside"), ("test[:1]", "no split 'test'"), ("train[x:]", "Cannot read")):
        with pytest.raises(ConfigError, match=message):
            jaxinput.open_source(tmp_path, split=split)


def test_a_conversion_of_plain_data_splits_as_that_does(shapes, tmp_path):
    table = {"id": [f"n{at}" for at in range(20)], "image": [shapes.path(at) for at in range(20)], "label": ["a"] * 20}
    jaxinput.convert(table, tmp_path)
    converted = jaxinput.open_source(tmp_path)
    assert (converted[3]["image"], converted.class_names) == (shapes[3]["image"], {0: "a"})
    assert ids(converted.split(SHARES)["val"]) == ids(as_source(table).split(SHARES)["val"]) != []
