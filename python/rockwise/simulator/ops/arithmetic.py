"""The arith dialect, and casts of all kinds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.simulator.ops.table import functions, pure
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.values import Array, blend, from_bytes, poison, to_bytes, unsigned


def on_unsigned(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda left, right: function(unsigned(left), unsigned(right)).view(left.dtype)


def _truncating_divide(left: Array, right: Array) -> Array:
    return (left - np.fmod(left, right)) // right


def _with_ordered_zeros(choose: np.ufunc, combine_signs: np.ufunc) -> Callable[[Array, Array], Array]:
    """NumPy takes either of -0 and +0 for their maximum, but the GPU orders them."""

    def function(left: Array, right: Array) -> Array:
        bits = f"u{left.itemsize}"
        tied = combine_signs(left.view(bits), right.view(bits)).view(left.dtype)
        return np.where(left == right, tied, choose(left, right))

    return function


def _multiply_unsigned_extended(left: Array, right: Array) -> tuple[Array, Array]:
    x, y, half = unsigned(left), unsigned(right), left.itemsize * 4
    mask = (1 << half) - 1
    carried = (x >> half) * (y & mask) + ((x & mask) * (y & mask) >> half)
    crossed = (x & mask) * (y >> half) + (carried & mask)
    return left * right, ((x >> half) * (y >> half) + (carried >> half) + (crossed >> half)).view(left.dtype)


def _multiply_signed_extended(left: Array, right: Array) -> tuple[Array, Array]:
    low, high = _multiply_unsigned_extended(left, right)
    return low, high - right * (left < 0) - left * (right < 0)


def _select(condition: Array, chosen: Any, other: Any) -> Any:
    if condition.size == 1:
        return chosen if condition.item() else other
    return blend(condition, chosen, other)


BINARY: dict[str, Callable[..., Any]] = {
    "addi": lambda left, right: left ^ right if left.dtype == bool else left + right,
    "subi": lambda left, right: left ^ right if left.dtype == bool else left - right,
    "muli": np.multiply,
    "divsi": _truncating_divide,
    "divui": on_unsigned(np.floor_divide),
    "floordivsi": np.floor_divide,
    "ceildivsi": lambda left, right: left // right + (left % right != 0),
    "ceildivui": on_unsigned(lambda left, right: left // right + (left % right != 0)),
    "remsi": np.fmod,
    "remui": on_unsigned(lambda left, right: left - left // right * right),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": on_unsigned(np.right_shift),
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maxui": on_unsigned(np.maximum),
    "minui": on_unsigned(np.minimum),
    "mului_extended": _multiply_unsigned_extended,
    "mulsi_extended": _multiply_signed_extended,
    "addui_extended": lambda left, right: (left + right, unsigned(left + right) < unsigned(left)),
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "remf": np.fmod,
    "maximumf": _with_ordered_zeros(np.maximum, np.bitwise_and),
    "minimumf": _with_ordered_zeros(np.minimum, np.bitwise_or),
    "maxnumf": _with_ordered_zeros(np.fmax, np.bitwise_and),
    "minnumf": _with_ordered_zeros(np.fmin, np.bitwise_or),
}
functions({f"arith.{name}": function for name, function in BINARY.items()})
functions({"arith.negf": np.negative, "arith.select": _select})


@pure("arith.constant", "llvm.mlir.constant", lane_work=0)
def _constant(op: ParsedOp) -> Any:
    written, type = op.attribute("value"), op.type
    if not isinstance(written, np.ndarray):
        elements = np.array(written).astype(type.dtype).ravel()
    elif type.bits == 1:
        elements = np.unpackbits(written, bitorder="little")[: type.bytes].astype(bool)
    else:
        elements = written.view(np.int64 if type.text.endswith("index>") else type.dtype).astype(type.dtype)
    value = np.resize(elements, (1, 1, *type.shape))
    return lambda: value


@pure("ub.poison", "llvm.mlir.poison", "llvm.mlir.undef", "llvm.mlir.zero", lane_work=0)
def _filler(op: ParsedOp) -> Any:
    if op.type.is_address:
        raise op.unsupported("it has no pointers that point nowhere")
    value = np.zeros_like(poison(op.type)) if op.name == "llvm.mlir.zero" else poison(op.type)
    return lambda: value


_ORDERINGS = [np.less, np.less_equal, np.greater, np.greater_equal]


@pure("arith.cmpi")
def _compare_integers(op: ParsedOp) -> Any:
    predicate = op.attribute("predicate")
    if predicate < 2:
        return [np.equal, np.not_equal][predicate]
    compare = _ORDERINGS[(predicate - 2) % 4]
    if predicate >= 6:
        return lambda left, right: compare(unsigned(left), unsigned(right))
    return (lambda left, right: compare(right, left)) if op.operands[0].type.bits == 1 else compare  # True is -1.


# The predicates false to ord. Each of the rest is the negation of one of these.
_ORDERED: list[Callable[[Array, Array], Array]] = [
    lambda left, right: (left < right) & False,
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda left, right: (left < right) | (left > right),
    lambda left, right: (left == left) & (right == right),
]


@pure("arith.cmpf")
def _compare_floats(op: ParsedOp) -> Any:
    if (predicate := op.attribute("predicate")) < 8:
        return _ORDERED[predicate]
    opposite = _ORDERED[[6, 5, 4, 3, 2, 1, 7, 0][predicate - 8]]
    return lambda left, right: ~opposite(left, right)


@pure("arith.extsi", "arith.trunci", "arith.index_cast", "arith.sitofp", "arith.extf", "arith.truncf", lane_work=3)
def _convert(op: ParsedOp) -> Any:
    dtype = op.type.dtype
    if op.attribute("roundingmode", 0) != 0:
        raise op.unsupported("it rounds only to the nearest even")
    if op.type.bits == 1:
        return lambda value: (value & 1).astype(bool)
    if op.operands[0].type.bits == 1:
        return lambda value: (-value.view(np.int8)).astype(dtype)
    return lambda value: value.astype(dtype)


@pure("arith.extui", "arith.index_castui", "arith.uitofp")
def _convert_unsigned(op: ParsedOp) -> Any:
    dtype, bits = op.type.dtype, op.operands[0].type.bits
    if op.type.bits == 1:
        return _convert(op)
    return lambda value: (value.view(np.uint8) & 15 if bits == 4 else unsigned(value)).astype(dtype)


@pure("arith.fptosi", "arith.fptoui", lane_work=8)
def _to_integer(op: ParsedOp) -> Any:
    """Out of range, the result is poison in the IR. Both vendors saturate, and give 0 for NaN."""
    dtype = op.type.dtype
    if op.type.bits == 1:
        return lambda value: np.abs(value) >= 1
    limits = np.iinfo(dtype if op.name == "arith.fptosi" else f"u{dtype.itemsize}")

    def convert(value: Array) -> Array:
        wide = np.maximum(np.nan_to_num(value.astype(np.float64)), float(limits.min))
        return np.where(wide >= float(limits.max), limits.max, wide.astype(limits.dtype)).view(dtype)

    return convert


@pure("arith.bitcast", "vector.bitcast", "llvm.bitcast", lane_work=0.2)
def _bitcast(op: ParsedOp) -> Any:
    source, result = op.operands[0].type, op.type
    if source.is_address:
        return lambda pointer: pointer
    if source.shape == result.shape:
        return lambda value: value.view(result.dtype)

    def cast(value: Array) -> Array:
        data = to_bytes(value)
        if source.bits < 8:  # Narrow elements are held one to a byte.
            bits = np.unpackbits(data[..., None], axis=3, count=source.bits, bitorder="little")
            data = np.packbits(bits.reshape(*data.shape[:2], -1), axis=2, bitorder="little")
        if result.bits < 8:
            data = (data[..., None] >> np.arange(0, 8, result.bits, dtype=np.uint8)) & (1 << result.bits) - 1
        return from_bytes(data, result)

    return cast


@pure("builtin.unrealized_conversion_cast", takes_in_flight=True, lane_work=0)
def _same_value(op: ParsedOp) -> Any:
    if len(op.operands) == len(op.results) == 1:
        source, result = op.operands[0].type, op.type
        if (source.is_address and result.is_address) or (source.dtype, source.shape) == (result.dtype, result.shape):
            return lambda value: value
    raise op.unsupported("it casts only a memref to a pointer, or between a vector and a struct of its elements")
