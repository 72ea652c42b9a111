"""Attention suites, forward and backward, against the back ends of PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import UnsupportedError, first_line
from rockwise.benchmark.computation import Array
from rockwise.benchmark.suite import SuiteKind
from rockwise.tuning.accuracy import Expected, expected_attention
from rockwise.tuning.attention_rows import ATTENTION_FORMAT, AttentionRow
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.timing import Buffers, Contender, Piece, Workload

_BACK_ENDS = {"flash": "FLASH_ATTENTION", "cuDNN": "CUDNN_ATTENTION"}


@dataclass(frozen=True)
class AttentionProblem(AttentionRow):
    @property
    def description(self) -> str:
        sizes = f"{self.batch}x{self.heads}/{self.kv_heads}x{self.queries}x{self.keys}x{self.head_size}"
        return f"{sizes} {self.dtype}" + " causal" * self.causal

    @property
    def work(self) -> float:
        """As is usual: two products forward and five backward, over the scores that are not hidden."""
        side = min(self.queries, self.keys)
        scores = side * side / 2 + (self.queries - side) * side if self.causal else self.queries * self.keys
        return (5 if self._is_backward else 2) * 2 * self.batch * self.heads * scores * self.head_size / 1e12

    @property
    def _is_backward(self) -> bool:
        return self.direction == "backward"

    def workload(self, gpu: Gpu) -> Workload:
        shapes = {"q": (self.heads, self.queries), "k": (self.kv_heads, self.keys)}
        inputs, outputs = ("qkkq", "qkk") if self._is_backward else ("qkk", "q")  # Each is shaped like q or like k.
        arrays = [Array((self.batch, *shapes[like], self.head_size), as_dtype(self.dtype)) for like in inputs]
        group, pieces = self.heads // self.kv_heads, []
        for batch, head in (divmod(number, self.kv_heads) for number in range(self.batch * self.kv_heads)):
            parts = {"q": (batch, slice(head * group, (head + 1) * group)), "k": (batch, slice(head, head + 1))}
            pieces.append(Piece([parts[like] for like in inputs], [parts[like] for like in outputs]))
        expect = functools.partial(self.expect, gpu.torch)
        return Workload(lambda: Buffers(tuple(array.random(gpu) for array in arrays), ()), expect, pieces)

    def expect(self, torch: Any, q: Any, k: Any, v: Any, grad: Any = None) -> list[Expected]:
        """For one group of heads."""
        scores = q @ k.mT * self.head_size**-0.5
        if self.causal:
            scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(1), -math.inf)
        return expected_attention(as_dtype(self.dtype), scores.softmax(-1), q, k, v, grad)

    def contenders(self, gpu: Gpu, peers: Sequence[str], configs: Mapping[str, Mapping[str, Any]]) -> list[Contender]:
        theirs = [Contender(name, self._with_pytorch(gpu.torch, _BACK_ENDS[name])) for name in peers]
        return theirs + [Contender(name, self._with_rockwise()) for name in configs]

    def _with_rockwise(self) -> Callable[..., Any]:
        forward = functools.partial(rw.attention, causal=self.causal, return_lse=self._is_backward)
        saved = functools.cache(forward)  # Tensors hash by identity. The warm-up fills it, so it is not timed.

        def backward(q: Any, k: Any, v: Any, grad: Any) -> Any:
            return rw.attention_backward(grad, q, k, v, *saved(q, k, v), causal=self.causal)

        return backward if self._is_backward else forward

    def _with_pytorch(self, torch: Any, back_end: str) -> Callable[..., Any]:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        def forward(*inputs: Any) -> Any:
            options = {"is_causal": self.causal, "enable_gqa": self.heads > self.kv_heads}
            try:
                with sdpa_kernel(getattr(SDPBackend, back_end)):
                    return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
            except RuntimeError as error:  # Each back end takes only some shapes and GPUs.
                raise UnsupportedError(first_line(error)) from None

        @functools.cache
        def saved(*inputs: Any) -> tuple[Any, list[Any]]:
            with torch.enable_grad():
                return forward(*(leaves := [x.detach().requires_grad_() for x in inputs])), leaves

        def backward(q: Any, k: Any, v: Any, grad: Any) -> Any:
            return torch.autograd.grad(*saved(q, k, v), grad, retain_graph=True)

        return backward if self._is_backward else forward


ATTENTION_SUITE = SuiteKind(
    name=ATTENTION_FORMAT.name,
    unit="TFLOP/s",
    columns=ATTENTION_FORMAT.columns,
    problem=AttentionProblem,
    peers=lambda gpu: ["flash"] if gpu.amd_arch else list(_BACK_ENDS),
)
