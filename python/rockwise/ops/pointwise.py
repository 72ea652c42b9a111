"""Pointwise functions, with NumPy's broadcasting and PyTorch's promotion."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.scalars import Scalar, derive, is_number
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import as_float, node_of, operand, tensor_function

_MODULAR = ("add", "sub", "mul", "and", "or", "xor")  # Their results wrap, so a number may wrap too: `u8 + -1`.


def _is_integer(dtype: DType) -> bool:
    return not dtype.is_float and dtype is not dtypes.bool_


def _wrapped(number: int, dtype: DType) -> int:
    least = np.iinfo(dtype.numpy).min
    return (number - least) % 2**dtype.bits + least


def _any_dtype(dtype: DType) -> DType:
    return dtype


def _no_bool(dtype: DType) -> DType:
    if dtype is dtypes.bool_:
        raise ArgumentError("this operation takes numbers, not bools; use ^ or ~, or astype")
    return dtype


def _no_float(dtype: DType) -> DType:
    if dtype.is_float:
        raise ArgumentError(f"a bitwise operation takes integers or bools, not {dtype}")
    return dtype


def _define(
    name: str, operation: str, count: int, dtype_for: Callable[[DType], DType], result: DType | None = None
) -> Callable[..., Any]:
    def apply(*values: Any) -> Node:
        operands = [operand(value) for value in values]
        dtype = dtype_for(nodes.common_dtype(operands))
        if operation in _MODULAR and _is_integer(dtype):
            operands = [x if isinstance(x, Node) else derive(_wrapped, x, dtype) for x in operands]
        return nodes.pointwise(operation, operands, dtype, result)

    return _named(name, (lambda x, /: apply(x)) if count == 1 else (lambda x1, x2, /: apply(x1, x2)))


def _comparison(name: str, operation: str) -> Callable[..., Any]:
    def compare(x1: Any, x2: Any, /) -> Node:
        operands = [operand(x1), operand(x2)]
        dtype = nodes.common_dtype(operands)
        if dtype.is_float:  # So that `x == 0.1` finds the 0.1 that x's dtype has.
            operands = [x if isinstance(x, Node) else nodes.full((), x, dtype) for x in operands]
        elif not all(isinstance(x, Node) and (x.shape or x.dtype is dtype) for x in operands):  # It may not fit.
            dtype = dtypes.i64
        return nodes.pointwise(operation, operands, dtype, dtypes.bool_)

    return _named(name, compare)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element, with broadcasting."
    return tensor_function(function)


add, multiply = _define("add", "add", 2, _any_dtype), _define("multiply", "mul", 2, _any_dtype)
subtract, negative = _define("subtract", "sub", 2, _no_bool), _define("negative", "neg", 1, _no_bool)
divide = _define("divide", "truediv", 2, as_float)
floor_divide, remainder = _define("floor_divide", "floordiv", 2, _no_bool), _define("remainder", "mod", 2, _no_bool)
maximum, minimum = (_define(name, name, 2, _any_dtype) for name in ("maximum", "minimum"))
abs, relu, floor, ceil, round, trunc = (
    _define(x, x, 1, _any_dtype) for x in ["abs", "relu", "floor", "ceil", "round", "trunc"]
)
exp, exp2, expm1, log, log2, log1p = (
    _define(x, x, 1, as_float) for x in ["exp", "exp2", "expm1", "log", "log2", "log1p"]
)
sqrt, rsqrt, sin, cos, tanh, erf = (_define(x, x, 1, as_float) for x in ["sqrt", "rsqrt", "sin", "cos", "tanh", "erf"])
sigmoid = _define("sigmoid", "sigmoid", 1, as_float)
isnan, isinf = (_define(name, name, 1, as_float, dtypes.bool_) for name in ("isnan", "isinf"))

less, less_equal = _comparison("less", "lt"), _comparison("less_equal", "le")
greater, greater_equal = _comparison("greater", "gt"), _comparison("greater_equal", "ge")
equal, not_equal = _comparison("equal", "eq"), _comparison("not_equal", "ne")

bitwise_and, bitwise_or, bitwise_xor = (_define(f"bitwise_{x}", x, 2, _no_float) for x in ("and", "or", "xor"))
bitwise_invert = _define("bitwise_invert", "invert", 1, _no_float)
bitwise_left_shift = _define("bitwise_left_shift", "lshift", 2, lambda dtype: _no_bool(_no_float(dtype)))
bitwise_right_shift = _define("bitwise_right_shift", "rshift", 2, lambda dtype: _no_bool(_no_float(dtype)))
logical_and, logical_or, logical_xor = (
    _define(f"logical_{x}", x, 2, lambda dtype: dtypes.bool_) for x in ("and", "or", "xor")
)
logical_not = _define("logical_not", "invert", 1, lambda dtype: dtypes.bool_)


@tensor_function
def pow(x1: Any, x2: Any, /) -> Any:
    """An integer to a negative power is rounded towards 0."""
    base, exponent = operands = [operand(x1), operand(x2)]
    dtype = _no_bool(nodes.common_dtype(operands))
    if isinstance(base, Node) and not isinstance(exponent, Node | Scalar) and exponent in (2, 3):
        x = Tensor(nodes.convert(base, dtype))
        return x * x if exponent == 2 else x * x * x
    return nodes.pointwise("pow", operands, dtype)


@tensor_function
def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    """`x1` where the condition holds, and `x2` elsewhere."""
    flag, *choices = operands = [operand(value) for value in (condition, x1, x2)]
    dtype, shape = nodes.common_dtype(choices), nodes.common_shape(operands)
    inputs = [nodes.as_node(flag, dtypes.bool_, shape), *(nodes.as_node(x, dtype, shape) for x in choices)]
    return nodes.add("where", inputs, shape, dtype)


@tensor_function
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """A bound of None is no bound. A NaN propagates."""
    result = Tensor(node_of(x))
    if _is_integer(dtype := nodes.common_dtype([operand(each) for each in (x, min, max) if each is not None])):
        limits = np.iinfo(dtype.numpy)  # A bound beyond these never applies.
        min = derive(builtins.max, min, limits.min) if is_number(min) else min
        max = derive(builtins.min, max, limits.max) if is_number(max) else max
    result = Tensor(nodes.convert(result.node, dtype))
    result = result if min is None else maximum(result, min)
    return result if max is None else minimum(result, max)


@tensor_function
def silu(x: Any, /) -> Any:
    """`x * sigmoid(x)`"""
    return multiply(x, sigmoid(x))


@tensor_function
def gelu(x: Any, /, *, approximate: bool | str = False) -> Any:
    """By the error function, or with `approximate` by tanh."""
    if approximate not in (False, True, "none", "tanh"):
        raise ArgumentError(f"approximate must be True or False, not {approximate!r}")
    node = node_of(x)
    return nodes.pointwise("gelu_by_tanh" if approximate in (True, "tanh") else "gelu", [node], as_float(node.dtype))


@tensor_function
def astype(x: Any, dtype: Any, /) -> Any:
    """It always rounds, even inside a fusion, where 16-bit values otherwise keep f32's digits."""
    return operand(nodes.cast(node_of(x), as_dtype(dtype)))


