"""Serves channels by TMA, from a producer warpgroup that runs ahead of the block."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from mlir import ir
from mlir.dialects import scf

from rockwise.ir.attributes import set_attributes
from rockwise.ir.control import block_id, elected, thread_id, wave_id, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import accesses
from rockwise.ir.facts import Agreement, convergence_at
from rockwise.ir.indices import as_index
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.structure import (
    after,
    at_end,
    at_start,
    before,
    blocks_of,
    body_of,
    children,
    fail,
    inline_block,
    is_used,
    owner_of,
    parent_of,
    walk,
)
from rockwise.ir.tilings import instruction_of
from rockwise.ir.types import LDS, bytes_of, integer_type
from rockwise.ir.views import View, allocate
from rockwise.passes.base import KernelPass
from rockwise.passes.channels import Cursor, allocate_ring, buffers_of, by_ring, loads_of, slot_of, uses_tma
from rockwise.passes.remove_dead_ops import remove_dead_ops
from rockwise.passes.tensor_memory import Accumulators, can_have_issuer, gemms_in_tensor_memory
from rockwise.passes.tma import TileLoad, plan_tile_load
from rockwise.targets.archs import PAIR, WARPGROUP

_REGISTER_STEP = 8
_MOST_REGISTERS = 248


@dataclass(frozen=True)
class SpecializeWarps(KernelPass):
    """Adds a producer warpgroup, which fills each channel's ring by TMA while the block computes.

    The producer gets a copy of the loops and branches around the channels, so it runs ahead into the next tile.
    Each slot has a `full` mbarrier that TMA completes, and an `empty` one at which every consumer wave arrives.
    A consumer that has read a slot other than by wgmma passes a proxy fence first.
    On an arch without register budgets, the producer is a single wave.

    ptxas tends to hoist a wait for a GEMM above the work that is meant to overlap it, but not across a loop. So under
    `rock.pins_waits`, such a wait follows a second one for a slot that is known to be full.

    Where a loop only feeds a tcgen05 GEMM, a second wave of that warpgroup issues it, into two accumulators in tensor
    memory that take turns. The block leaves that loop out, and only loads each finished accumulator.
    In a pair of blocks only the first has an issuer. Its `full` mbarriers count the bytes of both producers.
    """

    flag = "rock-specialize-warps"

    def run(self, kernel: KernelFunction) -> None:
        channels = [RockOp(op) for op in walk(kernel.op, "rock.channel")]
        if not channels:
            return
        for channel in channels:
            if not uses_tma(channel, kernel):
                fail(channel.operation, "cannot use TMA; run --rock-pipeline-loops first")
        # Planned now: once a single thread holds the loads, nothing shows that the whole cluster reaches them.
        plans = [[_plan(load, kernel) for load in loads_of(channel)] for channel in channels]
        work, has_issuer = children(kernel.body)[:-1], can_have_issuer(kernel)
        is_paired = has_issuer and gemms_in_tensor_memory(kernel.op)[0].paired
        with at_start(kernel.op):
            rings = _make_rings(channels, kernel, is_paired)
            _set_up_barriers(list(dict.fromkeys(rings)), 1 if has_issuer else _waves(kernel), kernel)
            accumulators = Accumulators(gemms_in_tensor_memory(kernel.op)[0], kernel) if has_issuer else None
            roles = scf.IfOp((wave_id() < _waves(kernel)).value, has_else=True).operation
        set_attributes(roles, {"rock.roles": True})
        consumer, (producer, *issuer) = _fill_roles(roles, work, 1 + has_issuer)
        if is_paired:
            with before(issuer[0]):
                issuer[0].operands[0] = (Number(issuer[0].operands[0]) & _is_first_of_pair()).value
            with ir.InsertionPoint.at_block_terminator(blocks_of(roles)[1]):
                rock.lds_barrier(scope="cluster")  # Here it meets the block, which then frees the tensor memory.
        if accumulators is None:
            for op, ring in zip(walk(consumer, "rock.channel"), rings, strict=True):
                _consume(RockOp(op), ring)
        else:
            _issue(issuer[0], rings, accumulators)
            accumulators.drain(*_gemm_and_loop(consumer))
            with at_end(consumer):
                accumulators.free()
        _keep_only_channels(body_of(producer))
        for op, ring, planned in zip(walk(producer, "rock.channel"), rings, plans, strict=True):
            _produce(RockOp(op), ring, planned, kernel)
        if kernel.arch.has_register_budgets:
            _share_out_registers(consumer, producer, kernel)
        with before(consumer):
            inline_block(body_of(consumer))
        consumer.erase()
        with at_end(producer):
            for ring in dict.fromkeys(rings):
                ring.drain()
        block = ir.DenseI32ArrayAttr.get([kernel.threads + kernel.arch.producer_threads, 1, 1])
        set_attributes(kernel.op, {"rock.threads": kernel.threads, "known_block_size": block})
        remove_dead_ops(kernel.body)


def _waves(kernel: KernelFunction) -> int:
    return kernel.threads // kernel.arch.wave_size


def _is_first_of_pair() -> Number:
    return block_id() % PAIR == 0


class _Ring:
    def __init__(self, channel: RockOp, blocks: int, wave_size: int, is_paired: bool) -> None:
        self.depth, self.blocks, self.wave_size = channel.depth, blocks, wave_size  # `blocks` release each slot.
        self.is_paired = is_paired
        self.buffers = [allocate_ring(buffer, self.depth, synchronized=True) for buffer in buffers_of(channel)]
        self.full, self.empty = (allocate(self.depth, integer_type(64), LDS, synchronized=True) for _ in range(2))
        self.acquired, self.released = Cursor(self.depth), Cursor(self.depth)

    def take_slot(self, channel: RockOp) -> tuple[Number, Number]:
        """Moves the channel's buffers into the next slot."""
        buffers = buffers_of(channel)
        allocs = [owner_of(buffer) for buffer in buffers]
        with before(next(op for op in children(channel.operation.block) if op in allocs)):
            slot, parity = self.acquired.advance()
            views = [slot_of(ring, self.depth, slot) for ring in self.buffers]
        for buffer, view in zip(buffers, views, strict=True):
            buffer.replace_all_uses_with(view)
        return slot, parity

    @property
    def is_shared(self) -> bool:
        return self.blocks > 1 or self.is_paired

    def expect(self, slot: Number, own_bytes: int) -> None:
        if self.is_paired:
            with when(_is_first_of_pair()):
                rock.mbarrier_arrive(self.full, slot, bytes=PAIR * own_bytes)
        else:
            rock.mbarrier_arrive(self.full, slot, bytes=own_bytes)

    def drain(self) -> None:
        """A block may not leave while its peers can still signal it, so its producer waits for one more lap."""
        for _ in range(self.depth if self.is_shared else 0):
            slot, parity = self.acquired.advance()
            rock.mbarrier_wait(self.empty, slot, parity ^ 1)

    def release(self) -> None:
        """In a multicast, the slot is written in all blocks at once, so lane r tells block r."""
        slot, _ = self.released.advance()
        lane = thread_id() % self.wave_size
        with when(lane < self.blocks):
            rock.mbarrier_arrive(self.empty, slot, lane if self.blocks > 1 else None)


