import json
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import jaxinput
from jaxinput import transforms as t
from jaxinput.errors import ConfigError, DataError
from jaxinput.recipes import SSD
from jaxinput.transforms.class_map import COCO_IDS
from tests.parity.replay import one_device, replay
from tests.promises import check_promises

RAW = {"mean_rgb": 0, "stddev_rgb": 1}
NO_JITTER = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}


def example(boxes=((2, 4, 12, 20),), classes=(1,), size=(20, 30)):
    return {"image": np.full((*size, 3), 200, np.uint8), "boxes": np.array(boxes, float), "classes": classes}


def loader(source, recipe, size=4, **options):
    return jaxinput.Loader(source, recipe, global_batch_size=size, sharding=one_device(), **options)


def first_batch(source, recipe, size=4, **options):
    return loader(source, recipe, size, **options).batch_at(0, local=True)


def dataset(folder, categories, used):
    """A COCO-format set of one image, with a box of each class in `used`."""
    Image.new("RGB", (30, 20)).save(folder / "a.png")
    content = {
        "images": [{"id": 7, "file_name": "a.png", "width": 30, "height": 20}],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
        "annotations": [{"id": n, "image_id": 7, "category_id": c, "bbox": [n, 2, 9, 9]} for n, c in enumerate(used)],
    }
    (folder / "annotations.json").write_text(json.dumps(content))
    return jaxinput.open_source(folder / "annotations.json", images=folder)


def test_promises(shapes):
    recipe = SSD(decoded_boxes=True, space_to_depth=2, layout="HWCN", transpose_labels=True)
    batches = check_promises(lambda **options: jaxinput.Loader(shapes, recipe, global_batch_size=8, **options))
    assert batches[0]["boxes"].shape == (8732, 4, 8)
    assert batches[0]["decoded_boxes"].shape == (8, 8732, 4)


def test_presets_differ_in_presentation_only(shapes):
    names = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("ssd*.yaml"))
    assert names == ["ssd", "ssd_cell_major", "ssd_tpu"]
    plain, cells, tpu = (
        jaxinput.load(name, data=shapes, global_batch_size=8).batch_at(0, local=True) for name in names
    )
    assert_allclose((cells["images"] - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], plain["images"], atol=1e-5)
    assert_array_equal(np.sort(cells["classes"]), np.sort(plain["classes"]))
    assert_array_equal(tpu["boxes"], plain["boxes"].transpose(1, 2, 0))
    corner = cells["images"][:, 1::2, 1::2].astype(ml_dtypes.bfloat16)
    assert_array_equal(tpu["images"][:, :, 9:], corner.transpose(1, 2, 3, 0))


def test_decoded_targets_sit_on_their_object():
    scene = example([(60, 100, 140, 220)], size=(200, 400))
    scene["image"][:] = 0
    scene["image"][60:140, 100:220] = 255
    recipe = SSD(**RAW, **NO_JITTER, label_order="cell_major")
    batch = first_batch([scene], recipe, 16)
    assert len(np.unique(batch["images"].sum(axis=(1, 2, 3)))) > 8
    for image, boxes, classes in zip(
        batch["images"], recipe.decode_boxes(batch["boxes"]), batch["classes"], strict=True
    ):
        rows, columns = np.nonzero(image[..., 0] > 127)
        seen = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
        assert classes.any()
        assert np.abs(boxes[classes > 0] * 300 - seen).max() < 4


def test_the_last_row_and_column_are_never_black():
    image = replay(example(size=(400, 400)), SSD(**RAW, **NO_JITTER), "train", {"resize": [0.99]})["images"]
    assert_allclose(image, 200, rtol=1e-6)


@pytest.mark.parametrize("order", ["shape_major", "cell_major"])
def test_compact_batches_finish_as_the_dense_ones(coco, order):
    recipe = SSD(**RAW, label_order=order, decoded_boxes=True)
    dense, compact = first_batch(coco, recipe, 8, max_examples=7), loader(coco, recipe, 8, max_examples=7, compact=True)
    small = compact.batch_at(0)
    assert (small["images"].dtype, small["images_jitter"].shape) == (np.uint8, (8, 4))
    finished = jax.jit(compact.finish)(small)
    assert finished.keys() == dense.keys()
    for key, value in dense.items():
        assert_allclose(finished[key], value, rtol=0, atol={"images": 4, "boxes": 1e-5}.get(key, 0), err_msg=key)
    assert np.abs(finished["images"] - dense["images"]).mean() < 0.5


def test_channels_keep_their_colours_constants_after_space_to_depth():
    images = first_batch([example()], SSD(space_to_depth=2), 1, mode="eval")["images"]
    assert_allclose(
        images[0, 0, 0], np.tile((200 / 255 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225], 4), 1e-5
    )


