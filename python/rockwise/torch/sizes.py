"""PyTorch's symbolic sizes as ours, and where a call's inputs give their values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Values, applied, maximum, minimum, symbol
from rockwise.torch.examples import hint, value_of

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_VARIED_ALONE = 4
_OPERATIONS: dict[Any, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    **dict.fromkeys((functions.Mod, functions.PythonMod), operator.mod),
    **dict.fromkeys((functions.Max, sympy.Max), maximum),
    **dict.fromkeys((functions.Min, sympy.Min), minimum),
}


class _Symbol(NamedTuple):
    name: str
    position: int  # Of the input that gives it.
    read: Callable[[Any], int]
    example: int
    least: int | None
    most: float


class Sizes:
    def __init__(self, placeholders: Sequence[Any]) -> None:
        self._symbols: dict[Any, _Symbol] = {}
        for position, value in enumerate(map(value_of, placeholders)):
            for number, read in _numbers_in(value):
                if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol and number.node.hint is not None:
                    bounds = number.node.shape_env.bound_sympy(expression := number.node.expr)
                    least, most = (int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))
                    found = _Symbol(
                        str(expression), position, read, hint(number), least, math.inf if most is None else most
                    )
                    self._symbols.setdefault(expression, found)
        self.names = [each.name for each in self._symbols.values()]
        self.examples = {each.name: each.example for each in self._symbols.values()}
        self._converted = functools.cache(self._convert)

    def read(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple([each.read(inputs[each.position]) for each in self._symbols.values()])

    def knows(self, number: Any) -> bool:
        return isinstance(number, SYMBOLIC_TYPES) and number.node.expr.free_symbols <= self._symbols.keys()

    def of(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC_TYPES):
            return number
        if not self.knows(number):
            raise UnsupportedError("a size or a number in it depends on data")
        return self._converted(number.node.expr, number.node.pytype)

    def all_of(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self.of, numbers))

    def others(self, values: Values) -> Iterator[dict[str, int]]:
        """Samples of what later calls may bring: all the sizes scaled together, and each alone. Some are odd."""
        symbols = list(self._symbols.values())
        for varied in [symbols, *([each] for each in symbols[:_MOST_VARIED_ALONE] if len(symbols) > 1)]:
            for size in (x + is_odd for x in (1 << power for power in range(1, 17)) for is_odd in (0, -1)):
                scale = size / max(1, *(abs(values[each.name]) for each in varied))
                scaled = {x.name: min(max(round(values[x.name] * scale), x.least or 2), x.most) for x in varied}
                yield {name: values[name] for name in self.names} | scaled  # type: ignore[misc]

    def _convert(self, expression: Any, kind: type) -> Any:
        if not expression.free_symbols:
            return kind(expression)
        if expression in self._symbols:
            return symbol(self._symbols[expression].name, self._symbols[expression].least)
        if kind is int and expression.func in _OPERATIONS and all(x.is_integer for x in expression.args):
            return functools.reduce(_OPERATIONS[expression.func], (self._converted(x, int) for x in expression.args))
        if kind is int and expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return math.prod([self._converted(expression.base, int)] * int(expression.exp))
        names = list(expression.free_symbols)

        def evaluate(*values: int) -> Any:
            return kind(sympy_interp(PythonReferenceAnalysis, dict(zip(names, values, strict=True)), expression))

        return applied(evaluate, *(self._converted(x, int) for x in names), gives_float=kind is float)


def _numbers_in(value: Any) -> Iterator[tuple[Any, Callable[[Any], int]]]:
    yield value, int
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        for axis in range(value.ndim):
            yield value.size(axis), operator.methodcaller("size", axis)
            yield value.stride(axis), operator.methodcaller("stride", axis)
