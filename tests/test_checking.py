import json
import os

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from jaxinput import recipes
from jaxinput.checking.report import ClassCount, Spread
from jaxinput.checking.scan import check
from jaxinput.cli.main import main
from jaxinput.errors import StorageError
from jaxinput.parallel import parallel_map
from jaxinput.recipes import Buckets
from jaxinput.sources.opening import open_source
from tests.sources import drawn
from tests.sources.loose_files import annotation, coco, image, picture, write

SMALL = {"image_size": 32, "max_level": 4}


def found(report):
    return [(each.index, each.severity, each.kind, each.count) for each in report.findings]


def run(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)])


@pytest.fixture
def flawed(tmp_path):
    """Records 1 and 2 cannot be read, and record 3 has a bad mask."""
    images = [image(100 + n, f"{n}.jpg") for n in range(12)] + [image(112, "tall.jpg", height=50)]
    annotations = [
        annotation(100, id=7, iscrowd=1),
        annotation(100, id=7, category_id=2),
        annotation(100, segmentation=[[1, 1, 2, 2]]),
        annotation(103, segmentation={"size": [20, 40], "counts": [5]}),
        annotation(104, [30, 5, 20, 5]),
        annotation(104, [5, 5, 0, 4]),
    ]
    files = {f"{n}.jpg": picture() for n in range(12) if n != 2} | {"1.jpg": picture()[:-200], "tall.jpg": picture(50)}
    return write(tmp_path, {"labels.json": coco(images, annotations, {1: "cat", 2: "\x1b[2Jdog", 3: "emu"}), **files})


def test_every_problem_is_listed_by_record(flawed):
    report = check(open_source(flawed))
    assert found(report) == [
        (None, "warning", "repeated_annotation_ids", 1),
        (0, "warning", "short_polygons", 1),
        (1, "error", "unreadable", 1),
        (2, "error", "unreadable", 1),
        (3, "error", "bad_mask", 1),
        (4, "warning", "boxes_clipped", 1),
        (4, "warning", "boxes_dropped", 1),
    ]
    truncated = report.findings[2]
    assert truncated.id == 101 and "1.jpg" in truncated.where and "truncated" in truncated.message
    assert (report.would_fail, report.records, report.bad_records) == (True, 13, 3)
    assert (report.heights, report.widths) == (Spread(20, 20, 50), Spread(40, 40, 40))
    assert (report.instances, report.instances_per_record.most, report.fullest_record) == (6, 3, 0)
    assert report.records_without_instances == 8
    assert report.classes[::2] == [ClassCount(1, "cat", 5, 3), ClassCount(3, "emu", 0, 0)]


def test_a_recipe_decides_what_fails_and_says_what_it_drops(flawed):
    source, recipe = (
        open_source(flawed),
        recipes.EfficientDet(**SMALL, max_instances_per_image=1, jitter_min=1, jitter_max=1),
    )
    report = check(source, recipe)
    assert [each for each in found(report) if each[1] != "warning"] == [
        (0, "config", "crowds_dropped", 1),
        (0, "config", "instances_cut", 1),
        (1, "error", "unreadable", 1),
        (2, "error", "unreadable", 1),
    ]
    assert report.would_fail and not check(source, recipe, on_error="skip").would_fail
    assert (0, "config", "instances_cut", 2) in found(check(source, recipe, mode="eval"))
    assert (3, "error", "bad_mask", 1) in found(
        check(source, recipes.EfficientDet(**SMALL, include_mask=True), mode="eval")
    )
    strict = recipes.EfficientDet(**SMALL, max_instances_per_image=2, strict_instances=True)
    assert (0, "error", "recipe_failed", 1) in found(check(source, strict, mode="eval"))


def test_a_record_that_the_recipe_leaves_out_cannot_stop_it(flawed):
    class FirstOnly(recipes.EfficientDet):
        def _buckets(self, source, mode):
            return Buckets(np.where(np.arange(len(source)) == 0, 0, -1), [{}])

    report = check(open_source(flawed), FirstOnly(**SMALL))
    assert not report.would_fail
    assert [each.index for each in report.findings if each.kind == "records_left_out"] == list(range(1, 13))


