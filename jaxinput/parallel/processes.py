"""A pool of worker processes, which one thread of this process feeds.

Those of `multiprocessing` import the user's script, outlive a killed parent, leave named semaphores behind, and
break their pool when one dies.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
import queue
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil

from jaxinput.counters import logger
from jaxinput.ops import jit
from jaxinput.parallel.messages import NOTICE, Job, Reader, Reply, framed, write_job
from jaxinput.parallel.threads import JOIN_TIMEOUT_SECONDS
from jaxinput.parallel.worker import IGNORED_SIGNALS, command, kill_group

#: What a busy worker is expected to take of its own, for deciding how many fit.
WORKER_BYTES = 128 << 20

_MAX_TRIES = 6
_POLL_SECONDS, _ANSWER_SECONDS = 0.25, 1.0
# Workers compute with no accelerator, and leave no cores for the threads of numerical libraries.
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "NO_ALBUMENTATIONS_UPDATE": "1",  # Or importing it asks the network for a newer release.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
}
#: Is given a task, and its result or its error. It runs in the pool's thread, and must be quick.
Done = Callable[[Any, Any, BaseException | None], None]


class WorkersDied(RuntimeError, ChildProcessError):
    def __init__(self, when: str, code: int) -> None:
        super().__init__(
            f"Worker processes died {_MAX_TRIES} times in a row {when}, last with exit code {code}. Code -9 usually "
            "means that memory ran out; num_workers=0 (--num-workers 0) shows any other crash in this process."
        )


@dataclasses.dataclass(slots=True)
class _Task:
    content: Any
    done: Done
    deaths: int = 0


@dataclasses.dataclass(slots=True, eq=False)
class _Worker:
    pid: int
    connection: socket.socket
    reader: Reader
    tasks: dict[int, _Task] = dataclasses.field(default_factory=dict)
    started: bool = False
    connected: bool = True


class WorkerPool:
    """Runs `job.run(task)` in `count` processes. One that dies or is stopped is replaced, and its tasks run again.

    Nothing here blocks its caller but `ask` and `join`.

    Attributes:
        ready: Whether most of the workers have started.
        error: Why the pool has given up. All its tasks fail with it.
    """

    def __init__(self, make_job: Callable[[], Job], *, count: int, threads: int, inherited: Sequence[int] = ()) -> None:
        """`threads` tasks run at once in each worker, which gets the `inherited` descriptors under the same numbers."""
        self.ready = False
        self.error: BaseException | None = None
        self._count, self._threads, self._inherited = count, threads, inherited
        self._waiting: collections.deque[_Task] = collections.deque()
        self._questions: collections.deque[Any] = collections.deque()
        self._answers: queue.SimpleQueue[tuple[int, list[str]]] = queue.SimpleQueue()
        self._lock, self._closed = threading.Lock(), False
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        # Only the supervising thread changes the rest.
        self._workers: dict[int, _Worker] = {}
        self._room: collections.deque[_Worker] = collections.deque()  # A worker once for each task that it can take.
        self._numbers, self._failed_starts = itertools.count(), 0
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._supervise, args=(make_job,), name="jaxinput-workers", daemon=True)
        self._thread.start()

    def submit_all(self, contents: Iterable[Any], done: Done) -> None:
        """Tasks are begun in order, and must pickle small. A future for each would cost as much as sending it."""
        tasks = [_Task(content, done) for content in contents]
        with self._lock:
            if not (closed := self._closed):
                self._waiting.extend(tasks)
        if closed:
            self._abandon(tasks)
        self._wake()

    def ask(self, question: Any) -> list[str]:
        """The lines of all workers' answers, and one for each worker that gives none in time."""
        silent = {worker.pid for worker in list(self._workers.values()) if worker.started}
        lines = [] if silent or self._closed else ["worker processes, which are still starting"]
        self._answers = queue.SimpleQueue()  # Without the late ones to an earlier question.
        self._questions.append(question)
        self._wake()
        deadline = time.monotonic() + _ANSWER_SECONDS
        with contextlib.suppress(queue.Empty):
            while silent:
                pid, answer = self._answers.get(timeout=max(deadline - time.monotonic(), 0))
                silent.discard(pid)
                lines += answer
        return lines + [f"worker process {pid}, which does not answer" for pid in sorted(silent)]

    def close(self) -> None:
        """Has the workers killed, and the unfinished tasks failed."""
        self._closed = True
        self._wake()

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    def _wake(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._waker.send(b"\0")

    def _supervise(self, make_job: Callable[[], Job]) -> None:
        try:
            job = make_job()
            modules = [name for name in ("grain", type(job).__module__) if name in sys.modules]
            _allow_descriptors(self._count)
            with write_job(job, (modules, jit.compiled()), self._count) as file:
                while not self._closed:
                    code = self._run_template(file.fileno())
                    if not self._closed:
                        self._note_failed_start(code, 1)
                        logger.warning("The workers' template process ended with exit code %d. Starting anew.", code)
        except BaseException as error:
            self.error = error
        finally:
            with self._lock:
                self._closed = True
                for each in (self._selector, self._woken, self._waker):
                    each.close()
            self._abandon(self._waiting)

    def _abandon(self, tasks: Iterable[_Task]) -> None:
        for task in tasks:
            task.done(task.content, None, self.error or InterruptedError("The workers were closed."))

    def _run_template(self, job: int) -> int:
        """Serves until the pool is closed or the template is lost. Then no worker is left."""
        control, far = socket.socketpair()
        with control:
            with far:
                template = _start_template(far.fileno(), job, self._count, self._threads, self._inherited)
            try:
                self._selector.register(control, selectors.EVENT_READ, control)
                self._serve(control, psutil.Process(template.pid))
            finally:
                self._end_all(control, template)
        return template.returncode

    def _serve(self, control: socket.socket, template: psutil.Process) -> None:
        next_check = 0.0
        while not self._closed:
            for key, _ in self._selector.select(_POLL_SECONDS):
                if key.data is None:
                    self._woken.recv(4096)
                elif key.data is not control:
                    self._receive(key.data)
                elif not self._take_notice(control):
                    return
            while self._questions:
                question = framed((None, self._questions.popleft()))
                for worker in self._workers.values():
                    self._send(worker, question if worker.started else b"")
            self._dispatch()
            if (now := time.monotonic()) >= next_check:
                next_check = now + _POLL_SECONDS
                with contextlib.suppress(psutil.NoSuchProcess):
                    if template.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                        continue
                return

    def _dispatch(self) -> None:
        while self._waiting and self._room:
            worker = self._room.popleft()
            if worker.connected:
                number = next(self._numbers)
                task = worker.tasks[number] = self._waiting.popleft()
                self._send(worker, framed((number, task.content)))

    def _send(self, worker: _Worker, data: bytes) -> None:
        with contextlib.suppress(OSError):  # Its death is noticed by reading.
            worker.connection.sendall(data)

    def _receive(self, worker: _Worker) -> None:
        messages = worker.reader.read()
        if messages is None:  # Its tasks wait for the template's notice, which has the exit code.
            return self._disconnect(worker)
        for kind, number, content in messages:
            if kind == Reply.RESULT or kind == Reply.ERROR:
                task = worker.tasks.pop(number)
                (self._room.appendleft if len(worker.tasks) < self._threads else self._room.append)(worker)
                task.done(task.content, *((content, None) if kind == Reply.RESULT else (None, content)))
            elif kind == Reply.ANSWER:
                self._answers.put((worker.pid, content))
            elif kind == Reply.FAILED:
                raise content
            else:
                worker.started, self._failed_starts = True, 0
                self._room.extendleft([worker] * self._threads)
                self._room.append(worker)  # One task more, so that it need not wait for this thread.
                self.ready = self.ready or 2 * sum(each.started for each in self._workers.values()) > self._count

    def _take_notice(self, control: socket.socket) -> bool:
        try:
            data, descriptors, _, _ = socket.recv_fds(control, NOTICE.size, 1)
        except OSError:
            return False
        if len(data) < NOTICE.size:
            return False
        pid, ended, code = NOTICE.unpack(data)
        if not ended:
            if not descriptors:
                raise OSError("Too many files are open for another worker. Raise `ulimit -n`, or lower num_workers.")
            connection = socket.socket(fileno=descriptors[0])
            connection.set_inheritable(False)
            worker = self._workers[pid] = _Worker(pid, connection, Reader(connection))
            self._selector.register(connection, selectors.EVENT_READ, worker)
            return True
        worker = self._workers.pop(pid)
        self._disconnect(worker)
        logger.warning("Worker process %d ended with exit code %d. Starting another.", pid, code)
        for task in reversed(worker.tasks.values()):
            task.deaths += 1
            if task.deaths < _MAX_TRIES:
                self._waiting.appendleft(task)
            else:
                task.done(task.content, None, WorkersDied(f"on {task.content}", code))
        if not worker.started:
            self._note_failed_start(code, len(self._workers) + 1)
        return True

    def _note_failed_start(self, code: int, starting: int) -> None:
        self._failed_starts += 1
        if self._failed_starts >= _MAX_TRIES * starting:
            raise WorkersDied("as they started", code)

    def _disconnect(self, worker: _Worker) -> None:
        if worker.connected:
            worker.connected = False
            kill_group(worker.pid)
            self._selector.unregister(worker.connection)
            worker.connection.close()

    def _end_all(self, control: socket.socket, template: subprocess.Popen[bytes]) -> None:
        """Lets the template reap its workers if it can. They must be gone before others write the same rows."""
        workers, self._workers = list(self._workers.values()), {}
        self._room.clear()
        with contextlib.suppress(KeyError):
            self._selector.unregister(control)
        with contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
        for worker in workers:
            if worker.connected:
                kill_group(worker.pid)
        template.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            template.wait(1 if workers else 0)
        if template.poll() is None:
            with contextlib.suppress(psutil.Error):  # It may have forked one that it has not announced.
                template.send_signal(signal.SIGSTOP)
                for child in psutil.Process(template.pid).children():
                    child.kill()
            template.kill()
        template.wait()
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        for worker in workers:
            self._waiting.extendleft(reversed(worker.tasks.values()))
            with contextlib.suppress(OSError):
                worker.connection.settimeout(max(deadline - time.monotonic(), 0))
                while worker.connection.recv(1 << 16):
                    pass
            self._disconnect(worker)


def _start_template(
    control: int, job: int, count: int, threads: int, inherited: Sequence[int]
) -> subprocess.Popen[bytes]:
    signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)  # In this thread, and so in the template as it starts.
    return subprocess.Popen(
        command("run_template", os.getpid(), control, job, count, threads, *inherited),
        stdin=subprocess.DEVNULL,
        pass_fds=(control, job, *inherited),
        env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        process_group=0,
    )


def _allow_descriptors(count: int) -> None:
    """Raises the usual limit of 1,024 open files, of which a large host's workers would take much."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > 128 and 0 < soft < count + 1024:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 1024 if hard < 0 else min(count + 1024, hard), hard))
