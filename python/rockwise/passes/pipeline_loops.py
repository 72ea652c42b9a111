"""Software pipelining, for the channels that the block's own threads must load."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from mlir import ir

from rockwise.ir.attributes import set_attributes
from rockwise.ir.control import when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import writers_of
from rockwise.ir.facts import facts_of
from rockwise.ir.indices import as_index, as_number
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import after, at_end, at_start, before, children, inline_block, is_inside, owner_of, walk
from rockwise.ir.types import dtype_of
from rockwise.ir.views import RegisterTile, View, buffer_of, has_descriptor, new_register_tile, transform
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import CHUNK_BYTES, named
from rockwise.passes.base import KernelPass
from rockwise.passes.channels import (
    allocate_ring,
    buffers_of,
    can_recompute,
    is_gather,
    is_register_buffer,
    loads_of,
    rings_of,
    slot_of,
    spare_lds_bytes,
    uses_tma,
)
from rockwise.passes.indexed_copies import async_gather_width
from rockwise.passes.remove_dead_ops import remove_dead_ops
from rockwise.passes.tile_copies import Staging, plan_async_copy, plan_staging


@dataclass(frozen=True)
class PipelineLoops(KernelPass):
    """Makes channels load ahead of their step, by asynchronous copies or through registers.

    Afterwards the only channels left are those that TMA can serve. One that cannot run ahead, because no pipelined
    loop holds it or because its addresses depend on the loop's own work, becomes plain loads.
    """

    flag = "rock-pipeline-loops"

    def run(self, kernel: KernelFunction) -> None:
        _fit_depths(kernel)
        for loop in walk(kernel.op, "rock.pipelined_loop"):
            channels = [RockOp(op) for op in children(RockOp(loop).body) if op.name == "rock.channel"]
            channels = [x for x in channels if not uses_tma(x, kernel) and _can_run_ahead(x, loop)]
            asynchronous = [channel for channel in channels if _can_be_async(channel, kernel)]
            if asynchronous:
                depth = min(channel.depth for channel in asynchronous)
                # AMD can wait only for all of its copies, so it has one step in flight.
                _Pipeline(
                    RockOp(loop), asynchronous, depth if kernel.arch.async_copy_bytes else 2
                ).copy_asynchronously()
            if rest := [channel for channel in channels if channel not in asynchronous]:
                _Pipeline(RockOp(loop), rest, min(2, *(channel.depth for channel in rest))).copy_through_registers(
                    kernel
                )
        for op in walk(kernel.op, "rock.channel"):
            if not uses_tma(RockOp(op), kernel):
                with before(op):
                    inline_block(RockOp(op).loads)
                op.erase()
        remove_dead_ops(kernel.body)


def _fit_depths(kernel: KernelFunction) -> None:
    """Takes slots from the deepest rings until all fit in LDS."""
    while spare_lds_bytes(kernel) < 0:
        deepest = max(rings_of(kernel), key=lambda group: group[0].depth, default=None)
        if deepest is None or (depth := deepest[0].depth) == 1:
            return
        for channel in deepest:
            set_attributes(channel.operation, {"depth": depth - 1})


def _can_run_ahead(channel: RockOp, loop: ir.Operation) -> bool:
    return all(can_recompute(view, loop) for load in loads_of(channel) for view in load.operation.operands)


def _can_be_async(channel: RockOp, kernel: KernelFunction) -> bool:
    if channel.depth == 1 or channel.mechanism == "registers":
        return False
    widths = [_async_bytes(load, kernel) for load in loads_of(channel)]
    # Narrow direct-to-LDS loads are slower than wide ones through registers, so they are used only when asked for.
    is_choosy = channel.mechanism == "best" and not kernel.arch.async_copy_bytes
    return all(width == CHUNK_BYTES if is_choosy else width for width in widths)


def _async_bytes(load: RockOp, kernel: KernelFunction) -> int:
    """Of each asynchronous copy, or 0 if there can be none."""
    if is_gather(load):
        return async_gather_width(load, kernel) * dtype_of(load.source.type).bytes
    return plan.width * dtype_of(load.source.type).bytes if (plan := plan_async_copy(load, kernel)) else 0


def _staging_of(load: RockOp, kernel: KernelFunction) -> Staging:
    if is_gather(load):
        return Staging(distribution := RegisterTile.of(load.indices).distribution, distribution)
    return plan_staging(View.of(load.source), View.of(load.dest), kernel.threads)


def _valid_within(shape: Sequence[int], step: Number, count: Number) -> Stack:
    """The same tile, but wholly invalid unless the step is one of the loop's."""
    builder = TopDownBuilder(**named(shape)).const_dim("step", 0, 1).below()
    return builder.slice("step", as_index(step), of=as_index(count)).below().ignore("step").build(*named(shape))


