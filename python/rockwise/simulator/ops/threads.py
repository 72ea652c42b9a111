"""Thread and block ids, exchanges between the lanes of a wave, and printing."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.simulator.cohort import Cohort
from rockwise.simulator.ops.table import effect
from rockwise.simulator.source import ParsedOp, Type
from rockwise.simulator.strand import Strand
from rockwise.simulator.values import Array, blend, poison, spread, uniform, unsigned


def _digit(number: Array, shape: tuple[int, int, int], axis: int) -> Array:
    return number // (1, shape[0], shape[0] * shape[1])[axis] % shape[axis] if shape[axis] > 1 else uniform(0)


def _rank(cohort: Cohort, axis: int) -> Array:
    return _digit(cohort.geometry.block_of[None], (cohort.geometry.blocks, 1, 1), axis)


def _block_id(cohort: Cohort, axis: int) -> Array:
    return _digit(cohort.clusters[:, None] * cohort.geometry.blocks + _rank(cohort, 0), cohort.launch.grid, axis)


def _cluster_size(cohort: Cohort, axis: int) -> Array:
    return uniform(1 if axis else cohort.geometry.blocks)


# The gpu op, the PTX register, and the value along an axis.
_IDS: list[tuple[str, str, Callable[[Cohort, int], Array]]] = [
    (
        "thread_id",
        "tid",
        lambda cohort, axis: _digit(cohort.geometry.in_block[None], cohort.geometry.block_shape, axis),
    ),
    ("block_dim", "ntid", lambda cohort, axis: uniform(cohort.geometry.block_shape[axis])),
    ("block_id", "ctaid", _block_id),
    ("grid_dim", "nctaid", lambda cohort, axis: uniform(cohort.launch.grid[axis])),
    ("lane_id", "laneid", lambda cohort, axis: cohort.geometry.lane_of[None]),
    ("subgroup_size", "warpsize", lambda cohort, axis: uniform(cohort.geometry.wave_size)),
    ("cluster_block_id", "cluster.ctarank", _rank),
    ("cluster_dim_blocks", "cluster.nctarank", _cluster_size),
    ("cluster_id", "clusterid", lambda cohort, axis: _block_id(cohort, axis) // _cluster_size(cohort, axis)),
    ("cluster_dim", "nclusterid", lambda cohort, axis: cohort.launch.grid[axis] // _cluster_size(cohort, axis)),
    ("subgroup_id", "warpid", lambda cohort, axis: cohort.geometry.in_block[None] // cohort.geometry.wave_size),
]


def _enter_id(name: str, register: str, read: Callable[[Cohort, int], Array]) -> None:
    @effect(f"gpu.{name}", *(f"nvvm.read.ptx.sreg.{register}{axis}" for axis in ("", ".x", ".y", ".z")), work=4)
    def build(op: ParsedOp) -> Any:
        axis = "xyz".index(op.name[-1] if op.name[-2] == "." else op.keyword("dimension", "x"))
        return lambda strand: read(strand.cohort, axis).astype(op.type.dtype)


for _row in _IDS:
    _enter_id(*_row)


def from_lane(strand: Strand, type: Type, value: Array, lane: Array) -> Array:
    """What each thread reads from a lane of its wave. An idle lane gives poison."""
    geometry, mask = strand.cohort.geometry, strand.lanes.mask
    source = geometry.wave_of * geometry.wave_size + lane % geometry.wave_size

    def pick(array: Array) -> Array:
        if len(source) == 1:
            return array.take(source[0], axis=1)
        return spread(array, len(source), geometry.threads)[np.arange(len(source))[:, None], source]

    result = value if value.shape[1] == 1 else pick(value)
    if strand.lanes.is_all or (is_defined := pick(mask) | ~mask).all():
        return result
    return blend(is_defined, result, poison(type))


_MOVES: dict[str, Callable[[Array, Array], Array]] = {
    "xor": np.bitwise_xor,
    "bfly": np.bitwise_xor,
    "up": np.subtract,
    "down": np.add,
    "idx": lambda lane, offset: offset,
}


@effect("gpu.shuffle", converges="wave", work=10, lane_work=3)
def _shuffle(op: ParsedOp) -> Any:
    move = _MOVES[op.keyword("mode")]

    def shuffle(strand: Strand, value: Array, offset: Array, width: Array) -> tuple[Array, Array]:
        lane = strand.cohort.geometry.lane_of[None]
        source = move(lane, offset)
        is_valid = (source >= 0) & (source < width)
        return from_lane(strand, op.type, value, np.where(is_valid, source, lane)), is_valid

    return shuffle


@effect("nvvm.shfl.sync", converges="wave", lane_work=3)
def _ptx_shuffle(op: ParsedOp) -> Any:
    kind = op.keyword("kind")

    def shuffle(strand: Strand, members: Array, value: Array, offset: Array, control: Array) -> Array:
        check_members(strand, members)
        lane, segment = strand.cohort.geometry.lane_of[None], control >> 8 & 31
        limit = lane & segment | control & 31 & ~segment
        source = lane & segment | offset & 31 & ~segment if kind == "idx" else _MOVES[kind](lane, offset & 31)
        return from_lane(
            strand, op.type, value, np.where(source >= limit if kind == "up" else source <= limit, source, lane)
        )

    return shuffle


def check_members(strand: Strand, members: Array) -> None:
    """Raises unless all the lanes that a member mask names are here."""
    if not strand.lanes.has_whole_waves:
        geometry = strand.cohort.geometry
        absent = (geometry.exists & ~strand.lanes.mask).reshape(len(strand.lanes.mask), -1, 32) @ (1 << np.arange(32))
        missed = absent.repeat(32, axis=1) & members
        strand.check("deadlock", missed != 0, "waits for the lanes {:#010x} of its warp, which never come", missed)


def _first_lane(strand: Strand) -> Array:
    size, mask = strand.cohort.geometry.wave_size, strand.lanes.mask
    return mask.reshape(len(mask), -1, size).argmax(axis=2).repeat(size, axis=1)


@effect("rocdl.readfirstlane", lane_work=3)
def _read_first_lane(op: ParsedOp) -> Any:
    return lambda strand, value: from_lane(strand, op.type, value, _first_lane(strand))


@effect("rocdl.readlane", lane_work=3)
def _read_lane(op: ParsedOp) -> Any:
    return lambda strand, value, lane: from_lane(strand, op.type, value, lane)


@effect("nvvm.elect.sync", converges="wave", work=6)
def _elect(op: ParsedOp) -> Any:
    def elect(strand: Strand, members: Array = uniform(-1)) -> Array:  # noqa: B008
        check_members(strand, members)
        return _first_lane(strand) == strand.cohort.geometry.lane_of

    return elect


_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)[hlzjt]*([a-zA-Z%])")


@effect("gpu.printf", lane_work=4000)
def _print(op: ParsedOp) -> Any:
    text = op.attribute("format")
    letters = [letter for _, letter in _CONVERSION.findall(text) if letter != "%"]
    if len(letters) != len(op.operands) or not set(letters) <= set("diuxXocfFeEgG"):
        raise op.unsupported(f"the format {text!r} does not fit {len(op.operands)} numbers")
    template = _CONVERSION.sub(r"%\1\2", text)

    def show(strand: Strand, *values: Array) -> None:
        cohort = strand.cohort
        columns = [cohort.active(strand.lanes, cohort.thread_ids).tolist()]
        for letter, value in zip(letters, values, strict=True):
            items = cohort.active(strand.lanes, unsigned(value) if letter in "uxXo" else value)
            columns.append(list(map(float if letter in "fFeEgG" else int, items)))
        cohort.printed += [template % row[1:] for row in zip(*columns, strict=True)]

    return show
