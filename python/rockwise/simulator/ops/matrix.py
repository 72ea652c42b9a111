"""Matrix instructions that a wave executes on its registers, and the loads and stores that feed them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from rockwise.simulator import fragments
from rockwise.simulator.fragments import Fragment, Layouts
from rockwise.simulator.ops.intrinsics import flush_subnormals
from rockwise.simulator.ops.memory import indexing, shared_memory_of
from rockwise.simulator.ops.table import effect
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.strand import Strand
from rockwise.simulator.values import Array, Pointer, from_bytes, join, spread, to_bytes

PTX_TYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "s8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}


@functools.cache
def _widened(dtype: np.dtype[Any]) -> Array:
    """Every value of a narrow float type, by its bits. Looking one up is faster than NumPy's conversion."""
    return np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)


def widen(elements: Array, as_tf32: bool = False) -> Array:
    """Operands in the type that their products are summed in. Sums of integers are exact in f64."""
    if elements.dtype.kind in "iu" or elements.dtype == ml_dtypes.int4:
        return elements.astype(np.float64)
    if elements.dtype == ml_dtypes.bfloat16:
        return elements.astype(np.float32)
    if elements.itemsize < 4:
        return _widened(elements.dtype).take(elements.view(f"u{elements.itemsize}"))
    if as_tf32 and elements.itemsize == 4:
        return (elements.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return elements


def accumulate(product: Array, addend: Array, saturates: bool = False) -> Array:
    if addend.dtype.kind != "i":
        return (product + addend).astype(addend.dtype, copy=False)
    total = product.astype(np.int64) + addend
    return (total.clip(-(2**31), 2**31 - 1) if saturates else total).astype(addend.dtype)


def require_whole_waves(strand: Strand) -> None:
    geometry = strand.cohort.geometry
    if not strand.lanes.has_whole_waves or geometry.block_threads % geometry.wave_size:
        mask = strand.lanes.mask
        is_whole = mask.reshape(len(mask), -1, geometry.wave_size).all(axis=2).repeat(geometry.wave_size, axis=1)
        strand.check("deadlock", ~is_whole, "runs an op of the whole wave without the rest of its wave")


def _matrices(strand: Strand, fragment: Fragment, registers: Array) -> Array:
    held = spread(registers, len(registers), strand.cohort.geometry.threads)
    if held.size // (len(held) * held.shape[1]) != fragment.rows.shape[1]:
        raise strand.op.unsupported(
            f"each lane must hold {fragment.rows.shape[1]} elements of a {fragment.shape} matrix"
        )
    return fragment.gather(held)


def _multiply(strand: Strand, layouts: Layouts, a: Array, b: Array) -> Array:
    require_whole_waves(strand)
    return layouts.c.scatter(_matrices(strand, layouts.a, a) @ _matrices(strand, layouts.b, b))


def mma_sync(m: int, k: int, a_type: str, b_type: str, saturates: bool = False) -> Callable[..., Array]:
    """The instruction on whole operands, whatever the types of the registers that they are packed in."""
    layouts = fragments.mma_sync(m, k, PTX_TYPES[a_type].itemsize * 8)

    def multiply(strand: Strand, a: Array, b: Array, c: Array) -> Array:
        a = widen(to_bytes(a).view(PTX_TYPES[a_type]), as_tf32=True)
        b = widen(to_bytes(b).view(PTX_TYPES[b_type]), as_tf32=True)
        return accumulate(_multiply(strand, layouts, a, b), c, saturates)

    return multiply


@effect("nvvm.mma.sync", converges="wave", work=30, lane_work=20)
def _mma_sync(op: ParsedOp) -> Any:
    (m, n, k), parts = map(int, re.findall(r"= (\d+)", op.attribute("shape"))), op.segments()
    implied = {"vector<2xf16>": "f16", "f64": "f64"}.get(op.operands[0].type.text, "tf32")
    a_type, b_type = (op.keyword(f"multiplicand{x}PtxType", implied) for x in "AB")
    if {a_type, b_type} - PTX_TYPES.keys() or (m, k, a_type) == (8, 4, "f16") or op.keyword("layoutB") != "col":
        raise op.unsupported(f"it does not know m{m}n{n}k{k} on {a_type}")
    multiply = mma_sync(m, k, a_type, b_type, op.keyword("intOverflowBehavior") == "satfinite")

    def run(strand: Strand, *registers: Array) -> Array:
        result = multiply(strand, *(join(registers[part]) for part in parts))
        return result.astype(op.type.dtype, copy=False).reshape(result.shape[:2] + op.type.shape)

    return run


def _mfma_shape(op: ParsedOp) -> tuple[int, int]:
    if op.attribute("m") not in (16, 32) or op.attribute("m") != op.attribute("n") or op.attribute("blocks", 1) != 1:
        raise op.unsupported("it knows only single blocks of 16 x 16 and 32 x 32")
    if op.attribute("cbsz") or op.attribute("abid") or op.keyword("blgp") != "none":
        raise op.unsupported("it does not know cbsz, abid and blgp")
    return op.attribute("m"), op.attribute("k")


@effect("amdgpu.mfma", converges="wave", lane_work=14)
def _mfma(op: ParsedOp) -> Any:
    (size, k), element = _mfma_shape(op), op.operands[0].type
    is_packed = element.dtype.kind == "i" and element.bits > 8  # Bytes, in one wide integer.
    layouts = fragments.mfma(size, k, 8 if is_packed else element.bits)
    as_tf32, negates = bool(op.attribute("reducePrecision")), [op.attribute(f"negate{x}") for x in "ABC"]
    smallest = float(ml_dtypes.finfo(element.dtype).smallest_normal) if element.bits == 16 else 0

    def run(strand: Strand, *operands: Array) -> Array:
        a, b, c = (-x if negate else x for x, negate in zip(operands, negates, strict=True))
        a, b = (widen(to_bytes(x).view(np.int8) if is_packed else x, as_tf32) for x in (a, b))
        if smallest and strand.cohort.launch.arch.name == "gfx90a":
            a, b = flush_subnormals(a, smallest), flush_subnormals(b, smallest)
            return flush_subnormals(accumulate(_multiply(strand, layouts, a, b), flush_subnormals(c)))
        return accumulate(_multiply(strand, layouts, a, b), c)

    return run


@effect("amdgpu.scaled_mfma", converges="wave", work=60, lane_work=100)
def _scaled_mfma(op: ParsedOp) -> Any:
    size, k = _mfma_shape(op)
    operands = [fragments.mfma_operand(size, k, x.type.bits) for x in op.operands[:2]]
    scales, bytes_chosen = fragments.mfma_operand(size, k // 32, 8), [op.attribute(f"scalesIdx{x}") for x in "AB"]

    def scaled(strand: Strand, side: int, data: Array, scale: Array) -> Array:
        factors = _matrices(strand, scales, widen(scale[..., bytes_chosen[side]] if scale.ndim > 2 else scale))
        return _matrices(strand, operands[side], widen(data)) * factors.astype(np.float64).repeat(32, axis=3)

    def run(strand: Strand, a: Array, b: Array, c: Array, a_scale: Array, b_scale: Array) -> Array:
        require_whole_waves(strand)
        product = scaled(strand, 0, a, a_scale) @ scaled(strand, 1, b, b_scale).swapaxes(2, 3)
        return accumulate(fragments.mfma(size, k, 8).c.scatter(product), c)

    return run


@effect("amdgpu.wmma", converges="wave", lane_work=14)
def _wmma(op: ParsedOp) -> Any:
    k, element = op.attribute("k"), op.operands[0].type
    repeats = element.shape == (k,)
    layouts = fragments.wmma(k, element.bits, repeats)
    is_unsigned, saturates = [op.attribute(f"unsigned{x}") for x in "AB"], bool(op.attribute("clamp"))
    # On gfx11, a 16-bit accumulator takes one half of each register.
    used = slice(op.attribute("subwordOffset", 0), None, 2) if op.type.shape == (16,) else slice(None)

    def operand(strand: Strand, side: int, value: Array) -> Array:
        if repeats and value.shape[1] > 1:
            halves = to_bytes(value).reshape(len(value), -1, 2, 16, element.bytes)
            differs = (halves != halves[:, :, ::-1]).any(axis=4).reshape(len(value), -1)
            strand.check("uninitialized", differs, f"holds another {'AB'[side]} than the lane 16 away from it")
        return widen(value) % (1 << element.bits) if is_unsigned[side] else widen(value)

    def run(strand: Strand, a: Array, b: Array, c: Array) -> Array:
        product = _multiply(strand, layouts, operand(strand, 0, a), operand(strand, 1, b))
        total = accumulate(product, c[..., used], saturates)
        result = spread(c, *total.shape[:2]).copy()
        result[..., used] = total
        return result

    return run


@effect("amdgpu.transpose_load", converges="wave", work=25, lane_work=8)
def _transpose_load(op: ParsedOp) -> Any:
    find, type = indexing(op, op.operands[0].type), op.type
    if type.bits not in (8, 16):
        raise op.unsupported("it transposes only 8-bit and 16-bit elements")

    def load(strand: Strand, base: Pointer, *indices: Array) -> Array:
        require_whole_waves(strand)
        data = shared_memory_of(strand, base).load(strand, find(strand, base, indices), 8, 8, strand.lanes)
        # Each 16 lanes together read rows of 16 elements, and each lane receives one column.
        rows = data.view(type.dtype).reshape(len(data), -1, type.shape[0], 16)
        return rows.swapaxes(2, 3).reshape(len(data), -1, type.shape[0])

    return load


def _matrix_order(op: ParsedOp, count: int) -> Array:
    """For each 16-bit element that a warp holds, its place among the rows that the warp's lanes point at."""
    if op.keyword("eltType") != "b16" or "m = 8, n = 8" not in op.attribute("shape"):
        raise op.unsupported("it moves only 8 x 8 matrices of 16-bit elements")
    lane, matrix, half = np.indices((32, count, 2))
    row, column = lane // 4, lane % 4 * 2 + half
    return (matrix * 64 + (column * 8 + row if op.keyword("layout") == "col" else row * 8 + column)).ravel()


def _row_lanes(strand: Strand, count: int) -> Any:
    require_whole_waves(strand)
    return strand.lanes if count == 4 else strand.lanes.where(strand.cohort.geometry.lane_of < 8 * count)


@effect("nvvm.ldmatrix", converges="wave", work=25, lane_work=10)
def _ldmatrix(op: ParsedOp) -> Any:
    count, type = op.attribute("num"), op.type
    order = _matrix_order(op, count)

    def load(strand: Strand, pointer: Pointer) -> Array:
        rows = shared_memory_of(strand, pointer).load(strand, pointer, 16, 16, _row_lanes(strand, count))
        held = rows.view(np.uint16).reshape(len(rows), -1, 256).take(order, axis=2)
        return from_bytes(held.reshape(len(rows), -1, 2 * count), type)

    return load


@effect("nvvm.stmatrix", converges="wave", work=60, lane_work=60)
def _stmatrix(op: ParsedOp) -> Any:
    count = len(op.operands) - 1
    order = np.resize(np.argsort(_matrix_order(op, count)), 256)

    def store(strand: Strand, pointer: Pointer, *registers: Array) -> None:
        held = join(registers)
        held = spread(held, len(held), strand.cohort.geometry.threads).view(np.uint16)
        rows = held.reshape(len(held), -1, 64 * count).take(order, axis=2).reshape(len(held), -1, 8)
        shared_memory_of(strand, pointer).store(strand, pointer, rows.view(np.uint8), 16, _row_lanes(strand, count))

    return store
