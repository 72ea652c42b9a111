"""Pointwise functions, with NumPy's broadcasting and PyTorch's promotion."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.graph import nodes
from rockwise.graph.differentiation import zeros_like
from rockwise.graph.graph import Node
from rockwise.graph.primitives import BITCAST
from rockwise.graph.scalars import Scalar, derive, is_number
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise_math
from rockwise.ops.base import as_float, node_of, operand, tensor_function
from rockwise.ops.pointwise_op import Pointwise, is_integer


def _no_bool(dtype: DType) -> DType:
    if dtype is dtypes.bool_:
        raise ArgumentError("this operation takes numbers, not bools; use ^ or ~, or astype")
    return dtype


def _no_float(dtype: DType) -> DType:
    if dtype.is_float:
        raise ArgumentError(f"a bitwise operation takes integers or bools, not {dtype}")
    return dtype


def _as_bool(dtype: DType) -> DType:
    return dtypes.bool_


def _integers(dtype: DType) -> DType:
    return _no_bool(_no_float(dtype))


def _unary(op: Pointwise) -> Callable[..., Any]:
    return _named(op.name, lambda x, /: op(x))


def _binary(op: Pointwise) -> Callable[..., Any]:
    return _named(op.name, lambda x1, x2, /: op(x1, x2))


def _of_floats(name: str, instructions: int, gradient: Any = None, **options: Any) -> Callable[..., Any]:
    """For a function that the kernel language has under the same name."""
    return _unary(Pointwise(name, getattr(rl, name), gradient, dtype=as_float, instructions=instructions, **options))


def _comparison(name: str, emit: Callable[..., Any]) -> Callable[..., Any]:
    op = Pointwise(name, emit, result=dtypes.bool_)

    def compare(x1: Any, x2: Any, /) -> Node:
        operands = [operand(x1), operand(x2)]
        dtype = nodes.common_dtype(operands)
        if dtype.is_float:  # So that `x == 0.1` finds the 0.1 that x's dtype has.
            operands = [x if isinstance(x, Node) else nodes.full((), x, dtype) for x in operands]
        elif not all(isinstance(x, Node) and (x.shape or x.dtype is dtype) for x in operands):  # It may not fit.
            dtype = dtypes.i64
        return op.node(operands, dtype)

    return _named(name, compare)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element, with broadcasting."
    return tensor_function(function)


# The gradients follow PyTorch's at ties, kinks and NaN. In each, g is the gradient of the result y.


def _of_steps(g: Tensor, y: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [zeros_like(g)] * len(inputs)


def _of_extreme(g: Tensor, a_loses: Tensor, b_loses: Tensor, is_a_tie: Tensor) -> list[Tensor]:
    share = where(is_a_tie, g * 0.5, g)
    return [where(a_loses, 0, share), where(b_loses, 0, share)]


def _of_pow(g: Tensor, y: Tensor, x: Tensor, power: Tensor) -> list[Tensor]:
    return [where(power == 0, 0, g * (power * _POW(x, power - 1))), g * where((x == 0) & (power >= 0), 0, y * log(x))]


def _of_relu(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """From the rounded result, which the next matmul has saved anyway."""
    return where(y.astype(y.dtype) <= 0, 0, g)


def _of_gelu(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g * (0.5 + 0.5 * erf(x * math.sqrt(0.5)) + x * exp(x * x * -0.5) * (2 * math.pi) ** -0.5)


def _of_gelu_by_tanh(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    scale, cubic = pointwise_math.GELU_SCALE, pointwise_math.GELU_CUBIC
    gate = sigmoid(x * (x * x * cubic + scale))
    return g * (gate + x * gate * (1 - gate) * (x * x * (3 * cubic) + scale))


ADD = Pointwise("add", operator.add, lambda g, y, a, b: (g, g), linear_in=[(0, 1)], wraps=True)
SUBTRACT = Pointwise(
    "subtract", operator.sub, lambda g, y, a, b: (g, -g), dtype=_no_bool, linear_in=[(0, 1)], wraps=True
)
MULTIPLY = Pointwise("multiply", operator.mul, lambda g, y, a, b: (g * b, g * a), linear_in=[(0,), (1,)], wraps=True)
DIVIDE = Pointwise(
    "divide",
    operator.truediv,
    lambda g, y, a, b: (g / b, -(g / b) * a / b),
    dtype=as_float,
    instructions=4,
    linear_in=[(0,)],
)
WHERE = Pointwise(
    "where", rl.where, lambda g, y, flag, a, b: (None, where(flag, g, 0), where(flag, 0, g)), instructions=1.5
)
SOFTMAX_WEIGHT = Pointwise("softmax_weight", pointwise_math.softmax_weight, lambda g, y, x: g * y, instructions=2)
_POW = Pointwise("pow", rl.pow, _of_pow, dtype=_no_bool, instructions=40)
_GELU = Pointwise("gelu", pointwise_math.gelu, _of_gelu, dtype=as_float, instructions=14)
_GELU_BY_TANH = Pointwise(
    "gelu_by_tanh", pointwise_math.gelu_by_tanh, _of_gelu_by_tanh, dtype=as_float, instructions=12
)
# At a bound, `clip` gives x the whole gradient, where `maximum` and `minimum` share it.
_AT_LEAST = Pointwise("at_least", rl.maximum, lambda g, y, x, low: (where(x >= low, g, 0), where(x < low, g, 0)))
_AT_MOST = Pointwise("at_most", rl.minimum, lambda g, y, x, high: (where(x <= high, g, 0), where(x > high, g, 0)))

add, subtract, multiply, divide = map(_binary, (ADD, SUBTRACT, MULTIPLY, DIVIDE))
negative = _unary(Pointwise("negative", operator.neg, lambda g, y, x: -g, dtype=_no_bool, linear_in=[(0,)]))
floor_divide = _binary(
    Pointwise("floor_divide", pointwise_math.floor_divide, _of_steps, dtype=_no_bool, instructions=20)
)
remainder = _binary(
    Pointwise(
        "remainder", pointwise_math.remainder, lambda g, y, a, b: (g, -g * (a // b)), dtype=_no_bool, instructions=20
    )
)
maximum = _binary(Pointwise("maximum", rl.maximum, lambda g, y, a, b: _of_extreme(g, a < b, a > b, a == b)))
minimum = _binary(Pointwise("minimum", rl.minimum, lambda g, y, a, b: _of_extreme(g, a > b, a < b, a == b)))
relu = _unary(Pointwise("relu", pointwise_math.relu, _of_relu, keeps_zero=True))
abs = _unary(
    Pointwise("abs", rl.abs, lambda g, y, x: g * where(x > 0, 1, where(x < 0, -1, zeros_like(x))), keeps_zero=True)
)
floor, ceil, round, trunc = (
    _unary(Pointwise(name, getattr(rl, name), _of_steps, keeps_zero=True))
    for name in ("floor", "ceil", "round", "trunc")
)
EXP = Pointwise("exp", rl.exp, lambda g, y, x: g * y, dtype=as_float, instructions=6)
exp = _unary(EXP)
exp2 = _of_floats("exp2", 4, lambda g, y, x: g * y * math.log(2))
expm1 = _of_floats("expm1", 14, lambda g, y, x: g * (y + 1))
log = _of_floats("log", 14, lambda g, y, x: g / x)
log2 = _of_floats("log2", 14, lambda g, y, x: g / (x * math.log(2)))
log1p = _of_floats("log1p", 18, lambda g, y, x: g / (x + 1))
sqrt = _of_floats("sqrt", 6, lambda g, y, x: g / (2 * y), keeps_zero=True)
rsqrt = _of_floats("rsqrt", 4, lambda g, y, x: -0.5 * g * y * y * y)
sin: Callable[..., Any] = _of_floats("sin", 24, lambda g, y, x: g * cos(x), keeps_zero=True)
cos: Callable[..., Any] = _of_floats("cos", 24, lambda g, y, x: -g * sin(x))
tanh = _of_floats("tanh", 10, lambda g, y, x: g * (1 - y * y), keeps_zero=True)
erf = _of_floats("erf", 12, lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)))
sigmoid = _of_floats("sigmoid", 8, lambda g, y, x: g * (1 - y) * y)
isnan, isinf = (_of_floats(name, 2, result=dtypes.bool_) for name in ("isnan", "isinf"))

less, less_equal = _comparison("less", operator.lt), _comparison("less_equal", operator.le)
greater, greater_equal = _comparison("greater", operator.gt), _comparison("greater_equal", operator.ge)
equal, not_equal = _comparison("equal", operator.eq), _comparison("not_equal", operator.ne)

_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
bitwise_and, bitwise_or, bitwise_xor = (
    _binary(Pointwise(f"bitwise_{name}", emit, dtype=_no_float, wraps=True)) for name, emit in _LOGIC.items()
)
bitwise_invert = _unary(Pointwise("bitwise_invert", operator.invert, dtype=_no_float))
bitwise_left_shift = _binary(Pointwise("bitwise_left_shift", operator.lshift, dtype=_integers))
bitwise_right_shift = _binary(Pointwise("bitwise_right_shift", operator.rshift, dtype=_integers))
logical_and, logical_or, logical_xor = (
    _binary(Pointwise(f"logical_{name}", emit, dtype=_as_bool)) for name, emit in _LOGIC.items()
)
logical_not = _unary(Pointwise("logical_not", operator.invert, dtype=_as_bool))


@tensor_function
def pow(x1: Any, x2: Any, /) -> Any:
    """An integer to a negative power is rounded towards 0."""
    base, exponent = operands = [operand(x1), operand(x2)]
    dtype = _no_bool(nodes.common_dtype(operands))
    if isinstance(base, Node) and not isinstance(exponent, Node | Scalar) and exponent in (2, 3):
        x = Tensor(nodes.convert(base, dtype))
        return x * x if exponent == 2 else x * x * x
    return _POW.node(operands, dtype)


@tensor_function
def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    """`x1` where the condition holds, and `x2` elsewhere."""
    flag, *choices = operands = [operand(value) for value in (condition, x1, x2)]
    dtype, shape = nodes.common_dtype(choices), nodes.common_shape(operands)
    inputs = [nodes.as_node(flag, dtypes.bool_, shape), *(nodes.as_node(x, dtype, shape) for x in choices)]
    return nodes.add(WHERE, inputs, shape, dtype)


@tensor_function
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """A bound of None is no bound. A NaN propagates."""
    result = Tensor(node_of(x))
    if is_integer(dtype := nodes.common_dtype([operand(each) for each in (x, min, max) if each is not None])):
        limits = np.iinfo(dtype.numpy)  # A bound beyond these never applies.
        min = derive(builtins.max, min, limits.min) if is_number(min) else min
        max = derive(builtins.min, max, limits.max) if is_number(max) else max
    result = Tensor(nodes.convert(result.node, dtype))
    result = result if min is None else _AT_LEAST(result, min)
    return result if max is None else _AT_MOST(result, max)


@tensor_function
def silu(x: Any, /) -> Any:
    """`x * sigmoid(x)`"""
    return multiply(x, sigmoid(x))


@tensor_function
def gelu(x: Any, /, *, approximate: bool | str = False) -> Any:
    """By the error function, or with `approximate` by tanh."""
    if approximate not in (False, True, "none", "tanh"):
        raise ArgumentError(f"approximate must be True or False, not {approximate!r}")
    return (_GELU_BY_TANH if approximate in (True, "tanh") else _GELU)(node_of(x))


@tensor_function
def astype(x: Any, dtype: Any, /) -> Any:
    """It always rounds, even inside a fusion, where 16-bit values are otherwise kept in f32."""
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
    return nodes.cast(node, dtype) if node.dtype is dtype else nodes.add(BITCAST, [node], node.shape, dtype)
