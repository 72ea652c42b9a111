"""Barriers, mbarriers and fences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise.simulator.lanes import Lanes
from rockwise.simulator.ops.memory import ACQUIRING, RELEASING, is_device_wide, shared_memory_of
from rockwise.simulator.ops.table import effect
from rockwise.simulator.ops.threads import check_members
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.strand import Strand, Wait
from rockwise.simulator.values import ZERO, Array, Pointer, uniform

_ONE = uniform(1)
_NAMED_BARRIERS = 16
_MAX_REMEMBERED = 4096
_BARRIER_WAIT = Wait(
    lambda strand, *operands: strand.cohort.barriers.held,
    lambda strand, *operands: "threads that never reach the barrier",
)

# Hints to the hardware's schedulers and caches, which change no result.
effect(
    "nvvm.setmaxregister",
    "nvvm.prefetch",
    "nvvm.griddepcontrol",
    "rocdl.sched.barrier",
    "rocdl.sched.group.barrier",
    "rocdl.s.setprio",
    "amdgpu.sched_barrier",
    work=0,
)(lambda op: None)


def _arrive(strand: Strand, name: Array = ZERO, count: Array | None = None, waits: bool = True) -> None:
    cohort = strand.cohort
    expected = uniform(cohort.geometry.block_threads) if count is None else count
    for (block, number, threads), lanes in remembered_groups(strand, name, expected):
        if not 0 <= number < _NAMED_BARRIERS or (count is not None and threads % cohort.geometry.wave_size):
            problem = f"names barrier {number} for {threads} threads, but there are 16, and they count whole warps"
            raise strand.fault("deadlock", lanes.threads[0], problem)
        if cohort.barriers.arrive(strand, lanes, block, number, threads, waits):
            cohort.shared.forget_ordered_reads()


@effect("gpu.barrier", "rocdl.barrier", converges="wave", work=40)
def _full_barrier(op: ParsedOp) -> Any:
    def arrive(strand: Strand) -> None:
        cohort = strand.cohort
        if cohort.ordering.lockstep:  # On AMD it drains the loads into LDS, and covers global memory.
            cohort.copies.wait(strand.lanes, 0)
            cohort.ordering.fence(strand.lanes, strand.tick())
        _arrive(strand)

    return arrive, _BARRIER_WAIT


@effect("amdgpu.lds_barrier", "rocdl.s.barrier", "nvvm.barrier0", "nvvm.barrier", converges="wave", work=40)
def _barrier(op: ParsedOp) -> Any:
    if op.results:
        raise op.unsupported("it has no barriers that reduce")
    if op.name == "nvvm.barrier" and op.attribute("operandSegmentSizes")[:2] == [0, 1]:
        return lambda strand, count: _arrive(strand, ZERO, count), _BARRIER_WAIT
    return _arrive, _BARRIER_WAIT


@effect("nvvm.barrier.arrive", converges="wave", work=40)
def _barrier_arrive(op: ParsedOp) -> Any:
    if len(op.operands) == 1:
        return lambda strand, count: _arrive(strand, ZERO, count, waits=False)
    return lambda strand, name, count: _arrive(strand, name, count, waits=False)


@effect("nvvm.bar.warp.sync", converges="wave")
def _warp_barrier(op: ParsedOp) -> Any:
    def meet(strand: Strand, members: Array) -> None:
        check_members(strand, members)
        for _, lanes in remembered_groups(strand, members):
            strand.cohort.ordering.sync_waves(lanes, strand.tick())

    return meet


@effect("nvvm.cluster.arrive", "nvvm.cluster.arrive.relaxed", work=80)
def _cluster_arrive(op: ParsedOp) -> Any:
    return lambda strand: strand.cohort.barriers.arrive_in_cluster(strand, op.name.endswith("relaxed"))


@effect("nvvm.fence.mbarrier.init")
def _mbarrier_fence(op: ParsedOp) -> Any:
    return lambda strand: strand.cohort.barriers.fence_for_cluster(strand)


@effect("nvvm.cluster.wait", work=80)
def _cluster_wait(op: ParsedOp) -> Any:
    wait = Wait(lambda strand: strand.cohort.barriers.held_by_cluster(), lambda strand: "threads that never arrive")
    return wait, lambda strand: strand.cohort.barriers.leave_cluster_barrier(strand)


@effect("nvvm.fence.proxy")
def _proxy_fence(op: ParsedOp) -> Any:
    if op.keyword("kind") not in ("async", "async.shared"):
        return None
    return lambda strand: strand.cohort.ordering.fence(strand.lanes, strand.tick())


@effect("llvm.fence", "nvvm.memory.barrier", work=100, lane_work=100)
def _memory_fence(op: ParsedOp) -> Any:
    ordering = op.attribute("ordering", 7)
    if is_device_wide(op) and op.keyword("scope", "gpu") in ("gpu", "sys"):

        def across_blocks(strand: Strand) -> None:
            strand.cohort.handovers.fence(strand, ordering in RELEASING, ordering in ACQUIRING)
            if ordering in RELEASING:
                strand.cohort.barriers.fence_for_cluster(strand)

        return across_blocks
    if ordering in RELEASING and "cluster" in (op.attribute("syncscope"), op.keyword("scope")):
        return _mbarrier_fence(op)
    if op.attribute("syncscope", "") == "wavefront" and ordering in RELEASING and ordering in ACQUIRING:
        return lambda strand: strand.cohort.ordering.sync_waves(strand.lanes, strand.tick())

    def within_block(strand: Strand) -> None:
        if strand.cohort.ordering.lockstep and ordering in RELEASING:
            strand.cohort.ordering.fence(strand.lanes, strand.tick())

    return within_block


def remembered_groups(strand: Strand, *values: Array, lanes: Lanes | None = None) -> list[tuple[Any, Lanes]]:
    """`Lanes.group_by`, which a loop asks the same of again and again."""
    lanes, known = lanes or strand.lanes, strand.cohort.launch.groupings
    key = (lanes, *[lanes.common(value).astype(np.int64, copy=False).tobytes() for value in values])
    if key not in known:
        if len(known) > _MAX_REMEMBERED:
            known.clear()
        known[key] = lanes.group_by(*values)
    return known[key]


def by_mbarrier(strand: Strand, lanes: Lanes, pointer: Pointer, value: Array) -> list[tuple[int, int, Lanes]]:
    """The threads that name the same mbarrier with the same value: its address, the value, and the threads."""
    shared, known = shared_memory_of(strand, pointer), strand.cohort.launch.groupings
    key = ("mbarrier", lanes, value.dtype, *[lanes.common(x).tobytes() for x in (value, *pointer[1:]) if x is not None])
    if key not in known:
        addresses = np.zeros(lanes.mask.shape, np.int64)
        addresses[0, lanes.threads] = shared.locate(strand, pointer, 8, 8, lanes)
        groups = remembered_groups(strand, addresses, value, lanes=lanes)
        known[key] = [(address, number, part) for (_, address, number), part in groups]
    return known[key]


def predicated(strand: Strand, predicate: Sequence[Array]) -> Lanes:
    return strand.lanes.where(predicate[0]) if predicate else strand.lanes


@effect("nvvm.mbarrier.init")
def _mbarrier_init(op: ParsedOp) -> Any:
    def create(strand: Strand, pointer: Pointer, count: Array, *predicate: Array) -> None:
        for address, arrivals, lanes in by_mbarrier(strand, predicated(strand, predicate), pointer, count):
            strand.cohort.barriers.create(strand, int(lanes.threads[0]), address, arrivals)

    return create


@effect("nvvm.mbarrier.arrive", "nvvm.mbarrier.arrive.expect_tx", "nvvm.mbarrier.expect_tx", work=40)
def _mbarrier_signal(op: ParsedOp) -> Any:
    counts_bytes, arrives = op.name.endswith("expect_tx"), "arrive" in op.name

    def signal(strand: Strand, pointer: Pointer, amount: Array = _ONE, *predicate: Array) -> Array:
        for address, number, lanes in by_mbarrier(strand, predicated(strand, predicate), pointer, amount):
            arrivals, expected_bytes = (int(arrives), number) if counts_bytes else (number, 0)
            strand.cohort.barriers.signal(strand, lanes, address, arrivals, expected_bytes)
        return ZERO  # The token, which no wait here takes.

    return signal


@effect("nvvm.mbarrier.try_wait.parity", work=60)
def _mbarrier_wait(op: ParsedOp) -> Any:
    def unfinished(strand: Strand, pointer: Pointer, parity: Array) -> list[tuple[int, Lanes]]:
        find, groups = strand.cohort.barriers.find, by_mbarrier(strand, strand.lanes, pointer, parity)
        return [(at, lanes) for at, wanted, lanes in groups if find(strand, lanes, at).phase % 2 == wanted % 2]

    def holds(strand: Strand, pointer: Pointer, parity: Array, ticks: Array) -> Array:
        held = np.zeros(strand.cohort.geometry.threads, bool)
        for _, lanes in unfinished(strand, pointer, parity):
            held |= lanes.row
        return held

    def explain(strand: Strand, pointer: Pointer, parity: Array, ticks: Array) -> str:
        barriers, (address, lanes) = strand.cohort.barriers, unfinished(strand, pointer, parity)[0]
        return f"{barriers.name(address)}, {barriers.find(strand, lanes, address)}"

    def leave(strand: Strand, pointer: Pointer, parity: Array, ticks: Array) -> None:
        for address, _, lanes in by_mbarrier(strand, strand.lanes, pointer, parity):
            strand.cohort.barriers.pass_phase(strand, lanes, address)

    return Wait(holds, explain), leave
