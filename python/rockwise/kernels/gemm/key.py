"""What makes two products the same problem."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import ceil_div, size_class

_BATCHES, _SIDES, _DEPTHS = (8, 128), (16, 64, 256, 1024, 2048, 4096, 8192), (512, 4096)


@dataclass(frozen=True)
class GemmKey:
    """A product as the kernel sees it: after `matmul` has folded its batch axes, and made its output row-major."""

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    out_dtype: str
    a_layout: Literal["mk", "km"]
    b_layout: Literal["kn", "nk"]
    precision: Literal["tf32", "fast"] | None

    @classmethod
    def of(
        cls,
        sizes: tuple[int, int, int, int],
        dtype: DType,
        out_dtype: DType,
        a_layout: str,
        b_layout: str,
        precision: str | None,
    ) -> GemmKey:
        """`sizes` are batch, m, n and k. A precision that changes nothing for this dtype is dropped."""
        is_tf32 = precision == "tf32" and dtype is dtypes.f32
        is_fast = precision == "fast" and dtype.is_float and dtype.bits == 8
        return cls(
            *sizes,
            dtype.name,
            out_dtype.name,
            "km" if a_layout == "km" else "mk",
            "nk" if b_layout == "nk" else "kn",
            "tf32" if is_tf32 else "fast" if is_fast else None,
        )

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def tiles(self, config: GemmConfig) -> int:
        return self.batch * ceil_div(self.m, config.block_m) * ceil_div(self.n, config.block_n)

    def with_size_classes(self) -> GemmKey:
        """With a number to choose a config for in place of each symbolic size."""
        batch, m, n, k = map(
            size_class, (self.batch, self.m, self.n, self.k), (_BATCHES, _SIDES, _SIDES[1::2], _DEPTHS)
        )
        return replace(self, batch=batch, m=m, n=n, k=k)

    def __str__(self) -> str:
        sizes = "x".join(map(str, (self.batch,) * (self.batch > 1) + (self.m, self.n, self.k)))
        precision = f" ({self.precision})" if self.precision else ""
        return f"{sizes} {self.dtype}{precision} to {self.out_dtype} {self.a_layout},{self.b_layout}"
