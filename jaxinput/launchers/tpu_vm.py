"""Runs one program on every worker of a Cloud TPU slice.

    jaxinput launch tpu-vm --name detector --zone us-west4-a -- python3 train.py

With --accelerator-type and --runtime-version the slice is a queued resource, which is requested if it is
missing and replaced if it was preempted. A working slice is never deleted.
"""

import argparse
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from .arguments import (
    add_cloud_options,
    add_passed,
    make_parser,
    parse_cloud_arguments,
    positive_float,
    printed,
    resource_name,
    shell_command,
)

GCSFUSE_OPTIONS = (
    "--implicit-dirs",
    "--metadata-cache-ttl-secs=-1",
    "--stat-cache-max-size-mb=-1",
    "--kernel-list-cache-ttl-secs=-1",
    *("-o", "ro"),
)
STATE_ATTEMPTS = 5

# A program outlives a lost SSH connection and keeps the TPU. So while it runs it holds a lock on a file that
# names its launch and its process group (sshd makes the shell a group leader), by which it can be ended.
LOCK = """\
lock="$HOME/.jaxinput-launch"
exec 9>>"$lock"
"""
RUN = """\
set -euo pipefail
{lock}if ! flock -w 1 9; then
  echo "[$HOSTNAME] An earlier launch is still running here. Add --replace to end it." >&2
  exit 1
fi
echo "{launch} $$" >"$lock"
(
{command}
) </dev/null 2>&1 | sed -u "s/^/[$HOSTNAME] /"
"""
STOP = """\
{lock}flock -n 9 && exit
read -r launch group <"$lock"
[[ $launch == {launch} ]] || exit 0
if kill -s KILL -- "-$group"; then flock -w 60 9; fi
"""


