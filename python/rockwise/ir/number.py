"""SSA values with Python's operators, so that code which builds arithmetic reads like the formula."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from mlir import ir
from mlir.dialects import arith, vector

from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.ir.facts import constant_of, facts_of, lift_as_polynomial
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.op_count import count_op
from rockwise.ir.types import dtype_of, element_type, index_type, integer_type, length_of, vector_type, with_element
from rockwise.layout.expr import Index

# While the language traces a kernel, this is offered each operator on scalars, with its operands. None declines it.
scalar_operators: ContextVar[Callable[[Any, Any, Any], Number | None]] = ContextVar("rockwise.scalar_operators")


def build(name: str, result: ir.Type, *operands: Number, **attributes: ir.Attribute) -> Number:
    """Any op with one result."""
    count_op()
    op = ir.Operation.create(name, [result], [operand.value for operand in operands], attributes)
    return Number(op.results[0])


def constant(value: float, type_: ir.Type | None = None) -> Number:
    """An index unless a type is given. A vector gets the value in every element."""
    type_ = index_type() if type_ is None else type_
    attribute = _scalar_attribute(value, element_type(type_))
    if isinstance(type_, ir.VectorType):
        attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
    return build("arith.constant", type_, value=attribute)


def constant_vector(values: Sequence[float], element: ir.Type) -> Number:
    type_ = vector_type(len(values), element)
    attribute = ir.DenseElementsAttr.get([_scalar_attribute(value, element) for value in values], type_)
    return build("arith.constant", type_, value=attribute)


def _scalar_attribute(value: float, type_: ir.Type) -> ir.Attribute:
    if isinstance(type_, ir.FloatType):
        if value < 0 and isinstance(type_, ir.Float8E8M0FNUType):  # MLIR would abort.
            raise ArgumentError(f"{value} is not a value of the type {type_}")
        return ir.FloatAttr.get(type_, float(value))
    bits = type_.width if isinstance(type_, ir.IntegerType) else 64
    half = 1 << bits - 1
    if not (math.isfinite(value) and value == int(value) and -half <= value < 2 * half):
        raise ArgumentError(f"{value} is not a value of the type {type_}")
    return ir.IntegerAttr.get(type_, (int(value) + half) % (2 * half) - half)


def _operator(integer: str | None, floating: str | None, neutral: int | None = None) -> Callable[..., Number]:
    def apply(self: Number, other: Any) -> Number:
        if not isinstance(other, Number | int | float):
            return NotImplemented
        if not self.is_float and isinstance(other, int) and other == neutral:
            return self
        left, right = self.unify(other)
        if left.type == integer_type(1) and integer in ("addi", "subi"):  # Conditions count as 0 and 1.
            left, right = left.cast(index_type()), right.cast(index_type())
        if left.type == integer_type(1) and integer in ("minsi", "maxsi"):
            return left & right if integer == "minsi" else left | right
        if integer is None and not (left.is_float or left.is_vector):
            left, right = left.cast(ir.F32Type.get()), right.cast(ir.F32Type.get())
        if (name := floating if left.is_float else integer) is None:
            raise ArgumentError(f"this operator does not take values of the type {left.type}")
        return build(f"arith.{name}", left.type, left, right)

    return apply


def _forms(function: Callable[[Any, Any], Any], method: Callable[..., Number]) -> tuple[Callable[..., Number], ...]:
    """The plain and the reflected form of the operator `function`, which `method` builds."""

    def offer(number: Number, left: Any, right: Any) -> Number | None:
        if (taker := scalar_operators.get(None)) is None or number.is_vector:
            return None
        is_scalar = isinstance(right, int | float) or (isinstance(right, Number) and not right.is_vector)
        return taker(function, left, right) if is_scalar else None

    def plain(self: Number, other: Any) -> Number:
        return method(self, other) if (result := offer(self, self, other)) is None else result

    def reflected(self: Number, other: Any) -> Number:
        if not isinstance(other, int | float):
            return NotImplemented
        if (result := offer(self, other, self)) is not None:
            return result
        return method(self, other) if function in (operator.add, operator.mul) else method(*self.unify(other)[::-1])

    return plain, reflected


def _comparison(integer: str, floating: str) -> Callable[..., Any]:
    def compare(self: Number, other: Any) -> Number:
        if not isinstance(other, Number | int | float):
            return NotImplemented
        left, right = self.unify(other)
        if left.is_float:
            return Number(arith.cmpf(arith.CmpFPredicate[floating], left.value, right.value))
        if left.type == integer_type(1):  # As a signed integer, true would be -1.
            left, right = left.cast(index_type()), right.cast(index_type())
        return Number(arith.cmpi(arith.CmpIPredicate[integer], left.value, right.value))

    return compare


class Number:
    """A scalar or a vector. Integers are signed, and `//` and `%` floor. Python numbers take the other side's type."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    @property
    def type(self) -> ir.Type:
        return self.value.type

    @property
    def dtype(self) -> DType:
        return dtype_of(self.type)

    @property
    def is_float(self) -> bool:
        return isinstance(element_type(self.type), ir.FloatType)

    @property
    def is_vector(self) -> bool:
        return isinstance(self.type, ir.VectorType)

    @property
    def length(self) -> int:
        return length_of(self.type)

    def like(self, other: Number | float) -> Number:
        """`other`, in this one's type if it is a Python number."""
        return other if isinstance(other, Number) else constant(other, self.type)

    def unify(self, other: Number | float) -> tuple[Number, Number]:
        """Both, in one type: scalars are promoted, and a scalar is repeated to match a vector."""
        left = self
        if not (self.is_vector or self.is_float):
            if isinstance(other, float):
                left = self.cast(ir.F32Type.get())
            elif type(other) is int and other not in (0, 1) and self.type == integer_type(1):
                left = self.cast(index_type())
            elif isinstance(other, int) and abs(other) >= 2**31 and self.type == index_type():
                left = self.cast(integer_type(64)) if KernelFunction.current().index_bits == 32 else self
        right = left.like(other)
        if left.type != right.type and not (left.is_vector or right.is_vector):
            common = _promoted(left.type, right.type)
            left, right = left.cast(common), right.cast(common)
        if left.is_vector != right.is_vector:
            left, right = (left, right.splat(left.length)) if left.is_vector else (left.splat(right.length), right)
        if left.type != right.type:
            raise ArgumentError(f"cannot combine values of the types {left.type} and {right.type}")
        return left, right

    __add__, __radd__ = _forms(operator.add, _operator("addi", "addf", 0))
    __mul__, __rmul__ = _forms(operator.mul, _operator("muli", "mulf", 1))
    __and__ = __rand__ = _operator("andi", None)
    __or__ = __ror__ = _operator("ori", None, 0)
    __xor__ = __rxor__ = _operator("xori", None, 0)
    __sub__, __rsub__ = _forms(operator.sub, _operator("subi", "subf", 0))
    __truediv__, __rtruediv__ = _forms(operator.truediv, _operator(None, "divf"))
    __lshift__, __rlshift__ = _forms(operator.lshift, _operator("shli", None, 0))
    __rshift__, __rrshift__ = _forms(operator.rshift, _operator("shrsi", None, 0))
    shift_right_unsigned = _operator("shrui", None, 0)
    divide_unsigned = _operator("divui", None, 1)
    remainder_unsigned = _operator("remui", None)
    minimum = _operator("minsi", "minimumf")
    maximum = _operator("maxsi", "maximumf")
    minimum_number = _operator("minsi", "minnumf")
    maximum_number = _operator("maxsi", "maxnumf")
    __lt__, __le__ = _comparison("slt", "OLT"), _comparison("sle", "OLE")
    __gt__, __ge__ = _comparison("sgt", "OGT"), _comparison("sge", "OGE")
    __eq__, __ne__ = _comparison("eq", "OEQ"), _comparison("ne", "UNE")
    __hash__ = None  # type: ignore[assignment]

    def _floor_divide(self, other: Any) -> Number:
        if not isinstance(other, Number | int):
            return NotImplemented
        left, right = self._divided_by(other)
        if left.is_natural and right.is_natural:
            return left.divide_unsigned(other)
        quotient = build("arith.divsi", left.type, left, right)
        return select((quotient * right != left) & ((left ^ right) < 0), quotient - 1, quotient)

    def _modulo(self, other: Any) -> Number:
        if not isinstance(other, Number | int):
            return NotImplemented
        left, right = self._divided_by(other)
        if left.is_natural and right.is_natural:
            return left.remainder_unsigned(right)
        rest = build("arith.remsi", left.type, left, right)
        return select((rest != 0) & ((rest ^ right) < 0), rest + right, rest)

    def _divided_by(self, other: Number | int) -> tuple[Number, Number]:
        if self.is_float or (isinstance(other, int) and other == 0):
            raise ArgumentError("// and % take integers, and no divisor of 0")
        return self.unify(other)

    __floordiv__, __rfloordiv__ = _forms(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _forms(operator.mod, _modulo)

    def __pos__(self) -> Number:
        return self

    def __neg__(self) -> Number:
        return build("arith.negf", self.type, self) if self.is_float else 0 - self

    def __abs__(self) -> Number:
        if self.is_float:
            return build("math.absf", self.type, self)
        return self if element_type(self.type) == integer_type(1) else self.maximum(-self)

    def __invert__(self) -> Number:
        return self ^ self.like(-1)

    def __bool__(self) -> NoReturn:
        raise ArgumentError("this value is known only when the kernel runs, so Python cannot branch or count on it")

    __index__ = __bool__

    @property
    def is_natural(self) -> bool:
        """Whether it is known to be no less than 0."""
        return facts_of(self.value).low >= 0

    @property
    def constant(self) -> float | None:
        return constant_of(self.value)

    def as_index(self) -> Index:
        """For the builders of transform maps."""
        if self.is_float or self.is_vector:
            raise ArgumentError(f"expected an integer as an index or size, not {self!r}")
        return lift_as_polynomial(self.cast(index_type()).value)

    def cast(self, element: ir.Type, *, unsigned: bool = False) -> Number:
        """The same number in another type. With `unsigned`, the integer side has no sign; an i1 never has one."""
        source, result = element_type(self.type), with_element(self.type, element)
        sign = "u" if unsigned or source == integer_type(1) else "s"
        if source == element:
            return self
        if index_type() in (source, element):
            if self.is_float or isinstance(element, ir.FloatType):
                return self.cast(integer_type(64)).cast(element)
            return build("arith.index_castui" if sign == "u" else "arith.index_cast", result, self)
        match self.is_float, isinstance(element, ir.FloatType):
            case True, True if source.width == element.width:
                return self.cast(ir.F32Type.get()).cast(element)
            case True, True:
                return build("arith.extf" if source.width < element.width else "arith.truncf", result, self)
            case True, False:
                return build(f"arith.fpto{sign}i", result, self)
            case False, True:
                return build(f"arith.{sign}itofp", result, self)
        return build(f"arith.ext{sign}i" if source.width < element.width else "arith.trunci", result, self)

    def bitcast(self, element: ir.Type) -> Number:
        """The same bits. A vector's length changes with the width of its elements."""
        source = element_type(self.type)
        if source == element:
            return self
        if source.width == element.width:
            return build("arith.bitcast", with_element(self.type, element), self)
        return build("vector.bitcast", vector_type(self.length * source.width // element.width, element), self)

    def splat(self, length: int) -> Number:
        return build("vector.broadcast", vector_type(length, self.type), self)

    def element(self, position: int) -> Number:
        return Number(vector.extract(self.value, [], [position]))

    def elements(self) -> list[Number]:
        return [self.element(position) for position in range(self.length)]

    def slice(self, start: int, length: int) -> Number:
        if length == self.length:
            return self
        result = vector_type(length, element_type(self.type))
        return Number(vector.extract_strided_slice(result, self.value, [start], [length], [1]))

    def pick(self, positions: Sequence[int]) -> Number:
        """A vector of the elements at these positions."""
        if list(positions) == list(range(positions[0], positions[0] + len(positions))):
            return self.slice(positions[0], len(positions))
        return Number(vector.shuffle(self.value, self.value, list(positions)))

    def __repr__(self) -> str:
        return f"<run-time {self.type}>"


def _promoted(first: ir.Type, second: ir.Type) -> ir.Type:
    """A float beats an integer, and the wider beats the narrower. An index is between i32 and i64."""

    def rank(type_: ir.Type) -> tuple[bool, int]:
        return isinstance(type_, ir.FloatType), 48 if type_ == index_type() else type_.width

    return ir.F32Type.get() if rank(first) == rank(second) else max(first, second, key=rank)


def select(condition: Number, if_true: Number | float, if_false: Number | float) -> Number:
    """At least one of the two choices must be a `Number`."""
    if isinstance(if_true, Number):
        first, second = if_true.unify(if_false)
    else:
        assert isinstance(if_false, Number)
        second, first = if_false.unify(if_true)
    if condition.is_vector and not first.is_vector:
        first, second = first.splat(condition.length), second.splat(condition.length)
    return build("arith.select", first.type, condition, first, second)


def fma(a: Number, b: Number | float, c: Number | float) -> Number:
    """`a * b + c`, rounded once."""
    if not a.is_float:
        return a * b + c
    a, b = a.unify(b)
    a, c = a.unify(c)
    return build("vector.fma" if a.is_vector else "llvm.intr.fma", a.type, a, a.unify(b)[1], c)


def from_elements(elements: Sequence[Number]) -> Number:
    return build("vector.from_elements", vector_type(len(elements), elements[0].type), *elements)


def concatenate(parts: Sequence[Number]) -> Number:
    """One vector from several."""
    if len(parts) == 1:
        return parts[0]
    if all(part.length == 1 for part in parts):
        return from_elements([part.element(0) for part in parts])
    halves = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    if halves[0].length != halves[1].length:  # MLIR would lower this shuffle element by element anyway.
        return from_elements(halves[0].elements() + halves[1].elements())
    return Number(vector.shuffle(halves[0].value, halves[1].value, list(range(2 * halves[0].length))))
