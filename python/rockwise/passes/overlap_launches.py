"""Programmatic dependent launch."""

from __future__ import annotations

from dataclasses import dataclass

from rockwise.ir.control import thread_id, when
from rockwise.ir.dialect import rock
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import at_start, before, children, walk
from rockwise.passes.base import KernelPass


@dataclass(frozen=True)
class OverlapLaunches(KernelPass):
    """Lets a kernel that is marked `rock.overlaps` set itself up while the launch ahead of it ends.

    It fetches its tensor maps and prepares its barriers, and only then waits for that launch.
    """

    flag = "rock-overlap-launches"

    def run(self, kernel: KernelFunction) -> None:
        if "rock.overlaps" not in kernel.op.attributes or not kernel.arch.has_dependent_launch or kernel.starts_early:
            return
        ops = children(kernel.body)
        tensor_maps = [
            x for x, meaning in zip(kernel.parameters, kernel.meanings(), strict=True) if "tensor_map" in meaning
        ]
        if tensor_maps:
            with at_start(kernel.op), when(thread_id() == kernel.threads - 1):
                for tensor_map in tensor_maps:
                    rock.tma_prefetch(tensor_map)
        # A block that held tensor memory while it waited might starve one of the launch that it waits for.
        later = (op for op in ops if "rock.roles" in op.attributes or walk(op, "rock.tmem_alloc"))
        with before(next(later, ops[0])):
            rock.await_launch()