def test_training_leaves_out_images_without_a_usable_box(caplog):
    source = [example([], []), example(), example([(5, 5, 5, 9)]), example()]
    assert sorted(first_batch(source, SSD())["index"]) == [1, 1, 3, 3]
    assert "2 of 4 images" in caplog.text
    assert first_batch(source, SSD(), mode="eval")["valid"].all()
    batch = first_batch(source, SSD(skip_empty_during_training=False))
    assert_array_equal(batch["num_matched_boxes"] > 0, batch["index"] % 2)


def test_an_unreadable_record_is_not_taken_for_an_empty_one():
    with pytest.raises(DataError, match="record 1"):
        first_batch([example(), {**example(), "image": b"not a picture"}], SSD(), 2)


@pytest.mark.parametrize(
    ("categories", "settings", "expected"),
    [
        ({5: "ant", 12: "bee", 700: "fly"}, {}, [2, 3]),
        ({5: "ant", 12: "bee", 700: "fly"}, {"class_ids": (700, 1, 12)}, [3, 1]),
        ({1: "person", 13: "Stop_sign", 90: "toothbrush"}, {}, [12, 80]),
        ({1: "ant", 13: "bee", 90: "fly"}, {"class_ids": "coco"}, [12, 80]),
    ],
)
def test_the_class_map_and_its_inverse(tmp_path, categories, settings, expected):
    used = list(categories)[1:]
    source, recipe = dataset(tmp_path, categories, used), SSD(**settings)
    batch = first_batch(source, recipe, 1, mode="eval")
    assert batch["classes"][0, :3, 0].tolist() == [*expected, 0]
    for classes in (batch["classes"], jnp.asarray(batch["classes"])):
        assert recipe.original_classes(classes, source)[0, :3, 0].tolist() == [*used, 0]
    assert recipe.original_classes([-1, 81, 500], source).tolist() == [-1, -1, -1]
    assert_allclose(recipe.original_boxes(batch["boxes"], batch)[0, 1], [2, 1, 11, 10], atol=1e-5)
    assert set(first_batch(source, recipe)["classes"].ravel()) == {0, *expected}


def test_a_source_without_names_has_cocos_map():
    assert SSD().class_map([example()]) == COCO_IDS
    assert first_batch([example(classes=[90])], SSD(), 1, mode="eval")["classes"][0, 0] == 80
    with pytest.raises(DataError, match=r"record 0: The class id 12 .*class_ids="):
        first_batch([example(classes=[12])], SSD())
    assert first_batch([example(classes=[12])], SSD(class_ids=list(range(1, 21))))["classes"].max() == 12


def test_an_id_outside_the_map_is_refused_when_the_loader_is_made(tmp_path):
    source, recipe = dataset(tmp_path, {1: "ant", 12: "bee"}, [1, 12]), SSD(class_ids="coco")
    with pytest.raises(ConfigError, match=r"a\.png.*class id 12 "):
        loader(source, recipe)
    merged = recipe.insert(t.Apply(np.ones_like, key="classes"), before="map_classes")
    assert first_batch(source, merged)["classes"].max() == 1
    unmapped = recipe.remove("map_classes")
    assert unmapped.original_classes(first_batch(source, unmapped)["classes"], source).max() == 12


def test_prediction_needs_no_boxes():
    batch = first_batch([{"image": example()["image"]}], SSD(), 2, mode="predict")
    assert batch.keys() == {"images", "raw_shape", "source_ids", "valid", "index"}
    assert batch["raw_shape"].tolist() == [[20, 30, 3], [0, 0, 0]]


def test_a_users_step_may_come_anywhere():
    source, recipe = [example([(2, 4, 12, 20), (6, 9, 19, 29)], [1, 13])], SSD()
    expected = first_batch(source, recipe, 2)
    for step in recipe.transforms("train")[:-1]:
        batch = first_batch(source, recipe.insert(lambda example: example, after=step.name), 2)
        for key, value in expected.items():
            assert_allclose(batch[key], value, rtol=0, atol=1e-5, err_msg=f"{key} after {step.name}")


def test_a_plain_grain_chain():
    chain = grain.MapDataset.source([example(classes=[13])]).seed(0).apply([*SSD().transforms("train"), t.Render()])
    assert set(chain[0]["classes"]) == {0, 12}


def test_other_default_boxes():
    recipe = SSD(
        image_size=512,
        steps=[8, 16, 32, 64, 128, 256, 512],
        scales=[20, 51, 133, 215, 296, 378, 460, 542],
        aspect_ratios=[[2], [2, 3], [2, 3], [2, 3], [2, 3], [2], [2]],
    )
    assert first_batch([example()], recipe, 1)["boxes"].shape == (1, 24564, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": [8, 16]}, "2 steps"),
        ({"space_to_depth": 7}, "does not divide"),
        ({"class_ids": [1, 2, 1]}, "1 more than once"),
        ({"class_ids": []}, "is empty"),
        ({"hue": 0.7}, "hue=0.7"),
        ({"use_bfloat16": True}, 'dtype="bfloat16"'),
        ({"visualize_dataloader": True}, "decoded_boxes"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        SSD(**settings)
