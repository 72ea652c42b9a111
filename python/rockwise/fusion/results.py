"""What a traced function returned, and what it did to the containers that it was passed, as steps to repeat."""

from __future__ import annotations

import copy
import gc
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from rockwise.errors import ArgumentError, UnsupportedError
from rockwise.fusion.arguments import Arguments, contents_of, immutable_container, set_contents
from rockwise.fusion.graph import Graph
from rockwise.fusion.scalars import Scalar
from rockwise.fusion.tensor import Tensor


class _Call(NamedTuple):
    arguments: Arguments
    outputs: Sequence[Any]
    numbers: Sequence[Any]


_Maker: TypeAlias = Callable[[_Call], Any]


def _taking(path: str, position: int) -> _Maker:
    sequence_of = operator.attrgetter(path)
    return lambda call: sequence_of(call)[position]


class Results:
    """It is made after the function has run, and adds the graph's outputs."""

    def __init__(self, returned: Any, changes: Sequence[tuple[int, Any, Any]], maker: Makers) -> None:
        self._is_one_output = type(returned) is Tensor and not returned._storage.is_updated and not changes
        self._returned = maker.of(returned)
        self._changes = [(place, maker.of(keys), maker.of_stored(items)) for place, keys, items in changes]

    def make(self, arguments: Arguments, outputs: Sequence[Any], numbers: Sequence[Any]) -> Any:
        if self._is_one_output:
            return outputs[0]
        call = _Call(arguments, outputs, numbers)
        for place, keys, items in self._changes:
            set_contents(arguments.containers[place], keys(call), items(call))
        return self._returned(call)


class Makers:
    """Turns a value of the trace into a function that makes the same value for any call."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], containers: Sequence[Any], arguments: Arguments) -> None:
        self._graph, self._inputs = graph, {id(tensor): place for place, tensor in enumerate(inputs)}
        self._passed = {id(x): _taking("arguments.containers", place) for place, x in enumerate(containers)}
        self._passed |= {id(x): _taking("arguments.constants", place) for place, x in enumerate(arguments.constants)}
        self._containers, self._before = containers, list(map(contents_of, containers))
        self._outputs: dict[int, _Maker] = {}
        self._is_storing = False

    def changes(self) -> list[tuple[int, Any, Any]]:
        """The place, the keys and the items of each container whose contents are not what they were."""
        after = map(contents_of, self._containers)
        return [
            (place, *new)
            for place, (old, new) in enumerate(zip(self._before, after, strict=True))
            if [list(map(id, part)) for part in old] != [list(map(id, part)) for part in new]
        ]

    def of_stored(self, items: Any) -> _Maker:
        """A container holds the very arrays that were put in it, while each returned array is a new one."""
        self._is_storing = True
        return self.of(items)

    def of(self, value: Any) -> _Maker:
        kind = type(value)
        if id(value) in self._passed:
            return self._passed[id(value)]
        if kind is Tensor:
            return self._of_tensor(value)
        if kind is Scalar:
            return _taking("numbers", value._checked()._slot)
        if hasattr(kind, "__dlpack__"):
            raise ArgumentError("a fused function returns an array that it was not passed")
        if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            items = list(map(self.of, value))
            return lambda call: immutable_container(kind, [item(call) for item in items])
        if kind is dict:
            pairs = [(self.of(key), self.of(item)) for key, item in value.items()]
            return lambda call: {key(call): item(call) for key, item in pairs}
        return self._of_object(value) if _holds_a_traced_value(value) else lambda call: value

    def _of_tensor(self, tensor: Tensor) -> _Maker:
        if id(tensor) in self._inputs and (self._is_storing or tensor._storage.is_updated):
            return _taking("arguments.arrays", self._inputs[id(tensor)])
        if not (self._is_storing and id(tensor) in self._outputs):
            self._outputs[id(tensor)] = _taking("outputs", len(self._graph.outputs))
            self._graph.outputs.append(tensor.node)
        return self._outputs[id(tensor)]

    def _of_object(self, value: Any) -> _Maker:
        """Any class that can be copied can be built again from other parts."""
        try:
            build, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
        except TypeError:
            raise UnsupportedError(
                f"a fused function cannot return a {type(value).__name__} that holds traced values; return a list"
            ) from None
        parts = self.of((arguments, state, list(items or ()), list(pairs or ())))

        def make(call: _Call) -> Any:
            arguments, state, items, pairs = parts(call)
            return copy.copy(_Reduced((build, arguments, state, iter(items), iter(pairs))))

        return make


class _Reduced:
    """A copy of it is the object that its parts describe."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._parts = parts

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._parts


def _holds_a_traced_value(value: Any) -> bool:
    pending, seen = [value], set[int]()
    while pending:
        if (kind := type(each := pending.pop())) in (Tensor, Scalar):
            return True
        if id(each) not in seen and not issubclass(kind, type | ModuleType):
            seen.add(id(each))
            pending += (each.__closure__, each.__defaults__) if kind is FunctionType else gc.get_referents(each)
    return False