def _make_rings(channels: list[RockOp], kernel: KernelFunction, is_paired: bool) -> list[_Ring]:
    """The ring of each channel."""
    rings = {}
    for key, group in by_ring(channels).items():
        shapes = [(channel.depth, [str(buffer.type) for buffer in buffers_of(channel)]) for channel in group]
        if any(shape != shapes[0] for shape in shapes):
            fail(group[-1].operation, f"shares the ring '{key}' with a channel of another depth or other buffers")
        blocks = 1 if is_paired else max(_plan(load, kernel).senders for channel in group for load in loads_of(channel))
        if blocks > 1 and any(convergence_at(channel.operation) < Agreement.CLUSTER for channel in group):
            fail(group[-1].operation, f"shares the multicast ring '{key}', which the whole cluster must use in step")
        with group[0].operation.location:
            rings[key] = _Ring(group[0], blocks, kernel.arch.wave_size, is_paired)
    return [rings[channel.ring or position] for position, channel in enumerate(channels)]


def _plan(load: RockOp, kernel: KernelFunction) -> TileLoad:
    plan = plan_tile_load(load, kernel)
    assert plan is not None
    return plan


def _set_up_barriers(rings: list[_Ring], readers: int, kernel: KernelFunction) -> None:
    with when(wave_id() == 0), when(elected()):
        for ring in rings:
            for slot in range(ring.depth):
                rock.mbarrier_init(ring.full, slot, count=1)
                rock.mbarrier_init(ring.empty, slot, count=readers * ring.blocks)
        rock.async_fence(kind="mbarrier")
    rock.lds_barrier(scope="cluster", relaxed=kernel.cluster > 1)


