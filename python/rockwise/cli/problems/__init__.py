"""The kinds of kernel that `rockwise gen` and `rockwise run` know. A new kind is one more record in `KINDS`."""

from __future__ import annotations

import argparse

from rockwise.cli.problems.gemm import GEMM
from rockwise.cli.problems.reduce import REDUCE
from rockwise.cli.problems.softmax import SOFTMAX

KINDS = (GEMM, REDUCE, SOFTMAX)


def add_kind_parsers(parser: argparse.ArgumentParser, *, needs_sizes: bool) -> list[argparse.ArgumentParser]:
    """Gives a command one subcommand for each kind, which sets `kind` in the options."""
    subparsers = parser.add_subparsers(title="kernels", metavar="KERNEL", required=True)
    parsers = []
    for kind in KINDS:
        parsers.append(subparsers.add_parser(kind.name, help=kind.summary, description=kind.summary))
        parsers[-1].set_defaults(kind=kind)
        kind.add_arguments(parsers[-1], needs_sizes)
    return parsers
