"""`rockwise gen`: prints a library kernel at any stage of its compilation."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from rockwise.cli.failures import SUCCESS
from rockwise.cli.fields import format_fields
from rockwise.cli.files import write_output
from rockwise.cli.problems import add_kind_parsers
from rockwise.kernel import Kernel
from rockwise.runtime.build import STAGES
from rockwise.simulation import DEFAULT_ARCH
from rockwise.targets.archs import find_arch


def _resources(kernel: Kernel) -> str:
    config = {} if kernel.config is None else {"config": format_fields(kernel.config)}
    return "".join(
        f"{key}: {value}\n" for key, value in {"arch": kernel.arch, **config, **vars(kernel.resources)}.items()
    )


_EMITTERS: dict[str, Callable[[Kernel], str | bytes]] = {
    **{stage: methodcaller("ir", stage) for stage in STAGES},
    "asm": attrgetter("asm"),
    "binary": attrgetter("binary"),
    "resources": _resources,
}


def add_parser(subparsers: Any) -> None:
    summary = "compile a kernel, and print its IR, assembly, binary or resource use"
    command = subparsers.add_parser("gen", help=summary, description=summary)
    command.set_defaults(run=run)
    for parser in add_kind_parsers(command, needs_sizes=False):
        parser.add_argument("--arch", default=DEFAULT_ARCH, help="see 'rockwise archs' (default: %(default)s)")
        parser.add_argument("--emit", choices=_EMITTERS, default=STAGES[0], help="what to print (default: %(default)s)")
        parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="write here, not to standard output")


def run(options: argparse.Namespace) -> int:
    kernel = options.kind.kernel(options, find_arch(options.arch))
    write_output(options.output, _EMITTERS[options.emit](kernel))
    return SUCCESS
