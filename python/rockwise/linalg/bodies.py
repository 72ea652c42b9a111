"""Computes a body for all points of its loops at once. A value has length 1 along a loop that it does not depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.lookups import with_length
from rockwise.graph.tensor import Tensor
from rockwise.linalg.arithmetic import ARITHMETIC, evaluate
from rockwise.linalg.constants import constant
from rockwise.linalg.integers import affine_value
from rockwise.linalg.scope import Scope, blaming
from rockwise.linalg.types import dtype_of
from rockwise.ops import creation

SCALAR_OPS = ARITHMETIC | {"arith.constant", "affine.apply"}


class Loops(NamedTuple):
    """Those of an op, as one of its results sees them."""

    sizes: Sequence[Size]
    kept: Sequence[int]  # In the order of the result's axes.

    @property
    def reduced(self) -> list[int]:
        """Those that the result's map leaves out, whatever the iterator types say."""
        return [loop for loop in range(len(self.sizes)) if loop not in self.kept]

    def spread(self, value: Tensor) -> Tensor:
        """With an axis for each loop, and its full length along the reduced ones."""
        shape = enumerate(value.shape or (1,) * len(self.sizes))
        return Tensor(nodes.broadcast(value.node, [n if loop in self.kept else self.sizes[loop] for loop, n in shape]))


def loop_index(sizes: Sequence[Size], loop: int) -> Tensor:
    return Tensor(nodes.convert(nodes.position(with_length([1] * len(sizes), loop, sizes[loop])), dtypes.i64))


def compute_body(scope: Scope, ops: Iterable[ir.Operation], index_of: Callable[[int], Tensor]) -> None:
    """`index_of` answers `linalg.index`."""
    for op in ops:
        with blaming(op):
            if op.name == "linalg.index":
                results: Sequence[Tensor] = [index_of(op.attributes["dim"].value)]
            elif op.name in SCALAR_OPS:
                if any(isinstance(x.type, ir.ShapedType) for x in (*op.operands, *op.results)):
                    raise UnsupportedError("a body may compute only with scalars")
                results = compute(scope, op)
            elif op.name.startswith(("arith.", "math.")):
                raise UnsupportedError("Rockwise has no such op on tensors")
            else:
                raise UnsupportedError("a body may hold only ops of arith and math, affine.apply and linalg.index")
            scope.tensors.update(zip(op.results, results, strict=True))


def compute(scope: Scope, op: ir.Operation) -> Sequence[Tensor]:
    """One of `SCALAR_OPS`."""
    for result in op.results:
        dtype_of(result.type)
    operands = [scope.tensors[x] for x in op.operands]
    if op.name == "arith.constant":
        return [constant(op.attributes["value"])]
    if op.name == "affine.apply":
        return [creation.asarray(affine_value(op.attributes["map"].value, operands), dtypes.i64)]
    return evaluate(op, operands)
