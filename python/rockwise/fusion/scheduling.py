"""Decides the order in which a kernel walks its arrays, and with which config."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockwise.base.matmul_rules import layouts_of
from rockwise.fusion.segmentation import Group
from rockwise.fusion.steps import MemoryAccess, Program
from rockwise.graph.graph import Node
from rockwise.kernels import fusion_config
from rockwise.kernels.fusion_config import RowScheduler
from rockwise.kernels.gemm.calls import default_config
from rockwise.kernels.gemm.key import GemmKey
from rockwise.layout.strided import Indexing, StridedMap, SubAxis, compose
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.runtime.simulation import Target
from rockwise.tuning import store

GENERAL_ELEMENTS = 16384  # Up to here a launch costs more than the work, so one kernel serves all shapes.
GENERAL_COLUMNS = 128
_NEAR = 64  # Elements that lie this close in the output are read by one wave, so the cache transposes them.


@dataclass(frozen=True)
class Schedule:
    arrangement: StridedMap  # From (row, column) to the group's flat iteration index.
    config: Any  # A `FusionConfig`, or a product's `GemmConfig`.
    splits: int = 1
    is_general: bool = False
    epilogue_vector: int = 0  # Of a product, whose axes are (batch, row, column).

    def indexing(self, reach: MemoryAccess) -> Indexing:
        if reach.lookup:
            return reach.lookup.indexing(self.arrangement)
        return compose((self.arrangement,), *reach.indexing)

    @property
    def vector(self) -> tuple[int, ...]:
        return (1, 1, self.epilogue_vector) if self.epilogue_vector else self.config.vector

    @property
    def fast_axis(self) -> int:
        return 2 if self.epilogue_vector else self.config.fast_axis

    @property
    def sizes(self) -> tuple[int, ...]:
        return _sizes(self.arrangement)


def schedule(group: Group, program: Program, target: Target) -> Schedule:
    if group.product:
        return _product_schedule(group.product, program, target)
    rows, columns = group.sizes or (1, group.length)
    natural = StridedMap.of([[SubAxis(rows, columns)], [SubAxis(columns, 1)]])
    is_small = group.length <= GENERAL_ELEMENTS
    if group.sizes is None:
        if is_small:
            return Schedule(natural, fusion_config.general_config("pointwise"), is_general=True)
        return _without_reductions(natural, program.reaches)
    uses_results = _has_use_on_elements(group, program)
    scheduler: RowScheduler = "normalization" if uses_results else "reduction"
    if is_small and columns <= GENERAL_COLUMNS:
        return Schedule(natural, fusion_config.general_config(scheduler), is_general=True)
    main = max(program.reaches[::-1], key=_bytes_touched)
    arrangement = _sorted_by_strides(natural, main)
    strides = [_least_stride(axis) for axis in compose((arrangement,), *main.indexing)[0].axes]
    fast_axis = int(strides[1] <= strides[0])
    vector = _common_vector(arrangement, [main], fast_axis)
    loads = [
        reach for reach in program.reaches[len(program.writes) :] if 2 * _bytes_touched(reach) >= _bytes_touched(main)
    ]
    held_bytes = sum(reach.element_bytes for reach in loads)
    config, splits = fusion_config.row_config(
        scheduler, (rows, columns), fast_axis, vector, held_bytes, target.arch, target.multiprocessors
    )
    return Schedule(arrangement, config, splits)


def _product_schedule(product: Node, program: Program, target: Target) -> Schedule:
    (batch, m, n), (a, b) = product.shape, (factor.layout for factor in program.factors)
    written = next(reach.buffer.layout.dtype for reach in program.reaches if reach.buffer)
    problem = GemmKey.of((batch, m, n, a.shape[2]), a.dtype, written, *layouts_of(a.strides, b.strides), product.detail)
    tuned = None if target.device is None else store.tuned_config(problem, target.arch, target.device)
    config = tuned or default_config(problem, target.arch, target.multiprocessors)
    arrangement = StridedMap.of([[SubAxis(batch, m * n)], [SubAxis(m, n)], [SubAxis(n, 1)]])
    # A bias is large only beside a few rows, and must not give those a kernel of their own.
    whole = [reach for reach in program.reaches if not reach.is_vector] or program.reaches
    return Schedule(arrangement, config, epilogue_vector=_common_vector(arrangement, whole, 2))


def _has_use_on_elements(group: Group, program: Program) -> bool:
    """Whether a row is needed again after a reduction of it."""
    after: set[int] = set()
    for number, step in enumerate(program.steps):
        if step.operation == "reduce" and after.intersection(step.inputs):
            return True
        if step.operation == "reduce" or after.intersection(step.inputs):
            after.add(number)
    writes = zip(group.writes, program.writes, strict=True)
    return any(step in after and visit.node.size == group.length for (visit, _), (step, _) in writes)


def _without_reductions(natural: StridedMap, reaches: Sequence[MemoryAccess]) -> Schedule:
    flat = _sorted_by_strides(natural, reaches[0])
    others: dict[
        int, list[MemoryAccess]
    ] = {}  # The arrays whose fastest digit is not the first output's, by its weight.
    for reach in reaches:
        if (weight := _foreign_weight(compose((flat,), *reach.indexing))) and reach.buffer and not reach.lookup:
            others.setdefault(weight, []).append(reach)
    transposed = max(others.values(), key=lambda group: sum(map(_bytes_touched, group)), default=[])
    if transposed and (arrangement := _transposing_arrangement(flat, transposed[0])):
        plain = [reach for reach in reaches if reach not in transposed]
        vector = _common_vector(arrangement, transposed, 0), _common_vector(arrangement, plain, 1)
        rows, columns = _sizes(arrangement)
        return Schedule(arrangement, fusion_config.transpose_config((rows, columns), vector))
    return Schedule(
        flat, fusion_config.pointwise_config(_sizes(flat)[1], _common_vector(flat, reaches, 1), len(reaches))
    )


def _foreign_weight(indexing: Indexing) -> int | None:
    level = indexing[0]
    moving = [
        (abs(x.stride), weight, x.size) for x, weight in zip(level.sub_axes, level.weights(), strict=True) if x.stride
    ]
    if len(indexing) > 1 or not moving or not level.sub_axes[-1].stride:
        return None
    _, weight, size = min(moving)
    return weight if weight > 1 and weight * size > _NEAR else None


def _transposing_arrangement(flat: StridedMap, reach: MemoryAccess) -> StridedMap | None:
    """The rows are the digits that are contiguous in the transposed array. All the others make the columns, so a
    short run of either array goes on along the other axis of the tile."""
    (level,) = compose((flat,), *reach.indexing)
    digits = [
        (digit, SubAxis(digit.size, weight)) for digit, weight in zip(level.sub_axes, level.weights(), strict=True)
    ]
    rows: list[SubAxis] = []
    for theirs, ours in sorted((pair for pair in digits if pair[0].stride), key=lambda pair: abs(pair[0].stride)):
        if ours.stride == 1 or (rows and abs(theirs.stride) != math.prod(digit.size for digit in rows)):
            break
        rows.insert(0, ours)
    columns = [ours for _, ours in digits if ours not in rows]
    composed = compose((StridedMap.of([rows, columns]),), StridedMap.flat(flat.sub_axes))
    return composed[0] if len(composed) == 1 else None


def _sorted_by_strides(natural: StridedMap, reach: MemoryAccess) -> StridedMap:
    """Any order within an axis is right, so take the one that walks this array through memory."""
    level, *rest = compose((natural,), *reach.indexing)
    if rest or _sizes(level) != _sizes(natural):
        return natural
    weights = iter(level.weights())
    axes = [
        [(abs(digit.stride) or math.inf, SubAxis(digit.size, next(weights))) for digit in axis] for axis in level.axes
    ]
    return StridedMap.of([digit for _, digit in sorted(axis, key=lambda pair: -pair[0])] for axis in axes)


def _common_vector(arrangement: StridedMap, reaches: Sequence[MemoryAccess], axis: int) -> int:
    """The widest that one of the large arrays allows."""
    most = max(map(_bytes_touched, reaches))
    large = [reach for reach in reaches if reach.buffer and 8 * _bytes_touched(reach) >= most]
    for width in (16, 8, 4, 2):
        for reach in large:
            fits = width * reach.element_bytes <= CHUNK_BYTES and reach.buffer and reach.buffer.is_aligned
            if fits and run_along(compose((arrangement,), *reach.indexing), axis, width) == 1:
                return width
    return 1


def run_along(indexing: Indexing, axis: int, width: int) -> int | None:
    """1 if each aligned run of `width` along the axis is a vector, 0 if it is one element; otherwise None."""
    for level in indexing:
        digits = level.axes[axis if level is indexing[0] else 0]
        last = digits[-1] if digits else SubAxis(1, 0)
        if last.stride not in (0, 1) or any(number % width for number in (last.size, *last.span)):
            return None
        if last.stride == 0:
            return 0
        others = [digit.stride for digit in level.sub_axes if digit is not last]
        if any(number % width for number in (level.offset, *others)):
            return None
    return 1


def _bytes_touched(reach: MemoryAccess) -> int:
    if reach.lookup:
        return reach.element_bytes * reach.lookup.elements
    level = reach.indexing[0]
    return reach.element_bytes * math.prod(digit.span[1] - digit.span[0] for digit in level.sub_axes if digit.stride)


def _least_stride(digits: Sequence[SubAxis]) -> float:
    return min((abs(digit.stride) for digit in digits if digit.stride), default=math.inf)


def is_transposed(indexing: Indexing) -> bool:
    rows, columns = map(_least_stride, indexing[0].axes)
    return rows < columns < math.inf


def _sizes(level: StridedMap) -> tuple[int, ...]:
    return tuple(math.prod(digit.size for digit in axis) for axis in level.axes)