def _fill_roles(roles: ir.Operation, work: list[ir.Operation], waves: int) -> tuple[ir.Operation, list[ir.Operation]]:
    """Copies the work for the block, and for one thread in each of so many more waves, each inside an `scf.if`."""
    consumer_block, producer_block = blocks_of(roles)
    with ir.InsertionPoint(consumer_block):
        consumer = scf.IfOp(constant(1, integer_type(1)).value).operation
        scf.yield_([])
    with ir.InsertionPoint(body_of(consumer)) as point:
        for op in work:
            point.insert(op.detach_from_parent())
        scf.yield_([])
    with ir.InsertionPoint(producer_block):
        kernel, copies = KernelFunction.around(roles), []
        for wave in range(waves):
            with when(wave_id() == _waves(kernel) + wave):
                is_elected = elected()
                copies.append(consumer.clone().operation)
                copies[-1].operands[0] = is_elected.value
        scf.yield_([])
    return consumer, copies


def _keep_only_channels(block: ir.Block, *others: ir.Operation) -> None:
    for op in reversed(children(block)[:-1]):
        if op.name != "rock.channel" and len(op.regions) and walk(op, "rock.channel"):
            for inner in blocks_of(op):
                _keep_only_channels(inner, *others)
        elif op.name != "rock.channel" and op not in others and not any(map(is_used, op.results)):
            op.erase()


def _produce(channel: RockOp, ring: _Ring, plans: list[TileLoad], kernel: KernelFunction) -> None:
    pairs = zip(loads_of(channel), plans, strict=True)
    loads = [(load, replace(plan, window=_plan(load, kernel).window)) for load, plan in pairs]  # The producer's values.
    if ring.is_paired:
        loads = [(load, replace(plan, senders=1)) for load, plan in loads]
    slot, parity = ring.take_slot(channel)
    with before(channel.operation):
        inline_block(channel.loads)
        rock.mbarrier_wait(ring.empty, slot, parity ^ 1)  # On the first lap this passes at once.
        expected = sum(math.prod(x.dest.type.shape) * bytes_of(x.dest.type.element_type) for x, _ in loads)
        ring.expect(slot, expected)
        for load, plan in loads:
            dest, share = View.of(RockOp(load.operation).dest), plan.boxes // plan.senders
            tensor_map = plan.window.tensor_map(kernel, plan.width, plan.lines, plan.swizzle_bytes)
            first = as_index(block_id() % plan.senders) * share
            with load.operation.location:
                for box in range(share):
                    position = plan.box_position(first + box)
                    (offset,), coordinates = (
                        dest.locate(position).coordinates,
                        plan.window.coordinates(kernel, position),
                    )
                    options = {"multicast": plan.senders > 1, "paired": ring.is_paired}
                    options["im2col"] = plan.window.im2col is not None
                    rock.tma_load(tensor_map, dest.buffer, offset, ring.full, slot, coordinates, **options)
            load.operation.erase()
    channel.operation.erase()


def _gemm_and_loop(role: ir.Operation) -> tuple[RockOp, RockOp]:
    (gemm,) = gemms_in_tensor_memory(role)
    return gemm, RockOp(parent_of(gemm.operation))


def _issue(issuer: ir.Operation, rings: list[_Ring], accumulators: Accumulators) -> None:
    """A commit releases each slot once the instructions that read it have ended."""
    gemm, loop = _gemm_and_loop(issuer)
    _keep_only_channels(body_of(issuer), gemm.operation)
    for op, ring in zip(walk(issuer, "rock.channel"), rings, strict=True):
        slot, parity = ring.take_slot(RockOp(op))
        with before(op):
            rock.mbarrier_wait(ring.full, slot, parity)
            rock.tmem_fence(kind="after")
        with at_end(loop.operation):
            rock.tmem_commit(ring.empty, slot, multicast=ring.is_shared, paired=ring.is_paired)
        op.erase()
    accumulators.fill(gemm, loop)


