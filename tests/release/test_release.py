"""What a release gave and stored stays valid."""

import json
import os
import subprocess
import sys

import pytest

from tests.release import pins

RECORDED = json.loads(pins.PINS.read_text())


def test_the_release_check_holds(shared):
    command = [sys.executable, shared / "released/check.py", "a82b002"]
    result = subprocess.run(command, capture_output=True, text=True, env=one_device_environment(), timeout=600)
    assert result.stdout.strip() == "19/19 hold", result.stdout + result.stderr


def one_device_environment():
    return {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}


@pytest.mark.parametrize("name", pins.STREAMS)
def test_a_saved_state_resumes_and_its_batch_is_the_same(name):
    loader, recorded = pins.make_loader(name), RECORDED[name]
    with iter(loader) as batches:
        batches.set_state(recorded["state"])
        batch = loader.batch_at(batches.step, local=True)
    assert batch.keys() == recorded["batch"].keys()
    for key, (form, content) in recorded["batch"].items():
        tolerance = 2e-3 if key == "spectrograms" or "float16" in form else 1e-5
        expected = content if isinstance(content, str) else pytest.approx(content, abs=tolerance)
        assert pins.summary(batch[key]) == [form, expected], key
