"""What `explain` tells of a program."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from rockwise.fusion.compiled_graph import CompiledGraph
from rockwise.graph.op import Kind


class Explanation:
    """The kernels of one call. It prints as a table, with the reason for each cut below."""

    def __init__(self, compiled: CompiledGraph, numbers: Sequence[int]) -> None:
        self._compiled, self._numbers = compiled, numbers
        self.kernels: list[Any] = [call.kernel for call in compiled.calls()]
        self.workspace_bytes = compiled.program.workspace_bytes(numbers)

    def _variants(self) -> list[Any]:
        """Those that the call would launch."""
        return [chosen.variant for chosen in self._compiled.program.compile(self._numbers) if chosen]

    @property
    def graph(self) -> str:
        """The traced graph, one node to a line."""
        return str(self._compiled.graph)

    def to_dot(self) -> str:
        """The graph for Graphviz."""
        return self._compiled.graph.to_dot()

    def __str__(self) -> str:
        compiled, rows = self._compiled, [("kernel", "scheduler", "sizes", "writes", "config")]
        for number, ((group, *_), kernel) in enumerate(zip(compiled.kernels, self.kernels, strict=True)):
            if group.anchor is not None and group.anchor.kind is Kind.OPAQUE:
                rows.append((str(number), group.anchor.op.name, "", repr(group.anchor), ""))
                continue
            sizes = " x ".join(map(str, group.sizes or (group.length,)))
            writes = ", ".join(dict.fromkeys(repr(store.array) for _, store in group.writes))
            rows.append((str(number), kernel.config.scheduler, sizes, writes, _fields(kernel.config)))
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
        cuts = sorted(compiled.partition.stored.items(), key=lambda cut: cut[0].number)
        lines += [f"cut at {node}: {reason}" for node, reason in cuts if node not in compiled.graph.outputs]
        return "\n".join([*lines, f"{compiled.target.arch}, {self.workspace_bytes} bytes of workspace"])

    __repr__ = __str__


def _fields(config: Any) -> str:
    """Those that differ from their defaults."""
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config) if field.name != "scheduler")
    return " ".join(f"{field.name}={value}".replace(" ", "") for field, value in values if value != field.default)
