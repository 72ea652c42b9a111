"""What an attention kernel is specialised on, and the tiles that suit it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from rockwise.abi.configs import AttentionConfig
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import size_class
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.attention.options import LISTED_BLOCK, Lengths
from rockwise.ops.attention.subgraphs import NO_FUNCTIONS, Captured, Subgraph
from rockwise.targets.archs import WARPGROUP, Arch
from rockwise.targets.selection import usable_instructions

MAX_SPLITS = 64
FP8_TERMS = 128  # Hopper sums no more products of fp8 than this before they are added to sums in f32.

# What a launch computes. For "dk dv" a block holds keys and streams queries; for the others it is the reverse.
Output: TypeAlias = Literal["out", "dq", "dk dv"]
Rows: TypeAlias = Literal["few", "some", "many"]  # Of queries in each head.

_HEAD_STEP = 32  # The widest of AMD's instructions. TMA and masked loads pad the rest with zeros.
_MAX_ACCUMULATOR_REGISTERS = 128  # In each thread.
_WIDEST_PART = 256  # Of a result, in one block's accumulator.
_CHUNK_BYTES_OF_A_HEAD = 128
_KEYS_WORTH_A_SPLIT = 256
# (block_m, block_n, stages), from the fastest to the smallest.
_PORTABLE_TILES = ((128, 64, 2), (128, 32, 2), (64, 64, 2), (64, 32, 2), (64, 32, 1), (32, 16, 1), (16, 8, 1))


@dataclass(frozen=True, kw_only=True)
class SequenceSpec:
    """How a kernel finds each sequence, and which keys its queries may see by their positions."""

    has_window: bool = False  # Whether keys can also be too early.
    lengths: Lengths = None
    is_bottom_right: bool = False  # Whether the band ends where each sequence does.
    page_size: int = 0
    has_own_sizes: bool = False  # Whether scalars give the longest sequence, because the arrays' shapes do not.
    is_grouped: bool = False  # Whether the rows of a tile are the heads of a group, with one query each.

    @property
    def is_plain(self) -> bool:
        return self == SequenceSpec()

    @property
    def size_names(self) -> tuple[str, str]:
        return ("most_queries", "most_keys") if self.has_own_sizes else ("queries", "keys")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Lengths, head counts, the causal diagonal and the scale are not here: they are run-time values."""

    dtype: DType  # Of the weights, and of all operands that are not fp8.
    fp8: DType | None = None  # Of q and k, which the matrix cores multiply as they are.
    widens_values: bool = False  # Whether v is in that fp8 too.
    head_size: int
    value_size: int
    sequences: SequenceSpec = SequenceSpec()
    functions: Subgraph = NO_FUNCTIONS
    epilogue: Subgraph = NO_FUNCTIONS
    has_lists: bool = False  # Without them, a function that hides keys runs on every block.
    lists_vary: tuple[bool, bool] = (False, False)  # Whether each batch, and each head, has its own block lists.
    sinks: Captured | None = None
    has_positive_scale: bool = True
    dropout: tuple[DType | None, DType | None] | None = None  # Of the seed's and the offset's array; None for an int.
    has_lse: bool = True
    out_dtype: DType | None = None  # If it is not the operands'.
    is_nan_without_keys: bool = False
    has_softmax: bool = True
    along_keys: tuple[str, ...] = ()  # Those of k and v that are contiguous along the keys, and not along a head.
    rows: Rows = "some"
    is_split: bool = False

    @property
    def head_width(self) -> int:
        return ceil_div(self.head_size, _HEAD_STEP) * _HEAD_STEP

    @property
    def value_width(self) -> int:
        return ceil_div(self.value_size, _HEAD_STEP) * _HEAD_STEP

    @property
    def all_steps(self) -> Subgraph:
        """Of the functions and the epilogue, only to list what they read."""
        return Subgraph(self.functions.steps + self.epilogue.steps)

    @property
    def is_wide(self) -> bool:
        """Then blocks share out the columns of each result, and each computes the scores for itself."""
        return max(self.head_width, self.value_width) > _WIDEST_PART

    @property
    def chunk_width(self) -> int:
        """How much of a wide head is in LDS at once, where the whole does not fit."""
        return _CHUNK_BYTES_OF_A_HEAD // self.dtype.bytes

    @property
    def is_plain(self) -> bool:
        return self.sequences.is_plain and not self.functions.steps

    @property
    def can_split(self) -> bool:
        return self.rows == "few" and self.sequences.lengths != "packed" and self.has_softmax

    @property
    def folds_scale(self) -> bool:
        """Whether the scale can wait for the exponential's multiply-add, which needs the largest score to stay so."""
        return self.has_positive_scale and self.dtype.bits == 16 and self.functions.score is None

    @property
    def sums_dk_and_dv_apart(self) -> bool:
        return self.head_width + self.value_width > 2 * _MAX_ACCUMULATOR_REGISTERS


