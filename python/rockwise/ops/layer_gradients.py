"""The gradients of the products, softmax and the norms, on traced tensors.

Each takes the gradient of the result and the function's arguments, and gives one gradient for each leading argument,
with that argument's shape. A fusion drops those that nobody uses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rockwise.base.errors import UnsupportedError
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise, reductions
from rockwise.ops.matmul import matmul
from rockwise.ops.normalizations import along_axes


def _summed_to(shape: tuple[int, ...], grad: Tensor) -> Tensor:
    """Undoes a broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    return reductions.sum(grad, [axis for axis, size in enumerate(padded) if size != grad.shape[axis]]).reshape(shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _as_operand(grad: Tensor, operand: Tensor) -> Tensor:
    if operand.dtype.bits < 16:
        raise UnsupportedError(f"a product of {operand.dtype} has no gradient, which would have to be rounded to that")
    return grad.astype(operand.dtype)


def of_matmul(grad: Tensor, a: Tensor, b: Tensor, out_dtype: Any, precision: str | None) -> Sequence[Tensor]:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = grad.shape[: max(left.ndim, right.ndim) - 2]
    grad = _as_operand(grad, a).reshape(*batch, left.shape[-2], right.shape[-1])

    def product(x: Tensor, y: Tensor, like: Tensor) -> Tensor:
        return _summed_to(like.shape, matmul(x, y, out_dtype=accumulator_dtype(x.dtype), precision=precision))

    # A matrix that the whole batch shares gets its sum from the product itself.
    x, y = (_as_rows(left).T, _as_rows(grad)) if right.ndim == 2 else (left.mT, grad)
    return product(grad, right.mT, left).reshape(a.shape), product(x, y, right).reshape(b.shape)


def of_linear(grad: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, precision: str | None) -> Sequence[Any]:
    of_bias = None if bias is None else _summed_to(bias.shape, grad)
    if not x.dtype.is_float:
        return None, None, of_bias
    grad = _as_operand(grad, x)
    of_w = matmul(_as_rows(grad).T, _as_rows(x), precision=precision)
    return matmul(grad, w, precision=precision), of_w, of_bias


def of_softmax(grad: Tensor, result: Tensor, axes: Sequence[int]) -> Sequence[Tensor]:
    return [result * (grad - reductions.sum(grad * result, axes, keepdims=True))]


def of_log_softmax(grad: Tensor, result: Tensor, axes: Sequence[int]) -> Sequence[Tensor]:
    return [grad - pointwise.exp(result) * reductions.sum(grad, axes, keepdims=True)]


def of_layer_norm(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, axes: Sequence[int], eps: Any
) -> Sequence[Any]:
    variance, mean = reductions.var_mean(x, axes, keepdims=True)
    centered, of_weight = _of_scaling(grad, x - mean, pointwise.rsqrt(variance + eps), weight, axes)
    return centered - reductions.mean(centered, axes, keepdims=True), of_weight, _of_parameter(grad, bias, axes)


def of_rms_norm(grad: Tensor, x: Tensor, weight: Tensor | None, axes: Sequence[int], eps: Any) -> Sequence[Any]:
    return _of_scaling(grad, x, pointwise.rsqrt(reductions.mean(x * x, axes, keepdims=True) + eps), weight, axes)


def _of_scaling(grad: Tensor, x: Tensor, scale: Tensor, weight: Tensor | None, axes: Sequence[int]) -> Sequence[Any]:
    """Of `x * scale * weight`, where the scale brings the mean square of x to 1."""
    normal = x * scale
    weighted = grad if weight is None else grad * along_axes(weight, "weight", x.shape, axes)
    of_x = scale * (weighted - normal * reductions.mean(weighted * normal, axes, keepdims=True))
    return of_x, _of_parameter(grad * normal, weight, axes)


def _of_parameter(grad: Tensor, parameter: Tensor | None, axes: Sequence[int]) -> Tensor | None:
    if parameter is None:
        return None
    return _summed_to(along_axes(parameter, "parameter", grad.shape, axes).shape, grad).reshape(parameter.shape)
