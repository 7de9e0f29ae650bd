"""The `rlvr-lab` command: the parser, and how errors become exit statuses.

Each subcommand is a function that adds its flags, beside one that calls the library and prints the result.
The library is imported only in that second function, so that `--help` is instant.
"""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from rlvr_lab import __version__
from rlvr_lab.cli import course, rewards, runs, train
from rlvr_lab.errors import InputError
from rlvr_lab.installation import WHOLE_INSTALL, is_grading_install, missing_from_grading
from rlvr_lab.printed import escaping_output, printable

COMMANDS = (
    course.add_lab,
    course.add_run,
    course.add_doctor,
    rewards.add_grade,
    train.add_parser,
    runs.add_eval,
    runs.add_compare,
    runs.add_verify,
    rewards.add_audit,
    rewards.add_kernel,
    runs.add_sweep,
    runs.add_cost,
)
# Refused by name, since a trainer's environment may hold versions of torch and TRL that import and then misbehave.
_NOT_FOR_GRADING = ("lab", "run", "train", "eval", "sweep")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**options, allow_abbrev=False)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rlvr-lab", description="A workbench for RL with verifiable rewards.")
    parser.add_argument("--version", action="version", version=f"rlvr-lab {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="subcommand", metavar="COMMAND", required=True)
    for add_command in COMMANDS:
        add_command(subparsers)
    return parser


def _print_traceback(kind: type[BaseException], error: BaseException, _: object) -> None:
    sys.stderr.write(printable("".join(traceback.format_exception(error))))


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 a check did not hold, 2 bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path or message may not fit the locale.
    if argv is None:  # We are the program, and a traceback may quote a completion.
        sys.excepthook = _print_traceback
    try:
        arguments = make_parser().parse_args(argv)
        if arguments.subcommand in _NOT_FOR_GRADING and is_grading_install():
            raise InputError(f"`{arguments.subcommand}` is not part of the grading install. {WHOLE_INSTALL}")
        with escaping_output():
            status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return 141
    except (InputError, OSError) as error:
        message = error.in_shell if isinstance(error, InputError) else str(error)
        print("rlvr-lab:", *map(printable, message.splitlines()), file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if not (error.name and is_grading_install()):
            raise
        print("rlvr-lab:", missing_from_grading(error.name.partition(".")[0]), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("rlvr-lab: interrupted.", file=sys.stderr)
        return 130
    return status
