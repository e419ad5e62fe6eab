"""The command line that the launchers share."""

import argparse
import re


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser of `[options] -- PROGRAM [ARGUMENT ...]`."""
    parser = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s [options] -- PROGRAM [ARGUMENT ...]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--dry-run", action="store_true", help="print what would run, and run nothing")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, action=_Program, help="what every host runs, after --"
    )
    return parser


def add_environment(parser: argparse.ArgumentParser) -> None:
    """Adds `--env`, whose pairs start with the one that tells the program it is on a cluster."""
    parser.add_argument(
        "--env",
        type=_assignment,
        action="append",
        default=[("JAXINPUT_DISTRIBUTED", "1")],
        metavar="NAME=VALUE",
        help="an environment variable for the program; may be repeated",
    )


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
        if not program:
            parser.error("give the program to run after --, as in: -- python train.py")
        namespace.program = program
