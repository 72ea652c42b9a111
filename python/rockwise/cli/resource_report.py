"""What `rockwise gen --emit resources` prints: the figures that can be read from a kernel without timing it."""

from __future__ import annotations

import argparse
import re
from typing import Any

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.cli.fields import format_fields
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.simulation import simulate
from rockwise.targets.archs import find_arch

_GLOBAL_LOAD = re.compile(r"(?:global|buffer|flat)_load_(?:lds_)?(\w+)")
_LOAD_BITS = {"dwordx4": 128, "b128": 128, "dwordx3": 96, "b96": 96, "dwordx2": 64, "b64": 64, "dword": 32, "b32": 32}
_LOAD_WAIT = re.compile(r"vmcnt\((\d+)\)|s_wait_loadcnt\w* (0x[0-9a-f]+)")
_MOST_IN_FLIGHT = 63  # The largest value of the hardware's counter.


def resource_report(kernel: Kernel, options: argparse.Namespace) -> str:
    figures: dict[str, Any] = {"arch": kernel.arch}
    if kernel.config is not None:
        figures["config"] = format_fields(kernel.config)
    if is_gemm := isinstance(config := kernel.config, GemmConfig):
        figures["tile"] = f"{config.block_m} x {config.block_n} x {config.block_k}"
    figures |= vars(kernel.resources)
    if find_arch(kernel.arch).vendor == "amd":
        figures |= amdgcn_figures(kernel.asm)
    if is_gemm:
        figures["bank_conflicts"] = _bank_conflicts(kernel, options)
    return "".join(f"{key}: {value}\n" for key, value in figures.items())


def amdgcn_figures(assembly: str) -> dict[str, int]:
    def metadata(field: str) -> int:
        return sum(map(int, re.findall(rf"\.{field}:\s+(\d+)", assembly)))

    lines = [line.split(";")[0].strip() for line in assembly.splitlines()]
    figures = {"spilled_registers": metadata("[sv]gpr_spill_count")}
    figures["scratch_bytes"] = metadata("private_segment_fixed_size")
    if kinds := [load[1] for load in map(_GLOBAL_LOAD.match, lines) if load]:
        figures["global_load_bits"] = min(
            _LOAD_BITS.get(kind, 8 if re.search("byte|8", kind) else 16) for kind in kinds
        )
    in_flight = _loads_in_flight(lines)
    if counts := [count for position, count in in_flight.items() if lines[position].startswith(("v_mfma", "v_wmma"))]:
        figures["loads_ahead"] = min(counts)
    return figures


def _loads_in_flight(lines: list[str]) -> dict[int, int]:
    """At each line, the most global loads that any path has issued and not waited for.

    That is the steady state of a pipelined loop, whose last trip branches around its loads.
    """
    labels = {line.removesuffix(":"): position for position, line in enumerate(lines) if line.endswith(":")}
    in_flight: dict[int, int] = {}
    pending = [(0, 0)]
    while pending:
        position, count = pending.pop()
        if position == len(lines) or in_flight.get(position, -1) >= count:
            continue
        in_flight[position], line = count, lines[position]
        if _GLOBAL_LOAD.match(line):
            count = min(count + 1, _MOST_IN_FLIGHT)
        elif wait := _LOAD_WAIT.search(line):
            # A wait on two counters has that of the loads in its high byte.
            count = min(count, int(wait[1] or wait[2], 0) >> 8 * ("_dscnt" in line))
        if line.startswith(("s_branch", "s_cbranch")):
            pending.append((labels[line.split()[-1]], count))
        if not line.startswith(("s_branch", "s_endpgm")):
            pending.append((position + 1, count))
    return in_flight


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
