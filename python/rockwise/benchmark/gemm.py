"""GEMM suites: the library call that sums as precisely as we do."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.api.matmul import matmul_with_config
from rockwise.base.errors import UnsupportedError, first_line
from rockwise.benchmark.suite import SuiteKind
from rockwise.tuning.gemm_rows import GEMM_FORMAT, GemmRow
from rockwise.tuning.gpu import Gpu, full_precision_sums
from rockwise.tuning.timing import Contender


class GemmProblem(GemmRow):
    @property
    def description(self) -> str:
        sizes = (self.batch,) * (self.batch > 1) + (self.m, self.n, self.k)
        return f"{'x'.join(map(str, sizes))} {self.dtype} {self.a_layout},{self.b_layout}"

    @property
    def work(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k / 1e12

    def contenders(self, gpu: Gpu, peers: Sequence[str], configs: Mapping[str, Mapping[str, Any]]) -> list[Contender]:
        def ours(fields: Mapping[str, Any], a: Any, b: Any, c: Any) -> None:
            matmul_with_config(fields)(a, b, out=c, precision=self._precision)

        library = Contender(peers[0], functools.partial(self._call_library, gpu, _unit_scale(gpu)))
        return [library, *(Contender(name, functools.partial(ours, fields)) for name, fields in configs.items())]

    def _call_library(self, gpu: Gpu, one: Any, a: Any, b: Any, c: Any) -> None:
        torch = gpu.torch
        try:
            if self._element.bits > 8:
                with full_precision_sums(torch, allow_tf32=self._precision is not None):
                    (torch.bmm if self.batch > 1 else torch.mm)(a, b, out=c)
            elif self._element.is_float:
                torch._scaled_mm(a, b, one, one, out_dtype=c.dtype, use_fast_accum=False, out=c)
            else:
                torch._int_mm(a, b, out=c)
        except (RuntimeError, ValueError) as error:  # The 8-bit products take only some shapes and layouts.
            raise UnsupportedError(first_line(error)) from None


def _unit_scale(gpu: Gpu) -> Any:
    return gpu.torch.ones((), dtype=gpu.torch.float32, device=gpu.device)


GEMM_SUITE = SuiteKind(
    name=GEMM_FORMAT.name,
    unit="TFLOP/s",
    columns=GEMM_FORMAT.columns,
    problem=GemmProblem,
    peers=lambda gpu: [gpu.library],
    config_type=GemmConfig,
)
