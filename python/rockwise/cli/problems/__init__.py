"""The kinds of kernel that `rockwise gen` and `rockwise run` know. A new kind is one more record in `KINDS`."""

from __future__ import annotations

import argparse

from rockwise.cli.problems.attention import ATTENTION
from rockwise.cli.problems.conv import CONV
from rockwise.cli.problems.gemm import GEMM
from rockwise.cli.problems.reduce import REDUCE
from rockwise.cli.problems.softmax import SOFTMAX

KINDS = (GEMM, REDUCE, SOFTMAX, ATTENTION, CONV)


def add_kind_parsers(
    parser: argparse.ArgumentParser, *, needs_sizes: bool, **others: str
) -> list[argparse.ArgumentParser]:
    """Gives a command one subcommand for each kind, which sets `kind` in the options.

    After those come the `others`, each given by its summary, with no arguments yet.
    """
    subparsers = parser.add_subparsers(title="kernels", metavar="KERNEL", required=True)
    summaries = {kind.name: kind.summary for kind in KINDS} | others
    parsers = [subparsers.add_parser(name, help=text, description=text) for name, text in summaries.items()]
    for kind, subparser in zip(KINDS, parsers, strict=False):
        subparser.set_defaults(kind=kind)
        kind.add_arguments(subparser, needs_sizes)
    return parsers
