"""`rockwise gen`: prints a kernel at any stage of its compilation, or writes it as C."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

from rockwise.abi.build import STAGES
from rockwise.base.errors import ArgumentError, needing_compiler
from rockwise.c_export.source import c_files
from rockwise.c_export.spelling import checked_name, identifier
from rockwise.cli.failures import SUCCESS
from rockwise.cli.files import is_kernel_file, read_source, write_files, write_output
from rockwise.cli.problems import add_kind_parsers
from rockwise.cli.resource_report import resource_report
from rockwise.runtime.kernel import Kernel, load, saved_form
from rockwise.runtime.simulation import DEFAULT_ARCH
from rockwise.targets.archs import find_arch

_EMITTERS: dict[str, Callable[[Kernel], str | bytes]] = {
    **{stage: methodcaller("ir", stage) for stage in STAGES},
    "asm": attrgetter("asm"),
    "binary": attrgetter("binary"),
}


def add_parser(subparsers: Any) -> None:
    summary = "compile a kernel, and print its IR, assembly, binary or resource use, or write it as C"
    command = subparsers.add_parser("gen", help=summary, description=summary)
    command.set_defaults(run=run, file=None)
    *kinds, file = add_kind_parsers(command, needs_sizes=False, file="your own: a saved kernel, or MLIR text")
    for parser in kinds:
        parser.add_argument("--arch", default=DEFAULT_ARCH, help="see 'rockwise archs' (default: %(default)s)")
        _add_output_arguments(parser, [*_EMITTERS, "resources", "c"])
    file.set_defaults(may_abort=True)
    file.add_argument("file", metavar="FILE", help="what Kernel.save wrote, or IR; - reads IR from standard input")
    file.add_argument("--arch", help="the arch of IR that records none; any other file must agree with it")
    _add_output_arguments(file, [*_EMITTERS, "c"])


def _add_output_arguments(parser: argparse.ArgumentParser, choices: Sequence[str]) -> None:
    parser.add_argument("--emit", choices=choices, default=STAGES[0], help="what to print (default: %(default)s)")
    meaning = "write here, not to standard output; with --emit c, write PATH.h and PATH.c, or into the folder PATH"
    parser.add_argument("-o", dest="output", default="-", metavar="PATH", help=meaning)
    parser.add_argument("--name", help="with --emit c, the start of each symbol (default: from -o, or the kernel's)")


def run(options: argparse.Namespace) -> int:
    if options.name is not None:
        checked_name(options.name)
        if options.emit != "c":
            raise ArgumentError("--name is only for --emit c")
    if options.file is None:
        kernel = options.kind.kernel(options, find_arch(options.arch))
    else:
        kernel = _kernel_in(options.file, options.arch)
    if options.emit == "c":
        _write_c(kernel, options.output, options.name)
    elif options.emit == "resources":
        write_output(options.output, resource_report(kernel, options))
    else:
        write_output(options.output, _EMITTERS[options.emit](kernel))
    return SUCCESS


def _kernel_in(path: str, arch: str | None) -> Kernel:
    if not is_kernel_file(path):
        text = read_source(path)
        with needing_compiler("a file of IR"):  # A kernel file does not.
            from rockwise.api.mlir import compile_mlir

        return compile_mlir(text, arch, filename="<stdin>" if path == "-" else path)
    kernel = load(path)
    if arch is not None and find_arch(arch).name != kernel.arch:
        raise ArgumentError(f"{path} holds a kernel for {kernel.arch}, not for {find_arch(arch)}")
    return kernel


def _write_c(kernel: Kernel, output: str, name: str | None) -> None:
    saved, path = saved_form(kernel), Path(output)
    if output == "-":
        write_output(output, c_files(saved, name or identifier(saved.name)).source)
        return
    if output.endswith(os.sep) or path.is_dir():
        stem = path / (name or identifier(saved.name))
    else:
        stem = path.with_suffix("") if path.suffix in (".c", ".h") else path
    files = c_files(saved, name or identifier(stem.name))
    write_files({Path(f"{stem}.h"): files.header, Path(f"{stem}.c"): files.source})
