"""A row of a GEMM suite: its columns, and the arrays that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rockwise.base.dtypes import DType
from rockwise.runtime.memory import HOST, Device, Layout, layout_of, row_major_strides
from rockwise.tuning.suite_files import Column, SuiteFormat, dtype_among, one_of, positive_integer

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


def dense_layout(shape: Sequence[int], order: Sequence[int], dtype: DType, place: Device) -> Layout:
    """`order` has the axes as they lie in memory."""
    strides = row_major_strides(tuple(shape[axis] for axis in order))
    return layout_of(tuple(shape), tuple(strides[order.index(axis)] for axis in range(len(shape))), dtype, place)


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
