"""The annotations of a kernel's parameters, and the signature that they give for some constants and dtypes."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from rockwise.abi.description import Formula, Operand
from rockwise.abi.formulas import evaluate, names_in
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.lang.locations import kernel_frame
from rockwise.lang.views import checked_axis

_LIKE_A_DTYPE = re.compile(r"(b?fp?|b?float|u?int|tf|[iu])\d.*|e\dm\d.*", re.IGNORECASE)


class _Array:
    """Declares a kernel's parameter. A size is a number, a name, or a formula in names, such as "2 * n".

    The dtype may be a name with a capital first letter, such as "T", which takes its value from the call.
    The fast variant is for arrays that are contiguous along their last axis, or along `contiguous_axis`.
    """

    _role: ClassVar[Literal["input", "output", "inout"]]

    def __init__(self, dtype: Any, *shape: int | str, contiguous_axis: int | None = None) -> None:
        if not all(isinstance(size, str) or (type(size) is int and size >= 0) for size in shape):
            raise ArgumentError(f"each size is a number, a name or a formula, unlike in {shape}")
        try:
            self._dtype, self._is_generic = as_dtype(dtype).name, False
        except ArgumentError as error:
            if not (isinstance(dtype, str) and re.fullmatch(r"[A-Z]\w*", dtype)) or _LIKE_A_DTYPE.fullmatch(dtype):
                raise ArgumentError(f"{error}. A name such as 'T' takes its dtype from the call") from None
            self._dtype, self._is_generic = dtype, True
        self._shape = tuple(str(size).strip() for size in shape)
        self._size_names = {name for size in self._shape for name in names_in(size)}
        self._contiguous_axis = None if contiguous_axis is None else checked_axis(contiguous_axis, len(shape))

    def _operand(self, name: str) -> Operand:
        return Operand(name, self._dtype, self._shape, self._role, self._contiguous_axis)


class Input(_Array):
    """An array that the kernel only reads."""

    _role = "input"


class Output(_Array):
    """An array that the kernel writes. A call allocates it, unless it is passed."""

    _role = "output"


class InOut(_Array):
    """An array that the kernel updates in place."""

    _role = "inout"


class Constant:
    """Annotates a parameter that is a Python value at compile time. A call passes it by keyword."""


class Origin(NamedTuple):
    """Where a call shows the value of a dtype's name, or of a constant that is a size."""

    name: str
    operand: Operand
    position: int  # Among the inputs, and then the outputs.
    axis: int | None  # None for the dtype.


class Parameters:
    """Those of a kernel's function. The `operands` may still name constants and dtypes."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.place = place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        self._python_signature, annotations = inspect.signature(function), _annotations_of(function, place)
        self.constants = [x for x in self._python_signature.parameters if annotations.get(x) is Constant]
        self.defaults: dict[str, Any] = {}
        operands = []
        for name, parameter in self._python_signature.parameters.items():
            declared, kinds = annotations.get(name), (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            if parameter.kind not in kinds + (parameter.KEYWORD_ONLY,) * (declared is Constant) or not name.isascii():
                raise ArgumentError(f"{place}: '{name}' must be a plain positional parameter with an ASCII name")
            if declared is Constant:
                if name == "out":
                    raise ArgumentError(f"{place}: a constant cannot be named 'out', which passes a call's outputs")
                self.defaults |= {} if parameter.default is parameter.empty else {name: parameter.default}
            elif parameter.default is not parameter.empty:
                raise ArgumentError(f"{place}: '{name}' cannot have a default, unless it is an rl.Constant")
            elif isinstance(declared, _Array):
                operands.append(declared._operand(name))
            elif declared in (int, float):
                operands.append(Operand(name, "i64" if declared is int else "f32", (), "scalar"))
            else:
                raise ArgumentError(
                    f"{place}: annotate '{name}', for example as rl.Input('f16', 'm', 'k'), float or rl.Constant"
                )
        self.operands = tuple(operands)
        self.passed = sorted(operands, key=lambda operand: operand.role == "output")
        arrays = [x for x in annotations.values() if isinstance(x, _Array)]
        self.dtypes = list(dict.fromkeys(x._dtype for x in arrays if x._is_generic))
        named = {name for x in arrays for name in x._size_names}
        self.in_signature = {*self.dtypes, *named.intersection(self.constants)}
        self.sizes = {size for operand in operands for size in operand.shape if size.isidentifier()} - self.in_signature
        for name in sorted(named.difference(self.constants)):
            if name not in self.sizes or name in annotations or name == "multiprocessors":
                raise ArgumentError(f"{place}: the size '{name}' must stand alone in some shape, and name nothing else")
        if taken := [x for x in self.dtypes if x in named or (x in annotations and x not in self.constants)]:
            raise ArgumentError(f"{place}: the dtype '{taken[0]}' must name nothing else, unless it is an rl.Constant")

    def origins(self, known: Mapping[str, Any]) -> list[Origin]:
        """Of the names that are not known. A constant with a default takes no size from a call."""
        found = []
        for position, operand in enumerate(self.passed):
            if operand.dtype in self.dtypes:
                found.append(Origin(operand.dtype, operand, position, None))
            sizes = [
                (axis, x) for axis, x in enumerate(operand.shape) if x in self.constants and x not in self.defaults
            ]
            found += [Origin(name, operand, position, axis) for axis, name in sizes]
        return [origin for origin in found if origin.name not in known]

    def signature(self, values: Mapping[str, Any]) -> tuple[Operand, ...]:
        def concrete(operand: Operand) -> Operand:
            shape = tuple(self.substituted(size, values) for size in operand.shape)
            if any(not names_in(size) and evaluate(size, {}) < 0 for size in set(shape) - set(operand.shape)):
                raise ArgumentError(f"{self.place}: {operand.name} would have the negative shape ({', '.join(shape)})")
            dtype = values[operand.dtype].name if operand.dtype in self.dtypes else operand.dtype
            return Operand(operand.name, dtype, shape, operand.role, operand.contiguous_axis)

        return tuple(map(concrete, self.operands))

    def substituted(self, formula: Formula, values: Mapping[str, Any], *, folds: bool = True) -> Formula:
        """With a number in place of each constant."""
        for name in (names := sorted(names_in(formula).intersection(self.constants))):
            if not isinstance(value := values[name], int):
                raise ArgumentError(
                    f"{self.place}: '{formula}' reads {name}, so that must be an integer, not {value!r}"
                )
            formula = re.sub(rf"\b{name}\b", str(int(value)) if value >= 0 else f"({value})", formula)
        return str(0 + evaluate(formula, {})) if names and folds and not names_in(formula) else formula

    def bound(self, arguments: Mapping[str, Any]) -> inspect.BoundArguments:
        return inspect.BoundArguments(self._python_signature, arguments)  # type: ignore[arg-type]


def _annotations_of(function: Callable[..., None], place: str) -> dict[str, Any]:
    # Postponed annotations may name variables of the function around the kernel, which its body does not use.
    scope = dict(kernel_frame().f_locals)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            scope[name] = cell.cell_contents
    try:
        return inspect.get_annotations(function, eval_str=True, locals=scope)
    except (NameError, ArgumentError) as error:
        raise ArgumentError(f"{place}: cannot evaluate the parameters' annotations: {error}") from None
