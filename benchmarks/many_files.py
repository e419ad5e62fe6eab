"""Times opening datasets of many small files: first, again, and with the index that `jaxinput index` stores.

    python benchmarks/many_files.py FOLDER --files 200000 2000000 --layout folder yolo

The datasets are made of hard links, and are kept in FOLDER for the next run. Each opening is a new process.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

_LINKS_A_FILE = 50_000
_CLASSES = 1000
_TIMED = """
import resource, sys, time
start = time.perf_counter()
import jaxinput
jaxinput.open_source
imported = time.perf_counter()
source = jaxinput.open_source(sys.argv[1])
source[len(source) - 1], source.fingerprint
end, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(f"{end - imported:7.2f} s after {imported - start:.2f} s of imports, {peak / 1024:,.0f} MB")
"""


def draw(folder: Path, layout: str, files: int) -> None:
    """Class folders; or YOLO, in which half of the files are labels."""
    picture = io.BytesIO()
    Image.new("RGB", (16, 16)).save(picture, "JPEG")
    if layout == "folder":
        parts = {"{group}/{number:07}.jpg": picture.getvalue()}
    else:
        parts = {"images/{number:07}.jpg": picture.getvalue(), "labels/{number:07}.txt": b"0 0.5 0.5 0.25 0.25\n"}
    count = files // len(parts)
    for form, content in parts.items():
        for group in range(_CLASSES):
            (folder / form.format(group=group, number=0)).parent.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            path = f"{folder}/{form.format(group=number * _CLASSES // count, number=number)}"
            if number % _LINKS_A_FILE == 0:
                Path(first := path).write_bytes(content)
            else:
                os.link(first, path)
    if layout == "yolo":
        (folder / "classes.txt").write_text("thing\n")


def main() -> None:
    steps = ["first", "again", "index", "stored"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, nargs="+", default=[200_000])
    parser.add_argument("--layout", choices=["folder", "yolo"], nargs="+", default=["folder"])
    parser.add_argument("--steps", choices=steps, nargs="*", default=steps)
    arguments = parser.parse_args()
    for layout in arguments.layout:
        for files in arguments.files:
            folder = arguments.folder / f"{layout}-{files}"
            if not folder.exists():
                draw(folder, layout, files)
            with tempfile.TemporaryDirectory() as cache:
                for step in arguments.steps:
                    if step == "first":
                        shutil.rmtree(folder / ".jaxinput", ignore_errors=True)
                    if step == "stored":
                        shutil.rmtree(cache, ignore_errors=True)
                    program = ["-m", "jaxinput", "index", "--data"] if step == "index" else ["-c", _TIMED]
                    environment = {**os.environ, "JAXINPUT_CACHE": cache}
                    output = subprocess.check_output([sys.executable, *program, folder], env=environment, text=True)
                    if step != "index":
                        print(f"{layout:6} {files:>9,} files, {step:6} {output}", end="", flush=True)


if __name__ == "__main__":
    main()
