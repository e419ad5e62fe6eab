"""Runs one program as N JAX hosts on this machine, on CPU devices.

    jaxinput launch local -n 4 -- python examples/train_detector.py

The exit status is 0 if every process succeeds, that of the first failure otherwise, and 124 past the
deadline. SIGTERM is passed on as a preemption notice; Ctrl-C stops everything.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO

from .arguments import make_parser, positive_float, positive_int, printed

DEADLINE_STATUS = 124
GRACE_SECONDS = 2

# Leads the hosts' process group, and ends it when its input closes, so also if the launcher is killed. Each
# line of input lists the living hosts. They get SIGKILL, since jax.distributed survives SIGTERM. Their
# children get SIGTERM first, which lets multiprocessing's resource tracker free shared memory.
GUARD = f"""\
trap '' TERM HUP
hosts=
while read -r line; do hosts=$line; done
for pid in $hosts; do kill -s KILL "$pid"; done
kill -s TERM 0
sleep {GRACE_SECONDS}
kill -s KILL 0
"""


def host_settings(num_processes: int, devices_per_process: int) -> list[dict[str, str]]:
    """The environment variables of each host."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = {
        "JAX_PLATFORMS": "cpu",
        "NO_GCE_CHECK": "true",
        "JAX_NUM_CPU_DEVICES": str(devices_per_process),
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "PYTHONUNBUFFERED": "1",
        "JAXINPUT_NUM_PROCESSES": str(num_processes),
        "JAXINPUT_CORES": os.environ.get("JAXINPUT_CORES") or str(max((os.cpu_count() or 1) // num_processes, 1)),
    }
    if os.environ.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:  # Only then: JAX warns of this variable too.
        common["no_grpc_proxy"] = "127.0.0.1"
    return [{**common, "JAXINPUT_PROCESS_ID": str(host)} for host in range(num_processes)]


class Job:
    """The hosts' processes. Leaving the `with` block ends them and whatever they started."""

    def __init__(self) -> None:
        self._living: dict[int, subprocess.Popen[bytes]] = {}
        self._relays: list[threading.Thread] = []
        self._output_lock = threading.Lock()
        self._notice_due = False
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            process_group=0,
        )

    def start(self, host: int, program: list[str], settings: dict[str, str]) -> None:
        inherited = {name: value for name, value in os.environ.items() if name != "JAXINPUT_DISTRIBUTED"}
        process = subprocess.Popen(
            program,
            env=inherited | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=self._guard.pid,
        )
        self._living[host] = process
        self._tell_guard()
        relay = threading.Thread(target=self._relay, args=(host, process.stdout), daemon=True)
        relay.start()
        self._relays.append(relay)

    def preempt(self) -> None:
        """Has `wait` send SIGTERM to every host, also to those that have yet to start."""
        self._notice_due = True

    def wait(self, deadline: float | None) -> tuple[int, str | None]:
        """Waits for the last success, the first failure or the deadline. Gives a status and its cause."""
        started = time.monotonic()
        while self._living:
            if deadline is not None and time.monotonic() - started > deadline:
                late = ", ".join(map(str, self._living))
                return DEADLINE_STATUS, f"the deadline of {deadline:g} s passed (hosts still running: {late})"
            if self._notice_due:
                self._notice_due = False
                for process in self._living.values():
                    process.terminate()
            time.sleep(0.02)
            for host, process in list(self._living.items()):
                status = process.poll()
                if status is None:
                    continue
                del self._living[host]
                self._tell_guard()
                if status < 0:
                    return 128 - status, f"host {host} was killed by signal {-status}"
                if status > 0:
                    return status, f"host {host} exited with status {status}"
        return 0, None

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        end = time.monotonic() + GRACE_SECONDS
        for relay in self._relays:
            relay.join(max(0, end - time.monotonic()))
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The guard got there first.
            os.killpg(self._guard.pid, signal.SIGKILL)
        for process in [*self._living.values(), self._guard]:
            process.wait()
        for relay in self._relays:
            # A slow reader of the log gets its last lines; a daemon that kept the pipe is not waited for.
            while relay.is_alive():
                relay.join(0.1)
                if not self._output_lock.locked():
                    break

    def _tell_guard(self) -> None:
        assert self._guard.stdin
        self._guard.stdin.write(" ".join(str(p.pid) for p in self._living.values()).encode() + b"\n")

    def _relay(self, host: int, output: IO[bytes]) -> None:
        for line in output:
            # If nobody reads the log any more, keep draining it, or the host would block.
            with self._output_lock, contextlib.suppress(BrokenPipeError):
                text = b"[host %d] %s\n" % (host, line.removesuffix(b"\n"))
                while text:
                    text = text[os.write(sys.stdout.fileno(), text) :]


def parse_arguments(words: Sequence[str], prog: str) -> argparse.Namespace:
    parser = make_parser(prog, __doc__)
    parser.add_argument("-n", "--num-processes", type=positive_int, required=True, metavar="N")
    parser.add_argument("--devices-per-process", type=positive_int, default=1, metavar="K", help="default: 1")
    parser.add_argument("--deadline", type=positive_float, metavar="SECONDS", help="default: none")
    return parser.parse_args(words)


def main(words: Sequence[str], prog: str) -> int:
    args = parse_arguments(words, prog)
    hosts = host_settings(args.num_processes, args.devices_per_process)
    if args.dry_run:
        for settings in hosts:
            print(printed(["env", *(f"{name}={value}" for name, value in settings.items()), *args.program]))
        return 0
    try:
        with Job() as job:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start without it.
            signal.signal(signal.SIGTERM, lambda *_: job.preempt())
            for host, settings in enumerate(hosts):
                job.start(host, args.program, settings)
            status, cause = job.wait(args.deadline)
    except OSError as error:
        status, cause = 127, f"cannot run {args.program[0]!r}: {error.strerror}"
    except KeyboardInterrupt:
        status, cause = 130, "interrupted"
    if cause:
        print(f"{args.prog}: {cause}; all hosts are stopped.", file=sys.stderr)
    return status
