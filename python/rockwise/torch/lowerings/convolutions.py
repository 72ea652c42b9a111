"""Convolution, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import fixed
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.ops.convolution.functions import convolution_of, convolve, gradients
from rockwise.runtime.memory import row_major_strides
from rockwise.torch.lowerings.table import Kind, register


def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    output_padding: Any,
    groups: Any,
    precision: str | None = None,
) -> Tensor:
    if not x.dtype.is_float:
        raise UnsupportedError(f"PyTorch sums a convolution of {x.dtype} in that type")
    x, w, bias = _with_fixed_sizes(x, [1]), _with_fixed_sizes(w), bias if bias is None else _with_fixed_sizes(bias)
    added = output_padding if is_transposed else None
    return convolve(x, w, bias, w.ndim - 2, stride, padding, dilation, groups, precision, added)


def _backward(
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    output_padding: Any,
    groups: Any,
    are_wanted: Sequence[bool],
    precision: str | None = None,
) -> list[Tensor]:
    """Those that are not wanted have no user, and so no kernel."""
    grad, x, w = _with_fixed_sizes(grad, [1]), _with_fixed_sizes(x, [1]), _with_fixed_sizes(w)
    convolution, _ = convolution_of(w, stride, padding, dilation, groups, precision, is_transposed)
    return [*gradients(grad, x, w, convolution, is_transposed), rw.sum(grad, (0, *range(2, grad.ndim)))]


def _with_fixed_sizes(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`dynamic=True` makes the sizes of weights symbolic too, unless those are parameters."""
    shape = [fixed(size) if axes is None or axis in axes else size for axis, size in enumerate(x.shape)]
    return Tensor(nodes.strided(x.node, shape, row_major_strides(x.shape)))


register(Kind.CONVOLUTION, {"convolution.default": _convolution, "convolution_backward.default": _backward})
