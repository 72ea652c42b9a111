"""Times quantised, gated and wide products against PyTorch's. It needs a GPU and PyTorch.

python tools/time_products.py [NAME...]
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timed_rows import CALLS_IN_GRAPH, Calls, time_rows
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import rockwise as rw
import rockwise.torch

N, K, GROUP = 14336, 4096, 128  # Those of Llama-3-8B's MLP.


def copies(*arrays: Any) -> Iterator[Any]:
    """Each call in a graph gets weights of its own, so that they are not in the cache."""
    return itertools.cycle([tree_map_only(torch.Tensor, torch.clone, arrays) for _ in range(CALLS_IN_GRAPH)])


def on_copies(function: Callable[..., Any], x: Any, *weights: Any) -> Callable[[], Any]:
    each = copies(*weights)
    return lambda: function(x, *next(each))


@rw.fuse
def unpacking(x: Any, nibbles: Any, scales: Any) -> Any:
    codes = rw.stack([nibbles >> 4, nibbles & 15], -1).reshape(*scales.shape, GROUP).astype(x.dtype)
    return rw.linear(x, ((codes - 8) * scales[:, :, None]).reshape(N, K))


def int4(rows: int, *, is_packed: bool, against_bf16: bool) -> Calls:
    x, codes = torch.randn(rows, K, dtype=torch.bfloat16), torch.randint(16, (N, K), dtype=torch.uint8)
    scales, nibbles = torch.rand(N, K // GROUP, dtype=torch.bfloat16) / 64, codes[:, ::2] << 4 | codes[:, 1::2]
    ours = (
        on_copies(rw.linear, x, rw.pack_weight(codes, scales))
        if is_packed
        else on_copies(unpacking, x, nibbles, scales)
    )
    if against_bf16:
        return {
            "Rockwise": ours,
            "cuBLAS": on_copies(F.linear, x, (codes - 8.0).bfloat16() * scales.repeat_interleave(GROUP, 1)),
        }
    theirs = torch._convert_weight_to_int4pack(nibbles, 8), GROUP, torch.stack([scales.T, 0 * scales.T], -1)
    return {"Rockwise": ours, "_weight_int4pack_mm": on_copies(torch._weight_int4pack_mm, x, *theirs)}


def fp8_blocks() -> Calls:
    """All scales are 1, so that the peer, which takes a single one, has the same result."""
    a, b = (torch.randn(4096, 7168).to(torch.float8_e4m3fn) for _ in range(2))
    a_scale, b_scale, one = torch.ones(56, 4096).T, torch.ones(32, 56).T, torch.ones(())
    return {
        "Rockwise": lambda: rw.scaled_matmul(a, a_scale, b.T, b_scale, out_dtype="bf16"),
        "cuBLAS, one scale": lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16),
    }


def swiglu(rows: int) -> Calls:
    def gated(x: Any, gate: Any, up: Any) -> Any:
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    arrays = [torch.randn(count, K, dtype=torch.bfloat16) / 8 for count in (rows, N, N)]
    sides = {"Rockwise": rockwise.torch.backend, "Inductor": "inductor"}
    return {
        name: functools.partial(torch.compile(gated, backend=x, dynamic=False), *arrays) for name, x in sides.items()
    }


def wide(dtype: Any) -> Calls:
    a, b = torch.randn(2, 4096, 4096, dtype=dtype)
    return {"Rockwise": lambda: rw.matmul(a, b.T), "cuBLAS": lambda: a @ b.T}


ROWS: dict[str, Callable[[], Calls]] = {
    **{f"packed-{x}": functools.partial(int4, x, is_packed=True, against_bf16=False) for x in (1, 16, 256)},
    **{f"packed-bf16-{x}": functools.partial(int4, x, is_packed=True, against_bf16=True) for x in (1, 16, 4096)},
    **{f"nibbles-{x}": functools.partial(int4, x, is_packed=False, against_bf16=False) for x in (1, 16, 256)},
    "fp8-blocks": fp8_blocks,
    **{f"swiglu-{x}": functools.partial(swiglu, x) for x in (16, 4096)},
    "f32": functools.partial(wide, torch.float32),
    "f64": functools.partial(wide, torch.float64),
}

if __name__ == "__main__":
    time_rows(ROWS)
