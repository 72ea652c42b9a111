"""What `explain` tells of a plan."""

from __future__ import annotations

import dataclasses
from typing import Any

from rockwise.abi.formulas import evaluate
from rockwise.fusion.recipe import CalleeLaunch, Launch, Recipe
from rockwise.runtime.binding import bind
from rockwise.runtime.variant import choose_variant


class Explanation:
    """The kernels of one call. It prints as a table, with the reason for each cut below."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.kernels = [launch.kernel for launch in recipe.launches]
        self.workspace_bytes = recipe.temporary_bytes + sum(
            _compile(x, recipe.target.multiprocessors) for x in recipe.launches
        )

    @property
    def graph(self) -> str:
        """The traced graph, one node to a line."""
        return str(self._recipe.graph)

    def to_dot(self) -> str:
        """The graph for Graphviz."""
        return self._recipe.graph.to_dot()

    def __str__(self) -> str:
        recipe, rows = self._recipe, [("kernel", "scheduler", "sizes", "writes", "config")]
        for number, (group, kernel) in enumerate(zip(recipe.groups, self.kernels, strict=True)):
            sizes = " x ".join(map(str, group.sizes or (group.length,)))
            writes = ", ".join(f"{visit.node!r} ({destination.kind})" for visit, destination in group.writes)
            name, fields = (
                (group.callee.name, "") if group.callee else (kernel.config.scheduler, _fields(kernel.config))
            )
            rows.append((str(number), name, sizes, writes, fields))
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
        stored = {visit.node for group in recipe.groups for visit, _ in group.writes}
        lines += [f"cut at {node}: {reason}" for node, reason in recipe.cuts.items() if node in stored]
        return "\n".join([*lines, f"{recipe.target.arch}, {self.workspace_bytes} bytes of workspace"])

    __repr__ = __str__


def _fields(config: Any) -> str:
    """Those that differ from their defaults."""
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config) if field.name != "scheduler")
    return " ".join(f"{field.name}={value}".replace(" ", "") for field, value in values if value != field.default)


def _compile(launch: Launch | CalleeLaunch, multiprocessors: int) -> int:
    """Compiles the variant that the call would take, and gives the bytes of its workspaces."""
    kernel, buffers = launch.kernel, launch.buffers
    addresses = [buffer.shift + (0 if buffer.is_aligned else buffer.layout.dtype.bytes) for buffer in buffers]
    binding = bind(kernel._signature, [buffer.layout for buffer in buffers])
    values = binding.values_at([*addresses, *launch.words], multiprocessors)
    variant = choose_variant(kernel._variants, values)
    variant.asm  # noqa: B018 - compiles it
    return sum(evaluate(workspace.bytes, values) for workspace in variant.description.workspaces)
