"""`rockwise run`: runs a library kernel on random data, and checks it against float64."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import UnsupportedError
from rockwise.cli.failures import FAILURE, SUCCESS
from rockwise.cli.problems import add_kind_parsers
from rockwise.cli.problems.kind import size
from rockwise.runtime.context import DeviceContext
from rockwise.runtime.device import find_gpu, open_device
from rockwise.runtime.simulation import DEFAULT_ARCH, simulate
from rockwise.runtime.transfers import to_device
from rockwise.targets.archs import ARCHS, Arch, find_arch
from rockwise.tuning.accuracy import compare, poisoned


def add_parser(subparsers: Any) -> None:
    summary = "run a kernel on the GPU, or else in the simulator, and check it against float64"
    command = subparsers.add_parser("run", help=summary, description=summary)
    command.set_defaults(run=run)
    for parser in add_kind_parsers(command, needs_sizes=True):
        parser.add_argument("--arch", help=f"see 'rockwise archs' (default: the GPU's, or else {DEFAULT_ARCH})")
        parser.add_argument("--work-limit", type=size, metavar="N", help="let the simulator take on this much work")


def run(options: argparse.Namespace) -> int:
    place = find_gpu()
    gpu = open_device(place) if place else None
    arch = _default_arch(gpu) if options.arch is None else find_arch(options.arch)
    kernel = options.kind.kernel(options, arch)
    example = options.kind.example(options, np.random.default_rng(0))
    output = poisoned(example.output.shape, as_dtype(example.output.dtype))
    if gpu and gpu.can_run(arch):
        output = kernel(*map(to_device, example.inputs), out=to_device(output)).numpy()
        where = f"on {gpu.name} ({place})"
    else:
        try:
            with simulate(arch.name, work_limit=options.work_limit):
                kernel(*example.inputs, out=output)
        except UnsupportedError as error:  # Its advice is for Python callers.
            raise UnsupportedError(str(error).replace("rw.simulate(work_limit=...)", "--work-limit")) from None
        where = f"in the simulator, since {f'{gpu.name} cannot run {arch}' if gpu else 'there is no GPU'}"
    comparison = compare(output.astype(np.float64), example.expected())
    print(f"{example.title}, for {arch}\nran {where}\n{'PASS' if comparison.passed else 'FAIL'}: {comparison}")
    return SUCCESS if comparison.passed else FAILURE


def _default_arch(gpu: DeviceContext | None) -> Arch:
    return gpu.arch if gpu and any(map(gpu.can_run, ARCHS.values())) else find_arch(DEFAULT_ARCH)
