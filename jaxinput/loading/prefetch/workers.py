"""Worker processes, each a `Crew` that writes into shared slots.

Only a unit's four numbers and its outcome pass through their sockets.
"""

import contextlib
import os
import pickle
import queue
import resource
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing import Pipe

from jaxinput.counters import logger
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.prefetch.crew import Unit
from jaxinput.processes import start_worker

_MOST_TRIES = 6


class _Process:
    """One worker, with a connection per lane and one for questions."""

    def __init__(self, job: int, inherited: Sequence[int], lanes: int) -> None:
        pairs = [Pipe() for _ in range(lanes + 1)]
        theirs = [far.fileno() for _, far in pairs]
        self.control, *self.lanes = (near for near, _ in pairs)
        arguments = (os.getpid(), job, *theirs)
        self.popen = start_worker("jaxinput.loading.prefetch.worker_main", arguments, (job, *inherited, *theirs))
        for _, far in pairs:
            far.close()

    def end(self) -> int:
        self.popen.kill()
        return self.popen.wait()


class Workers:
    """Runs each unit on a free lane of any worker. A worker that dies is replaced, and its units are run again."""

    def __init__(self, job: bytes, inherited: Sequence[int], *, count: int, lanes: int) -> None:
        """`job` is what `worker_main` unpickles, and `inherited` are the descriptors that it names."""
        _allow_descriptors(2 * count * (lanes + 1))
        self._job = tempfile.TemporaryFile()  # noqa: SIM115
        self._job.write(job)
        self._job.flush()
        self._arguments = self._job.fileno(), inherited, lanes
        self._lock, self._closed = threading.Lock(), False
        self._processes = [_Process(*self._arguments) for _ in range(count)]
        self._idle: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
        for lane in range(lanes):
            for worker in range(count):
                self._idle.put((worker, lane))

    def run(self, unit: Unit) -> Outcome:
        worker, lane = self._idle.get()
        try:
            for _ in range(_MOST_TRIES):
                process = self._processes[worker]
                try:
                    process.lanes[lane].send(tuple(unit))
                    reply = process.lanes[lane].recv_bytes()
                except (EOFError, OSError):
                    code = self._replace(worker, process)
                else:
                    return pickle.loads(reply)
            message = (
                f"Worker processes died {_MOST_TRIES} times in a row on step {unit.step}, last with exit code {code}. "
                "Code -9 usually means that memory ran out; num_workers=0 shows any other crash in this process."
            )
            return Outcome(error=RuntimeError(message))
        finally:
            self._idle.put((worker, lane))

    def complaints(self) -> list[str] | None:
        """Why workers could not start, once all have tried; until then, None. Ask it before anything else."""
        if not all(process.control.poll() for process in self._processes):
            return None
        try:
            return [complaint for process in self._processes for complaint in process.control.recv()]
        except (EOFError, OSError):
            return ["A worker process ended as it started."]

    def stalled(self, seconds: float) -> list[str]:
        processes, reports = list(self._processes), []
        for process in processes:
            with contextlib.suppress(EOFError, OSError):
                while process.control.poll():  # An answer that came too late for the last question.
                    process.control.recv()
                process.control.send(seconds)
        patience = 1.0
        for process in processes:
            with contextlib.suppress(EOFError, OSError):
                if process.control.poll(patience):
                    reports += process.control.recv()
                else:
                    reports.append(f"worker process {process.popen.pid}, which does not answer")
                    patience = 0.0
        return reports

    def close(self) -> None:
        """Kills the workers. A connection closes once no thread is waiting on it."""
        with self._lock:
            self._closed = True
            for process in self._processes:
                process.popen.kill()
            for process in self._processes:
                process.end()
            self._job.close()

    def _replace(self, worker: int, dead: _Process) -> int:
        with self._lock:
            code = dead.end()  # It must be gone before another process writes the same rows.
            if not self._closed and self._processes[worker] is dead:
                logger.warning("Worker process %d ended with exit code %d. Starting another.", dead.popen.pid, code)
                self._processes[worker] = _Process(*self._arguments)
            return code


def _allow_descriptors(count: int) -> None:
    """Raises the usual limit of 1,024 open files, which a large host's connections would use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > 256 and 0 < soft < count + 1024:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 1024 if hard < 0 else min(count + 1024, hard), hard))
