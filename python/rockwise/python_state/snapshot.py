"""Records the values that are reachable from some objects, and checks later that they are still the same."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from rockwise.python_state.names import Names
from rockwise.python_state.tensor_values import is_tensor, noting_uses
from rockwise.python_state.walk import Root, Walk


class Snapshot:
    """It holds the way to each value, and other objects only weakly, so it keeps no model alive.

    The caller holds the values of the roots, and hands them to each check.
    """

    def __init__(self, roots: Sequence[Root], *, code: CodeType | None = None) -> None:
        """The attributes that `code` mentions are followed too, although no function of the roots has it."""
        self.names = Names(roots[0].value if roots and code is None else None)
        if code is not None:
            self.names.add(code)
        while True:  # A function that is found late may name attributes of objects that were found early.
            known, walk = self.names.count, Walk(roots, self.names)
            if self.names.count == known:
                break
        self._reads, self._aliases, self.has_user_code = walk.reads, walk.aliases, walk.has_user_code
        self.unchecked = walk.unchecked  # The name of something that the code may read and that no check can cover.
        self.iterators = walk.iterators  # The names of those whose progress may not show.
        self.labels = {id(found.value): found.label for found in reversed(walk.found)}
        self._tensors = [(weakref.ref(found.value), found.label) for found in walk.found if is_tensor(found.value)]
        self._labels_by_class = {id(type(found.value)): found.label for found in reversed(walk.found)}

    def holds(self, roots: Sequence[Any]) -> bool:
        return not self.unchecked and self._find_change(roots) is None

    @contextlib.contextmanager
    def watching(self, roots: Sequence[Any]) -> Iterator[list[str]]:
        """For the run of the code. The list gets the name of what that changed, since only running it repeats that."""
        before, changed = _global_generators(), list[str]()
        yield changed
        if name := self._find_change(roots) or ("a random generator" if _global_generators() != before else ""):
            changed.append(name)
            self.unchecked = self.unchecked or name

    @contextlib.contextmanager
    def tracing(self, roots: Sequence[Any]) -> Iterator[list[str]]:
        """As `watching`, for a whole function. From then on, checks compare the values of the tensors that it used."""
        tensors = [(tensor, label) for reference, label in self._tensors if (tensor := reference()) is not None]
        with self.watching(roots) as changed, noting_uses(tensors):
            yield changed

    def name_of_first(self, *kinds: type) -> str | None:
        """Of a value that has one of these classes."""
        return next((self._labels_by_class[id(kind)] for kind in kinds if id(kind) in self._labels_by_class), None)

    def _find_change(self, roots: Sequence[Any]) -> str | None:
        values, label = list(roots), ""
        try:
            for parent, read, matches, label in self._reads:
                if not matches(value := read(values[parent])):
                    return label
                values.append(value)
        except Exception:  # The way to it is gone.
            return label
        for first, second, label in self._aliases:
            if values[first] is not values[second]:
                return label
        return None


def _global_generators() -> list[Any]:
    """Libraries draw from these where no walk would see it."""
    states: list[Any] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random"):
        states.append(pickle.dumps(numpy_random.get_state(legacy=False)))
    if torch := sys.modules.get("torch"):
        with torch._C._DisableTorchDispatch(), contextlib.suppress(RuntimeError):  # A capture hides a GPU's state.
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                states.append(generator.get_state().numpy().tobytes())
    return states
