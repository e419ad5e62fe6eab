import fsspec
import pytest

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources.opening import open_source
from tests.sources.loose_files import picture, write


def pictures(folder, *names):
    return write(folder, dict.fromkeys(names, picture()))


def labelled(source):
    return {source.id_at(index): source[index]["label"] for index in range(len(source))}


def test_subfolders_are_classes(tmp_path):
    pictures(tmp_path, "dog/a.jpg", "cat/deep/b.jpg", "loose.jpg", "cat/._b.jpg", ".ipynb_checkpoints/c.jpg")
    source = open_source(write(tmp_path, {"dog/notes.txt": "Good dogs."}))
    assert source.class_names == {0: "cat", 1: "dog"} and source.fields == {"image", "label"}
    assert labelled(source) == {"cat/deep/b.jpg": 0, "dog/a.jpg": 1, "loose.jpg": -1}
    assert [part.tolist() for part in source.instance_classes()] == [[0, 1], [0, 1]]
    assert (
        source.file_usage.left[0].examples == ["dog/notes.txt"] and "loose.jpg" in source.notes["images_without_class"]
    )


def test_numbers_sort_as_numbers(tmp_path):
    assert open_source(pictures(tmp_path, "10/a.jpg", "9/a.jpg")).class_names == {0: "9", 1: "10"}


@pytest.mark.parametrize("inside", ["", "images/"])
def test_images_alone_have_no_label_whatever_their_suffix(tmp_path, inside):
    files = {
        "a.jpg": picture(format="PNG"),
        "b": picture(format="WEBP"),
        "c.dat": picture(orientation=8),
        "d.png": b"junk",
    }
    source = open_source(write(tmp_path, {inside + name: data for name, data in files.items()}))
    assert source.fields == set(source[0]) == {"image"} and source[2]["orientation"] == 8
    assert source.image_sizes().tolist() == [[20, 40], [20, 40], [40, 20], [0, 0]]
    with pytest.raises(DataError, match=r"record 3 .*d.png.*junk"):
        source[3]


def test_sizes_are_read_again_when_an_image_changes(tmp_path):
    assert open_source(pictures(tmp_path, "a.jpg")).image_sizes().tolist() == [[20, 40]]
    assert open_source(write(tmp_path, {"a.jpg": picture(8, 9)})).image_sizes().tolist() == [[8, 9]]


def test_a_split_that_lacks_a_class_agrees_with_training(tmp_path):
    pictures(tmp_path, "set/train/cat/a.jpg", "set/train/dog/b.jpg", "set/val/dog/c.jpg", "set/test/d.jpg")
    for source in (open_source(tmp_path, split="validation"), open_source(tmp_path / "set/val")):
        assert labelled(source) == {"dog/c.jpg": 1}
    assert open_source(tmp_path, split="test").fields == {"image"}
    with pytest.raises(DataError, match="'test', 'train', 'val'"):
        open_source(tmp_path)


def test_a_class_named_train_is_not_a_split(tmp_path):
    pictures(tmp_path, "bus/a.jpg", "train/b.jpg")
    assert labelled(open_source(tmp_path)) == {"bus/a.jpg": 0, "train/b.jpg": 1}
    with pytest.raises(ConfigError, match="no splits"):
        open_source(tmp_path, split="val")


def test_patterns_lists_urls_and_imposed_names(tmp_path):
    pictures(tmp_path, "cat/a.jpg", "dog/b.jpg")
    fsspec.filesystem("memory").put(str(tmp_path), "/folder-bucket/set", recursive=True)
    for path in (tmp_path / "*/*.jpg", [tmp_path / "cat", tmp_path / "dog"], "memory://folder-bucket/set"):
        assert labelled(open_source(path, class_names=["dog", "emu", "cat"])) == {
            "cat/a.jpg": 2,
            "dog/b.jpg": 0,
        }
