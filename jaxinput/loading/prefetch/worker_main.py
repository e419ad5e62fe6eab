"""The program that a worker process runs. Its arguments: the parent's id, then the descriptors of the job, the
connection for questions, and one connection per lane."""

import contextlib
import mmap
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

import cloudpickle
import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.loading.builder import Builder
from jaxinput.loading.outcomes import Outcome
from jaxinput.loading.pipeline import ThreadState
from jaxinput.loading.prefetch.crew import Crew, Staffing, Unit
from jaxinput.parallel.shared_memory import SharedFile


class Job(NamedTuple):
    builder: Builder
    rows: np.ndarray
    file: SharedFile
    stride: int
    staffing: Staffing
    step: int
    sample: str  # What `builder.sample` gives for `step` in the parent.


def main(parent: int, job: int, control: int, *lanes: int) -> None:
    crew: Crew | None = None
    try:
        crew = _load(job)
    except Exception as error:
        failure = Outcome(error=error)
    for lane in lanes:
        run = crew.run if crew else lambda unit: failure
        threading.Thread(target=_serve, args=(Connection(lane), run), daemon=True).start()
    questions = Connection(control)
    with contextlib.suppress(EOFError, OSError):
        questions.send([] if crew else [str(failure.error)])
        while os.getppid() == parent:  # A fork of the parent can keep the connection open after it has gone.
            if questions.poll(1):
                seconds = questions.recv()
                questions.send(crew.stalled(seconds) if crew else [])
    _exit(0)


def _load(descriptor: int) -> Crew:
    try:
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as pickled:
            job: Job = pickle.loads(pickled)
    except Exception as error:
        message = f"A worker process could not load the source or a step ({error!r}). num_workers=0 needs no workers."
        raise ConfigError(message) from error
    if job.sample and job.builder.sample(job.step, job.rows, ThreadState()) not in ("", job.sample):
        raise ConfigError(
            "A worker process builds other rows than this process does. Does the source or a step read a module's "
            "variable that the program has changed? Workers import modules afresh: pass the value as an argument."
        )
    return Crew(job.builder, job.rows, job.file.map(), job.stride, job.staffing)


def _serve(connection: Connection, run: Callable[[Unit], Outcome]) -> None:
    try:
        while True:
            connection.send_bytes(_pickled(run(Unit(*connection.recv()))))
    except (EOFError, OSError):
        _exit(0)
    except BaseException:  # A lane that merely ended would leave the parent waiting.
        traceback.print_exc()
        _exit(1)


def _pickled(outcome: Outcome) -> bytes:
    error = outcome.error
    if error is None:
        return pickle.dumps(outcome)
    trace = "".join(traceback.format_exception(error))
    if not isinstance(error, DataError):
        error.add_note(f"In a worker process:\n{trace}")
    try:
        pickle.loads(pickled := cloudpickle.dumps(outcome))
    except Exception:
        return pickle.dumps(Outcome(error=RuntimeError(f"In a worker process:\n{trace}")))
    return pickled


def _exit(code: int) -> NoReturn:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(code)
