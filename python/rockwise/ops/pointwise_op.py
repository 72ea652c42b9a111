"""`Pointwise`: all that is known about a pointwise op, in one definition."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.op import Kind, Op
from rockwise.graph.scalars import derive
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import operand


class Pointwise(Op):
    """Calling it on tensors and numbers adds its node, with NumPy's broadcasting and PyTorch's promotion.

    emit          computes it on tiles of `rockwise.lang`, which have one dtype of 32 bits or more if it is a float
    gradient      from tensors: the gradient of the result, the result and the inputs; to a gradient for each input,
                  which may be None
    dtype         from the promoted dtype of the operands to the one that it computes in; it may raise
    result        the dtype of the result, if that is another one
    linear_in     the sets of inputs in which it is linear
    wraps         whether its integer results wrap, so that a number may wrap too, as in `u8 + -1`
    keeps_zero    whether it gives 0 for 0
    """

    kind = Kind.POINTWISE

    def __init__(
        self,
        name: str,
        emit: Callable[..., Any],
        gradient: Callable[..., Any] | None = None,
        *,
        dtype: Callable[[DType], DType] = lambda dtype: dtype,
        result: DType | None = None,
        instructions: float = 1,
        linear_in: Collection[Collection[int]] = (),
        wraps: bool = False,
        keeps_zero: bool = False,
    ) -> None:
        super().__init__(name)
        self._emit, self._gradient, self._dtype, self._result = emit, gradient, dtype, result
        self.instructions, self._linear_in, self._wraps, self.keeps_zero = instructions, linear_in, wraps, keeps_zero

    def __call__(self, *values: Any) -> Tensor:
        operands = [operand(value) for value in values]
        dtype = self._dtype(nodes.common_dtype(operands))
        if self._wraps and is_integer(dtype):
            operands = [x if isinstance(x, Node) else derive(_wrapped, x, dtype) for x in operands]
        return Tensor(self.node(operands, dtype))

    def node(self, operands: Sequence[Any], dtype: DType) -> Node:
        """On nodes and numbers, which are first converted to `dtype`."""
        return nodes.pointwise(self, operands, dtype, self._result)

    def emit(self, tiles: Sequence[Any], dtype: DType, attrs: Any) -> Any:
        return self._emit(*tiles)

    def gradient(self, node: Node, grad: Tensor) -> Sequence[Any]:
        if self._gradient is None:
            return super().gradient(node, grad)
        found = self._gradient(grad, Tensor(node), *map(Tensor, node.inputs))
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(node.inputs) or not all(x is None or isinstance(x, Tensor) for x in found):
            raise ArgumentError(
                f"the gradient of {self.name} must give a tensor or None for each of its {len(node.inputs)} inputs, "
                f"unlike {found!r:.80}"
            )
        return found

    def keeps_partial_sums(self, are_partial: tuple[bool, ...]) -> bool:
        return {place for place, flag in enumerate(are_partial) if flag} in map(set, self._linear_in)


def is_integer(dtype: DType) -> bool:
    return not dtype.is_float and dtype is not dtypes.bool_


def _wrapped(number: int, dtype: DType) -> int:
    least = np.iinfo(dtype.numpy).min
    return (number - least) % 2**dtype.bits + least
