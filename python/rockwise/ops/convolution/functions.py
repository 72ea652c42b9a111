"""The convolutions, with PyTorch's arguments. Pointwise work on a result becomes the epilogue of its GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import check_precision, result_dtype
from rockwise.base.symbolic import Size, fixed
from rockwise.graph import nodes
from rockwise.graph.differentiation import Composite
from rockwise.graph.scalars import as_integer, as_integers
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of, tensor_function
from rockwise.ops.convolution.contractions import Axis
from rockwise.ops.convolution.products import Convolution
from rockwise.ops.images import for_each_axis, laid_out_as

_DTYPES = (dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16, dtypes.i8)


def gradients(
    grad: Tensor, x: Tensor, w: Tensor, convolution: Convolution, is_transposed: bool
) -> tuple[Tensor, Tensor]:
    """Of the images and of the weights."""
    rank, grad = x.ndim - 2, Tensor(nodes.convert(grad.node, x.dtype))
    if is_transposed:
        of_x, of_w = convolution.forward(grad, w, x.shape[2:]), convolution.of_weights(x, grad)
    else:
        of_x, of_w = convolution.of_images(grad, w, x.shape[2:]), convolution.of_weights(grad, x)
    return laid_out_as(of_x, x, rank), laid_out_as(of_w, w, rank)


_CONVOLVED = Composite("convolved", lambda grad, _, *others: gradients(grad, *others))


def convolve(
    x: Any,
    weight: Any,
    bias: Any,
    rank: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    precision: str | None = None,
    output_padding: Any = None,
) -> Tensor:
    """With an `output_padding`, even one of 0, it is the transposed convolution."""
    is_transposed = output_padding is not None
    given, w = Tensor(node_of(x)), Tensor(node_of(weight))
    _check_operands(given, w, rank, f"conv{'_transpose' * is_transposed}{rank}d")
    x = given if given.ndim == rank + 2 else given[None]
    convolution, ends = convolution_of(w, stride, padding, dilation, groups, precision, is_transposed)
    _check_channels(x, w, convolution.groups, is_transposed)
    if is_transposed:
        result = convolution.of_images(x, w, _transposed_lengths(x, convolution.axes, ends, output_padding))
    else:
        result = convolution.forward(x, w, _lengths(x, convolution.axes, ends))
    dtype = result_dtype(x.dtype)
    result = _CONVOLVED(Tensor(nodes.convert(result.node, dtype)), [x.node, w.node], convolution, is_transposed)
    if bias is not None:
        if (bias := Tensor(node_of(bias))).shape != result.shape[1:2]:
            raise ArgumentError(f"bias has shape {bias.shape}, but the result has {result.shape[1]} channels")
        result = result + bias.reshape(*bias.shape, *[1] * rank)
    result = laid_out_as(result, x, rank, result.dtype if result.dtype.is_float and not dtype.is_float else dtype)
    return result if given is x else result[0]


def convolution_of(
    w: Tensor, stride: Any, padding: Any, dilation: Any, groups: Any, precision: str | None, is_transposed: bool
) -> tuple[Convolution, list[int]]:
    """With the padding at the end of each axis."""
    check_precision(precision)
    rank, taps = w.ndim - 2, list(map(fixed, w.shape[2:]))
    if not all(taps):
        raise ArgumentError(f"the weights have shape {w.shape}, but need at least one tap along each axis")
    strides = list(map(fixed, for_each_axis(stride, rank, "stride", 1)))
    dilations = list(map(fixed, for_each_axis(dilation, rank, "dilation", 1)))
    if isinstance(padding, str):
        if is_transposed or padding not in ("same", "valid"):
            names = "integers" if is_transposed else "integers, 'same' or 'valid'"
            raise ArgumentError(f"padding must be {names}, not {padding!r}")
        if padding == "same" and set(strides) != {1}:
            raise ArgumentError(f"padding='same' needs strides of 1, not {tuple(strides)}")
        totals = [(count - 1) * step * (padding == "same") for count, step in zip(taps, dilations, strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    starts, ends = zip(*_widths(padding, rank), strict=True)
    if (groups := fixed(as_integer(groups, "groups"))) < 1:
        raise ArgumentError(f"groups must be at least 1, not {groups}")
    axes = tuple(map(Axis, taps, strides, starts, dilations))
    return Convolution(axes, groups, precision if w.dtype is dtypes.f32 else None), list(ends)


def _widths(padding: Any, rank: int) -> list[tuple[int, ...]]:
    given = list(padding) if isinstance(padding, Sequence) else [padding]
    pairs = [tuple(map(fixed, as_integers(each, "padding"))) for each in given]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) or min(pair) < 0 for pair in pairs):
        raise ArgumentError(
            f"padding must be one width, or a width or a (before, after) pair for each of the {rank} spatial axes, "
            f"and none may be negative, unlike {padding!r}"
        )
    return [pair * (2 // len(pair)) for pair in pairs] * (rank // len(pairs))


def _check_operands(x: Tensor, w: Tensor, rank: int, name: str) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        raise ArgumentError(f"{name} takes an array with {rank + 1} or {rank + 2} axes, not the shape {x.shape}")
    if w.ndim != rank + 2:
        raise ArgumentError(f"{name} takes weights with {rank + 2} axes, not the shape {w.shape}")
    if x.dtype is not w.dtype:
        raise ArgumentError(f"x has dtype {x.dtype} and weight has dtype {w.dtype}; cast one of them to the other's")
    if x.dtype not in _DTYPES:
        raise ArgumentError(f"{name} takes {' '.join(each.name for each in _DTYPES)}, not {x.dtype}")
    if not all(x.shape[-rank:]) and all(x.shape[:-rank]):
        raise ArgumentError(f"only the batch or the channels of {name} may be empty, unlike in the shape {x.shape}")


def _check_channels(x: Tensor, w: Tensor, groups: int, is_transposed: bool) -> None:
    weights = f"weights of shape {w.shape} in {groups} group{'s' * (groups > 1)}"
    if groups > 1 and fixed(w.shape[0]) % groups:
        raise ArgumentError(f"there can be no {weights}: the groups do not divide the first axis")
    if x.shape[1] != (wanted := w.shape[0] if is_transposed else w.shape[1] * groups):
        raise ArgumentError(f"{weights} take {wanted} channels, but x has {x.shape[1]}, in the shape {x.shape}")


def _lengths(x: Tensor, axes: Sequence[Axis], ends: Sequence[int]) -> list[Size]:
    padded = tuple(axis.padding + size + end for axis, size, end in zip(axes, x.shape[2:], ends, strict=True))
    if any(size < axis.extent for size, axis in zip(padded, axes, strict=True)):
        raise ArgumentError(
            f"weights that span {tuple(axis.extent for axis in axes)} do not fit the sizes {x.shape[2:]} of x, "
            f"which are {padded} with the padding"
        )
    return [(size - axis.extent) // axis.stride + 1 for size, axis in zip(padded, axes, strict=True)]


def _transposed_lengths(x: Tensor, axes: Sequence[Axis], ends: Sequence[int], output_padding: Any) -> list[Size]:
    added = for_each_axis(output_padding, len(axes), "output_padding", 0)
    if any(each >= max(axis.stride, axis.dilation) for each, axis in zip(added, axes, strict=True)):
        strides, dilations = tuple(axis.stride for axis in axes), tuple(axis.dilation for axis in axes)
        raise ArgumentError(
            f"output_padding {added} must be less than the stride {strides} or the dilation {dilations}"
        )
    lengths = [
        (size - 1) * axis.stride + axis.extent + each - axis.padding - end
        for size, axis, each, end in zip(x.shape[2:], axes, added, ends, strict=True)
    ]
    if any(length < 1 for length in lengths):
        raise ArgumentError(f"the sizes {x.shape[2:]} of x would become {tuple(lengths)}: the padding is too wide")
    return lengths


def _convolution(rank: int) -> Any:
    def function(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        *,
        precision: str | None = None,
    ) -> Any:
        """As PyTorch's. `x` is (batch, channels, pixels...), and `weight` (result's channels, channels / groups,
        taps...). The padding of an axis may also be a (before, after) pair. i8 gives i32."""
        return convolve(x, weight, bias, rank, stride, padding, dilation, groups, precision)

    function.__name__ = function.__qualname__ = f"conv{rank}d"
    return tensor_function(function)


def _transposed_convolution(rank: int) -> Any:
    def function(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
        *,
        precision: str | None = None,
    ) -> Any:
        """As PyTorch's. `x` is (batch, channels, pixels...), and `weight` (channels, result's channels / groups,
        taps...)."""
        added = for_each_axis(output_padding, rank, "output_padding", 0)
        return convolve(x, weight, bias, rank, stride, padding, dilation, groups, precision, added)

    function.__name__ = function.__qualname__ = f"conv_transpose{rank}d"
    return tensor_function(function)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))
