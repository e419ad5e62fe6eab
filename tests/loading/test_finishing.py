"""Shardings, layouts, global means and compact batches."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import ConfigError, recipes, transforms
from tests.promises import assert_same, fits

AUTO = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "model"))
EXPLICIT = jax.make_mesh((4, 2), ("data", "model"))


def detector(source, options=(), **settings):
    recipe = recipes.EfficientDet(**{"image_size": (32, 48), "max_level": 4, **settings})
    return jaxinput.Loader(source, recipe, **{"global_batch_size": 8, **dict(options)})


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT])
@pytest.mark.parametrize("spec", [P(), P("data"), P(("model", "data")), P("data", "model"), P(None, "data", "model")])
def test_any_sharding_gives_the_same_batch(shapes, mesh, spec):
    loader = detector(shapes, {"sharding": NamedSharding(mesh, spec)})
    batch = next(iter(loader))
    assert fits(batch, loader.element_spec)
    assert batch["images"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)
    assert batch["box_targets_3"].sharding.is_equivalent_to(NamedSharding(mesh, P(*spec[:1])), 4)
    assert_same(batch, detector(shapes).batch_at(0, local=True))


def test_a_sharding_per_key(shapes):
    shardings = {"images": NamedSharding(AUTO, P("data")), "cls_targets_3": NamedSharding(AUTO, P("data", "model"))}
    batch = detector(shapes, {"sharding": shardings}).batch_at(0)
    assert [batch[key].sharding.spec for key in ("cls_targets_3", "index")] == [P("data", "model"), P("data")]
    with pytest.raises(ConfigError, match="Did you mean 'images'"):
        detector(shapes, {"sharding": {"image": shardings["images"]}}).batch_at(0)


def test_a_sharding_that_cannot_split_the_pictures_is_refused(shapes):
    with pytest.raises(ConfigError, match=r"Axis 1 of 'images' \(8, 33, 33, 3\) cannot be split over 2"):
        detector(shapes, {"sharding": NamedSharding(AUTO, P("data", "model"))}, image_size=33).batch_at(0)


def test_a_step_compiles_from_the_spec_and_runs_under_another_mesh(shapes):
    loader = detector(shapes)
    step = jax.jit(lambda batch: batch["images"].max()).lower(loader.element_spec).compile()
    with jax.set_mesh(EXPLICIT):
        batch = next(iter(loader))
    assert step(batch) == np.asarray(batch["images"]).max()


@pytest.mark.parametrize(
    ("settings", "order", "spec"),
    [
        ({"layout": "NCHW"}, (0, 3, 1, 2), P("data", None, "model")),
        ({"layout": "HWCN"}, (1, 2, 3, 0), P("model", None, None, "data")),
        ({"layout": "HWNC"}, (1, 2, 0, 3), P("model", None, "data")),
    ],
)
def test_the_sharding_follows_its_axes_through_a_layout(shapes, settings, order, spec):
    loader = detector(shapes, {"sharding": NamedSharding(EXPLICIT, P("data", "model"))}, **settings)
    batch = loader.batch_at(0)
    assert fits(batch, loader.element_spec)
    assert batch["images"].sharding.is_equivalent_to(NamedSharding(EXPLICIT, spec), 4)
    assert_array_equal(batch["images"], detector(shapes).batch_at(0, local=True)["images"].transpose(order))


def test_space_to_depth_merged_rows_and_transposed_labels(shapes):
    plain = detector(shapes).batch_at(0, local=True)
    loader = detector(shapes, layout="HWNC", space_to_depth=2, merge_rows=True, transpose_labels=True)
    batch = loader.batch_at(0)
    assert fits(batch, loader.element_spec)
    assert batch["images"].sharding.shard_shape(batch["images"].shape) == (16 * 24, 1, 12)
    assert_array_equal(np.asarray(batch["images"])[24 + 2, 5], plain["images"][5, 2:4, 4:6].ravel())
    assert_array_equal(batch["box_targets_3"], np.moveaxis(plain["box_targets_3"], 0, -1))
    with pytest.raises(ConfigError, match="space_to_depth=5 does not divide"):
        detector(shapes, space_to_depth=5)


def test_means_cover_the_valid_rows_and_padding_rows_train_nothing(shapes):
    batch = detector(shapes, {"mode": "eval"}).batch_at(4)
    classes = np.concatenate([np.asarray(batch[f"cls_targets_{level}"]).reshape(8, -1) for level in (3, 4)], axis=1)
    assert (
        np.asarray(batch["mean_num_positives"])[:, 0].tolist() == [np.float32((classes >= 0).sum() / 5)] * 5 + [0] * 3
    )
    assert (classes[5:] == -2).all()
    assert (np.asarray(batch["groundtruth_data"])[5:] == [-1, -1, -1, -1, 0, -1, -1]).all()
    assert np.asarray(batch["source_ids"]).tolist() == [33, 34, 35, 36, 37, -1, -1, -1]


def test_means_do_not_overflow():
    batch = {"valid": np.ones(65_536, bool), "mean_num_negatives": np.full((65_536, 1), 2_000_000, np.int32)}
    means = jax.jit(transforms.GlobalMeans().finish)(batch)["mean_num_negatives"]
    assert (np.asarray(means) == 2_000_000).all()


@pytest.mark.parametrize(
    ("recipe", "mesh"),
    [
        (recipes.EfficientDet(image_size=64, max_level=4, include_mask=True, max_instances_per_image=2), AUTO),
        (recipes.EfficientDet(image_size=64, max_level=4, scale_range=True, layout="NCHW"), EXPLICIT),
        (recipes.RetinaNet(image_size=64, max_level=4, anchor_weights=True, unmatched_threshold=0.3), EXPLICIT),
    ],
)
def test_compact_batches_finish_into_the_dense_ones(shapes, recipe, mesh):
    options = {"global_batch_size": 8, "sharding": NamedSharding(mesh, P("data", "model")), "max_examples": 7}
    dense, compact = (jaxinput.Loader(shapes, recipe, compact=flag, **options) for flag in (False, True))
    (expected,), (small,) = dense, compact
    assert fits(small, compact.element_spec)
    assert dense.finish(expected) is expected
    finished = jax.jit(compact.finish)(small)
    assert fits(compact.finish(small), dense.element_spec)
    for key, value in expected.items():
        grey_level = 1 / 57.12 / (127.5 if getattr(recipe, "scale_range", False) else 1)
        tolerance = grey_level if key == "images" else 1e-5 if key.startswith("box_targets") else 0
        assert_allclose(finished[key], value, rtol=0, atol=tolerance, strict=True, err_msg=key)
    with pytest.raises(ConfigError, match="Call finish once"):
        compact.finish(finished)


def test_the_compact_table_holds_every_box_of_a_crowded_image():
    corners = np.array([(y, x, y + 8, x + 8) for y in range(0, 160, 8) for x in range(0, 160, 8)])
    source = [{"image": np.zeros((160, 160, 3), np.uint8), "boxes": corners, "classes": np.arange(1, 401)}]
    dense, compact = (
        detector(source, {"mode": "eval", "compact": flag}, image_size=160, anchor_scale=1) for flag in (False, True)
    )
    classes = compact.finish(compact.batch_at(0, local=True))["cls_targets_3"]
    assert_array_equal(classes, dense.batch_at(0, local=True)["cls_targets_3"])
    assert set(classes[0].ravel()) >= set(range(400))


def test_compact_padding_does_not_depend_on_the_first_example():
    source = [{"image": np.zeros((side, 8, 3), np.uint8)} for side in (8, 4)]
    steps = [transforms.Pad(image_size=8), transforms.Normalize(mean_rgb=2, stddev_rgb=1)]
    loader = jaxinput.Loader(source, steps, global_batch_size=8, mode="eval", compact=True)
    with jax.numpy_rank_promotion("raise"):
        assert (np.asarray(loader.finish(loader.batch_at(0))["images"])[:2] == -2).all()
    fading = jaxinput.Loader(source, [steps[0], transforms.Normalize(until_step=1)], global_batch_size=8, compact=True)
    with pytest.raises(ConfigError, match="differs between examples"):
        fading.batch_at(1)


def test_a_compact_d0_image_is_under_900_kilobytes(shapes):
    spec = jaxinput.Loader(shapes, recipes.EfficientDet(), global_batch_size=8, compact=True).element_spec
    assert sum(field.size * field.dtype.itemsize for field in spec.values()) / 8 < 900_000


def dim(example):
    return {**example, "image": example["image"] * np.float32(0.9)}


def two_canvases(source, **options):
    sizes = {"image_size": [128, 192], "short_side_image_size": 120, "long_side_max_image_size": 190}
    recipe = jaxinput.load("mask_rcnn_short_long", data=source, global_batch_size=8, **sizes).recipe
    return jaxinput.Loader(source, recipe.insert(dim, before="normalize"), global_batch_size=8, **options)


def test_finish_tells_size_buckets_apart_when_the_images_stay_dense(shapes):
    dense, compact = two_canvases(shapes), two_canvases(shapes, compact=True)
    seen = set()
    for step in range(3):
        expected, small = dense.batch_at(step, local=True), compact.batch_at(step, local=True)
        seen.add(expected["images"].shape)
        for key, value in compact.finish(small).items():
            assert_allclose(value, expected[key], rtol=0, atol=1e-2 if "mask" in key else 1e-5, err_msg=key)
    assert len(seen) == 2
    with pytest.raises(ConfigError, match="tell its size bucket"):
        compact.finish({key: value for key, value in small.items() if key != "images"})


@pytest.mark.parametrize(
    ("mesh", "spec", "compact"), [(AUTO, P("data"), False), (EXPLICIT, P("data", "model"), True), (AUTO, P(), False)]
)
def test_microbatches_are_the_batch_reshaped(shapes, mesh, spec, compact):
    options = {"global_batch_size": 24, "sharding": NamedSharding(mesh, spec), "compact": compact, "max_examples": 20}
    flat, split = detector(shapes, options), detector(shapes, {**options, "microbatches": 3})
    (batch,) = split
    assert fits(batch, split.element_spec)
    assert batch["images"].sharding.is_equivalent_to(NamedSharding(mesh, P(None, *spec)), 5)
    expected = {
        key: np.reshape(np.asarray(x), (3, 8, *x.shape[1:])) for key, x in flat.finish(flat.batch_at(0)).items()
    }
    assert_same(split.finish(batch), expected)
    assert_same(split.batch_at(0, local=True), batch)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT])
def test_microbatches_move_no_row_between_devices(shapes, mesh):
    options = {"global_batch_size": 16, "sharding": NamedSharding(mesh, P("data")), "compact": True}
    flat, split = (detector(shapes, {**options, "microbatches": count}, layout="HWCN") for count in (None, 2))
    program = jax.jit(split.finish).lower(split.element_spec).compile().as_text()
    assert "all-reduce" in program  # The mean, of one number.
    assert not any(name in program for name in ("all-to-all", "all-gather", "collective-permute"))
    images = np.asarray(flat.finish(flat.batch_at(0))["images"])
    assert_array_equal(split.finish(split.batch_at(0))["images"], np.stack([images[..., :8], images[..., 8:]]))


def test_microbatches_with_a_sharding_per_key(shapes):
    shardings = {"images": NamedSharding(AUTO, P(("data", "model"))), "index": NamedSharding(AUTO, P("data"))}
    loader = detector(shapes, {"sharding": shardings, "global_batch_size": 32, "microbatches": 2})
    assert_same(loader.batch_at(1), loader.batch_at(1, local=True))
    with pytest.raises(ConfigError, match=r"in each of 2 microbatches.*global_batch_size=16"):
        detector(shapes, {"microbatches": 2})


def test_numpy_batches_feed_pmap(shapes):
    loader = detector(shapes, {"as_numpy": True, "max_steps": 2})
    for step, batch in enumerate(loader):
        assert all(type(value) is np.ndarray for value in batch.values())
        assert {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in batch.items()} == loader.element_spec
        assert_same(batch, detector(shapes).batch_at(step))
    assert_array_equal(jax.pmap(lambda index: index + 1)(batch["index"].reshape(8, 1))[:, 0], batch["index"] + 1)


def test_an_output_that_nothing_produces_is_warned_of(shapes, caplog):
    class Misspelt(recipes.RetinaNet):
        def _outputs(self, mode):
            return (*super()._outputs(mode), "clases")

    jaxinput.Loader(shapes, recipes.RetinaNet(image_size=128), global_batch_size=8).batch_at(0, local=True)
    assert not caplog.messages
    jaxinput.Loader(shapes, Misspelt(image_size=128), global_batch_size=8).batch_at(0, local=True)
    (message,) = caplog.messages
    assert "nothing produces: 'clases'. Did you mean 'classes'?" in message
