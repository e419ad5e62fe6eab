"""What hosts tell each other through `jax.distributed`'s coordination service, without the devices.

A host that fails leaves the others waiting in a collective, and itself waits for them as it exits. So it posts the
cause, for which a thread on each host looks twice a second. Every host logs it, and ends after a few seconds.
An error that all hosts have met at the same step leaves none waiting, and is the program's to handle.

Python does not tell an exit handler the exit status. So a host that ends without an exception posts how many batches
it has asked for, and has failed if another asks for more and then stands still.
"""

import atexit
import collections
import contextlib
import hashlib
import itertools
import json
import logging
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
from jax.sharding import Mesh

from jaxinput.counters import logger
from jaxinput.errors import ConfigError

_FAILURES, _EXITS, _STREAMS = "jaxinput/failures/", "jaxinput/exits/", "jaxinput/streams/"
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5.0  # For every host to log the cause, and for the failed one to unwind.
_STANDSTILL_SECONDS = 3.0
_EXIT_WAIT_SECONDS = 30.0  # For which a host that has finished still listens for the others.
_DISAGREEMENT_SECONDS = 10.0
_MAX_MESSAGE = 4000


def host_name() -> str:
    return f"host {jax.process_index()} ({socket.gethostname()})"


def _state() -> Any:
    """JAX has no public way to the service. Orbax takes this one too."""
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.distributed import global_state

        if global_state.client is not None and global_state.num_processes > 1:
            return global_state
    return None


class _Watcher:
    def __init__(self) -> None:
        self.pid, self.failures = os.getpid(), itertools.count()
        self._name, self._stop = host_name(), threading.Event()
        self._first_seen: dict[str, float] = {}
        self._logged: set[str] = set()
        self._posted_exit = False
        #: How often the main thread has asked for a batch of all hosts, and when it last did, if its stream is open.
        self.requests, self.requested_at = 0, math.inf
        self._thread = threading.Thread(target=self._watch, name="jaxinput-hosts", daemon=True)
        with contextlib.suppress(RuntimeError):  # Some Pythons start no thread at exit. `finish` looks once itself.
            self._thread.start()

    def post(self, occasion: str, hosts: int, error: BaseException) -> None:
        """If that many `hosts` post for one `occasion`, nobody is left waiting."""
        cause = "".join(traceback.format_exception_only(error)).strip()[:_MAX_MESSAGE].replace("\n", "\n  ")
        _post(_FAILURES + occasion, [occasion, hosts, self._name, cause])

    def finish(self) -> None:
        """Listens until the other hosts are exiting too. No call may be under way when JAX shuts the service down."""
        self._post_exit()
        with contextlib.suppress(Exception):
            _state().client.wait_at_barrier("jaxinput-exit", int(1000 * _EXIT_WAIT_SECONDS))
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(_GRACE_SECONDS)
        if self._look():
            _exit(_POLL_SECONDS)

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS) and _state():
            if not threading.main_thread().is_alive():  # Python may wait long for other threads before `finish`.
                self._post_exit()
            elif time.monotonic() - self.requested_at > _STANDSTILL_SECONDS:
                self._post_early_exits()
            if any(time.monotonic() - since >= _GRACE_SECONDS for since in self._look()):
                _exit(0)

    def _post_exit(self) -> None:
        if self._posted_exit or not (state := _state()):
            return
        self._posted_exit, self.requested_at = True, math.inf
        if (error := getattr(sys, "last_value", None)) is not None and not hasattr(sys, "ps1"):
            self.post("exit", state.num_processes, error)
        else:
            _post(_EXITS, [self._name, self.requests])

    def _post_early_exits(self) -> None:
        with contextlib.suppress(Exception):
            for name, requests in _posts(_EXITS):
                if requests < self.requests and not self._first_seen:
                    cause = "It has exited, and other hosts have gone on to a further batch. See its own log."
                    _post(_FAILURES + "early", ["early", _state().num_processes, name, cause])

    def _look(self) -> list[float]:
        """Logs the failures that leave hosts waiting, and says since when each has been known."""
        try:
            posts = _posts(_FAILURES)
        except Exception:
            return list(self._first_seen.values())
        counts = collections.Counter(occasion for occasion, *_ in posts)
        lone = [(occasion, name, cause) for occasion, hosts, name, cause in posts if counts[occasion] < hosts]
        for _, name, cause in lone:
            if cause not in self._logged:
                self._logged.add(cause)
                logger.error("%s has failed: %s", name, cause)
        self._first_seen = {occasion: self._first_seen.get(occasion, time.monotonic()) for occasion, _, _ in lone}
        return list(self._first_seen.values())


