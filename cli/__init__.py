"""The `gradkiln` command. Each subcommand is a module with `EXAMPLES`, `add_arguments` and `run`."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence

from ..ir.support.errors import GradkilnError
from ..ir.support.version import __version__
from . import cache, devices, export, inspect, profile, run, train, tune

COMMANDS = {
    "devices": devices,
    "train": train,
    "tune": tune,
    "profile": profile,
    "inspect": inspect,
    "export": export,
    "run": run,
    "cache": cache,
}


def _examples(lines: str) -> str:
    return "examples:\n" + textwrap.indent(lines, "  ")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradkiln",
        description="A training compiler for CUDA, Vulkan and the CPU.",
        epilog=_examples("\n".join(module.EXAMPLES.splitlines()[0] for module in COMMANDS.values())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gradkiln {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=_examples(module.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except GradkilnError as error:
        print(f"gradkiln: {type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
