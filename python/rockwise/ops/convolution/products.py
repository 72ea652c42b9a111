"""A convolution, the gradient of its images and that of its weights. Each is one GEMM on views, with nothing unfolded.

All three take and give arrays in PyTorch's order of axes. Their nodes read the operands with the channels last, split
by group and padded to whole vectors. Planning copies an operand that does not lie so in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.base.symbolic import Size, ceil_div, fixed, is_always_one, is_zero, maximum
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.operands import as_operand, strides_and_offset
from rockwise.graph.primitives import Contraction
from rockwise.graph.tensor import Tensor
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops import reductions, shapes
from rockwise.ops.taps import widened
from rockwise.runtime.memory import row_major_strides
from rockwise.targets.archs import CACHE_LINE_BYTES

_MANY_GROUPS, _SMALL_GROUP, _FEW_TAPS = 4, 32, 2


class Axis(NamedTuple):
    """Along it, the tap `t` of the result's pixel `p` reads the pixel `p * stride + t * dilation - padding`."""

    taps: int = 1
    stride: int = 1
    padding: int = 0  # At the start. That at the end follows from the result's length.
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class Geometry(NamedTuple):
    """The attributes of a node. With no axes each pixel reads only itself, and the operands have one axis of pixels."""

    axes: tuple[Axis, ...]
    precision: str | None = None
    is_transposed: bool = False  # Whether it goes from the result's gradient to the images'.
    channels: int | None = None  # How many count, if others follow them that must not be read.

    def __str__(self) -> str:
        fields = zip(Axis._fields, zip(*self.axes, strict=True), strict=False)
        return ", ".join([*(f"{name} {x}" for name, x in fields), *["transposed"] * self.is_transposed]) or "1 tap"


class _OfImages(Contraction):
    writes_any_order = True

    def other_order(self, node: Node) -> StridedMap:
        """With the channels last."""
        first, channels, *pixels = map(SubAxis, node.shape, row_major_strides(node.shape))
        return StridedMap.flat([first, *pixels, channels])


class _Convolution(_OfImages):
    """Of images (pixels..., groups, channels) and weights (groups, result's channels, taps, channels)."""

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        operand = node.inputs[position]
        is_weights = self is CONVOLUTION and position == 1
        return (3, 1) if is_weights and operand.dtype.bits == 16 else (len(operand.shape) - 1,)


class _Depthwise(_OfImages):
    """Of images (pixels..., channels) and weights (taps, channels of a group, result's channels).

    Where a group has one channel, it reads the images in either order.
    """

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        if node.inputs[1].shape[1] > 1:
            return (len(node.inputs[position].shape) - 1,)
        images = strides_and_offset(node.inputs[0])
        return (2,) if position == 1 and (images is None or is_always_one(images[0][-1])) else ()


CONVOLUTION, DEPTHWISE_CONVOLUTION = _Convolution("convolution"), _Depthwise("depthwise_convolution")
WEIGHT_GRADIENT = _Convolution("convolution_weight_gradient")  # Of the result's gradient and the images.


