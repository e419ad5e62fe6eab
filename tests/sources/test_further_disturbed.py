"""The disturbances of `test_disturbed`, on the further formats.

Run as `python -m tests.sources.test_further_disturbed FOLDER SEEDS [LAYOUT...]` to try more cases.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.sources import drawn, test_disturbed
from tests.sources.drawn import CLASSES, SPLITS, _each, _pictures
from tests.sources.loose_files import write


def _tables(form, head, line, tail=""):
    return {form.format(split=split): head + "".join(map(line, items)) + tail for split, items in SPLITS.items()}


def _rows(item):
    return "".join(f"{item.name}.jpg,{','.join(map(str, box))},{CLASSES[label]}\n" for label, box in item.objects)


def _cvat(item):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    boxes = "".join(box.format(CLASSES[label], *corners) for label, corners in item.objects)
    return f'<image name="{item.name}.jpg" width="40" height="20">{boxes}</image>\n'


def _labelme(item):
    shapes = [{"label": CLASSES[n], "points": [box[:2], box[2:]], "shape_type": "rectangle"} for n, box in item.objects]
    return json.dumps({"shapes": shapes, "imagePath": f"{item.name}.jpg"}, ensure_ascii=False)


def _dota(item):
    return "".join(f"{a} {b} {c} {b} {c} {d} {a} {d} {CLASSES[label]} 0\n" for label, (a, b, c, d) in item.objects)


def _metadata(item):
    objects = [{"bbox": [a, b, c - a, d - b], "category": CLASSES[label]} for label, (a, b, c, d) in item.objects]
    return json.dumps({"file_name": f"{item.name}.jpg", "objects": objects}, ensure_ascii=False) + "\n"


def _label(item):
    return f"{item.name}.jpg,{CLASSES[item.objects[0][0]]}\n"


_HEADER = "filename,xmin,ymin,xmax,ymax,class\n"
_LABELS = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
_META = f"<annotations><meta><task><labels>{_LABELS}</labels></task></meta>"
_BY_SPLIT = _pictures("{split}/{name}")
#: The name of one with a label for each image starts with "folders".
LAYOUTS = {
    "csv by roboflow": _tables("{split}/_annotations.csv", _HEADER, _rows) | _BY_SPLIT,
    "csv without a header": _tables("{split}_labels.csv", "", _rows) | _pictures("images/{name}"),
    "cvat": _tables("{split}/annotations.xml", _META, _cvat, "</annotations>") | _pictures("{split}/images/{name}"),
    "labelme": _each("{split}/{name}.json", _labelme) | _BY_SPLIT,
    "dota": _each("{split}/labelTxt/{name}.txt", _dota) | _pictures("{split}/images/{name}"),
    "metadata": _tables("{split}/metadata.jsonl", "", _metadata) | _BY_SPLIT,
    "folders with metadata": _BY_SPLIT
    | _tables("{split}/metadata.csv", "file_name,label\n", _label),
}  # fmt: skip


@pytest.fixture(autouse=True)
def these_layouts(monkeypatch):
    monkeypatch.setattr(drawn, "LAYOUTS", LAYOUTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_reads_in_silence_and_a_disturbance_changes_nothing_or_is_named(tmp_path, layout):
    test_disturbed.test_every_layout_gives_the_dataset_and_uses_every_file_in_silence(tmp_path / "whole", layout)
    # A split whose one file is lost is refused as unknown.
    assert [each for each in test_disturbed.failures(tmp_path, layout, 0) if "has no split" not in each] == []


@pytest.mark.parametrize("layout", ["csv by roboflow", "metadata", "folders with metadata"])
def test_classes_that_are_lost_with_the_training_split_are_reported(tmp_path, layout):
    files = {name: data for name, data in LAYOUTS[layout].items() if name.startswith("val") or name.endswith(".jpg")}
    assert "class ids may not be" in test_disturbed.outcome(write(tmp_path, files), "val")[1]


if __name__ == "__main__":
    drawn.LAYOUTS = LAYOUTS
    for number, name in enumerate(sys.argv[3:] or LAYOUTS):
        for trial in range(int(sys.argv[2])):
            for line in test_disturbed.failures(Path(sys.argv[1], str(number)), name, trial):
                print(line, flush=True)
