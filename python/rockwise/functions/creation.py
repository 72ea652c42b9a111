"""Arrays from nothing. They are made where `like` is, or else on the host; inside a fusion they take no memory."""

from __future__ import annotations

import math
from typing import Any

from rockwise import dtypes
from rockwise.dtypes import DType, as_dtype
from rockwise.errors import ArgumentError
from rockwise.functions import pointwise, shapes
from rockwise.functions.base import node_of, operand, tensor_function
from rockwise.fusion import nodes
from rockwise.fusion.graph import Node, working_dtype
from rockwise.fusion.scalars import as_integers, is_number, pinned_value
from rockwise.fusion.tensor import Tensor


def checked_shape(shape: Any) -> tuple[int, ...]:
    if min(sizes := as_integers(shape, "a size"), default=0) < 0:
        raise ArgumentError(f"the shape {sizes} has a negative size")
    return sizes


def _dtype(asked: Any, default: DType) -> DType:
    return default if asked is None else as_dtype(asked)


@tensor_function
def asarray(values: Any, /, dtype: Any = None, *, like: Any = None) -> Any:
    """A copy of an array, or an array of a number or of a few in nested lists."""
    if isinstance(values, list | tuple):
        if not values:
            return full((0,), 0.0, dtype)
        return shapes.stack([asarray(value, dtype) for value in values])
    value = operand(values)
    if isinstance(value, Node):
        return value if dtype is None else nodes.cast(value, as_dtype(dtype))
    return nodes.full((), value, _dtype(dtype, nodes.dtype_of_number(value)))


@tensor_function
def full(shape: Any, fill_value: Any, dtype: Any = None, *, like: Any = None) -> Any:
    """A float gives f32, and an integer i64."""
    return nodes.broadcast(node_of(asarray(fill_value, dtype)), checked_shape(shape))


@tensor_function
def arange(start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None, *, like: Any = None) -> Any:
    """Floats give f32, and integers i64."""
    start, stop = (None, start) if stop is None else (start, stop)
    numbers = [operand(x) for x in (0 if start is None else start, stop, step)]
    if not all(map(is_number, numbers)):
        raise ArgumentError("arange takes Python numbers, since a result's shape cannot depend on data")
    start, stop, step = map(pinned_value, numbers)
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ArgumentError(f"arange needs finite numbers and a step other than 0, not {start}, {stop} and {step}")
    is_whole = all(isinstance(number, int) for number in (start, stop, step))
    length = len(range(start, stop, step)) if is_whole else max(math.ceil((stop - start) / step), 0)
    result = _dtype(dtype, dtypes.i64 if is_whole else dtypes.f32)
    working = dtypes.i64 if is_whole else dtypes.f64 if not result.is_float else working_dtype(result)
    return nodes.cast((Tensor(nodes.convert(nodes.position([length]), working)) * step + start).node, result)


@tensor_function
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, like: Any = None) -> Any:
    """Ones on diagonal number `k`, in f32 by default."""
    rows, columns = checked_shape((N, N if M is None else M))
    offsets = Tensor(nodes.position([1, columns])) - Tensor(nodes.position([rows, 1]))
    return pointwise.equal(offsets, k).astype(_dtype(dtype, dtypes.f32))
