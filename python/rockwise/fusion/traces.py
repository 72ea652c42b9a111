"""Traces a function for one call, and keeps what is made of each trace while it holds."""

from __future__ import annotations

import contextlib
import itertools
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from rockwise.errors import ArgumentError, UnsupportedError
from rockwise.fusion.arguments import Arguments, map_nested
from rockwise.fusion.captured import captured_constants
from rockwise.fusion.graph import Graph
from rockwise.fusion.scalars import Scalar
from rockwise.fusion.tensor import Tensor
from rockwise.lang.locations import is_user_code, kernel_frame, naming_the_line, place_of
from rockwise.runtime.forks import ForkSafeLock
from rockwise.runtime.memory import Layout
from rockwise.tuning import store

_MOST_ENTRIES = 4096
_WITH_PRODUCTS: weakref.WeakSet[Traces] = weakref.WeakSet()  # Their recipes depend on the tuning store.
_with_products_lock = ForkSafeLock()  # A weak set raises if it grows while it is read.


class _Returned:
    """Stands in the function's return value for one of the call's arrays."""

    def __init__(self, is_argument: bool, position: int) -> None:
        self.is_argument, self.position = is_argument, position


class Entry(NamedTuple):
    recipe: Any  # A `Recipe`, or for sharded arrays a `ShardedRecipe`.
    returned: Any

    def result(self, arguments: Arguments, outputs: Sequence[Any]) -> Any:
        """What the function returned, with the call's own arrays and numbers in it."""
        if type(self.returned) is _Returned and not self.returned.is_argument:
            return outputs[0]

        def actual(value: Any) -> Any:
            if isinstance(value, _Returned):
                return (arguments.arrays if value.is_argument else outputs)[value.position]
            return value._evaluate(arguments.numbers) if isinstance(value, Scalar) else value

        return map_nested(self.returned, actual)


class Traces:
    """Those of one function. `kind` is all that a recipe depends on, but for the values of pinned numbers.

    Threads share it without a lock, which a fork could leave held: at worst two of them trace the same call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.calls = function, 0
        self.plans: set[Any] = set()
        self._entries: dict[Any, Entry] = {}
        self._pinned: dict[Any, list[int]] = {}  # For each structure of arguments, the numbers that a trace has used.
        self._captured: list[tuple[Callable[[], Any], Any]] = []

    def find(self, arguments: Arguments, kind: Hashable) -> Entry | None:
        for read, value in self._captured:
            if read() is not value:
                self.forget()
        known: Sequence[int] = self._pinned.get(arguments.structure, ()) if self._pinned else ()
        entry = self._entries.get((arguments.structure, kind, *[(x, arguments.numbers[x]) for x in known]))
        self.calls += entry is not None
        return entry

    def add(
        self, arguments: Arguments, kind: Hashable, layouts: Sequence[Layout], make_recipe: Callable[[Graph], Any]
    ) -> Entry:
        graph, returned, pinned = _trace(self.function, arguments, layouts)
        entry = Entry(make_recipe(graph), returned)
        self._captured = captured_constants(self.function)
        if known := sorted(pinned.union(self._pinned.get(arguments.structure, ()))):
            self._pinned[arguments.structure] = known
        if len(self._entries) >= _MOST_ENTRIES:
            self._entries = dict(list(self._entries.items())[_MOST_ENTRIES // 4 :])
        self._entries[arguments.structure, kind, *[(x, arguments.numbers[x]) for x in known]] = entry
        self.plans.add(entry.recipe.structure)
        self.calls += 1
        if any(group.product for group in entry.recipe.groups):
            with _with_products_lock:
                _WITH_PRODUCTS.add(self)
            store.on_change(_forget_recipes)
        return entry

    def forget(self) -> None:
        self._entries = {}


def _forget_recipes() -> None:
    with _with_products_lock:
        for traces in _WITH_PRODUCTS:
            traces.forget()


def _trace(
    function: Callable[..., Any], arguments: Arguments, layouts: Sequence[Layout]
) -> tuple[Graph, Any, set[int]]:
    graph, pinned, array_count, number_count = Graph(), set[int](), itertools.count(), itertools.count()
    inputs: list[Tensor] = []

    def array() -> Tensor:
        layout = layouts[index := next(array_count)]
        inputs.append(Tensor.of_input(graph.add_input(index, layout.shape, layout.dtype, layout.strides)))
        return inputs[-1]

    def number() -> Scalar:
        index = next(number_count)
        return Scalar(arguments.numbers[index], lambda numbers: numbers[index], frozenset([index]), pinned)

    def stand_in(value: Any) -> Any:
        if hasattr(type(value), "__dlpack__") and not isinstance(value, Tensor):
            raise ArgumentError("a fused function returns an array that it was not passed")
        if not isinstance(value, Tensor):
            return value
        updated = [x for x, tensor in enumerate(inputs) if tensor is value and tensor._is_updated]
        if not updated:
            graph.outputs.append(value.node)
        return _Returned(bool(updated), updated[0] if updated else len(graph.outputs) - 1)

    with graph.being_traced(), _naming_the_caller(), naming_the_line():
        positional, named = arguments.rebuilt(array, number)
        return graph, map_nested(function(*positional, **named), stand_in), pinned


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
