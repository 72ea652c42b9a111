"""The choices that shape the library's kernels. Kernel files and tuning stores hold these class and field names."""

from __future__ import annotations

import dataclasses
import functools
import typing
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from rockwise.base.errors import ArgumentError


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    block_m: int
    block_n: int
    block_k: int
    threads: int  # Those that compute. With TMA, a producer warpgroup comes on top.
    stages: int  # How many k steps LDS holds.
    split_k: int = 1  # Blocks that share the k of one tile. A second launch adds their partial sums, in a fixed order.
    cluster: int = 1  # Blocks that share their tiles of B, or along n those of A.
    cluster_along: Literal["m", "n"] = "m"
    occupancy: int = 1  # Blocks that must fit on one multiprocessor.
    persistent: bool = False
    group: int = 8  # The height of the bands in which tiles are taken, in clusters.
    instruction: str = "auto"  # A name or a family from `rockwise layout fragment`, "fma" or "dot".
    waves_m: int = 0  # How many waves, or warpgroups, lie along m. 0 leaves it to the compiler.
    swap_operands: bool = False
    k_pack: int = 0  # How much of k a lane reads from LDS at once. 0 leaves it to the compiler.
    lds_layout: Literal["swizzled", "rotated", "plain"] = "swizzled"
    transposing_reads: Literal["none", "a", "b", "both"] = "none"  # On gfx950. NVIDIA's are always used.
    loads: Literal["best", "tma", "async", "registers"] = "best"

    scheduler: ClassVar[str] = "matmul"

    def __post_init__(self) -> None:
        for name, kind in _field_types().items():
            value, choices = getattr(self, name), typing.get_args(kind)
            least = 0 if name in ("waves_m", "k_pack") else 1
            if value not in choices if choices else type(value) is not kind or (kind is int and value < least):
                wanted = f"an integer of at least {least}" if kind is int else " or ".join(choices) or kind.__name__
                raise ArgumentError(f"the config's {name} is {value!r}, but must be {wanted}")


@dataclass(frozen=True, kw_only=True)
class DepthwiseConfig(GemmConfig):
    patch: tuple[int, ...]  # What a thread takes along the batch, each spatial axis and the channels.
    unrolled_axes: int  # A step takes all the taps of so many last spatial axes.


@functools.cache
def _field_types() -> dict[str, Any]:
    hints = typing.get_type_hints(GemmConfig)
    return {field.name: hints[field.name] for field in dataclasses.fields(GemmConfig)}


@dataclass(frozen=True, kw_only=True)
class FusionConfig:
    """How a fused kernel is scheduled. The pairs are for (rows, columns)."""

    scheduler: Literal["pointwise", "transpose", "reduction", "normalization", "scan", "sort"]
    threads: int
    tile: tuple[int, int]
    threads_along: tuple[int, int]
    vector: tuple[int, int]  # The block of neighbours that a thread holds.
    fast_axis: int = 1  # Threads and registers run along it first.
    through_lds: bool = False  # Whether transposed arrays change threads, or else dense ones move in runs.
    is_looped: bool = False  # Whether a row can be longer than the tile. Each pass then reads it again.
    held_trips: int = 0  # If not 0, the loop has this many trips, and what they read stays in registers.
    is_split: bool = False  # Whether several blocks share a row. They meet in a workspace, between launches.
    cluster: int = 1  # How many blocks hold one row in their registers together.
    occupancy: int = 1


@dataclass(frozen=True, kw_only=True)
class SortConfig(FusionConfig):
    kept: int  # How many of a tile's columns come out in order. For a top-k it is less than all.
    merges: int = 0  # The launches that merge the sorted tiles of a row in pairs.
    position_bits: int = 0  # If not 0, indices are sorted, and each shares 32 bits with a position of so many.


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    block_m: int  # The rows that a block holds.
    block_n: int  # The rows of the other sequence that it takes in each step.
    threads: int
    stages: int = 2
    held_stages: int = 1  # With 2, the next tile's rows arrive while this one still needs its own.
    occupancy: int = 1
    persistent: bool = False
    peeled: bool = False  # Steps that cross the diagonal or the end of the keys get a loop of their own.
    overlap_softmax: bool = False  # A step's softmax runs during the second matmul of the step before.
    ping_pong: bool = False  # Warpgroups take turns at the matrix cores.
    instruction: str | None = None
    in_chunks: bool = False  # Each step reads a head in chunks, as it does a wide one, which takes fewer registers.
    sums_apart: bool = False  # dk and dv get a launch each.
    held_in_registers: int = 0  # So many of the held operands move there from LDS, which each step then reads less.
    pinned_waits: bool = False  # A wait for a matmul stays behind the work that is meant to overlap it.


@dataclass(frozen=True, kw_only=True)
class AttentionBackwardConfig:
    dq: AttentionConfig  # A block holds queries.
    dk_dv: AttentionConfig  # A block holds keys.


SAVED_CONFIGS: dict[str, type] = {
    kind.__name__: kind
    for kind in (GemmConfig, DepthwiseConfig, FusionConfig, SortConfig, AttentionConfig, AttentionBackwardConfig)
}
