import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources.discovery.classes import category_id, resolve


@pytest.mark.parametrize(
    ("declared", "options", "names", "category_ids"),
    [
        ({1: "a", 3: "b", 90: "c"}, {}, {1: "a", 3: "b", 90: "c"}, {}),
        ({0: "a", 1: "b"}, {}, {1: "a", 2: "b"}, {1: 0, 2: 1}),
        ({-1: "__ignore__", 0: "_background_", 1: "b"}, {}, {1: "b"}, {}),
        ({0: "fish", 1: "shark"}, {"parents": ["fish"]}, {1: "shark"}, {}),
        ({0: "background", 1: "b"}, {"class_offset": 1}, {1: "background", 2: "b"}, {1: 0, 2: 1}),
        ({"x": "a", 2**40: "b"}, {}, {1: "a", 2: "b"}, {1: "x", 2: 2**40}),
        ({0: "a", 1: "b"}, {"first": 0}, {0: "a", 1: "b"}, {}),
        ({1: "b", 2: "a"}, {"class_names": ["a", "b", "c"]}, {1: "a", 2: "b", 3: "c"}, {1: 2, 2: 1}),
        (
            {5: "crane", 6: "crane"},
            {"class_names": {"1": "crane", 2: "crane"}},
            {1: "crane", 2: "crane"},
            {1: 5, 2: 6},
        ),
    ],
)
def test_the_declared_list_decides(declared, options, names, category_ids):
    classes = resolve(declared, where="file", **options)
    assert (classes.names, classes.category_ids) == (names, category_ids)


def test_a_shift_is_announced(caplog):
    resolve({0: "cat"}, where="file")
    assert "file: the class 'cat' has id 0" in caplog.text


@pytest.mark.parametrize("declared", [{}, {1: "a"}, {0: "background", 1: "a"}])
def test_an_undeclared_zero_is_refused_and_the_advice_works(declared):
    with pytest.raises(DataError, match=r"file: .*class_offset=1"):
        resolve(declared, where="file", used=[0, 1])
    assert resolve(declared, where="file", used=[0, 1], class_offset=1).convert([0, 1]).tolist() == [1, 2]


def test_ids_that_cannot_be_used_fail_only_their_records():
    classes = resolve({1: "a", 2: "b"}, where="file", used=[1, 2, 7], class_names=["a"])
    assert classes.lookup(np.array([7, 1, 2])).tolist() == [-1, 1, -1]
    with pytest.raises(DataError, match=r"'b' .* not among the given class_names"):
        classes.convert([1, 2])
    with pytest.raises(DataError, match="id 7 is not one of"):
        classes.convert([7])


@pytest.mark.parametrize("options", [{"class_offset": "1"}, {"class_names": "cat"}, {"class_names": {0: "cat"}}])
def test_bad_settings(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        resolve({}, where="file", **options)


def test_spellings_of_an_id():
    assert [category_id(value) for value in (3, 3.0, "3", "a", 1.5)] == [3, 3, 3, "a", "1.5"]


@given(st.lists(st.integers(-3, 2**33) | st.text(max_size=2), min_size=1, unique=True), st.data())
def test_the_mapping_is_reversible_and_the_same_for_every_split(keys, data):
    declared = {key: f"class {key}" for key in keys}
    classes = resolve(declared, where="file", used=data.draw(st.sets(st.sampled_from(keys))))
    assert classes.pipeline_ids == resolve(declared, where="file").pipeline_ids
    ours = classes.convert(keys).tolist()
    assert min(ours) >= 1
    assert [classes.category_ids.get(number, number) for number in ours] == keys
