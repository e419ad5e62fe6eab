"""Every preset at its own size. The presets take the topologies and the axis types in turn."""

import jax
import pytest

import jaxinput
from jaxinput.config import resolve
from jaxinput.config_files import presets
from jaxinput.transforms.batch_mixing import MixRows
from tests.test_presets import data_for
from tests.tpu.compiling import LEAST_EFFORT, collectives, compile_step, gathered, in_turn, mesh_of


@pytest.mark.parametrize(
    ("name", "topology", "axis_type"), [(name, *in_turn(number)) for number, name in enumerate(presets())]
)
def test_finishing_needs_no_gather_and_no_collective_but_the_means(name, topology, axis_type, shapes):
    mesh, data = mesh_of(topology, axis_type), data_for(resolve(name, {}).recipe, shapes)
    with jax.set_mesh(mesh):
        dense, compact = (
            jaxinput.load(name, data=data, global_batch_size=mesh.size, compact=flag) for flag in (False, True)
        )
        # Size buckets differ only in their numbers, so the last stands for all.
        spec, expected = compact.element_specs[-1], dense.element_specs[-1]
        compiled = compile_step(compact, spec, mesh, LEAST_EFFORT)
    found = collectives(compiled)
    if any(isinstance(each, MixRows) for each in compact.recipe.transforms("train")):  # Rows meet others' rows.
        assert "collective-permute" in found
        found = [kind for kind in found if kind != "collective-permute"]
    assert found == ["all-reduce"] * any(key.startswith("mean_num_") for key in expected)
    assert gathered(compiled) == 0
    finished = compiled.out_info[1]
    assert finished.keys() == expected.keys()
    for key, each in expected.items():
        assert (finished[key].shape, finished[key].dtype) == (each.shape, each.dtype)
        assert not each.size or compiled.output_shardings[1][key].is_equivalent_to(each.sharding, len(each.shape))
