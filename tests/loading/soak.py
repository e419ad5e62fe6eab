"""Trains under random faults, and checks that every batch is the unbroken run's and that nothing is left behind.

    python -m tests.loading.soak --faults 1000 --seed 0

The trainer runs in a session of its own, and only its processes are signalled.
"""

import argparse
import collections
import contextlib
import gc
import hashlib
import itertools
import json
import os
import queue
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from jaxinput.loading.iterator import LoaderIterator
from tests.loading.numbered import numbers, widen

#: With their weights. The last four cost seconds each, as a new interpreter imports JAX.
FAULTS = {
    "kill a worker": 44,
    "stop a worker": 38,
    "SIGTERM to all": 12,
    "Ctrl-C": 2.5,
    "kill the template": 1,
    "stop the template": 1,
    "kill the trainer": 1.5,
}
#: Six deaths on the same rows are an error by design, so a batch is awaited after this many faults.
MAX_FAULTS_AT_ONCE = 4
HANG_SECONDS, POLL_SECONDS = 150, 0.02


def slow(example):
    time.sleep(0.002)
    return example


def polls(seconds=HANG_SECONDS):
    """Counts its own pauses and not the clock, so that a suspended machine does not look like a hang."""
    for _ in range(int(seconds / POLL_SECONDS)):
        yield
        time.sleep(POLL_SECONDS)


def digest(batch):
    return hashlib.sha256(b"".join(np.asarray(batch[key]).tobytes() for key in sorted(batch))).hexdigest()[:16]


def holdings():
    gc.collect(), gc.collect()
    return threading.active_count(), psutil.Process().num_fds(), len(psutil.Process().children())


def train(state_file, num_workers):
    """Prints each step's digest, until its input closes. It saves its state every few steps."""

    def interrupt(number, frame):
        while frame and frame.f_code is not LoaderIterator.__next__.__code__:
            frame = frame.f_back
        if frame:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))  # Until it lands inside `next`.

    signal.signal(signal.SIGINT, interrupt), signal.signal(signal.SIGALRM, interrupt)
    signal.signal(signal.SIGTERM, lambda *_: None)  # As a program does that saves at its next step.
    loader = numbers(1000, [widen, slow], num_workers=num_workers)
    loader.batch_at(0)
    os.set_blocking(0, False)
    before, step = holdings(), 0
    with iter(loader) as batches:
        if state_file.exists():
            batches.set_state(json.loads(state_file.read_text()))
            step = batches.step
        print("start", step, flush=True)
        while sys.stdin.buffer.raw.read(1) is None:
            try:
                batch = next(batches)
            except KeyboardInterrupt:
                continue
            print(step, digest(batch), flush=True)
            step += 1
            if step % 3 == 0:
                state_file.with_suffix(".new").write_text(json.dumps(batches.get_state()))
                state_file.with_suffix(".new").replace(state_file)
            time.sleep(0.02)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    batch = None
    assert holdings() == before, (holdings(), before)


class Trainer:
    def __init__(self, folder, num_workers, digests):
        command = [sys.executable, "-m", __spec__.name, "--train", folder / "state.json", "--workers", num_workers]
        self.log, self.digests, self.lines = folder / "log", digests, queue.SimpleQueue()
        with self.log.open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            options = {"text": True, "start_new_session": True, "cwd": Path(__file__).parents[2]}
            self.process = subprocess.Popen(list(map(str, command)), **pipes, **options)
        threading.Thread(target=self._read, daemon=True).start()
        self.step = int(self._line()[1])

    def _read(self):
        for line in self.process.stdout:
            if line.endswith("\n"):
                self.lines.put(line.split())
        self.lines.put(None)

    def _line(self):
        assert any(not self.lines.empty() for _ in polls()), f"The trainer hangs:\n{self.log.read_text()[-3000:]}"
        line = self.lines.get()
        assert line, f"The trainer has ended:\n{self.log.read_text()[-3000:]}"
        return line

    def advance(self, steps):
        """Takes in what it has printed, and waits for that many more batches."""
        for _ in range(self.lines.qsize() + steps):
            step, found = self._line()
            assert int(step) == self.step and self.digests.setdefault(self.step, found) == found
            self.step += 1

    def members(self):
        """The living processes of its session."""
        found = []
        for each in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(each.pid) == self.process.pid and each.status() != psutil.STATUS_ZOMBIE:
                    found.append(each)
        return found

    def target(self, rng, *, template):
        """Waits for one to exist, so that those which are starting are hit too."""
        for _ in itertools.takewhile(lambda _: self.process.poll() is None, polls()):
            with contextlib.suppress(psutil.Error):
                templates = [each for each in psutil.Process(self.process.pid).children() if "-P" in each.cmdline()]
                found = templates if template else [worker for each in templates for worker in each.children()]
                if found := [
                    each for each in found if each.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
                ]:
                    return rng.choice(found)
        raise AssertionError(f"No worker has come:\n{self.log.read_text()[-3000:]}")

    def end(self, *, kill):
        self.process.kill() if kill else self.process.stdin.close()
        assert any(self.process.poll() is not None for _ in polls()), "The trainer does not end."
        assert kill or self.process.returncode == 0, self.log.read_text()[-3000:]
        assert any(not self.members() for _ in polls(60)), f"Left behind: {self.members()}"
        self.process.stdin.close()


def soak(faults, rng):
    """Gives the number of batches that were compared."""
    digests = {}
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(Path(folder), "default", digests)
        try:
            for number, fault in enumerate(faults):
                time.sleep(rng.choice([0, 0, 0.01, 0.05, 0.3]) * rng.random())
                sent = signal.SIGSTOP if fault.startswith("stop") else signal.SIGKILL
                if fault == "kill the trainer":
                    trainer.advance(0)
                    trainer.end(kill=True)
                    trainer = Trainer(Path(folder), rng.choice(["default", 3]), digests)
                elif fault == "Ctrl-C":
                    os.killpg(trainer.process.pid, signal.SIGINT)
                elif fault == "SIGTERM to all":
                    for each in trainer.members():
                        with contextlib.suppress(psutil.NoSuchProcess):
                            each.terminate()
                else:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        trainer.target(rng, template="template" in fault).send_signal(sent)
                if number % MAX_FAULTS_AT_ONCE == MAX_FAULTS_AT_ONCE - 1:
                    trainer.advance(12)  # More than are built ahead.
            trainer.advance(12)
            trainer.end(kill=False)
        finally:
            for each in trainer.members():
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        log = trainer.log.read_text()
    assert "threads only" not in log and "Traceback" not in log, log[-3000:]
    with iter(numbers(1000, [widen], as_numpy=True)) as unbroken:
        for step in range(max(digests) + 1):
            expected = digest(next(unbroken))
            assert digests.get(step, expected) == expected, f"Step {step} differs."
    return len(digests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="end sooner, after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--workers", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["JAXINPUT_CORES"] = "2"
    if arguments.train:
        train(arguments.train, None if arguments.workers == "default" else int(arguments.workers))
    else:
        chooser, chosen, end = random.Random(arguments.seed), [], time.monotonic() + arguments.seconds

        def drawn():
            while len(chosen) < arguments.faults and time.monotonic() < end:
                chosen.extend(chooser.choices(list(FAULTS), list(FAULTS.values())))
                yield chosen[-1]
                if len(chosen) % 100 == 0:
                    print(f"{len(chosen):,} faults", flush=True)

        compared = soak(drawn(), chooser)
        print(f"{compared:,} batches were right after {len(chosen):,} faults: {dict(collections.Counter(chosen))}")
