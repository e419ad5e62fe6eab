"""The template process, and the workers that it forks.

The template imports modules and loads compiled kernels, once for all workers. It never unpickles the job or reads a
record, so a worker inherits no open file, connection or thread. It keeps the number of workers up, and ends each
one's process group with it.
"""

import contextlib
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import psutil

from jaxinput.errors import ConfigError
from jaxinput.ops import jit
from jaxinput.parallel.messages import NOTICE, Job, Reader, Reply, framed, framed_error, read_job
from jaxinput.parallel.threads import ThreadPool

#: Ctrl-C and a notice of preemption are for the program to act on, even if they are sent to all of its processes.
IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.05
_YOUNG_OBJECTS = 5000  # More than a unit's examples hold at once, so that the collector does not search those.


def command(function: str, *arguments: int) -> list[str]:
    """Runs one of this module's functions in a new interpreter."""
    program = f"import sys, {__name__} as module; module.{function}(*map(int, sys.argv[1:]))"
    return [sys.executable, "-P", "-c", program, *map(str, arguments)]


def run_template(parent: int, control: int, job: int, count: int, threads: int, *inherited: int) -> NoReturn:
    _ignore_signals()
    _schedule_as_batch()
    template = _Template(socket.socket(fileno=control), job, threads, inherited)
    try:
        with contextlib.suppress(ConnectionError):
            template.serve(parent, count)
    except BaseException:
        traceback.print_exc()
    finally:
        template.end_workers()
        os._exit(0)


class _Template:
    def __init__(self, control: socket.socket, job: int, threads: int, inherited: tuple[int, ...]) -> None:
        self._control, self._job, self._threads, self._inherited = control, job, threads, inherited
        self._imports = tempfile.TemporaryFile()  # noqa: SIM115  (The first worker lists its modules here.)
        self._workers: set[int] = set()
        modules, kernels = pickle.loads(read_job(job)[0])
        self._holdings = _holdings()
        _import_first(modules)
        jit.load(kernels)
        self._prepare_to_fork()

    def serve(self, parent: int, count: int) -> None:
        first = True
        while os.getppid() == parent:  # A fork of the parent can keep the socket open after it has gone.
            if first and (listed := self._listed_imports()):
                _import(listed)
                self._prepare_to_fork()
                first = False
            self._reap()
            wanted = len(self._workers) < (1 if first else count)
            if wanted:
                self._start_worker(first)
            waiting = select.poll()
            waiting.register(self._control, select.POLLIN)
            if waiting.poll(0 if wanted else 1000 * _POLL_SECONDS):
                return

    def end_workers(self) -> None:
        for worker in self._workers:
            kill_group(worker)
        for worker in self._workers:
            os.waitpid(worker, 0)

    def _listed_imports(self) -> list[str]:
        descriptor = self._imports.fileno()
        text = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return text.decode().split() if text.endswith(b"\n") else []

    def _prepare_to_fork(self) -> None:
        # Forks would lack the threads that an import has started, and share the offsets of files that it has opened.
        self._can_fork = sys.platform == "linux" and _holdings() == self._holdings
        gc.freeze()  # Or each worker's collector would copy every page that holds an object.
        gc.set_threshold(_YOUNG_OBJECTS)

    def _start_worker(self, first: bool) -> None:
        near, far = socket.socketpair()
        arguments = far.fileno(), self._job, self._imports.fileno() if first else -1, self._threads, *self._inherited
        with near, far, warnings.catch_warnings(action="ignore"):  # JAX warns of any fork once it has a backend.
            worker = os.fork()
            if not worker:
                try:
                    os.setpgid(0, 0)
                    near.close()
                    self._control.close()
                    if not self._can_fork:
                        for descriptor in far.fileno(), self._imports.fileno():
                            os.set_inheritable(descriptor, True)
                        signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
                        os.execv(sys.executable, command("run_spawned_worker", *arguments))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            else:
                self._workers.add(worker)
                with contextlib.suppress(OSError):
                    os.setpgid(worker, worker)
                socket.send_fds(self._control, [NOTICE.pack(worker, False, 0)], [near.fileno()])
                return
            far.detach()
        _run_worker(*arguments)

    def _reap(self) -> None:
        while self._workers:
            worker, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            if not worker:
                return
            if worker in self._workers:
                kill_group(worker)  # One that is stopped would hold up its step for ever.
                if not os.WIFSTOPPED(status):
                    self._workers.remove(worker)
                    self._control.sendall(NOTICE.pack(worker, True, os.waitstatus_to_exitcode(status)))


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def run_spawned_worker(connection: int, job: int, *arguments: int) -> NoReturn:
    _ignore_signals()
    _import_first(pickle.loads(read_job(job)[0])[0])
    _run_worker(connection, job, *arguments)


