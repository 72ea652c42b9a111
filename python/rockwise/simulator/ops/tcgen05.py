"""Blackwell's matrix instructions, which one thread issues and which sum in tensor memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rockwise.simulator import fragments
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.ops.matrix import accumulate, require_whole_waves
from rockwise.simulator.ops.memory import TENSOR_MEMORY, shared_memory_of
from rockwise.simulator.ops.synchronisation import by_mbarrier, remembered_groups
from rockwise.simulator.ops.table import effect
from rockwise.simulator.ops.wgmma import read_operand
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.strand import Strand
from rockwise.simulator.tensor_memory import TensorMemory
from rockwise.simulator.values import ZERO, Array, Pointer, from_bytes, to_bytes, uniform

# For each kind: the types of operands by their codes, and the code and the type of the accumulator.
_KINDS: dict[str, tuple[dict[int, str], int, Any]] = {
    "f16": ({0: "f16", 1: "bf16"}, 1, np.float32),
    "tf32": ({2: "tf32"}, 1, np.float32),
    "f8f6f4": ({0: "e4m3", 1: "e5m2"}, 1, np.float32),
    "i8": ({0: "u8", 1: "s8"}, 2, np.int32),
}
_UNKNOWN_BITS = 0xE0800047  # Of an instruction descriptor: sparsity, shifts, and those that are reserved.


class Product(NamedTuple):
    m: int
    n: int
    types: tuple[str, str]
    are_k_major: tuple[bool, bool]
    negates: bool
    saturates: bool


def _bits(number: int, first: int, count: int) -> int:
    return number >> first & (1 << count) - 1


@functools.cache
def decode(kind: str, descriptor: int) -> Product | None:
    """None for an instruction descriptor that is invalid, or that asks for what is not simulated."""
    types, accumulator, _ = _KINDS[kind]
    a, b = (types.get(_bits(descriptor, first, 3)) for first in (7, 10))
    m, n = _bits(descriptor, 24, 5) << 4, _bits(descriptor, 17, 6) << 3
    are_k_major = not _bits(descriptor, 15, 1), not _bits(descriptor, 16, 1)
    has_shape = m in (64, 128) and 0 < n <= 256 and n % (m // 8) == 0
    is_known = not descriptor & _UNKNOWN_BITS and _bits(descriptor, 4, 2) == accumulator
    if a is None or b is None or not (has_shape and is_known) or (kind != "f16" and not all(are_k_major)):
        return None
    negates = _bits(descriptor, 13, 1) != _bits(descriptor, 14, 1)
    return Product(m, n, (a, b), are_k_major, negates, bool(_bits(descriptor, 3, 1)))


def _memory(strand: Strand, lanes: Lanes) -> TensorMemory:
    cohort = strand.cohort
    if not cohort.launch.arch.tensor_memory_columns:
        raise strand.op.unsupported(f"{cohort.launch.arch} has no tensor memory")
    if (block := int(cohort.geometry.block_of[lanes.threads[0]])) not in cohort.tensor_memories:
        cohort.tensor_memories[block] = TensorMemory(cohort, block)
    return cohort.tensor_memories[block]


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


def _require_plain(op: ParsedOp, operands: int) -> None:
    is_paired = "cta_2" in (op.keyword("group"), op.keyword("ctaGroup"))
    if is_paired or len(op.operands) != operands or op.attribute("aShift") or op.attribute("pack"):
        raise op.unsupported("it knows only the plain form, for a single block")


@effect("nvvm.tcgen05.alloc", converges="wave", work=100)
def _alloc(op: ParsedOp) -> Any:
    _require_plain(op, 2)

    def allocate(strand: Strand, pointer: Pointer, count: Array) -> None:
        for memory, warp, (columns,) in _warps(strand, count):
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
            memory.free(strand, warp, address, columns)

    return free


def _as_on_hopper(strand: Strand, thread: int, descriptor: int) -> int:
    """A descriptor of shared memory differs from wgmma's in bits 46 to 48, and in having one more swizzle."""
    if _bits(descriptor, 46, 3) != 1:
        problem = f"gives the descriptor {descriptor % 2**64:#x}, whose bits 46 to 48 must hold 1"
        raise strand.fault("out-of-bounds", thread, problem)
    if _bits(descriptor, 49, 13):
        raise strand.op.unsupported("it knows no base offsets, absolute strides or swizzles in units of 32 bytes")
    return descriptor & ~(1 << 46)


@effect("nvvm.tcgen05.mma", work=400, lane_work=200)
def _mma(op: ParsedOp) -> Any:
    _require_plain(op, 5)
    if (kind := op.keyword("kind")) not in _KINDS or op.operands[1].type.is_address:
        raise op.unsupported(f"it knows the kinds {' '.join(_KINDS)}, with both operands in shared memory")

    def multiply(strand: Strand, pointer: Pointer, *operands: Array) -> None:
        for (_, address, *descriptors, form, adds), lanes in remembered_groups(
            strand, _address(strand, pointer), *operands
        ):
            thread, memory, now = int(lanes.threads[0]), _memory(strand, lanes), strand.tick()
            if lanes.count > 1:
                raise strand.fault("race", lanes.threads[1], f"issues the same product as thread {thread}")
            if (product := decode(kind, form % 2**32)) is None or address >> 16:
                raise op.unsupported(f"it knows no {kind} product {form % 2**32:#010x} at the address {address:#x}")
            read = functools.partial(read_operand, strand, lanes, memory.agent_of(thread), now=now)
            tiles = [_as_on_hopper(strand, thread, descriptor) for descriptor in descriptors]
            a, b = map(read, tiles, (product.m, product.n), product.types, product.are_k_major)
            rows, columns = fragments.tensor_memory_lanes(product.m), slice(address, address + product.n)
            memory.note_product(strand, thread, rows, range(columns.start, columns.stop), bool(adds), now)
            held = memory.words.view(_KINDS[kind][2])
            start = held[:, rows, columns] if adds else np.zeros((), held.dtype)
            held[:, rows, columns] = accumulate((-a if product.negates else a) @ b.mT, start, product.saturates)

    return multiply


@effect("nvvm.tcgen05.commit", work=60)
def _commit(op: ParsedOp) -> Any:
    _require_plain(op, 1)

    def commit(strand: Strand, pointer: Pointer) -> None:
        barriers = strand.cohort.barriers
        for address, _, lanes in by_mbarrier(strand, strand.lanes, pointer, ZERO):
            memory, barrier = _memory(strand, lanes), barriers.find(strand, lanes, address)
            finished = strand.cohort.ordering.blank()
            for thread in lanes.threads.tolist():
                finished[memory.agent_of(thread)] += memory.last_product_of(thread)
            barrier.clock = np.maximum(barrier.clock, finished)
            barriers.signal(strand, lanes, address, 1, 0)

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
