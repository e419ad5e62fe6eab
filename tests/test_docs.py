"""Runs each page's Python blocks in order, and follows its links."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxinput
from tests.transforms.scenes import FIELDS, SCENES, assert_on_objects, rows_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    return jaxinput.write_shapes(tmp_path_factory.mktemp("docs"), 24, image_sides=(160, 240)).parent


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name)
def test_the_code_runs(page, drawn, tmp_path, monkeypatch):
    shutil.copytree(drawn, tmp_path / "shapes")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_is_current_and_every_name_has_a_summary():
    page = runpy.run_path(ROOT / "docs/make_api.py")["page"]()
    assert re.findall(r"^### (.*)\n\n\n", page, re.MULTILINE) == []
    assert (ROOT / "docs/api.md").read_text() == page, "Run python docs/make_api.py."


def test_the_manuals_transform_and_detector_are_right_for_every_kind_of_field():
    blocks = [block for block in BLOCK.findall((ROOT / "docs/extending.md").read_text()) if "@dataclasses" in block]
    names = {"__name__": "__main__", "np": np, "recipes": jaxinput.recipes, "transforms": jaxinput.transforms}
    exec("".join(blocks), names)
    recipe = names["Centres"](fields=FIELDS, keep=["masks"], max_instances_per_image=4)
    loader = jaxinput.Loader(SCENES, recipe, global_batch_size=8)
    batch = loader.batch_at(0, local=True)
    assert sum(map(assert_on_objects, rows_of(batch))) == sum(len(scene["boxes"]) for scene in SCENES)
    np.testing.assert_allclose(
        loader.to_original(batch, batch["boxes"])[:, 0], [SCENES[at]["boxes"][0] for at in batch["index"]], atol=1e-3
    )
    card = jaxinput.show(loader)._batches[0].cards[0]
    assert (len(card.instances.boxes), card.masks is None) == (np.count_nonzero(batch["centres"][0]), False)
