"""The range of each scalar integer in one launch, from its arguments. Most ops then need no test for overflow."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from rockwise.simulator.source import ParsedOp, Value

Range: TypeAlias = tuple[int, int]  # Both ends are included.
_MOST_THREADS = 1024
_GROWING = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}


@functools.lru_cache(maxsize=32)
def ops_that_fit(function: ParsedOp, arguments: tuple[tuple[Value, int], ...], blocks: int) -> frozenset[ParsedOp]:
    """The sums, differences and products that cannot overflow in a grid of so many blocks."""
    known: dict[Value, Range] = {value: (number, number) for value, number in arguments}
    fitting = set()
    for op in function.walk():
        if op.name == "scf.for":
            (first, _), (_, limit), (_, step) = (known.get(x) or _whole(x) for x in op.operands[:3])
            if limit + step <= _whole(counter := op.blocks[0].arguments[0])[1] and not op.attribute("unsignedCmp"):
                known[counter] = first, max(first, limit)
        elif op.results and op.type.dtype.kind == "i" and not (op.type.shape or op.type.is_address):
            operands = [known.get(operand) or _whole(operand) for operand in op.operands]
            (lowest, highest), found = _whole(op.results[-1]), _range_of(op, operands, blocks)
            if found is not None and lowest <= found[0] and found[1] <= highest:
                known[op.results[-1]] = found
                if op.name in _GROWING:
                    fitting.add(op)
    return frozenset(fitting)


def _whole(value: Value) -> Range:
    return -(1 << value.type.bits - 1), (1 << value.type.bits - 1) - 1


def _range_of(op: ParsedOp, operands: Sequence[Range], blocks: int) -> Range | None:
    """Of the op's last result, if it does not wrap."""
    if op.name in _GROWING:
        corners = [_GROWING[op.name](left, right) for left in operands[0] for right in operands[1]]
        return min(corners), max(corners)
    are_natural = all(low >= 0 for low, _ in operands)
    match op.name.removeprefix("arith."):
        case "constant" if op.type.bits > 1:
            return (op.attribute("value"),) * 2
        case "gpu.thread_id":
            return 0, _MOST_THREADS - 1
        case "gpu.block_id" | "gpu.grid_dim":
            return 0, blocks
        case "index_cast" | "extsi" | "trunci" | "rocdl.readfirstlane":
            return operands[0]
        case "nvvm.shfl.sync":
            return operands[1]
        case "index_castui" | "extui" if are_natural:
            return operands[0]
        case "minsi" | "maxsi" | "select":
            return min(operands[-2][0], operands[-1][0]), max(operands[-2][1], operands[-1][1])
        case "divui" if are_natural:
            return 0, operands[0][1] // max(operands[1][0], 1)
        case "shrui" if are_natural:
            return 0, operands[0][1] >> min(operands[1][0], op.type.bits)
        case "remui" | "andi" if operands[1][0] >= 0:
            return 0, operands[1][1]
        case "mului_extended" if operands[0][0] >= 0:
            return 0, operands[0][1]
        case "shli" if are_natural and operands[1][1] < op.type.bits:
            return 0, operands[0][1] << operands[1][1]
        case "ori" | "xori" if are_natural:
            return 0, operands[0][1] + operands[1][1]
    return None