def _run_worker(connection: int, job: int, imports: int, threads: int, *inherited: int) -> NoReturn:
    try:
        for descriptor in (connection, job, *inherited):
            os.set_inheritable(descriptor, False)
        os.register_at_fork(after_in_child=_restore_signals)
        np.random.seed()  # Forks would all draw the same.
        _Worker(socket.socket(fileno=connection)).serve(job, imports, threads)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    kill_group(os.getpid())  # The program has gone, and perhaps the template too.
    os._exit(0)


class _Worker:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.Lock()

    def serve(self, descriptor: int, imports: int, threads: int) -> None:
        reader, pool = Reader(self._connection), ThreadPool(threads)
        starting = pool.submit(self._start, descriptor, imports)  # This thread must see the program go, even now.
        while (messages := reader.read()) is not None:
            for number, content in messages:
                if number is None:
                    self._send(framed((int(Reply.ANSWER), 0, starting.result().answer(content))))
                else:
                    pool.submit(self._run, starting.result(), number, content)

    def _start(self, descriptor: int, imports: int) -> Job:
        try:
            job = _unpickled(descriptor)
            job.start(first=imports >= 0)
            if imports >= 0:
                os.pwrite(imports, " ".join(list(sys.modules)).encode() + b"\n", 0)
        except BaseException as error:
            self._send(framed_error(Reply.FAILED, 0, error))
            raise
        self._send(framed((int(Reply.READY), 0, None)))
        return job

    def _run(self, job: Job, number: int, task: Any) -> None:
        try:
            try:
                reply = framed((int(Reply.RESULT), number, job.run(task)))
            except BaseException as error:
                reply = framed_error(Reply.ERROR, number, error)
            self._send(reply)
        except BaseException:  # A task without a reply would leave the program waiting.
            os._exit(1)

    def _send(self, data: bytes) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.sendall(data)


def _unpickled(descriptor: int) -> Job:
    try:
        _, pickled, *arrays = read_job(descriptor)
        return pickle.loads(pickled, buffers=arrays)
    except Exception as error:
        raise ConfigError(
            f"A worker process could not load the source or a transform ({error!r}). num_workers=0 needs no workers."
        ) from error


def _import_first(modules: Iterable[str]) -> None:
    """Grain imports Orbax if it can, which a worker would pay for in time and memory, and never use."""
    sys.modules["orbax"] = None  # type: ignore[assignment]
    _import(modules)
    del sys.modules["orbax"]


def _import(modules: Iterable[str]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            with contextlib.suppress(Exception):  # Some modules are made on the fly, and cannot be imported by name.
                importlib.import_module(name)


def _holdings() -> tuple[int, int]:
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


def _schedule_as_batch() -> None:
    """Under this policy of Linux, a thread that wakes lets the running one finish its time slice.

    Threads that wait for storage then run several in a row, and interrupt decoding half as often. Workers inherit it.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _ignore_signals() -> None:
    """They have been blocked until now. SIG_IGN would pass on to the programs that a transform starts."""
    for number in IGNORED_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Printing from the background must not stop the process.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # A worker's end flushes nothing.


def _restore_signals() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
