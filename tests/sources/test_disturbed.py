"""A dataset that is disturbed as people do reads as before, or a message names what was disturbed.

Run as `python -m tests.sources.test_disturbed FOLDER SEEDS [LAYOUT...]` to try more cases.
"""

import logging
import random
import re
import sys
import unicodedata
from pathlib import Path, PurePosixPath

import pytest

from jaxinput import ConfigError, DataError, open_source
from jaxinput.sources import formats, opening
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.storage import Storage
from tests.sources import drawn
from tests.sources.loose_files import picture, voc, write

STRAYS = {
    "README.md": "# Pets\n",
    "notes.txt": "Taken in May.\n",
    "Thumbs.db": b"\0\1",
    "._oak.jpg": b"\0\5\x16\7",
    "config.json": '{"epochs": 3}',
    "results.csv": "epoch,loss\n1,0.5\n",
    "hyp.yaml": "lr: 0.1\n",
    "blank.txt": "",
    "labels.cache": b"\x93NUMPY",
    "docs/paper.pdf": b"%PDF-1.4",
}
TELLING_STRAYS = {"stray.heic": b"ftypheic", "stray.xml": voc(("cup", 1, 1, 9, 9)), "stray.txt": "1 0.5 0.5 0.2 0.2\n"}


def _moved(files, old, new):
    return {
        new + name[len(old) :] if name == old or name.startswith(f"{old}/") else name: data
        for name, data in files.items()
    }


def _folders(files):
    return sorted({str(folder) for name in files for folder in PurePosixPath(name).parents} - {"."})


def _respelt(files, rng, spell, names):
    path = PurePosixPath(rng.choice(names))
    return _moved(files, str(path), str(path.with_name(spell(path)))), path


def _per_image(files):
    return [name for name in files if PurePosixPath(name).stem in {item.name for item in drawn.ITEMS}] or list(files)


# Each takes the files and a generator, and gives the new files and the path that it disturbed.
def wrap(files, rng):
    top = "/".join(rng.choices(["export", "My Data (1)", "v2"], k=rng.randint(1, 4)))
    return {f"{top}/{name}": data for name, data in files.items()}, None


def add_stray(files, rng):
    name = rng.choice(sorted(STRAYS))
    return files | {f"{rng.choice(['.', *_folders(files)])}/{name}": STRAYS[name]}, None


def change_case(files, rng):
    spell = rng.choice([lambda path: path.stem + path.suffix.upper(), lambda path: path.stem.swapcase() + path.suffix])
    return _respelt(files, rng, spell, _per_image(files))


def decompose(files, rng):
    names = [name for name in _per_image(files) if not PurePosixPath(name).name.isascii()] or list(files)
    return _respelt(files, rng, lambda path: unicodedata.normalize("NFD", path.name), names)


def escape(files, rng):
    names = [name for name in files if " " in name] or list(files)
    return _respelt(files, rng, lambda path: path.name.replace(" ", "%20"), names)


def recode(files, rng):
    texts = [name for name, data in files.items() if isinstance(data, str)]
    if not texts:
        return files, None
    name, encoding = rng.choice(texts), rng.choice(["utf-8-sig", "utf-16", "utf-32", "cp1252"])
    return files | {name: files[name].replace("\n", rng.choice(["\r\n", "\n"])).encode(encoding)}, None


def rename_folder(files, rng):
    spellings = {"train": ["Train", "training", "train_set"], "val": ["VAL", "valid", "validation"]}
    names = [name for name in _folders(files) if PurePosixPath(name).name not in drawn.CLASSES]
    return (
        _respelt(files, rng, lambda path: rng.choice(spellings.get(path.name, [path.name.upper(), "stuff"])), names)
        if names
        else (files, None)
    )


def nest(files, rng):
    return _respelt_inside(files, rng.choice(_per_image(files)))


def _respelt_inside(files, name):
    path = PurePosixPath(name)
    return _moved(files, name, str(path.parent / "more" / path.name)), path


