"""What a register holds.

A number is an array of shape (clusters, threads, *vector shape). Either leading axis has length 1 when the value
does not vary along it, so that what all clusters or threads have in common is computed once. Integers are held
signed. Lanes that are not active hold anything.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rockwise.base.errors import UnsupportedError
from rockwise.simulator.source import Type

Array: TypeAlias = np.ndarray[Any, Any]


def uniform(number: Any, dtype: Any = np.int64) -> Array:
    """The same scalar in every thread. An integer wraps."""
    return np.array([[number]]).astype(dtype)


ZERO = uniform(0)
_UNSIGNED = {np.dtype(f"i{size}"): np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Pointer(NamedTuple):
    """A memref or an LLVM pointer. In shared memory it remembers its view, as the bytes `begin` to `end`.

    One of AMD's buffer descriptors has its length as `end`.
    """

    memory: Any
    offset: Array = ZERO  # In bytes.
    begin: Array = ZERO
    end: Array = ZERO
    block: Array | None = None  # The rank in the cluster of the block that is meant, if not the thread's own.

    def advanced(self, distance: Array) -> Pointer:
        return Pointer(self.memory, self.offset + distance, self.begin, self.end, self.block)


@dataclass(frozen=True, slots=True)
class InFlight:
    """An accumulator that a wgmma may still be writing."""

    value: Array
    issued: Array  # When, for each thread.


def blend(condition: Array, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where the condition holds, and `other` in the rest."""
    if chosen is other:
        return chosen
    if isinstance(chosen, np.ndarray) and isinstance(other, np.ndarray):
        return np.where(condition.reshape(condition.shape + (1,) * (chosen.ndim - condition.ndim)), chosen, other)
    if isinstance(chosen, InFlight) or isinstance(other, InFlight):
        first, second = (x if isinstance(x, InFlight) else InFlight(x, ZERO) for x in (chosen, other))
        return InFlight(blend(condition, first.value, second.value), blend(condition, first.issued, second.issued))
    if isinstance(chosen, Pointer) and chosen.memory is other.memory and type(chosen.block) is type(other.block):
        return Pointer(*(blend(condition, x, y) for x, y in zip(chosen, other, strict=True)))
    raise UnsupportedError("the simulator needs a pointer to lie in the same array for all threads")


def unsigned(value: Array) -> Array:
    return value.view(_UNSIGNED.get(value.dtype, value.dtype))


def poison(type: Type) -> Array:
    """Undefined bits, chosen to spoil any result that depends on them."""
    filler = 0x5A5A5A5A5A5A5A5A if type.dtype.kind in "ib" or type.bits == 4 else np.nan
    return np.full((1, 1, *type.shape), filler).astype(type.dtype)


def to_bytes(value: Array) -> Array:
    """Shape (clusters, threads, bytes)."""
    return np.ascontiguousarray(value).reshape(*value.shape[:2], -1).view(np.uint8)


def from_bytes(data: Array, type: Type) -> Array:
    return data.view(type.dtype).reshape(data.shape[:2] + type.shape)


def spread(value: Array, clusters: int, threads: int) -> Array:
    """The value with its leading axes at full length."""
    if value.shape[0] == clusters and value.shape[1] == threads:
        return value
    result = np.empty((clusters, threads, *value.shape[2:]), value.dtype)
    result[...] = value
    return result


def join(parts: Any) -> Array:
    """One vector from the elements of several scalars or vectors."""
    clusters, threads = max(x.shape[0] for x in parts), max(x.shape[1] for x in parts)
    flat = [x.reshape(*x.shape[:2], -1) for x in parts]
    result, end = np.empty((clusters, threads, sum(x.shape[2] for x in flat)), flat[0].dtype), 0
    for part in flat:
        if (length := part.shape[2]) == 2:  # NumPy is slow to copy short rows.
            result[..., end], result[..., end + 1] = part[..., 0], part[..., 1]
        else:
            result[..., end : end + length] = part
        end += length
    return result
