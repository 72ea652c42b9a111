"""`conv_kernel`: a convolution or one of its gradients for a given arch, to save or to write as C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise.api.conv_geometry import ConvGeometry, conv_geometry
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import result_dtype
from rockwise.base.symbolic import Size, symbol
from rockwise.fusion.graph_kernel import graph_kernel
from rockwise.fusion.host_numbers import formula_of
from rockwise.fusion.parameters import ArrayParameter
from rockwise.fusion.requirements import Requirement
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch, find_arch

_TYPICAL_BATCH, _TYPICAL_LENGTH = 32, 64


def conv_kernel(
    batch: int | None = None,
    sizes: Sequence[int | None] = (None, None),
    channels: int = 64,
    out_channels: int = 64,
    taps: int | Sequence[int] = 3,
    dtype: Any = "f16",
    arch: str | Arch = "sm_90a",
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "nhwc",
    direction: str = "forward",
    bias: bool = False,
    precision: str | None = None,
) -> Kernel:
    """A kernel for a convolution of images with these `sizes`. A batch or a size of None is taken at run time.

    All arrays have their axes in the order of `layout`: "nhwc" has the channels last, and "nchw" second. The kernel
    takes (x, weight) in the direction "forward", (grad, weight) in "data", and (grad, x) in "weight".
    """
    options = stride, padding, dilation, groups, layout, direction, precision
    geometry = conv_geometry(batch, sizes, channels, out_channels, taps, dtype, *options)
    if not isinstance(bias, bool) or (bias and direction != "forward"):
        raise ArgumentError("bias says whether the kernel takes one: it is False, or True in the direction 'forward'")
    named = _NamedSizes(geometry)
    shapes = {
        "x": (named.batch, geometry.channels, *named.sizes),
        "weight": geometry.weight_shape,
        "grad": (named.batch, geometry.out_channels, *named.lengths),
    }
    parameters = [
        ArrayParameter(name, geometry.dtype, tuple(shapes[name][axis] for axis in geometry.order))
        for name in geometry.operands
    ]
    parameters += [ArrayParameter("bias", result_dtype(geometry.dtype), (geometry.out_channels,))] * bias

    def build(first: Tensor, second: Tensor, *others: Any) -> list[Tensor]:
        first, second = (x.permute(*map(geometry.order.index, range(x.ndim))) for x in (first, second))
        if direction == "forward":
            return [geometry.forward(first, second, *others).permute(*geometry.order)]
        if direction == "weight":
            result = geometry.convolution.of_weights(first, second)
        else:
            result = geometry.convolution.of_images(first, second, named.of_images(first.shape[2:], others))
        return [Tensor(nodes.convert(result.node, geometry.dtype)).permute(*geometry.order)]

    return graph_kernel(
        "conv" if direction == "forward" else f"conv_{direction}_gradient",
        parameters,
        build,
        find_arch(arch),
        examples=named.examples,
        is_tuned_to_examples=False,
        requirements=named.requirements,
        result_sizes=named.result_sizes,
    )


class _NamedSizes:
    """Those of the images, and the lengths of the convolution's result. Each is a number, or the name of one."""

    def __init__(self, geometry: ConvGeometry) -> None:
        self._geometry, self.batch = geometry, "batch" if geometry.batch is None else geometry.batch
        self.sizes, self.lengths = list[int | str](), list[int | str]()
        self.examples, self.requirements, self.result_sizes = (
            {"batch": _TYPICAL_BATCH},
            list[Requirement](),
            list[str](),
        )
        names = ("depth", "height", "width")[-len(geometry.sizes) :]
        for number, (name, size, axis) in enumerate(zip(names, geometry.sizes, geometry.convolution.axes, strict=True)):
            if size is not None:
                self.sizes.append(size)
                self.lengths.append(geometry.length(number, size))
                continue
            formula = formula_of(geometry.length(number, symbol(name, least=1)))
            self.sizes.append(name)
            self.lengths.append(length := name if formula == name else f"out_{name}")
            self.examples[name] = _TYPICAL_LENGTH * axis.stride + axis.extent
            self.examples[length] = geometry.length(number, self.examples[name])
            # With a stride, several sizes give one length, so only the images' gradient itself can say which is meant.
            if geometry.direction == "data" and axis.stride > 1:
                self.result_sizes.append(name)
            if geometry.direction == "data" and (least := geometry.length(number, 1)) > 1:
                self.requirements.append(Requirement(str(least), length, is_equality=False))
            if name in self.result_sizes or (geometry.direction == "weight" and length != name):
                self.requirements.append(Requirement(length, formula, is_equality=True))

    def of_images(self, lengths: Sequence[Size], result_sizes: Sequence[Size]) -> list[Size]:
        given = dict(zip(self.result_sizes, result_sizes, strict=True))
        return [
            size if isinstance(size, int) else given.get(size, length - self._geometry.length(number, 0))
            for number, (size, length) in enumerate(zip(self.sizes, lengths, strict=True))
        ]
