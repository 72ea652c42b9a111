"""Weighted sums of a few elements, whose places follow from the position of the result.

Interpolation is one, and so are the gradients of pooling and interpolation. Each element of a gradient gathers its own
terms in a fixed order, so it needs no atomics.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.symbolic import Size, fits, is_always_one, is_symbolic
from rockwise.graph import nodes
from rockwise.graph.graph import working_dtype
from rockwise.graph.tensor import Tensor
from rockwise.ops import indexing, pointwise, reductions
from rockwise.ops.images import laid_out_as

MOST_UNROLLED = 27  # More taps than this become the columns of a reduction.
_MOST_32_BIT_PLACES = 2**30  # It leaves room for the sum of two.


class Tap(NamedTuple):
    source: Tensor  # The position that is read.
    is_valid: Tensor | None = None  # That may be out of range only where this is false.
    weight: Tensor | None = None


class Taps(NamedTuple):
    """Along one axis. `at` takes the positions in the result and the number of a tap, which may be a tensor too."""

    length: Size  # Of the result.
    count: Size
    at: Callable[[Tensor, Any], Tap]


def places_along(length: Size, later_axes: int = 0, largest: Size = 0) -> Tensor:
    """0, 1, 2 and so on, with axes of length 1 after them. Their dtype also holds `largest`."""
    dtype = dtypes.i32 if fits(length, _MOST_32_BIT_PLACES) and fits(largest, _MOST_32_BIT_PLACES) else dtypes.i64
    return Tensor(nodes.convert(nodes.position([length, *[1] * later_axes]), dtype))


def is_unrolled(counts: Sequence[Size]) -> bool:
    return not is_symbolic(counts) and math.prod(counts) <= MOST_UNROLLED


def widened(x: Tensor) -> Tensor:
    return Tensor(nodes.convert(x.node, working_dtype(x.dtype)))


def weighted_sum(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Over the last axes of `x`, in its working dtype. With many taps, one axis at a time takes less work."""
    first = x.ndim - len(axes)
    if is_unrolled([each.count for each in axes]):
        return _sum(x, first, axes)
    for axis, taps in enumerate(axes, first):
        x = laid_out_as(partial := _sum(x, axis, [taps]), x, len(axes), partial.dtype)
    return x


def sum_of_chosen(x: Tensor, choices: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Only the taps count for which `choices` holds the result's own row-major position along these axes."""
    return _sum(x, x.ndim - len(axes), axes, choices)


def _sum(x: Tensor, first: int, axes: Sequence[Taps], choices: Tensor | None = None) -> Tensor:
    rank, counts, lengths = len(axes), [each.count for each in axes], [each.length for each in axes]
    before, sizes, after = x.shape[:first], x.shape[first : first + rank], x.shape[first + rank :]
    added, total = 0 if is_unrolled(counts) else rank, math.prod(sizes)  # The axes of taps follow the result's.
    places = [places_along(length, rank - 1 - axis + added, total) for axis, length in enumerate(lengths)]

    def spread(values: Tensor) -> Tensor:
        return values.reshape(*values.shape, *[1] * len(after))

    def term(numbers: Sequence[Any]) -> Tensor:
        taps = [each.at(place, number) for each, place, number in zip(axes, places, numbers, strict=True)]
        index = flat_position([tap.source for tap in taps], sizes)
        if flags := [tap.is_valid for tap in taps if tap.is_valid is not None]:
            index = pointwise.where(functools.reduce(operator.and_, flags), index, total)  # It reads as 0.
        index = Tensor(nodes.broadcast(index.node, [*lengths, *counts[:added]]))

        def read(array: Tensor) -> Tensor:
            return indexing.take(array.reshape(*before, total, *after), index, first, mode="fill")

        value = widened(read(x))
        if weights := [tap.weight for tap in taps if tap.weight is not None]:
            value = value * spread(functools.reduce(operator.mul, weights))
        if choices is None:
            return value
        return pointwise.where(read(choices) == spread(own_positions()), value, 0)

    def own_positions() -> Tensor:
        return places_along(math.prod(lengths)).reshape(*lengths, *[1] * added)

    if added:
        numbers = [0 if is_always_one(x) else places_along(x, rank - 1 - axis) for axis, x in enumerate(counts)]
        return reductions.sum(term(numbers), tuple(range(first + rank, first + 2 * rank)))
    return functools.reduce(operator.add, map(term, itertools.product(*map(range, counts))))


def flat_position(indices: Sequence[Tensor], sizes: Sequence[Size]) -> Tensor:
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    return flat
