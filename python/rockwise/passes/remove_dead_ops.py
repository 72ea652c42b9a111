"""Dead code removal for what upstream's passes leave alone: IRDL cannot tell them that an op is pure."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.ir.effects import is_pure
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import blocks_of, children, is_used
from rockwise.passes.base import KernelPass


@dataclass(frozen=True)
class RemoveDeadOps(KernelPass):
    """Removes unused views, buffers and arithmetic, and the kernel arguments that only they read."""

    flag = "rock-remove-dead-ops"

    def run(self, kernel: KernelFunction) -> None:
        remove_dead_ops(kernel.body)
        if "rock.signature" in kernel.module.attributes:
            kernel.remove_unused_arguments()


def remove_dead_ops(block: ir.Block) -> None:
    for op in reversed(children(block)):
        if len(op.regions):
            for inner in blocks_of(op):
                remove_dead_ops(inner)
        elif not any(map(is_used, op.results)) and (is_pure(op) or op.name == "rock.load_scalar"):
            op.erase()
