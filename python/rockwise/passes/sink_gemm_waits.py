"""Lets asynchronous matrix instructions run until their result, or their operands' space, is needed."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.ir.attributes import set_attributes
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import accesses, conflict
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import after, before, blocks_of, children, is_inside
from rockwise.ir.tilings import instruction_of
from rockwise.ir.views import buffer_of, is_register_tile, read_registers, write_registers
from rockwise.passes.base import KernelPass

_BARRIERS = ("rock.lds_barrier", "gpu.barrier", "rock.async_wait")


@dataclass(frozen=True)
class SinkGemmWaits(KernelPass):
    """Marks each wgmma GEMM `async`, and puts its wait just ahead of the first op that needs it finished.

    In a pipelined loop that only accumulates from TMA rings, a step's GEMMs run on into the next step. That holds each
    slot for a step longer, which slows a cluster, since its blocks wait for each other's slots. So clusters do without.
    """

    flag = "rock-sink-gemm-waits"

    def run(self, kernel: KernelFunction) -> None:
        _sink_in(kernel.body, may_carry=kernel.cluster == 1)


def _can_be_async(op: ir.Operation) -> bool:
    is_gemm = op.name == "rock.blockwise_gemm_accel"
    return is_gemm and not RockOp(op).async_ and instruction_of(RockOp(op)).family == "wgmma"


def _sink_in(block: ir.Block, may_carry: bool) -> None:
    running: list[RockOp] = []
    ops = children(block)
    for op in ops:
        needed = [position for position, gemm in enumerate(running) if op is ops[-1] or _must_wait(op, gemm)]
        if needed:
            finished, running = running[: needed[-1] + 1], running[needed[-1] + 1 :]
            with before(op):
                _wait(finished, running)
        if _can_be_async(op):
            gemm = RockOp(op)
            with before(op):
                _pin([gemm.a, gemm.c], running)
            set_attributes(op, {"async": True})
            running.append(gemm)
        elif may_carry and op.name == "rock.pipelined_loop" and (gemms := _gemms_to_carry(op)):
            _carry(op, gemms)
        else:
            for inner in blocks_of(op):
                _sink_in(inner, may_carry)


def _must_wait(op: ir.Operation, gemm: RockOp) -> bool:
    if op.name in _BARRIERS or (len(op.regions) and op.name not in ("rock.channel", "rock.blockwise_broadcast_reduce")):
        return True
    theirs = accesses(op)
    if op.name == gemm.operation.name and RockOp(op).instruction == gemm.instruction and RockOp(op).waves == gemm.waves:
        # The hardware chains instructions of one shape on one accumulator.
        accumulator = buffer_of(gemm.c)
        if buffer_of(RockOp(op).c) == accumulator and buffer_of(RockOp(op).a) != accumulator:
            theirs = [access for access in theirs if access.buffer != accumulator]
    return conflict(theirs, accesses(gemm.operation))


def _gemms_to_carry(loop: ir.Operation) -> list[RockOp]:
    body = children(RockOp(loop).body)[:-1]
    gemms = [RockOp(op) for op in body if _can_be_async(op)]
    # A slot is released only after the next step has started, so a ring of one would deadlock.
    others = [op for op in body if op.name != "rock.channel" or RockOp(op).depth == 1]
    is_free = not any(is_inside(buffer_of(gemm.c), loop) or _must_wait(op, gemm) for gemm in gemms for op in others)
    return gemms if is_free else []


def _carry(loop: ir.Operation, gemms: list[RockOp]) -> None:
    for gemm in gemms:
        set_attributes(gemm.operation, {"async": True})
    with after(gemms[-1].operation):
        rock.async_wait(kind="gemm", pending=len(gemms))
    with after(loop):
        _wait(gemms, [])


def _wait(finished: list[RockOp], running: list[RockOp]) -> None:
    rock.async_wait(kind="gemm", pending=len(running))
    _pin([gemm.c for gemm in finished], running)


def _pin(tiles: list[ir.Value], running: list[RockOp]) -> None:
    busy = [buffer_of(tile) for gemm in running for tile in (gemm.a, gemm.c)]
    for registers in dict.fromkeys(buffer_of(tile) for tile in tiles if is_register_tile(tile)):
        if registers not in busy:
            value = read_registers(registers)
            write_registers(Number(rock.pin(value, result=value.type).result), registers)
