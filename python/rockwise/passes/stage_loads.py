"""Loads what an epilogue reads through TMA and LDS."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rockwise.ir.control import filling, new_block
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import writers_of
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import before, children, parent_of, walk
from rockwise.ir.types import GLOBAL, LDS, bytes_of, space_of
from rockwise.ir.views import RegisterTile, View, allocate, is_register_tile, transform
from rockwise.layout.tiles import CHUNK_BYTES, swizzled, widest_swizzle
from rockwise.passes.base import KernelPass
from rockwise.passes.channels import ring_bytes, spare_lds_bytes, uses_tma
from rockwise.passes.remove_dead_ops import remove_dead_ops
from rockwise.passes.stage_stores import is_scattered
from rockwise.targets.archs import STAGING_BYTES

_MOST_SLOTS = 2


@dataclass(frozen=True)
class StageLoads(KernelPass):
    """Hands the producer the tiles that a block reads after its one loop of wgmma, such as a residual.

    Read straight from global memory, in the short runs that an accumulator has, such a tile costs several round trips
    while the matrix cores idle. Here it gets a channel of its own in spare LDS, so it arrives during the last steps.
    """

    flag = "rock-stage-loads"

    def run(self, kernel: KernelFunction) -> None:
        channels = walk(kernel.op, "rock.channel")
        if not kernel.arch.has_wgmma or len(channels) != 1 or not uses_tma(RockOp(channels[0]), kernel):
            return
        if (loop := parent_of(channels[0])) is None or loop.name != "rock.pipelined_loop":
            return
        ops = children(loop.block)
        later = [RockOp(op) for op in ops[ops.index(loop) :] if op.name == "rock.blockwise_load_tile"]
        loads = [load for load in later if _is_slow(load, kernel)]
        for position, load in enumerate(loads):
            room = spare_lds_bytes(kernel) - kernel.threads * STAGING_BYTES
            size = math.prod(load.source.type.shape) * bytes_of(load.source.type.element_type)
            slot = ring_bytes(1, size, kernel.arch)
            if room >= slot:
                _stage(load, min(max(room // (len(loads) - position) // slot, 1), _MOST_SLOTS), kernel)


def _is_slow(load: RockOp, kernel: KernelFunction) -> bool:
    if not is_register_tile(load.dest) or space_of(load.source.type) != GLOBAL:
        return False
    source = View.of(load.source)
    return is_scattered(source, RegisterTile.of(load.dest).distribution, kernel) and not writers_of(source.buffer)


def _stage(load: RockOp, depth: int, kernel: KernelFunction) -> None:
    """Unless TMA cannot read the tile."""
    source = View.of(load.source)
    axis, element_bytes = source.fastest_axis(), source.dtype.bytes
    if (line_bytes := source.shape[axis] * element_bytes) % CHUNK_BYTES:
        return
    with before(load.operation):
        buffer = allocate(math.prod(source.shape), load.source.type.element_type, LDS)
        tile = transform(buffer, swizzled(source.shape, axis, element_bytes, widest_swizzle(line_bytes)))
        channel = rock.channel(depth=depth, mechanism="tma").operation
        with filling(new_block(channel), "gpu.yield"):
            rock.blockwise_load_tile(load.source, tile, **load.options("padding", "cache"))
        if uses_tma(RockOp(channel), kernel):
            rock.blockwise_load_tile(tile, load.dest)
            unused = load.operation
        else:
            unused = channel
    unused.erase()
    remove_dead_ops(kernel.body)
