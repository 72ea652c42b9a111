"""Lets the two blocks of a cluster share each tcgen05 instruction."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.ir.attributes import set_attributes
from rockwise.ir.control import block_id
from rockwise.ir.dialect import RockOp
from rockwise.ir.facts import Agreement, agreement_on, convergence_at
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import before, parent_of, walk
from rockwise.ir.types import LDS, bytes_of
from rockwise.ir.views import View, allocate, buffer_of, transform
from rockwise.layout.analysis import coordinates_of
from rockwise.layout.tiles import swizzled, widest_swizzle
from rockwise.passes.base import KernelPass
from rockwise.passes.channels import loads_of, uses_tma
from rockwise.passes.remove_dead_ops import remove_dead_ops
from rockwise.passes.tensor_memory import can_have_issuer, gemms_in_tensor_memory, part_of, transposed
from rockwise.passes.tma import window_to_load
from rockwise.targets.archs import PAIR
from rockwise.targets.matrix import suits_a_pair


@dataclass(frozen=True)
class PairBlocks(KernelPass):
    """Pairs the tcgen05 GEMMs of two blocks that multiply by the same tile of B, so that each loads only half of it.

    That takes a cluster of two, an instruction of 128 rows, and a loop that only loads the operands by TMA.
    """

    flag = "rock-pair-blocks"

    def run(self, kernel: KernelFunction) -> None:
        if kernel.cluster != PAIR or not can_have_issuer(kernel):
            return
        (gemm,), channels = gemms_in_tensor_memory(kernel.op), list(map(RockOp, walk(kernel.op, "rock.channel")))
        if gemm.paired or not suits_a_pair(*gemm.c.type.shape) or not all(uses_tma(x, kernel) for x in channels):
            return
        load = next(x for channel in channels for x in loads_of(channel) if buffer_of(x.dest) == buffer_of(gemm.b))
        is_common = min(agreement_on(load.source), convergence_at(gemm.operation)) == Agreement.CLUSTER
        if is_common and buffer_of(gemm.a) != buffer_of(gemm.b) and (axis := _axis_of_n(load.dest, gemm.b)) is not None:
            _halve(load, axis, gemm, kernel)
            remove_dead_ops(kernel.body)


def _axis_of_n(loaded: ir.Value, b: ir.Value) -> int | None:
    """Of the tile that is loaded, if B is all of that or its transpose."""
    whole, operand = View.of(loaded), View.of(b)
    tile = coordinates_of(whole.stack)
    for axis, way in ((1, 1), (0, -1)):
        if operand.shape[::way] == whole.shape and operand.locate(tile[::way]) == whole.locate(tile):
            return axis
    return None


def _halve(load: RockOp, axis: int, gemm: RockOp, kernel: KernelFunction) -> None:
    window, element = window_to_load(View.of(load.source), kernel), load.dest.type.element_type
    assert window is not None
    rows, columns = shape = [size // PAIR if each == axis else size for each, size in enumerate(load.dest.type.shape)]
    width = widest_swizzle(shape[window.inner_axis] * bytes_of(element))
    with before(parent_of(load.operation)):
        layout = swizzled(shape, window.inner_axis, bytes_of(element), width)
        half = transform(allocate(rows * columns, element, LDS), layout)
        b = half if axis == 1 else transposed(half)
    with before(load.operation):
        place = [block_id() % PAIR if each == axis else 0 for each in range(2)]
        load.operation.operands[0] = part_of(load.source, shape, *place)
    load.operation.operands[1], gemm.operation.operands[1] = half, b
    set_attributes(gemm.operation, {"paired": True})
