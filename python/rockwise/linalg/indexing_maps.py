"""Indexing maps whose results are sums of multiples of the loops, and the views that those make of an operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.runtime.memory import row_major_strides


class Index(NamedTuple):
    """One result of an indexing map."""

    steps: dict[int, int]  # What each loop is multiplied by.
    constant: int = 0

    @property
    def loop(self) -> int | None:
        """If it is no more than that."""
        return next(iter(self.steps)) if list(self.steps.values()) == [1] and not self.constant else None


def indices_of(mapping: ir.AffineMap) -> list[Index]:
    def index(expression: ir.AffineExpr) -> Index:
        if isinstance(expression, ir.AffineDimExpr):
            return Index({expression.position: 1})
        if isinstance(expression, ir.AffineConstantExpr):
            return Index({}, expression.value)
        if isinstance(expression, ir.AffineAddExpr):
            left, right = index(expression.lhs), index(expression.rhs)
            sums = {loop: left.steps.get(loop, 0) + right.steps.get(loop, 0) for loop in left.steps | right.steps}
            return Index({loop: step for loop, step in sums.items() if step}, left.constant + right.constant)
        if isinstance(expression, ir.AffineMulExpr) and isinstance(expression.rhs, ir.AffineConstantExpr):
            (steps, constant), factor = index(expression.lhs), expression.rhs.value
            return Index({loop: step * factor for loop, step in steps.items() if factor}, constant * factor)
        raise UnsupportedError(
            f"each result of the indexing map {mapping} must be a sum of a constant and of multiples of dimensions"
        )

    return list(map(index, mapping.results))


def loops_of(indices: Sequence[Index]) -> list[int]:
    return [loop for index in indices for loop in index.steps]


class Access(NamedTuple):
    """How a body reads one operand."""

    operand: Tensor
    indices: Sequence[Index]
    value: ir.Value

    @property
    def has_windows(self) -> bool:
        return any(len(index.steps) > 1 for index in self.indices)


def along_loops(operand: Tensor, indices: Sequence[Index], sizes: Sequence[Size]) -> Tensor:
    """A view with an axis for each loop. That has length 1 if the map does not use the loop."""
    shape, strides, offset = [1] * len(sizes), [0] * len(sizes), 0
    for index, stride in zip(indices, row_major_strides(operand.shape), strict=True):
        offset += index.constant * stride
        for loop, step in index.steps.items():
            shape[loop], strides[loop] = sizes[loop], strides[loop] + step * stride
    return Tensor(nodes.strided(operand.node, shape, strides, offset)) if operand.shape else operand
