"""Real `jax.distributed` processes on loopback, against one host with the same eight devices."""

import json
import subprocess
import sys
from pathlib import Path

import jaxinput
from tests.multihost import host_program

LAUNCHER = Path(__file__).parents[2] / "launch/local.py"


def launch(hosts, data, out, workers, state):
    out.mkdir()
    command = [sys.executable, LAUNCHER, "-n", hosts, "--devices-per-process", 8 // hosts, "--deadline", 280, "--"]
    command += [sys.executable, host_program.__file__, data, out, workers, json.dumps(state)]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((out / f"{host}.json").read_text()) for host in range(hosts)]


def test_one_two_and_four_hosts_build_the_same_batches(tmp_path):
    data = jaxinput.write_shapes(tmp_path / "data", 335, image_sides=(64, 96), object_sides=(16, 48))
    expected, _ = host_program.run(data, 0, None)
    assert [index for rows in expected["eval"] for index in rows] == [*range(335), *[-1] * 49]
    assert set(expected["shardings"].values()) == {expected["train"][1]}
    assert len(set(expected["train"] + expected["resumed"])) == 5

    two = launch(2, data, tmp_path / "two", 2, None)
    four = launch(4, data, tmp_path / "four", 0, two[1][0]["state"])
    for hosts in (two, four):
        for results, own in hosts:
            assert results == expected
            assert own["read"] == own["held"]
            assert len(own["read"]) == 32 // len(hosts)
            assert "host 1 (" in own["complaint"]
            assert "has seed 1 where host 0" in own["complaint"]
