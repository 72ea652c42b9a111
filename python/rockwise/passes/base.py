"""What a pass is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, TypeAlias

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import before, walk
from rockwise.ir.verify import blaming

# Builds an op's replacement, and gives its result if it has one.
Lowering: TypeAlias = Callable[[RockOp], Number | None]


class Pass(ABC):
    """A frozen dataclass whose fields are its options. The first line of its docstring is its help."""

    flag: ClassVar[str]
    runs_passes: ClassVar[bool] = False  # MLIR lets no pass start a pass manager, so such a one runs outside any.

    @abstractmethod
    def run_on_module(self, module: ir.Operation) -> None: ...


class KernelPass(Pass):
    def run_on_module(self, module: ir.Operation) -> None:
        for kernel in KernelFunction.all_in(module):
            with blaming(kernel.op), kernel.op.location:
                self.run(kernel)

    @abstractmethod
    def run(self, kernel: KernelFunction) -> None: ...


def lower_ops(kernel: KernelFunction, lowerings: Mapping[str, Lowering]) -> None:
    """Replaces each rock op that has a lowering, outer ops first. The names are without the dialect's prefix."""
    for op in walk(kernel.op, *(f"rock.{name}" for name in lowerings)):
        with before(op), blaming(op):
            result = lowerings[op.name.removeprefix("rock.")](RockOp(op))
        replace(op, result)


def replace(op: ir.Operation, result: Number | None) -> None:
    if result is not None:
        op.results[0].replace_all_uses_with(result.value)
    op.erase()
