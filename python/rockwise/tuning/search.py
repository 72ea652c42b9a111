"""Checks and times the candidates for one problem, on scratch arrays, and picks the winner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rockwise.abi.configs import GemmConfig
from rockwise.kernels.gemm.calls import kernel_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.targets.archs import Arch
from rockwise.tuning.gemm_rows import GemmRow
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.timing import Contender, Measurement, measure

_FINALISTS = 3
_LEAST_GAIN = 0.01  # Rounds of one run agree better than two runs do.


@dataclass(frozen=True)
class Candidate:
    config: GemmConfig
    microseconds: float | None  # None unless it compiled and was right.
    rejection: str | None  # None for the winner.


@dataclass(frozen=True)
class TuningResult:
    name: str
    problem: GemmKey
    candidates: tuple[Candidate, ...]  # The default config comes first.

    @property
    def winner(self) -> Candidate | None:
        """None if no candidate was right."""
        return next((candidate for candidate in self.candidates if candidate.rejection is None), None)

    @property
    def default(self) -> Candidate:
        return self.candidates[0]


def search(
    gpu: Gpu,
    arch: Arch,
    problem: GemmKey,
    configs: Sequence[GemmConfig],
    compile_errors: Mapping[GemmConfig, str],
    seconds: float,
) -> tuple[Candidate, ...]:
    """The first config is the default. The best of many is partly luck, so the best few race it again."""
    default = configs[0]
    results = _measure(gpu, arch, problem, [x for x in configs if x not in compile_errors], seconds * 2 / 3)
    if finalists := [x for x in _fastest_first(results) if x != default][:_FINALISTS]:
        finalists += [default] * (default in _fastest_first(results))
        results |= _measure(gpu, arch, problem, finalists, seconds / 3)
    ranked = _fastest_first({config: results[config] for config in finalists or results}) or _fastest_first(results)
    winner = ranked[0] if ranked else None
    if winner is not None and default in ranked and not _is_clearly_faster(results[winner], results[default]):
        winner = default

    def judged(config: GemmConfig) -> Candidate:
        if config in compile_errors:
            return Candidate(config, None, f"did not compile: {compile_errors[config]}")
        if (result := results[config]).status != "ok" or winner is None:
            return Candidate(config, None, f"{result.status}: {result.reason}")
        loss = result.seconds / results[winner].seconds - 1
        reason = f"{loss:.1%} slower than the winner" if loss > 0 else "no faster than the winner, within the noise"
        return Candidate(config, result.seconds * 1e6, None if config == winner else reason)

    return tuple(map(judged, configs))


def _fastest_first(results: Mapping[GemmConfig, Measurement]) -> list[GemmConfig]:
    return sorted((config for config in results if results[config].status == "ok"), key=lambda x: results[x].seconds)


def _is_clearly_faster(challenger: Measurement, default: Measurement) -> bool:
    return 1 - challenger.seconds / default.seconds > max(challenger.spread, default.spread, _LEAST_GAIN)


def _measure(
    gpu: Gpu, arch: Arch, problem: GemmKey, configs: Sequence[GemmConfig], seconds: float
) -> dict[GemmConfig, Measurement]:
    dtype = "tf32" if problem.precision == "tf32" else problem.dtype
    row = GemmRow("", "", problem.batch, problem.m, problem.n, problem.k, dtype, problem.a_layout, problem.b_layout)
    workload = row.workload(gpu, problem.out_dtype, problem.precision)
    contenders = [Contender(str(config), kernel_for(problem, arch, config)) for config in configs]
    return dict(zip(configs, measure(gpu, workload, contenders, seconds), strict=True))
