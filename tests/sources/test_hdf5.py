import gc
import io
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

import jaxinput
from jaxinput import DataError, open_source
from jaxinput.errors import ConfigError
from jaxinput.sources.storage import Storage

CLIPS = np.random.default_rng(0).integers(0, 9, (7, 2, 5, 6, 3), np.uint8)
IMAGES, LABELS = CLIPS[:, 0], np.array([3, 1, 4, 1, 5, 9, 2])


def write(path, datasets=None, file_options=None, **options):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w", **(file_options or {})) as file:
        for name, data in (datasets or {"images": CLIPS, "labels": LABELS}).items():
            if isinstance(data, np.ndarray) and data.ndim > 2:
                file.create_dataset(name, data=data, **options)
            else:
                file[name] = data
    return path


def column(source, field):
    return np.array([source[index][field] for index in range(len(source))])


def chunks(rows):
    return (rows, *CLIPS.shape[1:])


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4"])
@pytest.mark.parametrize(
    ("options", "by_offset"),
    [
        ({}, True),
        ({"file_options": {"userblock_size": 512}}, True),
        ({"chunks": chunks(1)}, True),
        ({"chunks": chunks(3), "maxshape": chunks(None), "file_options": {"libver": "latest"}}, True),
        ({"chunks": chunks(3), "compression": "gzip"}, True),
        ({"chunks": chunks(7), "compression": "gzip", "shuffle": True}, None),
        ({"chunks": chunks(1), "file_options": {"userblock_size": 1024}}, False),
        ({"chunks": chunks(1), "fletcher32": True}, False),
        ({"chunks": (2, 1, 3, 4, 1), "compression": "gzip"}, False),
        ({"compression": "lzf"}, False),
    ],
)
def test_every_storage_gives_the_stored_values(tmp_path, monkeypatch, options, by_offset, dtype):
    source = open_source(write(tmp_path / "a.h5", {"images": CLIPS.astype(dtype), "labels": LABELS}, **options))
    if by_offset:
        monkeypatch.setitem(sys.modules, "h5py", None)
    with ThreadPoolExecutor(4) as pool:
        videos = [example["video"] for example in pool.map(source.__getitem__, range(7))]
    np.testing.assert_array_equal(videos, CLIPS)
    assert videos[0].dtype == np.dtype(dtype).newbyteorder("=")
    np.testing.assert_array_equal(column(source, "label"), LABELS.astype(np.int32), strict=True)


def test_a_chunk_that_skipped_its_filter_is_read_right(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", chunks=chunks(1), compression="gzip"), "a") as file:
        file["images"].id.write_direct_chunk((2, 0, 0, 0, 0), CLIPS[2].tobytes(), filter_mask=1)
    np.testing.assert_array_equal(column(open_source(tmp_path / "a.h5"), "video"), CLIPS)


@pytest.mark.parametrize(
    ("stored", "field", "expected", "options"),
    [
        (IMAGES, "image", IMAGES, {}),
        (IMAGES.transpose(0, 3, 1, 2), "image", IMAGES, {}),
        (IMAGES[..., 0], "image", IMAGES[..., :1], {}),
        (IMAGES[:, None, ..., 0], "image", IMAGES[..., :1], {}),
        (IMAGES[..., [0, 1, 2, 0]], "image", IMAGES, {}),
        (IMAGES.transpose(0, 3, 2, 1), "image", IMAGES, {"axes": "NCWH"}),
        (CLIPS.transpose(0, 4, 1, 2, 3), "video", CLIPS, {}),
        (CLIPS.transpose(0, 1, 4, 2, 3), "video", CLIPS, {}),
        (CLIPS[..., 0], "video", CLIPS[..., :1], {}),
        (CLIPS[..., 0], "video", CLIPS[..., :1], {"fields": {"video": "/data"}}),
    ],
)
def test_axes(tmp_path, stored, field, expected, options):
    source = open_source(write(tmp_path / "a.h5", {"data": stored, "label": LABELS}), **options)
    np.testing.assert_array_equal(column(source, field), expected, strict=True)
    if field == "image":
        assert source.image_sizes().tolist() == [[5, 6]] * 7


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"chunks": (1, 5, 6, 3)}])
def test_a_file_for_each_clip(tmp_path, options):
    for number in range(3):
        write(tmp_path / f"{number}.h5", {"frames": CLIPS[number], "label": LABELS[number]}, **options)
    source = open_source(tmp_path)
    np.testing.assert_array_equal(column(source, "video"), CLIPS[:3])
    assert column(source, "label").tolist() == [3, 1, 4]


