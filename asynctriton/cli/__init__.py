"""The `asynctriton` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> exit status`. Its
docstring is its help. It imports what is slow or optional inside `run`.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from asynctriton.errors import TritonError

COMMANDS = [
    "serve",
    "score",
    "doctor",
]
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (TritonError, OSError, ModuleNotFoundError) as error:
        _report(f"asynctriton {arguments.command}: {error}", error)
        return 1
    except KeyboardInterrupt as error:
        _report(f"asynctriton {arguments.command}: interrupted", error)
        return INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="asynctriton",
        description="Run models on NVIDIA Triton's core, with no container.",
        epilog="`asynctriton COMMAND --help` describes a command.",
        suggest_on_error=True,
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _report(message: str, error: BaseException) -> None:
    print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
