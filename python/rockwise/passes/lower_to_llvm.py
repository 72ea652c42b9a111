"""The last pass, which hands over to the backend."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.backend.conversion import convert_to_llvm
from rockwise.passes.base import Pass


@dataclass(frozen=True)
class LowerToLlvm(Pass):
    """Converts the target stage to the LLVM dialect with NVVM or ROCDL."""

    flag = "rock-lower-to-llvm"
    runs_passes = True

    def run_on_module(self, module: ir.Operation) -> None:
        convert_to_llvm(module)
