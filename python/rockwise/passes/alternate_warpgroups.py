"""Makes warpgroups take turns at the matrix cores."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from mlir import ir

from rockwise.ir.control import thread_id, wave_id, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import accesses
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import constant, select
from rockwise.ir.structure import after, at_start, before, children, walk
from rockwise.ir.types import LDS, REGISTERS, index_type, integer_type, space_of, vector_type
from rockwise.ir.views import allocate, read_registers, write_registers
from rockwise.passes.base import KernelPass
from rockwise.targets.archs import WARPGROUP


@dataclass(frozen=True)
class AlternateWarpgroups(KernelPass):
    """In a kernel with a producer that is marked `rock.alternates`, lets one warpgroup at a time start its GEMMs.

    Left alone, warpgroups multiply together and then leave the matrix cores idle together. Here one does its other
    work while the next multiplies. A turn lasts for a run of `async` GEMMs, and each warpgroup has an mbarrier.
    A run that reads LDS which the block itself has written takes no turn.
    """

    flag = "rock-alternate-warpgroups"

    def run(self, kernel: KernelFunction) -> None:
        groups, setup = kernel.threads // WARPGROUP, walk(kernel.op, "rock.mbarrier_init")
        if "rock.alternates" not in kernel.op.attributes or groups < 2 or not setup:
            return
        waves = WARPGROUP // kernel.arch.wave_size
        with at_start(kernel.op):
            turns = allocate(groups, integer_type(64), LDS, synchronized=True)
            parity = allocate(1, index_type(), REGISTERS)
            group = wave_id() // waves
            # The first warpgroup starts with the phase that a new barrier counts as ended.
            write_registers(select(group == 0, constant(1, vector_type(1, index_type())), 0), parity)
        with before(setup[0]):
            for index in range(groups):
                rock.mbarrier_init(turns, index, count=waves)
        for first, last in (run for run in _runs(kernel) if not _may_get_a_barrier(*run)):
            with before(first):
                rock.mbarrier_wait(turns, group, read_registers(parity).element(0))
                write_registers(read_registers(parity) ^ 1, parity)
            with after(last), when(thread_id() % kernel.arch.wave_size == 0):
                rock.mbarrier_arrive(turns, (group + 1) % groups)


def _may_get_a_barrier(first: ir.Operation, last: ir.Operation) -> bool:
    """There the warpgroup whose turn it is would wait for one that waits for it."""
    block = children(first.block)
    used = (x.buffer for op in block[block.index(first) : block.index(last) + 1] for x in accesses(op))
    buffers = {buffer for buffer in used if space_of(buffer.type) == LDS}
    return not all(RockOp(buffer.owner.operation).synchronized for buffer in buffers)


def _runs(kernel: KernelFunction) -> list[tuple[ir.Operation, ir.Operation]]:
    """The first and the last of GEMMs that start with no wait or branch between them."""
    gemms = [op for op in walk(kernel.op, "rock.blockwise_gemm_accel") if RockOp(op).async_]
    runs = []
    for block in dict.fromkeys(gemm.block for gemm in gemms):
        marks = [op for op in children(block) if op in gemms or op.name == "rock.async_wait" or len(op.regions)]
        runs += [list(run) for are_gemms, run in itertools.groupby(marks, gemms.__contains__) if are_gemms]
    return [(run[0], run[-1]) for run in runs]
