"""The GEMM, in one source for all targets. Its operand loads, accumulator update and epilogue plug in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.kernels.edges import up_to
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.long_sums import blocks_of_steps
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import CHUNK_BYTES, along_lines, rotated, row_major

_PARTS_AT_ONCE = 16
SUMMED_TILE, _SUMMING_THREADS = (4, 128), 128  # Of the launch that adds the parts of a split.


class Place(NamedTuple):
    """Where one tile of the result lies, and what it takes."""

    origin: tuple[Any, ...]  # Its batch, if there is one, and its first row and column.
    steps: Any = 0  # How many cover its k.
    end: Any = None  # The rows from here on belong to another tile.
    column_end: Any = None  # So do the columns from here on.
    source: Any = None  # Whatever else the reader needs to find its operands.

    def own_part(self, result: rl.View) -> rl.View:
        return up_to(result, (self.end, self.column_end))

    def window(self, result: rl.View, shape: Sequence[int]) -> rl.View:
        return self.own_part(result).tile(self.origin, shape)


LastLaunch: TypeAlias = Callable[[], None] | None  # It adds the launch that finishes an epilogue's work, if one must.
Epilogue: TypeAlias = Callable[[ModuleBuilder, Sequence[rl.Tile], Place], LastLaunch]  # It takes the accumulators.


class TileReader(ABC):
    """The operands as one launch sees them."""

    def covered(self, shape: Sequence[Any]) -> Sequence[Any]:
        """What the tiles are laid over, for a result of this shape. `place` takes them from there to the result."""
        return shape

    @abstractmethod
    def place(self, origin: tuple[Any, ...]) -> Place: ...

    def started(self, accumulator: Any, place: Place, first: Any) -> Place:
        """The place that `load` gets. A reader may put tiles in its `source`, to carry them from step to step."""
        return place

    @abstractmethod
    def load(self, accumulator: Any, place: Place, step: Any) -> Sequence[Any]:
        """The tiles of one step."""

    def finished(self, accumulator: Any) -> rl.Tile:
        """The tile of the result, from the accumulator after its last step."""
        return accumulator


class OperandLoads(Protocol):
    def prepare(self, builder: ModuleBuilder, config: GemmConfig) -> None:
        """Adds any launches that must run first."""

    def result_shape(self, builder: ModuleBuilder) -> Sequence[Any]:
        """Any batch axes, then m and n."""

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader: ...


class AccumulatorUpdate(Protocol):
    @property
    def accumulator_dtype(self) -> DType: ...

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> Any:
        """An accumulator, or a tuple with one for each of the GEMM's `products`."""

    def add(self, accumulator: Any, tiles: Sequence[Any]) -> None:
        """Adds one step, from the tiles that the reader gave."""


def store_to_c(builder: ModuleBuilder, accumulators: Sequence[rl.Tile], place: Place) -> None:
    rl.store(accumulators[0], place.window(builder.operand("c"), accumulators[0].shape))


