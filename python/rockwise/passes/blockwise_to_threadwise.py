"""The block's computations, as what each thread does."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rockwise.ir.control import loop, thread_id, unrolled, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.indices import as_index, emit
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant_vector
from rockwise.ir.structure import inline_block
from rockwise.ir.types import bytes_of, length_of
from rockwise.ir.views import RegisterTile, transforming_for, write_registers
from rockwise.layout.maps import locate, upper_shape
from rockwise.layout.tiles import CHUNK_BYTES, spread
from rockwise.passes.base import KernelPass, lower_ops
from rockwise.passes.gemm_lowering import lower_gemm, lower_gemm_accel
from rockwise.passes.layout_conversion import lower_convert_layout
from rockwise.passes.reduce_lowering import lower_reduce
from rockwise.passes.tensor_memory import lower_gemms_without_issuer


@dataclass(frozen=True)
class BlockwiseToThreadwise(KernelPass):
    """Lowers the blockwise GEMMs, reductions, fills and layout conversions to threadwise ops.

    Pipelined loops become plain ones. It adds LDS workspaces but no barriers: a later pass places them all.
    Lanes exchange values by `gpu.shuffle`, or on AMD by DPP and permlane ops. A tcgen05 GEMM that has no issuing wave
    is issued by one of the block's threads, and all wait to add its product from tensor memory.
    """

    flag = "rock-blockwise-gemm-to-threadwise"

    def run(self, kernel: KernelFunction) -> None:
        lower_gemms_without_issuer(kernel)
        lower_ops(
            kernel,
            {
                "pipelined_loop": _lower_loop,
                "blockwise_gemm_accel": lower_gemm_accel,
                "blockwise_gemm": lower_gemm,
                "blockwise_broadcast_reduce": lower_reduce,
                "blockwise_iota": _lower_iota,
                "convert_layout": lower_convert_layout,
                "channel": lambda op: inline_block(op.loads),
            },
        )
        lower_ops(kernel, {"blockwise_fill": _lower_fill})  # Reductions make fills.


def _lower_loop(op: RockOp) -> None:
    with loop(0, op.count) as step:
        op.body.arguments[0].replace_all_uses_with(step.value)
        inline_block(op.body)


def _lower_fill(op: RockOp) -> None:
    value, length = Number(op.value), length_of(op.dest.type)
    if not value.is_vector:
        value = value.splat(math.gcd(length, CHUNK_BYTES // bytes_of(value.type)))
    stack = spread([length], KernelFunction.current().threads, value.length, 0)
    bounds, strides = [1, upper_shape(stack)[1]], [1, value.length]
    with transforming_for([(stack, [thread_id(), 0])], bounds, strides) as ((offset,), (valid,)), when(valid):
        rock.in_bounds_store(value, op.dest, offset)


def _lower_iota(op: RockOp) -> None:
    tile, element = RegisterTile.of(op.dest), op.dest.type.element_type

    def coordinate(register: Number | int) -> Number:
        place = locate(tile.distribution.stack, [as_index(thread_id()), as_index(register)])
        return emit(place.coordinates[op.axis]).cast(element)

    table = tile.distribution.table.coordinates[op.axis]
    steps = table - table[:, :1]
    if (steps == steps[0]).all():
        write_registers(constant_vector(steps[0].tolist(), element) + coordinate(0), tile.registers)
    else:
        with unrolled(tile.distribution.registers) as register:
            rock.in_bounds_store(coordinate(register), tile.registers, register)
