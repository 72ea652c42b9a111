"""`rockwise`: one subcommand for each module that is listed here."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from rockwise.cli import (
    archs_command,
    bench_command,
    cache_command,
    gen_command,
    layout_command,
    run_command,
    tune_command,
)
from rockwise.cli.failures import reported

# Each has `add_parser(subparsers)`, which sets `run` to a function from the options to the exit status.
_COMMANDS = (gen_command, run_command, bench_command, tune_command, layout_command, archs_command, cache_command)


def _dispatch(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rockwise", description="Compiles, runs and times kernels for AMD and NVIDIA matrix cores."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    options = parser.parse_args(arguments)
    return options.run(options)


def main(arguments: Sequence[str] | None = None) -> int:
    return reported("rockwise", lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))
