"""AMD's exchanges between lanes in the vector unit: DPP and the permlane instructions. A row is 16 lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.simulator.ops.table import effect
from rockwise.simulator.ops.threads import from_lane
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.strand import Strand
from rockwise.simulator.values import Array, blend, join, poison

_NO_LANE, _UNSPECIFIED = -1, -2


def _in_row(lane: Array, place: Array) -> Array:
    return np.where((place >= 0) & (place < 16), lane // 16 * 16 + place, _NO_LANE)


# From a lane and the control's argument to the lane that it reads.
_DPP_SOURCES: dict[str, Callable[[Array, Any], Array]] = {
    "quad_perm": lambda lane, selects: lane // 4 * 4 + np.array(selects)[lane % 4],
    "row_shl": lambda lane, count: _in_row(lane, lane % 16 + count),
    "row_shr": lambda lane, count: _in_row(lane, lane % 16 - count),
    "row_ror": lambda lane, count: _in_row(lane, (lane - count) % 16),
    "row_mirror": lambda lane, _: _in_row(lane, 15 - lane % 16),
    "row_half_mirror": lambda lane, _: lane // 8 * 8 + 7 - lane % 8,
    "wave_shl": lambda lane, _: np.where(lane < 63, lane + 1, _NO_LANE),
    "wave_shr": lambda lane, _: np.where(lane > 0, lane - 1, _NO_LANE),
    "wave_rol": lambda lane, _: (lane + 1) % 64,
    "wave_ror": lambda lane, _: (lane - 1) % 64,
    "row_bcast_15": lambda lane, _: np.where(lane >= 16, lane // 16 * 16 - 1, _UNSPECIFIED),
    "row_bcast_31": lambda lane, _: np.where(lane >= 32, 31, _UNSPECIFIED),
}


def _require(strand: Strand, op: ParsedOp, feature: str) -> None:
    if not getattr(arch := strand.cohort.launch.arch, feature):
        raise op.unsupported(f"{arch} has no such instruction")


def _read_or(strand: Strand, op: ParsedOp, value: Array, source: Array, fallback: Array) -> Array:
    """A lane whose source is idle, or is no lane at all, gets `fallback`."""
    geometry, is_valid = strand.cohort.geometry, source >= 0
    if not strand.lanes.is_all:
        threads = np.broadcast_to(
            geometry.wave_of * geometry.wave_size + np.maximum(source, 0), strand.lanes.mask.shape
        )
        is_valid = is_valid & np.take_along_axis(strand.lanes.mask, threads, axis=1)
    moved = from_lane(strand, op.operands[0].type, value, source)
    return moved if is_valid.all() else blend(is_valid, moved, fallback)


@effect("amdgpu.dpp", converges="wave", work=10, lane_work=3)
def _dpp(op: ParsedOp) -> Any:
    kind, argument = op.keyword("kind"), op.attribute("permArgument")
    if op.type.shape:
        raise op.unsupported("it moves only scalars by DPP")
    lanes = np.arange(64)
    sources = _DPP_SOURCES[kind](lanes, argument)
    is_written = (op.attribute("row_mask", 15) >> lanes // 16) & (
        op.attribute("bank_mask", 15) >> lanes // 4 % 4
    ) & 1 > 0
    zero = np.zeros((1, 1), op.type.dtype) if op.attribute("bound_ctrl", False) else None
    feature = "has_row_broadcast" if kind.startswith(("wave", "row_bcast")) else "has_dpp"  # RDNA dropped both.

    def move(strand: Strand, old: Array, value: Array) -> Array:
        _require(strand, op, feature)
        lane = strand.cohort.geometry.lane_of[None]
        result = _read_or(strand, op, value, sources[lane], old if zero is None else zero)
        if _UNSPECIFIED in sources:
            result = blend(sources[lane] == _UNSPECIFIED, poison(op.type), result)
        return result if is_written.all() else blend(is_written[lane], result, old)

    return move


@effect("rocdl.permlanex16", converges="wave", work=10, lane_work=3)
def _permute_across_rows(op: ParsedOp) -> Any:
    """Each lane reads the other row of its pair, at the place that its 4 bits of the two selectors name."""
    if op.attribute("fi"):
        raise op.unsupported("it keeps no values for idle lanes")
    zero = np.zeros((1, 1, *op.type.shape), op.type.dtype) if op.attribute("boundControl") else None

    def permute(strand: Strand, old: Array, value: Array, low: Array, high: Array) -> Array:
        _require(strand, op, "has_permlanex16")
        lane = strand.cohort.geometry.lane_of[None]
        place = np.where(lane % 16 < 8, low, high) >> 4 * (lane % 8) & 15
        return _read_or(strand, op, value, (lane // 16 ^ 1) * 16 + place, old if zero is None else zero)

    return permute


@effect("rocdl.permlane16.swap", "rocdl.permlane32.swap", converges="wave", work=20, lane_work=3)
def _swap(op: ParsedOp) -> Any:
    """In runs of 16 or 32 lanes, the odd runs of the first operand trade places with the even runs of the second."""
    run = 16 if "16" in op.name else 32

    def swap(strand: Strand, first: Array, second: Array) -> Array:
        _require(strand, op, "has_permlane_swap")
        lane, spoilt = strand.cohort.geometry.lane_of[None], poison(op.operands[0].type)
        is_odd = lane // run % 2 == 1
        new_first = blend(is_odd, _read_or(strand, op, second, lane - run, spoilt), first)
        new_second = blend(is_odd, second, _read_or(strand, op, first, np.where(is_odd, lane, lane + run), spoilt))
        return join([new_first, new_second])

    return swap
