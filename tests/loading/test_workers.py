"""Worker processes: they change no batch, are replaced whatever befalls them, and leave nothing behind."""

import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types
from pathlib import Path

import psutil
import pytest

from jaxinput import ConfigError, DataError
from jaxinput.loading.prefetch import stream
from jaxinput.parallel import messages, parallel_map
from tests.loading import numbered, soak
from tests.loading.numbered import Numbers, column, numbers, widen
from tests.promises import assert_same

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def templates():
    return [child for child in psutil.Process().children() if "run_template" in " ".join(child.cmdline())]


def workers():
    return sorted((each for template in templates() for each in template.children()), key=lambda each: each.pid)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def compare(iterator, count, steps=(widen,)):
    reference = numbers(steps=steps)
    for _ in range(count):
        assert_same(next(iterator), reference.batch_at(iterator.step - 1, local=True))


def test_killing_and_stopping_workers_changes_no_batch(caplog):
    rng = random.Random(0)
    with iter(numbers(steps=[widen], num_workers=2)) as iterator:
        for turn in range(20):
            compare(iterator, rng.randint(1, 12))
            victim = rng.choice(until(lambda: len(found := workers()) == 2 and found))
            victim.send_signal(signal.SIGSTOP if turn % 2 else signal.SIGKILL)
            until(lambda: not psutil.pid_exists(victim.pid))  # noqa: B023
        compare(iterator, 12)
        assert sum("exit code -9" in message for message in caplog.messages) == 20

        old = workers()
        templates()[0].suspend()
        until(lambda: all(gone(each.pid) for each in old))
        compare(iterator, 12)
    assert not templates()


class SlowToLoad(Numbers):
    """Each worker that loads it leaves its id in `folder`, and waits until there are `count` of them."""

    def __init__(self, folder, count):
        super().__init__(37)
        self.folder, self.count = folder, count

    def __setstate__(self, state):
        vars(self).update(state)
        (self.folder / str(os.getpid())).touch()
        until(lambda: len(os.listdir(self.folder)) >= self.count)


@pytest.fixture
def long_streams(monkeypatch):
    monkeypatch.setattr(stream, "_WORKER_DELAY_SECONDS", 0)


def until_warm(iterator, steps=(widen,)):
    """Checks every batch until the work is where it will stay."""
    compare(iterator, 1, steps)
    while not iterator.warm:
        compare(iterator, 1, steps)
        time.sleep(0.02)


def test_by_default_workers_take_over_even_if_some_are_lost_as_they_start(long_streams, tmp_path, caplog):
    source, signalled = SlowToLoad(tmp_path, 3), set()
    with iter(numbers(source, [widen], num_workers=None)) as iterator:
        compare(iterator, 1)
        for number in (signal.SIGKILL, signal.SIGSTOP):
            (pid,) = until(lambda: set(os.listdir(tmp_path)) - signalled)
            signalled.add(pid)
            os.kill(int(pid), number)
        until_warm(iterator)
        reads = len(source.reads)
        compare(iterator, 20)
    assert len(source.reads) == reads
    assert "threads only" not in caplog.text


def test_a_transform_that_always_kills_its_worker_is_an_error():
    def crash(example):
        return os._exit(7) if example["x"] == 7 else example

    with pytest.raises(RuntimeError, match=r"died 6 times in a row on step 0, last with exit code 7"):
        list(numbers(8, [crash], mode="eval", num_workers=1))


def test_a_workers_stall_and_its_error_name_their_records(tmp_path, caplog):
    def slow(example):
        while example["x"] == 9 and not (tmp_path / "reported").exists():
            time.sleep(0.01)
        return example

    def release(record):
        if "'slow' on record 9" in record.getMessage():
            (tmp_path / "reported").touch()
        return True

    caplog.handler.addFilter(release)
    iterator = iter(numbers(Numbers(37, bad=[20]), [slow], mode="eval", num_workers=1, stall_seconds=0.2))
    try:
        assert column(itertools.islice(iterator, 2)) == list(range(16))
    finally:
        caplog.handler.removeFilter(release)
    with pytest.raises(DataError, match="record 20: It is junk"):
        next(iterator)


def test_a_killed_worker_takes_its_children_along(tmp_path):
    main = os.getpid()

    def leave_children(example):
        if example["x"] == 20 and os.getpid() != main and len(os.listdir(tmp_path)) < 4:
            if not (forked := os.fork()):
                time.sleep(600)
            for pid in forked, subprocess.Popen(["sleep", "600"], close_fds=False).pid:
                (tmp_path / str(pid)).touch()
            if len(os.listdir(tmp_path)) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        return example

    assert column(numbers(32, [leave_children], mode="eval", num_workers=1)) == list(range(32))
    assert len(os.listdir(tmp_path)) == 4
    until(lambda: all(gone(int(name)) for name in os.listdir(tmp_path)))


