"""The results of a benchmark, as a table that grows row by row, and as data."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.benchmark.suite import Problem
from rockwise.tuning.gpu import Gpu
from rockwise.tuning.timing import Measurement


class _Row(NamedTuple):
    problem: Problem
    peers: Sequence[Measurement]
    ours: Sequence[Measurement]  # One for each config.

    @property
    def library(self) -> Measurement:
        """The fastest peer. A peer that was not timed might have been that, so it comes first."""
        return min(self.peers, key=lambda peer: peer.seconds if peer.status == "ok" else 0)

    def ratio(self, ours: Measurement) -> float | None:
        """Our speed over the fastest peer's, if all were timed."""
        return self.library.seconds / ours.seconds if self.library.status == ours.status == "ok" else None


class _Mean(NamedTuple):
    group: str
    config: str
    ratio: float | None
    rows_timed: int
    rows: int


class Report:
    def __init__(
        self,
        gpu: Gpu,
        unit: str,
        problems: Sequence[Problem],
        peers: Sequence[str],
        configs: Sequence[str],
        copy_speed: float | None = None,
    ) -> None:
        self._gpu, self._unit, self._peers, self._configs, self._copy_speed = gpu, unit, peers, configs, copy_speed
        self._titles = [title for side in (*peers, "Rockwise") for title in (f"{side} us", unit)] + ["ratio", "spread"]
        self._name_width = max(len("name"), *(len(problem.name) for problem in problems))
        self._description_width = max(len(problem.description) for problem in problems)
        self._rows: list[_Row] = []

    @property
    def has_failures(self) -> bool:
        return any(x.status in ("wrong", "failed") for row in self._rows for x in (*row.peers, *row.ours))

    def heading(self) -> str:
        card = f"{self._gpu.name}, {self._gpu.software}"
        if self._copy_speed is not None:
            card += f"; a copy runs at {self._copy_speed:.2f} TB/s"
        return f"{card}\n{self._line('name', 'problem', self._titles, 'config')}"

    def add(self, problem: Problem, peers: Sequence[Measurement], ours: Sequence[Measurement]) -> str:
        """Records a row, and gives its lines of the table."""
        self._rows.append(row := _Row(problem, peers, ours))
        library = row.library
        lines = []
        for measurement in ours:
            ratio = row.ratio(measurement)
            figures = (
                *(figure for side in (*peers, measurement) for figure in _time_and_rate(problem, side)),
                "-" if ratio is None else f"{ratio:.3f}",
                "-" if ratio is None else f"{max(library.spread, measurement.spread):.1%}",
            )
            lines += [self._line(problem.name, problem.description, figures, measurement.name)]
            lines += _complaint("Rockwise", measurement)
        for name, peer in zip(self._peers, peers, strict=True):
            lines += _complaint(name, peer)
        if library.fits_in_cache:
            lines.append("    the problem is so small that its buffers stayed in the cache")
        return "\n".join(lines)

    def summary(self) -> str:
        lines = ["", f"Geometric mean of the ratio (above 1, Rockwise is faster than {' and '.join(self._peers)})"]
        for mean in self._means():
            ratio = "-" if mean.ratio is None else f"{mean.ratio:.3f}"
            count = f"{mean.rows_timed} of {mean.rows} rows"
            lines.append(f"{mean.group:{self._name_width}}  {ratio:>6}  {count:>13}  {self._shown(mean.config)}")
        return "\n".join(line.rstrip() for line in lines)

    def as_data(self) -> dict[str, Any]:
        return {
            "gpu": self._gpu.name,
            "software": self._gpu.software,
            "unit": self._unit,
            "copy_speed": self._copy_speed,
            "rows": [
                {
                    "problem": vars(row.problem),
                    "description": row.problem.description,
                    "library": _as_data(row.problem, row.library),
                    "peers": [_as_data(row.problem, peer) for peer in row.peers],
                    "rockwise": [{**_as_data(row.problem, x), "ratio": row.ratio(x)} for x in row.ours],
                }
                for row in self._rows
            ],
            "geometric_means": [mean._asdict() for mean in self._means()],
        }

    def _means(self) -> list[_Mean]:
        groups = {row.problem.group: None for row in self._rows if row.problem.group}
        parts = [(group, [row for row in self._rows if row.problem.group == group]) for group in groups]
        means = []
        for group, rows in [*parts, ("all", self._rows)]:
            for index, config in enumerate(self._configs):
                ratios = [ratio for row in rows if (ratio := row.ratio(row.ours[index])) is not None]
                mean = statistics.geometric_mean(ratios) if ratios else None
                means.append(_Mean(group, config, mean, len(ratios), len(rows)))
        return means

    def _line(self, name: str, description: str, figures: Sequence[str], config: str) -> str:
        cells = "".join(x.rjust(max(len(title) + 2, 8)) for x, title in zip(figures, self._titles, strict=True))
        return (
            f"{name:{self._name_width}}  {description:{self._description_width}}{cells}  {self._shown(config)}".rstrip()
        )

    def _shown(self, config: str) -> str:
        return config if len(self._configs) > 1 else ""


def _time_and_rate(problem: Problem, measurement: Measurement) -> tuple[str, str]:
    if measurement.status != "ok":
        return "-", "-"
    rate = problem.work / measurement.seconds
    return f"{measurement.seconds * 1e6:.1f}", f"{rate:.{2 if rate < 10 else 1}f}"


def _complaint(side: str, measurement: Measurement) -> list[str]:
    if measurement.status == "ok":
        return []
    status = measurement.status if measurement.status == "unsupported" else measurement.status.upper()
    return [f"    {side} {status}: {measurement.reason}"]


def _as_data(problem: Problem, measurement: Measurement) -> dict[str, Any]:
    seconds = measurement.seconds if measurement.status == "ok" else None
    return {**dataclasses.asdict(measurement), "seconds": seconds, "rate": seconds and problem.work / seconds}
