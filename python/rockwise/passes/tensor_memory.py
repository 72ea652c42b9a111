"""GEMMs whose accumulator is in tensor memory: one thread issues them, and the block loads the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from mlir import ir

from rockwise.ir.control import elected, unrolled, wave_id, when
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import is_pure
from rockwise.ir.facts import Agreement, agreement_on
from rockwise.ir.indices import as_index, as_number
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.structure import after, at_end, at_start, before, children, fail, is_inside, parent_of, walk
from rockwise.ir.tilings import instruction_of
from rockwise.ir.types import LDS, index_type, integer_type, vector_type
from rockwise.ir.views import allocate, buffer_of, transform
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.tiles import PIECE_LINES, PIECE_SCALES, permuted, selected
from rockwise.passes.channels import Cursor, buffers_of, can_recompute
from rockwise.targets.archs import PAIR, WARPGROUP
from rockwise.targets.matrix import tensor_memory_columns

_LANE = 1 << 16  # An address has the lane in its upper half, and the column in its lower.
_LOADED_LANES = 16
_SCALES_IN_A_COLUMN = 128  # Each quarter of the lanes has all of them, in 32 words.


def gemms_in_tensor_memory(root: ir.Operation) -> list[RockOp]:
    gemms = map(RockOp, walk(root, "rock.blockwise_gemm_accel"))
    return [gemm for gemm in gemms if instruction_of(gemm).uses_tensor_memory]


def can_have_issuer(kernel: KernelFunction) -> bool:
    """Whether the kernel has one such GEMM, in a loop that does nothing but feed it from all of the channels."""
    gemms = gemms_in_tensor_memory(kernel.op)
    if len(gemms) != 1 or (loop := parent_of(gemms[0].operation)) is None or loop.name != "rock.pipelined_loop":
        return False
    gemm, channels, body = gemms[0], walk(kernel.op, "rock.channel"), children(RockOp(loop).body)[:-1]
    others = [op for op in body if op != gemm.operation and op not in channels]
    buffers = {buffer for channel in channels for buffer in buffers_of(RockOp(channel))}
    tiles = [tile for tile in (gemm.a, gemm.b, gemm.a_scale, gemm.b_scale) if tile is not None]
    return (
        all(channel in body and not RockOp(channel).ring for channel in channels)
        and all(is_pure(op) or op.name == "rock.load_scalar" for op in others)
        and buffers == set(map(buffer_of, tiles))
        and all(can_recompute(x, kernel.op) and agreement_on(x) >= Agreement.BLOCK for x in tiles)
        and not is_inside(buffer_of(gemm.c), loop)
    )


class Accumulators:
    """Two that take turns, so that the issuer starts on the next tile while the block finishes this one.

    Where two leave no room for scales there is one, and the issuer waits only while the block loads it.
    Each has a `ready` mbarrier that the issuer commits to, and a `drained` one at which every thread arrives.
    In a pair, the first block's issuer fills those of both, and the threads of both arrive in that block.
    """

    def __init__(self, gemm: RockOp, kernel: KernelFunction) -> None:
        self.columns, room = tensor_memory_columns(instruction_of(gemm)), kernel.arch.tensor_memory_columns
        count = 2 if _allocation(gemm, 2) * kernel.occupancy <= room else 1
        self.cursor, self.allocated = Cursor(count), _allocation(gemm, count)
        self.paired: bool = gemm.paired
        readers = kernel.threads * (PAIR if self.paired else 1)
        self.start, (self.ready, self.drained) = _set_up(count, self.allocated, [1, readers], self.paired)

    def fill(self, gemm: RockOp, loop: RockOp) -> None:
        """In the issuer's copy of the loop."""
        with before(loop.operation):
            slot, parity = self.cursor.advance()
            rock.mbarrier_wait(self.drained, slot, parity ^ 1)  # On the first lap this passes at once.
            rock.tmem_fence(kind="after")
        with before(gemm.operation):
            scales = self.start + self.cursor.depth * self.columns
            _issue(gemm, self.start + slot * self.columns, scales, Number(loop.body.arguments[0]) > 0)
        with after(loop.operation):
            rock.tmem_commit(self.ready, slot, multicast=self.paired, paired=self.paired)
        gemm.operation.erase()

    def drain(self, gemm: RockOp, loop: RockOp) -> None:
        """Takes the place of the block's copy of the loop."""
        with before(loop.operation):
            slot, parity = self.cursor.advance()
            rock.mbarrier_wait(self.ready, slot, parity)
            rock.tmem_fence(kind="after")
            with when(Number(loop.count) > 0):
                _add_to_registers(gemm, self.start + slot * self.columns)
            rock.tmem_fence(kind="before")
            rock.mbarrier_arrive(self.drained, slot, 0 if self.paired else None)
        loop.operation.erase()

    def free(self) -> None:
        _free(self.start, self.allocated, self.paired)