def part_width(spec: AttentionSpec, config: AttentionConfig, width: int) -> int:
    """How many of a result's columns a block computes. The loops over chunks need half of the registers."""
    of_chunks = _MAX_ACCUMULATOR_REGISTERS // 2 * config.threads // config.block_m
    parts = ceil_div(width, min(of_chunks, _WIDEST_PART) if takes_heads_in_chunks(spec, config) else _WIDEST_PART)
    return ceil_div(width, parts * _HEAD_STEP) * _HEAD_STEP


def takes_heads_in_chunks(spec: AttentionSpec, config: AttentionConfig) -> bool:
    """Then no rows are held, and each step reads both operands of its scores."""
    return config.in_chunks or (spec.is_wide and not config.persistent)


def choose_config(arch: Arch, spec: AttentionSpec, output: Output, *, is_aligned: bool = True) -> AttentionConfig:
    if arch.has_tma and arch.has_wgmma and is_aligned and spec.dtype.bits == 16:
        if not spec.is_wide:
            return _for_warpgroups(spec, output)
        if output == "out":  # LDS holds the queries of one warpgroup.
            return AttentionConfig(block_m=64, block_n=32, threads=WARPGROUP, persistent=True)
    is_rdna = arch.vendor == "amd" and arch.wave_size == 32
    is_light = spec.is_wide or spec.rows == "few" or bool(spec.dropout) or not is_aligned or is_rdna
    if output == "out" and not is_light and _suits_mfma(arch, spec):
        return _for_mfma(arch, spec)
    if output == "out" and not is_light and arch.has_wgmma and (config := _for_fma(arch, spec)):
        return config
    return _portable(arch, spec, output, is_light=is_light)


def holds_queries_in_registers(arch: Arch, spec: AttentionSpec, config: AttentionConfig) -> bool:
    """In the forward pass. That leaves LDS to the keys and the values, so that two blocks fit."""
    return _suits_mfma(arch, spec) and config.instruction != "fma"


def uses_fma(arch: Arch, spec: AttentionSpec, config: AttentionConfig) -> bool:
    return config.instruction == "fma" or not usable_instructions(arch, spec.dtype, spec.dtype)


def _suits_mfma(arch: Arch, spec: AttentionSpec) -> bool:
    has_mfma = arch.vendor == "amd" and arch.wave_size == 64
    return has_mfma and spec.dtype.bits == 16 and not spec.fp8 and max(spec.head_width, spec.value_width) <= 128


def _for_mfma(arch: Arch, spec: AttentionSpec) -> AttentionConfig:
    """Each wave has 32 queries. Two blocks share a compute unit, so one's softmax runs during the other's matmuls."""
    stages = 2 if CHUNK_BYTES in arch.direct_to_lds_bytes else 1
    is_crowded = bool(spec.functions.steps) or (stages == 1 and spec.head_width + spec.value_width > 128)
    return AttentionConfig(
        block_m=128, block_n=32 if is_crowded else 64, threads=256, stages=stages, occupancy=2, peeled=True
    )


def _for_fma(arch: Arch, spec: AttentionSpec) -> AttentionConfig | None:
    """One wave cannot keep a scheduler busy. So two blocks share a multiprocessor, and hide each other's loads."""
    if spec.sequences.lengths:  # Without TMA, a single stage passes through registers.
        return None
    for block_m in (64,) if spec.functions.steps else (128, 64):
        config = AttentionConfig(block_m=block_m, block_n=64, threads=WARPGROUP, stages=1, occupancy=2)
        elements = _operand_elements(config, spec, "out") + config.block_m * config.block_n
        if elements * spec.dtype.bytes + 1024 <= arch.shared_bytes_at(config.occupancy):
            return config
    return None


def classify_rows(queries: int) -> Rows:
    rows = size_class(queries, (64, 2047, 2048))
    return "few" if rows <= 64 else "some" if rows < 2048 else "many"