def test_an_unpicklable_source_is_refused_for_workers_or_left_to_threads(long_streams, caplog):
    source = Numbers(37)
    source.lock = threading.Lock()
    with pytest.raises(ConfigError, match="num_workers=0"):
        next(iter(numbers(source, num_workers=1)))
    with iter(numbers(source, [widen], num_workers=None)) as iterator:
        until_warm(iterator)
    assert "threads only" in caplog.text


def test_a_source_too_large_to_copy_is_left_to_threads(long_streams, monkeypatch, caplog):
    source = Numbers(37)
    source.pixels = bytes(3 << 20)
    monkeypatch.setattr(messages, "machine", types.SimpleNamespace(available_memory=lambda: 20 << 20))
    with iter(numbers(source, [widen], num_workers=None)) as iterator:
        until_warm(iterator)
    assert "for 2 workers would take 6 MiB" in caplog.text


def test_workers_that_would_build_other_rows_are_not_used(long_streams, monkeypatch, caplog):
    monkeypatch.setattr(numbered, "SHIFT", 5)  # A worker imports the module afresh.
    with iter(numbers(37, [numbered.shifted], num_workers=None)) as iterator:
        until_warm(iterator, [numbered.shifted])
    assert "builds other rows" in caplog.text


def test_a_file_that_a_module_opens_is_not_shared_between_workers(tmp_path, monkeypatch):
    """Forks would share its offset, and read each other's bytes."""
    (tmp_path / "bytes").write_bytes(bytes(range(256)))
    (tmp_path / "opens_at_import.py").write_text(
        "import os, time\n"
        f"FILE = open({str(tmp_path / 'bytes')!r}, 'rb', buffering=0)\n"
        "def byte(at):\n    FILE.seek(at)\n    time.sleep(0.01)\n    return FILE.read(1)[0], os.getpid()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import opens_at_import

    pids, items = set(), [*range(256)] * 1000
    for at, (byte, pid) in zip(
        items, parallel_map(opens_at_import.byte, items, num_workers=3, num_threads=1), strict=True
    ):
        assert byte == at
        pids.add(pid)
        if len(pids) == 3 and at == 255:
            break
    opens_at_import.FILE.close()
    until(lambda: not templates())


SCRIPT = """
    from __future__ import annotations
    import dataclasses, signal, sys
    import numpy as np
    import jaxinput

    print("top level", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: None)
    OFFSET = 100
    source = [{"x": np.full(1 << 15, i, np.float32)} for i in range(16)]

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Borrow(jaxinput.transforms.Combine):
        name: str = "borrow"
        num_extra = 1

        def combine(self, example: dict, rng: np.random.Generator, extra) -> dict:
            return {**example, "other": extra(0)["x"][0]}

    steps = [lambda e: {"x": e["x"] + OFFSET}, Borrow()]
    loader = jaxinput.Loader(source, steps, global_batch_size=8, num_workers=2)
    batches = iter(loader)
    batch = next(batches)
    print(np.asarray(batch["x"] - batch["index"][:, None]).mean(), flush=True)
    for _ in sys.stdin:
        print(len([next(batches) for _ in range(20)]), flush=True)
"""


def start_script(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, tmp_path / "script.py"], text=True, start_new_session=True, **pipes)


def test_a_script_needs_no_main_guard_outlives_sigterm_and_exits_silently_with_an_open_iterator(tmp_path):
    with start_script(tmp_path) as process:
        job = psutil.Process(process.pid)
        until(job.children)[0].terminate()  # As it starts.
        assert [process.stdout.readline(), process.stdout.readline()] == ["top level\n", "100.0\n"]
        for each in [job, *until(lambda: len(found := job.children(recursive=True)) == 3 and found)]:
            each.terminate()  # As Slurm does.
        assert process.communicate("more\n", timeout=120) == ("20\n", "")
    assert process.returncode == 0


def test_a_read_that_never_returns_does_not_keep_the_program_from_exiting():
    program = """
import threading, jaxinput
from jaxinput.parallel import threads
threads.JOIN_TIMEOUT_SECONDS = 0.1
step = lambda e: threading.Event().wait() if e["x"] == 9 else e
batches = iter(jaxinput.Loader([{"x": x} for x in range(16)], [step], global_batch_size=8, mode="eval"))
next(batches)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).stderr == b""


@linux
def test_killing_the_parent_leaves_no_worker_and_no_shared_memory(tmp_path):
    with start_script(tmp_path) as process:
        assert [process.stdout.readline(), process.stdout.readline()] == ["top level\n", "100.0\n"]
        until(lambda: len(psutil.Process(process.pid).children(recursive=True)) == 3)
        shared = [line for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines() if "/dev/shm/" in line]
        process.send_signal(signal.SIGKILL)
        assert process.communicate(timeout=60) == ("", "")  # The pipes end when the last worker has.
    assert shared and all(line.endswith("(deleted)") for line in shared)


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="one core gets no workers by default")
def test_a_short_soak():
    rng = random.Random(0)
    faults = [*soak.FAULTS, *["kill a worker", "stop a worker", "SIGTERM to all"] * 8]
    rng.shuffle(faults)
    assert soak.soak(faults, rng) > 80