def lower_gemms_without_issuer(kernel: KernelFunction) -> None:
    """The block meets, one of its threads issues the GEMM, and all wait to add the product to their registers."""
    if not (gemms := gemms_in_tensor_memory(kernel.op)):
        return
    if paired := [gemm for gemm in gemms if gemm.paired]:
        fail(
            paired[0].operation, "is paired, so it must be the only one, in a loop that only loads its operands by TMA"
        )
    columns = max(_allocation(gemm, 1) for gemm in gemms)
    roles = next((op for op in children(kernel.body) if "rock.roles" in op.attributes), None)
    with at_start(kernel.op):
        cursor, (start, (ready,)) = Cursor(1), _set_up(1, columns, [1])
    for gemm in gemms:
        with before(gemm.operation):
            rock.tmem_fence(kind="before")
            rock.lds_barrier()
            with when(wave_id() == 0), when(elected()):
                rock.tmem_fence(kind="after")
                _issue(gemm, start, start + tensor_memory_columns(instruction_of(gemm)), constant(0, integer_type(1)))
                rock.tmem_commit(ready, 0)
            rock.mbarrier_wait(ready, *cursor.advance())
            rock.tmem_fence(kind="after")
            _add_to_registers(gemm, start)
        gemm.operation.erase()
    with at_end(kernel.op if roles is None else roles):
        _free(start, columns)


def _allocation(gemm: RockOp, accumulators: int) -> int:
    """The columns for so many, and for the scales of one step, which follow them."""
    scales = sum(math.prod(x.type.shape) for x in (gemm.a_scale, gemm.b_scale) if x is not None)
    needed = accumulators * tensor_memory_columns(instruction_of(gemm)) + scales // _SCALES_IN_A_COLUMN
    return 1 << (needed - 1).bit_length()


def _set_up(accumulators: int, columns: int, counts: list[int], paired: bool = False) -> tuple[Number, list[ir.Value]]:
    """Gives the first one's address, and for each count of arrivals an mbarrier to each accumulator."""
    word = allocate(1, integer_type(32), LDS, synchronized=True)
    barriers = [allocate(accumulators, integer_type(64), LDS, synchronized=True) for _ in counts]
    with when(wave_id() == 0):
        rock.tmem_alloc(word, columns=columns, paired=paired)
        with when(elected()):
            for buffer, count in zip(barriers, counts, strict=True):
                for slot in range(accumulators):
                    rock.mbarrier_init(buffer, slot, count=count)
            rock.async_fence(kind="mbarrier")
    rock.tmem_fence(kind="before")
    rock.lds_barrier(scope="cluster")
    rock.tmem_fence(kind="after")
    return Number(rock.in_bounds_load(word, 0, result=integer_type(32)).result).cast(index_type()), barriers


