"""`rockwise`: one subcommand for each module that is listed here."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from rockwise import __version__
from rockwise.cli.failures import reported, supervised

# Each has a module NAME_command, whose `add_parser(subparsers)` sets `run`: from the options to the exit status.
_COMMANDS = ("gen", "run", "check", "bench", "tune", "layout", "archs", "cache", "cmake-dir")


def _dispatch(arguments: Sequence[str], owns_process: bool) -> int:
    parser = argparse.ArgumentParser(
        prog="rockwise", description="Compiles, runs and times kernels for AMD and NVIDIA matrix cores."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.set_defaults(may_abort=False)  # True for a command that gives a user's IR to MLIR.
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Some import MLIR, which the others must be able to do without.
    named = [name for name in arguments[:1] if name in _COMMANDS]
    for command in [] if "--version" in arguments[:1] else named or _COMMANDS:
        importlib.import_module(f"rockwise.cli.{command.replace('-', '_')}_command").add_parser(subparsers)
    options = parser.parse_args(arguments)
    if options.may_abort and owns_process:
        return supervised("rockwise", lambda: options.run(options))
    return options.run(options)


def main(arguments: Sequence[str] | None = None) -> int:
    return reported("rockwise", lambda: _dispatch(sys.argv[1:] if arguments is None else arguments, arguments is None))
