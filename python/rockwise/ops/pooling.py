"""Pooling, with PyTorch's arguments. It is made of views, gathers and pointwise ops, so it fuses as those do."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, ceil_div, divides, is_always_one, minimum
from rockwise.graph import nodes
from rockwise.graph.differentiation import Composite
from rockwise.graph.scalars import as_integer, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.ops import indexing, pointwise, reductions, shapes
from rockwise.ops.base import tensor_function
from rockwise.ops.images import checked_images, for_each_axis, laid_out_as
from rockwise.ops.taps import Tap, Taps, flat_position, is_unrolled, places_along, sum_of_chosen, weighted_sum, widened
from rockwise.runtime.memory import row_major_strides


class Window(NamedTuple):
    """Along one axis, which has `size` elements."""

    size: Size
    taps: Size
    stride: Size
    padding: Size
    dilation: Size
    ceil_mode: bool

    @property
    def extent(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhang(self) -> Size:
        """How far the last window may reach beyond the padding."""
        return self.stride - 1 if self.ceil_mode else 0

    @property
    def length(self) -> Size:
        """Of the result. No window starts in the padding at the end."""
        length = (self.size + 2 * self.padding + self.overhang - self.extent) // self.stride + 1
        return length - 1 if self.ceil_mode and (length - 1) * self.stride >= self.size + self.padding else length

    def start(self, places: Tensor) -> Tensor:
        return places * self.stride - self.padding

    def covering(self, weight: Callable[[Tensor], Tensor] | None = None) -> Taps:
        """For each element, the windows whose extent it lies in."""
        length = self.length

        def at(places: Tensor, tap: Any) -> Tap:
            last = places + self.padding if is_always_one(self.stride) else (places + self.padding) // self.stride
            index = pointwise.minimum(last, length - 1) - tap
            return Tap(index, (index >= 0) & (places - self.start(index) < self.extent), weight and weight(index))

        return Taps(self.size, ceil_div(self.extent, self.stride), at)


def windows_of(
    x: Tensor, rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Window, ...]:
    taps = for_each_axis(kernel_size, rank, "kernel_size", 1)
    has_stride = stride is not None and not (isinstance(stride, Sequence) and not stride)
    strides = for_each_axis(stride, rank, "stride", 1) if has_stride else taps
    paddings, dilations = for_each_axis(padding, rank, "padding", 0), for_each_axis(dilation, rank, "dilation", 1)
    if any(width > count // 2 for width, count in zip(paddings, taps, strict=True)):
        raise ArgumentError(f"the padding {paddings} is more than half of the kernel_size {taps}")
    is_ceil = [bool(pinned_value(ceil_mode))] * rank
    windows = tuple(map(Window, x.shape[-rank:], taps, strides, paddings, dilations, is_ceil))
    if any(each.length < 1 for each in windows):
        raise ArgumentError(
            f"a window that spans {tuple(each.extent for each in windows)} does not fit the sizes {x.shape[-rank:]} "
            f"of the shape {x.shape}, with the padding {paddings}"
        )
    return windows


def _padded(x: Tensor, windows: Sequence[Window], fill: float) -> Tensor:
    widths = [(each.padding, each.padding + each.overhang) for each in windows]
    if not any(after for _, after in widths):
        return x
    return shapes.pad(x, [(0, 0)] * (x.ndim - len(windows)) + widths, value=fill)


def _view(x: Tensor, windows: Sequence[Window], tap: Sequence[int] | None = None) -> Tensor:
    """Of a padded array: one tap of each window, or else all of them along one more axis."""
    first, strides = x.ndim - len(windows), row_major_strides(x.shape)
    shape = [*x.shape[:first], *(each.length for each in windows)]
    pairs = list(zip(windows, strides[first:], strict=True))
    steps = [*strides[:first], *(each.stride * stride for each, stride in pairs)]
    within, counts = [each.dilation * stride for each, stride in pairs], [each.taps for each in windows]
    if tap is not None:
        return Tensor(nodes.strided(x.node, shape, steps, sum(map(operator.mul, tap, within))))
    return Tensor(nodes.strided(x.node, shape + counts, steps + within)).reshape(*shape, math.prod(counts))


def _element(x: Tensor, windows: Sequence[Window], tap: Sequence[int], fill: float) -> Tensor:
    """One tap of each window. At the edges a gather tests once for each vector, where a pad tests each element."""
    if not any(each.padding or each.overhang for each in windows):
        return _view(x, windows, tap)
    starts = map(Window.start, windows, _places_of_results(windows))
    places = [start + number * each.dilation for start, number, each in zip(starts, tap, windows, strict=True)]
    sizes, first = [each.size for each in windows], x.ndim - len(windows)
    is_inside = functools.reduce(operator.and_, ((at >= 0) & (at < n) for at, n in zip(places, sizes, strict=True)))
    index = pointwise.where(is_inside, flat_position(places, sizes), total := math.prod(sizes))
    value = indexing.take(x.reshape(*x.shape[:first], total), index, first, mode="fill")
    return pointwise.where(is_inside, value, fill) if fill else value


def _nearest(x: Tensor, windows: Sequence[Window], tap: Sequence[int]) -> tuple[Tensor, Tensor]:
    """One tap of each undilated window, and its index. A tap in the padding moves to the window's nearest element."""
    starts, sizes = map(Window.start, windows, _places_of_results(windows)), [each.size for each in windows]
    places = [
        pointwise.minimum(pointwise.maximum(start + number, 0), size - 1)
        for start, number, size in zip(starts, tap, sizes, strict=True)
    ]
    index, first = flat_position(places, sizes), x.ndim - len(windows)
    return indexing.take(x.reshape(*x.shape[:first], math.prod(sizes)), index, first, mode="fill"), index


