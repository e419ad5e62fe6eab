"""Records that TFDS's own writer makes, with the features of its well-known datasets."""

import io
import json

import numpy as np
import pytest

from jaxinput import DataError, open_source
from jaxinput.coco_classes import PANOPTIC_IDS
from tests.sources.loose_files import encode, noise, picture
from tests.sources.test_tfds import tfds  # noqa: F401

BOX = [5, 10, 10, 30]


@pytest.fixture
def written(tfds, tmp_path):  # noqa: F811
    def write(name, features, example, splits=("train",)):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")
            pkg_dir_path = tmp_path

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, manager):
                return {split: self._generate_examples(number) for number, split in enumerate(splits)}

            def _generate_examples(self, number):
                yield 0, example(number)

        Builder.name = name
        builder = Builder(data_dir=tmp_path, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        return builder

    return write


@pytest.fixture
def f(tfds):  # noqa: F811
    return tfds.features


def jpeg():
    return io.BytesIO(picture())


def objects_of(source):
    example = source[0]
    return example["boxes"].tolist(), [source.class_names[key] for key in example["classes"]]


@pytest.mark.parametrize(("group", "count", "last_id"), [("objects", 80, 90), ("panoptic_objects", 133, 200)])
def test_coco(written, f, group, count, last_id):
    objects = {"id": np.int64, "area": np.int64, "bbox": f.BBoxFeature(), "is_crowd": np.bool_}
    features = {
        "image": f.Image(),
        "image/id": np.int64,
        group: f.Sequence(objects | {"label": f.ClassLabel(num_classes=count)}),
    }
    features |= {"panoptic_image": f.Image()} if count > 80 else {}
    item = {"id": 1, "area": 9, "bbox": f.BBox(0.25, 0.25, 0.5, 0.75), "is_crowd": True, "label": count - 1}
    builder = written("coco", features, lambda _: {key: jpeg() for key in features} | {"image/id": 7, group: [item]})
    source = open_source(builder.data_dir)
    example = source[0]
    assert (example["boxes"].tolist(), example["classes"].tolist(), example["is_crowd"].tolist()) == (
        [BOX],
        [last_id],
        [True],
    )
    assert (source.id_at(0), source.category_ids, example["areas"].tolist()) == (7, {}, [9])


def test_the_panoptic_ids_are_cocos(shared):
    categories = json.loads((shared / "data/foreign/panoptic/panopticapi/panoptic_coco_categories.json").read_text())
    assert list(PANOPTIC_IDS) == [category["id"] for category in categories]


def test_kitti_has_its_class_under_type_and_counts_y_from_the_bottom(written, f):
    from tensorflow_datasets.datasets.kitti import kitti_dataset_builder as kitti

    objects = {
        "type": f.ClassLabel(names=["Car", "Van"]),
        "occluded": f.ClassLabel(num_classes=4),
        "bbox": f.BBoxFeature(),
    }
    box = kitti._build_bounding_box(kitti.RawBoundingBox(top=5, bottom=10, left=10, right=30), 20, 40)
    features = {"image": f.Image(), "image/file_name": f.Text(), "objects": f.Sequence(objects)}
    example = {"image/file_name": "a.png", "objects": [{"type": "Van", "occluded": 3, "bbox": box}]}
    builder = written("kitti", features, lambda _: {"image": jpeg(), **example})
    for keys in (None, {"classes": "objects/type"}):
        assert objects_of(open_source(builder.data_dir, keys=keys)) == ([BOX], ["Van"])


def test_wider_face_has_one_class(written, f):
    features = {
        "image": f.Image(),
        "faces": f.Sequence({"bbox": f.BBoxFeature(), "blur": np.uint8, "invalid": np.bool_}),
    }
    faces = [{"bbox": f.BBox(0.25, 0.25, 0.5, 0.75), "blur": 2, "invalid": False}]
    builder = written("wider_face", features, lambda n: {"image": jpeg(), "faces": faces[n:]}, ["train", "test"])
    source = open_source(builder.data_dir, split="train+test")
    assert objects_of(source) == ([BOX], ["faces"]) and source.instance_counts().tolist() == [1, 0]
    assert "faces/blur, faces/invalid" in source.notes["other_keys"]


def test_open_images_has_labels_for_the_whole_image_beside_those_of_its_boxes(written, f):
    label, source = f.ClassLabel(names=["/m/a", "/m/b"]), f.ClassLabel(names=["xclick", "machine"])
    features = {
        "image": f.Image(),
        "objects": f.Sequence({"label": label, "confidence": np.int32, "source": source}),
        "bobjects": f.Sequence({"label": label, "source": source, "bbox": f.BBoxFeature(), "is_group_of": np.int8}),
    }
    example = {
        "objects": [{"label": 0, "confidence": 10, "source": 1}],
        "bobjects": [{"label": 1, "source": 0, "bbox": f.BBox(0.25, 0.25, 0.5, 0.75), "is_group_of": 0}],
    }
    builder = written("open_images_v4", features, lambda _: {"image": jpeg(), **example})
    assert objects_of(open_source(builder.data_dir)) == ([BOX], ["/m/b"])


@pytest.mark.parametrize(
    ("form", "numbers"), [("XYWH", [10, 5, 20, 5]), ("XYXY", [10, 5, 30, 10]), ("REL_XYXY", [0.25, 0.25, 0.75, 0.5])]
)
def test_boxes_and_masks_under_any_names_and_in_the_declared_format(written, f, form, numbers):
    things = {
        "where": f.BBoxFeature(bbox_format=form),
        "what": f.ClassLabel(names=["cup"]),
        "shape": f.Image(shape=(None, None, 1)),
    }
    mask = encode(np.ones((20, 40), np.uint8), "PNG")
    item = {"where": np.float32(numbers), "what": 0, "shape": io.BytesIO(mask)}
    builder = written(
        "mine", {"photo": f.Image(), "things": f.Sequence(things)}, lambda _: {"photo": jpeg(), "things": [item]}
    )
    source = open_source(builder.data_dir)
    assert objects_of(source) == ([BOX], ["cup"]) and source[0]["masks"] == [mask]


def test_cityscapes_has_a_label_map(written, f):
    values = noise(20, 40)[..., 0]
    features = {"image_left": f.Image(), "segmentation_label": f.Image(shape=(None, None, 1), use_colormap=True)}

    def example(number):
        return {"image_left": jpeg(), "segmentation_label": io.BytesIO(encode(values[number:], "PNG"))}

    source = open_source(written("cityscapes", features, example, ["train", "test"]).data_dir, split="train+test")
    assert source[0]["image"] == picture() and source.fields == {"image", "label_map"}
    np.testing.assert_array_equal(source[0]["label_map"], values)
    with pytest.raises(DataError, match="label map has the size"):
        np.asarray(source[1]["label_map"])


def test_ucf101_has_a_video_and_all_comes_in_the_order_of_tfds(written, f, tfds, monkeypatch):  # noqa: F811
    # Video asks TensorFlow for nothing but its dtype.
    dtypes = type("dtypes", (), {"as_dtype": staticmethod(lambda dtype: dtype)})
    monkeypatch.setattr(tfds.core.features.video_feature, "tf", type("tf", (), {"dtypes": dtypes}))
    monkeypatch.setattr(f.Video, "dtype", np.uint8)
    frames = [noise(20, 40, seed) for seed in range(3)]
    features = {"video": f.Video((None, 20, 40, 3)), "label": f.ClassLabel(names=["Archery", "Biking"])}

    def example(number):
        return {"video": [io.BytesIO(encode(frame, "PNG")) for frame in frames], "label": number}

    builder = written("ucf101", features, example, ["train", "test"])
    source = open_source(builder.data_dir, split="all")
    np.testing.assert_array_equal(source[0]["video"], frames)
    assert [source.class_names[each["label"]] for each in source] == ["Archery", "Biking"]
    assert ["train" in part.filename.rpartition("/")[2] for part in builder.info.splits["all"].file_instructions] == [
        True,
        False,
    ]
