"""What a kind of suite adds to its file's format, so that its rows can be timed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rockwise.tuning.gpu import Gpu
from rockwise.tuning.suite_files import Labelled, SuiteFormat
from rockwise.tuning.timing import Contender, Workload


class Problem(Labelled, Protocol):
    @property
    def description(self) -> str: ...

    @property
    def work(self) -> float:
        """What one call does, in the suite's unit times seconds."""

    def workload(self, gpu: Gpu) -> Workload: ...

    def contenders(self, gpu: Gpu, peers: Sequence[str], configs: Mapping[str, Mapping[str, Any]]) -> list[Contender]:
        """The peers of these names, then Rockwise with each of the named configs."""


@dataclass(frozen=True)
class SuiteKind(SuiteFormat):
    unit: str
    peers: Callable[[Gpu], Sequence[str]]  # The names of what Rockwise is timed against.
    config_type: type | None = None
    adapt: Callable[[Gpu, Any], Any] = lambda gpu, problem: problem  # Fits a row of the built-in suite to a GPU.
    prepare: Callable[[Gpu, Sequence[Any]], None] = lambda gpu, problems: None  # Runs once, before any timing.
