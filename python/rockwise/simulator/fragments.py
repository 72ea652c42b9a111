"""Which lane holds which element of a matrix instruction's operands.

These closed forms are written apart from the compiler's maps on purpose: a mistake in either gives a wrong product.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from rockwise.simulator.values import Array


class Fragment:
    """Element `e` of lane `l` is at `rows[l, e]`, `columns[l, e]`."""

    def __init__(self, rows: Array, columns: Array) -> None:
        self.rows, self.columns = np.broadcast_arrays(rows, columns)
        self.shape = int(self.rows.max()) + 1, int(self.columns.max()) + 1
        self._places = (self.rows * self.shape[1] + self.columns).ravel()
        self._holders = np.unique(self._places, return_index=True)[1]

    @property
    def transposed(self) -> Fragment:
        return Fragment(self.columns, self.rows)

    def gather(self, registers: Array) -> Array:
        """From (clusters, threads, elements) to (clusters, waves, rows, columns)."""
        waves = registers.reshape(len(registers), -1, self._places.size)
        return waves.take(self._holders, axis=2).reshape(*waves.shape[:2], *self.shape)

    def scatter(self, matrices: Array) -> Array:
        """The reverse."""
        held = matrices.reshape(len(matrices), -1, self._holders.size).take(self._places, axis=2)
        return held.reshape(len(matrices), -1, self.rows.shape[1])


@dataclass(frozen=True)
class Layouts:
    a: Fragment  # m x k
    b: Fragment  # k x n
    c: Fragment  # m x n


def _grid(lanes: int, elements: int) -> tuple[Array, Array]:
    return np.arange(lanes)[:, None], np.arange(elements)[None]


def _in_runs(lanes: int, width: int, length: int, run: int) -> Fragment:
    """Lane `l` stays in row `l % width`. Groups of `width` lanes take turns along it, `run` elements at a time."""
    groups = lanes // width
    lane, element = _grid(lanes, length // groups)
    return Fragment(lane % width, (element // run * groups + lane // width) * run + element % run)


@functools.cache
def mfma_operand(size: int, k: int, bits: int) -> Fragment:
    """A, and transposed B. A lane's elements are consecutive in k, but for 16 bytes at most."""
    return _in_runs(64, size, k, run=min(k * size // 64, 128 // bits))


@functools.cache
def mfma(size: int, k: int, bits: int) -> Layouts:
    operand = mfma_operand(size, k, bits)
    return Layouts(operand, operand.transposed, _in_runs(64, size, size, run=1 if bits == 64 else 4).transposed)


@functools.cache
def wmma(k: int, bits: int, repeats_operands: bool) -> Layouts:
    """gfx11 has the operands in both halves of the wave; gfx12 has each element once."""
    if repeats_operands:
        lane, element = _grid(32, k)
        operand = Fragment(lane % 16, element)
    else:
        operand = _in_runs(32, 16, k, run=4 if bits == 16 else k // 2)
    return Layouts(operand, operand.transposed, _in_runs(32, 16, 16, run=1 if repeats_operands else 8).transposed)


def _in_quads(rows: int, columns: int, run: int, lanes: int = 32) -> Fragment:
    """NVIDIA's pattern. Four lanes share a row, `run` elements each; a warp covers 8 rows, and then goes down first."""
    halves = rows * 32 // lanes // 8
    lane, element = _grid(lanes, rows * columns // lanes)
    piece = element // run
    row = lane // 32 * 8 * halves + piece % halves * 8 + lane % 32 // 4
    return Fragment(row, (piece // halves * 4 + lane % 4) * run + element % run)


@functools.cache
def mma_sync(m: int, k: int, bits: int) -> Layouts:
    run = max(32 // bits, 1)
    return Layouts(_in_quads(m, k, run), _in_quads(8, k, run).transposed, _in_quads(m, 8, run=2))


@functools.cache
def wgmma_accumulator(n: int) -> Fragment:
    return _in_quads(64, n, run=2, lanes=128)


@functools.cache
def wgmma_operand(bits: int) -> Fragment:
    return _in_quads(64, 256 // bits, run=32 // bits, lanes=128)


@functools.cache
def tensor_memory_lanes(m: int) -> Array:
    """The lane of each row of a tcgen05 accumulator. The rows are dealt out to the four quarters in equal runs."""
    quarter, row = np.divmod(np.arange(m), m // 4)
    return 32 * quarter + row


@functools.cache
def tensor_memory_load(shape: str, registers: int) -> Fragment:
    """Its rows are lanes of tensor memory."""
    return Fragment(*_grid(32, registers)) if shape == "32x32b" else _in_quads(16, 2 * registers, run=2)
