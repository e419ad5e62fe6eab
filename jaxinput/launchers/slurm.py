"""Runs one program on the nodes of a Slurm cluster.

    jaxinput launch slurm --nodes 4 --cpus-per-task 64 --srun=--partition=train -- python train.py

Outside an allocation this waits for one. Inside `salloc` or an `sbatch` script it uses that allocation.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from .arguments import add_environment, add_passed, make_parser, positive_int, printed, shell_command


def srun_command(args: argparse.Namespace) -> list[str]:
    return [
        "srun",
        f"--nodes={args.nodes}",
        f"--ntasks={args.nodes * args.tasks_per_node}",
        f"--ntasks-per-node={args.tasks_per_node}",
        f"--cpus-per-task={args.cpus_per_task}",
        "--label",
        "--kill-on-bad-exit=1",
        "--export=ALL",
        *args.srun,
        # As one word, because srun reads a lone ":" among the arguments as the start of another job.
        *("/bin/sh", "-c", shell_command(args)),
    ]


def main(words: Sequence[str], prog: str) -> int:
    parser = make_parser(prog, __doc__)
    parser.add_argument("--nodes", type=positive_int, required=True, metavar="N")
    parser.add_argument(
        "--tasks-per-node",
        type=positive_int,
        default=1,
        metavar="N",
        help="with GPUs, one for each; default: 1",
    )
    parser.add_argument(
        "--cpus-per-task", type=positive_int, required=True, metavar="N", help="the cores that feed each task"
    )
    add_passed(parser, "--srun", "srun", "--time=60")
    add_environment(parser)
    args = parser.parse_args(words)
    command = srun_command(args)
    if args.dry_run:
        print(printed(command))
        return 0
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        sys.exit(f"{args.prog}: srun is not on the PATH. Run this on a login node, or add --dry-run.")