def choose_splits(config: AttentionConfig, tiles: int, keys: int, multiprocessors: int) -> int:
    """Among how many blocks to share the keys of each tile, so that all multiprocessors have work."""
    return max(min(multiprocessors * config.occupancy // max(tiles, 1), keys // _KEYS_WORTH_A_SPLIT, MAX_SPLITS), 1)


def _for_warpgroups(spec: AttentionSpec, output: Output) -> AttentionConfig:
    width, has_extras = max(spec.head_width, spec.value_width), bool(spec.functions.reads_along_keys or spec.dropout)
    usual = AttentionConfig(block_m=128, block_n=64, threads=256, persistent=True, peeled=not spec.dropout)
    if output == "out" and spec.rows == "few":
        stages = 3 if 0 < spec.sequences.page_size < usual.block_n and width <= 128 else 2  # Threads gather those.
        return replace(usual, block_m=64, threads=128, stages=stages, occupancy=2 if width <= 128 else 1, peeled=False)
    if output != "out" and width > 128:
        return replace(usual, block_n=32)
    if spec.dropout and width <= 128 and not spec.functions.steps:
        # A block meets at a barrier in each step. With two, one draws while the other multiplies.
        block_n = 32 if output == "dk dv" and width > 64 else 64
        return replace(usual, block_m=64, block_n=block_n, threads=128, occupancy=2)
    # Their addresses and random numbers take registers.
    if has_extras and (spec.dropout or output != "out" or width > 128):
        return replace(usual, block_n=32 if output == "dk dv" or width > 128 else 64)
    if output != "out":
        return _for_gradients(replace(usual, stages=3, held_stages=1 + (width <= 64)), spec, output)
    if spec.widens_values or (spec.fp8 and spec.head_width > FP8_TERMS):  # Both would wait for the matmuls.
        return usual
    overlapped = replace(usual, overlap_softmax=True, ping_pong=True)
    if width > 128:
        return overlapped
    # The keys and values that reach past a sequence's end need room of their own.
    overlapped = replace(overlapped, block_n=128, held_stages=1 if spec.sequences.lengths else 2)
    if has_extras or (width > 64 and spec.functions.score is not None):
        return replace(overlapped, block_n=64)
    if width > 64:  # Queries in registers leave their only slot to the next tile's.
        return replace(overlapped, held_in_registers=1, pinned_waits=True) if spec.sequences.lengths else overlapped
    # The softmax now takes longer than the matmuls. Long sequences get a third warpgroup, and others finer tiles.
    if spec.rows == "many" and spec.is_plain:
        return replace(overlapped, block_m=192, threads=384)
    return replace(overlapped, block_m=64, threads=128, occupancy=2, ping_pong=False)


def _for_gradients(usual: AttentionConfig, spec: AttentionSpec, output: Output) -> AttentionConfig:
    """A matmul of 64 columns waits for LDS if both operands are there. So it gets more, or reads one from registers."""
    is_narrow = max(spec.head_width, spec.value_width) <= 64
    usual = replace(usual, pinned_waits=spec.functions.score is None)
    if is_narrow and output == "dq":
        return replace(usual, block_n=128)
    if spec.functions.score is not None:
        return usual
    if is_narrow or output == "dq":
        return replace(usual, held_in_registers=2, ping_pong=True)
    return replace(usual, block_n=32, stages=4, held_in_registers=1)


def _portable(arch: Arch, spec: AttentionSpec, output: Output, *, is_light: bool) -> AttentionConfig:
    # A bias has a value and an address for each score, which leaves a warp the registers for 16 queries.
    has_bias = spec.functions.score is not None and spec.functions.reads_along_keys
    tallest = 64 if has_bias and arch.vendor == "nvidia" and not arch.has_wgmma else 128
    for block_m, block_n, stages in (x for x in _PORTABLE_TILES if x[0] <= tallest):
        config = AttentionConfig(
            block_m=block_m, block_n=block_n, threads=_portable_threads(arch, block_m), stages=stages
        )
        if _fits_portably(config, arch, spec, output) and not (is_light and block_m * block_n > 64 * 32):
            break
    config = replace(config, instruction="fma" if block_n < 16 else None)
    return _for_rdna(config, arch, spec, output) if arch.vendor == "amd" and arch.wave_size == 32 else config


def _for_rdna(config: AttentionConfig, arch: Arch, spec: AttentionSpec, output: Output) -> AttentionConfig:
    """A thread has only 256 registers. On RDNA 3 both halves of a wave hold each operand, which doubles their share."""
    width = max(spec.head_width, spec.value_width)
    holds_twice = any(x.a.elements == x.k for x in usable_instructions(arch, spec.dtype, spec.dtype))
    block_n = min(config.block_n, 16) if width > 64 or (holds_twice and output != "out") else config.block_n
    widest_whole = 64 if holds_twice and output != "out" else 128
    if uses_fma(arch, spec, config) and config.block_m == 32:  # More threads halve each one's sums and operands.
        config = replace(config, threads=128)
    return replace(config, block_n=block_n, in_chunks=width > widest_whole, sums_apart=output == "dk dv" and width > 64)


def _portable_threads(arch: Arch, block_m: int) -> int:
    return max(min(block_m // 16, 4) * arch.wave_size, 64)


def _fits_portably(config: AttentionConfig, arch: Arch, spec: AttentionSpec, output: Output) -> bool:
    elements = _operand_elements(config, spec, output) + 2 * config.block_m * config.block_n  # Weights may pass LDS.
    if output == "out" and holds_queries_in_registers(arch, spec, config):
        elements = config.stages * config.block_n * (spec.head_width + spec.value_width) * config.occupancy
    has_room = elements * spec.dtype.bytes + 2048 <= arch.shared_bytes
    return has_room and _registers(config, spec, output) <= _MAX_ACCUMULATOR_REGISTERS + 32


def _operand_elements(config: AttentionConfig, spec: AttentionSpec, output: Output) -> int:
    """In LDS."""
    if takes_heads_in_chunks(spec, config):
        chunks = (1 if output == "out" else 2) * config.stages * (config.block_m + config.block_n) * spec.chunk_width
        return chunks + config.block_n * _summed_width(config, spec, output)
    both = spec.head_width + spec.value_width
    held = spec.head_width if output == "out" else both
    return config.held_stages * config.block_m * held + config.stages * config.block_n * both


def _registers(config: AttentionConfig, spec: AttentionSpec, output: Output) -> int:
    """Of accumulators and held rows, in each thread."""
    scores = config.block_n * (1 if output == "out" else 2)
    held = sum((spec.head_width, spec.value_width)[: config.held_in_registers]) // 2
    return config.block_m * (_summed_width(config, spec, output) + scores + held) // config.threads


def _summed_width(config: AttentionConfig, spec: AttentionSpec, output: Output) -> int:
    both = min(spec.head_width + spec.value_width, 2 * _MAX_ACCUMULATOR_REGISTERS)
    head, value = (part_width(spec, config, x) for x in (spec.head_width, spec.value_width))
    return {"out": value, "dq": head, "dk dv": max(head, value) if spec.is_wide else both}[output]


def other_configs(arch: Arch, spec: AttentionSpec, output: Output) -> list[AttentionConfig]:
    """For the tuner, on aligned operands: the default with one change, and then with two."""
    default = choose_config(arch, spec, output)
    if default.instruction is not None or spec.is_wide or default.in_chunks:
        return []
    choices: list[list[dict[str, Any]]] = [[{"block_n": x} for x in (2 * default.block_n, default.block_n // 2)]]
    if default.persistent:
        choices += _choices_for_warpgroups(default, spec, output)
    else:
        heights = [x for x in (2 * default.block_m, default.block_m // 2) if 32 <= x <= 128]
        choices.append([{"block_m": x, "threads": _portable_threads(arch, x)} for x in heights])
        choices.append([{"stages": x} for x in (1, 2, 3) if x < 3 or arch.vendor == "nvidia"])
    changes = [change for choice in choices for change in choice]
    changes += [x | y for pair in itertools.combinations(choices, 2) for x, y in itertools.product(*pair)]
    configs = [replace(default, **change) for change in changes]
    if uses_fma(arch, spec, default):  # Few of these would leave room for a second block.
        configs = [replace(x, occupancy=1) for x in configs]
    if output == "out":
        configs = [replace(x, ping_pong=x.overlap_softmax and x.threads > WARPGROUP) for x in configs]
    fits = _fits_warpgroups if default.persistent else _fits_portably
    configs = [x for x in configs if not spec.has_lists or LISTED_BLOCK % x.block_m == 0]
    return [
        x for x in dict.fromkeys(configs) if x != default and 16 <= x.block_n <= 128 and fits(x, arch, spec, output)
    ]


def _choices_for_warpgroups(
    default: AttentionConfig, spec: AttentionSpec, output: Output
) -> list[list[dict[str, Any]]]:
    choices: list[list[dict[str, Any]]] = []
    if output == "out" and spec.rows != "few":
        choices.append([{"block_m": 64 * x, "threads": x * WARPGROUP, "occupancy": 1 + (x == 1)} for x in (2, 1, 3)])
    choices += [[{"stages": x} for x in (2, 3, 4)], [{"persistent": False}], [{"held_stages": 3 - default.held_stages}]]
    if output != "out":
        choices += [[{"ping_pong": not default.ping_pong}], [{"held_in_registers": x} for x in range(3)]]
    if output != "out" or default.overlap_softmax:
        choices.append([{"pinned_waits": not default.pinned_waits}])
    return choices + [[{"overlap_softmax": False}]] * default.overlap_softmax


def _fits_warpgroups(config: AttentionConfig, arch: Arch, spec: AttentionSpec, output: Output) -> bool:
    size = _operand_elements(config, spec, output) * spec.dtype.bytes + 2048
    size += config.stages * config.block_n * 8 * (output == "dk dv")  # The statistics.
    most = _MAX_ACCUMULATOR_REGISTERS + (0 if config.threads > 2 * WARPGROUP else 64)
    has_room = size <= arch.shared_bytes_at(config.occupancy)
    return config.block_n >= 32 and has_room and _registers(config, spec, output) <= most
