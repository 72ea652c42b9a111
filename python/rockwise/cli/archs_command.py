"""`rockwise archs`: the targets, and which of them this machine can run."""

from __future__ import annotations

import argparse
from typing import Any

from rockwise.cli.failures import SUCCESS
from rockwise.runtime.device import find_gpu, open_device
from rockwise.targets.archs import ARCHS, KIB
from rockwise.targets.matrix import instructions


def add_parser(subparsers: Any) -> None:
    summary = "list the archs, and where each one runs on this machine"
    subparsers.add_parser("archs", help=summary, description=summary).set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    gpu = find_gpu()
    print(f"{'arch':9}{'vendor':8}{'wave':>4}{'shared KiB':>12}  {'matrix instructions':21}runs on")
    for arch in ARCHS.values():
        where = open_device(gpu).name if gpu and open_device(gpu).can_run(arch) else "the simulator"
        families = " ".join(sorted({instruction.family for instruction in instructions(arch).values()}))
        print(f"{arch.name:9}{arch.vendor:8}{arch.wave_size:4}{arch.shared_bytes // KIB:12}  {families:21}{where}")
    return SUCCESS
