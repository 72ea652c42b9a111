"""The matmul with a packed weight."""

from __future__ import annotations

from collections.abc import Iterable

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.kernels.family import Filling, Trial
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionProblem, Plan
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.packed import PackedLoads
from rockwise.kernels.gemm.packed_configs import Weights, default_config, other_configs
from rockwise.ops.packed_matmul import PACKED_MATMUL
from rockwise.runtime.packed_weight import line_words
from rockwise.runtime.simulation import Target


class PackedGemmFamily(ContractionFamily):
    name, ops = "packed_matmul", (PACKED_MATMUL,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        x, (_, m, n) = problem.operands[0], problem.shape
        return GemmKey.of((1, m, n, x.shape[1]), x.dtype, problem.result_dtype, "mk", "nk", problem.attrs.precision)

    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        key = self.key(problem).with_size_classes()
        return default_config(key, _weights(problem), target.arch, target.multiprocessors)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        others = other_configs(self.key(problem), _weights(problem), target.arch, target.multiprocessors)
        return dict.fromkeys([self.default_config(problem, target), *others])

    def trial(self, problem: ContractionProblem) -> Trial | None:
        if (trial := super().trial(problem)) is None:
            return None
        (_, words, scales, *zeros), codes = problem.operands, 1 << problem.attrs.bits
        fillings = {x.array: Filling(mean=codes / 2, integers=range(codes)) for x in zeros}
        fillings |= {words.array: Filling(integers=range(-(2**31), 2**31 - 1)), scales.array: Filling(deviation=0.125)}
        return trial._replace(fillings={**trial.fillings, **fillings})

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        weights, by_group = _weights(problem), ("groups", "rows")
        shapes = {"x": ("m", "k"), "words": ("steps", "lines", str(line_words(weights.bits)))}
        operands = [
            (Operand(name, buffer.dtype.name, shape, contiguous_axis=len(shape) - 1), buffer)
            for (name, shape), buffer in zip(
                (shapes | {"scales": by_group, "zeros": by_group}).items(), problem.operands, strict=False
            )
        ]
        loads = PackedLoads(problem.operands[0].dtype, self.key(problem).precision, weights)
        return Plan(loads, by_batch_row_and_column(*problem.shape), operands, {"code_mask": (1 << weights.bits) - 1})


def _weights(problem: ContractionProblem) -> Weights:
    return Weights(problem.attrs.bits, problem.attrs.group_size, tuple(x.dtype for x in problem.operands[2:]))
