"""The kernel for work without reductions, which may transpose."""

from __future__ import annotations

from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.kernels.evaluation import Evaluation, size_value
from rockwise.kernels.peeling import config_for_ends, peeled_row
from rockwise.kernels.spec import KernelSpec
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked, spread

_LANES, _BAND = 32, 8


def layout_of(config: FusionConfig, *, transposed: bool = False) -> Distribution:
    """How the threads hold a tile; with `transposed`, for the arrays whose fast axis is the other one."""
    fast = 1 - config.fast_axis if transposed else config.fast_axis
    if config.through_lds:
        along = (config.threads // _LANES, _LANES)[:: 1 if fast else -1]
        if config.vector[fast] == 1 and not any(side % count for side, count in zip(config.tile, along, strict=True)):
            # With several elements on each of its lines, a thread has fewer lines to find.
            return Distribution(blocked(config.tile, config.threads, along, (1, 1), (1 - fast, fast), (1 - fast, fast)))
        return Distribution(spread(config.tile, config.threads, config.vector[fast], fast))
    # Both kinds of array give a thread the same elements, so it transposes them within its own registers.
    thread_order = 1 - config.fast_axis, config.fast_axis
    return Distribution(
        blocked(config.tile, config.threads, config.threads_along, config.vector, thread_order, (1 - fast, fast))
    )


def pointwise(program: ModuleBuilder, spec: KernelSpec) -> None:
    config: FusionConfig = spec.config
    height, width = config.tile
    with program.launch(
        spec.named(config.scheduler), threads=config.threads, occupancy=config.occupancy, overlaps=True
    ):
        rows, columns = map(size_value, spec.sizes)
        if config.scheduler == "transpose":
            column, row = _in_bands(rl.ceil_div(columns, width), rl.ceil_div(rows, height))
        else:
            column, row = rl.grid(rl.ceil_div(columns, width), rl.ceil_div(rows, height))
        transposed = layout_of(config, transposed=True) if config.scheduler == "transpose" else None
        origin, peeled = (row * height, column * width), peeled_row(spec, row)
        body = peeled.body if peeled else None
        Evaluation(spec, origin, layout_of(config), None, transposed, columns=body).store(spec.writes)
        if peeled:
            with rl.when(column == 0):
                Evaluation(spec, (row, 0), layout_of(config_for_ends(config)), columns=peeled.ends).store(spec.writes)


def _in_bands(columns: Any, rows: Any) -> tuple[Any, Any]:
    """This block's tile. Neighbours along both axes run together, so the cache joins the lines that they share."""
    bands = rl.maximum(rl.ceil_div(columns, _BAND), 1)
    width = rl.ceil_div(columns, bands)
    number, row, place = rl.grid(bands, rows, width)
    return number * width + place, row
