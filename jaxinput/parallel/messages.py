"""What passes between a `WorkerPool`, its template process and its workers."""

import enum
import mmap
import pickle
import socket
import struct
import tempfile
import traceback
from typing import IO, Any, Protocol

import cloudpickle

from jaxinput import machine
from jaxinput.errors import ConfigError, DataError

_LENGTH = struct.Struct("<q")
_SHARED_ARRAY_BYTES = 1 << 16
#: From the template: a worker's id, whether it has ended, and if so its exit code. A new one's socket comes with it.
NOTICE = struct.Struct("<i?i")


class Job(Protocol):
    """What each worker unpickles."""

    def start(self, *, first: bool) -> None:
        """Prepares this worker. What the `first` one has imported by then, the others get for nothing."""

    def run(self, task: Any) -> Any:
        """Called by several threads at once."""

    def answer(self, question: Any) -> list[str]:
        """Called while tasks run."""


class Reply(enum.IntEnum):
    RESULT, ERROR, READY, FAILED, ANSWER = range(5)


def framed(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def framed_error(kind: Reply, number: int, error: BaseException) -> bytes:
    """With the worker's traceback, and as a `RuntimeError` if it would not arrive as it is."""
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error))
    if not isinstance(error, DataError | ConfigError):
        error.add_note(trace)
    try:
        pickle.loads(data := cloudpickle.dumps((int(kind), number, error)))
    except Exception:
        return framed((int(kind), number, RuntimeError(trace)))
    return _LENGTH.pack(len(data)) + data


class Reader:
    """Takes messages from a socket without ever waiting for the rest of one."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._unread = connection, bytearray()

    def read(self) -> list[Any] | None:
        """The messages that one `recv` completes, or None at the end."""
        try:
            data = self._connection.recv(1 << 16)
        except OSError:
            return None
        unread, messages = self._unread, []
        unread += data
        while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            messages.append(pickle.loads(unread[_LENGTH.size : end]))
            del unread[:end]
        return messages if data else None


def write_job(job: Job, preload: Any, workers: int) -> IO[bytes]:
    """An unnamed file: a header for the template, the job's pickle, and its large arrays, which workers share."""
    arrays: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if large := buffer.raw().nbytes >= _SHARED_ARRAY_BYTES:
            arrays.append(buffer.raw())
        return not large

    try:
        pickled = cloudpickle.dumps(job, buffer_callback=stays_inside)
    except Exception as error:
        raise ConfigError(
            f"The source or a transform cannot be pickled for worker processes ({error}). Open files and locks on "
            "first use, or pass num_workers=0."
        ) from error
    needed = len(pickled) * workers + sum(array.nbytes for array in arrays)
    if needed > machine.available_memory() // 4:
        raise ConfigError(
            f"Copies of the source and the transforms for {workers} workers would take {needed >> 20:,} MiB. Read "
            "the data from files, or choose a num_workers that fits."
        )
    file = tempfile.TemporaryFile()  # noqa: SIM115
    parts = [pickle.dumps(preload), pickled, *arrays]
    for part in (framed([len(part) for part in parts]), *parts):
        file.write(part)
        file.write(bytes(-file.tell() % 64))
    file.flush()
    return file


def read_job(descriptor: int) -> list[memoryview]:
    """The parts that `write_job` wrote. Writing to one changes it for this process only."""
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    at, parts = _LENGTH.size + _LENGTH.unpack_from(memory)[0], []
    for size in pickle.loads(memory[_LENGTH.size : at]):
        at += -at % 64
        parts.append(memory[at : at + size])
        at += size
    return parts
