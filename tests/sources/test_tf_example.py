import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinput import DataError
from jaxinput.sources.formats.records import tfrecord
from jaxinput.sources.formats.records.tf_example import BYTES, INTEGERS, Features, parse_example, serialise_example


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def example(*entries):
    return field(1, b"".join(field(1, field(1, key) + field(2, feature)) for key, feature in entries))


def test_framing_matches_a_known_record():
    assert tfrecord.framed(b"abc").hex(" ") == "03 00 00 00 00 00 00 00 b0 99 49 0e 61 62 63 6e 57 f1 21"


def test_reads_every_spelling_of_the_wire_format():
    record = example(
        (b"packed", field(2, field(1, struct.pack("<2f", 0.5, 2)))),
        (b"unpacked", field(2, b"\x0d" + struct.pack("<f", 0.5) + b"\x0d" + struct.pack("<f", 2))),
        (b"n", field(3, b"\x08\x07")),
        (b"n", field(3, b"\x08" + b"\xff" * 9 + b"\x01") + field(9, b"unknown")),
        (b"none", b""),
    )
    parsed = {key: list(values) for key, values in parse_example(record).items()}
    assert parsed == {"packed": [0.5, 2], "unpacked": [0.5, 2], "n": [-1], "none": []}


def test_writes_the_wire_format():
    assert serialise_example({"a": b"xy"}) == example((b"a", field(1, field(1, b"xy"))))
    assert serialise_example({"a": [1, 2]}) == example((b"a", field(3, field(1, b"\x01\x02"))))


def test_a_wrong_type_or_count_names_the_key():
    features = Features(serialise_example({"a": [1.5], "b": [b"x", b"y"]}))
    with pytest.raises(DataError, match="'a' must be of type int64_list, but is float_list"):
        features.values("a", INTEGERS)
    with pytest.raises(DataError, match="'b' must hold one value, but holds 2"):
        features.one("b", BYTES)


@given(st.lists(st.binary(max_size=40), max_size=6), st.integers(1, 50))
def test_frames_do_not_depend_on_how_the_file_is_cut_into_pieces(payloads, size):
    content = b"".join(map(tfrecord.framed, payloads))
    found = list(tfrecord.frames((content[n : n + size] for n in range(0, len(content), size)), "file"))
    assert [frame.payload for frame in found] == payloads
    assert [content[frame.offset : frame.offset + frame.length] for frame in found] == payloads


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), st.lists(st.binary()))
def test_values_round_trip(numbers, strings):
    parsed = parse_example(serialise_example({"numbers": np.array(numbers), "strings": strings}))
    assert (parsed["numbers"].tolist(), parsed["strings"]) == (numbers, strings)
