"""The results of a benchmark, as a table that grows row by row, and as data."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.benchmark.gpu import Gpu
from rockwise.benchmark.suite import Problem
from rockwise.benchmark.timing import Measurement


class _Row(NamedTuple):
    problem: Problem
    library: Measurement
    ours: Sequence[Measurement]  # One for each config.

    def ratio(self, ours: Measurement) -> float | None:
        """Our speed over the library's, if both were timed."""
        return self.library.seconds / ours.seconds if self.library.status == ours.status == "ok" else None


class _Mean(NamedTuple):
    group: str
    config: str
    ratio: float | None
    rows_timed: int
    rows: int


class Report:
    def __init__(self, gpu: Gpu, unit: str, problems: Sequence[Problem], configs: Sequence[str]) -> None:
        self._gpu, self._unit, self._configs = gpu, unit, configs
        self._name_width = max(len("name"), *(len(problem.name) for problem in problems))
        self._description_width = max(len(problem.description) for problem in problems)
        self._rows: list[_Row] = []

    @property
    def has_failures(self) -> bool:
        return any(x.status in ("wrong", "failed") for row in self._rows for x in (row.library, *row.ours))

    def heading(self) -> str:
        figures = f"{self._gpu.library} us", self._unit, "Rockwise us", self._unit, "ratio", "spread"
        return f"{self._gpu.name}, {self._gpu.software}\n{self._line('name', 'problem', figures, 'config')}"

    def add(self, problem: Problem, library: Measurement, ours: Sequence[Measurement]) -> str:
        """Records a row, and gives its lines of the table."""
        self._rows.append(row := _Row(problem, library, ours))
        lines = []
        for measurement in ours:
            ratio = row.ratio(measurement)
            figures = (
                *_time_and_rate(problem, library),
                *_time_and_rate(problem, measurement),
                "-" if ratio is None else f"{ratio:.3f}",
                "-" if ratio is None else f"{max(library.spread, measurement.spread):.1%}",
            )
            lines += [self._line(problem.name, problem.description, figures, measurement.name)]
            lines += _complaint("Rockwise", measurement)
        lines += _complaint(self._gpu.library, library)
        if library.fits_in_cache:
            lines.append("    the problem is so small that its buffers stayed in the L2 cache")
        return "\n".join(lines)

    def summary(self) -> str:
        lines = ["", f"Geometric mean of the ratio (above 1, Rockwise is faster than {self._gpu.library})"]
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
            "rows": [
                {
                    "problem": vars(row.problem),
                    "library": _as_data(row.problem, row.library),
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
        cells = "".join(f"{figure:>{width}}" for figure, width in zip(figures, (12, 9, 13, 9, 8, 8), strict=True))
        return (
            f"{name:{self._name_width}}  {description:{self._description_width}}{cells}  {self._shown(config)}".rstrip()
        )

    def _shown(self, config: str) -> str:
        return config if len(self._configs) > 1 else ""


def _time_and_rate(problem: Problem, measurement: Measurement) -> tuple[str, str]:
    if measurement.status != "ok":
        return "-", "-"
    return f"{measurement.seconds * 1e6:.1f}", f"{problem.work / measurement.seconds:.1f}"


def _complaint(side: str, measurement: Measurement) -> list[str]:
    if measurement.status == "ok":
        return []
    status = measurement.status if measurement.status == "unsupported" else measurement.status.upper()
    return [f"    {side} {status}: {measurement.reason}"]


def _as_data(problem: Problem, measurement: Measurement) -> dict[str, Any]:
    seconds = measurement.seconds if measurement.status == "ok" else None
    return {**dataclasses.asdict(measurement), "seconds": seconds, "rate": seconds and problem.work / seconds}
