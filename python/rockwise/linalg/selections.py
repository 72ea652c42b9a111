"""Reductions that compare each element with the best so far, and select: a max or a min, and its index or other values.

The result is that of the loops in their order, for ties and NaN too.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from rockwise.base import dtypes
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import defining_op
from rockwise.linalg.arithmetic import COMPARISONS, OPPOSITES, compare, ordered, predicate_of, rounded
from rockwise.linalg.bodies import Loops
from rockwise.linalg.scope import Scope
from rockwise.ops import pointwise, reductions

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class _Selection(NamedTuple):
    """An accumulator takes `value` when `key` is better than `best`, by the predicate."""

    predicate: str
    key: ir.Value
    best: ir.Value
    value: ir.Value


def selected(
    scope: Scope,
    accumulator: ir.Value,
    updates: Mapping[ir.Value, ir.Value],
    carried: Collection[ir.Value],
    loops: Loops,
) -> Tensor | None:
    """None if the accumulator's update is no such selection. The arguments are those of `reduced`."""
    found = _selection_of(accumulator, updates, carried)
    if found is None or (keeping := _how_best_is_kept(found, updates, carried)) is None:
        return None
    keys, values = (loops.spread(scope.tensors[x]) for x in (found.key, found.value))
    axes = loops.reduced
    places = Tensor(nodes.position([size if loop in axes else 1 for loop, size in enumerate(loops.sizes)]))
    place = _last_taken(found.predicate, keeping, keys, scope.tensors[found.best], places, axes)
    return rounded(pointwise.where(place >= 0, _at(values, places == place, axes), scope.tensors[accumulator]))


def _selection_of(
    accumulator: ir.Value, updates: Mapping[ir.Value, ir.Value], carried: Collection[ir.Value]
) -> _Selection | None:
    if (op := defining_op(updates[accumulator])) is None or op.name != "arith.select":
        return None
    condition, *choices = op.operands
    test = defining_op(condition)
    if test is None or test.name not in ("arith.cmpf", "arith.cmpi"):
        return None
    if (predicate := predicate_of(test))[1:] not in _MIRRORED:
        return None
    kind, order, (key, best) = predicate[0], predicate[1:], test.operands
    if key in carried:
        key, best, order = best, key, _MIRRORED[order]
    if choices[0] == accumulator:
        kind = {"o": "u", "u": "o"}[kind] if test.name == "arith.cmpf" else kind
        choices, order = choices[::-1], OPPOSITES[order]
    if key in carried or best not in updates or choices[0] in carried or choices[1] != accumulator:
        return None
    return _Selection(kind + order, key, best, choices[0])


def _how_best_is_kept(
    found: _Selection, updates: Mapping[ir.Value, ir.Value], carried: Collection[ir.Value]
) -> str | None:
    """By "select", or by a max or a min with that ending to its name."""
    if _selection_of(found.best, updates, carried) == found._replace(value=found.key):
        return "select"
    op = defining_op(updates[found.best])
    if op is None or set(op.operands) != {found.key, found.best}:
        return None
    is_float = isinstance(found.key.type, ir.FloatType)
    endings = {"o": ["imumf", "numf"], "s": ["si"], "u": [] if is_float else ["ui"]}[found.predicate[0]]
    start = "arith.max" if found.predicate[1] == "g" else "arith.min"
    return next((ending for ending in endings if op.name == start + ending), None)


def _last_taken(
    predicate: str, keeping: str, keys: Tensor, init: Tensor, places: Tensor, axes: Sequence[int]
) -> Tensor:
    """The place of the last element that is selected, or -1."""
    length, seeks_max = math.prod(places.shape), predicate[1] == "g"

    def first(flags: Any) -> Tensor:
        return reductions.min(pointwise.where(flags, places, length), axes, keepdims=True)

    def last(flags: Any) -> Tensor:
        return reductions.max(pointwise.where(flags, places, -1), axes, keepdims=True)

    def best_among(candidates: Any) -> tuple[Tensor, Tensor]:
        masked = keys if candidates is True else pointwise.where(candidates, keys, -math.inf if seeks_max else math.inf)
        best = (reductions.max if seeks_max else reductions.min)(masked, axes, keepdims=True)
        return best, (first if predicate[2] == "t" else last)((keys == best) & candidates)

    if not keys.dtype.is_float:
        keys, init = (ordered(x, is_signed=predicate[0] == "s") for x in (keys, init))
        best, place = best_among(True)
        return pointwise.where(COMPARISONS[predicate[1:]](best, init), place, -1)
    is_nan = pointwise.isnan(keys)
    if predicate[0] == "u":  # A NaN is always selected, and so is the element after it.
        last_nan = last(is_nan)
        best, place = best_among(places > last_nan)
        place = pointwise.where(last_nan == length - 1, last_nan, place)
        return pointwise.where((last_nan >= 0) | compare(predicate, best, init), place, -1)
    # Nothing is better than a NaN, and `maximumf` keeps one once it has met it.
    best, place = best_among(places < first(is_nan) if keeping == "imumf" else ~is_nan)
    is_taken = compare(predicate, best, init)
    if keeping == "numf":  # The first number replaces a NaN without being selected.
        is_taken = is_taken | (pointwise.isnan(init) & (place > first(~is_nan)))
    return pointwise.where(is_taken & (place < length), place, -1)


def _at(values: Tensor, is_chosen: Tensor, axes: Sequence[int]) -> Tensor:
    """The one chosen element of each line. A max keeps a NaN, and the sign of a zero."""
    dtype = values.dtype
    lowest = -math.inf if dtype.is_float else False if dtype is dtypes.bool_ else np.iinfo(dtype.numpy).min
    return reductions.max(pointwise.where(is_chosen, values, lowest), axes, keepdims=True)
