"""Matrix products."""

from __future__ import annotations

from typing import Any

import rockwise as rw
from rockwise.base.errors import UnsupportedError
from rockwise.graph.tensor import Tensor
from rockwise.torch.lowerings.pointwise import times
from rockwise.torch.lowerings.table import Kind, register


def _product(a: Tensor, b: Tensor, precision: str | None = None) -> Tensor:
    if not a.dtype.is_float or a.dtype.bits < 16:
        raise UnsupportedError(f"PyTorch sums a product of {a.dtype} in that type")
    return rw.matmul(a, b, precision=precision)


def _product_plus(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, **options: Any) -> Tensor:
    """As in BLAS, a term with a factor of 0 is not read, so a NaN in it does not spread."""
    product = _product(a, b, **options)
    product = times(product, alpha) if alpha and a.shape[-1] else rw.full(product.shape, 0, product.dtype)
    return product + times(bias, beta) if beta else product


register(
    Kind.MATMUL,
    {
        "mm.default bmm.default mv.default dot.default": _product,
        "addmm.default baddbmm.default addmv.default": _product_plus,
    },
)
register(Kind.MATMUL, {"_int_mm.default": rw.matmul})


def _grouped(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    if bias is not None:
        raise UnsupportedError("it has a bias, which PyTorch does not define yet")
    return rw.grouped_matmul(a, b, offs, out_dtype=out_dtype)


register(Kind.OTHER, {"_grouped_mm.default": _grouped})
