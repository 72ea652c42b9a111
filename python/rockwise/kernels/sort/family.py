"""Groups that sort along their columns, and the choice of their tiles."""

from __future__ import annotations

import dataclasses
import math

from rockwise.abi.configs import SortConfig
from rockwise.base import symbolic
from rockwise.base.symbolic import Size, size_class
from rockwise.graph.groups import Group
from rockwise.kernels.dataflow import Dataflow
from rockwise.kernels.fused import FusedFamily
from rockwise.kernels.scheduling import (
    Schedule,
    bytes_touched,
    common_vector,
    is_small,
    natural_order,
    ordered_columns,
    power_of_two_from,
)
from rockwise.kernels.sort.body import sort
from rockwise.layout.expr import ceil_div
from rockwise.ops.sorting import LONGEST_ROW, SORT, Ordering
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target

_THREADS, _HELD_KEYS = 256, 16  # Keys of two words take half as many.
_MOST_THREADS, _HELD_INDICES = 1024, 4  # For the indices of an accumulation.
_RESIDENT_THREADS = 512  # Told this, ptxas does not spill to fit more.
_LEAST_SHRINKING = 4  # A top-k that keeps more of a tile than one part in so many is a whole sort.
_BLOCKS_PER_MULTIPROCESSOR = 8  # What a split aims for.
_GENERAL_COLUMNS = 32
# The classes of symbolic sizes.
_ROWS, _COLUMNS, _COUNTS = (64, 1 << 16), (256, 2048, 1 << 17, LONGEST_ROW), (64, LONGEST_ROW)
_COLUMNS_OF_INDICES = (256, 8192, 1 << 17, LONGEST_ROW)


class SortFamily(FusedFamily):
    name, body = "sort", staticmethod(sort)

    def accepts(self, group: Group) -> bool:
        return group.scan is not None and group.scan.op is SORT

    def default_config(self, problem: Dataflow, target: Target) -> Schedule:
        assert problem.sizes is not None
        if is_small(problem.length) and is_small(problem.sizes[1], _GENERAL_COLUMNS):
            config = _config(_GENERAL_COLUMNS, _GENERAL_COLUMNS, held=1)
            return Schedule(natural_order(*problem.sizes), config, is_general=True)
        ordering = next(step.attrs for step in problem.steps if step.op is SORT)
        limits = _COLUMNS if ordering.greatest is None else _COLUMNS_OF_INDICES
        rows, columns = size_class(problem.sizes[0], _ROWS), size_class(problem.sizes[1], limits)
        kept = power_of_two_from(columns if ordering.k is None else size_class(ordering.k, _COUNTS))
        held = _HELD_KEYS // 2 if ordering.dtype.bits == 64 else _HELD_KEYS
        width = min(power_of_two_from(columns), _THREADS * held)
        main = max(problem.accesses[::-1], key=bytes_touched)
        arrangement, fast_axis = ordered_columns(problem.sizes, main)
        if fast_axis == 1 and rows * columns < _THREADS * held * target.multiprocessors:  # Then latency counts.
            held = max(4, width // _THREADS)
        position_bits = _position_bits(ordering, columns)
        if ordering.greatest is not None and ordering.dtype.bits == 32:
            # A network is unrolled over a thread's keys, so the time to compile it grows with their number.
            held = _HELD_INDICES * (2 if position_bits and columns > _MOST_THREADS * _HELD_INDICES else 1)
            width = min(power_of_two_from(columns), _MOST_THREADS * held)
        config = _config(width, min(kept, width), min(held, width))
        config = dataclasses.replace(config, position_bits=position_bits)
        config = _with_vectors(config, fast_axis, common_vector(arrangement, [main, *problem.reads], fast_axis))
        if columns <= width:
            return Schedule(arrangement, config)
        if kept * _LEAST_SHRINKING > width:
            merges = (ceil_div(columns, width) - 1).bit_length()
            # A merge waits for memory much of the time. Keys of two words would spill.
            occupancy = config.occupancy if ordering.dtype.bits == 64 else _MOST_THREADS // config.threads
            return Schedule(arrangement, dataclasses.replace(config, kept=width, merges=merges, occupancy=occupancy))
        # The second launch should not take more trips than the first.
        most = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors, rows)
        most = min(most, math.isqrt(columns // kept))
        splits: Size = symbolic.minimum(most, symbolic.ceil_div(problem.sizes[1], width))
        return Schedule(arrangement, dataclasses.replace(config, is_looped=True, is_split=most > 1), splits)

    def call(self, problem: Dataflow, config: Schedule, target: Target) -> KernelCall:
        """The kernel does not depend on k, which reaches it in the masks of its stores, or on the greatest index."""
        steps = (
            x._replace(attrs=x.attrs._replace(k=None, greatest=None)) if x.op is SORT else x for x in problem.steps
        )
        # Indices must also reach a merge sort's workspace: two copies of rows that padding may nearly double.
        length = problem.length * (4 if config.config.merges else 1)
        return super().call(problem._replace(steps=tuple(steps), length=length), config, target)

    def trial(self, problem: Dataflow) -> None:
        """It has one config for a problem."""


def _position_bits(ordering: Ordering, columns: int) -> int:
    """Those of a key of 32 bits, or 0 if none holds an index and its position and still precedes the padding."""
    bits = max((columns - 1).bit_length(), 1)
    is_narrow = ordering.greatest is not None and ordering.dtype.bits == 32
    return bits if is_narrow and symbolic.fits(ordering.greatest, (1 << 31 - bits) - 2) else 0


def _config(width: int, kept: int, held: int) -> SortConfig:
    lanes = width // held
    threads = max(lanes, 128)
    along = threads // lanes, lanes
    return SortConfig(
        scheduler="sort",
        threads=threads,
        tile=(along[0], width),
        threads_along=along,
        vector=(1, 1),
        kept=kept,
        occupancy=max(_RESIDENT_THREADS // threads, 1),
    )


def _with_vectors(config: SortConfig, fast_axis: int, vector: int) -> SortConfig:
    height, held = config.tile[0], config.tile[1] // config.threads_along[1]
    if fast_axis == 1:
        return dataclasses.replace(config, vector=(1, min(vector, held)))
    vector = min(vector, held, height)
    along = height // vector, config.threads * vector // height
    return dataclasses.replace(config, threads_along=along, vector=(vector, 1), fast_axis=0)
