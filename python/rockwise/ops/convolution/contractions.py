"""The nodes that convolutions become: their attributes, and the order in which each reads its operands."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from rockwise.base.dtypes import DType
from rockwise.base.symbolic import divides, example, is_always_one
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.operands import is_stored_as_read, strides_and_offset
from rockwise.graph.primitives import Contraction
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.matmul import MATMUL
from rockwise.runtime.memory import row_major_strides

_FEW_TAPS = 2
_LONG_PLANE = 128  # Pixels, which fill the tiles of a matmul.
_WINDOW_BYTES = 320  # What a thread can hold of a pixel's window, and LDS of a tile of those.


class Axis(NamedTuple):
    """Along it, the tap `t` of the result's pixel `p` reads the pixel `p * stride + t * dilation - padding`."""

    taps: int = 1
    stride: int = 1
    padding: int = 0  # At the start. That at the end follows from the result's length.
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_long_run(self) -> bool:
        """Whether it has many taps, which read neighbours."""
        return self.taps > _FEW_TAPS and self.dilation == 1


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

    def without_copies(self, node: Node) -> Node | None:
        """With one tap and one group, it is a batched matmul of the weights and the images' planes."""
        (images, weights), (batch, results, *lengths) = node.inputs, node.shape
        if self is not CONVOLUTION or node.attrs.axes or not is_always_one(weights.shape[0]):
            return None
        pixels, channels = math.prod(lengths), images.shape[-1]
        if not lies_in_planes(planes := nodes.permute(nodes.reshape(images, (batch, pixels, channels)), (0, 2, 1))):
            return None
        weights = nodes.broadcast(nodes.reshape(weights, (1, results, channels)), (batch, results, channels))
        product = nodes.add(MATMUL, [weights, planes], (batch, results, pixels), node.dtype, node.attrs.precision)
        return nodes.reshape(product, node.shape)


class _Depthwise(_OfImages):
    """Of images (pixels..., channels) and weights (taps, channels of a group, result's channels).

    Where a group has one channel, it reads the images in either order.
    """

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        if node.inputs[1].shape[1] > 1:
            return (len(node.inputs[position].shape) - 1,)
        return (2,) if position == 1 and _has_channels_last(node.inputs[0]) else ()

    def follows_its_result(self, position: int) -> bool:
        return position == 0


class _DepthwiseGradient(_OfImages):
    """Of the result's gradient and the images, both (pixels..., channels), which must lie in the same order."""

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        return (len(node.shape) - 1,) if any(map(_has_channels_last, node.inputs)) else ()


class _FewChannels(_OfImages):
    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        return (2,) if position else ()


class _FewChannelsGradient(_OfImages):
    """Of the result's gradient (pixels..., 1, channels), and images (pixels..., channels) with any strides."""

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        return () if position else (len(node.inputs[0].shape) - 1,)


def _has_channels_last(operand: Node) -> bool:
    """One that has to be copied will have."""
    found = strides_and_offset(operand)
    return found is None or is_always_one(found[0][-1])


CONVOLUTION, DEPTHWISE_CONVOLUTION = _Convolution("convolution"), _Depthwise("depthwise_convolution")
WEIGHT_GRADIENT = _Convolution("convolution_weight_gradient")  # Of the result's gradient and the images.
DEPTHWISE_WEIGHT_GRADIENT = _DepthwiseGradient("depthwise_weight_gradient")
# Of images (pixels..., channels) with any strides, and row-major weights (result's channels, steps, taps and channels).
FEW_CHANNELS_CONVOLUTION = _FewChannels("few_channels_convolution")
FEW_CHANNELS_WEIGHT_GRADIENT = _FewChannelsGradient("few_channels_weight_gradient")


def lies_in_planes(images: Node) -> bool:
    """Whether images (batch, channels, pixels) are bound to lie in that order, in which a matmul reads them fast."""
    pixels, found = images.shape[2], strides_and_offset(images)
    is_long = divides(CHUNK_BYTES // images.dtype.bytes, pixels) and example(pixels) >= _LONG_PLANE
    return is_long and not is_stored_as_read(images) and found is not None and is_always_one(found[0][2])


def thread_vector(dtype: DType) -> int:
    """How many channels a thread of the depthwise kernel holds."""
    return CHUNK_BYTES // max(dtype.bytes, 2)


def unrolled_axes(axes: Sequence[Axis], pixel_bytes: int) -> int:
    """With few channels, a step takes all the taps of so many last axes."""
    windows = itertools.accumulate((axis.taps for axis in reversed(axes)), operator.mul)
    return sum(taps * pixel_bytes <= _WINDOW_BYTES for taps in windows)
