"""What is known of a value from the ops that make it: its range, a divisor, and which threads agree on it."""

from __future__ import annotations

import math
import operator
from enum import IntEnum
from typing import NamedTuple

from mlir import ir

from rockwise.ir.attributes import get_attribute
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import ancestors, defining_op, owner_of
from rockwise.ir.types import GLOBAL, LDS, space_of
from rockwise.layout.expr import Index, variable

_HUGE = 1 << 256
_POLYNOMIAL = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}


class Facts(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    divisor: int = 1


def constant_of(value: ir.Value) -> float | None:
    """The value of a constant scalar, or of every element of a constant vector."""
    return _constant_in(defining_op(value))


def _constant_in(op: ir.Operation | None) -> float | None:
    if op is None or op.name != "arith.constant":
        return None
    attribute = op.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr):
        return attribute.get_splat_value().value if attribute.is_splat else None
    return attribute.value


def lift(value: ir.Value, known: dict[ir.Value, Facts] | None = None) -> Index:
    """An index value as a variable of the layout algebra."""
    low, high, divisor = facts_of(value, known)
    return variable(value, bounds=(low, high), divisor=divisor or 1, spell=_spelling)


def lift_as_polynomial(value: ir.Value) -> Index:
    """With its sums and products in sight, so that `m * n` is known to be the product of `m` and `n`."""
    op = defining_op(value)
    if op is None or op.name not in _POLYNOMIAL:
        return lift(value)
    return _POLYNOMIAL[op.name](*map(lift_as_polynomial, op.operands))


def _spelling(value: ir.Value) -> str:
    """For messages: the name of a size, or a mark for anything that the kernel computes."""
    if (op := owner_of(value)).name != "gpu.func":
        return "?"
    return KernelFunction(op).meaning(ir.BlockArgument(value).arg_number).get("value", "?")


def facts_of(value: ir.Value, known: dict[ir.Value, Facts] | None = None) -> Facts:
    """Index arithmetic is taken not to overflow. Other integers may wrap, so only their constants have facts."""
    known = {} if known is None else known
    if value not in known:
        if isinstance(number := _constant_in(op := defining_op(value)), int):
            known[value] = Facts(number, number, abs(number))
        elif not isinstance(value.type, ir.IndexType):
            known[value] = Facts()
        elif op is None:
            known[value] = _of_argument(value, known)
        elif op.name.startswith("gpu."):
            known[value] = _of_id(op)
        elif op.name.startswith("arith."):
            known[value] = _of_arithmetic(op.name, [facts_of(operand, known) for operand in op.operands])
        else:
            known[value] = Facts()
    return known[value]


def _of_argument(value: ir.Value, known: dict[ir.Value, Facts]) -> Facts:
    op, position = owner_of(value), ir.BlockArgument(value).arg_number
    if op.name == "gpu.func":
        meaning = KernelFunction(op).meaning(position)
        return Facts(meaning.get("min", -math.inf), meaning.get("max", math.inf), meaning.get("divisor", 1))
    if op.name == "scf.for" and position == 0:
        start, stop, step = (facts_of(operand, known) for operand in list(op.operands)[:3])
        return Facts(start.low, max(stop.high - 1, start.low), math.gcd(start.divisor, step.divisor))
    if op.name == "rock.pipelined_loop":
        return Facts(0, max(facts_of(op.operands[0], known).high - 1, 0))
    if op.name == "affine.for" and position == 0 and not op.operands:
        start, stop = (op.attributes[name].value.results for name in ("lowerBoundMap", "upperBoundMap"))
        if len(start) == len(stop) == 1:
            first, last = ir.AffineConstantExpr(start[0]).value, ir.AffineConstantExpr(stop[0]).value - 1
            return Facts(first, max(last, first), math.gcd(first, get_attribute(op, "step")))
    return Facts()


