"""Pooling, interpolation, and pads that copy from the edge."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size, divides
from rockwise.graph.primitives import Bounds
from rockwise.graph.tensor import Tensor
from rockwise.ops import pooling
from rockwise.ops.images import checked_images
from rockwise.ops.interpolation import Resizing
from rockwise.ops.taps import Tap, Taps, weighted_sum
from rockwise.torch.lowerings.table import Kind, register

UPSAMPLINGS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
    "_upsample_bilinear2d_aa": "bilinear",
    "_upsample_bicubic2d_aa": "bicubic",
}


def _pools(rank: int) -> dict[str, Callable[..., Any]]:
    def max_pool(x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: Any = False) -> Any:
        return getattr(rw, f"max_pool{rank}d")(x, size, stride, padding, dilation, ceil, True)

    def max_backward(grad: Tensor, x: Tensor, *others: Any) -> Tensor:
        return pooling.max_gradient(grad, others[-1], pooling.windows_of(x, rank, *others[:-1]))

    def adaptive_backward(grad: Tensor, x: Tensor) -> Tensor:
        if not grad.size:
            return rw.full(x.shape, 0)
        return pooling.AdaptiveAverage(x.shape[-rank:], grad.shape[-rank:]).gradient(grad)

    def even_windows(x: Tensor, lengths: Sequence[Size]) -> list[Size] | None:
        pairs = list(zip(x.shape[-rank:], lengths, strict=True))
        if not all(lengths):
            raise UnsupportedError("its result is empty")
        return [size // length for size, length in pairs] if all(divides(n, size) for size, n in pairs) else None

    def adaptive_max(x: Tensor, lengths: Sequence[Size]) -> Any:
        windows = even_windows(x, lengths)
        return max_pool(x, windows) if windows else pooling.adaptive_max_and_indices(x, lengths)

    def adaptive_max_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        if windows := even_windows(x, grad.shape[-rank:]):
            return max_backward(grad, x, windows, None, 0, 1, False, indices)
        return pooling.adaptive_max_gradient(grad, indices, x.shape[-rank:])

    return {
        f"adaptive_max_pool{rank}d.default": adaptive_max,
        f"adaptive_max_pool{rank}d_backward.default": adaptive_max_backward,
        f"max_pool{rank}d_with_indices.default": max_pool,
        f"max_pool{rank}d_with_indices_backward.default": max_backward,
        f"avg_pool{rank}d.default": getattr(rw, f"avg_pool{rank}d"),
        f"avg_pool{rank}d_backward.default": lambda grad, x, *rest: pooling.average_of(x, rank, *rest).gradient(grad),
        f"_adaptive_avg_pool{rank}d.default": getattr(rw, f"adaptive_avg_pool{rank}d"),
        f"_adaptive_avg_pool{rank}d_backward.default": adaptive_backward,
    }


def _resizing(name: str, x: Tensor, shape: Sequence[Size], lengths: Sequence[Size], options: Sequence[Any]) -> Resizing:
    mode, rank = UPSAMPLINGS[name], len(lengths)
    checked_images(x, rank, name, needs_floats="nearest" not in mode)
    align_corners, *factors = [False, *options] if "nearest" in mode else options
    factors = [x if x and x > 0 and not align_corners else None for x in [*factors, *[None] * (rank - len(factors))]]
    for size, length, factor in zip(shape[2:], lengths, factors, strict=True):
        if factor and length > size * factor:
            raise UnsupportedError("its result is longer than its scale allows")
        is_a_shortcut = factor and ((1 < factor < 2 and length <= size) or (2 < factor < 3 and length <= 2 * size))
        if is_a_shortcut and ("nearest" in mode or length <= size):
            raise UnsupportedError("at these sizes some of PyTorch's kernels ignore the scale, and others do not")
    return Resizing.to(lengths, shape, x.dtype, mode, factors, align_corners, name.endswith("_aa"))


def _upsample(name: str, x: Tensor, lengths: Sequence[Size], *options: Any) -> Tensor:
    return _resizing(name, x, x.shape, lengths, options).of(x)


def _upsample_backward(name: str, grad: Tensor, lengths: Sequence[Size], shape: Sequence[Size], *options: Any) -> Any:
    return _resizing(name, grad, shape, lengths, options).gradient(grad)


def _reflected(size: Size, before: Size, after: Size) -> tuple[Taps, Taps]:
    """The taps of the pad, and those of its gradient."""
    length = before + size + after

    def forward(places: Tensor, tap: Any) -> Tap:
        return Tap(size - 1 - abs(size - 1 - abs(places - before)))

    def backward(places: Tensor, tap: Any) -> Tap:
        index = (places, -places, 2 * (size - 1) - places)[tap] + before
        is_inside = (index >= 0) & (index < length)
        return Tap(index, is_inside & (places != (size - 1) * (tap - 1)) if tap else is_inside)

    return Taps(length, 1, forward), Taps(size, 3, backward)


def _replicated(size: Size, before: Size, after: Size) -> tuple[Taps, Taps]:
    length = before + size + after

    def forward(places: Tensor, tap: Any) -> Tap:
        return Tap(rw.clip(places - before, 0, size - 1))

    def backward(places: Tensor, tap: Any) -> Tap:
        index = rw.where(places == 0, 0, places + before) + tap
        return Tap(index, (index < length) & (forward(index, 0).source == places))

    return Taps(length, 1, forward), Taps(size, 1 + (before + after if size == 1 else max(before, after)), backward)


def _pad_taps(rule: Callable[..., tuple[Taps, Taps]], x: Tensor, widths: Sequence[Size], which: int) -> list[Taps]:
    if any(width < 0 for width in widths):
        raise UnsupportedError("it crops")
    axes = zip(x.shape[::-1], widths[::2], widths[1::2], strict=False)
    return [rule(*each)[which] for each in axes][::-1]


def _max_unpool(x: Tensor, indices: Tensor, sizes: Sequence[Size], *_: Any) -> Tensor:
    planes, pixels = math.prod(leading := x.shape[: -len(sizes)]), math.prod(x.shape[-len(sizes) :])
    zeros, operands = rw.full((planes, math.prod(sizes)), 0, x.dtype), (y.reshape(planes, pixels) for y in (indices, x))
    return rw.scatter(zeros, 1, *operands, mode=Bounds.RAISE_IF_NEGATIVE).reshape(*leading, *sizes)


def _pads(name: str, rule: Callable[..., tuple[Taps, Taps]]) -> dict[str, Callable[..., Any]]:
    def backward(grad: Tensor, x: Tensor, widths: Sequence[Size]) -> Tensor:
        return weighted_sum(grad, _pad_taps(rule, x, widths, 1))

    ops = [f"{name}_pad{rank}d" for rank in (1, 2, 3)]
    return {
        " ".join(f"{x}.default" for x in ops): lambda x, widths: weighted_sum(x, _pad_taps(rule, x, widths, 0)),
        " ".join(f"{x}_backward.default" for x in ops): backward,
    }


register(Kind.OTHER, _pools(2) | _pools(3) | _pads("reflection", _reflected) | _pads("replication", _replicated))
register(Kind.OTHER, {"max_unpool2d.default max_unpool3d.default": _max_unpool})
register(Kind.OTHER, {f"{x}.default": functools.partial(_upsample, x) for x in UPSAMPLINGS})
register(Kind.OTHER, {f"{x}_backward.default": functools.partial(_upsample_backward, x) for x in UPSAMPLINGS})
