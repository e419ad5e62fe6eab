"""Runs the launchers with a PATH on which no real cloud tool can be found."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
PYTHON = [sys.executable, "-S", "-B"]
STAND_INS = "gcloud", "gcsfuse", "kubectl", "srun"
ORDINARY_TOOLS = "bash", "env", "flock", "mkdir", "mountpoint", "sed", "sleep"

AWKWARD = [
    *("two  words", "it's", 'say "hi"', "", "--", "--dry-run", ":", "*", "~", "{a,b}", "{lock}", "naïve 猫"),
    *("$HOME", "$(HOME)", "$$", "`false`", "a;b|c&d>e", "back\\slash\\", "two\nlines\n", "#", "%j", "yes"),
]
# Writes its arguments and environment to seen.json in the working folder.
REPORTER = [
    *PYTHON,
    "-c",
    "import json,os,sys; json.dump([sys.argv[1:], dict(os.environ)], open('seen.json','w'))",
]


class Cluster:
    """A folder that holds the stand-ins, their log and the workers' homes."""

    def __init__(self, folder):
        self.folder = folder
        self.workers = [folder / "worker0", folder / "worker1"]
        self.bin = folder / "bin"
        self.environment = {"PATH": str(self.bin), "HOME": str(folder)}
        for path in self.bin, *self.workers:
            path.mkdir()
        for tool in STAND_INS:
            command = shlex.join([*PYTHON, str(Path(__file__).with_name("stand_in.py")), str(folder), tool])
            (self.bin / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.bin / tool).chmod(0o755)
        for tool in filter(shutil.which, ORDINARY_TOOLS):
            (self.bin / tool).symlink_to(shutil.which(tool))
        (folder / "calls.jsonl").touch()

    def start(self, launcher, *words):
        command = [*PYTHON, ROOT / "launch" / launcher, *map(str, words)]
        return self._start(command)

    def run(self, launcher, *words):
        return finish(self.start(launcher, *words))

    def run_command(self, *words):
        """Runs `jaxinput launch`."""
        return finish(self._start([sys.executable, "-m", "jaxinput", "launch", *map(str, words)], PYTHONPATH=str(ROOT)))

    def run_script(self, script):
        return finish(self._start(["/bin/sh", "-ec", script]))

    def calls(self, tool):
        calls = map(json.loads, (self.folder / "calls.jsonl").read_text().splitlines())
        return [call for call in calls if call["tool"] == tool]

    def seen(self):
        """The arguments and the environment that REPORTER got, on each worker."""
        return [json.loads((home / "seen.json").read_text()) for home in self.workers]

    def _start(self, command, **variables):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment | variables, encoding="utf-8", **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def assert_refused(result, *phrases):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def assert_ended(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert pids
    give_up = time.monotonic() + 30
    while any(map(running, pids)):
        assert time.monotonic() < give_up, f"still running: {list(filter(running, pids))}"
        time.sleep(0.05)


def shellcheck(script, shell, *, exclude=""):
    program = Path(sysconfig.get_path("scripts")) / "shellcheck"
    command = [program, "--norc", f"--shell={shell}", f"--exclude={exclude}", "-"]
    result = subprocess.run(command, input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
