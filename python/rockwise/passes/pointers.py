"""LLVM's pointers into buffers, for the instructions that take no memref."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, build
from rockwise.ir.types import LDS, dtype_of, integer_type, space_of

_DYNAMIC_INDEX = -(2**31)  # How a getelementptr marks an index that is an operand.


def address_in(buffer: ir.Value, offset: ir.Value | None = None) -> ir.Value:
    is_shared = space_of(buffer.type) == LDS
    pointer = ir.Type.parse(f"!llvm.ptr<{3 if is_shared else 1}>")
    base = build("builtin.unrealized_conversion_cast", pointer, Number(buffer)).value
    if offset is None:
        return base
    index = Number(offset).cast(integer_type(32 if is_shared else KernelFunction.current().index_bits))
    element = integer_type(8 * dtype_of(buffer.type).bytes)
    return llvm.getelementptr(pointer, base, [index.value], [_DYNAMIC_INDEX], element, None)