@tensor_function
def bitcast(x: Any, dtype: Any, /) -> Any:
    """The same bytes as another dtype. As with NumPy's `view`, the last axis grows or shrinks to hold them."""
    node, dtype = node_of(x), as_dtype(dtype)
    if dtypes.bool_ in (node.dtype, dtype) or dtype is dtypes.e2m1:
        raise ArgumentError(f"cannot bitcast {node.dtype} to {dtype}; use astype")
    if node.dtype.bits == dtype.bits:
        return _same_width(node, dtype)
    if not node.shape or node.shape[-1] * node.dtype.bits % dtype.bits:
        raise ArgumentError(f"the last axis of {node.dtype}{list(node.shape)} is no whole number of {dtype} elements")
    source, wanted = (as_dtype(f"i{each.bits}") for each in (node.dtype, dtype))
    words, (*leading, length) = Tensor(_same_width(node, source)), node.shape
    if source.bits > wanted.bits:
        shifts = Tensor(nodes.convert(nodes.position([source.bits // wanted.bits]), source)) * wanted.bits
        parts = (words[..., None] >> shifts).astype(wanted)
    else:
        count, mask = wanted.bits // source.bits, 2**source.bits - 1
        pieces = [(words[..., place::count].astype(wanted) & mask) << place * source.bits for place in range(count)]
        parts = sum(pieces[1:], pieces[0])
    return _same_width(nodes.reshape(parts.node, (*leading, length * source.bits // wanted.bits)), dtype)


def _same_width(node: Node, dtype: DType) -> Node:
    return nodes.cast(node, dtype) if node.dtype is dtype else nodes.add("bitcast", [node], node.shape, dtype)