def _free(start: Number, columns: int, paired: bool = False) -> None:
    rock.tmem_fence(kind="before")
    rock.lds_barrier(scope="cluster" if paired else "block")
    with when(wave_id() == 0):
        rock.tmem_fence(kind="after")
        rock.tmem_free(start, columns=columns, paired=paired)


def _issue(gemm: RockOp, address: Number, room_for_scales: Number, adds: Number) -> None:
    """Unless it `adds`, the first instruction overwrites the accumulator."""
    instruction, b = instruction_of(gemm), transposed(gemm.b)
    length = instruction.k // instruction.a_type.per_storage
    steps = gemm.a.type.shape[1] // length

    def multiply(step: Number | int, scales: Sequence[Number] = (), scale_byte: int = 0) -> None:
        parts = [part_of(tile, (tile.type.shape[0], length), 0, step) for tile in (gemm.a, b)]
        options = {"instruction": instruction.name, "scale_byte": scale_byte, "paired": gemm.paired}
        rock.tmem_gemm(*parts, address, adds | (as_number(step) > 0), scales, **options)

    if instruction.scale_type is None:
        with unrolled(steps) as step:
            multiply(step)
        return
    groups = _copy_scales([gemm.a_scale, transposed(gemm.b_scale)], room_for_scales, gemm.paired)
    for step in range(steps):
        group, scale_byte = divmod(step * instruction.k // instruction.scale_block, PIECE_SCALES)
        multiply(step, groups[group], scale_byte)


def _copy_scales(tiles: Sequence[ir.Value], address: Number, paired: bool) -> list[list[Number]]:
    """Gives where each tile's scales lie, for each group of as many blocks of k as a piece has."""
    groups: list[list[Number]] = [[] for _ in range(tiles[0].type.shape[1] // PIECE_SCALES)]
    for group, tile in itertools.product(range(len(groups)), tiles):
        groups[group].append(address)
        for piece in range(tile.type.shape[0] // PIECE_LINES):
            rock.tmem_copy_scales(part_of(tile, (PIECE_LINES, PIECE_SCALES), piece, group), address, paired=paired)
            address += PIECE_LINES * PIECE_SCALES // _SCALES_IN_A_COLUMN
    return groups


def part_of(tile: ir.Value, shape: Sequence[int], *place: Number | int) -> ir.Value:
    """Of a 2-D tile that is cut into a grid of such parts."""
    down, across = (size // part for size, part in zip(tile.type.shape, shape, strict=True))
    split = TopDownBuilder(down=down, across=across, i=shape[0], j=shape[1])
    split.unmerge("row", "down", "i").unmerge("column", "across", "j")
    return transform(tile, selected([down, across, *shape], list(map(as_index, place))) + split.build("row", "column"))


def transposed(tile: ir.Value) -> ir.Value:
    return transform(tile, permuted(tile.type.shape, (1, 0)))


def _add_to_registers(gemm: RockOp, address: Number) -> None:
    """A wave reaches only its own quarter of the lanes. A second warpgroup takes the second half of the columns."""
    instruction, wave_size = instruction_of(gemm), KernelFunction.current().arch.wave_size
    waves, width = WARPGROUP // wave_size, instruction.n * WARPGROUP // instruction.threads
    address += wave_id() % waves * (wave_size * _LANE) + wave_id() // waves * width
    registers, digits = buffer_of(gemm.c), dict(instruction.c.element)
    length = instruction.c.elements // (digits["strip"] * digits["load"])
    type_ = vector_type(length, registers.type.element_type)
    for number, (strip, load) in enumerate(itertools.product(range(digits["strip"]), range(digits["load"]))):
        corner = load * _LOADED_LANES * _LANE + strip * width // digits["strip"]
        loaded = Number(rock.tmem_load(address + corner, result=type_).result)
        rock.tmem_wait()
        held = Number(rock.in_bounds_load(registers, number * length, result=type_).result)
        rock.in_bounds_store(held + loaded, registers, number * length)
