"""Blackwell's matrix instructions, which one thread issues and which sum in tensor memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from rockwise.simulator import fragments
from rockwise.simulator.instruction_descriptors import KINDS, Product, Scales, bits, decode
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.ops.matrix import accumulate, require_whole_waves
from rockwise.simulator.ops.memory import TENSOR_MEMORY, shared_memory_of
from rockwise.simulator.ops.synchronisation import by_mbarrier, remembered_groups
from rockwise.simulator.ops.table import effect
from rockwise.simulator.ops.wgmma import read_operand
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.strand import Strand
from rockwise.simulator.tensor_memory import LANES, TensorMemory
from rockwise.simulator.values import ZERO, Array, Pointer, from_bytes, to_bytes, uniform


def _memory_of(strand: Strand, block: int) -> TensorMemory:
    cohort = strand.cohort
    if not cohort.launch.arch.tensor_memory_columns:
        raise strand.op.unsupported(f"{cohort.launch.arch} has no tensor memory")
    if block not in cohort.tensor_memories:
        cohort.tensor_memories[block] = TensorMemory(cohort, block, cohort.tensor_memory_fences)
    return cohort.tensor_memories[block]


def _block_of(strand: Strand, lanes: Lanes) -> int:
    return int(strand.cohort.geometry.block_of[lanes.threads[0]])


def _memory(strand: Strand, lanes: Lanes) -> TensorMemory:
    return _memory_of(strand, _block_of(strand, lanes))


def _is_paired(op: ParsedOp) -> bool:
    return "cta_2" in (op.keyword("group"), op.keyword("ctaGroup"))


def _blocks(strand: Strand, lanes: Lanes) -> list[int]:
    """Those in which the op acts. The blocks of a pair differ only in the last bit of their rank."""
    own = _block_of(strand, lanes)
    if not _is_paired(strand.op):
        return [own]
    if own | 1 >= strand.cohort.geometry.blocks:
        raise strand.fault("out-of-bounds", lanes.threads[0], "acts for a pair of blocks, but its block has no peer")
    return [own & ~1, own | 1]


def _memories(strand: Strand, lanes: Lanes) -> dict[int, TensorMemory]:
    """By block. Each must have been allocated for as many blocks as the op has."""
    memories = {block: _memory_of(strand, block) for block in _blocks(strand, lanes)}
    if any(memory.is_paired != _is_paired(strand.op) for memory in memories.values()):
        problem = "uses tensor memory with another cta_group than it has been allocated with"
        raise strand.fault("out-of-bounds", lanes.threads[0], problem)
    return memories


def _address(strand: Strand, pointer: Any) -> Array:
    if not isinstance(pointer, Pointer) or pointer.memory is not TENSOR_MEMORY:
        raise strand.op.unsupported("it needs an address in tensor memory that llvm.inttoptr has made")
    return pointer.offset


def _warps(strand: Strand, *values: Array) -> Iterator[tuple[TensorMemory, Lanes, list[int]]]:
    """For an op of whole warps, each of which must agree on the values."""
    require_whole_waves(strand)
    for warp in strand.lanes.by_wave:
        ((_, *numbers), _), *others = remembered_groups(strand, *values or [ZERO], lanes=warp)
        if others:
            raise strand.fault("deadlock", others[0][1].threads[0], "gives other operands than the rest of its warp")
        yield _memory(strand, warp), warp, numbers


def _require_plain(op: ParsedOp, *operand_counts: int) -> None:
    if len(op.operands) not in operand_counts or op.attribute("aShift") or op.attribute("pack"):
        raise op.unsupported("it knows only the plain form")


@effect("nvvm.tcgen05.alloc", converges="wave", work=100)
def _alloc(op: ParsedOp) -> Any:
    _require_plain(op, 2)

    def allocate(strand: Strand, pointer: Pointer, count: Array) -> None:
        for memory, warp, (columns,) in _warps(strand, count):
            memory.is_paired = len(_blocks(strand, warp)) > 1
            if memory.is_paired and not strand.cohort.barriers.has_met_cluster(warp.threads[0]):
                problem = "allocates for a pair whose other block may not have started: no cluster barrier comes first"
                raise strand.fault("race", warp.threads[0], problem)
            address = to_bytes(uniform(memory.allocate(strand, warp, columns), np.int32))
            first = warp.where(strand.cohort.geometry.lane_of == 0)
            shared_memory_of(strand, pointer).store(strand, pointer, address, 4, first)

    return allocate


@effect("nvvm.tcgen05.relinquish_alloc_permit", converges="wave")
def _relinquish(op: ParsedOp) -> Any:
    _require_plain(op, 0)

    def relinquish(strand: Strand) -> None:
        for memory, _, _ in _warps(strand):
            memory.may_allocate = False

    return relinquish


@effect("nvvm.tcgen05.dealloc", converges="wave", work=200)
def _dealloc(op: ParsedOp) -> Any:
    _require_plain(op, 2)

    def free(strand: Strand, pointer: Pointer, count: Array) -> None:
        for memory, warp, (address, columns) in _warps(strand, _address(strand, pointer), count):
            for each in _memories(strand, warp).values():
                each.check_unused(strand, int(warp.threads[0]), range(address, address + columns))
            memory.free(strand, warp, address, columns)

    return free


def _as_on_hopper(strand: Strand, thread: int, descriptor: int) -> int:
    """A descriptor of shared memory differs from wgmma's in bits 46 to 48, and in having one more swizzle."""
    if bits(descriptor, 46, 3) != 1:
        problem = f"gives the descriptor {descriptor % 2**64:#x}, whose bits 46 to 48 must hold 1"
        raise strand.fault("out-of-bounds", thread, problem)
    if bits(descriptor, 49, 13):
        raise strand.op.unsupported("it knows no base offsets, absolute strides or swizzles in units of 32 bytes")
    return descriptor & ~(1 << 46)


