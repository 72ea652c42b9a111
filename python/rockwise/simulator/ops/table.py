"""The table of ops.

A definition is a function from the op, as it stands in the IR, to the function that executes it:

    @pure("arith.negf")
    def _negate(op):
        return lambda value: -value

That of an `effect` takes the strand before the operands. It may also be a tuple of such functions and `Wait`s,
which run in order, or None for an op that does nothing here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from rockwise.simulator.source import ParsedOp

Builder: TypeAlias = Callable[[ParsedOp], Any]


@dataclass(frozen=True)
class Definition:
    build: Builder
    is_pure: bool
    converges: Callable[[ParsedOp], str]  # "wave" or "warpgroup", if their threads execute it together.
    takes_in_flight: Callable[[ParsedOp], bool]  # Whether it may be given an accumulator that a wgmma is still writing.
    writes: int | None  # The operand that points at global memory that it may write.
    work: float  # Once, and for each element in each lane; see `work.py`.
    lane_work: float


DEFINITIONS: dict[str, Definition] = {}


def effect(
    *names: str,
    converges: str | Callable[[ParsedOp], str] = "",
    takes_in_flight: bool | Callable[[ParsedOp], bool] = False,
    writes: int | None = None,
    work: float = 20,
    lane_work: float = 0,
    is_pure: bool = False,
) -> Callable[[Builder], Builder]:
    def per_op(option: Any) -> Callable[[ParsedOp], Any]:
        return option if callable(option) else lambda op: option

    def enter(build: Builder) -> Builder:
        definition = Definition(build, is_pure, per_op(converges), per_op(takes_in_flight), writes, work, lane_work)
        DEFINITIONS.update(dict.fromkeys(names, definition))
        return build

    return enter


def pure(*names: str, takes_in_flight: bool = False, lane_work: float = 1) -> Callable[[Builder], Builder]:
    return effect(*names, takes_in_flight=takes_in_flight, work=1.5, lane_work=lane_work, is_pure=True)


def functions(table: dict[str, Callable[..., Any]]) -> None:
    """Enters pure ops that have no attributes to read."""
    for name, function in table.items():
        pure(name)(lambda op, function=function: function)  # type: ignore[misc]
