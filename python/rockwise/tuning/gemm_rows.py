"""A row of a GEMM suite: its columns, and the data on which a plain GEMM is checked and timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.runtime.arrays import torch_dtype
from rockwise.runtime.memory import HOST, Layout, layout_of
from rockwise.tuning.accuracy import expected_product, representable_in_tf32
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.suite_files import Column, SuiteFormat, dtype_among, one_of, positive_integer
from rockwise.tuning.timing import Buffers, Workload

_DTYPES = ("f64", "f32", "tf32", "f16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "i8")


@dataclass(frozen=True)
class GemmRow:
    name: str
    group: str
    batch: int
    m: int
    n: int
    k: int
    dtype: str  # A dtype's name, or tf32.
    a_layout: str
    b_layout: str

    @property
    def _precision(self) -> str | None:
        return dtype_and_precision(self.dtype)[1]

    @property
    def _element(self) -> DType:
        return dtype_and_precision(self.dtype)[0]

    def workload(self, gpu: Gpu, result: str | None = None, precision: str | None = None) -> Workload:
        out_dtype = as_dtype(result or result_dtype(self._element))

        def make_buffers() -> Buffers:
            c = gpu.torch.empty(self._shape("mn"), dtype=torch_dtype(out_dtype), device=gpu.device)
            return Buffers((self._operand(gpu, "mk", self.a_layout), self._operand(gpu, "kn", self.b_layout)), (c,))

        return Workload(make_buffers, lambda a, b: [expected_product(a, b, self._element, out_dtype, precision)])

    def _shape(self, axes: str) -> tuple[int, ...]:
        return (self.batch,) * (self.batch > 1) + tuple(getattr(self, axis) for axis in axes)

    def _operand(self, gpu: Gpu, axes: str, layout: str) -> Any:
        torch, shape = gpu.torch, self._shape(layout)
        dtype = torch_dtype(self._element)
        if self._element.is_float:
            stored = torch.randn(shape, dtype=torch.float32, device=gpu.device).to(dtype)
        else:
            stored = torch.randint(-128, 128, shape, dtype=dtype, device=gpu.device)
        if self._precision:
            stored = representable_in_tf32(stored, torch)
        return stored if layout == axes else stored.transpose(-1, -2)


def dense_layouts(
    sizes: tuple[int, int, int, int], dtype: DType, out_dtype: DType, orders: Sequence[str]
) -> list[Layout]:
    """Of a, b and c. `sizes` are batch, m, n and k, and each order names two axes as they lie in memory."""
    batch, size = sizes[0], dict(zip("mnk", sizes[1:], strict=True))
    layouts = []
    for axes, order, element in zip(("mk", "kn", "mn"), orders, (dtype, dtype, out_dtype), strict=True):
        rows, columns = size[axes[0]], size[axes[1]]
        strides = (columns, 1) if order == axes else (1, rows)
        layouts.append(layout_of((batch, rows, columns), (rows * columns, *strides), element, HOST))
    return layouts


GEMM_FORMAT = SuiteFormat(
    name="gemm",
    columns={
        "batch": Column(positive_integer, default="1"),
        "m": Column(positive_integer),
        "n": Column(positive_integer),
        "k": Column(positive_integer),
        "dtype": Column(dtype_among(*_DTYPES)),
        "a_layout": Column(one_of("mk", "km"), default="mk"),
        "b_layout": Column(one_of("kn", "nk"), default="kn"),
    },
    problem=GemmRow,
)