def _post(key: str, value: Any) -> None:
    with contextlib.suppress(Exception):  # Without the service, JAX ends the job itself.
        state = _state()
        state.client.key_value_set(f"{key}-{state.process_id}", json.dumps(value), allow_overwrite=True)


def _posts(folder: str) -> list[Any]:
    return [json.loads(value) for _, value in _state().client.key_value_dir_get(folder)]


def _exit(delay: float) -> NoReturn:
    """The main thread may be in a collective that will never end, and no exception can reach it there."""
    try:
        logger.error("Ending %s, as the job cannot go on without a host that has failed.", host_name())
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        # Host 0 holds the service, and JAX aborts any process that loses it.
        time.sleep(delay + 2 * _POLL_SECONDS * (_state().process_id == 0))
    finally:
        os._exit(1)


_watcher: _Watcher | None = None


def watch() -> _Watcher | None:
    """Starts to listen for other hosts' failures, once, if there are other hosts."""
    global _watcher
    if _watcher is None and _state():
        _watcher = _Watcher()
    return _watcher


@contextlib.contextmanager
def failing_together(mesh: Mesh, step: int, unless: Callable[[], bool] = bool) -> Iterator[None]:
    """Ends the job on an error that the other hosts of `mesh` do not meet at this step too."""
    if _watcher and mesh.size == jax.device_count() and threading.current_thread() is threading.main_thread():
        _watcher.requests += 1
        _watcher.requested_at = time.monotonic()
    try:
        yield
    except Exception as error:
        if mesh.is_multi_process and not unless() and (watcher := watch()):
            watcher.post(f"{next(watcher.failures)}-{step}", len(_hosts(mesh)), error)
        raise


def stream_ended() -> None:
    """Standing still is no sign of waiting from now on."""
    if _watcher:
        _watcher.requested_at = math.inf


@atexit.register
def _finish() -> None:
    """It runs before JAX's own clean-up, which was registered earlier."""
    if (watcher := watch()) and watcher.pid == os.getpid():
        watcher.finish()


def agree_without_devices(mesh: Mesh, facts: Mapping[str, Any]) -> None:
    """`check_agreement` for a thread that must not run a collective. Streams may start in any order."""
    hosts = _hosts(mesh)
    if _state() is None or jax.process_index() not in hosts:
        return
    mine = {name: _digest(value) for name, value in facts.items()}
    _post(_STREAMS + _digest(mine), [jax.process_index(), mine])
    differing_since = None
    while True:
        posts = _posts(_STREAMS)
        missing = hosts - {host for host, theirs in posts if theirs == mine}
        if not missing:
            return
        own = [theirs for host, theirs in posts if host == jax.process_index()]
        others = [(host, theirs) for host, theirs in posts if host in missing and theirs not in own]
        differing_since = (differing_since or time.monotonic()) if others else None
        if differing_since and time.monotonic() - differing_since > _DISAGREEMENT_SECONDS:
            host, theirs = others[0]
            names = ", ".join(name for name in mine if theirs.get(name) != mine[name])
            raise ConfigError(
                f"The hosts would build different batches: host {host} differs from {host_name()} in {names}. Give "
                "every host the same data, settings and checkpoint."
            )
        time.sleep(_POLL_SECONDS / 2)


def _hosts(mesh: Mesh) -> set[int]:
    return {device.process_index for device in mesh.devices.flat}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