class _Issue:
    """One thread starts a product or a copy, in its own block or in both of a pair."""

    def __init__(self, strand: Strand, lanes: Lanes) -> None:
        self.strand, self.lanes, self.thread, self.now = strand, lanes, int(lanes.threads[0]), strand.tick()
        if lanes.count > 1:
            raise strand.fault("race", lanes.threads[1], f"issues the same instruction as thread {self.thread}")
        self.memories = _memories(strand, lanes)
        if _block_of(strand, lanes) != min(self.memories):
            raise strand.op.unsupported("only the first block of a pair may issue for it")

    def read(self, block: int, descriptor: int, rows: int, type: str, is_k_major: bool, **options: int) -> Array:
        tile, agent = _as_on_hopper(self.strand, self.thread, descriptor), self.memories[block].agent_of(self.thread)
        stored = "u8" if type == "e2m1" else type
        values = read_operand(
            self.strand, self.lanes, agent, tile, rows, stored, is_k_major, self.now, block, **options
        )
        if type != "e2m1":
            return values
        nibbles = values.astype(np.uint8)[..., None] >> np.array([0, 4], np.uint8) & 15
        return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32).reshape(*values.shape[:2], -1)

    def scaled(self, block: int, operand: Array, address: int, scales: Scales, side: int) -> Array:
        """In f64, since a scaled operand may lie outside f32 when the result does not."""
        (_, lines, k), first = operand.shape, scales.first_bytes[side]
        words = self.memories[block].read_scales(self.strand, self.thread, address, lines, self.now)
        own = words[..., first : first + k // scales.block]
        if scales.type == "ue4m3" and (own >> 7).any():
            raise self.strand.op.unsupported("a scale of the type ue4m3 has its highest bit set")
        factors = own.view(ml_dtypes.float8_e4m3fn if scales.type == "ue4m3" else ml_dtypes.float8_e8m0fnu)
        return operand * factors.astype(np.float64).repeat(scales.block, axis=2)

    def multiply(self, product: Product, address: int, tiles: Sequence[int], adds: bool, scales: Sequence[int]) -> None:
        """In a pair, each block has its own rows of A and of the result, and half of B."""
        m, n = (size // len(self.memories) for size in (product.m, product.n))
        halves = [self.read(block, tiles[1], n, product.types[1], product.are_k_major[1]) for block in self.memories]
        rows, columns = fragments.tensor_memory_lanes(m), slice(address, address + product.n)
        for block, memory in self.memories.items():
            a, b = self.read(block, tiles[0], m, product.types[0], product.are_k_major[0]), np.hstack(halves)
            if product.scales:
                a, b = (self.scaled(block, x, scales[side], product.scales, side) for side, x in enumerate((a, b)))
            memory.note_product(self.strand, self.thread, rows, range(columns.start, columns.stop), adds, self.now)
            held = memory.words.view(np.int32 if product.types[0] in ("s8", "u8") else np.float32)
            start = held[:, rows, columns] if adds else np.zeros((), held.dtype)
            held[:, rows, columns] = accumulate((-a if product.negates else a) @ b.mT, start, product.saturates)


@effect("nvvm.tcgen05.mma", "nvvm.tcgen05.mma.block_scale", work=400, lane_work=200)
def _mma(op: ParsedOp) -> Any:
    _require_plain(op, 7 if op.name.endswith("block_scale") else 5)
    if (kind := op.keyword("kind")) not in KINDS or op.operands[1].type.is_address:
        raise op.unsupported(f"it knows the kinds {' '.join(KINDS)}, with both operands in shared memory")
    scale_block = 16 if op.keyword("blockScale") == "block16" else 32

    def multiply(strand: Strand, *operands: Any) -> None:
        numbers = [x if 0 < position < 5 else _address(strand, x) for position, x in enumerate(operands)]
        for (_, address, a, b, form, adds, *scales), lanes in remembered_groups(strand, *numbers):
            issue, product = _Issue(strand, lanes), decode(kind, form % 2**32, _is_paired(op), scale_block)
            if product is None or max(address, 0, *scales) >> 16:
                raise op.unsupported(f"it knows no {kind} product {form % 2**32:#010x} at the address {address:#x}")
            issue.multiply(product, address, (a, b), bool(adds), scales)

    return multiply


@effect("nvvm.tcgen05.cp", work=200)
def _copy(op: ParsedOp) -> Any:
    if (op.keyword("shape"), op.keyword("multicast")) != ("shape_32x128b", "warpx4") or op.attribute("srcFormat"):
        raise op.unsupported("it knows only the shape 32x128b, to all four warps, and no decompression")

    def copy(strand: Strand, pointer: Pointer, source: Array) -> None:
        for (_, address, descriptor), lanes in remembered_groups(strand, _address(strand, pointer), source):
            issue = _Issue(strand, lanes)
            for block, memory in issue.memories.items():
                words = issue.read(block, descriptor, 32, "u8", True, k_bytes=16).astype(np.uint8).view(np.uint32)
                memory.note_product(
                    strand, issue.thread, np.arange(LANES), range(address, address + 4), False, issue.now
                )
                memory.words[..., address : address + 4] = np.tile(words, (4, 1))

    return copy


@effect("nvvm.tcgen05.commit", work=60)
def _commit(op: ParsedOp) -> Any:
    _require_plain(op, 1, 2)

    def commit(strand: Strand, pointer: Pointer, *multicast: Array) -> None:
        cohort = strand.cohort
        stride, blocks = cohort.shared.block_stride, cohort.geometry.blocks
        for address, mask, lanes in by_mbarrier(strand, strand.lanes, pointer, (*multicast, ZERO)[0]):
            if multicast and not 0 < mask & 0xFFFF < 1 << blocks:
                raise strand.fault(
                    "out-of-bounds", lanes.threads[0], f"multicasts to {mask:#b} in a cluster of {blocks}"
                )
            memory, finished = _memories(strand, lanes)[_block_of(strand, lanes)], cohort.ordering.blank()
            for thread in lanes.threads.tolist():
                finished[memory.agent_of(thread)] += memory.last_product_of(thread)
            for each in [x * stride + address % stride for x in range(blocks) if mask >> x & 1] or [address]:
                barrier = cohort.barriers.find(strand, lanes, each)
                barrier.clock = np.maximum(barrier.clock, finished)
                cohort.barriers.signal(strand, lanes, each, 1, 0)

    return commit


@effect("nvvm.tcgen05.ld", converges="wave", work=400, lane_work=10)
def _load(op: ParsedOp) -> Any:
    _require_plain(op, 1)
    if (shape := op.keyword("shape").removeprefix("shape_")) not in ("32x32b", "16x256b"):
        raise op.unsupported("it knows the shapes 32x32b and 16x256b")
    layout = fragments.tensor_memory_load(shape, op.type.bytes // 4)

    def load(strand: Strand, pointer: Pointer) -> Array:
        result = np.zeros((*strand.cohort.thread_ids.shape, layout.rows.shape[1]), np.uint32)
        for memory, warp, (address,) in _warps(strand, _address(strand, pointer)):
            lane, column = divmod(address, 1 << 16)
            memory.note_load(strand, warp, range(lane, lane + layout.shape[0]), range(column, column + layout.shape[1]))
            result[:, warp.threads] = memory.words[:, lane + layout.rows, column + layout.columns]
        return from_bytes(to_bytes(result), op.type)

    return load


@effect("nvvm.tcgen05.wait", converges="wave")
def _wait(op: ParsedOp) -> Any:
    def wait(strand: Strand) -> None:
        require_whole_waves(strand)
        for _, lanes in strand.lanes.by_block:
            _memory(strand, lanes).wait_for_loads(lanes)

    return wait if op.keyword("kind") == "load" else None


@effect("nvvm.tcgen05.fence", work=60)
def _fence(op: ParsedOp) -> Any:
    passing = TensorMemory.fence_before if op.keyword("kind") == "before" else TensorMemory.fence_after

    def fence(strand: Strand) -> None:
        for _, lanes in strand.lanes.by_block:
            passing(_memory(strand, lanes), lanes, strand.tick())

    return fence