@pytest.mark.parametrize(
    "names",
    [
        ("train/images", "train/labels", "test/images", "test/labels"),
        ("X_train", "Y_train", "X_test", "Y_test"),
        ("train_set_x", "train_set_y", "test_set_x", "test_set_y"),
    ],
)
def test_splits_inside_a_file(tmp_path, names):
    datasets = dict(zip(names, (IMAGES[:4], LABELS[:4], IMAGES[4:], LABELS[4:]), strict=True))
    path = write(tmp_path / "a.hdf5", datasets | {"list_classes": [b"a", b"b"]})
    with pytest.raises(DataError, match="several splits"):
        open_source(path)
    source = open_source(path, split="test")
    np.testing.assert_array_equal(column(source, "image"), IMAGES[4:])
    assert column(source, "label").tolist() == [5, 9, 2]


def test_files_of_different_splits_are_not_merged(tmp_path):
    write(tmp_path / "train-0.h5"), write(tmp_path / "train-1.h5"), write(tmp_path / "val.h5")
    with pytest.raises(DataError, match="several splits"):
        open_source(tmp_path)
    assert [len(open_source(tmp_path, split=split)) for split in ("train", "validation")] == [14, 7]
    assert len(open_source(tmp_path / "*.h5")) == 21


def test_start_and_end_run_over_all_files_and_survive_a_move(tmp_path):
    for name, rows in (("a", slice(3)), ("b", slice(0)), ("c", slice(3, 7))):
        write(tmp_path / "data" / f"{name}.h5", {"images": CLIPS[rows], "labels": LABELS[rows]})
    source = open_source(tmp_path / "data", start=2, end=6)
    np.testing.assert_array_equal(column(source, "video"), CLIPS[2:6])
    assert (source.id_at(1), source.locate(1)) == (3, f"{tmp_path}/data/c.h5, record 0")
    assert source.instance_classes()[1].tolist() == column(source, "label").tolist() == [4, 1, 5, 9]
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    assert open_source(moved, start=2, end=6).fingerprint == source.fingerprint
    assert open_source(moved, start=1, end=5).fingerprint != source.fingerprint


@pytest.mark.parametrize(
    ("labels", "expected", "names"),
    [
        (LABELS[:, None].astype(float), LABELS, {}),
        ([1.0] * 6 + [np.nan], [1] * 6 + [-1], {}),
        (np.eye(7, dtype=bool), np.eye(7), {}),
        (LABELS / 2, LABELS / 2, {}),
        (LABELS + 2**40, LABELS + 2**40, {}),
        (["walk", "göra", "", "walk", "run", "run", "run"], [2, 0, -1, 2, 1, 1, 1], {0: "göra", 1: "run", 2: "walk"}),
        (np.array([b"10", b"2"] * 3 + [b"2"]), [10, 2] * 3 + [2], {}),
    ],
)
def test_labels(tmp_path, labels, expected, names):
    source = open_source(write(tmp_path / "a.h5", {"images": CLIPS, "labels": labels}))
    np.testing.assert_array_equal(column(source, "label"), expected)
    assert source.class_names == names


def test_class_names_number_text_labels(tmp_path):
    path = write(tmp_path / "a.h5", {"images": CLIPS[:3], "labels": ["b", "a", "c"]})
    source = open_source(path, class_names=["b", "z", "a"])
    assert [source[0]["label"], source[1]["label"]] == source.instance_classes()[1].tolist() == [0, 2]
    with pytest.raises(DataError, match="record 2: The class 'c'"):
        source[2]


