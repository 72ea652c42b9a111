"""Memrefs and pointers, and the loads, stores and atomics that go through them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rockwise.simulator.footprints import BASE_ADDRESS
from rockwise.simulator.ops.arithmetic import BINARY
from rockwise.simulator.ops.table import effect, pure
from rockwise.simulator.private_memory import PrivateMemory
from rockwise.simulator.shared_memory import SharedMemory
from rockwise.simulator.source import ParsedOp, Type, parse_type
from rockwise.simulator.strand import Strand
from rockwise.simulator.values import ZERO, Array, Pointer, from_bytes, to_bytes, uniform

TENSOR_MEMORY = object()  # What a pointer there names as its memory. Only tcgen05 ops reach it.
_DYNAMIC_INDEX = -(1 << 31)


def indexing(op: ParsedOp, memref: Type) -> Callable[[Strand, Pointer, Sequence[Array]], Pointer]:
    """The function that finds an element of a memref, or that leaves an LLVM pointer as it is."""
    if memref.bits == 4 or -1 in memref.shape[1:]:
        raise op.unsupported(f"it cannot index {memref.text}")
    strides = [
        uniform(math.prod(memref.shape[axis + 1 :]) * memref.dtype.itemsize) for axis in range(len(memref.shape))
    ]

    def find(strand: Strand, base: Pointer, indices: Sequence[Array]) -> Pointer:
        for axis, index in enumerate(indices):
            if len(indices) > 1 and (size := memref.shape[axis]) >= 0:  # The memory checks flat indices itself.
                problem = f"has index {{}} on axis {axis} of {memref.text}"
                strand.check("out-of-bounds", (index < 0) | (index >= size), problem, index)
            base = base.advanced(index * strides[axis])
        return base

    return find


def _alignment(op: ParsedOp, moved: Type) -> int:
    natural = 1 << (moved.bytes - 1).bit_length() if op.name.startswith("llvm.") else moved.dtype.itemsize
    if op.attribute("ordering", 0) != 0:
        raise op.unsupported("of the atomic accesses, it knows only read-modify-write")
    return op.attribute("alignment", natural)


@effect("memref.load", "vector.load", "llvm.load", work=30, lane_work=8)
def _load(op: ParsedOp) -> Any:
    find, type, alignment = indexing(op, op.operands[0].type), op.type, _alignment(op, op.type)
    width = type.bytes

    def load(strand: Strand, base: Pointer, *indices: Array) -> Array:
        return from_bytes(base.memory.load(strand, find(strand, base, indices), width, alignment, strand.lanes), type)

    return load


@effect("memref.store", "vector.store", "llvm.store", writes=1, work=60, lane_work=12)
def _store(op: ParsedOp) -> Any:
    find, alignment = indexing(op, op.operands[1].type), _alignment(op, op.operands[0].type)

    def store(strand: Strand, value: Array, base: Pointer, *indices: Array) -> None:
        base.memory.store(strand, find(strand, base, indices), to_bytes(value), alignment, strand.lanes)

    return store


_COMBINERS = BINARY | {"addi": np.add, "assign": lambda old, new: new}
_MEMREF_KINDS = "addf addi andi assign maximumf maxnumf maxsi maxui minimumf minnumf minsi minui mulf muli ori xori"
_LLVM_KINDS = "assign addi subi andi nand ori xori maxsi minsi maxui minui addf subf maxnumf minnumf"
_LLVM_KINDS += " uinc_wrap udec_wrap usub_cond usub_sat maximumf minimumf"
# The numbers of LLVM's atomic orderings.
RELEASING, ACQUIRING = (5, 6, 7), (4, 6, 7)
_ACQUIRE_AND_RELEASE = 6  # What memref.atomic_rmw is lowered to.


def is_device_wide(op: ParsedOp) -> bool:
    return op.attribute("syncscope", "").removesuffix("-one-as") in ("", "one-as", "agent", "device")


def _combiner(op: ParsedOp, kinds: str, number: int) -> Any:
    if (combine := _COMBINERS.get(dict(enumerate(kinds.split())).get(number, ""))) is None or op.type.shape:
        raise op.unsupported("it does not know this kind of atomic update")
    return combine


@effect("memref.atomic_rmw", writes=1, work=150, lane_work=200)
def _memref_atomic(op: ParsedOp) -> Any:
    find, combine = indexing(op, op.operands[1].type), _combiner(op, _MEMREF_KINDS, op.attribute("kind"))

    def update(strand: Strand, operand: Array, base: Pointer, *indices: Array) -> Array:
        return _update(strand, find(strand, base, indices), operand, combine, _ACQUIRE_AND_RELEASE)

    return update


@effect("llvm.atomicrmw", writes=0, work=150, lane_work=200)
def _llvm_atomic(op: ParsedOp) -> Any:
    combine = _combiner(op, _LLVM_KINDS, op.attribute("bin_op"))
    ordering = op.attribute("ordering") if is_device_wide(op) else 0
    return lambda strand, pointer, operand: _update(strand, pointer, operand, combine, ordering)


@effect("llvm.cmpxchg", writes=0, work=150, lane_work=200)
def _compare_and_swap(op: ParsedOp) -> Any:
    if any(user.attribute("position") != [0] for user in op.results[0].users):
        raise op.unsupported("it gives only the old value; compare that to see whether it swapped")
    ordering = op.attribute("success_ordering") if is_device_wide(op) else 0

    def update(strand: Strand, pointer: Pointer, expected: Array, value: Array) -> Array:
        return _update(strand, pointer, value, _COMBINERS["assign"], ordering, expected)[..., None]

    return update


def _update(
    strand: Strand, pointer: Pointer, operand: Array, combine: Any, ordering: int, expected: Array | None = None
) -> Array:
    if isinstance(pointer.memory, PrivateMemory):
        raise strand.op.unsupported("atomics need global or shared memory")
    if ordering in RELEASING and operand.dtype.kind == "i":
        strand.cohort.handovers.fence(strand, releases=True, acquires=False)
    found = pointer.memory.update(strand, pointer, operand, combine, expected)
    if ordering in ACQUIRING:
        strand.cohort.handovers.fence(strand, releases=False, acquires=True)
    return found


@effect("gpu.dynamic_shared_memory", work=2)
def _dynamic_shared_memory(op: ParsedOp) -> Any:
    def find(strand: Strand) -> Pointer:
        launch = strand.cohort.launch
        begin = uniform(launch.dynamic_start)
        return Pointer(strand.cohort.shared, begin, begin, uniform(launch.shared_bytes))

    return find


@pure("memref.view", lane_work=0)
def _view(op: ParsedOp) -> Any:
    if -1 in op.type.shape:
        raise op.unsupported("a view needs a static shape")
    size = op.type.bytes

    def view(base: Pointer, shift: Array) -> Pointer:
        begin = base.offset + shift
        return Pointer(base.memory, begin, np.maximum(begin, base.begin), np.minimum(begin + size, base.end))

    return view


@effect("memref.alloca")
def _allocate(op: ParsedOp) -> Any:
    if op.operands or "workgroup" in op.type.text:
        raise op.unsupported("it allocates only private memory of a static size")
    return lambda strand: Pointer(PrivateMemory(strand.cohort, op.type.bytes))


@pure(
    "memref.cast",
    "memref.collapse_shape",
    "memref.expand_shape",
    "memref.memory_space_cast",
    "memref.assume_alignment",
    "llvm.addrspacecast",
    lane_work=0,
)
def _same_address(op: ParsedOp) -> Any:
    return lambda pointer, *sizes: pointer


@pure("llvm.getelementptr")
def _element_pointer(op: ParsedOp) -> Any:
    (index, *deeper), size = op.attribute("rawConstantIndices"), uniform(parse_type(op.attribute("elem_type")).bytes)
    if deeper:
        raise op.unsupported("it takes a single index")
    if index == _DYNAMIC_INDEX:
        return lambda pointer, index: pointer.advanced(index * size)
    return lambda pointer: pointer.advanced(index * size)


@pure("llvm.ptrtoint")
def _to_address(op: ParsedOp) -> Any:
    def convert(pointer: Pointer) -> Array:
        if isinstance(pointer.memory, PrivateMemory) or pointer.block is not None:
            raise op.unsupported("only global memory and a block's own shared memory have numbered addresses")
        return pointer.memory.address_of(pointer).astype(op.type.dtype)

    return convert


@effect("llvm.inttoptr", work=2)
def _from_address(op: ParsedOp) -> Any:
    if op.type.text == "!llvm.ptr<6>":
        return lambda strand, address: Pointer(TENSOR_MEMORY, address.astype(np.int64))
    if op.type.text != "!llvm.ptr<3>":
        raise op.unsupported("it makes pointers from integers only in shared memory and tensor memory")

    def convert(strand: Strand, address: Array) -> Pointer:
        shared = strand.cohort.shared
        return Pointer(shared, address.astype(np.int64) - BASE_ADDRESS, ZERO, uniform(shared.block_bytes))

    return convert


@effect("rock.check_index", work=4, lane_work=1)
def _check_index(op: ParsedOp) -> Any:
    wraps = op.attribute("non_negative") is None

    def check(strand: Strand, index: Array, length: Array, valid: Any = True) -> None:
        problem = "uses the index {}, which is out of range for an axis of length {}"
        strand.check("out-of-bounds", ((index < -length * wraps) | (index >= length)) & valid, problem, index, length)

    return check


@pure("nvvm.mapa")
def _map_to_peer(op: ParsedOp) -> Any:
    return lambda pointer, rank: pointer._replace(block=rank.astype(np.int64))


@effect("llvm.intr.ptrmask", work=2)
def _map_to_first_of_pair(op: ParsedOp) -> Any:
    """An address of shared memory has its block's rank from bit 24 on."""

    def mask(strand: Strand, pointer: Pointer, bits: Array) -> Pointer:
        if not isinstance(pointer.memory, SharedMemory) or (~bits & (1 << 24) - 1).any():
            raise op.unsupported("it masks only the rank in an address of shared memory")
        block = strand.cohort.geometry.block_of[None] if pointer.block is None else pointer.block
        return pointer._replace(block=block & bits.astype(np.int64) >> 24)

    return mask


def shared_memory_of(strand: Strand, pointer: Pointer) -> SharedMemory:
    if not isinstance(pointer.memory, SharedMemory):
        raise strand.fault("out-of-bounds", strand.lanes.threads[0], "gives an address that is not in shared memory")
    return pointer.memory
