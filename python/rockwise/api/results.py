"""What a traced function returned, and what it did to the containers that it was passed, as steps to repeat."""

from __future__ import annotations

import collections
import copy
import functools
import gc
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from rockwise.api.arguments import Arguments, contents_of, immutable_container, set_contents
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.graph.graph import Graph
from rockwise.graph.scalars import Scalar
from rockwise.graph.tensor import Tensor
from rockwise.python_state.reads import is_compared_by_identity

_MUTABLE = (set, dict, list, collections.deque, SimpleNamespace)  # Each call gets one of its own.


class _Call(NamedTuple):
    arguments: Arguments
    outputs: Sequence[Any]
    numbers: Sequence[Any]


_Maker: TypeAlias = Callable[[_Call], Any]


def _taking(path: str, position: int) -> _Maker:
    sequence_of = operator.attrgetter(path)
    return lambda call: sequence_of(call)[position]


class Results(NamedTuple):
    returned: _Maker | None  # None for one new array.
    changes: list[tuple[int, _Maker, _Maker]]  # The place, the keys and the items of each container that changes.

    def make(self, arguments: Arguments, outputs: Sequence[Any], numbers: Sequence[Any]) -> Any:
        if self.returned is None:
            return outputs[0]
        call = _Call(arguments, outputs, numbers)
        for place, keys, items in self.changes:
            set_contents(arguments.containers[place], keys(call), items(call))
        return self.returned(call)


class Makers:
    """Turns each value of the trace into a function that makes the same value for any call.

    It is made before the function runs. `captured` names, by their ids, the objects that the function may reach.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        containers: Sequence[Any],
        arguments: Arguments,
        captured: Mapping[int, str],
    ) -> None:
        self._graph, self._inputs = graph, {id(tensor): place for place, tensor in enumerate(inputs)}
        self._passed = {id(x): _taking("arguments.containers", place) for place, x in enumerate(containers)}
        self._passed |= {id(x): _taking("arguments.constants", place) for place, x in enumerate(arguments.constants)}
        self._containers, self._before = containers, list(map(contents_of, containers))
        self._captured, self._other_names = captured, [captured.get(id(x)) for x in arguments.containers]
        self._outputs: dict[int, _Maker] = {}

    def results(self, returned: Any) -> Results:
        """It adds the graph's outputs."""
        maker, changes = self._of(returned, is_stored=False), []
        for place, (old, new) in enumerate(zip(self._before, map(contents_of, self._containers), strict=True)):
            if [list(map(id, part)) for part in old] == [list(map(id, part)) for part in new]:
                continue
            if name := self._other_names[place]:
                raise UnsupportedError(f"this fused function changes an argument that it may also read as {name}")
            changes.append((place, self._of(new[0], is_stored=True), self._of(new[1], is_stored=True)))
        is_one_array = type(returned) is Tensor and not returned._storage.is_updated and not changes
        return Results(None if is_one_array else maker, changes)

    def _of(self, value: Any, *, is_stored: bool) -> _Maker:
        """A container holds the very arrays that were stored in it, while each returned array is a new one."""
        kind, of = type(value), functools.partial(self._of, is_stored=is_stored)
        if id(value) in self._passed:
            return self._passed[id(value)]
        if kind is Tensor:
            return self._of_tensor(value, is_stored)
        if kind is Scalar:
            return _taking("numbers", value._checked()._slot)
        if hasattr(kind, "__dlpack__"):
            raise ArgumentError("a fused function returns an array that it was not passed")
        if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            items = list(map(of, value))
            return lambda call: immutable_container(kind, [item(call) for item in items])
        if kind is dict:
            pairs = [(of(key), of(item)) for key, item in value.items()]
            return lambda call: {key(call): item(call) for key, item in pairs}
        if id(value) in self._captured and kind.__weakrefoffset__ and is_compared_by_identity(value):
            reference = weakref.ref(value)  # The check of the state finds it alive.
            return lambda call: reference()
        is_a_record = issubclass(kind, _MUTABLE) or hasattr(kind, "__dataclass_fields__")
        return _of_object(value, of) if is_a_record or _holds_a_traced_value(value) else lambda call: value

    def _of_tensor(self, tensor: Tensor, is_stored: bool) -> _Maker:
        if id(tensor) in self._inputs and (is_stored or tensor._storage.is_updated):
            return _taking("arguments.arrays", self._inputs[id(tensor)])
        if not (is_stored and id(tensor) in self._outputs):
            self._outputs[id(tensor)] = _taking("outputs", len(self._graph.outputs))
            self._graph.outputs.append(tensor.node)
        return self._outputs[id(tensor)]


def _of_object(value: Any, maker_of: Callable[[Any], _Maker]) -> _Maker:
    """Any class that can be copied can be built again from other parts."""
    try:
        build, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
    except TypeError:
        raise UnsupportedError(
            f"a fused function cannot return a {type(value).__name__} that holds traced values; return a list"
        ) from None
    parts = maker_of((arguments, state, list(items or ()), list(pairs or ())))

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