def test_what_a_loader_never_skips_fails_even_with_skipping():
    examples = [{"x": np.zeros(3 if n == 9 else 2), "label": n % 2} for n in range(20)]
    report = check(examples, [], on_error="skip")
    assert report.would_fail and found(report) == [(9, "error", "recipe_failed", 1)]
    assert report.classes == [ClassCount(0, None, 10, 10), ClassCount(1, None, 10, 10)] and report.heights is None
    report = check(examples[:9], [lambda example: {"y": 1 // example["label"]}], on_error="skip")
    assert report.would_fail and "ZeroDivisionError" in report.findings[0].message
    assert check([{"image": b"junk"}, {"image": picture()}], on_error="skip").would_fail


def test_failing_storage_is_not_blamed_on_a_record():
    class Down(list):
        def __getitem__(self, index):
            raise StorageError("down")

    with pytest.raises(StorageError):
        check(Down([None]))


def test_exactly_the_corrupt_records_of_many_are_named():
    corrupt, good = list(range(17, 1100, 100)), picture(8, 8)
    report = check([{"image": good[:-9] if n in corrupt else good} for n in range(1100)])
    assert [each.index for each in report.findings] == corrupt


def test_worker_processes_give_the_same_report(flawed):
    source, recipe = open_source(flawed), recipes.EfficientDet(**SMALL, max_instances_per_image=1)
    assert check(source, recipe, num_workers=1) == check(source, recipe, num_workers=0)


def test_workers_cover_each_index_once_and_none_outlives_a_failure():
    def run_with(function):
        return list(parallel_map(function, range(101), num_workers=2))

    before = set(psutil.Process().children())
    indices, processes = zip(*run_with(lambda index: (index, os.getpid())), strict=True)
    assert list(indices) == list(range(101)) and os.getpid() not in processes
    with pytest.raises(ZeroDivisionError):
        run_with(lambda index: 1 // (index - 70))
    with pytest.raises(ChildProcessError, match="exit code 3"):
        run_with(lambda index: index == 70 and os._exit(3))
    assert set(psutil.Process().children()) <= before


def test_the_command_prints_a_report_and_fails(flawed):
    result = run("--data", flawed)
    assert result.exit_code == 1 and result.stdout.endswith("Training would fail on 3 of 13 records.\n")
    assert "2.jpg does not exist" in result.stdout and "\\x1b[2Jdog" in result.stdout


def test_the_command_takes_a_config_and_gives_json(flawed):
    result = run("efficientdet_d0", "--data", flawed, "--set", "image_size=128", "--set", "on_error=skip", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["would_fail"], report["version"]) == (0, False, 1)
    assert [each["id"] for each in report["findings"] if each["severity"] == "error"] == [101, 102]


def test_a_dataset_that_does_not_open_is_json_too(tmp_path):
    result = run("--data", tmp_path / "lost", "--json")
    assert result.exit_code == 1 and "does not exist" in json.loads(result.stdout)["error"]
    assert run().exit_code == 2


def test_advice_comes_in_the_command_lines_spelling_and_works(tmp_path):
    labels = coco([image(height=7)], [annotation(category_id=0)])
    data = ("--data", write(tmp_path, {"labels.json": labels, "a.jpg": picture()}))
    assert run(*data).output.endswith("--source-option class_offset=1\n")
    data += ("--source-option", "class_offset=1")
    assert "check_sizes=False" in run(*data).output
    assert run(*data, "--source-option", "check_sizes=False").exit_code == 0


def test_real_data_passes(shared):
    result = run("--data", shared / "data/foreign/voc/bccd", "--json")
    dropped = [each["id"] for each in json.loads(result.stdout)["findings"] if each["kind"] == "boxes_dropped"]
    assert result.exit_code == 0 and dropped == ["BloodImage_00338", "BloodImage_00343"]


def test_a_dataset_without_a_usable_box_fails_unless_it_is_for_prediction(tmp_path):
    content = coco(annotations=[annotation(bbox=[50, 5, 5, 5]), annotation(bbox=[5, 5, 0, 0])])
    result = run("--data", write(tmp_path, {"labels.json": content, "a.jpg": picture()}))
    assert result.exit_code == 1 and result.stdout.startswith("Error: None of the 2 boxes has an area")
    assert result.stdout.endswith("This dataset cannot train.\n") and "predict" not in result.stdout
    assert not check(open_source(tmp_path), mode="predict").would_fail


@pytest.mark.parametrize("layout", ["coco", "yolo with lists", "folders", "records"])
def test_other_splits_are_compared(tmp_path, layout, monkeypatch):
    oak, yew = drawn.SPLITS["train"][0].data, drawn.SPLITS["val"][0].data
    files = {name: oak if data == yew else data for name, data in drawn.LAYOUTS[layout].items()}
    if layout == "records":
        files["val-00001-of-00002.tfrecord"] = files["train-00000-of-00002.tfrecord"]
    source = open_source(write(tmp_path, files), split="val")
    findings = check(source).findings
    shared = [each for each in findings if each.kind == "picture_in_two_splits"]
    assert len(shared) == (3 if layout == "records" else 1) and "train" in shared[0].message
    lacking = [each.message for each in findings if each.kind == "classes_lacking"]
    assert len(lacking) == (layout != "records") and all("never in this one (1: 'cup')" in each for each in lacking)
    assert not check(source, compare_splits=False).findings


def test_the_findings_come_first_and_every_file_is_counted(tmp_path):
    files = {"a.jpg": picture(), "a.txt": "0 0.5 0.5 0.5 0.5\n" * 3, "classes.txt": "cat", "b.heic": "", "README": ""}
    lines = run("--data", write(tmp_path, files)).stdout.splitlines()
    assert (
        lines[0].startswith("Warning: Images in other formats") and "Warning: duplicate_boxes (2 in 1 record)" in lines
    )
    start = lines.index("Files      3 used, 2 left")
    assert sorted(lines[start + 1 : start + 3]) == [
        "         1 Images in other formats, such as b.heic",
        "         1 Other files, such as README",
    ]