def _taps_of(windows: Sequence[Window]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(each.taps) for each in windows))


def _places_of_results(windows: Sequence[Window]) -> list[Tensor]:
    largest = math.prod(each.size + each.extent for each in windows)
    return [places_along(each.length, len(windows) - 1 - axis, largest) for axis, each in enumerate(windows)]


def max_and_indices(x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """As in PyTorch, the last NaN wins, or else the first of the greatest elements. The padding never does."""
    least = -math.inf if x.dtype.is_float else int(np.iinfo(x.dtype.numpy).min)
    strides = row_major_strides(tuple(each.size for each in windows))
    starts = [each.start(places) for each, places in zip(windows, _places_of_results(windows), strict=True)]
    steps = [each.dilation * stride for each, stride in zip(windows, strides, strict=True)]
    corner = flat_position(starts, sizes := [each.size for each in windows])
    inside = [
        pointwise.where(start < 0, start % each.dilation, start) if each.padding else start
        for each, start in zip(windows, starts, strict=True)
    ]
    index = flat_position(inside, sizes)
    if is_unrolled([each.taps for each in windows]):
        is_padded, is_dense = any(x.padding or x.overhang for x in windows), all(x.dilation == 1 for x in windows)

        def candidate(tap: Sequence[int]) -> tuple[Tensor, Tensor]:
            if is_padded and is_dense:  # An element that is met twice changes nothing, and takes no select.
                return _nearest(x, windows, tap)
            at = corner + sum(map(operator.mul, tap, steps)) if any(tap) else index
            return _element(x, windows, tap, least), at

        (best, chosen), *others = map(candidate, _taps_of(windows))
        for value, at in others:
            wins = (value > best) | (value != value)
            best, chosen = pointwise.where(wins, value, best), pointwise.where(wins, at, chosen)
        return best, chosen
    values, counts = _view(_padded(x, windows, least), windows), [each.taps for each in windows]
    largest = math.prod(each.size + each.extent for each in windows)
    parts = [places_along(x, len(counts) - 1 - axis, largest) * steps[axis] for axis, x in enumerate(counts)]
    offsets, best = functools.reduce(operator.add, parts).flatten(), reductions.max(values, -1)
    # The offsets within the array rise with the taps, so one more reduction finds the winner's.
    ranks = pointwise.where(values != values, offsets, pointwise.where(values == best[..., None], -offsets, -largest))
    return best, pointwise.where(best == least, index, corner + abs(reductions.max(ranks, -1)))


def max_gradient(grad: Tensor, indices: Tensor, windows: Sequence[Window]) -> Tensor:
    return sum_of_chosen(grad, indices, [each.covering() for each in windows])


def _of_max(grad: Tensor, result: Tensor, x: Tensor, indices: Tensor, windows: Sequence[Window]) -> Any:
    return laid_out_as(max_gradient(grad, indices, windows), x, len(windows)), None


class Average(NamedTuple):
    windows: tuple[Window, ...]
    count_include_pad: bool
    divisor_override: int | None

    @property
    def _divisor(self) -> Size | None:
        """If all windows have the same one."""
        if self.divisor_override is not None:
            return self.divisor_override
        is_whole = all(not x.overhang and (self.count_include_pad or not x.padding) for x in self.windows)
        return math.prod(x.taps for x in self.windows) if is_whole else None

    def _count(self, window: Window, places: Tensor) -> Tensor:
        start, beyond = window.start(places), window.padding if self.count_include_pad else 0
        return pointwise.minimum(start + window.taps, window.size + beyond) - pointwise.maximum(start, -beyond)

    def of(self, x: Tensor) -> Tensor:
        windows = self.windows
        if is_unrolled([each.taps for each in windows]):
            total = functools.reduce(operator.add, (_element(x, windows, tap, 0) for tap in _taps_of(windows)))
        else:
            total = reductions.sum(_view(_padded(x, windows, 0), windows), -1)
        if (divisor := self._divisor) is None:
            divisor = functools.reduce(operator.mul, map(self._count, windows, _places_of_results(windows)))
        return widened(total) / divisor

    def gradient(self, grad: Tensor) -> Tensor:
        if (divisor := self._divisor) is not None:
            return weighted_sum(grad, [each.covering() for each in self.windows]) / divisor

        def weight(window: Window, places: Tensor) -> Tensor:
            return 1 / pointwise.maximum(self._count(window, places), 1).astype(widened(grad).dtype)

        return weighted_sum(grad, [each.covering(functools.partial(weight, each)) for each in self.windows])


class AdaptiveAverage(NamedTuple):
    """Element i of n averages the elements from `floor(i * size / n)` to before `ceil((i + 1) * size / n)`."""

    sizes: tuple[Size, ...]
    lengths: tuple[Size, ...]

    @property
    def _even(self) -> Average | None:
        pairs = list(zip(self.sizes, self.lengths, strict=True))
        if not all(divides(length, size) for size, length in pairs):
            return None
        return Average(tuple(Window(x, x // n, x // n, 0, 1, False) for x, n in pairs), True, None)

    def of(self, x: Tensor) -> Tensor:
        if even := self._even:
            return even.of(x)
        total = weighted_sum(x, list(map(_spanned, self.sizes, self.lengths)))
        places = [places_along(n, len(self.lengths) - 1 - axis) for axis, n in enumerate(self.lengths)]
        return total / functools.reduce(operator.mul, map(_span_length, self.sizes, self.lengths, places))

    def gradient(self, grad: Tensor) -> Tensor:
        if even := self._even:
            return even.gradient(grad)

        def covering(size: Size, length: Size) -> Taps:
            """The same rule, with the two sizes swapped, gives the windows that hold an element."""
            taps = _spanned(length, size)

            def at(places: Tensor, number: Any) -> Tap:
                tap = taps.at(places, number)
                return tap._replace(weight=1 / _span_length(size, length, tap.source).astype(widened(grad).dtype))

            return taps._replace(at=at)

        return weighted_sum(grad, list(map(covering, self.sizes, self.lengths)))


def adaptive_max_and_indices(x: Tensor, lengths: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """Over the windows of `AdaptiveAverage`. A short one repeats its last element."""
    rank, sources = len(lengths), []
    total = math.prod(sizes := x.shape[-rank:])
    for axis, (size, length) in enumerate(zip(sizes, lengths, strict=True)):
        start, end = _span(size, length, places_along(length, 2 * rank - 1 - axis, total))
        sources.append(pointwise.minimum(start + places_along(_spanned(size, length).count, rank - 1 - axis), end - 1))
    index = flat_position(sources, sizes)
    index = index.reshape(*lengths, math.prod(index.shape[rank:]))
    values = indexing.take(x.reshape(*x.shape[:-rank], total), index, -1, mode="fill")
    best = reductions.max(values, -1)
    ranks = pointwise.where(values != values, index, pointwise.where(values == best[..., None], -index, -total))
    return best, abs(reductions.max(ranks, -1))


def adaptive_max_gradient(grad: Tensor, indices: Tensor, sizes: Sequence[Size]) -> Tensor:
    return sum_of_chosen(grad, indices, list(map(_spanned, grad.shape[-len(sizes) :], sizes)))


def _span(size: Size, length: Size, places: Tensor) -> tuple[Tensor, Tensor]:
    if (size + 2) * (length + 2) >= 2**30:
        places = places.astype(dtypes.i64)
    return places * size // length, (places * size + (size + length - 1)) // length


def _span_length(size: Size, length: Size, places: Tensor) -> Tensor:
    start, end = _span(size, length, places)
    return end - start


def _spanned(size: Size, length: Size) -> Taps:
    def at(places: Tensor, tap: Any) -> Tap:
        start, end = _span(size, length, places)
        return Tap(start + tap, start + tap < end)

    return Taps(length, size // length if divides(length, size) else minimum(ceil_div(size, length) + 1, size), at)


_MAX_POOL = Composite("max_pool", _of_max)
_AVERAGE = Composite("average", lambda grad, result, x, average, rank: [laid_out_as(average.gradient(grad), x, rank)])


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        x: Any,
        /,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The max of each window, and perhaps its row-major position among the spatial axes. A NaN propagates."""
        x = checked_images(x, rank, max_pool.__name__, needs_floats=False)
        windows = windows_of(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        best, indices = max_and_indices(x, windows)
        indices = shapes.broadcast_to(indices, best.shape)
        result = _MAX_POOL(laid_out_as(best, x, rank), [x.node, indices.node], windows)
        return (result, laid_out_as(indices, x, rank, dtypes.i64)) if pinned_value(return_indices) else result

    max_pool.__name__ = max_pool.__qualname__ = f"max_pool{rank}d"
    return tensor_function(max_pool)


def _avg_pool(rank: int) -> Callable[..., Any]:
    def avg_pool(
        x: Any,
        /,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> Any:
        """The mean of each window. What `ceil_mode` adds beyond the padding is never counted."""
        x = checked_images(x, rank, avg_pool.__name__)
        average = average_of(x, rank, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
        return _AVERAGE(laid_out_as(average.of(x), x, rank), [x.node], average, rank)

    avg_pool.__name__ = avg_pool.__qualname__ = f"avg_pool{rank}d"
    return tensor_function(avg_pool)


def average_of(
    x: Tensor, rank: int, kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any, counts_pad: Any, divisor: Any
) -> Average:
    if divisor is not None and (divisor := as_integer(divisor, "divisor_override")) == 0:
        raise ArgumentError("divisor_override cannot be 0")
    windows = windows_of(x, rank, kernel_size, stride, padding, 1, ceil_mode)
    return Average(windows, bool(pinned_value(counts_pad)), divisor)


def adaptive_average(x: Tensor, lengths: Sequence[Size]) -> Tensor:
    rank = len(lengths)
    if not all(lengths):
        return Tensor(nodes.full((*x.shape[:-rank], *lengths), 0, x.dtype))
    average = AdaptiveAverage(x.shape[-rank:], tuple(lengths))
    return _AVERAGE(laid_out_as(average.of(x), x, rank), [x.node], average, rank)


def _adaptive_avg_pool(rank: int) -> Callable[..., Any]:
    def adaptive_avg_pool(x: Any, /, output_size: Any) -> Any:
        """The means of windows that cover the array evenly. A size of None keeps that of `x`."""
        x = checked_images(x, rank, adaptive_avg_pool.__name__)
        if isinstance(output_size, Sequence) and len(output_size) == rank:
            output_size = [old if new is None else new for old, new in zip(x.shape[-rank:], output_size, strict=True)]
        return adaptive_average(x, for_each_axis(output_size, rank, "output_size", 0))

    adaptive_avg_pool.__name__ = adaptive_avg_pool.__qualname__ = f"adaptive_avg_pool{rank}d"
    return tensor_function(adaptive_avg_pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
