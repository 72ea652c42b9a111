"""One convolution or gradient of one, as `conv_kernel`, the commands and the tuner describe it."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.api.gemm_kernel import size_or_name
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import check_precision, dtype_and_precision, result_dtype
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.graph import Graph
from rockwise.graph.tensor import Tensor
from rockwise.ops.convolution.functions import convolution_of, convolve, gradients
from rockwise.ops.convolution.products import Convolution
from rockwise.ops.images import for_each_axis
from rockwise.runtime.memory import Device, Layout
from rockwise.tuning.gemm_rows import dense_layout

LAYOUTS, DTYPES = ("nhwc", "nchw"), ("f64", "f32", "tf32", "f16", "bf16", "i8")
DIRECTIONS = {"forward": ("x", "weight"), "data": ("grad", "weight"), "weight": ("grad", "x")}  # What each reads.


class ConvGeometry(NamedTuple):
    """Its shapes are logical, with the channels second. None is a size that is taken at run time."""

    batch: int | None
    sizes: tuple[int | None, ...]
    channels: int
    out_channels: int
    convolution: Convolution
    ends: tuple[int, ...]  # The padding at the end of each axis.
    dtype: DType
    layout: str
    direction: str

    @property
    def operands(self) -> tuple[str, str]:
        return DIRECTIONS[self.direction]

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of each array, as they lie in memory."""
        rank = len(self.sizes) + 2
        return (0, *range(2, rank), 1) if self.layout == "nhwc" else tuple(range(rank))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.channels // self.convolution.groups, *(x.taps for x in self.convolution.axes)

    @property
    def shapes(self) -> dict[str, tuple[Any, ...]]:
        """Of fixed sizes."""
        lengths = [self.length(number, size) for number, size in enumerate(self.sizes)]
        x, grad = (self.batch, self.channels, *self.sizes), (self.batch, self.out_channels, *lengths)
        return {"x": x, "weight": self.weight_shape, "grad": grad}

    @property
    def result_shape(self) -> tuple[int, ...]:
        return next(shape for name, shape in self.shapes.items() if name not in self.operands)

    @property
    def result_dtype(self) -> DType:
        return result_dtype(self.dtype)

    def length(self, number: int, size: Size) -> Size:
        """Of the convolution's result, along this spatial axis."""
        axis = self.convolution.axes[number]
        return (size + axis.padding + self.ends[number] - axis.extent) // axis.stride + 1

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        (axes, groups, precision), rank = self.convolution, len(self.sizes)
        _, strides, starts, dilations = zip(*axes, strict=True)
        padding = list(zip(starts, self.ends, strict=True))
        return convolve(x, weight, bias, rank, strides, padding, dilations, groups, precision)

    def arguments(self, place: Device) -> list[Layout]:
        """Those of `computed`."""
        return [dense_layout(shape, self.order, self.dtype, place) for shape in self.shapes.values()]

    def computed(self, x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        """As a model does, so that the kernels are those that it would run. Of one array only the layout is used."""
        if self.direction == "forward":
            return self.forward(x, weight)
        return gradients(grad, x, weight, self.convolution, is_transposed=False)[self.direction == "weight"]

    def __str__(self) -> str:
        (axes, groups, precision), shapes = self.convolution, self.shapes
        _, strides, starts, dilations = zip(*axes, strict=True)
        padding = [x if x == y else f"{x}:{y}" for x, y in zip(starts, self.ends, strict=True)]
        options = {"stride": (strides, 1), "padding": (padding, 0), "dilation": (dilations, 1), "groups": ([groups], 1)}
        words = [_joined(shapes["x"]), "by", _joined(shapes["weight"])]
        for name, (values, usual) in options.items():
            if set(values) != {usual}:
                words += [name, _joined(values if len(set(values)) > 1 else values[:1])]
        return " ".join([*words, precision or self.dtype.name, self.layout, self.direction])


def _joined(values: Sequence[object]) -> str:
    return "x".join(map(str, values))


def conv_geometry(
    batch: Any,
    sizes: Any,
    channels: Any,
    out_channels: Any,
    taps: Any,
    dtype: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    layout: str,
    direction: str,
    precision: str | None = None,
) -> ConvGeometry:
    """It checks all of these."""
    for name, value, choices in (("layout", layout, LAYOUTS), ("direction", direction, tuple(DIRECTIONS))):
        if value not in choices:
            raise ArgumentError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")
    dtype, precision = dtype_and_precision(dtype, precision)
    check_precision(precision)
    if dtype.name not in DTYPES or (dtype is dtypes.i8 and direction != "forward"):
        raise ArgumentError(f"a convolution takes {' '.join(DTYPES)}, and its gradients all but i8, not {dtype}")
    if not isinstance(sizes, Sequence) or not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"sizes is {sizes!r}, but must have a size or None for each of one to three spatial axes")
    given = [("batch", batch), *(("a size of the images", size) for size in sizes)]
    batch, *sizes = (size if isinstance(size := size_or_name(*each), int) else None for each in given)
    for name, count in (("channels", channels), ("out_channels", out_channels), ("groups", groups)):
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or not 1 <= int(count) < 2**31:
            raise ArgumentError(f"{name} is {count!r}, but must be a count above 0")
    channels, out_channels, groups = int(channels), int(out_channels), int(groups)
    if channels % groups or out_channels % groups:
        raise ArgumentError(f"{groups} groups do not divide both {channels} channels and the result's {out_channels}")
    with Graph().being_traced():
        shape = out_channels, channels // groups, *for_each_axis(taps, len(sizes), "taps", 1)
        weight = Tensor(nodes.argument(0, shape, dtype, None))
        convolution, ends = convolution_of(weight, stride, padding, dilation, groups, precision, is_transposed=False)
    geometry = ConvGeometry(
        batch, tuple(sizes), channels, out_channels, convolution, tuple(ends), dtype, layout, direction
    )
    for number, (size, axis) in enumerate(zip(sizes, convolution.axes, strict=True)):
        if size == 0:
            raise ArgumentError(f"only the batch of a convolution may be empty, unlike the sizes {tuple(sizes)}")
        if size is not None and geometry.length(number, size) < 1:
            padded = axis.padding + size + ends[number]
            raise ArgumentError(
                f"weights that span {axis.extent} do not fit the size {size} of x, which is {padded} with the padding"
            )
    return geometry
