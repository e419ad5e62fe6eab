"""Finds recordings: in the project if they are there, and otherwise in `../shared`."""

import pytest

from tests.parity.replay import BUNDLED


@pytest.fixture
def recording(request):
    """Gives the path of a recording, such as "ssd/constants.npz"."""
    return lambda name: (BUNDLED if (BUNDLED / name).exists() else request.getfixturevalue("shared") / "golden") / name


@pytest.fixture
def recordings_in(request):
    """Gives the folder of the "bundled" recordings, or of the whole "shared" set."""
    return lambda place: BUNDLED if place == "bundled" else request.getfixturevalue("shared") / "golden"
