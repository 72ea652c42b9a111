"""GEMM suites: their data, and the library call that sums as precisely as we do."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.api.matmul import matmul_with_config
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import UnsupportedError, first_line
from rockwise.base.matmul_rules import dtype_and_precision, result_dtype
from rockwise.benchmark.suite import SuiteKind
from rockwise.runtime.arrays import torch_dtype
from rockwise.targets.matrix import instructions
from rockwise.tuning.accuracy import expected_product, representable_in_tf32
from rockwise.tuning.gemm_rows import GEMM_FORMAT, GemmRow
from rockwise.tuning.gpu import Gpu, full_precision_sums
from rockwise.tuning.timing import Buffers, Contender, Workload


class GemmProblem(GemmRow):
    @property
    def description(self) -> str:
        sizes = (self.batch,) * (self.batch > 1) + (self.m, self.n, self.k)
        return f"{'x'.join(map(str, sizes))} {self.dtype} {self.a_layout},{self.b_layout}"

    @property
    def work(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k / 1e12

    @property
    def _precision(self) -> str | None:
        return dtype_and_precision(self.dtype)[1]

    @property
    def _element(self) -> DType:
        return dtype_and_precision(self.dtype)[0]

    def workload(self, gpu: Gpu) -> Workload:
        out_dtype = as_dtype(result_dtype(self._element))

        def make_buffers() -> Buffers:
            c = gpu.torch.empty(self._shape("mn"), dtype=torch_dtype(out_dtype), device=gpu.device)
            return Buffers((self._operand(gpu, "mk", self.a_layout), self._operand(gpu, "kn", self.b_layout)), (c,))

        return Workload(make_buffers, lambda a, b: [expected_product(a, b, self._element, out_dtype)])

    def contenders(self, gpu: Gpu, peers: Sequence[str], configs: Mapping[str, Mapping[str, Any]]) -> list[Contender]:
        def ours(fields: Mapping[str, Any], a: Any, b: Any, c: Any) -> None:
            matmul_with_config(fields)(a, b, out=c, precision=self._precision)

        library = Contender(peers[0], functools.partial(self._call_library, gpu, _unit_scale(gpu)))
        return [library, *(Contender(name, functools.partial(ours, fields)) for name, fields in configs.items())]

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


def _in_own_fp8(gpu: Gpu, problem: GemmProblem) -> GemmProblem:
    """gfx942 has fp8 formats of its own, and lacks the standard ones."""
    own, variant = instructions(gpu.amd_arch).values() if gpu.amd_arch else (), f"{problem.dtype}fnuz"
    return dataclasses.replace(problem, dtype=variant) if any(x.a_type.name == variant for x in own) else problem


GEMM_SUITE = SuiteKind(
    name=GEMM_FORMAT.name,
    unit="TFLOP/s",
    columns=GEMM_FORMAT.columns,
    problem=GemmProblem,
    peers=lambda gpu: [gpu.library],
    config_type=GemmConfig,
    adapt=_in_own_fp8,
)