def rename(files, rng):
    spell = rng.choice([lambda path: f"{path.stem} (1){path.suffix}", lambda path: f"{path.name}.bak"])
    return _respelt(files, rng, spell, list(files))


def remove(files, rng):
    name = rng.choice(list(files))
    return {key: data for key, data in files.items() if key != name}, PurePosixPath(name)


def blank(files, rng):
    # An empty label file is how YOLO writes an image without objects.
    name = rng.choice([name for name in files if not name.endswith(".txt") or name not in _per_image(files)])
    return files | {name: b""}, PurePosixPath(name)


def add_telling_stray(files, rng):
    name, data = rng.choice([*TELLING_STRAYS.items(), ("stray.jpg", picture(seed=99))])
    path = PurePosixPath(rng.choice(_folders(files) or ["."]), name)
    return files | {str(path): data}, path


HARMLESS = (wrap, add_stray, change_case, decompose, escape, recode)
HARMFUL = (rename_folder, nest, rename, remove, blank, add_telling_stray)


def written(folder, layout, files):
    if layout in drawn.ZIPPED:
        return write(folder, {"pets.zip": drawn.zipped(files)}) / "pets.zip"
    return write(folder, files)


def outcome(folder, split):
    """The contents, or None; and all that was said."""
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("jaxinput").addHandler(handler)
    try:
        found = drawn.contents(open_source(folder, split=split))
    except (DataError, ConfigError) as error:
        found = None
        said.append(str(error))
    finally:
        logging.getLogger("jaxinput").removeHandler(handler)
    return found, " ".join(said).replace(str(folder), "")


def drawn_cases(layout, seed):
    for disturb in HARMLESS + HARMFUL:
        yield disturb, *disturb(drawn.LAYOUTS[layout], random.Random(f"{layout} {seed} {disturb.__name__}"))


def every_loss(layout):
    """Each file that is not of one record, removed, emptied, moved and renamed."""
    files = drawn.LAYOUTS[layout]
    for name in (name for name in files if PurePosixPath(name).stem not in {item.name for item in drawn.ITEMS}):
        path = PurePosixPath(name)
        yield remove, {key: data for key, data in files.items() if key != name}, path
        yield blank, files | {name: b""}, path
        yield nest, *_respelt_inside(files, name)
        for new in (f"{path.stem} (1){path.suffix}", f"{path.name}.bak"):
            yield rename, _moved(files, name, str(path.with_name(new))), path


def failures(folder, layout, cases):
    for number, (disturb, files, path) in enumerate(cases):
        # Nothing in plain class folders says which files there should be.
        is_added = str(path).endswith("stray.jpg") and layout.startswith("folders")
        if layout in ("folders", "folders in a zip", "wav", "video") and (disturb is remove or is_added):
            continue
        place = written(folder / str(number), layout, files)
        for split in drawn.SPLITS:
            found, said = outcome(place, split)
            names = (
                {
                    path.stem,
                    *(
                        PurePosixPath(name).parts[len(path.parts) - 1]
                        for name in files.keys() - drawn.LAYOUTS[layout].keys()
                    ),
                }
                if path
                else ()
            )
            is_named = disturb in HARMFUL and any(
                re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", said) for name in names
            )
            is_named |= disturb is remove and split in str(path) and f"has no split {split!r}" in said
            is_named |= (
                layout.startswith("tfds") and disturb is change_case and path.name in said
            )  # TFDS fixes its names.
            # A manifest fixes its shards' names, and an empty file among DOTA's labels stands for an image.
            is_named |= layout == "converted" and disturb is change_case and path.name in said
            is_named |= layout == "dota" and disturb is add_stray and "labelTxt/blank.txt" in said
            expected = drawn.expected(layout, split)
            # These formats need no names. Without their list the records are the same, ids included.
            if layout.startswith(("webdataset", "tfds")) and disturb is remove and path.suffix == ".txt":
                expected = [(data, [(label, None)]) for data, [(label, _)] in expected]
            if found != expected and not is_named:
                yield f"{layout}, {split}: {disturb.__name__} {path}: {said[:500]}"


