"""Prints pip constraints that hold every dependency to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = {name: each for name, each in project["optional-dependencies"].items() if "test" not in name}
del extras["lint"]
for requirement in sorted({*project["dependencies"], *(each for extra in extras.values() for each in extra)}):
    if bound := re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)(?:,<[\w.]+)?", requirement):
        print(f"{bound[1]}=={bound[2]}")
        if bound[1] == "botocore":  # The tests need boto3, and pip would try hundreds of releases for the match.
            print(f"boto3=={bound[2]}")
    elif not requirement.startswith("jaxinput"):
        raise SystemExit(f"pyproject.toml gives {requirement!r} no lowest version.")
