"""`rockwise gen`: prints a library kernel at any stage of its compilation."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from rockwise.cli.failures import SUCCESS
from rockwise.cli.files import write_output
from rockwise.cli.problems import add_kind_parsers
from rockwise.cli.resource_report import resource_report
from rockwise.kernel import Kernel
from rockwise.runtime.build import STAGES
from rockwise.simulation import DEFAULT_ARCH
from rockwise.targets.archs import find_arch

_EMITTERS: dict[str, Callable[[Kernel], str | bytes]] = {
    **{stage: methodcaller("ir", stage) for stage in STAGES},
    "asm": attrgetter("asm"),
    "binary": attrgetter("binary"),
}
_CHOICES = [*_EMITTERS, "resources"]


def add_parser(subparsers: Any) -> None:
    summary = "compile a kernel, and print its IR, assembly, binary or resource use"
    command = subparsers.add_parser("gen", help=summary, description=summary)
    command.set_defaults(run=run)
    for parser in add_kind_parsers(command, needs_sizes=False):
        parser.add_argument("--arch", default=DEFAULT_ARCH, help="see 'rockwise archs' (default: %(default)s)")
        parser.add_argument("--emit", choices=_CHOICES, default=STAGES[0], help="what to print (default: %(default)s)")
        parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="write here, not to standard output")


def run(options: argparse.Namespace) -> int:
    kernel = options.kind.kernel(options, find_arch(options.arch))
    output = resource_report(kernel, options) if options.emit == "resources" else _EMITTERS[options.emit](kernel)
    write_output(options.output, output)
    return SUCCESS
