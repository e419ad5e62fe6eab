"""`jaxinput launch`."""

import importlib
import sys

import click

_LAUNCHERS = {
    "local": "As several hosts on this machine, on CPU devices.",
    "tpu-vm": "On every worker of a Cloud TPU slice.",
    "gke": "On a TPU slice in GKE, as a JobSet.",
    "slurm": "On the nodes of a Slurm cluster.",
}


class _Launcher(click.Command):
    """Hands its arguments over as they were typed, since click would take the `--` out."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = list(args)
        return []

    def invoke(self, ctx: click.Context) -> None:
        launcher = importlib.import_module(f"jaxinput.launchers.{str(self.name).replace('-', '_')}")
        sys.exit(launcher.main(ctx.args, ctx.command_path))


command = click.Group(
    "launch",
    commands=[_Launcher(name, help=text) for name, text in _LAUNCHERS.items()],
    help="Start one program on many hosts.\n\nAs in: jaxinput launch local -n 2 -- python train.py",
)
