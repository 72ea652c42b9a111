"""Ops whose results depend on no element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import rockwise as rw
from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import is_integer
from rockwise.graph.scalars import current_value
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.table import Kind, register


def _full(sizes: Sequence[int], value: Any, dtype: Any = None, **_: Any) -> Tensor:
    """A number keeps all its digits until it is rounded to the result's dtype."""
    return rw.full(sizes, value, dtypes.f64 if dtype is None and isinstance(current_value(value), float) else dtype)


def _arange(*bounds: Any, dtype: Any = None, **_: Any) -> Tensor:
    is_whole = all(map(is_integer, bounds))
    if not is_whole and dtype is not None and not dtype.is_floating_point:
        raise UnsupportedError("PyTorch rounds the bounds of a range of integers first")
    return rw.arange(*bounds, dtype=None if is_whole else dtypes.f64)


def _linspace(start: Any, end: Any, steps: int, dtype: Any = None, **_: Any) -> Tensor:
    """Each half counts from its own end, so both ends are exact."""
    dtype = dtypes.as_dtype(dtype or torch.get_default_dtype())
    if not dtype.is_float or dtype.bits < 32:
        raise UnsupportedError(f"how PyTorch rounds the steps of {dtype} depends on the device")
    start, end, places = rw.asarray(start, dtype), rw.asarray(end, dtype), rw.arange(steps)
    if steps == 1:
        return start.reshape(1)
    step = (end - start) / (steps - 1)
    return rw.where(places < steps // 2, start + step * places, end - step * (steps - 1 - places))


def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    exponents = _linspace(start, end, steps, **options)
    return rw.asarray(base, exponents.dtype) ** exponents


register(
    Kind.CREATION,
    {
        "full.default": _full,
        "scalar_tensor.default": lambda value, **options: _full((), value, **options),
        "zeros.default": lambda sizes, **_: rw.full(sizes, 0),
        "ones.default": lambda sizes, **_: rw.full(sizes, 1),
        "arange.default arange.start arange.start_step": _arange,
        "linspace.default": _linspace,
        "logspace.default": _logspace,
    },
)
register(
    Kind.POINTWISE,
    {
        "zeros_like.default empty_like.default": lambda x, **_: rw.full(x.shape, 0),
        "ones_like.default": lambda x, **_: rw.full(x.shape, 1),
        "full_like.default fill.Scalar": lambda x, value, dtype=None, **_: _full(x.shape, value, dtype or x.dtype),
        "new_zeros.default new_empty.default": lambda x, sizes, **_: rw.full(sizes, 0),
        "new_ones.default": lambda x, sizes, **_: rw.full(sizes, 1),
        "new_full.default": lambda x, sizes, value, dtype=None, **_: _full(sizes, value, dtype or x.dtype),
    },
)
