"""Which reductions are read as `skewed` tells, and with what config. The limits were measured on an H200."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from rockwise.abi.configs import FusionConfig
from rockwise.kernels.dataflow import Dataflow, MemoryAccess
from rockwise.kernels.edges import LANES
from rockwise.kernels.family import Buffer
from rockwise.kernels.reduction.large import FEWEST_TRIPS, Choice
from rockwise.kernels.reduction.shapes import HELD_ELEMENTS, RowProblem, across_lanes
from rockwise.layout.expr import ceil_div
from rockwise.layout.strided import StridedMap, compose

_SHORTEST_RUN = 16  # The vectors of a column then end before the next column does.
# What makes up for the shift at a block's end: columns with every lane in use, or columns for several members.
_FEWEST_COLUMNS, _FEWEST_WITH_MEMBERS = 48, 320
_THREADS_AT_ONCE = 1024  # On a multiprocessor. One round of blocks has loads enough in flight.


def skewable_run(problem: Dataflow, arrangement: StridedMap, reduced: Sequence[MemoryAccess]) -> int:
    """How many rows lie side by side, or 0. The reduced arrays that change along the rows must all lie alike."""
    if any(x.lookup for x in problem.accesses) or not all(x.is_per_row for x in problem.writes):
        return 0
    indexings = {x: compose((arrangement,), *x.indexing) for x in reduced}
    along_rows = {x: each for x, each in indexings.items() if any(y.stride or y.valid for y in each[0].axes[0])}
    if len(set(along_rows.values())) != 1 or not all(_may_read_all(problem, x.buffer) for x in along_rows):
        return 0
    mapping, *rest = next(iter(along_rows.values()))
    (rows, columns), numbers = mapping.axes, [mapping.offset, *(x for each in mapping.sub_axes for x in each[:2])]
    if rest or mapping.is_masked or len(columns) != 1 or not all(type(x) is int and x >= 0 for x in numbers):
        return 0
    run = rows[-1]
    return run.size if run.stride == 1 and _SHORTEST_RUN <= run.size <= columns[0].stride else 0


def _may_read_all(problem: Dataflow, buffer: Buffer | None) -> bool:
    """The vectors cover elements beside the rows. Those must be the array's own, and no block may write them."""
    if buffer is None or any(x.access.buffer and x.access.buffer.array == buffer.array for x in problem.writes):
        return False
    return buffer.is_aligned and buffer.to_offsets.is_permutation_of(math.prod(buffer.shape))


def skewed_config(problem: RowProblem, run: int, wave_size: int, multiprocessors: int) -> Choice | None:
    """Combining partial results of several members is dear, so a thread then gets few rows and long trips."""
    (rows, columns), has_members, is_narrow = problem.sizes, problem.members > 1, problem.element_bytes <= 2
    vector = 8 if is_narrow and not has_members and run > LANES - 3 else 4
    choices = (x for x in (8, 16) if run <= (x - 1) * vector + 1 and x * vector >= wave_size)
    height = next(choices, LANES) * vector
    bands = ceil_div(run, height - (vector - 1))
    is_crowded = problem.loaded_bytes > (problem.element_bytes if has_members else 8)
    if problem.element_bytes > 4 or is_crowded or columns * run < _FEWEST_COLUMNS * bands * height:
        return None
    if has_members and (problem.vector > 1 or columns < _FEWEST_WITH_MEMBERS):
        return None
    factor = 2 if has_members and is_narrow else 1
    config = across_lanes("reduction", (height // vector, vector), (1, factor * HELD_ELEMENTS // vector), vector)
    wanted = factor * _THREADS_AT_ONCE * multiprocessors // config.threads
    return _split(config, min(wanted // (rows // run * bands), columns // config.tile[1] // FEWEST_TRIPS))


def other_skewed_configs(default: FusionConfig, splits: int) -> Iterator[Choice]:
    """For the tuner."""
    height, width = default.tile
    for columns, parts in itertools.product((width, width // 2, 2 * width), (splits, 2 * splits, splits // 2)):
        yield _split(dataclasses.replace(default, tile=(height, columns)), parts)


def _split(config: FusionConfig, splits: int) -> Choice:
    return dataclasses.replace(config, is_looped=True, is_split=splits > 1), max(splits, 1)
