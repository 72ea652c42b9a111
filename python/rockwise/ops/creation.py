"""Arrays from nothing. They are made where `like` is, or else on the host; inside a fusion they take no memory."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import ceil_div, is_integer
from rockwise.graph import nodes
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.opaque import Call, Opaque, ResultType
from rockwise.graph.scalars import as_integers, derive, is_number, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise, shapes
from rockwise.ops.base import node_of, operand, tensor_function

LITERALS = Opaque("asarray")  # It writes its scalar arguments to an array.
LITERALS_PER_CALL = 256  # A kernel has room for about 4 KB of arguments.
_MOST_STACKED = 16  # So few numbers fuse into the kernel that uses them.


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = as_integers(shape, "a size")
    if any(size < 0 for size in sizes):
        raise ArgumentError(f"the shape {sizes} has a negative size")
    return sizes


def _dtype(asked: Any, default: DType) -> DType:
    return default if asked is None else as_dtype(asked)


def _flattened(values: Sequence[Any]) -> tuple[list[int], list[Any]]:
    """As many levels of the lists as are of one length."""
    shape, items = [len(values)], list(values)
    while items and all(isinstance(x, list | tuple) and len(x) == len(items[0]) for x in items):
        shape, items = [*shape, len(items[0])], [each for item in items for each in item]
    return shape, items


def _vector_of(numbers: Sequence[Any], asked: Any) -> Node:
    """The numbers travel as the arguments of kernels, as any scalar does."""
    dtype = _dtype(asked, nodes.common_dtype(numbers))
    as_word: Any = (
        _bits if dtype.is_float else bool if dtype is dtypes.bool_ else functools.partial(nodes.fitted, dtype)
    )
    words, parts = [derive(as_word, x) for x in numbers] + [0] * (-len(numbers) % LITERALS_PER_CALL), []
    for start in range(0, len(words), LITERALS_PER_CALL):
        scalars = tuple((nodes.Literal.of(x), dtypes.i64) for x in words[start : start + LITERALS_PER_CALL])
        parts += LITERALS([], Call((ResultType((LITERALS_PER_CALL,), dtypes.i64),), None, scalars))
    vector = shapes.concat(parts)[: len(numbers)]
    if dtype.is_float:
        return nodes.cast(nodes.cast(pointwise.bitcast(vector, dtypes.f64).node, working_dtype(dtype)), dtype)
    return nodes.cast(vector.node, dtype)


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


@tensor_function
def asarray(values: Any, /, dtype: Any = None, *, like: Any = None) -> Any:
    """A copy of an array, or an array of a number or of nested lists."""
    if isinstance(values, list | tuple):
        shape, items = _flattened(values)
        if len(items) > _MOST_STACKED and all(is_number(x) or isinstance(x, np.generic) for x in items):
            return nodes.reshape(_vector_of(list(map(operand, items)), dtype), shape)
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
    if step == 0 or not all(is_integer(x) or math.isfinite(x) for x in (start, stop, step)):
        raise ArgumentError(f"arange needs finite numbers and a step other than 0, not {start}, {stop} and {step}")
    is_whole = all(map(is_integer, (start, stop, step)))
    length = max(ceil_div(stop - start, step) if is_whole else math.ceil((stop - start) / step), 0)
    result = _dtype(dtype, dtypes.i64 if is_whole else dtypes.f32)
    working = dtypes.i64 if is_whole else dtypes.f64 if not result.is_float else working_dtype(result)
    steps = Tensor(nodes.convert(nodes.position([length]), working))
    is_count = type(start) is type(step) is int and (start, step) == (0, 1)
    return nodes.cast((steps if is_count else steps * step + start).node, result)


@tensor_function
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, like: Any = None) -> Any:
    """Ones on diagonal number `k`, in f32 by default."""
    rows, columns = checked_shape((N, N if M is None else M))
    offsets = Tensor(nodes.position([1, columns])) - Tensor(nodes.position([rows, 1]))
    return pointwise.equal(offsets, k).astype(_dtype(dtype, dtypes.f32))
