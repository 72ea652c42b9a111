"""Groups with no reduction and no matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rockwise.base.symbolic import Size, example, is_symbolic, size_class
from rockwise.graph.groups import Group
from rockwise.kernels.dataflow import Dataflow, MemoryAccess
from rockwise.kernels.fused import FusedFamily
from rockwise.kernels.peeling import peeling
from rockwise.kernels.pointwise.body import pointwise
from rockwise.kernels.pointwise.choice import (
    GENERAL_CONFIG,
    LONG,
    other_configs,
    pointwise_config,
    short_runs_config,
    transpose_config,
)
from rockwise.kernels.scheduling import (
    Schedule,
    bytes_touched,
    common_vector,
    is_small,
    large_arrays,
    natural_order,
    nearest_first,
    run_along,
    sizes_of,
    sorted_by_strides,
)
from rockwise.layout.strided import Indexing, StridedMap, SubAxis, compose
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import CACHE_LINE_BYTES

_NEAR = 64  # Elements that lie this close in the output are read by one wave, so the cache transposes them.
_LONG_ROW = 16384  # Its last tile is then a small part of it.
_FEWEST_ROWS, _FEWEST_COLUMNS = 8, 512  # Of short runs. Fewer would leave much of a tile empty.
_SECTOR_BYTES, _BEYOND_THE_CACHE = 32, 1 << 24
_LONG_SIDE = 4096  # What a symbolic side of a transpose counts as.


class PointwiseFamily(FusedFamily):
    name, body = "pointwise", staticmethod(pointwise)

    def accepts(self, group: Group) -> bool:
        return group.anchor is None and group.sizes is None

    def default_config(self, problem: Dataflow, target: Target) -> Schedule:
        natural, accesses = natural_order(1, problem.length), problem.accesses
        if is_small(problem.length):
            return Schedule(natural, GENERAL_CONFIG, is_general=True)
        flat = sorted_by_strides(natural, accesses[0])
        transposed = _transposed(flat, accesses)
        plain = [access for access in accesses if access not in transposed]
        if transposed and plain and (arrangement := _transposing_arrangement(flat, transposed[0])):
            vector = common_vector(arrangement, transposed, 0), common_vector(arrangement, plain, 1)
            rows, columns = (size_class(size, [_LONG_SIDE]) for size in sizes_of(arrangement))
            return Schedule(
                arrangement, transpose_config((rows, columns), vector, _ragged_bytes(arrangement, plain[0]))
            )
        length = size_class(problem.length, [LONG - 1, LONG])
        if length >= LONG and (found := _with_short_runs(flat, accesses)):
            return found
        if length >= LONG and (by_rows := _in_long_rows(flat, accesses)):
            width, phase = peeling(problem, by_rows) or (common_vector(by_rows, accesses, 1), None)
            return Schedule(by_rows, pointwise_config(length, width, len(large_arrays(accesses))), phase=phase)
        return Schedule(flat, pointwise_config(length, common_vector(flat, accesses, 1), len(accesses)))

    def configs(self, problem: Dataflow, target: Target) -> list[Schedule]:
        default = self.default_config(problem, target)
        return nearest_first(default, [] if default.is_general else [(x, 1) for x in other_configs(default.config)])


def _in_long_rows(flat: StridedMap, accesses: Sequence[MemoryAccess]) -> StridedMap | None:
    """An arrangement in which a block stays within a row, if some array has only one element for each.

    The block then computes once what depends on those alone, as in the gradient of a loss over a vocabulary.
    """
    lasts = (compose((flat,), *x.indexing)[0].sub_axes[-2:] for x in accesses if not x.lookup)
    lengths = [pair[1].size for pair in lasts if len(pair) == 2 and pair[1].stride == 0]
    if (length := min((x for x in lengths if type(x) is int and x >= _LONG_ROW), default=None)) is None:
        return None
    composed = compose((natural_order(sizes_of(flat)[1] // length, length),), StridedMap.flat(flat.sub_axes))
    return composed[0] if len(composed) == 1 else None


def _ragged_bytes(arrangement: StridedMap, output: MemoryAccess) -> int:
    sizes, sector = sizes_of(arrangement), max(_SECTOR_BYTES // output.element_bytes, 1)
    if is_symbolic(sizes) or math.prod(sizes) < _BEYOND_THE_CACHE:
        return 0
    return 0 if run_along(compose((arrangement,), *output.indexing), 1, sector) == 1 else output.element_bytes


def _with_short_runs(flat: StridedMap, accesses: Sequence[MemoryAccess]) -> Schedule | None:
    """For an array that is transposed but for a short last axis, which it shares with the output."""
    for access in large_arrays(accesses):
        mapping, *rest = compose((flat,), *access.indexing)
        if (
            rest
            or access.lookup
            or len(mapping.sub_axes) < 3
            or is_symbolic([y for x in mapping.sub_axes for y in x[:2]])
        ):
            continue
        *_, outer, run = mapping.sub_axes
        is_short = run.stride == 1 and run.size * access.element_bytes < CACHE_LINE_BYTES and run.size < 32
        is_far = abs(outer.stride) >= _FEWEST_ROWS * run.size and outer.size * run.size > _NEAR
        if is_short and is_far and (arrangement := _transposing_arrangement(flat, access, run.size)):
            rows, columns = sizes_of(arrangement)
            if rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS:
                return Schedule(arrangement, short_runs_config(common_vector(arrangement, [access], 1)))
    return None


def _transposed(flat: StridedMap, accesses: Sequence[MemoryAccess]) -> list[MemoryAccess]:
    """The largest set of arrays that share a fastest sub-axis which is not the first output's."""
    by_weight: dict[Size, list[MemoryAccess]] = {}
    for access in accesses:
        if (weight := _foreign_weight(compose((flat,), *access.indexing))) and access.buffer and not access.lookup:
            by_weight.setdefault(weight, []).append(access)
    return max(by_weight.values(), key=lambda group: sum(map(bytes_touched, group)), default=[])


