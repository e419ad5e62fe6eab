import pytest

from tests.launch.harness import Cluster


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)
