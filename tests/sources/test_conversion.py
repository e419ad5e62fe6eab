import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from jaxinput import DataError, Source, open_source
from jaxinput.cli.main import main
from jaxinput.errors import ConfigError
from jaxinput.ops.mask_codecs import decode_mask
from jaxinput.sources.conversion import convert
from jaxinput.sources.formats.records import indexing
from tests.sources.records import assert_same_example, flip_byte, numbered, picture, write_tfrecord


class Listed(Source):
    """Examples from a list, in which an exception is raised in place of being given."""

    def __init__(self, examples, ids=None):
        self.examples, self.ids, self.reads = examples, ids, []

    def __len__(self):
        return len(self.examples)

    def read(self, index):
        self.reads.append(index)
        if isinstance(self.examples[index], BaseException):
            raise self.examples[index]
        return self.examples[index]

    def read_id(self, index):
        return self.ids[index] if self.ids else index


def labelled(count):
    return [{"image": picture(seed=n), "label": n} for n in range(count)]


def labels_of(path):
    source = open_source(path)
    return [source[index]["label"] for index in range(len(source))]


def round_trip(folder, source):
    convert(source, folder)
    return open_source(folder)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_everything_about_a_detection_dataset_is_kept(tmp_path):
    example = {
        "image": picture(20, 40, orientation=6),
        "orientation": 6,
        "boxes": np.array([[10.0, 5, 20, 25], [0, 0, 0, 0], [-10, 0, 40, 20]]),
        "classes": np.int32([2, 1, 2]),
        "is_crowd": np.array([True, False, False]),
        "areas": np.float32([1.5, 0, 3]),
        "masks": [b"[[0,0,4,0,4,4]]", None, picture(format="PNG")],
        "label": 3,
        "depth": np.arange(6, dtype=np.float16).reshape(3, 2),
        "_instance_keys": ("depth",),
        "note": "<b>text</b>",
    }
    unturned = {key: value for key, value in example.items() if key != "orientation"}
    original = Listed([example, unturned, unturned], ids=["12", 2**70, 'naïve "a".jpg'])
    original.class_names, original.category_ids = {1: "cat", 2: "dog", 3: "absent"}, {1: 0, 2: "d"}
    source = round_trip(tmp_path, original)
    assert_same_example(source[0], example)
    assert_same_example(source[1], unturned)
    assert [source.id_at(index) for index in range(3)] == original.ids
    assert (source.class_names, source.category_ids) == (original.class_names, original.category_ids)
    assert source.image_sizes().tolist() == [[40, 20], [20, 40], [20, 40]]
    imposed = open_source(tmp_path, class_names=["dog", "cat"])
    assert (imposed[0]["classes"].tolist(), imposed.category_ids) == ([1, 2, 1], {1: "d", 2: 0})


@pytest.mark.parametrize(
    "example",
    [
        {"image": picture(), "label": -1},
        {
            "image": np.ones((2, 4, 3), np.uint8),
            "boxes": np.array([[0.0, 1, 2, 3]]),
            "classes": np.int32([1]),
        },
        {"audio": np.float32([0.5, 1]), "sample_rate": 16_000, "label": 0},
        {"video": np.ones((2, 2, 2, 1), np.float32), "gain": np.float32(2)},
    ],
)
def test_other_kinds_of_example_are_kept(tmp_path, example):
    source = round_trip(tmp_path, Listed([example]))
    assert_same_example(source[0], example)
    assert source.fields == example.keys()


def test_masks_in_any_form_decode_as_before(tmp_path):
    masks = [np.eye(20, 40), [[0, 0, 9, 0, 9, 9]], {"size": [20, 40], "counts": [5, 10, 785]}]
    example = {"image": picture(), "boxes": np.zeros((3, 4)), "classes": [1, 1, 1], "masks": masks}
    stored = [decode_mask(mask, 20, 40) for mask in round_trip(tmp_path, Listed([example]))[0]["masks"]]
    np.testing.assert_array_equal(stored, [masks[0], *(decode_mask(mask, 20, 40) for mask in masks[1:])])


def test_a_field_that_cannot_be_stored_is_named(tmp_path):
    with pytest.raises(DataError, match="record 0: The field 'thing' is a set"):
        convert(Listed([{"thing": {1}}]), tmp_path)


