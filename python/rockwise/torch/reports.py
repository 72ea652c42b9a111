"""What the back end has done with the graphs of this process."""

from __future__ import annotations

import collections
import logging
from dataclasses import dataclass

_log = logging.getLogger("rockwise.torch")
_graphs: list[tuple[int, list[tuple[str, str]]]] = []


@dataclass(frozen=True)
class Report:
    """Views and arithmetic on sizes move no data, and are counted nowhere."""

    graphs: int
    ops: int  # Those that Rockwise computes.
    left: dict[str, int]  # How often each other op occurs.
    reasons: dict[str, str]  # Why each of those stays with PyTorch.

    def __str__(self) -> str:
        heading = f"{self.graphs} graphs: {self.ops} ops in Rockwise, {sum(self.left.values())} left with PyTorch"
        width = max(map(len, self.left), default=0)
        rows = [f"{count:6}  {op:{width}}  {self.reasons[op]}" for op, count in self.left.items()]
        return "\n".join([heading, *rows])


def report(*, clear: bool = False) -> Report:
    """Of all graphs that have been compiled since the last call with `clear`. A backward one compiles when it runs."""
    graphs = list(_graphs)
    if clear:
        del _graphs[: len(graphs)]
    left = [pair for _, refusals in graphs for pair in refusals]
    counts = dict(collections.Counter(op for op, _ in left).most_common())
    reasons = {op: "; ".join(dict.fromkeys(reason for other, reason in left if other == op)) for op in counts}
    return Report(len(graphs), sum(ops for ops, _ in graphs), counts, reasons)


def record(ops: int, refusals: list[tuple[str, str]]) -> None:
    if new := sorted({op for op, _ in refusals} - report().left.keys()):
        _log.warning("Rockwise leaves %s with PyTorch; rockwise.torch.report() says why", ", ".join(new))
    _graphs.append((ops, refusals))
