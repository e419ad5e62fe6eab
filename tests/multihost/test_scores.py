import json
import subprocess
import sys
from pathlib import Path

import jaxinput
from tests.multihost import scoring_program


def test_two_hosts_score_and_mix_as_one_does(tmp_path):
    data = jaxinput.write_shapes(tmp_path / "data", 13, image_sides=(64, 96), object_sides=(16, 48))
    command = [sys.executable, "-m", "jaxinput", "launch", "local", "-n", "2", "--devices-per-process", "4"]
    command += ["--deadline", "280", "--", sys.executable, "-m", scoring_program.__name__, data, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    expected = scoring_program.run(data)
    assert 0.3 < expected["segmentation"]["mIoU"] < 0.95
    assert 0.3 < expected["panoptic"]["PQ"] < 0.95
    assert 0.3 < expected["yolo"][0]["quad_AP"] < 0.95
    assert [json.loads((tmp_path / f"{host}.json").read_text()) for host in range(2)] == [expected] * 2
