"""The results for whole models, as a table that grows model by model, and as data."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rockwise.benchmark.model_timing import INDUCTOR, ROCKWISE, ModelTimes
from rockwise.benchmark.models import ModelProblem

# A result in bf16 is wrong if it is further from eager mode's than this, and than so many times Inductor's is.
_TOLERANCE, _TIMES_THE_PEERS_ERROR = 2e-2, 3
_TITLES = "called ms", "replayed ms", "peak MiB", "first call s", "error", "ratio", "as called"


class _Ratios(NamedTuple):
    """A peer's time over Rockwise's. Eager mode stands in for Inductor where it is faster."""

    best: float  # Of each side's shorter time, called or replayed.
    called: float


class ModelReport:
    def __init__(self, gpu: str, software: str, problems: Sequence[ModelProblem]) -> None:
        self._gpu, self._software, self._name_width = gpu, software, max(len(x.name) for x in problems)
        self._rows: list[tuple[ModelProblem, Mapping[str, ModelTimes]]] = []

    @property
    def has_failures(self) -> bool:
        return any(times.failure for _, row in self._rows for times in row.values())

    def heading(self) -> str:
        return f"{self._gpu}, {self._software}\n{self._line('name', 'back end', _TITLES)}"

    def add(self, problem: ModelProblem, row: Mapping[str, ModelTimes]) -> str:
        """Records a model, and gives its lines of the table."""
        error, bound = row[ROCKWISE].error, max(_TOLERANCE, _TIMES_THE_PEERS_ERROR * (row[INDUCTOR].error or 0))
        if error is not None and not error <= bound:
            row = {**row, ROCKWISE: ModelTimes(f"the result is wrong: it is {error:.1e} away from eager mode's")}
        self._rows.append((problem, row))
        lines = []
        for name, x in row.items():
            figures = [(x.called_seconds, 1e3, ".2f"), (x.replayed_seconds, 1e3, ".2f"), (x.peak_bytes, 2**-20, ".0f")]
            figures += [(x.first_call_seconds, 1, ".1f"), (x.error, 1, ".1e")]
            figures += [(ratio, 1, ".2f") for ratio in _ratios(row, name) or (None, None)]
            cells = ["-" if figure is None else format(figure * scale, spec) for figure, scale, spec in figures]
            lines += [self._line(problem.name, name, cells), *([f"    FAILED: {x.failure}"] if x.failure else [])]
        return "\n".join(lines)

    def summary(self) -> str:
        means = [f"{peer}: {x.best:.3f}, as called {x.called:.3f}" for peer, x in self._means().items()]
        return "\n".join(["", "Geometric means without varying lengths (above 1, Rockwise is faster)", *means])

    def as_data(self) -> dict[str, Any]:
        def side(row: Mapping[str, ModelTimes], name: str) -> dict[str, Any]:
            return {**dataclasses.asdict(row[name]), "ratios": (found := _ratios(row, name)) and found._asdict()}

        return {
            "gpu": self._gpu,
            "software": self._software,
            "rows": [{"problem": vars(x), "sides": {name: side(row, name) for name in row}} for x, row in self._rows],
            "geometric_means": {peer: means._asdict() for peer, means in self._means().items()},
        }

    def _means(self) -> dict[str, _Ratios]:
        found: dict[str, list[_Ratios]] = {}
        for row in (row for problem, row in self._rows if problem.job != "varying"):
            for peer in row:
                if ratios := _ratios(row, peer):
                    found.setdefault(peer, []).append(ratios)
        return {peer: _Ratios(*map(statistics.geometric_mean, zip(*x, strict=True))) for peer, x in found.items()}

    def _line(self, name: str, side: str, cells: Sequence[str]) -> str:
        figures = "".join(x.rjust(max(len(title), 7) + 2) for x, title in zip(cells, _TITLES, strict=True))
        return f"{name:{self._name_width}}  {side:12}{figures}"


def _ratios(row: Mapping[str, ModelTimes], peer: str) -> _Ratios | None:
    ours, theirs = row[ROCKWISE], row[peer]
    if ours is theirs or not (ours.called_seconds and theirs.called_seconds):
        return None
    called = min(theirs.called_seconds, theirs.eager_seconds or theirs.called_seconds)
    best = min(called, theirs.replayed_seconds or called)
    own_best = min(ours.called_seconds, ours.replayed_seconds or ours.called_seconds)
    return _Ratios(best / own_best, called / ours.called_seconds)
