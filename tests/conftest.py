"""Keeps every test on this machine, on 8 CPU devices, and away from the user's cache."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1")
os.environ.update(AWS_EC2_METADATA_DISABLED="true")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of reference outputs and real data that lies beside the checkout."""
    if not SHARED.is_dir():
        reason = "needs the reference data in ../shared"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["JAXINPUT_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A source of 37 small pictures of shapes, of both orientations, with boxes and masks."""
    import jaxinput

    folder = tmp_path_factory.mktemp("shapes")
    return jaxinput.open_source(jaxinput.write_shapes(folder, 37, image_sides=(96, 160), object_sides=(16, 64)))


@pytest.fixture(scope="session")
def coco(shared):
    """A source of 335 real photographs."""
    import jaxinput

    return jaxinput.open_source(shared / "data/coco/instances.json")


@pytest.fixture(scope="session", autouse=True)
def two_cores():
    """Every test sees two cores, and so at most two workers by default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
        yield