class Convolution(NamedTuple):
    """Each method gives an accumulator. The weights are (result's channels, channels / groups, taps...)."""

    axes: tuple[Axis, ...]
    groups: int
    precision: str | None

    def forward(self, x: Tensor, w: Tensor, lengths: Sequence[Size]) -> Tensor:
        by_group = w.reshape(self.groups, w.shape[0] // self.groups, w.shape[1], math.prod(w.shape[2:]))
        return self._product(x, by_group.permute(0, 1, 3, 2), lengths, is_transposed=False)

    def of_images(self, grad: Tensor, w: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Pixels that are a stride apart have the same taps, so it computes whole strides."""
        by_group = w.reshape(self.groups, w.shape[0] // self.groups, w.shape[1], math.prod(w.shape[2:]))
        whole = [_rounded_up(size, axis.stride) for size, axis in zip(sizes, self.axes, strict=True)]
        result = self._product(grad, by_group.permute(0, 2, 3, 1), whole, is_transposed=True)
        return _cropped(result, (*result.shape[:2], *sizes))

    def of_weights(self, grad: Tensor, x: Tensor) -> Tensor:
        shape = (grad.shape[1], x.shape[1] // self.groups, *(axis.taps for axis in self.axes))
        if not (grad.size and x.size):
            return Tensor(nodes.full(shape, 0, accumulator_dtype(x.dtype)))
        if self._is_depthwise(shape[0] // self.groups, shape[1]):
            return self._of_depthwise_weights(grad, x).reshape(shape)
        if (count := self._groups_in_a_line(grad, x)) > 1:
            return self._of_weights_of_joined_groups(grad, x, count).reshape(shape)
        geometry = self._geometry(x, grad.shape[2:], is_transposed=False)
        operands = [self._channels_last(each, geometry) for each in (grad, x)]
        padded = (shape[0], operands[1].shape[-1], *shape[2:])
        result = nodes.add(WEIGHT_GRADIENT, operands, padded, accumulator_dtype(x.dtype), geometry)
        return _cropped(Tensor(result), shape)

    def _product(self, x: Tensor, w: Tensor, lengths: Sequence[Size], *, is_transposed: bool) -> Tensor:
        (_, results, taps, channels), dtype = w.shape, accumulator_dtype(x.dtype)
        shape = (x.shape[0], self.groups * results, *lengths)
        if not (x.size and w.size and math.prod(shape)):
            return Tensor(nodes.full(shape, 0, dtype))
        if self._is_depthwise(results, channels) or self._has_small_groups(w):
            weights = w.permute(2, 3, 0, 1).reshape(taps, fixed(channels), shape[1])
            operands = [x.permute(0, *range(2, x.ndim), 1).node, weights.node]
            geometry = Geometry(self.axes, None, is_transposed)
            return Tensor(nodes.add(DEPTHWISE_CONVOLUTION, list(map(as_operand, operands)), shape, dtype, geometry))
        if not is_transposed and self._has_few_channels(x):
            operands, geometry = self._with_taps_as_channels(x, w, lengths[-1])
        else:
            geometry = self._geometry(x, lengths, is_transposed=is_transposed)
            operands = [self._channels_last(x, geometry), _in_whole_vectors(w)]
        return Tensor(nodes.add(CONVOLUTION, operands, shape, dtype, geometry))

    def _has_few_channels(self, x: Tensor) -> bool:
        """And many taps along the last axis that read neighbours. Such images have to be copied in any case."""
        channels, last = x.shape[1], self.axes[-1]
        is_few = isinstance(channels, int) and channels * x.dtype.bytes < CHUNK_BYTES
        return is_few and self.groups == 1 and last.taps > _FEW_TAPS and last.dilation == 1

    def _with_taps_as_channels(self, x: Tensor, w: Tensor, length: Size) -> tuple[list[Node], Geometry]:
        """The taps along the last axis read one run of memory, so they count as the channels of a single tap.

        The runs overlap. A pixel is padded only as far as makes each run start on a vector, and end on half of one.
        """
        (*others, last), vector, (_, results, _, channels) = self.axes, CHUNK_BYTES // x.dtype.bytes, w.shape
        padded = _rounded_up(
            channels, max(vector // math.gcd(vector, last.stride), vector // math.gcd(vector, 2 * last.taps))
        )
        step, run = last.stride * padded, last.taps * padded
        whole = _rounded_up(run, vector)
        width = (length - 1) * last.stride + _rounded_up(ceil_div(whole, padded), vector // math.gcd(vector, padded))
        pixels = as_operand(x.permute(0, *range(2, x.ndim), 1).node)
        *leading, size, _ = pixels.shape
        widths = [(last.padding, width - last.padding - size), (0, padded - channels)]
        images = shapes.pad(Tensor(pixels), [(0, 0)] * len(leading) + widths)
        strides = *row_major_strides(images.shape)[:-2], step, 0, 1
        runs = nodes.strided(images.node, (*leading, length, 1, whole), strides)
        weights = shapes.pad(Tensor(as_operand(w.node)), [(0, 0)] * 3 + [(0, padded - channels)])
        geometry = Geometry((*others, Axis()), self.precision, channels=run if run < whole else None)
        return [runs, _in_whole_vectors(weights.reshape(1, results, -1, run))], geometry

    def _is_depthwise(self, results: Size, channels: Size) -> bool:
        return not is_always_one(self.groups) and results == channels == 1

    def _has_small_groups(self, w: Tensor) -> bool:
        """Whether a tile should take several groups. With one, it would mostly load and multiply padding."""
        groups, results, _, channels = w.shape
        are_known = isinstance(results, int) and isinstance(channels, int)
        most = _SMALL_GROUP if w.dtype.bits == 16 else thread_vector(w.dtype)
        if not (are_known and results == channels and most % channels == 0):
            return False
        return groups >= (_MANY_GROUPS if channels < _SMALL_GROUP else 2)

    def _geometry(self, x: Tensor, lengths: Sequence[Size], *, is_transposed: bool) -> Geometry:
        is_pointwise = all(axis[:3] == Axis()[:3] for axis in self.axes) and x.shape[2:] == tuple(lengths)
        return Geometry((), self.precision) if is_pointwise else Geometry(self.axes, self.precision, is_transposed)

    def _channels_last(self, x: Tensor, geometry: Geometry) -> Node:
        pixels = (x.shape[0], *x.shape[2:])
        pixels = pixels if geometry.axes else (math.prod(pixels),)
        return _in_whole_vectors(
            x.permute(0, *range(2, x.ndim), 1).reshape(*pixels, self.groups, x.shape[1] // self.groups)
        )

    def _groups_in_a_line(self, grad: Tensor, x: Tensor) -> int:
        """How many of them can be joined, so that the channels of neither operand exceed a cache line."""
        widest = maximum(grad.shape[1], x.shape[1])
        if not (isinstance(widest, int) and isinstance(self.groups, int) and x.dtype.bits == 16):
            return 1
        most = CACHE_LINE_BYTES // x.dtype.bytes * self.groups // widest
        return max((count for count in range(1, most + 1) if self.groups % count == 0), default=1)

    def _of_weights_of_joined_groups(self, grad: Tensor, x: Tensor, count: int) -> Tensor:
        """The gradient for wider groups has that of ours on its diagonal, and takes whole lines to compute."""
        joined = self._replace(groups=self.groups // count).of_weights(grad, x)
        results, channels = grad.shape[1] // self.groups, x.shape[1] // self.groups
        taps, row = math.prod(joined.shape[2:]), math.prod(joined.shape[1:])
        shape = self.groups // count, count, results, channels * taps
        strides = count * results * row, results * row + channels * taps, row, 1
        return Tensor(nodes.strided(joined.node, shape, strides))

    def _of_depthwise_weights(self, grad: Tensor, x: Tensor) -> Tensor:
        """No product is shared, so this is a reduction over a view of the windows."""
        rank, lengths = len(self.axes), grad.shape[2:]
        widths = [
            (axis.padding, maximum((length - 1) * axis.stride + axis.extent - axis.padding - size, 0))
            for axis, length, size in zip(self.axes, lengths, x.shape[2:], strict=True)
        ]
        padded = shapes.pad(Tensor(as_operand(x.node)), [(0, 0), (0, 0), *widths])
        of_image, of_channel, *others = row_major_strides(padded.shape)
        pairs = list(zip(self.axes, others, strict=True))
        strides = [of_image, of_channel, *(x.stride * y for x, y in pairs), *(x.dilation * y for x, y in pairs)]
        windows = Tensor(nodes.strided(padded.node, [*grad.shape, *(axis.taps for axis in self.axes)], strides))
        products = widened(windows) * widened(grad).reshape(*grad.shape, *[1] * rank)
        return reductions.sum(products, (0, *range(2, 2 + rank)))


def thread_vector(dtype: DType) -> int:
    """How many channels a thread of the depthwise kernel holds."""
    return CHUNK_BYTES // max(dtype.bytes, 2)


def _rounded_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def _in_whole_vectors(x: Tensor) -> Node:
    operand, vector, length = Tensor(as_operand(x.node)), CHUNK_BYTES // x.dtype.bytes, x.shape[-1]
    if is_zero(length % vector):
        return operand.node
    return shapes.pad(operand, [(0, 0)] * (x.ndim - 1) + [(0, _rounded_up(length, vector) - length)]).node


def _cropped(result: Tensor, shape: Sequence[Size]) -> Tensor:
    return Tensor(nodes.strided(result.node, shape, row_major_strides(result.shape)))
