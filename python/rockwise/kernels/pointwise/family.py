"""Groups with no reduction and no matmul."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rockwise.base.symbolic import size_class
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
)
from rockwise.kernels.pointwise.permutations import transposing, with_long_runs, with_many_axes, with_short_runs
from rockwise.kernels.scheduling import (
    Schedule,
    common_vector,
    is_small,
    large_arrays,
    natural_order,
    nearest_first,
    sizes_of,
    sorted_by_strides,
)
from rockwise.layout.strided import StridedMap, compose
from rockwise.runtime.simulation import Target

_LONG_ROW = 16384  # Its last tile is then a small part of it.
_BEYOND_THE_CACHE = 1 << 24


class PointwiseFamily(FusedFamily):
    name, body = "pointwise", staticmethod(pointwise)

    def accepts(self, group: Group) -> bool:
        return group.anchor is None and group.sizes is None

    def default_config(self, problem: Dataflow, target: Target) -> Schedule:
        natural, accesses = natural_order(1, problem.length), problem.accesses
        if is_small(problem.length):
            return Schedule(natural, GENERAL_CONFIG, is_general=True)
        flat = sorted_by_strides(natural, accesses[0])
        is_large = type(problem.length) is int and problem.length >= _BEYOND_THE_CACHE
        if found := transposing(flat, accesses, is_large):
            return replace(found, knows_least_sizes=is_large)
        length = size_class(problem.length, [LONG - 1, LONG])
        if length >= LONG and (found := with_short_runs(flat, accesses)):
            return replace(found, knows_least_sizes=is_large)
        if length >= LONG and (by_rows := _in_long_rows(flat, accesses)):
            width, phase = peeling(problem, by_rows) or (common_vector(by_rows, accesses, 1), None)
            return Schedule(by_rows, pointwise_config(length, width, len(large_arrays(accesses))), phase=phase)
        if is_large and (found := with_many_axes(flat, accesses)):
            return replace(found, knows_least_sizes=True)
        if is_large and (found := with_long_runs(flat, accesses)):
            return found
        is_narrow = is_large and all(x.element_bytes <= 2 for x in accesses)
        config = pointwise_config(length, common_vector(flat, accesses, 1), len(accesses), is_narrow)
        has_single_elements = is_large and any(common_vector(flat, [x], 1) < 4 for x in large_arrays(accesses))
        return Schedule(flat, config, knows_least_sizes=has_single_elements)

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