def _foreign_weight(indexing: Indexing) -> Size | None:
    mapping = indexing[0]
    moving = [
        (abs(example(x.stride)), example(weight), example(x.size), weight)
        for x, weight in zip(mapping.sub_axes, mapping.weights(), strict=True)
        if x.stride
    ]
    if len(indexing) > 1 or not moving or not mapping.sub_axes[-1].stride:
        return None
    _, distance, size, weight = min(moving, key=lambda each: each[:3])
    return weight if distance > 1 and distance * size > _NEAR else None


def _transposing_arrangement(flat: StridedMap, access: MemoryAccess, run: int = 1) -> StridedMap | None:
    """The rows are the sub-axes that are contiguous in the transposed array. All the others make the columns, so a
    short run of either array goes on along the other axis of the tile. Both may start with the same `run`."""
    (mapping,) = compose((flat,), *access.indexing)
    sub_axes = [
        (sub_axis, SubAxis(sub_axis.size, weight))
        for sub_axis, weight in zip(mapping.sub_axes, mapping.weights(), strict=True)
    ]
    rows: list[SubAxis] = []
    moving = [(theirs, ours) for theirs, ours in sub_axes[: -1 if run > 1 else None] if theirs.stride]
    for theirs, ours in sorted(moving, key=lambda pair: abs(example(pair[0].stride))):
        if ours.stride == run or ((rows or run > 1) and abs(theirs.stride) != run * math.prod(x.size for x in rows)):
            break
        rows.insert(0, ours)
    columns = [ours for _, ours in sub_axes if ours not in rows]
    composed = compose((StridedMap.of([rows, columns]),), StridedMap.flat(flat.sub_axes))
    return composed[0] if len(composed) == 1 else None
