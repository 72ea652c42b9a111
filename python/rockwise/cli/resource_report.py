"""What `rockwise gen --emit resources` prints: the figures that can be read from a kernel without timing it."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.cli.amdgcn import amdgcn_figures, main_loop_figures
from rockwise.cli.fields import format_fields
from rockwise.cli.problems.gemm import GEMM
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.simulation import simulate
from rockwise.targets.archs import find_arch


def resource_report(kernel: Kernel, options: argparse.Namespace) -> str:
    figures: dict[str, Any] = {"arch": kernel.arch}
    if kernel.config is not None:
        figures["config"] = format_fields(kernel.config)
    if isinstance(config := kernel.config, GemmConfig):
        figures["tile"] = f"{config.block_m} x {config.block_n} x {config.block_k}"
    figures |= vars(kernel.resources)
    if find_arch(kernel.arch).vendor == "amd":
        figures |= amdgcn_figures(kernel.asm) | main_loop_figures(kernel.asm)
    if options.kind is GEMM:
        figures["bank_conflicts"] = _bank_conflicts(kernel, options)
    return "".join(f"{key}: {value}\n" for key, value in figures.items())


def _bank_conflicts(kernel: Kernel, options: argparse.Namespace) -> int:
    """In the simulator, with the same config and alignment, on about one tile and two steps of k."""
    small, config = argparse.Namespace(**vars(options)), kernel.config
    small.batch, small.config = 1, [format_fields(config)]
    for name, enough in (("m", config.block_m), ("n", config.block_n), ("k", 2 * config.block_k)):
        size = getattr(options, name)
        setattr(small, name, enough if size is None else min(size, enough + size % CHUNK_BYTES))
    example = options.kind.example(small, np.random.default_rng(0))
    with simulate(kernel.arch) as simulation:
        options.kind.kernel(small, find_arch(kernel.arch))(*example.inputs, out=example.output)
    return sum(launch.bank_conflicts for launch in simulation.launches)
