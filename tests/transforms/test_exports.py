import dataclasses
import re
from pathlib import Path

from jaxinput import transforms


def test_the_manual_lists_every_transform_under_its_default_name():
    page = (Path(__file__).parents[2] / "docs/transforms.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)` \|(?: `(\w+)` \|)?", page, re.MULTILINE))
    kinds = {name: getattr(transforms, name) for name in transforms.__all__}
    defaults = {name: dataclasses.fields(kind)[0].default for name, kind in kinds.items()}
    assert listed == {name: "" if value is dataclasses.MISSING else value for name, value in defaults.items()}
