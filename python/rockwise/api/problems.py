"""What a file can ask to have tuned: a GEMM, or a call whose kernels are found by planning it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from rockwise.api.conv_geometry import ConvGeometry
from rockwise.api.matmul import key_of_call
from rockwise.base import dtypes
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.graph.tensor import Tensor
from rockwise.kernels.gemm.key import GemmKey
from rockwise.ops.attention.functions import attention, attention_backward
from rockwise.runtime.memory import Device, Layout
from rockwise.tuning.gemm_rows import dense_layout, dense_layouts


class AttentionCall(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    dtype: DType
    causal: bool
    direction: str = "forward"
    return_lse: bool = False
    has_bias: bool = False
    transposed: tuple[str, ...] = ()  # The arrays whose last two axes are swapped in memory.

    def arguments(self, place: Device) -> list[Layout]:
        of_q, of_k = (self.batch, self.heads, self.queries), (self.batch, self.kv_heads, self.keys)
        shapes = {"q": (*of_q, self.head_size), "k": (*of_k, self.head_size), "v": (*of_k, self.value_size)}
        if self.direction == "backward":
            shapes = {"grad": (*of_q, self.value_size), **shapes, "out": (*of_q, self.value_size)}
        elif self.has_bias:
            shapes["bias"] = *of_q, self.keys
        layouts = [
            dense_layout(shape, (0, 1, 3, 2) if name in self.transposed else range(4), self.dtype, place)
            for name, shape in shapes.items()
        ]
        return layouts + [dense_layout(of_q, range(3), dtypes.f32, place)] * (self.direction == "backward")

    def computed(self, *arrays: Tensor) -> Tensor | Sequence[Tensor]:
        if self.direction == "backward":
            return attention_backward(*arrays, causal=self.causal)
        mask = arrays[3] if self.has_bias else None
        return attention(*arrays[:3], mask=mask, causal=self.causal, return_lse=self.return_lse)

    def __str__(self) -> str:
        words = [f"{self.batch}x{self.heads}/{self.kv_heads}x{self.queries}x{self.keys}x{self.head_size}"]
        words[0] += f"/{self.value_size}" * (self.value_size != self.head_size)
        options = {"causal": self.causal, "bias": self.has_bias, "lse": self.return_lse}
        words += [self.dtype.name, *filter(options.get, options), *(f"{name}.T" for name in self.transposed)]
        return " ".join([*words, self.direction])


Key: TypeAlias = GemmKey | ConvGeometry | AttentionCall


class NamedProblem(NamedTuple):
    name: str
    group: str
    key: Key


def gemm_key(sizes: tuple[int, int, int, int], dtype_name: str, out_name: str | None, orders: Sequence[str]) -> GemmKey:
    """By way of `matmul`'s own rules, so that a later call finds it."""
    dtype, precision = dtype_and_precision(dtype_name)
    out_dtype = as_dtype(out_name or result_dtype(dtype))
    return key_of_call(dense_layouts(sizes, dtype, out_dtype, orders), out_dtype, precision)
