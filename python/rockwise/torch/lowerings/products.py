"""Matrix products."""

from __future__ import annotations

from typing import Any

import rockwise as rw
from rockwise.errors import UnsupportedError
from rockwise.fusion.tensor import Tensor
from rockwise.torch.lowerings.pointwise import times
from rockwise.torch.lowerings.table import Kind, register


def _product(a: Tensor, b: Tensor, precision: str | None = None) -> Tensor:
    if not a.dtype.is_float or a.dtype.bits < 16:
        raise UnsupportedError(f"PyTorch sums a product of {a.dtype} in that type")
    return rw.matmul(a, b, precision=precision)


def _product_plus(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, **options: Any) -> Tensor:
    product = times(_product(a, b, **options), alpha)
    return product + times(bias, beta) if beta else product


register(
    Kind.PRODUCT,
    {
        "mm.default bmm.default mv.default dot.default": _product,
        "addmm.default baddbmm.default addmv.default": _product_plus,
    },
)
register(Kind.PRODUCT, {"_int_mm.default": rw.matmul})
