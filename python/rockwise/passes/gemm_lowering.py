"""The two blockwise GEMMs, as loops of threadwise ones."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mlir import ir

from rockwise.ir.control import loop, thread_id, unrolled, wave_id
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.indices import as_index
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.tilings import accel_tiling, fma_tiling
from rockwise.ir.types import REGISTERS
from rockwise.ir.views import View, allocate, buffer_of, is_register_tile, read_registers, transform, write_registers
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import Stack, upper_shape
from rockwise.layout.tiles import permuted, row_major, selected
from rockwise.targets.tiling import AccelTiling

_Fragments = Callable[[Any, Any], ir.Value]  # From (repeat, packed) to one instruction's operand.
_MOST_SLICES = 4  # Of k, which a thread reads at once for plain multiply-adds.
_SIMDS = 4  # Of a compute unit. Each has a matrix core.
_FEWEST_WITH_PRIORITY = 16  # Fewer instructions would not cover the other wave's reads.


def lower_gemm_accel(op: RockOp) -> None:
    tiling = accel_tiling(op)
    instruction, (m_repeats, n_repeats) = tiling.instruction, tiling.repeats
    k = op.a.type.shape[1] * instruction.a_type.per_storage
    if instruction.reads_lds:
        rock.async_fence(kind="gemm")
    with unrolled(k // tiling.k_step) as step:
        a, b = _operand(op.a, "m", tiling, k, step), _operand(op.b, "n", tiling, k, step)
        scales = [_scales(op, side, tiling, k, step) for side in "mn"] if instruction.scale else []
        with (
            _with_priority(tiling),
            unrolled(tiling.packed) as packed,
            unrolled(m_repeats) as m,
            unrolled(n_repeats) as n,
        ):
            c = _part(buffer_of(op.c), [m_repeats, n_repeats, instruction.c.elements], [m, n])
            scale_parts = [scale(repeat, 0) for scale, repeat in zip(scales, (m, n), strict=False)]
            rock.threadwise_gemm_accel(a(m, packed), b(n, packed), c, *scale_parts, instruction=instruction.name)
    if instruction.reads_lds:
        rock.async_commit(kind="gemm")
        if not op.async_:
            rock.async_wait(kind="gemm")


@contextlib.contextmanager
def _with_priority(tiling: AccelTiling) -> Iterator[None]:
    """Of two waves that share a matrix core, one then runs all its instructions while the other reads LDS."""
    arch, count = KernelFunction.current().arch, tiling.packed * math.prod(tiling.repeats)
    if not arch.has_wave_priorities or tiling.threads <= _SIMDS * arch.wave_size or count < _FEWEST_WITH_PRIORITY:
        yield
        return
    rock.set_priority(level=1)
    yield
    rock.set_priority(level=0)


def _operand(tile: ir.Value, side: str, tiling: AccelTiling, k: int, step: Any) -> _Fragments:
    """One step's fragments of A or B."""
    steps, repeats = k // tiling.k_step, tiling.repeats["mn".index(side)]
    if tiling.instruction.reads_lds and not is_register_tile(tile):
        return _lds_fragments(tile, side, tiling, steps, step)
    distribution = tiling.a(k) if side == "m" else tiling.b(k)
    shape = [repeats, tiling.packed, distribution.registers // (steps * repeats * tiling.packed)]
    if is_register_tile(tile):
        return lambda repeat, packed: _part(buffer_of(tile), [steps, *shape], [step, repeat, packed])
    run = (tiling.instruction.a if side == "m" else tiling.instruction.b or tiling.instruction.a).run
    if tiling.packed == 1 or shape[2] == run:
        registers = _read_step(tile, distribution.stack, steps, step)
    else:
        registers = _read_run_by_run(tile, distribution, [steps, repeats, tiling.packed, shape[2] // run, run], step)
    return lambda repeat, packed: _part(registers, shape, [repeat, packed])


def _read_run_by_run(tile: ir.Value, distribution: Distribution, sizes: Sequence[int], step: Any) -> ir.Value:
    """For a fragment of several runs. Those of the packed instructions are neighbours in LDS, and are read together."""
    steps, repeats, packed, runs, run = sizes
    in_lds = TopDownBuilder(thread=distribution.threads, register=distribution.registers)
    in_lds.merge("register", outer=steps * repeats, run=runs, packed=packed, element=run).below()
    stack = in_lds.unmerge("register", "outer", "packed", "run", "element").build("thread", "register")
    registers = _read_step(tile, stack + distribution.stack, steps, step)
    order = np.arange(repeats * runs * packed * run).reshape(repeats, runs, packed, run).swapaxes(1, 2)
    write_registers(read_registers(registers).pick(order.ravel().tolist()), registers)
    return registers


def _lds_fragments(tile: ir.Value, side: str, tiling: AccelTiling, steps: int, step: Any) -> _Fragments:
    instruction, position = tiling.instruction, "mn".index(side)
    group = wave_id() // (instruction.threads // KernelFunction.current().arch.wave_size)
    wave = group // tiling.waves[1] if side == "m" else group % tiling.waves[1]
    sizes = {"wave": tiling.waves[position], "repeat": tiling.repeats[position], "step": steps}
    sizes |= {"i": getattr(instruction, side), "j": instruction.k}
    builder = TopDownBuilder(**sizes).unmerge(side, "wave", "repeat", "i").unmerge("k", "step", "j")
    split = transform(tile, builder.build(*((side, "k") if side == "m" else ("k", side))))
    return lambda repeat, _: transform(split, selected(list(sizes.values()), list(map(as_index, (wave, repeat, step)))))


def _scales(op: RockOp, side: str, tiling: AccelTiling, k: int, step: Any) -> _Fragments:
    tile = op.a_scale if side == "m" else transform(op.b_scale, permuted(op.b_scale.type.shape, (1, 0)))
    registers = _read_step(tile, tiling.scales(side, k), k // tiling.k_step, step)
    return lambda repeat, _: _part(registers, [registers.type.shape[0], 1], [repeat])


def _read_step(tile: ir.Value, stack: Stack, steps: int, step: Any) -> ir.Value:
    """`stack` starts from (thread, register), and the slowest digit of the register is the step."""
    threads, registers = upper_shape(stack)
    by_step = TopDownBuilder(thread=threads, step=steps, element=registers // steps)
    view = transform(tile, by_step.unmerge("register", "step", "element").build("thread", "register") + stack)
    return _read(view, step)


def _read(view: ir.Value, step: Any) -> ir.Value:
    registers = allocate(view.type.shape[-1], view.type.element_type, REGISTERS)
    rock.threadwise_read_into(view, registers, [thread_id(), step])
    return registers


def _part(registers: ir.Value, shape: Sequence[int], indices: Sequence[Any]) -> ir.Value:
    return transform(registers, selected(shape, list(map(as_index, indices))) + row_major(shape))


def lower_gemm(op: RockOp) -> None:
    tiling, (k, _, pack), accumulator_dtype = fma_tiling(op), op.a.type.shape, op.c.type.element_type
    depth = math.gcd(op.k_step, _MOST_SLICES)

    def slices(tile: ir.Value, side: str, length: int, part: Any) -> ir.Value:
        along_k = pack == 1 and View.of(tile).fastest_axis() == 0
        registers = _read(transform(tile, tiling.operand(side, k // depth, depth, pack, along_k=along_k)), part)
        if registers.type.element_type != accumulator_dtype:
            widened = read_registers(registers).cast(accumulator_dtype)
            write_registers(widened, registers := allocate(widened.length, accumulator_dtype, REGISTERS))
        shape = [length, depth, pack] if along_k else [depth, length, pack]
        return transform(registers, (permuted(shape, (1, 0, 2)) if along_k else ()) + row_major(shape))

    with loop(0, k // op.k_step) as step:
        for part in range(parts := op.k_step // depth):
            sides = zip((op.a, op.b), "mn", tiling.thread_tile, strict=True)
            operands = [slices(*side, step * parts + part) for side in sides]
            rock.threadwise_gemm(*operands, transform(buffer_of(op.c), row_major(tiling.thread_tile)))