def _consume(channel: RockOp, ring: _Ring) -> None:
    block, buffers = children(channel.operation.block), buffers_of(channel)
    readers = [(op, x.op) for op in block if op != channel.operation for x in accesses(op) if x.buffer in buffers]
    _release_after(readers[-1][0] if readers else channel.operation, block, ring)
    if plain_readers := [op for op, inner in readers if not _is_wgmma(inner)]:
        with after(plain_readers[-1]):  # TMA writes through the async proxy, which an mbarrier alone does not order.
            rock.async_fence()
    slot, parity = ring.take_slot(channel)
    with before(channel.operation):
        rock.mbarrier_wait(ring.full, slot, parity)
    if readers and "rock.pins_waits" in KernelFunction.around(channel.operation).op.attributes:
        for wait in _overlapped_waits(block[block.index(channel.operation) :], readers[-1][0]):
            with before(wait):  # The slot is still held, so this passes at once.
                rock.mbarrier_wait(ring.full, slot, parity)
    channel.operation.erase()


def _overlapped_waits(ops: list[ir.Operation], reader: ir.Operation) -> list[ir.Operation]:
    """Those for GEMMs that the wait before has left running, up to the one after which the reader has finished."""
    if not _is_async_gemm(reader) or (last := _covering_wait(ops[ops.index(reader) + 1 :])) is None:
        return []
    waits = filter(_is_gemm_wait, ops[: ops.index(last) + 1])
    return [wait for earlier, wait in itertools.pairwise(waits) if RockOp(earlier).pending]


def _release_after(reader: ir.Operation, block: list[ir.Operation], ring: _Ring) -> None:
    later = block[block.index(reader) + 1 :]
    if not _is_async_gemm(reader):
        # A loop that carried its GEMMs is followed by their wait.
        with after(later[0] if _is_gemm_wait(later[0]) else reader):
            rock.lds_barrier(scope="wave")
            ring.release()
    elif (wait := _covering_wait(later)) is not None:
        with after(wait):
            ring.release()
    else:  # It is carried: the next step's wait covers it, or for the last step the one after the loop.
        loop = RockOp(parent_of(reader))
        with after(_covering_wait(later + block)), when(Number(loop.body.arguments[0]) > 0):
            ring.release()
        outside = children(loop.operation.block)
        with after(_covering_wait(outside[outside.index(loop.operation) + 1 :])), when(Number(loop.count) > 0):
            ring.release()


def _is_wgmma(op: ir.Operation) -> bool:
    return op.name == "rock.blockwise_gemm_accel" and instruction_of(RockOp(op)).reads_lds


def _is_async_gemm(op: ir.Operation) -> bool:
    return op.name == "rock.blockwise_gemm_accel" and RockOp(op).async_


def _is_gemm_wait(op: ir.Operation) -> bool:
    return op.name == "rock.async_wait" and RockOp(op).kind == "gemm"


def _covering_wait(ops: list[ir.Operation]) -> ir.Operation | None:
    """The first of `ops` after which a GEMM that started ahead of them has finished."""
    started = 0
    for op in ops:
        started += _is_async_gemm(op)
        if _is_gemm_wait(op) and RockOp(op).pending <= started:
            return op
    return None


def _share_out_registers(consumer: ir.Operation, producer: ir.Operation, kernel: KernelFunction) -> None:
    """The producer gives up what it does not need, where the consumers would otherwise be short."""
    consumers, arch = kernel.threads // WARPGROUP, kernel.arch
    at_launch = _round_down(arch.registers_per_block // kernel.occupancy // (kernel.threads + WARPGROUP))
    kept = 40 if at_launch > 128 else 32 if consumers == 3 else 24
    raised = min(_round_down((at_launch * (consumers + 1) - kept) // consumers), _MOST_REGISTERS)
    if raised > at_launch:
        with before(consumer):
            rock.set_registers(count=raised, action="increase")
        with before(parent_of(producer)):
            rock.set_registers(count=kept)


def _round_down(registers: int) -> int:
    return registers // _REGISTER_STEP * _REGISTER_STEP
