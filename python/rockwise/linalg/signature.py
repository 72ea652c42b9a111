"""Works out which dynamic sizes of a function's arguments are equal, and what else its ops ask of them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from mlir import ir

from rockwise.base.errors import CompileError
from rockwise.base.symbolic import Size, Symbolic, assuming, symbol, taken_apart
from rockwise.fusion.host_numbers import formula_of
from rockwise.fusion.parameters import ArrayParameter, ScalarParameter
from rockwise.fusion.requirements import Requirement, nearest_sizes
from rockwise.graph import nodes
from rockwise.graph.graph import Graph
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import body_of, fail
from rockwise.linalg.importer import import_function, name_of
from rockwise.linalg.scope import Condition, Scope
from rockwise.linalg.types import declared_shape, dtype_of, is_tensor
from rockwise.targets.archs import Arch

_TYPICAL_SIZE = 4096

_Parameter = ArrayParameter | ScalarParameter


class Signature(NamedTuple):
    parameters: Sequence[_Parameter]
    requirements: Sequence[Requirement]


def signature_of(function: ir.Operation, arch: Arch) -> Signature:
    """It imports the function until that teaches nothing new. So it raises for whatever cannot be imported."""
    parameters = [_parameter(name_of(x), x.type) for x in body_of(function).arguments]
    examples, requirements = _typical_sizes(parameters), list[Requirement]()
    while True:
        scope, error = Scope(arch), None
        try:
            _import_with_symbols(scope, function, parameters, examples)
        except CompileError as raised:  # The examples may be at fault, as when they make a size negative.
            error = raised
        if equal := _equal_sizes(scope.conditions, examples):
            parameters = [_renamed(x, equal) for x in parameters]
            examples, requirements = _typical_sizes(parameters), []
            continue
        asked = (Requirement(formula_of(x.left), formula_of(x.right), x.is_equality) for x in scope.conditions)
        requirements = list(dict.fromkeys([*requirements, *asked]))
        if (found := nearest_sizes(requirements, _typical_sizes(parameters))) is None:
            listed = ", ".join(x.formula for x in requirements)
            fail(function, f"cannot be imported: no sizes were found that meet all of {listed}")
        if found == examples:
            if error is not None:
                raise error
            return Signature(parameters, requirements)
        examples = found


def _parameter(name: str, type_: ir.Type) -> _Parameter:
    if not is_tensor(type_):
        return ScalarParameter(name, 1.0 if dtype_of(type_).is_float else 1)
    shape = [f"{name}_size{axis}" if size is None else size for axis, size in enumerate(declared_shape(type_))]
    return ArrayParameter(name, dtype_of(type_), tuple(shape))


def _typical_sizes(parameters: Sequence[_Parameter]) -> dict[str, int]:
    shapes = [x.shape for x in parameters if isinstance(x, ArrayParameter)]
    return {size: _TYPICAL_SIZE for shape in shapes for size in shape if isinstance(size, str)}


def _import_with_symbols(
    scope: Scope, function: ir.Operation, parameters: Sequence[_Parameter], examples: Mapping[str, int]
) -> None:
    def argument(position: int, parameter: _Parameter) -> Tensor | float:
        if isinstance(parameter, ScalarParameter):
            return parameter.example
        shape = [symbol(size, least=0) if isinstance(size, str) else size for size in parameter.shape]
        return Tensor(nodes.argument(position, shape, parameter.dtype, None), is_input=True)

    with Graph().being_traced(), assuming(examples):
        import_function(scope, function, [argument(*pair) for pair in enumerate(parameters)])


def _equal_sizes(conditions: Sequence[Condition], names: Container[str]) -> dict[str, int | str]:
    """What each name gives way to: a number, or the name of an earlier argument's size."""
    equal: dict[str, int | str] = {}

    def root(size: int | str) -> int | str:
        while isinstance(size, str) and size in equal:
            size = equal[size]
        return size

    for left, right in ((_spelling(x.left, names), _spelling(x.right, names)) for x in conditions if x.is_equality):
        if left is not None and right is not None and root(left) != root(right):
            first, second = sorted((root(left), root(right)), key=lambda x: (isinstance(x, str), len(str(x)), x))
            if isinstance(second, str) and not (isinstance(first, int) and first < 0):
                equal[second] = first  # Of two numbers, the next import reports the op that joins them.
    return {name: root(name) for name in equal}


def _spelling(size: Size, names: Container[str]) -> int | str | None:
    if type(size) is not Symbolic:
        return size
    return name if isinstance(name := taken_apart(size), str) and name in names else None


def _renamed(parameter: _Parameter, equal: Mapping[str, int | str]) -> _Parameter:
    if isinstance(parameter, ScalarParameter):
        return parameter
    return parameter._replace(shape=tuple(equal.get(x, x) if isinstance(x, str) else x for x in parameter.shape))
