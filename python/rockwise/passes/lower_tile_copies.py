"""Tile loads and stores, as what each thread does."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.ir.control import thread_id
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import fail
from rockwise.ir.types import REGISTERS
from rockwise.ir.views import (
    RegisterTile,
    View,
    allocate,
    is_register_tile,
    read_registers,
    transform,
    write_registers,
)
from rockwise.layout.distribution import Distribution
from rockwise.passes.base import KernelPass, lower_ops
from rockwise.passes.indexed_copies import lower_atomic, lower_gather, lower_scatter
from rockwise.passes.layout_conversion import convert
from rockwise.passes.remove_dead_ops import remove_dead_ops
from rockwise.passes.tile_copies import plan_async_copy, plan_staging, read_tile, write_tile


@dataclass(frozen=True)
class LowerTileCopies(KernelPass):
    """Lowers `blockwise_load_tile` and `blockwise_store_tile` to threadwise reads, writes and copies.

    A copy between global memory and LDS goes through registers, unless it is `async`. Gathers, scatters and atomics
    become loops of single accesses, with an index for each.
    """

    flag = "rock-lower-tile-copies"

    def run(self, kernel: KernelFunction) -> None:
        lower_ops(kernel, {"blockwise_load_tile": _lower_load, "blockwise_store_tile": _lower_store})
        lower_ops(
            kernel,
            {"blockwise_gather": lower_gather, "blockwise_scatter": lower_scatter, "blockwise_atomic": lower_atomic},
        )
        remove_dead_ops(kernel.body)


def _lower_load(op: RockOp) -> None:
    kernel, options = KernelFunction.current(), op.options("padding", "cache")
    if is_register_tile(op.dest):
        read_tile(op.source, RegisterTile.of(op.dest), **options)
    elif op.async_:
        if (plan := plan_async_copy(op, kernel)) is None:
            fail(op.operation, f"cannot be async: its views or its padding allow no copy that {kernel.arch} has")
        source, dest = (transform(view, plan.distribution.stack) for view in (op.source, op.dest))
        rock.threadwise_copy_async(source, dest, [thread_id()], width=plan.width)
    else:
        staging = plan_staging(View.of(op.source), View.of(op.dest), kernel.threads)
        read_tile(op.source, tile := _new_tile(staging.global_side, op.source), **options)
        write_tile(_rearranged(tile, staging.lds_side), op.dest)


def _lower_store(op: RockOp) -> None:
    if is_register_tile(op.source):
        tile = RegisterTile.of(op.source)
    else:
        staging = plan_staging(View.of(op.dest), View.of(op.source), KernelFunction.current().threads)
        read_tile(op.source, tile := _new_tile(staging.lds_side, op.source))
        tile = _rearranged(tile, staging.global_side)
    write_tile(tile, op.dest, **op.options("method", "cache", "spare_slot"))


def _new_tile(distribution: Distribution, like: ir.Value) -> RegisterTile:
    return RegisterTile(allocate(distribution.registers, like.type.element_type, REGISTERS), distribution)


def _rearranged(tile: RegisterTile, distribution: Distribution) -> RegisterTile:
    if distribution == tile.distribution:
        return tile
    result = _new_tile(distribution, tile.registers)
    write_registers(convert(read_registers(tile.registers), tile.distribution, distribution), result.registers)
    return result
