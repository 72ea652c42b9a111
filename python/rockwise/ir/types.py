"""MLIR types for dtypes, buffers and vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError

Space: TypeAlias = Literal["global", "workgroup", "private"]
GLOBAL: Space = "global"
LDS: Space = "workgroup"
REGISTERS: Space = "private"


def index_type() -> ir.Type:
    return ir.IndexType.get()


def integer_type(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def scalar_type(dtype: DType) -> ir.Type:
    """MLIR's integers have no sign: the ops that use them say how."""
    return ir.Type.parse(dtype.mlir.removeprefix("u"))


def vector_type(length: int, element: ir.Type) -> ir.Type:
    return ir.VectorType.get([length], element)


def element_type(type_: ir.Type) -> ir.Type:
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def with_element(type_: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType.get(type_.shape, element) if isinstance(type_, ir.VectorType) else element


def length_of(type_: ir.Type) -> int:
    """Of a vector or a flat buffer. A scalar has length 1."""
    return type_.shape[0] if isinstance(type_, ir.ShapedType) else 1


def is_in_pairs(type_: ir.Type) -> bool:
    return isinstance(type_, ir.VectorType) and type_.rank == 1 and length_of(type_) % 2 == 0


def is_16_bit_float(type_: ir.Type) -> bool:
    """Or a vector of them."""
    return isinstance(element_type(type_), ir.F16Type | ir.BF16Type)


@functools.lru_cache(maxsize=64)  # Printing a type is slow. Each entry keeps its context alive.
def dtype_of(type_: ir.Type) -> DType:
    """An index counts as i64, the widest that it can be."""
    spelling = str(element_type(type_))
    if (dtype := dtypes.i64 if spelling == "index" else dtypes.from_mlir(spelling)) is None:
        raise UnsupportedError(f"kernels have no element type {spelling}")
    return dtype


def bytes_of(type_: ir.Type) -> int:
    return length_of(type_) * dtype_of(type_).bytes


def memref_type(shape: Sequence[Any], element: ir.Type, space: Space) -> ir.Type:
    """A size that is no `int` is a run-time one."""
    sizes = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in shape]
    return ir.MemRefType.get(sizes, element, memory_space=ir.Attribute.parse(f"#gpu.address_space<{space}>"))


def shape_of(type_: ir.Type) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else size for size in type_.shape)


@functools.lru_cache(maxsize=64)
def space_of(type_: ir.Type) -> Space:
    """A memref that names no space is global."""
    spelling = str(type_.memory_space)
    return LDS if LDS in spelling else REGISTERS if REGISTERS in spelling else GLOBAL
