"""The numbers that a fused call computes in Python, for a kernel that runs with no Python.

Integers become formulas, which whoever launches the kernel evaluates. Formulas have no floats, so arithmetic on those
moves into the graph, where it is done in f64 as Python does it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rockwise.abi.description import Formula
from rockwise.abi.formulas import Term, folded, parse, text_of
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Symbolic, is_integer, symbol, taken_apart
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, working_dtype
from rockwise.graph.op import Kind
from rockwise.graph.opaque import RESULT
from rockwise.graph.primitives import SCALAR
from rockwise.graph.scalars import derive, value_among
from rockwise.graph.tensor import FUNCTIONS, Tensor

_COMPARISONS = {x: x.__name__ for x in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)}
_IN_FORMULAS: dict[Any, str] = _COMPARISONS | {
    x: x.__name__ for x in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max)
}
_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    **{x: x for x in (*_COMPARISONS, operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)},
    **{x: x for x in (operator.floordiv, operator.mod, operator.neg, operator.abs)},
    pow: operator.pow,
    bool: lambda x: x != 0,
    min: lambda a, b: FUNCTIONS["where"](b < a, b, a),
    max: lambda a, b: FUNCTIONS["where"](b > a, b, a),
}
_ON_INTEGERS: dict[Any, Callable[..., Any]] = {
    bool: lambda x: derive(operator.ne, x, 0),
    **dict.fromkeys((pow, operator.pow), lambda x, y: functools.reduce(operator.mul, [x] * y, 1)),
    operator.lshift: lambda x, y: x * 2 ** int(y),
    operator.rshift: lambda x, y: x // 2 ** int(y),
}


def formula_of(number: Any) -> Formula:
    """For an integer. The name of each symbol in it is a formula itself."""
    return text_of(_term(number))


def _term(number: Any) -> Term:
    if type(number) is not Symbolic:
        return int(number)
    if isinstance(parts := taken_apart(number), str):
        return parse(parts)
    if parts[0] not in _IN_FORMULAS or not all(map(is_integer, parts[1])):
        raise _needs_python(number)
    return folded(_IN_FORMULAS[parts[0]], *map(_term, parts[1]))


def _needs_python(number: Any) -> UnsupportedError:
    names = " and ".join(sorted(_symbols_in(number)))
    return UnsupportedError(
        f"only Python can compute what the function needs from {names}, so that must be fixed in a kernel; "
        "name a number in rw.fuse(..., static=...), and leave a size out of dynamic="
    )


def _symbols_in(number: Any) -> set[str]:
    if type(number) is not Symbolic:
        return set()
    return {parts} if isinstance(parts := taken_apart(number), str) else set().union(*map(_symbols_in, parts[1]))


def _expanded(number: Any) -> Any:
    """With only operators. Any other function of ours is run on the symbols, and its comparisons leave guards."""
    if type(number) is not Symbolic or isinstance(parts := taken_apart(number), str):
        return number
    function, operands = parts[0], list(map(_expanded, parts[1]))
    if is_integer(number) and function in (operator.add, operator.sub, operator.mul):
        return function(*operands)
    are_integers = is_integer(number) and all(is_integer(x) for x in operands if type(x) is Symbolic)
    if function in (_IN_FORMULAS if are_integers else _ON_TENSORS):
        return derive(function, *operands)
    if not all(is_integer(x) for x in operands if type(x) is Symbolic):
        raise _needs_python(number)
    try:
        return _ON_INTEGERS.get(function, function)(*operands)
    except (TypeError, UnsupportedError):
        raise _needs_python(number) from None


def _uses(graph: Graph) -> list[tuple[nodes.Literal, DType]]:
    found = []
    for node in graph.live_nodes():
        if node.op is SCALAR:
            found.append((node.attrs, working_dtype(node.dtype)))
        elif node.kind is Kind.OPAQUE and node.op is not RESULT:
            found += node.attrs.scalars
    return found


def needed_in_f64(graph: Graph, values: Sequence[Any]) -> set[str]:
    """The symbols that are not only used as they are, in f32. `values` has an expression for each slot."""
    numbers = [(value_among(values, literal.number), dtype) for literal, dtype in _uses(graph)]
    return set[str]().union(*(_symbols_in(x) for x, dtype in numbers if not (_name_of(x) and dtype is dtypes.f32)))


def _name_of(number: Any) -> str | None:
    return parts if type(number) is Symbolic and isinstance(parts := taken_apart(number), str) else None


class HostNumbers:
    """`floats` has the dtype in which each float parameter is passed."""

    def __init__(self, values: Sequence[Any], floats: Mapping[str, DType]) -> None:
        self._values, self._floats = values, floats

    def rewritten(self, graph: Graph) -> Graph:
        """Afterwards each scalar is a constant, an integer that has a formula, or a float parameter."""
        return graph.rewritten(self._replace)

    def word(self, number: Symbolic, dtype: DType) -> Any:
        """What a kernel is passed for one of those that is no constant."""
        if not dtype.is_float:
            return number
        if self._floats.get(name := _name_of(number) or "") is not dtype:
            raise _needs_python(number)
        return symbol(name)

    def _number(self, literal: nodes.Literal) -> Any:
        return _expanded(value_among(self._values, literal.number))

    def _replace(self, node: Node, copy: Node, _: object) -> Node:
        if node.op is SCALAR:
            return nodes.convert(self._node(self._number(node.attrs), node.dtype), node.dtype)
        if node.kind is Kind.OPAQUE and node.op is not RESULT:
            scalars = tuple((nodes.Literal.of(self._number(x)), dtype) for x, dtype in node.attrs.scalars)
            return nodes.add(node.op, copy.inputs, node.shape, node.dtype, node.attrs._replace(scalars=scalars))
        return copy

    def _node(self, number: Any, wanted: DType = dtypes.f64) -> Node:
        """It has the wanted dtype if that needs no conversion in the kernel."""
        if type(number) is not Symbolic:
            return _scalar(number, wanted)
        if isinstance(parts := taken_apart(number), str) and parts in self._floats:
            return _scalar(number, wanted if working_dtype(wanted) is self._floats[parts] else self._floats[parts])
        if isinstance(parts, str) or (not _symbols_in(number) & self._floats.keys() and is_integer(number)):
            return _scalar(number, dtypes.i64 if wanted.is_float else wanted)
        operands = [Tensor(nodes.convert(self._node(x), dtypes.f64)) for x in parts[1]]
        return _ON_TENSORS[parts[0]](*operands).node


def _scalar(number: Any, dtype: DType) -> Node:
    return nodes.add(SCALAR, [], (), dtype, nodes.Literal.of(number))
