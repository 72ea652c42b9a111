"""Calls of whole kernels, such as attention, and of the host. Nothing fuses into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import Size
from rockwise.graph.graph import Node, traced_graph
from rockwise.graph.op import Kind, Op


class ResultType(NamedTuple):
    shape: tuple[Size, ...]
    dtype: DType
    strides: tuple[Size, ...] | None = None  # None is row-major. Only the host gives other arrays.


OBJECT = ResultType((), dtypes.u8)  # Anything that only the host will use. It is told from an array by its identity.


class Call(NamedTuple):
    """The attributes of an opaque node."""

    results: tuple[ResultType, ...]
    options: Any = None
    scalars: tuple[Any, ...] = ()  # A `Literal` and its dtype, for each scalar argument.

    def __str__(self) -> str:
        return f"{len(self.results)} results"


class Opaque(Op):
    """Its node is the call, from which `RESULT` picks."""

    kind = Kind.OPAQUE

    def is_rounded(self, inputs: Sequence[Node]) -> bool:
        return True

    def independent_axes(self, call: Call) -> int:
        """So many leading axes of its arrays can be shared out among devices."""
        return 0

    def __call__(self, inputs: Sequence[Node], call: Call) -> list[Node]:
        """A node for each result."""
        node = self.call(inputs, call)
        return [result_of(node, position) for position in range(len(call.results))]

    def call(self, inputs: Sequence[Node], call: Call) -> Node:
        return traced_graph().add(self, inputs, (), dtypes.u8, call)


RESULT = Opaque("result")
HOST_CALL = Opaque("host")


def result_of(call: Node, position: int) -> Node:
    shape, dtype, _ = call.attrs.results[position]
    return traced_graph().add(RESULT, [call], shape, dtype, position)


@dataclass(frozen=True, eq=False)
class HostFunction:
    """The options of a call to the host. Two such calls are never merged, and keep their order."""

    name: str
    function: Callable[..., Sequence[Any]]
    symbols: tuple[str, ...] = ()  # Its last results are the integers that these names stand for.
    gives_outputs: bool = False  # Whether the caller gets its results as they are.


def call_host(function: HostFunction, inputs: Sequence[Node], results: Sequence[ResultType]) -> list[Node]:
    """Each input is an argument, a copy or a result. The function takes those arrays, and gives a list."""
    traced_graph().effects.append(node := HOST_CALL.call(inputs, Call(tuple(results), function)))
    return [result_of(node, position) for position in range(len(results))]
