"""Reductions and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import rockwise as rw
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.table import Kind, register


def _axes(x: Tensor, dim: Any) -> Any:
    """To PyTorch, no axes are all of them, and a tensor with no axes has an axis 0."""
    return None if dim is None or dim == [] or not x.ndim else dim


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        """The operand arrives in the dtype that it is reduced in."""
        return function(x, _axes(x, dim), keepdims=keepdim)

    return reduce


def _over_listed_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Here an empty list means no axis."""
    return lambda x, dim=None, keepdim=False: x != 0 if dim == [] else _reduction(function)(x, dim, keepdim)


def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return rw.var_mean(x, _axes(x, dim), correction=1 if correction is None else correction, keepdims=keepdim)


def _with_position(value: Callable[..., Any], position: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: (_reduction(value)(*arguments), _reduction(position)(*arguments))


def _normalization(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, half_to_float: function(x, _axes(x, dim))


register(
    Kind.OTHER,
    {
        "sum.default sum.dim_IntList": _reduction(rw.sum),
        "mean.default mean.dim": _reduction(rw.mean),
        "prod.default prod.dim_int": _reduction(rw.prod),
        "amax.default max.default": _reduction(rw.max),
        "amin.default min.default": _reduction(rw.min),
        "argmax.default": _reduction(rw.argmax),
        "argmin.default": _reduction(rw.argmin),
        "any.default any.dim": _reduction(rw.any),
        "all.default all.dim": _reduction(rw.all),
        "any.dims": _over_listed_axes(rw.any),
        "all.dims": _over_listed_axes(rw.all),
        "logsumexp.default": _reduction(rw.logsumexp),
        "max.dim": _with_position(rw.max, rw.argmax),
        "min.dim": _with_position(rw.min, rw.argmin),
        "var_mean.correction": _variance,
        "var.correction": lambda *arguments, **options: _variance(*arguments, **options)[0],
        "std.correction": lambda *arguments, **options: rw.sqrt(_variance(*arguments, **options)[0]),
        "_softmax.default": _normalization(rw.softmax),
        "_log_softmax.default": _normalization(rw.log_softmax),
    },
)
