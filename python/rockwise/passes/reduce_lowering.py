"""A block's reduction: in each thread, then across lanes, and only then through LDS."""

from __future__ import annotations

import itertools
import math

from mlir import ir

from rockwise.ir.control import block_id, thread_id, unrolled, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.indices import as_index, emit, emit_all_hold
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, concatenate, constant, select
from rockwise.ir.structure import children, insertion_op
from rockwise.ir.tilings import reduction_members
from rockwise.ir.types import LDS, REGISTERS, element_type, integer_type, vector_type
from rockwise.ir.views import RegisterTile, allocate, buffer_of, read_registers, transform, write_registers
from rockwise.layout.distribution import Distribution
from rockwise.layout.exchange import ReductionPlan, plan_reduction
from rockwise.layout.expr import weighted_sum
from rockwise.layout.maps import locate
from rockwise.layout.tiles import row_major, selected
from rockwise.layout.transforms import row_major_strides
from rockwise.passes.lane_exchanges import Combine, Partials, combine_lanes
from rockwise.passes.layout_conversion import convert

_METHODS = {
    "sum": Number.__add__,
    "product": Number.__mul__,
    "max": Number.maximum,
    "min": Number.minimum,
    "maxnum": Number.maximum_number,
    "minnum": Number.minimum_number,
}


def lower_reduce(op: RockOp) -> None:
    members, source = reduction_members(op), RegisterTile.of(op.source).distribution
    plan = plan_reduction(source, op.axis, KernelFunction.current().arch.wave_size)
    values = [read_registers(buffer_of(member.source)) for member in members]
    combine, identities = _combiner(op), _identities(op, values)

    if not source.owners.table.valid.all():  # Neither padding nor a copy may count.
        counts = _validity(source.owners)
        values = [select(counts, value, identity) for value, identity in zip(values, identities, strict=True)]
    partials = combine_lanes(
        _fold(values, plan.groups, combine), plan.lane_masks, combine, is_commutative=not op.combine
    )
    if plan.parts:
        gathered = [_exchange(partial, identity, plan) for partial, identity in zip(partials, identities, strict=True)]
        lines = range(0, len(plan.groups) * plan.parts, plan.parts)
        partials = _fold(gathered, [list(range(start, start + plan.parts)) for start in lines], combine)
    if op.across_cluster and KernelFunction.current().cluster > 1:
        partials = _across_cluster(partials, plan, combine)

    group_of = {register: number for number, group in enumerate(plan.groups) for register in group}
    for member, totals in zip(members, partials, strict=True):
        everywhere = totals.pick([group_of[register] for register in range(source.registers)])
        for output in map(RegisterTile.of, member.outputs):
            write_registers(convert(everywhere, source.collapsed(op.axis), output.distribution), output.registers)


def _fold(values: Partials, groups: list[list[int]], combine: Combine) -> Partials:
    """One result for each group of elements. It halves all groups at once, which keeps rounding errors low."""
    width, count = len(groups), len(groups[0])
    values = [value.pick([group[position] for position in range(count) for group in groups]) for value in values]
    while count > 1:
        half, odd = divmod(count, 2)
        merged = combine(*([value.slice(start * width, half * width) for value in values] for start in (0, half)))
        if odd:
            merged = [
                concatenate([x, rest.slice(2 * half * width, width)]) for x, rest in zip(merged, values, strict=True)
            ]
        values, count = merged, half + odd
    return values


def _exchange(partials: Number, identity: Number, plan: ReductionPlan) -> Number:
    """All the parts of each of the thread's lines. Totals are never written back, so one barrier is enough."""
    element = element_type(partials.type)
    if element == integer_type(1):
        return _exchange(partials.cast(integer_type(8)), identity.cast(integer_type(8)), plan).cast(element)
    shape, groups = plan.workspace_shape, len(plan.groups)
    workspace, mine = allocate(math.prod(shape), element, LDS), allocate(groups, element, REGISTERS)
    if plan.has_gaps:
        rock.blockwise_fill(workspace, identity)
    write_registers(partials, mine)
    with when(thread_id() & sum(plan.lane_masks) == 0 if plan.lane_masks else constant(1, integer_type(1))):
        rock.threadwise_write_all(mine, transform(workspace, plan.writers() + plan.offsets()), [thread_id()])

    gathered = allocate(groups * plan.parts, element, REGISTERS)
    if plan.has_parts_first:
        rock.threadwise_read_into(transform(workspace, plan.readers() + plan.offsets()), gathered, [thread_id()])
        return read_registers(gathered).pick([x * groups + y for y in range(groups) for x in range(plan.parts)])
    lines = math.prod(shape[:-1])
    by_line = transform(workspace, row_major([lines, plan.parts]))
    with unrolled(groups) as group:
        into = transform(gathered, selected([groups, plan.parts], [as_index(group)]) + row_major([groups, plan.parts]))
        rock.threadwise_read_into(by_line, into, [_line_of(group, plan)])
    return read_registers(gathered)


