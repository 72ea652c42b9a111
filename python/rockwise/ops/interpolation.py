"""`interpolate`. It computes each coordinate as PyTorch does, since the rounding decides which element is nearest."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, applied, divides, fits, is_symbolic, minimum
from rockwise.graph.differentiation import Composite
from rockwise.graph.graph import working_dtype
from rockwise.graph.scalars import is_number, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.ops import indexing, pointwise, pooling, reductions, shapes
from rockwise.ops.base import node_of, tensor_function
from rockwise.ops.images import checked_images, for_each_axis, laid_out_as
from rockwise.ops.taps import Tap, Taps, flat_position, places_along, weighted_sum

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_NEAREST = ("nearest", "nearest-exact")
_SHORT_AXIS = 2**18  # Along such an axis, rounding moves a coordinate by less than a quarter of a step.


class Axis(NamedTuple):
    """Resizes `size` elements to `length`. `factor` is the user's, where that sets the step."""

    mode: str
    size: Size
    length: Size
    factor: float | None
    align_corners: bool
    antialias: bool
    dtype: DType  # Of the coordinates.

    @property
    def step(self) -> Any:
        """Between the coordinates of neighbouring results, in elements of the source."""
        if self.align_corners:
            return (self.size - 1) / (self.length - 1) if self.length > 1 else 0.0
        if self.factor:
            return 1 / self.factor
        return 1 / (self.length // self.size) if divides(self.size, self.length) else self.size / self.length

    @property
    def is_copy(self) -> bool:
        return self.size == self.length and (self.step == 1 or self.mode in ("linear", "bilinear", "trilinear"))

    @property
    def repeats(self) -> int | None:
        """How often each element appears, if the step is exact."""
        if self.is_copy:
            return 1
        if self.mode in _NEAREST and divides(self.size, self.length) and fits(self.length, 2**23):
            count = self.length // self.size
            if not is_symbolic([count]) and count.bit_count() == 1 and self.step == 1 / count:
                return count
        return None

    @property
    def _radius(self) -> Any:
        radius = 2 if self.mode == "bicubic" else 1
        return radius * self.step if self.antialias and self.step > 1 else radius

    def _coordinates(self, places: Tensor) -> Tensor:
        real = places.astype(self.dtype)
        if self.mode == "nearest" or (self.align_corners and not self.antialias):
            return real * self.step
        centre = (real + 0.5) * self.step
        return centre if self.antialias or self.mode == "nearest-exact" else centre - 0.5

    def _terms(self, places: Tensor) -> list[Tap]:
        """What each result reads, without antialiasing."""
        where, last = self._coordinates(places), self.size - 1
        where = where if self.mode == "bicubic" or self.mode in _NEAREST else pointwise.maximum(where, 0)
        base = pointwise.minimum(pointwise.floor(where).astype(places.dtype), last)
        if self.mode in _NEAREST:
            return [Tap(base)]
        part = pointwise.minimum(where - base, 1)
        if self.mode != "bicubic":
            return [Tap(base, None, 1 - part), Tap(pointwise.minimum(base + 1, last), None, part)]
        weights = _far(part + 1, -0.75), _near(part, -0.75), _near(1 - part, -0.75), _far(2 - part, -0.75)
        return [Tap(pointwise.clip(base + (tap - 1), 0, last), None, x) for tap, x in enumerate(weights)]

    def _filtered(self, places: Tensor, index: Tensor) -> Tap:
        """With antialiasing: whether the result reads this element, and its weight before they are normalised."""
        centre = self._coordinates(places)
        start, end = ((centre + reach + 0.5).astype(places.dtype) for reach in (-self._radius, self._radius))
        distance = abs((index.astype(self.dtype) - centre + 0.5) * (1 / self.step if self.step > 1 else 1))
        if self.mode == "bicubic":
            far = pointwise.where(distance < 2, _far(distance, -0.5), 0)
            weight = pointwise.where(distance < 1, _near(distance, -0.5), far)
        else:
            weight = pointwise.maximum(1 - distance, 0)
        return Tap(index, (index >= start) & (index < end) & (index < self.size), weight)

    def forward(self) -> Taps:
        def at(places: Tensor, tap: Any) -> Tap:
            if self.is_copy:
                return Tap(places)
            if self.antialias:
                start = (self._coordinates(places) + -self._radius + 0.5).astype(places.dtype)
                return self._filtered(places, pointwise.maximum(start, 0) + tap)
            terms = self._terms(places)
            return terms[tap] if isinstance(tap, int) else _picked(terms, tap)

        if self.antialias:
            count = 2 * applied(math.ceil, self._radius, least=1) + 1
        else:
            count = 1 if self.mode in _NEAREST else 2 * self._radius
        return Taps(self.length, 1 if self.is_copy else count, at)

    def backward(self) -> Taps:
        """The candidates come from the inverse map, with room for its rounding. The forward map then decides."""
        if self.is_copy:
            return self.forward()
        step = self.step if self.step > 0 else 1 / self.length
        slack = 0.25 if fits(self.length, _SHORT_AXIS) and step > 1 / _SHORT_AXIS else (self.length + 2 / step) / 2**20
        # An element is read from the coordinate `below` before it, over the given `width`.
        below, width = (0, 1) if self.mode in _NEAREST else (self._radius - 0.5 * self.antialias, 2 * self._radius)
        has_corner_at_zero = self.mode == "nearest" or (self.align_corners and not self.antialias)
        is_shifted = not (has_corner_at_zero or self.antialias or self.mode in _NEAREST)
        origin = (0.5 * is_shifted - below) / step - (0 if has_corner_at_zero else 0.5) - slack

        def at(places: Tensor, tap: Any) -> Tap:
            first = pointwise.ceil(places.astype(self.dtype) * (1 / step) + origin).astype(places.dtype)
            index = pointwise.maximum(first, 0) + tap
            if self.antialias:
                _, is_read, weight = self._filtered(index, places)
                return Tap(index, is_read & (index < self.length), weight)
            terms = self._terms(index)
            is_read = functools.reduce(operator.or_, (term.source == places for term in terms))
            weights = [pointwise.where(x.source == places, x.weight, 0) for x in terms if x.weight is not None]
            return Tap(index, is_read & (index < self.length), functools.reduce(operator.add, weights or [None]))

        count = applied(math.floor, width / step + 2 * slack, least=0) + 1
        return Taps(self.size, count if is_symbolic([self.length]) else minimum(count, self.length), at)

    def total_weights(self, later_axes: int) -> Any:
        if self.is_copy:
            return 1
        taps = self.forward()
        _, is_read, weight = taps.at(places_along(self.length, 1, self.size), places_along(taps.count))
        total = reductions.sum(pointwise.where(is_read, weight, 0), 1)
        return pointwise.where(total == 0, 1, total).reshape(self.length, *[1] * later_axes)


def _near(x: Tensor, slope: float) -> Tensor:
    """Keys' cubic kernel, up to a distance of 1."""
    return ((slope + 2) * x - (slope + 3)) * x * x + 1


def _far(x: Tensor, slope: float) -> Tensor:
    return ((slope * x - 5 * slope) * x + 8 * slope) * x - 4 * slope


def _picked(terms: Sequence[Tap], tap: Tensor) -> Tap:
    index, _, weight = terms[0]
    for number, term in enumerate(terms[1:], 1):
        index, weight = (pointwise.where(tap == number, *x) for x in ((term.source, index), (term.weight, weight)))
    return Tap(index, None, weight)


class Resizing(NamedTuple):
    axes: tuple[Axis, ...]

    @staticmethod
    def to(
        lengths: Sequence[Size],
        shape: Sequence[Size],
        dtype: DType,
        mode: str,
        factors: Sequence[float | None],
        align_corners: bool = False,
        antialias: bool = False,
    ) -> Resizing:
        real = working_dtype(dtype) if mode not in _NEAREST else dtypes.f32
        sizes = zip(shape[2:], lengths, factors, strict=True)
        return Resizing(tuple(Axis(mode, *each, align_corners, antialias, real) for each in sizes))

    def _with_repeats(self) -> list[Size] | None:
        """The result's sizes, each as that of the source and the count of its copies."""
        counts = [axis.repeats for axis in self.axes]
        return None if None in counts else [x for axis in self.axes for x in (axis.size, axis.repeats)]

    def _normalised(self, x: Tensor) -> Tensor:
        if not self.axes[0].antialias:
            return x
        return x / math.prod(axis.total_weights(later) for later, axis in enumerate(self.axes[::-1]))

    def of(self, x: Tensor) -> Tensor:
        leading, lengths, rank = x.shape[:2], [axis.length for axis in self.axes], len(self.axes)
        if sizes := self._with_repeats():
            single = x.reshape(*leading, *(size for axis in self.axes for size in (axis.size, 1)))
            result = shapes.broadcast_to(single, (*leading, *sizes)).reshape(*leading, *lengths)
        elif self.axes[0].mode in _NEAREST:
            total = math.prod(x.shape[2:])
            places = [places_along(length, rank - 1 - number, total) for number, length in enumerate(lengths)]
            sources = [axis.forward().at(own, 0).source for axis, own in zip(self.axes, places, strict=True)]
            index = flat_position(sources, x.shape[2:])
            result = indexing.take(x.reshape(*leading, total), index, 2, mode="fill")
        else:
            result = self._normalised(weighted_sum(x, [axis.forward() for axis in self.axes]))
        return _RESIZING(laid_out_as(result, x, rank), [x.node], self)

    def gradient(self, grad: Tensor) -> Tensor:
        if self._with_repeats():
            windows = tuple(pooling.Window(x.length, x.repeats, x.repeats, 0, 1, False) for x in self.axes)
            return pooling.Average(windows, True, 1).of(grad)
        return weighted_sum(self._normalised(grad), [axis.backward() for axis in self.axes])


_RESIZING = Composite(
    "interpolate", lambda grad, result, x, resizing: [laid_out_as(resizing.gradient(grad), x, x.ndim - 2)]
)


@tensor_function
def interpolate(
    x: Any,
    /,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Resizes the one to three axes that follow the batch and the channels, as PyTorch's function does."""
    modes, shape = (*_NEAREST, "area", *_RANKS), node_of(x).shape
    align_corners, recomputes, antialias = map(pinned_value, (align_corners, recompute_scale_factor, antialias))
    if mode not in modes:
        raise ArgumentError(f"the mode must be one of {', '.join(modes)}, not {mode!r}")
    if not 1 <= (rank := len(shape) - 2) <= 3 or rank != _RANKS.get(mode, rank):
        wanted = _RANKS[mode] + 2 if mode in _RANKS else "3 to 5"
        raise ArgumentError(f"the mode {mode!r} takes an array with {wanted} axes, not the shape {shape}")
    if align_corners is not None and mode not in _RANKS:
        raise ArgumentError(f"align_corners is for the modes {', '.join(_RANKS)}, not for {mode!r}")
    if antialias and _RANKS.get(mode) != 2:
        raise ArgumentError(f"antialias is for the modes bilinear and bicubic, not for {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("give either size or scale_factor")
    if size is not None and recomputes:
        raise ArgumentError("recompute_scale_factor needs a scale_factor, not a size")
    x = checked_images(x, rank, f"the mode {mode!r} of interpolate", needs_floats=mode not in _NEAREST)
    factors: Sequence[Any] = [None] * rank
    if size is None:
        factors = _checked_factors(scale_factor, rank)
        size = [_scaled(old, factor) for old, factor in zip(shape[2:], factors, strict=True)]
        if not all(size):
            raise ArgumentError(f"the scale_factor {factors} turns the sizes {shape[2:]} into {tuple(size)}")
    elif isinstance(size, Sequence) and len(size) != rank:
        raise ArgumentError(f"the size {tuple(size)} does not have the {rank} spatial axes of the shape {shape}")
    lengths = for_each_axis(size, rank, "size", 1)
    if mode == "area":
        return pooling.adaptive_average(x, lengths)
    factors = [None] * rank if recomputes else factors
    return Resizing.to(lengths, shape, x.dtype, mode, factors, bool(align_corners), bool(antialias)).of(x)


def _checked_factors(given: Any, rank: int) -> tuple[float, ...]:
    factors = tuple(map(pinned_value, given if isinstance(given, Sequence) else [given] * rank))
    if len(factors) != rank or not all(is_number(x) and 0 < x < math.inf for x in factors):
        raise ArgumentError(f"scale_factor must be one positive number, or one for each of {rank} axes, not {factors}")
    return tuple(map(float, factors))


def _scaled(size: Size, factor: float) -> Size:
    numerator, denominator = factor.as_integer_ratio()
    is_exact = numerator < 2**20 and denominator < 2**20  # Then a symbolic size stays a formula of integers.
    return size * numerator // denominator if is_exact else applied(math.floor, size * factor, least=0)
