"""Adds floats by index with the atomics of integers, whose sums do not depend on their order.

One pass finds the largest term of each place, and a second adds the terms as multiples of a tiny part of that.
"""

from __future__ import annotations

import math

from rockwise.base import dtypes
from rockwise.base.symbolic import Size, example, fits
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.primitives import Bounds, Gathering, Scattering
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise

_FEWEST_TERMS, _MOST_TERMS = 1 << 13, 1 << 30  # Of a line. One block sorts fewer.
_FEWEST_PLACES = 1 << 10  # At fewer, the atomics wait for each other.
_INFINITY, _FRACTION_BITS = 0x7F800000, 23  # Of f32.


def suits_fixed_point(accumulation: Node) -> bool:
    """Whether it has so many indices that a sort of them would take more time, and more memory."""
    index, how = accumulation.inputs[1], accumulation.attrs
    if how.views or how.method not in ("sum", "mean") or working_dtype(accumulation.dtype) is not dtypes.f32:
        return False
    count, places = index.shape[how.axis], example(accumulation.size)
    is_dense = _FEWEST_PLACES <= places <= example(lookups.without_repeats(index, how.axis).size)
    return is_dense and example(count) >= _FEWEST_TERMS and fits(count, _MOST_TERMS)


def fixed_point_sums(accumulation: Node) -> Node:
    """The accumulation's value."""
    (whole, index, values), how = accumulation.inputs, accumulation.attrs
    old, terms = (Tensor(nodes.convert(x, dtypes.f32)) for x in (whole, values))

    def scattered(values: Node, method: str, bounds: Bounds = Bounds.FILL) -> Tensor:
        return Tensor(lookups.scatter(whole.shape[how.axis], 0, index, values, Scattering(how.axis, method, bounds)))

    digits = _digits(index.shape[how.axis])
    largest = scattered((pointwise.bitcast(terms, dtypes.i32) & (1 << 31) - 1).node, "max", how.bounds)
    of_own_place = Tensor(lookups.gather(largest.node, index, Gathering(how.axis, Bounds.FILL)))
    sums = _as_floats(scattered(_as_integers(terms, of_own_place, digits).node, "add"), largest, digits)
    result = old + sums if how.includes_self else sums
    if how.method == "mean" or not how.includes_self:
        counts = scattered(nodes.full(index.shape, 1, dtypes.i32), "add")
        result = result / (counts + int(how.includes_self)) if how.method == "mean" else result
        result = pointwise.where(counts > 0, result, old)
    return nodes.cast(result.node, whole.dtype)


def _digits(count: Size) -> Tensor:
    """Those that a term may have, so that the sum of so many fits in i64."""
    doubled = Tensor(nodes.scalar(2 * count - 1, dtypes.i64)).astype(dtypes.f64)
    return 62 + 1023 - (pointwise.bitcast(doubled, dtypes.i64) >> 52)


def _as_integers(terms: Tensor, largest: Tensor, digits: Tensor) -> Tensor:
    """Where the largest is no plain number, they count the infinities of each sign, or the positive zeros."""
    scaled = pointwise.round(terms.astype(dtypes.f64) * _power_of_two(digits - _exponent(largest))).astype(dtypes.i64)
    infinities = (terms == math.inf).astype(dtypes.i64) + ((terms == -math.inf).astype(dtypes.i64) << 32)
    zeros = (pointwise.bitcast(terms, dtypes.i32) == 0).astype(dtypes.i64)
    return pointwise.where(largest >= _INFINITY, infinities, pointwise.where(largest == 0, zeros, scaled))


def _as_floats(totals: Tensor, largest: Tensor, digits: Tensor) -> Tensor:
    """A place with no terms gets -0, which changes nothing that it is added to."""
    sums = (totals.astype(dtypes.f64) * _power_of_two(_exponent(largest) - digits)).astype(dtypes.f32)
    sums = pointwise.where(largest == 0, pointwise.where(totals > 0, 0.0, -0.0), sums)
    sums = pointwise.where(largest >= _INFINITY, pointwise.where(totals >> 32 == 0, math.inf, -math.inf), sums)
    has_both = (largest == _INFINITY) & (totals >> 32 != 0) & (totals << 32 != 0)
    return pointwise.where((largest > _INFINITY) | has_both, math.nan, sums)


def _exponent(bits: Tensor) -> Tensor:
    """Of a power of two that is above the f32 with these bits."""
    return (bits >> _FRACTION_BITS).astype(dtypes.i64) - 126


def _power_of_two(exponent: Tensor) -> Tensor:
    return pointwise.bitcast((exponent + 1023) << 52, dtypes.f64)
