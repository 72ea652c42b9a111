"""Blocked sums, for products in true f32 with a long k.

The error of a sum in order grows with its length. So every few steps the accumulator is added to a total, and starts
again from zero. The total takes as many registers again, which shorter products are spared.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.symbolic import Size, fits
from rockwise.targets.archs import Arch

_LONGEST_WHOLE, _LONGEST_PART = 4096, 1024
_BLOCK = 512  # Of k.
MOST_SUMS = 64  # Of a thread, which has as many totals.


def longest_in_order(split_k: Any) -> Any:
    """The k up to which a product needs no totals. Short parts of a split are blocks already."""
    return np.maximum(_LONGEST_WHOLE, split_k * _LONGEST_PART)


def has_long_sums(dtype: str, precision: str | None, k: Size | None, split_k: int = 1) -> bool:
    """A k of None may be any."""
    return dtype == "f32" and precision != "tf32" and (k is None or not fits(k, int(longest_in_order(split_k))))


def has_room_for_totals(config: GemmConfig, products: int = 1) -> bool:
    return products * config.block_m * config.block_n <= MOST_SUMS * config.threads


def with_room_for_totals(config: GemmConfig, arch: Arch, products: int = 1) -> GemmConfig:
    if (
        arch.has_tma and not arch.has_register_budgets and config.loads == "best"
    ):  # A producer would keep its registers.
        config = dataclasses.replace(config, loads="async")
    while not has_room_for_totals(config, products):
        side: Any = "block_m" if config.block_m >= config.block_n else "block_n"
        config = dataclasses.replace(config, **{side: getattr(config, side) // 2})
    return config


def blocks_of_steps(count: Any, block_k: int, accumulators: Sequence[rl.Tile]) -> Iterator[tuple[Any, Any]]:
    """Loops over the first step and the length of each block. Afterwards the accumulators hold the whole sums.

    A condition within the loop over the steps would become predicates, which take their time in every step.
    """
    pairs, length = [(x, rl.full(x, 0)) for x in accumulators], max(_BLOCK // block_k, 1)
    for first in rl.loop(0, count, length):
        yield first, rl.minimum(length, count - first)
        for accumulator, total in pairs:
            total += accumulator
            accumulator.assign(0)
    for accumulator, total in pairs:
        accumulator.assign(total)
