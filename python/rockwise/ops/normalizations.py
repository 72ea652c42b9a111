"""Softmax and the norms. Each reads a row once, if a block or a cluster can hold it."""

from __future__ import annotations

from typing import Any

from rockwise.base.errors import ArgumentError
from rockwise.graph import nodes
from rockwise.graph.differentiation import Composite
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise, reductions
from rockwise.ops.base import as_float, checked_axes, node_of, tensor_function
from rockwise.ops.reductions import SOFTMAX, Lines


def _as_floats(x: Any) -> Tensor:
    node = node_of(x)
    return Tensor(nodes.convert(node, as_float(node.dtype)))


def _of_softmax(grad: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...]) -> list[Tensor]:
    weights = result.astype(result.dtype)
    return [weights * (grad - reductions.sum(grad * weights, axes, keepdims=True))]


def _of_log_softmax(grad: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...]) -> list[Tensor]:
    return [grad - pointwise.exp(result.astype(result.dtype)) * reductions.sum(grad, axes, keepdims=True)]


# As PyTorch's do, these gradients need only the rounded result, which the next op often saves too.
_SOFTMAX, _LOG_SOFTMAX = Composite("softmax_result", _of_softmax), Composite("log_softmax_result", _of_log_softmax)


@tensor_function
def softmax(x: Any, /, axis: Any = -1) -> Any:
    """A row of -inf gives NaN."""
    x = _as_floats(x)
    row_max, row_sum = Lines(x, axis).reduce(SOFTMAX, x.dtype, [0, 0])
    return _SOFTMAX(pointwise.SOFTMAX_WEIGHT(x - row_max) * (1 / row_sum), [x.node], checked_axes(axis, x.ndim))


@tensor_function
def log_softmax(x: Any, /, axis: Any = -1) -> Any:
    """`x - logsumexp(x)`"""
    x = _as_floats(x)
    row_max, row_sum = Lines(x, axis).reduce(SOFTMAX, x.dtype, [0, 0])
    return _LOG_SOFTMAX(x - row_max - pointwise.log(row_sum), [x.node], checked_axes(axis, x.ndim))


@tensor_function
def layer_norm(x: Any, /, weight: Any = None, bias: Any = None, *, axis: Any = -1, eps: Any = 1e-5) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, in x's dtype. Both parameters have the shape of the axes."""
    x = _as_floats(x)
    variance, mean = reductions.var_mean(x, axis, keepdims=True)
    return _scaled((x - mean) * pointwise.rsqrt(variance + eps), weight, bias, axis)


@tensor_function
def rms_norm(x: Any, /, weight: Any = None, *, axis: Any = -1, eps: Any = 1e-5) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, in x's dtype. The weight has the shape of the axes."""
    x = _as_floats(x)
    return _scaled(x * pointwise.rsqrt(reductions.mean(x * x, axis, keepdims=True) + eps), weight, None, axis)


def _scaled(x: Tensor, weight: Any, bias: Any, axis: Any) -> Any:
    def spread(parameter: Any, name: str) -> Tensor:
        return Tensor(nodes.broadcast(along_axes(parameter, name, x.shape, axis).node, x.shape))

    result = x if weight is None else x * spread(weight, "weight")
    return nodes.convert((result if bias is None else result + spread(bias, "bias")).node, x.dtype)


def along_axes(parameter: Any, name: str, shape: tuple[int, ...], axis: Any) -> Tensor:
    """A norm's weight or bias, shaped so that it broadcasts to the input's `shape`."""
    axes = sorted(checked_axes(axis, len(shape)))
    node, wanted = node_of(parameter), tuple(shape[each] for each in axes)
    if node.shape == wanted:
        node = nodes.reshape(node, [size if each in axes else 1 for each, size in enumerate(shape)])
    elif len(node.shape) not in (0, len(shape)):
        raise ArgumentError(f"the {name} has shape {node.shape}, but the axes {axes} of {shape} are {wanted}")
    return Tensor(node)