class _Pipeline:
    """Channels of one loop that move together. Step s uses slot `s % depth` of each ring."""

    def __init__(self, loop: RockOp, channels: list[RockOp], depth: int) -> None:
        self.loop, self.channels, self.depth = loop, channels, depth
        self.step, self.count = Number(loop.body.arguments[0]), Number(loop.count)
        self.loads = [load for channel in channels for load in loads_of(channel)]
        # A masked buffer load costs less than a branch around it, which also splits the loop for LLVM's scheduler.
        have_descriptors = all(has_descriptor(buffer_of(x.source)) and not is_gather(x) for x in self.loads)
        self.masks_steps = have_descriptors and facts_of(loop.count).high >= 1
        with before(loop.operation):
            self.rings = {x: allocate_ring(x, depth) for channel in channels for x in buffers_of(channel)}

    def copy_asynchronously(self) -> None:
        def start(step: Number) -> None:
            with self._if_within(step):
                for load in self.loads:
                    set_attributes(self._load_at_step(load, step), {"async": True})
            rock.async_commit()  # Empty groups too, so that a wait always counts the same.

        with before(self.loop.operation):
            for step in range(self.depth - 1):
                start(as_number(step))
        with before(self.channels[0].operation):
            rock.async_wait(pending=self.depth - 2)
            start(self.step + (self.depth - 1))
        if self.masks_steps:  # The last step has started to write zeros.
            with after(self.loop.operation):
                rock.async_wait(pending=0)
        self._read_from_rings()

    def copy_through_registers(self, kernel: KernelFunction) -> None:
        plans = [_staging_of(load, kernel) for load in self.loads]

        def fetch(step: Number) -> None:
            for load, tile in zip(self.loads, tiles, strict=True):
                self._load_at_step(load, step, into=tile)

        def deposit(step: Number, spare_slot: bool = False) -> None:
            for load, plan, tile in zip(self.loads, plans, tiles, strict=True):
                with load.operation.location:
                    if plan.lds_side != plan.global_side:
                        tile = rock.convert_layout(tile, new_register_tile(plan.lds_side, tile.type.element_type)).dest
                    rock.blockwise_store_tile(tile, self._at_step(load.dest, step), spare_slot=spare_slot)

        with before(self.loop.operation):
            pairs = zip(self.loads, plans, strict=True)
            tiles = [new_register_tile(plan.global_side, load.dest.type.element_type) for load, plan in pairs]
            with when(self.count > 0):
                fetch(as_number(0))
                if self.depth > 1:
                    deposit(as_number(0))
        with before(self.channels[0].operation):
            if self.depth == 1:
                deposit(self.step)
            with self._if_within(following := self.step + 1):
                fetch(following)
        if self.depth > 1:
            with at_end(self.loop.operation), when(self.step + 1 < self.count):
                deposit(self.step + 1, spare_slot=True)
        self._read_from_rings()

    def _load_at_step(self, load: RockOp, step: Number, into: ir.Value | None = None) -> ir.Operation:
        copies = {self.step.value: step.value} | ({} if into is None else {load.dest: into})
        with load.operation.location:
            if self.masks_steps:
                source = self._at_step(load.source, step, copies)
                copies[load.source] = transform(source, _valid_within(source.type.shape, step, self.count))
            return self._copy(load.operation, step, copies)

    def _if_within(self, step: Number) -> AbstractContextManager[None]:
        return contextlib.nullcontext() if self.masks_steps else when(step < self.count)

    def _copy(self, op: ir.Operation, step: Number, copies: dict[ir.Value, ir.Value]) -> ir.Operation:
        operands = [self._at_step(operand, step, copies) for operand in op.operands]
        copy = op.clone().operation
        for position, operand in enumerate(operands):
            copy.operands[position] = operand
        copies.update(zip(op.results, copy.results, strict=True))
        return copy

    def _at_step(self, value: ir.Value, step: Number, copies: dict[ir.Value, ir.Value] | None = None) -> ir.Value:
        """What `value` will be at another step, computed at the insertion point."""
        copies = {self.step.value: step.value} if copies is None else copies
        if value in self.rings:
            return self._slot(value, step)
        if value not in copies and is_inside(value, self.loop.operation):
            writers = writers_of(value) if is_register_buffer(value) else []
            for op in (owner_of(value), *writers):
                self._copy(op, step, copies)
        return copies.get(value, value)

    def _slot(self, buffer: ir.Value, step: Number) -> ir.Value:
        return self.rings[buffer] if self.depth == 1 else slot_of(self.rings[buffer], self.depth, step % self.depth)

    def _read_from_rings(self) -> None:
        with at_start(self.loop.operation):
            for load in self.loads:
                buffer = buffer_of(load.dest)
                buffer.replace_all_uses_with(self._slot(buffer, self.step))
        for channel in self.channels:
            channel.operation.erase()
