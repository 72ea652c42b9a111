"""What rules are written with."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import fail
from rockwise.ir.types import GLOBAL, LDS, REGISTERS, Space, dtype_of, element_type, length_of, shape_of, space_of
from rockwise.ir.views import buffer_of, is_register_tile
from rockwise.layout import expr
from rockwise.layout.maps import Stack, TransformMap, check_stack
from rockwise.targets.archs import PAIR
from rockwise.targets.matrix import MatrixInstruction, instructions

MAX_REGISTERS = 4096  # Elements per thread. Far more than any arch has, but small enough to unroll.
RULES: dict[str, Callable[[RockOp], None]] = {}
_SPACE_NAMES = {GLOBAL: "global memory", LDS: "LDS", REGISTERS: "registers"}


def rule(*names: str) -> Callable[[Callable[[RockOp], None]], Callable[[RockOp], None]]:
    def register(check: Callable[[RockOp], None]) -> Callable[[RockOp], None]:
        RULES.update({f"rock.{name}": check for name in names})
        return check

    return register


def require(op: RockOp, holds: object, message: str) -> None:
    if not holds:
        fail(op.operation, message)


def kernel_of(op: RockOp) -> KernelFunction:
    return KernelFunction.around(op.operation)


def require_feature(op: RockOp, feature: str, what: str) -> None:
    arch = kernel_of(op).arch
    require(op, getattr(arch, feature), f"needs {what}, which {arch} does not have")


def require_pair(op: RockOp) -> None:
    require_feature(op, "tensor_memory_columns", "tensor memory")
    require(op, kernel_of(op).cluster == PAIR, f"is paired, which needs a cluster of {PAIR} blocks")


def require_view(op: RockOp, name: str, *spaces: Space, rank: int | None = None) -> tuple[Any, ...]:
    """A buffer or a view, in one of these spaces. Gives its shape."""
    value = getattr(op, name)
    require(op, not is_register_tile(value), f"takes a buffer or a view for '{name}', not a register tile")
    wanted, found = " or ".join(_SPACE_NAMES[space] for space in spaces), _SPACE_NAMES[space_of(value.type)]
    require(op, space_of(value.type) in spaces, f"needs '{name}' in {wanted}, not in {found}")
    require(op, rank in (None, value.type.rank), f"needs '{name}' of rank {rank}, not {value.type.rank}")
    is_flat = buffer_of(value).type.rank == 1
    require(op, is_flat, f"needs a flat buffer or a view of one for '{name}'; give it a shape with rock.transform")
    return shape_of(value.type)


def require_flat_buffer(op: RockOp, name: str, *spaces: Space) -> None:
    require_view(op, name, *spaces, rank=1)
    producer = getattr(op, name).owner
    is_view = not isinstance(producer, ir.Block) and producer.operation.name == "rock.transform"
    require(op, not is_view, f"takes a buffer for '{name}', not a view of one")


def require_tile(op: RockOp, name: str, *spaces: Space, rank: int | None = None) -> tuple[int, ...]:
    """A register tile, or a static view in one of the other spaces. Gives its shape."""
    value = getattr(op, name)
    if space_of(value.type) == REGISTERS and REGISTERS in spaces:
        require(op, is_register_tile(value), f"needs '{name}' to come from rock.distribute")
        require(op, rank in (None, value.type.rank), f"needs '{name}' of rank {rank}, not {value.type.rank}")
    else:
        require_view(op, name, *spaces, rank=rank)
    require(op, value.type.has_static_shape, f"needs a static shape for '{name}'")
    fits = math.prod(value.type.shape) <= MAX_REGISTERS * kernel_of(op).threads
    require(op, fits, f"has more than {MAX_REGISTERS} elements of '{name}' for each thread")
    return tuple(value.type.shape)


def require_same_element(op: RockOp, *names: str) -> None:
    types = [str(element_type(getattr(op, name).type)) for name in names]
    require(op, len(set(types)) == 1, f"needs one element type for {' and '.join(names)}, not {' and '.join(types)}")


def require_divides(op: RockOp, value: ir.Value, buffer: ir.Value) -> None:
    """For an op that repeats a scalar or a vector over a buffer."""
    require(op, buffer.type.has_static_shape, "needs a buffer of static length")
    require_scalar_or_vector(op, value)
    lengths = length_of(value.type), length_of(buffer.type)
    require(op, lengths[1] % lengths[0] == 0, "has a vector of {} elements, which does not divide {}".format(*lengths))


def require_scalar_or_vector(op: RockOp, value: ir.Value) -> None:
    is_vector = isinstance(value.type, ir.VectorType) and value.type.rank == 1 and not value.type.scalable
    require(op, is_vector or not isinstance(value.type, ir.ShapedType), f"takes a scalar or a vector, not {value.type}")


def require_stack(op: RockOp, stack: Stack, symbols: int) -> None:
    is_stack = isinstance(stack, tuple) and all(isinstance(layer, TransformMap) for layer in stack)
    require(op, is_stack, "takes a stack as an array of #rock.map")
    check_stack(stack)
    for unknown in expr.variables(*(index for layer in stack for index in layer.indices())):
        require(op, int(str(unknown)[1:]) < symbols, f"uses the symbol {unknown}, but has {symbols} symbol operands")


def require_store_method(op: RockOp) -> None:
    if op.method != "set":
        require(op, space_of(op.dest.type) == GLOBAL, f"can store by '{op.method}' only to global memory")
        element, types = str(op.dest.type.element_type), ("f64", "f32", "i32", "i64")
        require(op, element in types, f"can store by '{op.method}' only the types {' '.join(types)}, not {element}")


def require_atomic_method(op: RockOp) -> None:
    dtype = dtype_of(op.dest.type)
    require(op, dtype.bits >= 16 and str(op.dest.type.element_type) != "index", "updates 16, 32 or 64 bits")
    takes_floats = op.method in ("add", "min", "max", "exchange", "compare_and_swap")
    require(op, takes_floats or not dtype.is_float, f"takes only integers for '{op.method}'")
    has_expected = op.expected is not None
    require(op, has_expected == (op.method == "compare_and_swap"), "takes 'expected' exactly if it compares and swaps")


def require_instruction(op: RockOp) -> MatrixInstruction:
    arch = kernel_of(op).arch
    known = instructions(arch)
    examples = " ".join([name for name in known if name.endswith("_f16")][-3:])
    require(op, op.instruction in known, f"names '{op.instruction}', which {arch} lacks; it has such as {examples}")
    instruction = known[op.instruction]
    is_blockwise = op.operation.name == "rock.blockwise_gemm_accel"
    require(op, is_blockwise or not instruction.uses_tensor_memory, f"cannot sum in registers with {instruction.name}")
    scales = (op.a_scale is not None) + (op.b_scale is not None)
    wanted = "both scales" if instruction.scale_type else "no scales"
    require(op, scales == (2 if instruction.scale_type else 0), f"needs {wanted} for {instruction.name}")
    return instruction


def require_operand_types(op: RockOp, instruction: MatrixInstruction) -> None:
    for name, dtype in zip("abc", (instruction.a_type, instruction.b_type, instruction.c_type), strict=True):
        found, wanted = str(element_type(getattr(op, name).type)), dtype.storage.mlir
        require(op, found == wanted, f"needs {wanted} elements in '{name}' for {instruction.name}, not {found}")
