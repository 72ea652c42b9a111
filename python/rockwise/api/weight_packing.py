"""`pack_weight`, and its readers of GPTQ and AWQ checkpoints. A weight is packed once, so that is done on the host."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from rockwise.base import dtypes
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.graph.graph import current_graph
from rockwise.runtime.libraries import as_array_like, as_host_array
from rockwise.runtime.packed_weight import (
    LANE_WORDS,
    LANES,
    LINE_ROWS,
    STEP,
    PackedWeight,
    checked_bits,
    line_words,
    padded_rows,
)

_Array: TypeAlias = np.ndarray[Any, Any]
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of eight columns lies in its word.
_FEWEST_GROUPS = 64  # Whose mean says something of a layer.


def pack_weight(codes: Any, scales: Any, zeros: Any = None, *, bits: int = 4) -> PackedWeight:
    """The n x k weight `(codes - zeros) * scales`, packed for `linear`.

    `codes` are integers from 0 to 2^bits - 1. `scales` and `zeros` are n x k/group, with a value for each group of
    neighbours in a row. `zeros` defaults to 2^(bits - 1). The result is in the library and on the device of `codes`.
    """
    given = None if zeros is None else _on_host(zeros, "zeros")
    return _packed(_on_host(codes, "codes"), _on_host(scales, "scales"), given, checked_bits(bits), codes)


def from_gptq(
    qweight: Any, scales: Any, qzeros: Any, g_idx: Any = None, *, checkpoint_format: str | None = None
) -> PackedWeight:
    """From a layer of a GPTQ checkpoint of 4 or 8 bits. The format "gptq" stores each zero point less 1.

    Without `checkpoint_format` it is read as "gptq", and refused if its arrays show that it is "gptq_v2".
    """
    if checkpoint_format not in (None, "gptq", "gptq_v2"):
        raise ArgumentError(f"checkpoint_format must be 'gptq' or 'gptq_v2', not {checkpoint_format!r}")
    words, factors, points = _checkpoint(qweight, scales, qzeros)
    groups, n = factors.shape
    bits = next((x for x in (4, 8) if points.shape == (groups, n * x / 32)), None)
    if bits is None or words.shape[1] != n:
        wanted = "(k * bits / 32, n), (groups, n) and (groups, n * bits / 32), with 4 or 8 bits"
        raise ArgumentError(f"{_shapes(words, factors, points)}, but GPTQ's are {wanted}")
    codes, zeros, order = _fields(words.T, bits), _fields(points, bits), None
    if g_idx is not None:
        order = _order_of_groups(_on_host(g_idx, "g_idx"), codes.shape[1], groups)
    codes = codes if order is None else codes[:, order]
    if checkpoint_format is None and (sign := _sign_of_gptq_v2(codes, zeros.T, bits)):
        advice = "pass checkpoint_format='gptq_v2', or 'gptq' if each zero point is stored less 1 after all"
        raise ArgumentError(f"{sign}, so this layer seems not to have the default format; {advice}")
    zeros = zeros if checkpoint_format == "gptq_v2" else (zeros + 1) & (1 << bits) - 1
    return _packed(codes, factors.T, zeros.T, bits, qweight, order)


def from_awq(qweight: Any, scales: Any, qzeros: Any) -> PackedWeight:
    """From a layer of a 4-bit AWQ checkpoint, in its GEMM format."""
    words, factors, points = _checkpoint(qweight, scales, qzeros)
    groups, n = factors.shape
    if words.shape[1] * 8 != n or points.shape != (groups, words.shape[1]):
        wanted = "(k, n / 8), (groups, n) and (groups, n / 8)"
        raise ArgumentError(f"{_shapes(words, factors, points)}, but AWQ's are {wanted}")
    codes, zeros = (_fields(x, 4).reshape(*x.shape, 8)[:, :, _AWQ_FIELDS].reshape(len(x), n).T for x in (words, points))
    return _packed(codes, factors.T, zeros, 4, qweight)


pack_weight.from_gptq, pack_weight.from_awq = from_gptq, from_awq  # type: ignore[attr-defined]


def _on_host(array: Any, name: str) -> _Array:
    if current_graph.get() is not None:
        raise ArgumentError("a fused function cannot pack a weight; pack it first, and pass it as an argument")
    return as_host_array(array, name)


def _checkpoint(qweight: Any, scales: Any, qzeros: Any) -> tuple[_Array, _Array, _Array]:
    arrays = _on_host(qweight, "qweight"), _on_host(scales, "scales"), _on_host(qzeros, "qzeros")
    if any(x.ndim != 2 for x in arrays):
        raise ArgumentError(f"{_shapes(*arrays)}, but all three must be matrices")
    for name, array in (("qweight", arrays[0]), ("qzeros", arrays[2])):
        if array.dtype not in (np.int32, np.uint32):
            raise ArgumentError(f"{name} has dtype {array.dtype}, but a checkpoint packs it in int32")
    return arrays


def _sign_of_gptq_v2(codes: _Array, stored_zeros: _Array, bits: int) -> str | None:
    """A field of all ones is no sign, since "gptq" stores a zero point of 0 so."""
    if not (codes.size and stored_zeros.size) or codes.shape[1] % stored_zeros.shape[1]:
        return None
    if (stored_zeros == (middle := 1 << bits - 1)).all():
        return f"qzeros holds only {middle}, as a symmetric layer of the format 'gptq_v2' does"
    # Trained weights average about 0, so the codes of a group average its zero point. With 4 bits, to be off by one
    # throughout a layer would take a mean of a third of their deviation. With 8 bits a fiftieth would do.
    offsets = codes.reshape(*stored_zeros.shape, -1).mean(-1) - stored_zeros
    follow_the_zeros = offsets.var() < stored_zeros.var() / 2
    if bits == 4 and follow_the_zeros and offsets.size >= _FEWEST_GROUPS and abs(offsets.mean()) < 0.25:
        return "the codes average their stored zero points, as in an asymmetric layer of the format 'gptq_v2'"
    return None


def _shapes(qweight: _Array, scales: _Array, qzeros: _Array) -> str:
    return f"qweight, scales and qzeros have the shapes {qweight.shape}, {scales.shape} and {qzeros.shape}"


def _fields(words: _Array, bits: int) -> _Array:
    """Each row's, lowest bits first."""
    octets = np.array(words, order="C").view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), 2 * octets.shape[1])


