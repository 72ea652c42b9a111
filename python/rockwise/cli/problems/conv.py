"""`conv`, for `rockwise gen` and `rockwise run`."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rockwise.cli.problems.kind import Array, Example, ProblemKind, random_array, shape_reader, size
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch
from rockwise.tuning.accuracy import Expected, expected_convolution, representable_in_tf32

if TYPE_CHECKING:
    from rockwise.api.conv_geometry import ConvGeometry


def _add_arguments(parser: argparse.ArgumentParser, needs_sizes: bool) -> None:
    add, at_run_time = parser.add_argument, "any, given at run time"
    add("--batch", type=size, default=2 if needs_sizes else None, help=f"default: {2 if needs_sizes else at_run_time}")
    meaning = "of the images, along one to three axes" + ("" if needs_sizes else "; ? is a size given at run time")
    default = "16x16" if needs_sizes else "?x?"
    add("--sizes", type=shape_reader(needs_sizes), default=default, help=f"{meaning} (default: %(default)s)")
    add("--channels", type=size, default=64, help="of the images (default: %(default)s)")
    add("--out-channels", type=size, default=64, help="of the result (default: %(default)s)")
    for flag, default in ("--taps", "3"), ("--stride", "1"), ("--dilation", "1"):
        add(flag, type=_counts, default=default, help="one for all axes, or as 3x1 (default: %(default)s)")
    meaning = "same, one width for all axes, or as 1x0; 0:1 pads only the end (default: %(default)s)"
    add("--padding", type=_padding, default="0", help=meaning)
    add("--groups", type=size, default=1, help="default: %(default)s")
    add("-t", "--dtype", default="f16", help="the dtype of the operands, or tf32 (default: %(default)s)")
    meaning = "the order of the axes: the channels last, or second (default: %(default)s)"
    add("--layout", type=str.lower, choices=("nhwc", "nchw"), default="nhwc", help=meaning)
    meaning = "the convolution, or the gradient of the images or of the weights (default: %(default)s)"
    add("--direction", type=str.lower, choices=("forward", "data", "weight"), default="forward", help=meaning)
    add("--bias", action="store_true", help="take a bias too")


def _counts(text: str) -> tuple[int, ...]:
    return tuple(map(size, re.split("[xX,]", text)))


def _padding(text: str) -> Any:
    if text.lower() in ("same", "valid"):
        return text.lower()
    return [tuple(map(size, part.split(":"))) for part in re.split("[xX,]", text)]


def _described(options: argparse.Namespace) -> dict[str, Any]:
    names = "batch sizes channels out_channels taps dtype stride padding dilation groups layout direction"
    return {name: getattr(options, name) for name in names.split()}


def _kernel(options: argparse.Namespace, arch: Arch) -> Kernel:
    from rockwise.api.conv_kernel import conv_kernel

    return conv_kernel(**_described(options), arch=arch, bias=options.bias)


def _example(options: argparse.Namespace, generator: np.random.Generator) -> Example:
    from rockwise.api.conv_geometry import conv_geometry

    geometry = conv_geometry(**_described(options))
    order, precision, out_dtype = geometry.order, geometry.convolution.precision, geometry.result_dtype
    operands = [random_array(generator, geometry.shapes[name], geometry.dtype) for name in geometry.operands]
    operands = [representable_in_tf32(x, np) if precision == "tf32" else x for x in operands]
    biases = [random_array(generator, (geometry.out_channels,), out_dtype)] if options.bias else []

    def product(first: Array, second: Array) -> Array:
        return _tap_by_tap(geometry, first, second).transpose(order)

    def expected() -> Expected:
        first, second = (x.astype(np.float64) for x in operands)
        bias = biases[0].astype(np.float64).reshape([-1 if axis == 1 else 1 for axis in order]) if biases else 0
        return expected_convolution(product, first, second, geometry.dtype, out_dtype, bias)

    inputs = *(np.ascontiguousarray(x.transpose(order)) for x in operands), *biases
    output = np.empty([geometry.result_shape[axis] for axis in order], out_dtype.numpy)
    return Example(f"conv {geometry}", inputs, output, expected)


def _tap_by_tap(geometry: ConvGeometry, first: Array, second: Array) -> Array:
    """The three directions are one sum of products, each for another of its three arrays."""
    axes, groups, _ = geometry.convolution
    given = dict(zip(geometry.operands, (first, second), strict=True))
    x, weight, grad = (given.get(name, np.zeros(shape)) for name, shape in geometry.shapes.items())
    widths = [(axis.padding, end) for axis, end in zip(axes, geometry.ends, strict=True)]
    padded = np.pad(x, [(0, 0), (0, 0), *widths])
    xs, grads = (each.reshape(len(x), groups, each.shape[1] // groups, *each.shape[2:]) for each in (padded, grad))
    weights, pixels = weight.reshape(groups, -1, *weight.shape[1:]), "xyz"[: len(axes)]
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        steps = zip(tap, axes, grad.shape[2:], strict=True)
        spans = (slice(t * x.dilation, t * x.dilation + (n - 1) * x.stride + 1, x.stride) for t, x, n in steps)
        views = {
            "x": (_part(xs, spans), f"ngc{pixels}"),
            "weight": (_part(weights, tap), "gkc"),
            "grad": (grads, f"ngk{pixels}"),
        }
        (a, of_a), (b, of_b) = map(views.pop, geometry.operands)
        ((result, of_result),) = views.values()
        result += np.einsum(f"{of_a},{of_b}->{of_result}", a, b, optimize=True)
    inner = (slice(start, start + length) for (start, _), length in zip(widths, x.shape[2:], strict=True))
    return {"forward": grad, "data": _part(padded, inner), "weight": weight}[geometry.direction]


def _part(array: Any, spatial: Iterable[int | slice]) -> Array:
    return array[(..., *spatial)]


CONV = ProblemKind("conv", "a convolution, or one of its gradients", _add_arguments, _kernel, _example)
