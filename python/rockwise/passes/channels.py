"""What both ways of pipelining need to know about a `rock.channel`."""

from __future__ import annotations

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.effects import is_pure
from rockwise.ir.facts import Agreement, agreement_on
from rockwise.ir.indices import as_index
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import ancestors, children, defining_op, is_inside, owner_of
from rockwise.ir.types import LDS, length_of
from rockwise.ir.views import allocate, buffer_of, transform
from rockwise.layout.tiles import row_major, selected
from rockwise.passes.tma import plan_tile_load
from rockwise.targets.archs import WARPGROUP


def loads_of(channel: RockOp) -> list[RockOp]:
    return [RockOp(op) for op in children(channel.loads) if op.name == "rock.blockwise_load_tile"]


def buffers_of(channel: RockOp) -> list[ir.Value]:
    return [buffer_of(load.dest) for load in loads_of(channel)]


def allocate_ring(buffer: ir.Value, depth: int, **options: bool) -> ir.Value:
    return allocate(depth * length_of(buffer.type), buffer.type.element_type, LDS, **options)


def slot_of(ring: ir.Value, depth: int, slot: Number | int) -> ir.Value:
    shape = depth, length_of(ring.type) // depth
    return transform(ring, selected(shape, [as_index(slot)]) + row_major(shape))


def can_recompute(value: ir.Value, scope: ir.Operation, known: dict[ir.Value, bool] | None = None) -> bool:
    """Whether all that leads to `value` within `scope` is arithmetic, views and loop counters."""
    known = {} if known is None else known
    if value not in known:
        op = defining_op(value)
        if not is_inside(value, scope):
            known[value] = True
        elif op is None:
            known[value] = owner_of(value).name == "gpu.func" or ir.BlockArgument(value).arg_number == 0
        else:
            known[value] = is_pure(op) and all(can_recompute(operand, scope, known) for operand in op.operands)
    return known[value]


def uses_tma(channel: RockOp, kernel: KernelFunction) -> bool:
    """It needs room for a producer warpgroup, and that must be able to find its way here on its own."""
    fits = kernel.threads % WARPGROUP == 0 and kernel.threads + WARPGROUP <= kernel.arch.max_threads
    has_producer = kernel.arch.has_tma and kernel.arch.has_mbarriers and kernel.arch.has_register_budgets
    if not (has_producer and fits and channel.mechanism in ("best", "tma")):
        return False
    around = list(ancestors(channel.operation))[1:]
    around = around[: around.index(kernel.op)]
    if any(op.name not in ("scf.for", "scf.if", "rock.pipelined_loop") or len(op.results) for op in around):
        return False
    loads = loads_of(channel)
    needed = [x for op in around for x in op.operands] + [x for load in loads for x in (load.source, load.dest)]
    if not all(can_recompute(value, kernel.op) for value in needed):
        return False
    return all(agreement_on(view) >= Agreement.BLOCK for view in needed) and all(
        plan_tile_load(x, kernel) for x in loads
    )
