import json
import subprocess
import sys

import numpy as np
import pytest
import tqdm

from jaxinput import DataError, open_source
from jaxinput.errors import ConfigError
from jaxinput.progress import progress
from jaxinput.user_source import as_source
from tests.sources.loose_files import write
from tests.sources.records import numbered, picture, write_tfrecord


@pytest.fixture
def path(tmp_path):
    return write_tfrecord(tmp_path / "data[1].tfrecord", numbered(2))


def test_paths_that_lead_nowhere(tmp_path, path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "data.zip").write_bytes(b"PK\x03\x04")
    for given, message in {
        tmp_path / "data[1].tfrecords.x": "No file matches",
        tmp_path / "data.zi": "does not exist. Did you mean .*data.zip",
        tmp_path / ("a" * 300): "does not exist",
        tmp_path / "empty": "empty: This is empty",
        tmp_path / "data.zip": "data.zip: The zip file cannot be unpacked",
    }.items():
        with pytest.raises(DataError, match=message):
            open_source(given)
    for given in ("", [], 3):
        with pytest.raises(ConfigError, match="path"):
            open_source(given)


def test_options_that_do_not_exist(path):
    with pytest.raises(ConfigError, match=r"no option 'class_ofset'. Did you mean 'class_offset'"):
        open_source(path, class_ofset=1)
    with pytest.raises(ConfigError, match="no option 'images'"):
        open_source(path, images="folder")
    with pytest.raises(ConfigError, match=r"Unknown format 'lmdb'. The formats are: .*coco"):
        open_source(path, format="lmdb")


def test_a_folder_of_two_formats_asks_which(tmp_path, path):
    (tmp_path / "a.jpg").write_bytes(picture())
    coco = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], "categories": []}
    (tmp_path / "annotations.json").write_text(json.dumps(coco))
    with pytest.raises(DataError, match="format='records' or format='coco'"):
        open_source(tmp_path)
    assert [len(open_source(tmp_path, format=name)) for name in ("records", "tfrecord", "coco")] == [2, 2, 1]


@pytest.mark.parametrize("name", ["annotations.json", "labels.json", "train.json", "train.record"])
def test_an_empty_file_of_labels_does_not_leave_the_images_to_open_alone(tmp_path, name):
    write(tmp_path, {"images/a.jpg": picture(), name: b""})
    with pytest.raises(DataError, match=f"{name}: .*is empty"):
        open_source(tmp_path)


def test_reading_records_imports_no_framework(path):
    program = (
        "import jaxinput, sys; jaxinput.open_source(sys.argv[1])[0];"
        "print({'tensorflow', 'tensorflow_datasets', 'torch', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "set()\n"


def test_a_source_offers_the_keypoint_names_and_flip_order_of_a_users_object():
    class Poses(list):
        keypoint_names = np.array(["nose", "left_eye", "right_eye"])
        flip_idx = np.array([0, 2, 1])

    poses, plain = as_source(Poses([{"label": 0}])), as_source([{"label": 0}])
    assert (poses.keypoint_names, poses.flip_idx) == (("nose", "left_eye", "right_eye"), (0, 2, 1))
    assert (plain.keypoint_names, plain.flip_idx) == (None, None)


def test_progress_bars_leave_the_settings_of_tqdm_alone():
    assert list(progress(range(3), label="Counting")) == [0, 1, 2]
    assert tqdm.tqdm.monitor_interval == 10