@pytest.mark.parametrize("layout", drawn.LAYOUTS)
def test_every_layout_gives_the_dataset_and_uses_every_file_in_silence(tmp_path, layout):
    folder = written(tmp_path, layout, drawn.LAYOUTS[layout])
    for split in drawn.SPLITS:
        assert outcome(folder, split) == (drawn.expected(layout, split), "")
        usage = open_source(folder, split=split).file_usage
        assert usage.used + sum(each.count for each in usage.left) == len(drawn.LAYOUTS[layout])
    assert "as split=" in outcome(folder, None)[1]


@pytest.mark.parametrize("layout", drawn.LAYOUTS)
def test_a_disturbance_changes_nothing_or_is_named(tmp_path, monkeypatch, layout):
    # Thousands of indexes are written, which would slow every later write to the suite's cache.
    monkeypatch.setenv("JAXINPUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    assert list(failures(tmp_path, layout, [*drawn_cases(layout, 0), *every_loss(layout)])) == []


@pytest.mark.parametrize(
    ("layout", "name"), [("video in lists", "val.txt"), ("csv without a header", "val_labels.csv")]
)
def test_a_list_opened_by_its_own_path_warns_only_of_files_that_no_split_names(tmp_path, layout, name):
    files = drawn.LAYOUTS[layout]
    assert outcome(write(tmp_path / "a", files) / name, None) == (drawn.expected(layout, "val"), "")
    record = next(PurePosixPath(each) for each in files if "/" in each)
    said = outcome(write(tmp_path / "b", files | {str(record.with_stem("extra")): files[str(record)]}) / name, None)[1]
    assert f"(1: '{record.with_stem('extra')}')" in said and "format=" not in said


@pytest.mark.parametrize("layout", ["csv", "metadata", "json lines"])
def test_classes_that_are_lost_with_the_training_split_are_reported(tmp_path, layout):
    files = {name: data for name, data in drawn.LAYOUTS[layout].items() if name.startswith("val") or ".jpg" in name}
    assert "class ids may not be" in outcome(write(tmp_path, files), "val")[1]


@pytest.mark.parametrize("layout", ["cvat", "parquet", "webdataset", "hdf5", "wav"])
@pytest.mark.parametrize("name", ["stray.xml", "stray.txt"])
def test_a_stray_label_file_does_not_decide_the_format(tmp_path, layout, name):
    found, said = outcome(write(tmp_path, drawn.LAYOUTS[layout] | {name: TELLING_STRAYS[name]}), "val")
    assert found == drawn.expected(layout, "val") and name in said


@pytest.mark.parametrize(
    ("layout", "names", "missing"),
    [
        ("webdataset", "00000.tar 00001.tar 00003.tar", "00002.tar"),
        ("webdataset", "a-8-x.tar a-2017.tar a-2019.tar", None),
        ("webdataset", "a_1.tar a_2.tar b_1.tar b_100.tar", None),
        ("parquet", "part.0.parquet part.2.parquet", "part.1.parquet"),
        ("parquet", "train-00000-of-00002-8a1b2c.parquet train-00001-of-00002-0f9e8d.parquet", None),
        ("records", "a_0_of_3_2071.tfrecord a_2_of_3_2070.tfrecord", "a_1_of_3*"),
        ("webdataset", "a/0.tar a/2.tar b/1.tar b/3.tar", None),
        ("records", "a_1_of_3.tfrecord a_3_of_3.tfrecord", "a_2_of_3.tfrecord"),
        ("records", "a_1_of_2.tfrecord a_2_of_2.tfrecord", None),
        ("array records", "a-004.arrayrecord a-006.arrayrecord", "a-005.arrayrecord"),
    ],
)
def test_a_gap_in_numbered_shards_is_named(tmp_path, layout, names, missing):
    write(tmp_path, dict.fromkeys(names.split(), next(iter(drawn.LAYOUTS[layout].values()))))
    said = outcome(tmp_path, None)[1]
    assert f"(1: {missing!r})" in said if missing else not said
    assert not outcome(tmp_path / "*", None)[1]


@pytest.mark.parametrize(("layout", "form"), [("webdataset", "{}/00{}.tar"), ("records", "{}-{}.tfrecord")])
def test_a_shard_that_went_to_another_split_is_not_missing(tmp_path, layout, form):
    for case, (numbers, is_missing) in enumerate([("2", False), ("012", True), ("4", True)]):
        names = [form.format("train", n) for n in "013"] + [form.format("val", n) for n in numbers]
        folder = write(tmp_path / str(case), dict.fromkeys(names, next(iter(drawn.LAYOUTS[layout].values()))))
        said = outcome(folder, "train")[1]
        assert form.format("train", 2) in said if is_missing else not said


@pytest.mark.parametrize("layout", ["parquet", "csv without a header", "video in tables"])
def test_one_split_alone_says_that_its_classes_may_be_numbered_otherwise(tmp_path, layout):
    write(tmp_path, {name: data for name, data in drawn.LAYOUTS[layout].items() if "train" not in name})
    assert "no training split" in outcome(tmp_path, "val")[1]
    assert "lost_classes" not in open_source(tmp_path, split="val", class_names=drawn.CLASSES).notes


@pytest.mark.parametrize(
    ("name", "kept", "is_read"),
    [("PETS.ZIP", None, True), ("my pets (1).zip", None, True), ("pets.zip.bak", None, False)]
    + [("pets.zip", kept, False) for kept in (0, 3000, -10)],
)
def test_a_disturbed_zip_file_is_read_or_named(tmp_path, name, kept, is_read):
    write(tmp_path, {name: drawn.zipped(drawn.LAYOUTS["coco"])[:kept]})
    if is_read:
        assert outcome(tmp_path / name, "val") == (drawn.expected("coco", "val"), "")
    else:
        with pytest.raises(DataError, match=name):
            open_source(tmp_path / name, split="val")
    assert outcome(tmp_path, "val")[0] is None and (kept == 0 or name in outcome(tmp_path, "val")[1])


@pytest.mark.parametrize(("old", "new"), [("\n", ",\n"), (",30,", ",3.0E+01,")])
def test_a_table_without_a_header_may_come_from_a_spreadsheet(tmp_path, old, new):
    files = drawn.LAYOUTS["csv without a header"]
    write(tmp_path, files | {"val_labels.csv": files["val_labels.csv"].replace(old, new)})
    assert outcome(tmp_path, "val") == (drawn.expected("csv without a header", "val"), "")


def test_the_layouts_cover_every_format(tmp_path):
    folders = (write(tmp_path / str(n), files) for n, files in enumerate(drawn.LAYOUTS.values()))
    assert {opening._recognise(Listing(folder, Storage())) for folder in folders} == {*sum(formats._BUILT_IN, ())}


def test_a_wrapped_tfds_folder_is_not_read_as_plain_records(tmp_path):
    write(tmp_path / "download", drawn.LAYOUTS["tfds"])
    assert outcome(tmp_path, "val") == (drawn.expected("tfds", "val"), "")


def test_cvat_tasks_with_their_labels_in_other_orders_follow_the_training_split(tmp_path):
    files = dict(drawn.LAYOUTS["cvat"])
    files["val/annotations.xml"] = (
        files["val/annotations.xml"]
        .replace("<label><name>café</name></label>", "")
        .replace("</labels>", "<label><name>café</name></label></labels>")
    )
    found, said = outcome(write(tmp_path, files), "val")
    assert found == drawn.expected("cvat", "val") and "train/annotations.xml" in said


if __name__ == "__main__":
    logging.getLogger("jaxinput").propagate = False
    for number, name in enumerate(sys.argv[3:] or drawn.LAYOUTS):
        cases = [*every_loss(name), *(case for seed in range(int(sys.argv[2])) for case in drawn_cases(name, seed))]
        for line in failures(Path(sys.argv[1], str(number)), name, cases):
            print(line, flush=True)
