"""What reaches the device, and what it costs to finish there."""

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxinput
from jaxinput import recipes
from tests.test_presets import data_for
from tests.tpu.compiling import LEAST_EFFORT, ONE_HOST, collectives, compile_step, gathered, large_orders, mesh_of


def test_a_gather_and_a_collective_would_be_seen():
    table = jax.ShapeDtypeStruct((4, 100), "int32", sharding=NamedSharding(mesh_of("v5e:2x2"), PartitionSpec("data")))
    compiled = jax.jit(lambda x: (jax.numpy.take_along_axis(x, x, 1), x.sum())).lower(table).compile(LEAST_EFFORT)
    assert gathered(compiled) >= 100 and collectives(compiled) == ["all-reduce"]


def test_compact_retinanet_at_16_images_a_chip(shapes):
    mesh = mesh_of("v5e:4x4")
    loader = jaxinput.load("retinanet", data=shapes, global_batch_size=256, sharding=mesh, compact=True)
    compiled = compile_step(loader, loader.element_spec, mesh)
    assert large_orders(loader.element_spec, compiled.input_formats[0][1]) == {
        "images": (0, 1, 2),
        "anchor_matches": (0, 1),
    }
    assert (gathered(compiled), collectives(compiled)) == (0, ["all-reduce"])
    assert compiled.memory_analysis().temp_size_in_bytes < 150 << 20


@pytest.mark.parametrize(
    ("topology", "recipe", "rows"),
    [
        *((topology, recipes.RetinaNet(image_size=640), 16) for topology in ONE_HOST[::3]),
        ("v5p:2x2x1", recipes.RetinaNet(image_size=640, dtype="bfloat16", layout="HWCN"), 16),
        ("v5e:2x2", recipes.Classification(), 128),
        ("v6e:2x2", recipes.Classification(), 64),
    ],
)
def test_dense_fields_travel_row_major_and_keep_their_shapes(shapes, topology, recipe, rows):
    mesh, data = mesh_of(topology), data_for(recipe, shapes)
    loader = jaxinput.Loader(data, recipe, global_batch_size=rows * mesh.size, sharding=mesh)
    on_cpu = jaxinput.Loader(data, recipe, global_batch_size=rows * mesh.size).element_spec
    assert {key: each.shape for key, each in loader.element_spec.items()} == {k: v.shape for k, v in on_cpu.items()}
    (sent,) = loader.devices.sent_specs()
    compiled = jax.jit(loader.devices.finish).lower(sent).compile()
    orders = large_orders(sent, compiled.input_formats[0][0])
    assert "images" in orders and all(list(order) == sorted(order) for order in orders.values()), orders
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 1.5 * memory.argument_size_in_bytes


@pytest.mark.parametrize(
    ("spec", "options"),
    [(PartitionSpec("data", "model"), {}), (PartitionSpec("data"), {"microbatches": 2})],
    ids=["spatial", "microbatches"],
)
def test_other_shardings_move_no_rows_between_devices(shapes, spec, options):
    mesh, recipe = mesh_of("v5e:4x4", model=2), recipes.RetinaNet(image_size=256, max_level=4)
    sharding = NamedSharding(mesh, spec)
    loader = jaxinput.Loader(shapes, recipe, global_batch_size=64, sharding=sharding, compact=True, **options)
    assert loader.element_spec["images"].shape[-1] == 256 * 3
    assert collectives(compile_step(loader, loader.element_spec, mesh)) == ["all-reduce"]
