"""Rules for buffers and views."""

from __future__ import annotations

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.effects import accesses
from rockwise.ir.rules.checks import (
    MAX_REGISTERS,
    kernel_of,
    require,
    require_flat_buffer,
    require_stack,
    require_view,
    rule,
)
from rockwise.ir.structure import fail, users
from rockwise.ir.types import GLOBAL, LDS, REGISTERS, bytes_of, shape_of, space_of
from rockwise.ir.views import View, alignment_of
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import check_stack, lower_shape, upper_shape
from rockwise.layout.transforms import product

MAX_RANK = 16
_PASSING_ON = ("scf.", "cf.", "affine.yield", "func.")


@rule("alloc")
def _alloc(op: RockOp) -> None:
    type_, arch = op.result.type, kernel_of(op).arch
    require(op, space_of(type_) != GLOBAL, "allocates only LDS or registers")
    is_flat = type_.rank == 1 and type_.has_static_shape and type_.shape[0] > 0
    require(op, is_flat, "allocates only a flat buffer of static, positive length")
    for user in users(op.result):  # Barriers and lifetimes follow a buffer only through views.
        makes_memref = any(isinstance(result.type, ir.MemRefType) for result in user.results)
        if not user.name.startswith("rock.") and (makes_memref or user.name.startswith(_PASSING_ON)):
            fail(user, "cannot make an alias of a rock.alloc; use rock.transform")
    size = bytes_of(type_)
    if space_of(type_) == REGISTERS:
        require(op, type_.shape[0] <= MAX_REGISTERS, f"has {type_.shape[0]} registers; the limit is {MAX_REGISTERS}")
        return
    require(op, str(type_.element_type) != "i1", "cannot hold i1 in LDS; widen it to i8")
    end = max(op.offset, 0) + size
    require(op, end <= arch.shared_bytes, f"needs {end} bytes of LDS, but {arch} has {arch.shared_bytes}")
    alignment = alignment_of(op.result)
    require(op, op.offset < 0 or op.offset % alignment == 0, f"needs an offset that is a multiple of {alignment}")


@rule("iota_buffer")
def _iota_buffer(op: RockOp) -> None:
    type_ = op.result.type
    is_endless = shape_of(type_) == (None,) and space_of(type_) == GLOBAL
    require(op, is_endless and str(type_.element_type) in ("i32", "i64"), "is a global memref<?xi32> or memref<?xi64>")
    for access in accesses(kernel_of(op).op):
        is_plain_load = access.op.name in ("rock.threadwise_read_into", "rock.global_load") or (
            access.op.name == "rock.blockwise_load_tile" and space_of(RockOp(access.op).dest.type) == REGISTERS
        )
        require(op, access.buffer != op.result or is_plain_load, "can only be loaded into registers")


@rule("transform")
def _transform(op: RockOp) -> None:
    require_view(op, "source", GLOBAL, LDS, REGISTERS)
    result = op.result.type
    require_stack(op, op.maps, len(op.symbols))
    require(op, max(len(layer.upper) for layer in op.maps) <= MAX_RANK, f"has a map of over {MAX_RANK} dimensions")
    for side, sizes, type_ in (
        ("lower", lower_shape(op.maps), op.source.type),
        ("upper", upper_shape(op.maps), result),
    ):
        static = tuple(size if isinstance(size, int) else None for size in sizes)
        require(op, static == shape_of(type_), f"has the {side} shape {list(sizes)}, which does not match {type_}")
    keeps = result.element_type == op.source.type.element_type and space_of(result) == space_of(op.source.type)
    require(op, keeps, "must keep its source's element type and address space")
    check_stack(View.of(op.result).stack)  # Run-time sizes must agree too.


@rule("distribute")
def _distribute(op: RockOp) -> None:
    require_flat_buffer(op, "registers", REGISTERS)
    require_stack(op, op.maps, 0)
    wanted = kernel_of(op).threads, *shape_of(op.registers.type)
    found, result = upper_shape(op.maps), op.result.type
    require(op, found == wanted, f"needs maps from (thread, register) = {wanted}, not from {found}")
    distribution = Distribution(op.maps)
    is_static = None not in distribution.shape
    require(op, is_static and distribution.shape == shape_of(result), f"has maps to {distribution.shape}, not {result}")
    keeps = result.element_type == op.registers.type.element_type and space_of(result) == REGISTERS
    require(op, keeps, "must keep its registers' element type and address space")
    covers = product(distribution.shape) <= product(wanted) and distribution.covers_tile_once()
    require(op, covers, "must give each element one owner; only AddDim and Broadcast may make copies")
