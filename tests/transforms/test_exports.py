import re
from pathlib import Path

from jaxinput import transforms


def test_the_manual_lists_every_transform_under_its_default_name():
    page = (Path(__file__).parents[2] / "docs/transforms.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)` \|(?: `(\w+)` \|)?", page, re.MULTILINE))
    kinds = {name: getattr(transforms, name) for name in transforms.__all__}
    assert listed == {name: getattr(kind, "name", "") for name, kind in kinds.items()}