def _line_of(group: Number | int, plan: ReductionPlan) -> Number:
    """A thread that holds nothing gets line 0, which spares a branch."""
    coordinates, conditions = locate(plan.leaders.stack, [as_index(thread_id()), as_index(group)])
    others = [coordinate for axis, coordinate in enumerate(coordinates) if axis != plan.axis]
    line = emit(weighted_sum(row_major_strides(plan.workspace_shape[:-1]), others))
    return select(emit_all_hold(conditions), line, 0) if conditions else line


def _across_cluster(totals: Partials, plan: ReductionPlan, combine: Combine) -> Partials:
    """Each block writes its totals to the LDS of all, and then combines those in its own, in the order of ranks."""
    kernel, lines = KernelFunction.current(), plan.leaders.collapsed(plan.axis)
    blocks, groups = kernel.cluster, range(len(plan.groups))
    buffers = [allocate(math.prod(lines.shape) * blocks, element_type(x.type), LDS, synchronized=True) for x in totals]
    # The peers must have started. In a loop, they must also have read what the last trip wrote.
    rock.lds_barrier(scope="cluster", relaxed=insertion_op() == kernel.op)
    for group in groups:
        with when(emit_all_hold(locate(lines.owners.stack, [as_index(thread_id()), group]).conditions)):
            slot = _line_of(group, plan) * blocks + block_id() % blocks
            for (buffer, total), rank in itertools.product(zip(buffers, totals, strict=True), range(blocks)):
                rock.peer_store(total.slice(group, 1), buffer, slot, rank)
    rock.lds_barrier(scope="cluster")

    def fetch(buffer: ir.Value, group: int) -> Number:
        parts = allocate(blocks, buffer.type.element_type, REGISTERS)
        by_line = transform(buffer, row_major([math.prod(lines.shape), blocks]))
        rock.threadwise_read_into(by_line, parts, [_line_of(group, plan)])
        return read_registers(parts)

    gathered = [concatenate([fetch(buffer, group) for group in groups]) for buffer in buffers]
    return _fold(gathered, [[group * blocks + rank for rank in range(blocks)] for group in groups], combine)


def _validity(distribution: Distribution) -> Number:
    flags = allocate(distribution.registers, integer_type(1), REGISTERS)
    with unrolled(distribution.registers) as register:
        conditions = locate(distribution.stack, [as_index(thread_id()), as_index(register)]).conditions
        rock.in_bounds_store(emit_all_hold(conditions), flags, register)
    return read_registers(flags)


def _identities(op: RockOp, values: Partials) -> Partials:
    """Scalars that leave any value as it is: the sum of -0.0 and -0.0 is -0.0, and `maxnum` ignores a NaN."""
    types = [element_type(value.type) for value in values]
    if op.method == "region":
        return [constant(identity, type_) for identity, type_ in zip(op.identities, types, strict=True)]
    if values[0].is_float:
        table = {"sum": -0.0, "product": 1.0, "max": -math.inf, "min": math.inf, "maxnum": math.nan, "minnum": math.nan}
    else:
        low = -(1 << types[0].width - 1)
        table = {"sum": 0, "product": 1, "max": low, "min": ~low, "maxnum": low, "minnum": ~low}
    return [constant(table[op.method], types[0])]


def _combiner(op: RockOp) -> Combine:
    if op.method != "region":
        return lambda left, right: [_METHODS[op.method](left[0], right[0])]

    def apply_region(left: Partials, right: Partials) -> Partials:
        """Copies the region's scalar ops as vector ops."""
        length, vectors = left[0].length, dict(zip(op.combine.arguments, left + right, strict=True))

        def vector_of(value: ir.Value) -> Number:
            return vectors[value] if value in vectors else Number(value).splat(length)

        *body, last = children(op.combine)
        for scalar in body:
            if not scalar.operands:
                vectors[scalar.results[0]] = Number(scalar.clone().operation.results[0]).splat(length)
                continue
            operands = [vector_of(operand).value for operand in scalar.operands]
            copy = scalar.clone().operation
            for position, operand in enumerate(operands):
                copy.operands[position] = operand
            for old, new in zip(scalar.results, copy.results, strict=True):
                new.set_type(vector_type(length, old.type))
                vectors[old] = Number(new)
        return [vector_of(value) for value in last.operands]

    return apply_region
