"""Random numbers. A value depends only on the seed, the offset and its element's row-major position.

Seeds and offsets are run-time integers of 64 bits, or arrays of one integer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.graph import nodes
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.op import Kind, Op
from rockwise.graph.scalars import as_word, derive, is_number
from rockwise.graph.tensor import Tensor
from rockwise.ops import philox, pointwise
from rockwise.ops.base import node_of, operand, tensor_function
from rockwise.ops.creation import checked_shape


class _Draw(Op):
    """From positions, a seed and an offset. The kernel passes any axis along which they share blocks."""

    kind, instructions, run_length = Kind.POINTWISE, 30, philox.WORDS

    def __init__(self, name: str, draw: Callable[..., Any]) -> None:
        super().__init__(name)
        self._draw = draw

    def emit(self, tiles: Sequence[Any], dtype: DType, attrs: int | None) -> Any:
        return self._draw(*tiles, *[dtype] * (self is _NORMAL), runs_along=attrs)


_BITS, _UNIFORM = _Draw("random_bits", philox.random_bits), _Draw("uniform", philox.uniform)
_NORMAL = _Draw("normal", philox.normal)


@tensor_function
def uniform(shape: Any, *, seed: Any, offset: Any = 0, dtype: Any = None, like: Any = None) -> Any:
    """In [0, 1), and f32 by default. The bits are the same on every arch."""
    shape, dtype = checked_shape(shape), _float_dtype(dtype)
    if dtype is dtypes.f64:  # It takes two words, for 53 bits.
        words = Tensor(_draw(_BITS, (*shape, 2), dtypes.i32, seed, offset)).astype(dtypes.i64) & 2**32 - 1
        return (words[..., 0] << 21 | words[..., 1] >> 11).astype(dtype) * 2.0**-53
    values = Tensor(_draw(_UNIFORM, shape, dtypes.f32, seed, offset))
    if dtype is dtypes.f32:
        return values
    return pointwise.minimum(values, 1 - float(ml_dtypes.finfo(dtype.numpy).epsneg)).astype(dtype)


@tensor_function
def normal(shape: Any, *, seed: Any, offset: Any = 0, dtype: Any = None, like: Any = None) -> Any:
    """With mean 0 and variance 1, and f32 by default."""
    dtype = _float_dtype(dtype)
    return nodes.cast(_draw(_NORMAL, checked_shape(shape), working_dtype(dtype), seed, offset), dtype)


@tensor_function
def dropout(x: Any, /, p: Any, *, seed: Any, offset: Any = 0) -> Any:
    """`x / (1 - p)` where `uniform(x.shape, seed=seed, offset=offset) >= p`, and 0 elsewhere."""
    values = Tensor(node_of(x))
    if not values.dtype.is_float:
        raise ArgumentError(f"dropout takes floats, not {values.dtype}")
    if not is_number(p := operand(p)):
        raise ArgumentError("dropout takes a Python number for p, not an array")
    keeps = uniform(values.shape, seed=seed, offset=offset) >= p
    return pointwise.where(keeps, values * derive(_scale_of_kept, p), 0)


def _scale_of_kept(p: float) -> float:
    if not 0 <= p <= 1:
        raise ArgumentError(f"a probability is from 0 to 1, unlike {p}")
    return 1 / (1 - p) if p < 1 else 0.0


def _float_dtype(asked: Any) -> DType:
    dtype = dtypes.f32 if asked is None else as_dtype(asked)
    if not dtype.is_float or dtype in (dtypes.e2m1, dtypes.e8m0):
        raise ArgumentError(f"random numbers are f64, f32, f16, bf16 or fp8, not {dtype}")
    return dtype


def _draw(op: Op, shape: tuple[int, ...], dtype: DType, seed: Any, offset: Any) -> Node:
    state = [nodes.broadcast(_word(value, name), shape) for value, name in ((seed, "seed"), (offset, "offset"))]
    return nodes.add(op, [nodes.position(shape), *state], shape, dtype)


def _word(value: Any, name: str) -> Node:
    if not isinstance(found := value if value is None else operand(value), Node):
        return nodes.scalar(derive(as_word, name, found), dtypes.i64)
    if found.size != 1 or found.dtype.is_float or found.dtype is dtypes.bool_:
        raise ArgumentError(f"the {name} must be one integer, not {found.dtype}{list(found.shape)}")
    return nodes.reshape(nodes.convert(found, dtypes.i64), ())
