"""The example, from start to score: unbroken, and then killed on 2 hosts and preempted on 4."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.multihost import watched_training
from tests.multihost.watched_training import EXAMPLE, evaluate_with_replicas, run_example

STEPS, SAVE_EVERY, KILLED_AT, NOTICE_AT = 80, 7, 10, 12  # An epoch is 4.6 steps.
QUICK_COMPILING = "--xla_backend_optimization_level=0"


class Run(NamedTuple):
    status: int
    log: str
    folder: Path

    @property
    def losses(self):
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([^,]+),", self.log)}

    def rows(self, steps=range(STEPS)):
        lines = [line for file in self.folder.glob("rows-*") for line in file.read_text().splitlines()]
        return sorted(line for line in lines if int(line.split()[0]) in steps)


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    def run(checkpoints, hosts=1, signal=None, at=None, more=()):
        notes = tmp_path_factory.mktemp("notes")
        arguments = ["--data", shapes.name, "--checkpoints", str(checkpoints), *more]
        arguments += f"--steps {STEPS} --save-every {SAVE_EVERY} --log-every 1 --learning-rate 0.02".split()
        arguments += ["--batch-size", "8", "--image-size", "96", "--max-level", "3", "--width", "16"]
        if hosts == 1:
            with contextlib.redirect_stdout(io.StringIO()) as log:
                run_example(arguments, notes)
            return Run(0, log.getvalue(), notes)
        launcher = [sys.executable, EXAMPLE.parents[1] / "launch/local.py", "-n", str(hosts), "--deadline", "900", "--"]
        done = subprocess.run(
            [*launcher, sys.executable, "-P", watched_training.__file__, notes, signal, str(at), *arguments],
            env={**os.environ, "XLA_FLAGS": QUICK_COMPILING, "TMPDIR": str(notes)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return Run(done.returncode, done.stdout, notes)

    return run


@pytest.fixture(scope="module")
def unbroken(run, shapes, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), more=["--eval-data", shapes.name])


@pytest.fixture(scope="module")
def broken(run, tmp_path_factory):
    checkpoints = tmp_path_factory.mktemp("broken")
    return run(checkpoints, 2, "SIGKILL", KILLED_AT), run(checkpoints, 4, "SIGTERM", NOTICE_AT), checkpoints


def assert_follows(run, unbroken, start, stop):
    assert f"starting at step {start} " in run.log
    assert run.rows(range(stop)) == unbroken.rows(range(start, stop)) != []
    assert run.losses == pytest.approx({step: unbroken.losses[step] for step in range(start + 1, stop + 1)}, rel=1e-4)


def test_a_short_run_learns_and_reports(unbroken):
    losses = list(unbroken.losses.values())
    assert len(losses) == STEPS and sum(losses[-10:]) < 0.7 * sum(losses[:10])
    assert re.search(r"\d+ images/s, \d+% input wait", unbroken.log)
    assert float(re.search(r"37 held-out images: AP \S+, AP50 (\S+)", unbroken.log)[1]) > 0.25


def test_two_hosts_killed_mid_epoch_carry_on_as_four_which_save_when_preempted(unbroken, broken):
    killed, preempted, checkpoints = broken
    assert killed.status == 137, killed.log
    assert_follows(killed, unbroken, 0, KILLED_AT)
    assert preempted.status == 143, preempted.log
    (saved,) = set(map(int, re.findall(r"Preempted. Step (\d+) is saved", preempted.log)))
    assert NOTICE_AT < saved < STEPS
    assert_follows(preempted, unbroken, SAVE_EVERY, saved)
    assert json.loads((checkpoints / str(saved) / "jaxinput/metadata").read_text())["iterator"]["step"] == saved


def test_four_hosts_with_replicated_rows_evaluate_as_one_does(shapes, broken):
    results, scores = evaluate_with_replicas(shapes.name)
    assert len(results) == sum(shapes.instance_counts()) and 0.2 < scores["AP"] < 0.9 and scores["mask_AP"] > 0
    answers = [json.loads(file.read_text()) for file in broken[1].folder.glob("evaluation-*")]
    assert answers == [[results, scores]] * 4
