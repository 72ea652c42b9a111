"""Whole kernels inside a fusion, such as attention. They read and write memory, so nothing fuses into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rockwise.base.dtypes import DType
from rockwise.graph.graph import Graph, Node
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.memory import Layout
from rockwise.runtime.plan import Plan
from rockwise.runtime.simulation import Target


class Bound(NamedTuple):
    """A kernel for given arrays, which it may see through other layouts."""

    kernel: Kernel
    layouts: Sequence[Layout]
    plan: Plan
    words: tuple[int, ...]  # Its first scalars, which follow from the layouts.


@dataclass(frozen=True, eq=False)
class Callee:
    name: str
    results: Sequence[tuple[tuple[int, ...], DType]]
    bind: Callable[[tuple[Layout, ...], Target], Bound]  # Takes the inputs, and then the results.
    words: Sequence[Any]  # Its other scalars. Each is an integer, or a run-time one.
    independent_axes: int  # So many leading axes of its arrays can be shared out among devices.

    def called_on(self, graph: Graph, inputs: Sequence[Node]) -> list[Node]:
        """A node for each result. The inputs are strided views of arguments or of stored nodes."""
        return [graph.add("call", inputs, *result, Result(self, x)) for x, result in enumerate(self.results)]


@dataclass(frozen=True)
class Result:
    """The `detail` of a call."""

    callee: Callee
    position: int

    def __str__(self) -> str:
        return f"result {self.position} of {self.callee.name}"
