"""The loaders of the README and the manual beside parameters on `jax.make_mesh`, and the example's training step."""

import functools
import inspect
import math
import runpy
import shutil

import jax
import pytest

import jaxinput
from tests.test_docs import BLOCK, PAGES, ROOT, drawn, name  # noqa: F401
from tests.tpu.compiling import LEAST_EFFORT, collectives, compile_step, gathered, in_turn, mesh_of


def loaders_of(page, drawn, tmp_path, monkeypatch):  # noqa: F811
    """Runs a page's code on CPU devices, and gives the arguments of the loaders that it makes."""
    shutil.copytree(drawn, tmp_path / "shapes")
    monkeypatch.chdir(tmp_path)
    made, original, names = [], jaxinput.Loader.__init__, {"__name__": "__main__"}

    @functools.wraps(original)  # Configs take their keys from its signature.
    def watched(self, *arguments, **options):
        original(self, *arguments, **options)
        made.append(dict(list(inspect.signature(original).bind(self, *arguments, **options).arguments.items())[1:]))

    with monkeypatch.context() as patch, jax.set_mesh(None):
        patch.setattr(jaxinput.Loader, "__init__", watched)
        for block in BLOCK.findall(page.read_text()):
            exec(compile(block, page, "exec"), names)
    return [options for options in made if not options.get("as_numpy")]


def compile_on(mesh, options, *, own_program):
    """A loader that was given a sharding gets the mesh. Any other must find it set, as the manual says.

    `own_program` also compiles the program by which the loader finishes a dense batch before the step.
    """
    size = math.lcm(options["global_batch_size"], mesh.size * (options.get("microbatches") or 1))
    given = options.get("sharding") is not None
    with jax.set_mesh(None if given else mesh):
        loader = jaxinput.Loader(**options | {"global_batch_size": size, "sharding": mesh if given else None})
        compiled = compile_step(loader, loader.element_specs[-1], mesh, LEAST_EFFORT)
        assert set(collectives(compiled)) <= {"all-reduce"}
        if own_program and not loader.options.compact:
            compiled = compile_step(loader.devices, loader.devices.sent_specs()[-1], mesh, LEAST_EFFORT)
            assert gathered(compiled) == 0


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name)
def test_every_example_of_the_manual_on_every_topology(page, drawn, tmp_path, monkeypatch):  # noqa: F811
    for first, options in enumerate(loaders_of(page, drawn, tmp_path, monkeypatch), PAGES.index(page)):
        for number in range(first, first + 24):
            compile_on(mesh_of(*in_turn(number)), options, own_program=number == first)


@pytest.mark.parametrize("topology", ["v5e:4x4", "tpu7x:4x8x8"])
def test_the_example_s_whole_training_step(shapes, topology):
    example, mesh = runpy.run_path(str(ROOT / "examples/train_detector.py")), mesh_of(topology)
    args = example["parse_arguments"](["--batch-size", str(2 * mesh.size)])
    loader = example["make_loader"](args, shapes, mesh, compact=True)
    first_state, train_step, _ = example["make_functions"](args, loader, mesh)
    compiled = train_step.lower(first_state.eval_shape(), loader.element_spec).compile()
    assert (set(collectives(compiled)), gathered(compiled)) == ({"all-reduce"}, 0)