def test_a_stopped_conversion_does_not_open_and_continues(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        convert(Listed([*labelled(5), KeyboardInterrupt()]), tmp_path, num_shards=3, num_threads=1)
    for path in (tmp_path, f"{tmp_path}/*.array_record*"):
        with pytest.raises(DataError, match="has not finished"):
            open_source(path)
    leftover = tmp_path / ".records.array_record-00002-of-00003.0123456789ab.partial"
    leftover.write_bytes(b"what a kill leaves")
    source = Listed(labelled(6))
    assert convert(source, tmp_path, num_shards=3).records == 6
    assert (source.reads, leftover.exists(), labels_of(tmp_path)) == ([4, 5], False, list(range(6)))


def test_parts_give_the_same_files_as_one_machine(tmp_path):
    source = Listed(labelled(7))
    assert convert(source, tmp_path / "parts", num_shards=3, part=(1, 2)).missing == 2
    assert convert(source, tmp_path / "parts", num_shards=3, part=(0, 2)).records == 7
    assert sorted(source.reads) == list(range(7))
    convert(source, tmp_path / "whole", num_shards=3)
    for file in (tmp_path / "whole").glob("[rj]*"):
        assert file.read_bytes() == (tmp_path / "parts" / file.name).read_bytes()


def test_nothing_is_overwritten_unasked(tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(ConfigError, match="is not empty"):
        convert(Listed(labelled(2)), tmp_path)
    convert(Listed(labelled(2)), tmp_path, num_shards=2, overwrite=True)
    with pytest.raises(ConfigError, match="another conversion: its source_records was 2"):
        convert(Listed(labelled(3)), tmp_path, num_shards=2)
    with pytest.raises(ConfigError, match="the dataset that is being read"):
        convert(open_source(tmp_path), tmp_path, overwrite=True)
    assert labels_of(tmp_path) == [0, 1]
    convert(Listed(labelled(3)), tmp_path, overwrite=True)
    assert (labels_of(tmp_path), len(list(tmp_path.glob("records.*")))) == ([0, 1, 2], 1)
    assert (tmp_path / "mine.txt").read_text() == "keep"


def test_a_copy_opens_without_a_scan_unless_it_is_incomplete(tmp_path, monkeypatch):
    convert(Listed(labelled(4)), tmp_path / "a", num_shards=2)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    monkeypatch.setattr(indexing, "_build", None)
    assert labels_of(copy) == [0, 1, 2, 3]
    os.truncate(copy / "records.array_record-00001-of-00002", 10)
    with pytest.raises(DataError, match="00001-of-00002 has 10 bytes"):
        open_source(copy)
    (copy / "jaxinput-manifest.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(DataError, match="format version 3, but this jaxinput reads versions 1 to 2"):
        open_source(copy)


def test_conversions_inside_a_folder_are_never_read_as_plain_records(tmp_path):
    for name, count in {"train": 3, "val": 2}.items():
        original = Listed(labelled(count))
        original.class_names = {0: "a", 1: "b", 2: "c"}
        convert(original, tmp_path / name)
    source = open_source(tmp_path, split="validation")
    assert (len(source), source.class_names) == (2, original.class_names)
    with pytest.raises(DataError, match="several splits: 'train', 'val'"):
        open_source(tmp_path)
    write_tfrecord(tmp_path / "original", numbered(1))
    assert open_source(tmp_path).numeric_ids().tolist() == [100]
    assert "would become part of that dataset" in run("convert", "--data", tmp_path, "-o", tmp_path / "new").output


def test_the_convert_command_stops_at_a_bad_record_or_leaves_it_out(tmp_path, caplog):
    path = write_tfrecord(tmp_path / "data", numbered(3))
    flip_byte(path, -50)
    command = ("convert", "--data", path, "-o", tmp_path / "b", "--source-option", "class_offset=5")
    result = run(*command)
    assert result.exit_code == 1
    assert f"Error: {path}, record 2: The record's checksum is wrong" in result.output
    result = run(*command, "--on-error", "skip")
    assert "complete, with 2 records (1 left out)" in result.output
    assert f"Left out {path}, record 2" in caplog.text
    assert open_source(tmp_path / "b")[1]["classes"].tolist() == [7]
    assert "is not KEY=VALUE" in run("convert", "--data", path, "-o", "c", "--source-option", "1").output


def test_the_index_command_saves_other_hosts_the_scan(tmp_path, monkeypatch):
    for number, record in enumerate(numbered(2)):
        write_tfrecord(tmp_path / "data" / f"train-{number}", [record])
    assert run("index", "--data", tmp_path / "data").output.startswith(f"Wrote {tmp_path}/data/.jaxinput/")
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    monkeypatch.setattr(indexing, "_build", None)
    assert open_source(f"{moved}/train-*").numeric_ids().tolist() == [100, 101]
