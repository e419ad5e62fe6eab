import pickle

import pytest

from jaxinput import ConfigError, DataError, StorageError, open_source
from tests.sources.loose_files import picture, write

NAME, SHOWN = "a\x1b[2J\nERROR\r\u202e\x9b", r"a\x1b[2J\nERROR\r\u202e\x9b"


@pytest.mark.parametrize("kind", [DataError, ConfigError, StorageError])
def test_errors_escape_what_would_steer_a_terminal(kind):
    assert str(pickle.loads(pickle.dumps(kind(f"{NAME} é\n  next")))) == f"{SHOWN} é\n  next"


def test_names_of_files_are_escaped_in_warnings_and_errors(tmp_path, caplog):
    source = open_source(write(tmp_path, {f"{NAME}.jpg": picture(), f"{NAME}.txt": "0 0.5 0.5 0.5 0.5\n0 1"}))
    with pytest.raises(DataError) as raised:
        source[0]
    for message in (str(raised.value), "".join(caplog.messages)):
        assert SHOWN in message and message.isprintable()
