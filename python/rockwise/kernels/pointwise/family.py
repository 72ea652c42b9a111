"""Groups with no reduction and no matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rockwise.base.symbolic import Size, example, size_class
from rockwise.graph.groups import Group
from rockwise.kernels.dataflow import Dataflow, MemoryAccess
from rockwise.kernels.fused import FusedFamily
from rockwise.kernels.peeling import peeling
from rockwise.kernels.pointwise.body import pointwise
from rockwise.kernels.pointwise.choice import GENERAL_CONFIG, LONG, other_configs, pointwise_config, transpose_config
from rockwise.kernels.scheduling import (
    Schedule,
    bytes_touched,
    common_vector,
    is_small,
    large_arrays,
    natural_order,
    nearest_first,
    sizes_of,
    sorted_by_strides,
)
from rockwise.layout.strided import Indexing, StridedMap, SubAxis, compose
from rockwise.runtime.simulation import Target

_NEAR = 64  # Elements that lie this close in the output are read by one wave, so the cache transposes them.
_LONG_ROW = 16384  # Its last tile is then a small part of it.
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
            return Schedule(arrangement, transpose_config((rows, columns), vector))
        length = size_class(problem.length, [LONG - 1, LONG])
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


def _transposing_arrangement(flat: StridedMap, access: MemoryAccess) -> StridedMap | None:
    """The rows are the sub-axes that are contiguous in the transposed array. All the others make the columns, so a
    short run of either array goes on along the other axis of the tile."""
    (mapping,) = compose((flat,), *access.indexing)
    sub_axes = [
        (sub_axis, SubAxis(sub_axis.size, weight))
        for sub_axis, weight in zip(mapping.sub_axes, mapping.weights(), strict=True)
    ]
    rows: list[SubAxis] = []
    for theirs, ours in sorted(
        (pair for pair in sub_axes if pair[0].stride), key=lambda pair: abs(example(pair[0].stride))
    ):
        if ours.stride == 1 or (rows and abs(theirs.stride) != math.prod(sub_axis.size for sub_axis in rows)):
            break
        rows.insert(0, ours)
    columns = [ours for _, ours in sub_axes if ours not in rows]
    composed = compose((StridedMap.of([rows, columns]),), StridedMap.flat(flat.sub_axes))
    return composed[0] if len(composed) == 1 else None
