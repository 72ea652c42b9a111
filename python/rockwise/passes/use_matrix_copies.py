"""Finds the LDS accesses that a wave can make with ldmatrix, stmatrix or a transposing read."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rockwise.ir.control import unrolled
from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.facts import Agreement, agreement_on, convergence_at
from rockwise.ir.indices import as_index
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import before, defining_op, walk
from rockwise.ir.types import LDS, vector_type
from rockwise.ir.views import View
from rockwise.layout import expr
from rockwise.layout.analysis import enumerate_index
from rockwise.passes.base import KernelPass
from rockwise.targets.archs import Arch


@dataclass(frozen=True)
class UseMatrixCopies(KernelPass):
    """Rewrites threadwise LDS reads and writes whose addresses, over a whole wave, form 8 x 8 or 4 x 16 matrices.

    The pattern is recognised by enumerating the view, so any layout and any fragment that allow it get it.
    """

    flag = "rock-use-matrix-copies"

    def run(self, kernel: KernelFunction) -> None:
        for op in walk(kernel.op, "rock.threadwise_read_into", "rock.threadwise_write_all"):
            is_load = op.name == "rock.threadwise_read_into"
            views = [View.of(RockOp(op).source), View.of(RockOp(op).dest)]
            memory, registers = views if is_load else views[::-1]
            if memory.space == LDS and (pattern := _recognize(RockOp(op), memory, registers, kernel, is_load)):
                with before(op):
                    _emit(RockOp(op), pattern, memory, registers, kernel.arch.wave_size, is_load)
                op.erase()


@dataclass(frozen=True)
class _Pattern:
    """An instruction that moves `length` elements for each lane, from or to rows of `row_bytes`."""

    length: int
    row_bytes: int
    is_transposed: bool
    # The (lane, element) at which the row of a (lane, element) starts, and the position in that row.
    row_of: Callable[[Any, Any], tuple[Any, Any, Any]]
    # The (lane, element) at which the row starts whose address a lane supplies.
    supplies: Callable[[Any], tuple[Any, Any]]


def _patterns(arch: Arch, element_bytes: int, elements: int, is_load: bool) -> list[_Pattern]:
    found = []
    word = 4 // element_bytes  # Elements in a register.
    if (arch.has_matrix_load if is_load else arch.has_matrix_store) and word and elements % word == 0:
        count = math.gcd(elements // word, 4)
        found.append(
            _Pattern(
                count * word,
                16,
                False,
                lambda lane, i: (lane // 4 * 4, i // word * word, lane % 4 * word + i % word),
                lambda lane: (lane % 8 * 4, lane // 8 % count * word),
            )
        )
        if element_bytes == 2:
            found.append(
                _Pattern(
                    count * 2,
                    16,
                    True,
                    lambda lane, i: (lane % 4, i, lane // 4),
                    lambda lane: (lane % 8 // 2, lane // 8 % count * 2 + lane % 2),
                )
            )
    if arch.has_transposing_read and is_load and element_bytes == 2 and elements % 4 == 0:
        found.append(
            _Pattern(
                4,
                8,
                True,
                lambda lane, i: (lane // 4 * 4, i, lane % 4),
                lambda lane: (lane // 16 * 16 + lane % 4 * 4, lane % 16 // 4),
            )
        )
    return found


def _recognize(op: RockOp, memory: View, registers: View, kernel: KernelFunction, is_load: bool) -> _Pattern | None:
    wave_size, elements, element_bytes = kernel.arch.wave_size, memory.shape[-1], memory.dtype.bytes
    widest = memory.vector_width(len(memory.shape) - 1)
    patterns = [x for x in _patterns(kernel.arch, element_bytes, elements, is_load) if x.length > widest]
    first = defining_op(op.indices[0]) if op.indices else None
    by_thread = first is not None and first.name == "gpu.thread_id" and kernel.block[1:] == (1, 1)
    if not (patterns and by_thread and kernel.threads % wave_size == 0 and convergence_at(op.operation)):
        return None
    thread, element = expr.variable("thread", below=kernel.threads), expr.variable("element", below=elements)
    (offset,), conditions = memory.locate([thread, *op.indices[1:], element])
    others = [unknown.name for unknown in expr.variables(offset) if not isinstance(unknown.name, str)]
    if conditions or any(agreement_on(value) == Agreement.NONE for value in others):
        return None
    if (table := enumerate_index(offset, [thread, element])) is None:
        return None
    table = table.reshape(-1, wave_size, elements)
    for pattern in patterns:
        lanes, firsts, positions = pattern.row_of(*np.indices((wave_size, elements)))
        starts = table[:, lanes, firsts]
        fits = np.array_equal(table, starts + positions) and not (starts * element_bytes % pattern.row_bytes).any()
        if fits and registers.vector_width(0) >= pattern.length:
            return pattern
    return None


def _emit(op: RockOp, pattern: _Pattern, memory: View, registers: View, wave_size: int, is_load: bool) -> None:
    thread, type_ = as_index(op.indices[0]), vector_type(pattern.length, memory.buffer.type.element_type)
    lane, element = pattern.supplies(thread % wave_size)
    with unrolled(memory.shape[-1] // pattern.length) as counter:
        first = as_index(counter) * pattern.length
        (row,) = memory.locate([thread // wave_size * wave_size + lane, *op.indices[1:], first + element]).coordinates
        (register,) = registers.locate([first]).coordinates
        if is_load:
            value = rock.matrix_load(memory.buffer, row, result=type_, transposed=pattern.is_transposed).result
            rock.in_bounds_store(value, registers.buffer, register)
        else:
            value = rock.in_bounds_load(registers.buffer, register, result=type_).result
            rock.matrix_store(value, memory.buffer, row, transposed=pattern.is_transposed)