class Slice:
    """The gcloud commands of one launch."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._launch = uuid.uuid4().hex

    def list_queue(self) -> list[str]:
        return self._gcloud("queued-resources", "list", "--format=json")

    def create(self) -> list[str]:
        args = self._args
        return self._gcloud(
            *("queued-resources", "create", args.name),
            f"--node-id={args.name}",
            f"--accelerator-type={args.accelerator_type}",
            f"--runtime-version={args.runtime_version}",
            *(["--spot"] if args.spot else []),
            *args.create,
        )

    def delete(self) -> list[str]:
        return self._gcloud("queued-resources", "delete", self._args.name)

    def preparation(self) -> list[list[str]]:
        """Each step ends on all workers before the next, so that the program starts on them together."""
        args, steps = self._args, []
        if args.replace:
            steps.append(self._ssh(STOP.format(lock=LOCK, launch="*")))
        if args.upload:
            copy = "tpu-vm", "scp", *args.upload, f"{args.name}:", "--recurse", "--worker=all"
            steps.append(self._gcloud(*copy, *args.scp))
        if args.setup:
            steps.append(self._ssh(f"set -e\n{args.setup}\n"))
        if args.mount:
            steps.append(self._ssh(self._mount_script()))
        return steps

    def run(self) -> list[str]:
        return self._ssh(RUN.format(lock=LOCK, launch=self._launch, command=shell_command(self._args)))

    def stop(self) -> list[str]:
        return self._ssh(STOP.format(lock=LOCK, launch=self._launch))

    def _mount_script(self) -> str:
        gcsfuse = ["gcsfuse", *GCSFUSE_OPTIONS]
        if self._args.file_cache_mb:
            gcsfuse += [
                "--cache-dir=/dev/shm/gcsfuse",
                f"--file-cache-max-size-mb={self._args.file_cache_mb}",
                "--file-cache-cache-file-for-range-read",
            ]
        gcsfuse += self._args.gcsfuse
        folder = shlex.quote(self._args.mount.folder)
        # Mounting afresh drops listings that were cached for ever, and takes changed options.
        return (
            f"set -e\nif mountpoint -q {folder}; then fusermount -uz {folder}; fi\n"
            f"mkdir -p {folder}\n{shlex.join([*gcsfuse, *self._args.mount])}\n"
        )

    def _ssh(self, script: str) -> list[str]:
        return self._gcloud(
            *("tpu-vm", "ssh", self._args.name, "--worker=all"),
            "--ssh-flag=-oServerAliveInterval=30",  # Or a preempted worker's connection would hang.
            *self._args.ssh,
            f"--command=exec bash -c {shlex.quote(script)}",
        )

    def _gcloud(self, *words: str) -> list[str]:
        args = self._args
        track, project = [args.track] if args.track else [], [f"--project={args.project}"] if args.project else []
        return ["gcloud", *track, "compute", "tpus", *words, f"--zone={args.zone}", *project, *args.gcloud, "--quiet"]


def say(args: argparse.Namespace, message: str) -> None:
    print(f"{args.prog}: {message}", file=sys.stderr, flush=True)


def call(command: list[str]) -> int:
    return subprocess.run(command, stdin=subprocess.DEVNULL).returncode


def queue_state(tpu: Slice, args: argparse.Namespace) -> str | None:
    """The state of the queued resource, or None if there is none."""
    for _ in range(STATE_ATTEMPTS):
        listing = subprocess.run(tpu.list_queue(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if listing.returncode == 0:
            states = {each["name"].split("/")[-1]: each["state"]["state"] for each in json.loads(listing.stdout)}
            return states.get(args.name)
        time.sleep(args.poll_seconds)
    sys.exit(f"{args.prog}: cannot list the queued resources of {args.zone}; see gcloud's message above.")


def acquire(tpu: Slice, args: argparse.Namespace) -> bool:
    """Waits until the slice is active. Says whether it had to wait, in which case the workers are new."""
    previous, waited, requested = None, False, False
    while (state := queue_state(tpu, args)) != "ACTIVE":
        if state and state != previous:
            say(args, f"{args.name} is {state}.")
        if state == "FAILED" and requested:
            sys.exit(f"{args.prog}: the request failed. Describe the queued resource {args.name} to see why.")
        if state in (None, "FAILED", "SUSPENDED"):
            if (state and call(tpu.delete())) or call(tpu.create()):
                sys.exit(f"{args.prog}: cannot request {args.name}; see gcloud's message above.")
            requested = True
        previous, waited = state, True
        time.sleep(args.poll_seconds)
    return waited


def run_once(tpu: Slice) -> int:
    """Runs the program, and leaves nothing of it running unless it succeeds."""
    status = 1
    try:
        status = call(tpu.run())
    finally:
        if status:
            call(tpu.stop())
    return status


def launch(tpu: Slice, args: argparse.Namespace) -> int:
    prepared = False
    for attempt in range(args.restarts + 1):
        if attempt:
            say(args, f"restart {attempt} of {args.restarts}.")
            time.sleep(args.poll_seconds)
        if args.accelerator_type and acquire(tpu, args):
            prepared = False
        status = 0 if prepared else next(filter(None, map(call, tpu.preparation())), 0)
        prepared = status == 0
        status = status or run_once(tpu)
        if status == 0:
            break
        say(args, f"{'the program' if prepared else 'preparing the workers'} failed with status {status}.")
    return status


def _existing_path(text: str) -> str:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text!r} does not exist")
    return str(Path(text).absolute())


def parse_arguments(words: Sequence[str], prog: str) -> argparse.Namespace:
    parser = make_parser(prog, __doc__)
    parser.add_argument("--name", type=resource_name, required=True, help="of the TPU")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="default: gcloud's")
    parser.add_argument("--accelerator-type", help="as in v5litepod-16")
    parser.add_argument("--runtime-version", help="as in v2-alpha-tpuv5-lite")
    parser.add_argument(
        "--upload",
        type=_existing_path,
        action="append",
        metavar="PATH",
        help="a file or folder to copy to each worker's home; may be repeated",
    )
    parser.add_argument("--setup", metavar="SCRIPT", help="bash code that prepares each worker")
    parser.add_argument("--replace", action="store_true", help="end a program left by an earlier launch")
    parser.add_argument("--poll-seconds", type=positive_float, default=30, metavar="S", help="default: 30")
    parser.add_argument("--track", choices=["alpha", "beta"], help="gcloud's release track, which some options need")
    add_passed(parser, "--create", "`queued-resources create`", "--autocheckpoint-enabled")
    add_passed(parser, "--ssh", "`tpu-vm ssh`", "--internal-ip")
    add_passed(parser, "--scp", "`tpu-vm scp`", "--internal-ip")
    add_passed(parser, "--gcloud", "every call of gcloud", "--account=ACCOUNT")
    add_passed(parser, "--gcsfuse", "gcsfuse", "--billing-project=PROJECT")
    add_cloud_options(parser)
    args = parse_cloud_arguments(parser, words)
    request = args.accelerator_type, args.runtime_version
    if (args.spot or args.create or any(request)) and not all(request):
        parser.error("requesting a slice takes both --accelerator-type and --runtime-version")
    return args


def main(words: Sequence[str], prog: str) -> int:
    args = parse_arguments(words, prog)
    tpu = Slice(args)
    if args.dry_run:
        if args.accelerator_type:
            print(f"# Unless it exists, and then wait until it is ACTIVE:\n{printed(tpu.create())}\n")
        print("\n\n".join(map(printed, [*tpu.preparation(), tpu.run()])))
        return 0
    if not shutil.which("gcloud"):
        sys.exit(f"{args.prog}: gcloud is not on the PATH. Install the Google Cloud CLI, or add --dry-run.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return launch(tpu, args)
    except KeyboardInterrupt:
        say(args, "interrupted.")
        return 130
    finally:
        if args.accelerator_type:
            say(args, f"a slice is billed until you delete it:\n  {printed([*tpu.delete(), '--force'])}")
