"""The command line that the launchers share."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple


class Mount(NamedTuple):
    bucket: str
    folder: str


def make_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    """A parser of `[options] -- PROGRAM [ARGUMENT ...]`."""
    parser = argparse.ArgumentParser(
        prog=prog,
        description=description,
        usage="%(prog)s [options] -- PROGRAM [ARGUMENT ...]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--dry-run", action="store_true", help="print what would run, and run nothing")
    parser.add_argument("program", nargs=argparse.REMAINDER, action=_Program, help="what every host runs, after --")
    parser.set_defaults(prog=prog)
    return parser


def add_passed(parser: argparse.ArgumentParser, flag: str, taker: str, example: str) -> None:
    """Adds a flag whose values reach another program as they are."""
    text = f"for {taker}, as in {flag}={example}; may be repeated"
    parser.add_argument(flag, action="append", default=[], metavar="OPTION", help=text)


def add_environment(parser: argparse.ArgumentParser) -> None:
    """Adds `--env`. JAXINPUT_DISTRIBUTED tells the program that JAX can find the cluster by itself."""
    parser.add_argument(
        "--env",
        type=_assignment,
        action="append",
        default=[("JAXINPUT_DISTRIBUTED", "1"), ("PYTHONUNBUFFERED", "1")],
        metavar="NAME=VALUE",
        help="an environment variable for the program; may be repeated",
    )


def add_cloud_options(parser: argparse.ArgumentParser) -> None:
    """Adds what Cloud TPU VMs and GKE have in common."""
    add_environment(parser)
    parser.add_argument("--spot", action="store_true", help="use spot capacity")
    parser.add_argument(
        "--restarts",
        type=non_negative_int,
        default=0,
        metavar="N",
        help="after failure or preemption; default: 0",
    )
    parser.add_argument("--mount", type=_mount, metavar="BUCKET:FOLDER", help="mount a bucket read-only with gcsfuse")
    parser.add_argument(
        "--file-cache-mb", type=positive_int, metavar="MB", help="memory per host for the mount's file cache"
    )


def parse_cloud_arguments(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    args = parser.parse_args(words)
    if args.file_cache_mb and not args.mount:
        parser.error("--file-cache-mb caches a mounted bucket; add --mount BUCKET:FOLDER")
    if args.gcsfuse and not args.mount:
        parser.error("--gcsfuse is for a mounted bucket; add --mount BUCKET:FOLDER")
    return args


def shell_command(args: argparse.Namespace) -> str:
    """Shell lines that set the `--env` variables and then become the program."""
    exports = [f"export {name}={shlex.quote(value)}" for name, value in dict(args.env).items()]
    return "\n".join([*exports, f"exec {shlex.join(args.program)}"])


def printed(command: Sequence[str]) -> str:
    """A shell line that runs `command`, and holds no character that a terminal would act on."""

    def spelt(character: str) -> str:
        octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
        return f"""'"$(printf '{octal}')"'"""  # `shlex.join` has put it between single quotes.

    return "".join(each if each.isprintable() or each == "\n" else spelt(each) for each in shlex.join(command))


def resource_name(text: str) -> str:
    """A name that Cloud TPU and Kubernetes accept, with room for the suffixes of a JobSet's pods."""
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(
            f"expected up to 40 lower-case letters, digits and inner hyphens, a letter first, got {text!r}"
        )
    return text


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, got {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def _assignment(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return match[1], match[2]


def _mount(text: str) -> Mount:
    if not (match := re.fullmatch(r"(?:gs://)?([a-z0-9][-_.a-z0-9]*)/?:(/[^/].*)", text)):
        raise argparse.ArgumentTypeError(
            f"expected a whole bucket and an absolute folder, as in my-bucket:/tmp/data, got {text!r}"
        )
    return Mount(match[1], match[2])


class _Program(argparse.Action):
    """Keeps every word after the first `--`, including any later `--`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        assert isinstance(values, list)
        program = values[1:] if values[:1] == ["--"] else values
        if not program or program[0].startswith("-"):
            parser.error("give the program to run after --, as in: -- python train.py")
        namespace.program = program
