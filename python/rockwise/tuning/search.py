"""Checks and times the candidates for one problem, on scratch arrays, and picks the winner."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise.kernels.family import Trial
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.kernel_call import KernelCall
from rockwise.tuning.checks import AgainstDefault, AgainstFloat64
from rockwise.tuning.copies import Copies
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.keys import KernelKey, is_plain_gemm
from rockwise.tuning.scratch import Scratch
from rockwise.tuning.timing import Buffers, Contender, Measurement, calls_in_graph, race, warm_up

_FINALISTS = 3
_LEAST_GAIN = 0.01  # Rounds of one run agree better than two runs do.


@dataclass(frozen=True)
class Candidate:
    config: Any  # A `GemmConfig`, or for another kind of kernel a dict of fields.
    microseconds: float | None  # None unless it compiled and was right.
    rejection: str | None  # None for the winner.


@dataclass(frozen=True)
class TuningResult:
    name: str
    problem: GemmKey | KernelKey
    candidates: tuple[Candidate, ...]  # The default config comes first.

    @property
    def winner(self) -> Candidate | None:
        """None if no candidate was right."""
        return next((candidate for candidate in self.candidates if candidate.rejection is None), None)

    @property
    def default(self) -> Candidate:
        return self.candidates[0]


def search(
    gpu: Gpu, trial: Trial, configs: Sequence[Any], calls: Sequence[KernelCall | str], seconds: float
) -> tuple[Candidate, ...]:
    """Each config has its call, or the reason why it did not compile. The first is the default.

    The best of many is partly luck, so the best few race the default again.
    """
    scratch = Scratch(gpu, trial) if trial.originals is None else Copies(gpu, trial)
    results, launchers = _checked(scratch, trial.problem, calls)
    scratch.fill()  # A GPU draws more power on numbers with many digits, and slows down.
    sets, pool = calls_in_graph(list(range(scratch.count))), gpu.new_pool()  # So that workspaces do not add up.
    replays = {x: gpu.capture(functools.partial(_launch_on, launch, sets), pool) for x, launch in launchers.items()}

    def ranked(numbers: Sequence[int], share: float) -> list[int]:
        results.update({x: Measurement(results[x].name) for x in numbers})
        race(gpu, [(results[x], replays[x]) for x in numbers], len(sets), seconds * share)
        return sorted(numbers, key=lambda x: results[x].seconds)

    order = ranked(list(replays), 2 / 3) if replays else []
    if finalists := [x for x in order if x != 0][:_FINALISTS]:
        order = ranked(finalists + [0] * (0 in order), 1 / 3)
    winner = order[0] if order else None
    if winner is not None and 0 in order and not _is_clearly_faster(results[winner], results[0]):
        winner = 0

    def judged(number: int, config: Any) -> Candidate:
        if isinstance(calls[number], str):
            return Candidate(config, None, f"did not compile: {calls[number]}")
        if (result := results[number]).status != "ok" or winner is None:
            return Candidate(config, None, f"{result.status}: {result.reason}")
        loss = result.seconds / results[winner].seconds - 1
        reason = f"{loss:.1%} slower than the winner" if loss > 0 else "no faster than the winner, within the noise"
        return Candidate(config, result.seconds * 1e6, None if number == winner else reason)

    return tuple(judged(number, config) for number, config in enumerate(configs))


def _checked(
    scratch: Scratch, problem: Any, calls: Sequence[KernelCall | str]
) -> tuple[dict[int, Measurement], Mapping[int, Callable[[int], None]]]:
    """A verdict on each call, and the launchers of those that are right."""
    launchers = {x: scratch.launcher(call) for x, call in enumerate(calls) if not isinstance(call, str)}
    results = {x: Measurement(f"candidate {x}") for x in launchers}
    runs = {x: functools.partial(launch, 0) for x, launch in launchers.items()}
    scratch.fill()
    loaded = [
        x for x in runs if warm_up(scratch.gpu, Contender(results[x].name, runs[x]), [Buffers((), ())], results[x])
    ]
    check: AgainstFloat64 | AgainstDefault | None = None
    if is_plain_gemm(problem):
        check = AgainstFloat64(scratch, problem)
    elif 0 in loaded and not isinstance(calls[0], str):
        check = AgainstDefault(scratch, problem, calls[0], runs[0])
        if not check.has_numbers and isinstance(scratch, Copies):  # It may add to what an output holds.
            check = AgainstDefault(scratch, problem, calls[0], runs[0], reads_outputs=True)
        check = check if check.has_numbers else None
    for number in loaded:
        if check is None:
            results[number].status, results[number].reason = "failed", "the default config gave nothing to compare with"
        elif (fault := check.fault(runs[number])) is not None:
            results[number].status, results[number].reason = "wrong", fault
    return results, {x: launch for x, launch in launchers.items() if results[x].status == "ok"}


def _launch_on(launch: Callable[[int], None], sets: Sequence[int]) -> None:
    for number in sets:
        launch(number)


def _is_clearly_faster(challenger: Measurement, default: Measurement) -> bool:
    return 1 - challenger.seconds / default.seconds > max(challenger.spread, default.spread, _LEAST_GAIN)