def test_named_fields_and_encoded_images_reach_the_batch(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        encoded = file.create_dataset("png", (7,), h5py.vlen_dtype(np.uint8))
        for number, image in enumerate(IMAGES):
            Image.fromarray(image).save(buffer := io.BytesIO(), "png")
            encoded[number] = np.frombuffer(buffer.getvalue(), np.uint8)
        file["kind"] = LABELS
        file.create_dataset("weights", (7,), "f4", chunks=(1,), fillvalue=1)[2] = 0.5
    source = open_source(tmp_path / "a.h5", fields={"image": "png", "label": "kind", "weight": "weights"})
    settings = {"mean_rgb": 0, "stddev_rgb": 1, "size_multiple": 1, "keep": ["weight"], "mode": "eval"}
    loader = jaxinput.load("classification_any_size", data=source, global_batch_size=8, **settings)
    batch = loader.batch_at(0, local=True)
    np.testing.assert_array_equal(batch["images"][:7], IMAGES)
    assert (batch["labels"][:7].tolist(), batch["weight"][1:4].tolist()) == (LABELS.tolist(), [1, 0.5, 1])


@pytest.mark.parametrize(
    ("datasets", "options", "message"),
    [
        ({"images": CLIPS, "labels": LABELS[:5]}, {}, "'images' has 7, 'labels' has 5"),
        ({"left": CLIPS, "right": CLIPS}, {}, r"'left' \[7, 2, 5, 6, 3\], 'right'.*fields="),
        ({"images": np.zeros((7, 3, 3, 5, 6))}, {}, "axes="),
        ({"images": np.zeros((2,) * 6)}, {}, "axes="),
        ({"images": CLIPS[:0]}, {}, "no entries"),
        ({"images": h5py.Empty("f4")}, {}, "not plain"),
        (None, {"fields": {"video": "clips"}}, "no dataset 'clips'. There are: 'images'"),
        (None, {"fields": {"image": "images"}}, "cannot have the axes NTHWC as the field 'image'"),
        (None, {"axes": "NHWC"}, "cannot have the axes NHWC"),
        ({"images": CLIPS, "t": ["a"] * 7}, {"fields": {"title": "t"}}, "not numbers"),
    ],
)
def test_unclear_files_are_refused_by_name(tmp_path, datasets, options, message):
    with pytest.raises(DataError, match=rf"a\.h5: .*{message}"):
        open_source(write(tmp_path / "a.h5", datasets), **options)


@pytest.mark.parametrize(
    "options",
    [{"start": 7}, {"end": 8}, {"start": -1}, {"end": "3"}, {"axes": "HWN"}, {"fields": ["images"]}, {"split": "val"}],
)
def test_bad_options(tmp_path, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        open_source(write(tmp_path / "a.h5"), **options)


def test_other_files_are_never_followed(tmp_path):
    other = str(write(tmp_path / "other.h5"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["outside"], file["soft"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/outside/images")
        layout = h5py.VirtualLayout(CLIPS.shape, np.uint8)
        layout[:] = h5py.VirtualSource(other, "images", CLIPS.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", CLIPS.shape, np.uint8, external=other)
    for name in "outside/images", "soft", "virtual", "raw":
        with pytest.raises(DataError, match="not followed"):
            open_source(tmp_path / "a.h5", fields={"video": name})


def test_an_interrupted_writer_leaves_errors_and_not_black_clips(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("images", CLIPS.shape, np.uint8, chunks=chunks(1))[:5] = CLIPS[:5]
        file.create_dataset("labels", (7,), int)
    with pytest.raises(DataError, match="labels' was never written"):
        open_source(tmp_path / "a.h5")
    with pytest.raises(DataError, match="record 5: This record was never written"):
        column(open_source(tmp_path / "a.h5", fields={"video": "images"}), "video")


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_damaged_chunk_costs_one_record(tmp_path, options):
    path = write(tmp_path / "a.h5", chunks=chunks(1), **options)
    with h5py.File(path) as file:
        at = file["images"].id.get_chunk_info(3).byte_offset + 40
    data = bytearray(path.read_bytes())
    data[at] ^= 0xFF
    path.write_bytes(data)
    source = open_source(path)
    with pytest.raises(DataError, match=r"a\.h5, record 3"):
        source[3]
    np.testing.assert_array_equal(source[4]["video"], CLIPS[4])


def test_a_chunk_listed_outside_its_dataset_is_bad_data(tmp_path):
    path = write(tmp_path / "a.h5", chunks=chunks(1))
    key = CLIPS[0].nbytes.to_bytes(8, "little")  # A chunk's length and filter mask, and then its first row.
    path.write_bytes(path.read_bytes().replace(key + b"\x03", key + b"\x63", 1))
    with pytest.raises(DataError, match=r"a\.h5: The HDF5 file cannot be read"):
        open_source(path)


def test_a_cut_file_is_named_before_and_after_opening(tmp_path):
    path = write(tmp_path / "a.h5")
    source = open_source(path)
    os.truncate(path, 2100)
    with pytest.raises(DataError, match="record 6: The file ends"):
        source[6]
    with pytest.raises(DataError, match=r"a\.h5: .*truncated"):
        open_source(path)


def test_a_huge_record_and_a_missing_filter_are_refused_unread(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("huge", (2, 2000, 1000, 1000, 3), np.uint8, chunks=(1, 1, 8, 8, 3))[0, 0, 0, 0] = 1
        file.create_dataset("odd", CLIPS.shape, np.uint8, compression=32123, allow_unknown_filter=True)
    for name, message in ("huge", "past the limit"), ("odd", "plug-in .* 32123"):
        with pytest.raises(DataError, match=message):
            open_source(tmp_path / "a.h5", fields={"video": name})


def test_chunks_that_span_many_records_are_warned_of(tmp_path, caplog):
    open_source(write(tmp_path / "a.h5", {"images": CLIPS.repeat(2, 0)}, chunks=(14, 1, 2, 2, 1), compression="gzip"))
    assert "unpacks 14 of them" in caplog.text


def test_each_process_opens_its_own_handle_and_few_stay_open(tmp_path, monkeypatch):
    for number in range(50):
        write(tmp_path / f"{number:02}.h5", {"images": CLIPS[:1] + number}, compression="lzf")
    gc.collect()
    source, before = open_source(tmp_path), psutil.Process().num_fds()
    np.testing.assert_array_equal(column(source, "video")[:, 0, 0, 0, 0], CLIPS[0, 0, 0, 0, 0] + np.arange(50))
    assert psutil.Process().num_fds() - before <= 32
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(source))[49]["video"], CLIPS[0] + 49)

    opened, real = [], h5py.File
    monkeypatch.setattr(h5py, "File", lambda *args: opened.append(args) or real(*args))
    source[49]
    assert not opened
    monkeypatch.setattr(os, "getpid", lambda: 1)  # As after a fork.
    source[49]
    assert len(opened) == 1


def test_every_second_frame_of_many_takes_one_read(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (1, 40_000, 2, 2, 3), np.uint8)
    settings = {"crop_size": None, "frame_stride": 2, "stddev_rgb": 1, "mode": "predict", "global_batch_size": 8}
    loader = jaxinput.load("video_clips", data=write(tmp_path / "a.h5", {"video": frames}), **settings)
    assert loader.element_spec["videos"].shape[1] == 20_000
    reads, real = [], Storage.read_range
    monkeypatch.setattr(Storage, "read_range", lambda *args, **options: reads.append(args) or real(*args, **options))
    np.testing.assert_array_equal(loader.batch_at(0, local=True)["videos"][:1], frames[:, ::2])
    assert len(reads) == 1


def test_urls(tmp_path):
    memory = fsspec.filesystem("memory")
    for name, options in ("plain", {}), ("gzip", {"compression": "gzip"}), ("lzf", {"compression": "lzf"}):
        memory.pipe(f"/hdf5/{name}.h5", write(tmp_path / "a.h5", **options).read_bytes())
    source = open_source(["memory://hdf5/plain.h5", "memory://hdf5/gzip.h5"])
    np.testing.assert_array_equal(column(source, "video"), np.concatenate([CLIPS, CLIPS]))
    with pytest.raises(DataError, match="cannot be read from a URL"):
        open_source("memory://hdf5/lzf.h5")
    assert source.remote and gc.isenabled()
    memory.rm("/hdf5", recursive=True)


def test_weights_among_pictures_do_not_make_the_folder_hdf5(tmp_path):
    write(tmp_path / "model.h5")
    for name in "ab":
        Image.fromarray(IMAGES[0]).save(tmp_path / f"{name}.png")
    assert open_source(tmp_path).id_at(1) == "b.png"


def test_files_from_other_projects(shared):
    folder = shared / "data/foreign/hdf5"
    nyu = open_source(folder / "datumaro_nyu")
    assert nyu.image_sizes().tolist() == [[6, 4], [4, 3]]
    depth = open_source(folder / "datumaro_nyu", fields={"image": "rgb", "depth": "depth"})[1]["depth"]
    with h5py.File(folder / "datumaro_nyu/2.h5") as file:
        np.testing.assert_array_equal(nyu[1]["image"], file["rgb"][()].transpose(1, 2, 0))
        np.testing.assert_array_equal(depth, file["depth"])
    sleap = open_source(folder / "sleap")
    assert (len(sleap), sleap.fields) == (1, {"image"})
    assert Image.open(io.BytesIO(sleap[0]["image"])).size == (384, 384)


@pytest.mark.parametrize(
    ("scale", "name", "warning"),
    [
        (255.0, "labels", None),
        (1.0, "labels", "values are at most 1"),
        (255.0, "actions", "one of 'actions' [4] holds"),
    ],
)
def test_opening_warns_of_scaled_pictures_and_of_labels_under_another_name(tmp_path, caplog, scale, name, warning):
    with h5py.File(tmp_path / "clips.h5", "w") as file:
        file["images"], file[name], file["names"] = np.full((4, 2, 6, 6, 3), scale / 2), np.arange(4), [b"a", b"b"]
    jaxinput.open_source(tmp_path / "clips.h5")
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_file_that_is_edited_while_it_is_read_is_an_error(tmp_path):
    path = write(tmp_path / "a.h5")
    source = pickle.loads(pickle.dumps(open_source(path)))
    path.chmod(0o600)
    np.testing.assert_array_equal(source[1]["video"], CLIPS[1])
    with h5py.File(path, "r+") as file:
        file["images"][1] = 0
    os.utime(path, (1, 1))
    with pytest.raises(DataError, match=r"a.h5, record 1: The file has changed since it was opened"):
        source[1]


def test_the_fingerprint_covers_the_class_map(tmp_path):
    path = write(tmp_path / "a.h5", {"images": CLIPS[:2], "labels": ["cat", "dog"]})
    first, same, swapped = (open_source(path, class_names=names) for names in (None, ["cat", "dog"], ["dog", "cat"]))
    assert first.fingerprint == same.fingerprint != swapped.fingerprint
