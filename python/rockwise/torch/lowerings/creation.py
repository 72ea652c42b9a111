"""Ops whose results depend on no element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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


register(
    Kind.CREATION,
    {
        "full.default": _full,
        "scalar_tensor.default": lambda value, **options: _full((), value, **options),
        "zeros.default": lambda sizes, **_: rw.full(sizes, 0),
        "ones.default": lambda sizes, **_: rw.full(sizes, 1),
        "arange.default arange.start arange.start_step": _arange,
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
