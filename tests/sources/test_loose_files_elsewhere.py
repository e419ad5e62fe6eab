"""Each format of loose files, in a bucket and after a move."""

import pickle
import shutil

import numpy as np
import pytest

from jaxinput.sources.image_sources import ImageFiles
from jaxinput.sources.indexing import index_store
from jaxinput.sources.indexing.table import Table
from jaxinput.sources.opening import open_source
from tests.sources.buckets import upload
from tests.sources.loose_files import coco, image, picture, voc, write

DATASETS = {
    "coco": {"annotations/train.json": coco([image(height=None)]), "train/a.jpg": picture()},
    "voc": {"Annotations/a.xml": voc(("cat", 1, 2, 3, 4)), "JPEGImages/a.jpg": picture()},
    "yolo": {
        "data.yaml": "names: [cat]\ntrain: ../train/images",
        "train/images/a.jpg": picture(),
        "train/labels/a.txt": "0 0.5 0.5 1 1",
    },
    "folder": {"cat/a.jpg": picture(), "dog/b.jpg": picture()},
}
each_format = pytest.mark.parametrize("files", DATASETS.values(), ids=DATASETS)


@each_format
def test_a_bucket_reads_like_a_folder_with_one_request_a_record(cloud, tmp_path, files):
    local = open_source(write(tmp_path, files))
    for name in files:
        upload(cloud, tmp_path / name, f"set/{name}")
    source = pickle.loads(pickle.dumps(open_source("gs://bucket/set", storage_options=cloud.options)))
    assert source.remote and (source.fingerprint, source.class_names) == (local.fingerprint, local.class_names)
    assert source.image_sizes()[0].tolist() == [20, 40]
    cloud.downloads.clear()
    np.testing.assert_equal(source[0], local[0])
    assert len(cloud.downloads) == 1


@each_format
def test_a_stored_index_moves_with_the_data(tmp_path, monkeypatch, files):
    folder = write(tmp_path / "here", files)
    index_store.publish(lambda: open_source(folder))
    first = open_source(folder)
    monkeypatch.delattr(Table, "finish")
    monkeypatch.delattr(ImageFiles, "_measure")
    moved = open_source(shutil.copytree(folder, tmp_path / "there"))
    assert moved.image_sizes()[0].tolist() == [20, 40]
    np.testing.assert_equal(moved[0], first[0])
