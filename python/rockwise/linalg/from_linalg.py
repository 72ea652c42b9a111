"""The importer as a pass, for `rock-opt`."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.base.errors import ArgumentError
from rockwise.ir.source import parse_module
from rockwise.ir.structure import body_of, children
from rockwise.passes.base import Pass


@dataclass(frozen=True)
class FromLinalg(Pass):
    """Replaces a function of linalg ops on tensors with the blockwise IR of its fused kernels.

    A module holds one variant. The first is the fastest, and its guards say which calls it takes.
    """

    flag, runs_passes = "rock-from-linalg", True
    variant: int = 0

    def run_on_module(self, module: ir.Operation) -> None:
        from rockwise.linalg.kernel import linalg_kernel  # It loads the library, which most runs can do without.

        variants = linalg_kernel(module)._variants
        if not 0 <= self.variant < len(variants):
            listed = "; ".join(f"{number}: {each.name}" for number, each in enumerate(variants))
            raise ArgumentError(f"there is no variant {self.variant}; they are {listed}")
        lowered = parse_module(variants[self.variant].ir("blockwise", locations=True), "<kernel>", module.context)
        for op in children(body_of(module)):
            op.erase()
        for op in children(lowered.body):
            body_of(module).append(op)
        for name in list(module.attributes):
            del module.attributes[name]
        for name in lowered.operation.attributes:
            module.attributes[name] = lowered.operation.attributes[name]
