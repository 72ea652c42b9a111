"""What both ways of pipelining need to know about a `rock.channel`."""

from __future__ import annotations

from collections.abc import Iterable

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.effects import is_pure, own_accesses, writers_of
from rockwise.ir.facts import Agreement, agreement_on
from rockwise.ir.indices import as_index
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, select
from rockwise.ir.rules.blockwise import CHANNEL_LOADS
from rockwise.ir.structure import ancestors, children, defining_op, is_inside, owner_of, walk
from rockwise.ir.types import GLOBAL, LDS, REGISTERS, bytes_of, index_type, length_of, space_of, vector_type
from rockwise.ir.views import allocate, buffer_of, read_registers, transform, write_registers
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import row_major, selected
from rockwise.passes.tma import plan_tile_load
from rockwise.targets.archs import MBARRIER_BYTES, WARPGROUP, Arch

_SPARE_REGISTERS = 64  # What a thread needs beside its accumulator.
# Their results, or the register tiles that they fill, depend only on their operands.
_FILLING_OPS = (
    *CHANNEL_LOADS,
    "rock.load_scalar",
    "rock.blockwise_iota",
    "rock.convert_layout",
    "rock.in_bounds_store",
    "memref.load",
)


class Cursor:
    """A thread's place in a ring. It counts two laps, so that it gives the parity of the phase too."""

    def __init__(self, depth: int) -> None:
        self.depth, self.register = depth, allocate(1, index_type(), REGISTERS)
        write_registers(constant(0, vector_type(1, index_type())), self.register)

    def advance(self) -> tuple[Number, Number]:
        """The slot and the parity that it leaves."""
        place = read_registers(self.register).element(0)
        write_registers(select(place == 2 * self.depth - 1, 0, place + 1).splat(1), self.register)
        return place.remainder_unsigned(self.depth), place.divide_unsigned(self.depth)


def loads_of(channel: RockOp) -> list[RockOp]:
    return [RockOp(op) for op in children(channel.loads) if op.name in CHANNEL_LOADS]


def is_gather(load: RockOp) -> bool:
    return load.operation.name == "rock.blockwise_gather"


def buffers_of(channel: RockOp) -> list[ir.Value]:
    return [buffer_of(load.dest) for load in loads_of(channel)]


def by_ring(channels: Iterable[RockOp]) -> dict[str | int, list[RockOp]]:
    """The channels that share each ring. A ring with no name goes by the position of its channel."""
    rings: dict[str | int, list[RockOp]] = {}
    for position, channel in enumerate(channels):
        rings.setdefault(channel.ring or position, []).append(channel)
    return rings


def rings_of(kernel: KernelFunction) -> list[list[RockOp]]:
    return list(by_ring(map(RockOp, walk(kernel.op, "rock.channel"))).values())


def ring_bytes(depth: int, slot_bytes: int, arch: Arch) -> int:
    return depth * (slot_bytes + 2 * MBARRIER_BYTES * arch.has_tma)


def spare_lds_bytes(kernel: KernelFunction) -> int:
    """Once the channels have their rings, and if no other buffers share space. It may be negative."""
    rings = rings_of(kernel)
    ringed = [buffer for group in rings for channel in group for buffer in buffers_of(channel)]
    others = [op.results[0] for op in walk(kernel.op, "rock.alloc") if op.results[0] not in ringed]
    used = sum(bytes_of(x.type) for x in others if space_of(x.type) == LDS)
    used += sum(ring_bytes(x.depth, sum(bytes_of(y.type) for y in buffers_of(x)), kernel.arch) for x, *_ in rings)
    return kernel.arch.shared_bytes_at(kernel.occupancy) - used


def allocate_ring(buffer: ir.Value, depth: int, **options: bool) -> ir.Value:
    return allocate(depth * length_of(buffer.type), buffer.type.element_type, LDS, **options)


def slot_of(ring: ir.Value, depth: int, slot: Number | int) -> ir.Value:
    shape = depth, length_of(ring.type) // depth
    return transform(ring, selected(shape, [as_index(slot)]) + row_major(shape))


def can_recompute(value: ir.Value, scope: ir.Operation, known: dict[ir.Value, bool] | None = None) -> bool:
    """Whether all that leads to `value` within `scope` is arithmetic, views, loop counters and reads of inputs."""
    known = {} if known is None else known
    if value not in known:
        op, known[value] = defining_op(value), True  # The op that fills a register buffer also names it.
        writers = writers_of(value) if is_register_buffer(value) else None
        if not is_inside(value, scope):
            known[value] = not any(scope in ancestors(writer) for writer in writers or ())
        elif op is None:
            known[value] = owner_of(value).name == "gpu.func" or ir.BlockArgument(value).arg_number == 0
        elif writers is None:
            known[value] = _can_repeat(op, scope, known)
        else:
            known[value] = len(writers) == 1 and writers[0].block == op.block and _can_repeat(writers[0], scope, known)
    return known[value]


def _can_repeat(op: ir.Operation, scope: ir.Operation, known: dict[ir.Value, bool]) -> bool:
    if not (is_pure(op) or op.name.startswith("vector.") or op.name in _FILLING_OPS) or len(op.regions):
        return False
    in_memory = [x.buffer for x in ([] if is_pure(op) else own_accesses(op)) if not is_register_buffer(x.buffer)]
    never_change = all(space_of(buffer.type) == GLOBAL and not writers_of(buffer) for buffer in in_memory)
    return never_change and all(can_recompute(operand, scope, known) for operand in op.operands)


def is_register_buffer(value: ir.Value) -> bool:
    return (op := defining_op(value)) is not None and op.name == "rock.alloc" and space_of(value.type) == REGISTERS


def _fits_producer(kernel: KernelFunction) -> bool:
    """One that cannot give up its registers leaves fewer to each thread, and accumulators must not spill for it."""
    arch = kernel.arch
    if kernel.threads % WARPGROUP or kernel.threads + arch.producer_threads > arch.max_threads:
        return False
    if arch.has_register_budgets:
        return True
    gemms = walk(kernel.op, "rock.blockwise_gemm_accel", "rock.blockwise_gemm")
    largest = max((bytes_of(buffer_of(RockOp(op).c).type) // 4 for op in gemms), default=0)
    # Each quarter of a multiprocessor has its own registers, so a lone wave costs as much as a warpgroup.
    threads = ceil_div(kernel.occupancy * (kernel.threads + arch.producer_threads), WARPGROUP) * WARPGROUP
    return largest + _SPARE_REGISTERS <= arch.registers_per_block // threads


def uses_tma(channel: RockOp, kernel: KernelFunction) -> bool:
    """It needs room for a producer, and that must be able to find its way here on its own."""
    arch = kernel.arch
    if not (arch.has_tma and arch.has_mbarriers and channel.mechanism in ("best", "tma") and _fits_producer(kernel)):
        return False
    around = list(ancestors(channel.operation))[1:]
    around = around[: around.index(kernel.op)]
    if any(op.name not in ("scf.for", "scf.if", "rock.pipelined_loop") or len(op.results) for op in around):
        return False
    loads = loads_of(channel)
    needed = [x for op in around for x in op.operands] + [x for load in loads for x in (load.source, load.dest)]
    if any(map(is_gather, loads)) or not all(can_recompute(value, kernel.op) for value in needed):
        return False
    return all(agreement_on(view) >= Agreement.BLOCK for view in needed) and all(
        plan_tile_load(x, kernel) for x in loads
    )
