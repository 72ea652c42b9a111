"""`@rw.fuse`.

A call first looks for a recipe, by its arrays' layouts. If it finds none, the function is traced with that call's
shapes, which is quick. The recipe's kernels take all sizes as arguments, so they are usually ones that exist.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.errors import ArgumentError, UnsupportedError
from rockwise.fusion import nodes
from rockwise.fusion.arguments import Arguments, map_nested
from rockwise.fusion.captured import captured_constants
from rockwise.fusion.explanation import Explanation
from rockwise.fusion.graph import Graph
from rockwise.fusion.recipe import Recipe
from rockwise.fusion.scalars import Scalar
from rockwise.fusion.tensor import Tensor
from rockwise.lang.locations import is_user_code, kernel_frame, naming_the_line, place_of
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.binding import check_same_place
from rockwise.runtime.memory import Layout
from rockwise.simulation import target_at
from rockwise.tuning import store

_MOST_RECIPES = 4096
_ARRAY_NAMES = [f"array argument {index}" for index in range(4096)]
_ON_THE_HOST = np.empty(0)  # Leads a call that has no array of its own.
_WITH_PRODUCTS: weakref.WeakSet[Fused] = weakref.WeakSet()  # Their recipes depend on the tuning store.


class CacheInfo(NamedTuple):
    """A miss is a call that needed a plan that the function did not have."""

    hits: int
    misses: int


class _Entry(NamedTuple):
    recipe: Recipe
    returned: Any  # With a `_Slot` for each array.


class _Slot:
    """Stands in the function's return value for one of the call's arrays."""

    def __init__(self, is_argument: bool, position: int) -> None:
        self.is_argument, self.position = is_argument, position


def fuse(function: Callable[..., Any] | None = None, /, *, static: Iterable[str] = ()) -> Any:
    """Compiles a function of arrays into as few kernels as it can.

    Python ints and floats that are passed to it are run-time values, unless their names are in `static`. It is
    traced again when a number or a string that it names in its closure or globals changes. All else is taken as fixed.
    """
    if function is None:
        return functools.partial(fuse, static=static)
    return Fused(function, (static,) if isinstance(static, str) else tuple(static))


class Fused:
    def __init__(self, function: Callable[..., Any], static: tuple[str, ...]) -> None:
        if not callable(function):
            raise ArgumentError(f"rw.fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._static = function, _static_keys(function, static)
        self._entries: dict[Any, _Entry] = {}
        self._plans: set[Any] = set()
        self._pinned: dict[Any, list[int]] = {}  # For each structure of arguments, the numbers that a trace has used.
        self._captured: list[tuple[Callable[[], Any], Any]] = []
        self._calls = self._misses = 0
        self._lock = threading.Lock()

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if nodes.current_graph.get() is not None:  # It is part of a larger fusion.
            return self._function(*positional, **named)
        arguments = Arguments(positional, named, self._static)
        (library, leader, stream, addresses), (recipe, returned) = self._look_up(arguments)
        outputs = recipe.run(library, leader, stream, addresses, arguments.numbers)
        if type(returned) is _Slot and not returned.is_argument:
            return outputs[0]

        def actual(value: Any) -> Any:
            if isinstance(value, _Slot):
                return (arguments.arrays if value.is_argument else outputs)[value.position]
            return value.evaluate(arguments.numbers) if isinstance(value, Scalar) else value

        return map_nested(returned, actual)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def explain(self, *positional: Any, **named: Any) -> Explanation:
        """Compiles what this call would need, and runs nothing."""
        return Explanation(self._look_up(Arguments(positional, named, self._static))[1].recipe)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._calls - self._misses, self._misses)

    def _forget_traces(self) -> None:
        with self._lock:
            self._entries.clear()

    def _look_up(self, arguments: Arguments) -> tuple[tuple[Any, ...], _Entry]:
        arrays, numbers = arguments.arrays, arguments.numbers
        *call, addresses, layouts = read_arrays(arrays or [_ON_THE_HOST], _ARRAY_NAMES)
        target, aligned = target_at(layouts[0].place), tuple([x % CHUNK_BYTES == 0 for x in addresses])
        for read, value in self._captured:
            if read() is not value:
                self._forget_traces()
        kind = arguments.structure, layouts, aligned, target
        known: Sequence[int] = self._pinned.get(arguments.structure, ()) if self._pinned else ()
        entry = self._entries.get((kind, *[(x, numbers[x]) for x in known]))
        if entry is None:
            check_same_place(_ARRAY_NAMES, layouts)
            graph, returned, pinned = self._trace(arguments, layouts)
            entry = _Entry(Recipe(graph, layouts, aligned, layouts[0].place, target), returned)
            with self._lock:
                self._captured = captured_constants(self._function)
                if known := sorted(pinned.union(self._pinned.get(arguments.structure, ()))):
                    self._pinned[arguments.structure] = known
                if len(self._entries) >= _MOST_RECIPES:
                    del self._entries[next(iter(self._entries))]
                self._entries[kind, *[(x, numbers[x]) for x in known]] = entry
                self._misses += entry.recipe.structure not in self._plans
                self._plans.add(entry.recipe.structure)
            if any(group.product for group in entry.recipe.groups):
                _WITH_PRODUCTS.add(self)
                store.on_change(_forget_recipes)
        self._calls += 1
        return (*call, addresses), entry

    def _trace(self, arguments: Arguments, layouts: tuple[Layout, ...]) -> tuple[Graph, Any, set[int]]:
        graph, pinned, array_count, number_count = Graph(), set[int](), itertools.count(), itertools.count()
        inputs: list[Tensor] = []

        def array() -> Tensor:
            layout = layouts[index := next(array_count)]
            inputs.append(Tensor.of_input(graph.add("input", [], layout.shape, layout.dtype, index)))
            graph.input_strides[inputs[-1].node] = layout.strides
            return inputs[-1]

        def number() -> Scalar:
            index = next(number_count)
            return Scalar(arguments.numbers[index], lambda numbers: numbers[index], frozenset([index]), pinned)

        def slot(value: Any) -> Any:
            if hasattr(type(value), "__dlpack__") and not isinstance(value, Tensor):
                raise ArgumentError("a fused function returns an array that it was not passed")
            if not isinstance(value, Tensor):
                return value
            updated = [x for x, tensor in enumerate(inputs) if tensor is value and tensor.is_updated]
            if not updated:
                graph.outputs.append(value.node)
            return _Slot(bool(updated), updated[0] if updated else len(graph.outputs) - 1)

        token = nodes.current_graph.set(graph)
        try:
            with _naming_the_caller(), naming_the_line():
                positional, named = arguments.rebuilt(array, number)
                return graph, map_nested(self._function(*positional, **named), slot), pinned
        finally:
            nodes.current_graph.reset(token)


def _forget_recipes() -> None:
    for function in list(_WITH_PRODUCTS):
        function._forget_traces()


class _Method(functools.partial[Any]):
    """A fused function that is bound to an instance."""

    func: Fused

    def explain(self, *positional: Any, **named: Any) -> Explanation:
        return self.func.explain(*self.args, *positional, **named)

    def cache_info(self) -> CacheInfo:
        return self.func.cache_info()


@contextlib.contextmanager
def _naming_the_caller() -> Iterator[None]:
    """An eager call traces none of the user's code, so the line to name is the one that made the call."""
    try:
        yield
    except (ArgumentError, UnsupportedError, TypeError) as error:
        if any(is_user_code(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ArgumentError
        raise kind(f"{place_of(kernel_frame())}{error}").with_traceback(error.__traceback__) from None


def _static_keys(function: Callable[..., Any], names: tuple[str, ...]) -> frozenset[int | str]:
    """Each static argument by its name, and by its position."""
    parameters = inspect.signature(function).parameters if names else {}
    if unknown := [name for name in names if name not in parameters]:
        raise ArgumentError(f"static names '{unknown[0]}', but the function's parameters are {', '.join(parameters)}")
    positional = [
        x for x, each in parameters.items() if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return frozenset([*names, *(positional.index(name) for name in names if name in positional)])