def _of_id(op: ir.Operation) -> Facts:
    kernel = KernelFunction.around(op)
    if op.name == "gpu.thread_id":  # Only the code that picks a role runs in a producer, and it asks for no facts.
        return Facts(0, kernel.threads - 1)
    if op.name == "gpu.subgroup_id":
        return Facts(0, (kernel.threads - 1) // kernel.arch.wave_size)
    return {"gpu.block_id": Facts(0), "gpu.grid_dim": Facts(1)}.get(op.name, Facts())


def _of_arithmetic(name: str, operands: list[Facts]) -> Facts:
    if len(operands) < 2:
        return Facts()
    a, b = operands[-2:]
    shared = math.gcd(a.divisor, b.divisor)
    match name.removeprefix("arith."):
        case "addi":
            return Facts(a.low + b.low, a.high + b.high, shared)
        case "subi":
            return Facts(a.low - b.high, a.high - b.low, shared)
        case "muli":
            corners = [x and y and x * y for x in a[:2] for y in b[:2]]  # 0 times infinity is 0 here.
            return _bounded(min(corners), max(corners), a.divisor * b.divisor)
        case "divui" if a.low >= 0 and b.low >= 0:
            is_exact = b.low == b.high > 0 and a.divisor % b.low == 0
            high = a.high if math.isinf(a.high) else a.high // max(b.low, 1)
            low = 0 if math.isinf(b.high) else a.low // max(b.high, 1)
            return Facts(low, high, a.divisor // int(b.low) if is_exact else 1)
        case "remui" if b.low >= 0:
            high = max(b.high - 1, 0)
            return Facts(0, min(high, a.high), shared) if a.low >= 0 else Facts(0, high)
        case "xori" if a.low >= 0 and b.low >= 0:
            return Facts(0, a.high + b.high)
        case "minsi":
            return Facts(min(a.low, b.low), min(a.high, b.high), shared)
        case "maxsi":
            return Facts(max(a.low, b.low), max(a.high, b.high), shared)
        case "select":
            return Facts(min(a.low, b.low), max(a.high, b.high), shared)
    return Facts()


def _bounded(low: float, high: float, divisor: int) -> Facts:
    """Weaker facts where the numbers are huge, since each squaring doubles their length."""
    return Facts(
        -math.inf if low < -_HUGE else min(low, _HUGE),
        math.inf if high > _HUGE else max(high, -_HUGE),
        math.gcd(divisor, _HUGE) if divisor > _HUGE else divisor,
    )


class Agreement(IntEnum):
    """Which threads are sure to have the same value."""

    NONE = 0
    WAVE = 1
    BLOCK = 2
    CLUSTER = 3


_SOURCES = {
    "gpu.subgroup_id": Agreement.WAVE,
    "gpu.block_id": Agreement.BLOCK,
    "gpu.block_dim": Agreement.CLUSTER,
    "gpu.grid_dim": Agreement.CLUSTER,
}
_READING_ONE_ADDRESS = (
    *("rock.load_scalar", "rock.in_bounds_load", "rock.global_load", "rock.transform"),
    *("memref.load", "affine.load", "vector.load", "vector.extract"),
)
_CONTROL_OPERANDS = {"scf.for": 3, "scf.if": 1, "rock.pipelined_loop": 1}


def agreement_on(value: ir.Value, known: dict[ir.Value, Agreement] | None = None) -> Agreement:
    known = {} if known is None else known
    if value not in known:
        op, operands = owner_of(value), None
        if defining_op(value) is not None:
            if op.name.startswith(("arith.", "affine.apply")) or _reads_shared_address(op):
                operands = list(op.operands)
        elif op.name in ("gpu.func", "affine.for", *_CONTROL_OPERANDS):
            is_carried = op.name != "gpu.func" and ir.BlockArgument(value).arg_number > 0
            operands = None if is_carried else list(op.operands)[: _CONTROL_OPERANDS.get(op.name)]
        if isinstance(value.type, ir.MemRefType) and op.name == "gpu.func":
            known[value] = {GLOBAL: Agreement.CLUSTER, LDS: Agreement.BLOCK}.get(space_of(value.type), Agreement.NONE)
        elif operands is None or _is_cluster_id(op):
            known[value] = Agreement.CLUSTER if operands else _SOURCES.get(op.name, Agreement.NONE)
        else:
            most = Agreement.BLOCK if op.name == "rock.alloc" else Agreement.CLUSTER
            known[value] = min((agreement_on(each, known) for each in operands), default=most)
    return known[value]


def _is_cluster_id(op: ir.Operation) -> bool:
    dividend = defining_op(op.operands[0]) if op.name == "arith.divui" else None
    by_block = dividend is not None and dividend.name == "gpu.block_id"
    return by_block and constant_of(op.operands[1]) == KernelFunction.around(op).cluster


def _reads_shared_address(op: ir.Operation) -> bool:
    """Threads that read one address of memory that they share get one value, unless there is a race.

    So they agree on a buffer or a view if it is the same memory for all of them.
    """
    if op.name == "rock.alloc":
        return "workgroup" in str(op.results[0].type)
    return op.name in _READING_ONE_ADDRESS


def convergence_at(op: ir.Operation) -> Agreement:
    """Which threads are sure to reach `op` together."""
    level, known = Agreement.CLUSTER, dict[ir.Value, Agreement]()
    for outer in list(ancestors(op))[1:]:
        if outer.name == "scf.while":
            return Agreement.NONE
        if "rock.roles" not in outer.attributes:  # A producer warpgroup does not count as part of the block.
            for operand in list(outer.operands)[: _CONTROL_OPERANDS.get(outer.name, 0)]:
                level = min(level, agreement_on(operand, known))
    return level
