"""Lets a score or mask function of a direct call use the arrays that it captures.

Such a function is traced at every call, with a stand-in for each array that its code can name. What it did is then an
argument like any other, so a new lambda finds the program of an equal one, and no Python state can go stale.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from rockwise.api.arguments import immutable_container
from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import Error, UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, reachable
from rockwise.graph.primitives import INPUT
from rockwise.graph.tensor import Tensor
from rockwise.lang.locations import naming_the_line
from rockwise.ops.attention.score_functions import called, stand_ins
from rockwise.python_state.names import OPAQUE_PACKAGES, is_library, mentions_in, package_of
from rockwise.python_state.walk import MODULE_STORES
from rockwise.runtime.memory import row_major_strides

_MOST_DEPTH = 12


class _Nodes:
    """Each with the places of its inputs. The function's arguments come first, and then the arrays."""

    def __init__(self, leaves: list[Node], result: Node) -> None:
        order = [*leaves, *(x for x in reachable([result]) if x not in leaves)]
        place = {node: number for number, node in enumerate(order)}
        self.result = place[result]
        self.others = tuple(
            (x.op, tuple(place[y] for y in x.inputs), x.shape, x.dtype, x.attrs) for x in order[len(leaves) :]
        )

    def __hash__(self) -> int:
        return hash(self.others)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Nodes) and (self.result, self.others) == (other.result, other.others)


class Replay(NamedTuple):
    nodes: _Nodes
    arrays: tuple[Any, ...]

    def __call__(self, *arguments: Tensor) -> Tensor:
        made = [x.node if x.dtype.is_float else nodes.convert(x.node, dtypes.i32) for x in arguments]
        made += [x.node for x in self.arrays]
        for op, inputs, shape, dtype, attrs in self.nodes.others:
            made.append(nodes.add(op, [made[x] for x in inputs], shape, dtype, attrs))
        return Tensor(made[self.nodes.result])


def traced_with_its_arrays(function: Callable[..., Any], *, takes_a_score: bool) -> Replay:
    with (graph := Graph()).being_traced(), naming_the_line():
        arguments, substitution = stand_ins(*[dtypes.f32] * takes_a_score, *[dtypes.i32] * 4), _Substitution()
        result = called(substitution.of(function, frozenset(), 0), arguments)
    if graph.updates:
        raise UnsupportedError("a score or mask function cannot update an array")
    used = [x for x in reachable([result]) if x.op is INPUT]
    return Replay(_Nodes([*arguments, *used], result), tuple(substitution.arrays[x.attrs.position] for x in used))


class _Substitution:
    """Makes copies of the functions, containers and objects that lead to arrays. Nothing of the caller's is changed."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._known: dict[tuple[int, frozenset[str]], tuple[Any, Any]] = {}

    def of(self, value: Any, names: frozenset[str], depth: int) -> Any:
        """`names` are the attributes that the code mentions."""
        is_array = hasattr(type(value), "__dlpack__")
        if (key := (id(value), frozenset[str]() if is_array else names)) not in self._known and depth < _MOST_DEPTH:
            self._known[key] = value, value  # It ends a cycle, and keeps the id in use.
            self._known[key] = value, self._stand_in(value) if is_array else self._copy(value, names, depth + 1)
        return self._known.get(key, (value, value))[1]

    def _stand_in(self, array: Any) -> Any:
        try:
            dtype, shape = as_dtype(array.dtype), tuple(array.shape)
        except Error:  # It is in reach, but the function need not use it.
            return array
        self.arrays.append(array)
        return Tensor(nodes.argument(len(self.arrays) - 1, shape, dtype, row_major_strides(shape)), is_input=True)

    def _copy(self, value: Any, names: frozenset[str], depth: int) -> Any:
        def each(*values: Any) -> list[Any]:
            return [self.of(x, names, depth) for x in values]

        if type(value) is FunctionType:
            return self._function(value, names, depth)
        if type(value) is MethodType:
            names |= _attributes_of(value.__func__)
            return MethodType(*each(value.__func__, value.__self__))
        if type(value) is functools.partial:
            names |= _attributes_of(value.func)
            function, positional, named = each(value.func, value.args, value.keywords)
            return functools.partial(function, *positional, **named)
        if type(value) is dict:
            return dict(zip(value, each(*value.values()), strict=True))
        if isinstance(value, tuple | list):
            items = each(*value)
            return value if all(map(operator.is_, items, value)) else immutable_container(type(value), items)
        return self._object(value, names, depth)

    def _function(self, function: FunctionType, names: frozenset[str], depth: int) -> FunctionType:
        module = function.__globals__.get("__name__")
        if package_of(module) in OPAQUE_PACKAGES or (is_library(module) and not function.__closure__):
            return function
        mentions, cells, names = mentions_in(function.__code__), [], names | _attributes_of(function)
        for cell in function.__closure__ or ():
            is_empty = cell == CellType()
            cells.append(cell if is_empty else CellType(self.of(cell.cell_contents, names, depth)))
        named = {x: function.__globals__[x] for x in sorted(mentions.globals & function.__globals__.keys())}
        named, defaults, keywords = (
            self.of(x, names, depth) for x in (named, function.__defaults__, function.__kwdefaults__)
        )
        made = FunctionType(function.__code__, function.__globals__ | named, function.__name__, defaults, tuple(cells))
        made.__kwdefaults__ = keywords
        return made

    def _object(self, value: Any, names: frozenset[str], depth: int) -> Any:
        is_module = isinstance(value, ModuleType)
        if isinstance(value, type) or not hasattr(value, "__dict__") or (is_module and is_library(value.__name__)):
            return value
        if package_of(type(value).__module__) in OPAQUE_PACKAGES:
            return value
        # Its own methods may name more. A PyTorch module keeps its tensors in dicts.
        names |= {"__call__", "forward"}
        while (more := names.union(*(_attributes_of(getattr(type(value), x, None)) for x in names))) != names:
            names = more
        own = vars(value) | {x: y for store in MODULE_STORES for x, y in vars(value).get(store, {}).items()}
        changed = {x: new for x in sorted(names & own.keys()) if (new := self.of(own[x], names, depth)) is not own[x]}
        if not changed:
            return value
        made = ModuleType(value.__name__) if is_module else copy.copy(value)
        vars(made).update(vars(value) | changed)
        return made


def _attributes_of(function: Any) -> frozenset[str]:
    is_the_users = type(function) is FunctionType and not is_library(function.__module__)
    return mentions_in(function.__code__).attributes if is_the_users else frozenset()
