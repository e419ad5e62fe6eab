"""Runs one program on the nodes of a Slurm cluster.

    python launch/slurm.py --nodes 4 --cpus-per-task 64 --srun=--partition=train -- python train.py

Outside an allocation this waits for one. Inside `salloc` or an `sbatch` script it uses that allocation.
"""

import argparse
import os
import shlex
import sys

from arguments import add_environment, make_parser, positive_int, shell_command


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


def main() -> None:
    parser = make_parser(__doc__)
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
    parser.add_argument(
        "--srun",
        action="append",
        default=[],
        metavar="OPTION",
        help="as in --srun=--time=60; may be repeated",
    )
    add_environment(parser)
    args = parser.parse_args()
    command = srun_command(args)
    if args.dry_run:
        print(shlex.join(command))
        return
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        sys.exit("slurm.py: srun is not on the PATH. Run this on a login node, or add --dry-run.")


if __name__ == "__main__":
    main()
