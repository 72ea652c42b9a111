"""The kernel for segments without reductions, transposing ones too."""

from __future__ import annotations

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.kernels.evaluation import Evaluation, amount
from rockwise.kernels.segment import Segment
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked, spread


def layout_of(config: FusionConfig, *, transposed: bool = False) -> Distribution:
    """How the threads hold a tile; with `transposed`, for the arrays whose fast axis is the other one."""
    fast = 1 - config.fast_axis if transposed else config.fast_axis
    if config.through_lds:
        return Distribution(spread(config.tile, config.threads, config.vector[fast], fast))
    # Both kinds of array give a thread the same elements, so it transposes them within its own registers.
    thread_order = 1 - config.fast_axis, config.fast_axis
    return Distribution(
        blocked(config.tile, config.threads, config.threads_along, config.vector, thread_order, (1 - fast, fast))
    )


def pointwise(program: ModuleBuilder, segment: Segment) -> None:
    config: FusionConfig = segment.config
    height, width = config.tile
    with program.launch(config.scheduler, threads=config.threads, occupancy=config.occupancy):
        rows, columns = map(amount, segment.sizes)
        column, row = rl.grid(rl.ceil_div(columns, width), rl.ceil_div(rows, height))
        transposed = layout_of(config, transposed=True) if config.scheduler == "transpose" else None
        Evaluation(segment, (row * height, column * width), layout_of(config), None, transposed).store(segment.writes)
