"""Meshes, memory kinds, locality, and the shapes in which fields travel. Real TPU orders are in tests/tpu."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinput
from jaxinput import ConfigError, recipes
from jaxinput.loading.devices import placement, wire
from jaxinput.ops import lookup
from tests.loading.test_finishing import AUTO, EXPLICIT, detector
from tests.promises import assert_same, fits

BACKWARDS = np.array(jax.devices()[::-1])


def grid(*names, axis_type=AxisType.Auto):
    return Mesh(BACKWARDS.reshape((8,) if len(names) == 1 else (4, 2)), names, (axis_type,) * len(names))


def numbers(**options):
    return jaxinput.Loader([{"x": np.int32(n)} for n in range(64)], [], **{"global_batch_size": 8, **options})


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_step_mixes_the_batch_with_parameters_on_the_mesh_that_is_set(shapes, axis_type, caplog):
    with jax.set_mesh(grid("x", axis_type=axis_type)):
        weight, batch = jax.device_put(np.float32(2), P()), detector(shapes).batch_at(0)
        result = jax.jit(lambda weight, batch: weight * batch["images"].max())(weight, batch)
    assert result == 2 * np.asarray(batch["images"]).max()
    assert "mesh" not in caplog.text


@pytest.mark.parametrize(
    ("names", "spec"),
    [(["x"], P("x")), (["data", "model"], P("data")), (["model", "batch"], P("batch")),
     (["data", "fsdp"], P(("data", "fsdp"))), (["x", "y"], P(("x", "y")))],
)  # fmt: skip
def test_a_mesh_alone_splits_the_batch_over_its_data_axes(names, spec):
    assert numbers(sharding=grid(*names)).batch_at(0)["x"].sharding == NamedSharding(grid(*names), spec)


def test_specs_take_the_mesh_that_is_set_when_the_loader_is_made(shapes):
    with jax.set_mesh(EXPLICIT):
        forms = P("data", "model"), {"images": P("data", "model")}
        loaders = [detector(shapes, {"sharding": form}) for form in forms]
        loaders.append(detector(shapes, {"sharding": NamedSharding(EXPLICIT.abstract_mesh, forms[0])}))
    for loader in loaders:
        assert loader.element_spec["images"].sharding == NamedSharding(EXPLICIT, P("data", "model"))


def test_a_mesh_that_does_not_fit_is_refused_at_once():
    with pytest.raises(ConfigError, match=r"no mesh is set. Call jax.set_mesh"):
        numbers(sharding=P("data"))
    with pytest.raises(ConfigError, match=r"global_batch_size=6 .* 4 shards.*global_batch_size=8.*'model': 2"):
        numbers(sharding=AUTO, global_batch_size=6)
    for sharding, message in [("data", "must be a Mesh"), ({}, "empty dict"), ({"x": 3}, "must be a Mesh")]:
        with pytest.raises(ConfigError, match=message):
            numbers(sharding=sharding)
    for spec in (P("rows"), P("data", "data")):
        with jax.set_mesh(AUTO), pytest.raises(ConfigError, match=r"does not fit the mesh \{'data': 4"):
            numbers(sharding=spec)


def test_a_mesh_that_is_set_too_late_is_warned_of(caplog):
    loader = numbers()
    with jax.set_mesh(grid("data")):
        next(iter(loader))
    assert "the mesh that has been set since is another" in caplog.text


@pytest.mark.parametrize("compact", [False, True])
def test_batches_in_pinned_host_memory(shapes, compact):
    sharding = NamedSharding(AUTO, P("data"), memory_kind="pinned_host")
    loader, plain = (detector(shapes, {"sharding": each, "compact": compact}) for each in (sharding, AUTO))
    for step in (0, 1):
        batch = loader.batch_at(step)
        assert {value.sharding.memory_kind for value in batch.values()} == {"pinned_host"}
        assert fits(batch, loader.element_spec)
        assert_same(loader.finish(batch), plain.finish(plain.batch_at(step)))
    if compact:
        total = jax.jit(lambda batch: (done := loader.finish(batch))["cls_targets_3"].sum() + done["index"].sum())
        assert total(batch) == total(plain.batch_at(1))


def test_nothing_is_transferred_implicitly(shapes):
    with jax.transfer_guard("disallow"):
        batches = [detector(shapes, {"max_steps": 2}).batch_at(step) for step in (0, 1)]
    assert_same(batches[1], detector(shapes).batch_at(1, local=True))


@pytest.mark.parametrize(("locality", "warned"), [(2, True), (8, False), (16, False)])
def test_locality_that_does_not_suit_the_order_of_the_devices(monkeypatch, caplog, locality, warned):
    """This host has every other device."""
    blocks = placement._blocks
    monkeypatch.setattr(placement, "_blocks", lambda *given: dict(list(blocks(*given).items())[::2]))
    assert numbers(global_batch_size=16, locality=locality).element_spec
    assert ("reads 2 of the parts, 100% of the data, to build 50% of the rows. locality=8" in caplog.text) == warned
    assert ("locality" in caplog.text) == warned


@pytest.fixture
def like_a_tpu(monkeypatch):
    """Devices that store only arrays of one row-major form as they come, which is at most `rank` axes."""

    def choose(rank):
        order = lambda device, shape, dtype: tuple(range(len(shape)))[:: 1 if len(shape) <= rank else -1]  # noqa: E731
        monkeypatch.setattr(wire, "axis_order", order)
        monkeypatch.setattr(wire, "LARGE_BYTES", 500)
        monkeypatch.setattr(wire, "_LANES", 1)

    return choose


@pytest.mark.parametrize(
    ("rank", "options", "travels_as"),
    [
        (3, {"sharding": AUTO}, (8, 32, 144)),
        (2, {"sharding": EXPLICIT}, (8, 4608)),
        (3, {"sharding": NamedSharding(EXPLICIT, P("data", None, "model"))}, (8, 32, 144)),
        (2, {"sharding": NamedSharding(AUTO, P("data", "model"))}, (8, 4608)),
        (2, {"sharding": NamedSharding(AUTO, P("data", None, "model"))}, (8, 32, 48, 3)),
        (4, {"sharding": AUTO, "microbatches": 2}, (2, 4, 32, 144)),
    ],
)
@pytest.mark.parametrize("compact", [False, True])
def test_the_shape_of_travel_changes_no_batch(shapes, like_a_tpu, rank, options, travels_as, compact):
    plain = detector(shapes, {**options, "compact": compact})
    expected, built = plain.finish(plain.batch_at(1)), plain.batch_at(1, local=True)
    like_a_tpu(rank)
    loader = detector(shapes, {**options, "compact": compact})
    batch = [loader.batch_at(step) for step in (0, 1)][1]
    assert loader.devices.sent_specs()[0]["images"].shape == travels_as
    assert fits(batch, loader.element_spec) and (compact or loader.element_spec == plain.element_spec)
    assert_same(loader.finish(batch), expected)
    assert_same(loader.batch_at(1, local=True), batch)
    assert_same(loader.finish(built), plain.finish(built))


def test_buckets_of_the_same_area_stay_apart(shapes, like_a_tpu):
    like_a_tpu(2)
    sides = {"image_size": (64, 128), "short_side_image_size": 64, "long_side_max_image_size": 128}
    recipe = recipes.MaskRCNN(resize="short_long", include_mask=False, max_level=4, **sides)
    specs = jaxinput.Loader(shapes, recipe, global_batch_size=8, compact=True).element_specs
    assert len({spec["images"].shape for spec in specs}) == 2


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_a_lookup_by_product_gives_every_bit(seed):
    rng = np.random.default_rng(seed)
    bits, index = rng.integers(-(2**31), 2**31, (2, 3, 300), np.int32), rng.integers(0, 300, (3, 50), np.int32)
    columns = [bits[0].view(np.float32), bits[1]]
    for found, expected in zip(jax.jit(lookup.by_product)(columns, index), lookup.lookup(columns, index), strict=True):
        np.testing.assert_array_equal(np.asarray(found).view(np.int32), expected.view(np.int32))