def _order_of_groups(groups_of_columns: _Array, k: int, groups: int) -> _Array | None:
    """The columns, group after group. None if they are so already."""
    if groups_of_columns.shape != (k,) or groups_of_columns.dtype.kind not in "iu":
        found = f"{groups_of_columns.dtype} of shape {groups_of_columns.shape}"
        raise ArgumentError(f"g_idx is {found}, but k = {k} needs integers of shape {(k,)}")
    order = np.argsort(groups_of_columns, kind="stable").astype(np.int32)
    if not np.array_equal(groups_of_columns[order], np.arange(groups).repeat(k // max(groups, 1))):
        raise ArgumentError(f"g_idx must put equally many of the k = {k} columns in each of the {groups} groups")
    return None if np.array_equal(order, np.arange(k)) else order


def _packed(
    codes: _Array, scales: _Array, zeros: _Array | None, bits: int, like: Any, order: _Array | None = None
) -> PackedWeight:
    _check(codes, scales, zeros, bits)
    (n, k), middle = codes.shape, 1 << bits - 1
    if zeros is not None:
        are_codes = bool(np.isin(wide := zeros.astype(np.float32), np.arange(1 << bits)).all())
        zeros = None if (wide == middle).all() else wide.astype(np.uint8) if are_codes else wide
    # The padding of a row must stand for 0. With its scale, any other code might overflow, and give NaN beside x's 0.
    padded = np.full((padded_rows(n), -(-k // STEP) * STEP), middle, np.uint8)
    if zeros is not None and k:
        padded[:n, k:] = np.clip(np.nan_to_num(zeros[:, -1:]), 0, (1 << bits) - 1)
    padded[:n, :k] = codes
    by_group = [None if x is None else np.pad(x.T, ((0, 0), (0, len(padded) - n))) for x in (scales, zeros)]
    arrays = [None if x is None else as_array_like(x, like) for x in (_words(padded, bits), *by_group, order)]
    return PackedWeight._make([*arrays, n, k, k // scales.shape[1] if k else 1, bits])


def _check(codes: _Array, scales: _Array, zeros: _Array | None, bits: int) -> None:
    if codes.ndim != 2 or codes.dtype.kind not in "iu":
        raise ArgumentError(f"codes must be integers of shape (n, k), not {codes.dtype} of shape {codes.shape}")
    n, k = codes.shape
    if scales.ndim != 2 or len(scales) != n:
        raise ArgumentError(f"scales has shape {scales.shape}, but codes of shape {codes.shape} need ({n}, k / group)")
    if k and (not scales.shape[1] or k % scales.shape[1]):
        shapes = f"codes of shape {codes.shape} and scales of shape {scales.shape}"
        raise ArgumentError(f"{shapes} do not match: k = {k} does not divide into {scales.shape[1]} equal groups")
    if as_dtype(scales.dtype) not in (dtypes.f16, dtypes.bf16, dtypes.f32):
        raise ArgumentError(f"scales has dtype {as_dtype(scales.dtype)}, but must be f16, bf16 or f32")
    if zeros is not None and zeros.shape != scales.shape:
        raise ArgumentError(f"zeros has shape {zeros.shape}, but must have that of scales, {scales.shape}")
    if codes.size and (int(codes.min()) < 0 or int(codes.max()) >> bits):
        found = f"codes of shape {codes.shape} go from {int(codes.min())} to {int(codes.max())}"
        raise ArgumentError(f"{found}, but {bits} bits hold 0 to {(1 << bits) - 1}")


def _words(codes: _Array, bits: int) -> _Array:
    lines, steps = len(codes) // LINE_ROWS, codes.shape[1] // STEP
    # The digits of a column are (step, part, word, pair, lane, half).
    fields = codes.reshape(lines, LINE_ROWS, steps, bits // 4, LANE_WORDS, 16 // bits, LANES, 2)
    octets = fields if bits == 8 else fields[..., ::2, :, :] | fields[..., 1::2, :, :] << 4
    ordered = np.array(octets.transpose(2, 0, 3, 1, 6, 4, 7, 5), order="C")
    return ordered.reshape(steps, lines, 4 * line_words(bits)).view(np.int32)