@dataclass(frozen=True)
class TiledGemm:
    """The main loop, the order of the tiles, and split-K."""

    config: GemmConfig
    loads: OperandLoads
    update: AccumulatorUpdate
    epilogue: Epilogue
    name: str = "gemm"
    overlaps: bool = True  # Whether its main launch may start before the one ahead has ended.
    products: int = 1
    blocks_sums: bool = False
    workspace: str = "parts"

    def __call__(self, builder: ModuleBuilder) -> None:
        self.loads.prepare(builder, self.config)
        with self.main_launch(builder):
            reader = self.loads.reader(builder, self.config)
            for origin, part in self.tiles(reader.covered(self.loads.result_shape(builder))):
                last_launch = self.multiply(builder, reader, origin, part)
        if self.config.split_k > 1:
            with self.summing_launch(builder):
                last_launch = self.add_parts(builder, summed_tile(self.loads.result_shape(builder)))
        if last_launch is not None:
            last_launch()

    def main_launch(self, builder: ModuleBuilder) -> AbstractContextManager[None]:
        config = self.config
        options: dict[str, Any] = {"cluster": config.cluster, "occupancy": config.occupancy, "overlaps": self.overlaps}
        return builder.launch(self.name, threads=config.threads, **options)

    def summing_launch(self, builder: ModuleBuilder) -> AbstractContextManager[None]:
        """Without an occupancy, ptxas keeps so few registers that its loads wait for each other."""
        return builder.launch(f"{self.name}_sum", threads=_SUMMING_THREADS, occupancy=2, overlaps=True)

    def multiply(self, builder: ModuleBuilder, reader: TileReader, origin: tuple[Any, ...], part: Any) -> LastLaunch:
        """One tile, or one part of its k."""
        place, is_split = reader.place(origin), self.config.split_k > 1
        share = rl.ceil_div(place.steps, self.config.split_k) if is_split else 0
        accumulator, first = self.update.zeros(builder, self.config), part * share
        place = reader.started(accumulator, place, first)
        accumulators = accumulator if self.products > 1 else [accumulator]
        count = rl.minimum(share, place.steps - first) if is_split else place.steps
        blocks = blocks_of_steps(count, self.config.block_k, accumulators) if self.blocks_sums else [(0, count)]
        for start, length in blocks:
            for step in rl.pipelined(length):
                self.update.add(accumulator, reader.load(accumulator, place, first + start + step))
        accumulators = [reader.finished(each) for each in accumulators]
        if not is_split:
            return self.epilogue(builder, accumulators, place)
        self._store_part(builder, accumulators, place, part)
        return None

    def tiles(self, shape: Sequence[Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Loops over this block's tiles: the origin of each, and its part of k.

        The blocks of a cluster lie along the first axis of the tiles, so to lie along n they swap the two.
        """
        config, way = self.config, -1 if self.config.cluster_along == "n" else 1
        parts, tile = [config.split_k] * (config.split_k > 1), [config.block_m, config.block_n][::way]
        whole = (*shape[:-2], *parts, *shape[-2:][::way])
        for *batch, first, second in rl.tiles(whole, tile, persistent=config.persistent, group=config.group):
            part = batch.pop() if parts else 0
            yield (*batch, *(first, second)[::way]), part

    def _parts(self, builder: ModuleBuilder, product: int) -> rl.View:
        *batches, m, n = self.loads.result_shape(builder)
        shape = *batches, self.config.split_k, m, n
        name = f"{self.workspace}{product or ''}"
        return workspace_array(builder, name, self.update.accumulator_dtype, shape, padded_axis=len(shape) - 1)

    def _store_part(self, builder: ModuleBuilder, accumulators: Sequence[rl.Tile], place: Place, part: Any) -> None:
        for product, accumulator in enumerate(accumulators):
            parts, (*batch, row, column) = place.own_part(self._parts(builder, product)), place.origin
            rl.store(accumulator, parts.tile((*batch, part, row, column), accumulator.shape))

    def add_parts(self, builder: ModuleBuilder, origin: tuple[Any, ...]) -> LastLaunch:
        """Adds the parts of a split, always in the same order, and then runs the epilogue."""
        (*batch, row, column), split_k = origin, self.config.split_k
        workspaces = [self._parts(builder, product) for product in range(self.products)]
        if self.config.block_n % 4:  # Such tiles leave the padding of a row's last vector unwritten.
            workspaces = [parts[:, :, :, : self.loads.result_shape(builder)[-1]] for parts in workspaces]
        layout = along_lines(SUMMED_TILE, _SUMMING_THREADS, 1, 4)

        def sum_from(parts: rl.View, first: Any) -> rl.Tile:
            starts = ((*batch, first + x, row, column) for x in range(min(split_k, _PARTS_AT_ONCE)))
            loaded = [rl.load(parts.tile(start, SUMMED_TILE), layout=layout) for start in starts]
            return sum(loaded[1:], loaded[0])

        accumulators = [sum_from(parts, 0) for parts in workspaces]
        for first in rl.loop(_PARTS_AT_ONCE, split_k, _PARTS_AT_ONCE):  # Unrolled, many parts would spill.
            for accumulator, parts in zip(accumulators, workspaces, strict=True):
                accumulator += sum_from(parts, first)
        return self.epilogue(builder, accumulators, Place(origin))


def summed_tile(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Launches a block for each `SUMMED_TILE` of a result, and gives the origin of this block's."""
    (*batches, m, n), (height, width) = shape, SUMMED_TILE
    *batch, row, column = rl.grid(*batches, rl.ceil_div(m, height), rl.ceil_div(n, width))
    return *batch, row * height, column * width


def prefetched(
    config: GemmConfig, accumulator: rl.Accumulator, a: rl.View, b: rl.View, *others: rl.View
) -> Sequence[rl.View]:
    """The tiles of both operands, and any that travel with them, in LDS."""
    layouts = [lds_layout(config, accumulator, a, "a"), lds_layout(config, accumulator, b, "b")]
    layouts += [row_major(tile.shape) for tile in others]
    return rl.prefetch(a, b, *others, depth=config.stages, layouts=layouts, mechanism=config.loads)


def lds_layout(config: GemmConfig, accumulator: rl.Accumulator, tile: rl.View, side: str) -> Stack:
    k_axis, transposing_reads = 1 if side == "a" else 0, config.transposing_reads in (side, "both")
    if config.lds_layout == "swizzled":
        return rl.operand_layout(accumulator, tile, k_axis, transposing_reads=transposing_reads)
    pack = config.k_pack or math.gcd(CHUNK_BYTES // tile.dtype.bytes, config.block_k)
    return rotated(tile.shape, k_axis, pack, stride=int(config.lds_layout == "rotated"))


@dataclass(frozen=True)
class MatmulUpdate:
    """`accumulator += a @ b`."""

    dtype: DType
    precision: str | None
    per_thread: tuple[int, int] | None = None

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.dtype)

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Accumulator:
        tiling = tiling_of(config, builder.arch, self.dtype, self.precision)
        return rl.accumulator(
            (config.block_m, config.block_n),
            self.dtype,
            precision=self.precision,
            waves=None if tiling is None else tiling.waves[::-1] if config.swap_operands else tiling.waves,
            instruction=tiling.instruction.name if tiling else "fma",
            swap_operands=config.swap_operands,
            k_pack=config.k_pack or None,
            per_thread=self.per_thread,
        )

    def add(self, accumulator: rl.Accumulator, tiles: Sequence[rl.View]) -> None:
        a, b = tiles
        rl.gemm(a, b, accumulator)
