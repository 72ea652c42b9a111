"""What a function asks of its run-time sizes, beyond that some are equal, and sizes that meet it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from rockwise.abi.description import Formula
from rockwise.abi.formulas import evaluate, names_in, parse
from rockwise.base.errors import ArgumentError

_SMALL, _LARGEST, _LONGEST_PERIOD, _MOST_CHANGES = 8, 2**31, 4096, 64


class Requirement(NamedTuple):
    """`left == right`, or else `left <= right`."""

    left: Formula
    right: Formula
    is_equality: bool

    @property
    def formula(self) -> Formula:
        return f"{self.left} {'==' if self.is_equality else '<='} {self.right}"

    def is_met(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(evaluate(self.formula, sizes))
        except ArgumentError:  # It divides by zero.
            return False


def multiple_of(requirements: Sequence[Requirement], name: str) -> int:
    """What the size must be a multiple of. Planning for that keeps a reshape of it a matter of strides."""
    multiple = 1
    for sides in (map(parse, (x.left, x.right)) for x in requirements if x.is_equality):
        match sorted(sides, key=lambda term: isinstance(term, tuple)):
            case [size, ("mul", int(factor), ("floordiv", dividend, divisor))] if size == dividend == name:
                multiple = math.lcm(multiple, factor if factor == divisor else 1)
            case [0, ("mod", dividend, int(divisor))] if dividend == name:
                multiple = math.lcm(multiple, divisor)
    return multiple


def nearest_sizes(
    requirements: Sequence[Requirement], sizes: Mapping[str, int], kept: Collection[str] = ()
) -> dict[str, int] | None:
    """Sizes that meet the requirements, by changing one at a time, and those in `kept` last. It may find none."""
    found, changed = dict(sizes), set[str]()
    requirements = [x for x in requirements if names_in(x.formula) <= sizes.keys()]  # The others name scalars.
    for _ in range(_MOST_CHANGES):
        if (unmet := next((x for x in requirements if not x.is_met(found)), None)) is None:
            return found
        choices = [(name, x) for name in sorted(names_in(unmet.formula)) for x in _solutions(unmet, found, name)]
        if not choices:  # Two sizes have to change, as for a small product.
            if not found[name := max(sorted(names_in(unmet.formula)), key=found.__getitem__)]:
                return None
            found[name] = min(found[name] - 1, _SMALL)
            continue
        name, found[name] = min(
            choices,
            key=lambda x: (
                sum(not each.is_met(found | {x[0]: x[1]}) for each in requirements),
                x[1] < min(2, sizes[x[0]]),  # A size of 0 or 1 would be fixed in its variant.
                x[0] in kept,
                x[0] in changed,
            ),
        )
        changed.add(name)
    return None


def _solutions(requirement: Requirement, sizes: Mapping[str, int], name: str) -> Iterator[int]:
    """A value of one size that meets it, if one is found: the next one up, or else where its two sides cross."""

    def excess(value: int) -> int:
        try:
            return evaluate(f"({requirement.left}) - ({requirement.right})", {**sizes, name: value})
        except ArgumentError:
            return 1

    sign = 1 if excess(_LARGEST) > excess(1) else -1
    crossing = bisect.bisect_left(range(_LARGEST), 0, key=lambda value: sign * excess(value))
    for values in (range(sizes[name], sizes[name] + _LONGEST_PERIOD), (crossing, crossing - 1)):
        met = (x for x in values if 0 <= x < _LARGEST - 1 and requirement.is_met({**sizes, name: x}))
        if (value := next(met, None)) is not None:
            yield value
            return
