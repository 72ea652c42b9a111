"""Checks all that the lowerings rely on, beyond the operand kinds that MLIR checks from the definition."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mlir import ir

from rockwise.abi.build import STAGES
from rockwise.base.errors import ArgumentError, CompileError, Diagnostic, UnsupportedError
from rockwise.ir.attributes import from_attribute, get_attribute
from rockwise.ir.dialect import SEGMENTS, RockOp, definitions
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.rules import blockwise, instructions, tensor_memory, threadwise, views  # noqa: F401  (They register.)
from rockwise.ir.rules.checks import RULES, require
from rockwise.ir.rules.growth import check_growth, check_op_count
from rockwise.ir.rules.module import check_kernel, check_module
from rockwise.ir.rules.upstream import check_upstream_ops
from rockwise.ir.structure import ancestors, blocks_of, children, diagnostic, fail, owner_of, walk
from rockwise.ir.types import dtype_of
from rockwise.layout.transforms import LayoutError


def verify_module(module: ir.Module) -> None:
    """Raises a `CompileError` with a diagnostic for each op that is at fault."""
    root = module.operation
    with module.context, root.location:
        with blaming(root):
            check_op_count(root)
            check_module(root)
        for kernel in KernelFunction.all_in(root):
            with blaming(kernel.op):
                check_kernel(kernel)
            check_upstream_ops(kernel)
        stage = STAGES.index(get_attribute(root, "rock.stage", STAGES[0]))
        found: list[Diagnostic] = []
        faulty: set[ir.Operation] = set()
        for op in walk(root, *definitions(), inner_first=True):
            # A rule may take its operands' producers, and the ops in its regions, to be sound.
            if faulty and any(x in faulty for x in [*map(owner_of, op.operands), *walk(op)]):
                faulty.add(op)
                continue
            try:
                with blaming(op):
                    _verify_op(RockOp(op), stage)
            except CompileError as error:
                found += error._diagnostics
                faulty.add(op)
        if found:
            raise CompileError(*found)
        with blaming(root):
            check_growth(root)


@contextlib.contextmanager
def blaming(op: ir.Operation) -> Iterator[None]:
    """Gives errors from the layers that know no IR the location of `op`."""
    location, name = op.location, op.name
    try:
        yield
    except (LayoutError, ArgumentError, UnsupportedError) as error:
        raise CompileError(diagnostic(location, f"'{name}' op is invalid: {error}")) from None
    except RecursionError:
        raise CompileError(diagnostic(location, f"'{name}' op depends on too long a chain of ops")) from None


def _verify_op(op: RockOp, stage: int) -> None:
    operation, definition = op.operation, op.definition
    require(op, STAGES.index(definition.stage) >= stage, f"cannot appear after the {definition.stage} stage")
    kernel = KernelFunction.around(operation)
    is_structured = all(len(region.blocks) <= 1 for outer in list(ancestors(operation))[1:] for region in outer.regions)
    require(op, is_structured, "cannot be in a region of several blocks; use scf for control flow")
    _verify_attributes(op)
    for value in [*operation.operands, *operation.results]:
        if isinstance(value.type, ir.MemRefType):
            dtype_of(value.type)
            is_plain = "strided" not in str(value.type) and "affine_map" not in str(value.type)
            require(op, is_plain, f"takes no memref with a layout, such as {value.type}; use rock.transform")
            space = str(value.type.memory_space)
            require(op, space == "None" or space.startswith("#gpu."), f"knows no memory space {space}")
            has_axes = value.type.rank or operation.name == "rock.transform"  # A 0-d array is a view with none.
            require(op, 0 not in value.type.shape and has_axes, f"takes no memref without a length: {value.type}")
    if operation.name in ("rock.transform", "rock.distribute"):
        for use in op.result.uses:
            if not use.owner.operation.name.startswith("rock."):
                fail(use.owner.operation, f"cannot take the result of '{operation.name}', which only rock ops can")
    for block in blocks_of(operation):
        last = children(block)[-1]
        yields = len(last.operands) and operation.name != "rock.blockwise_broadcast_reduce"
        require(op, last.name == "gpu.yield" and not yields, "needs its region to end in gpu.yield")
    if definition.stage == "blockwise" and not definition.is_pure:
        blockwise.require_convergence(op)
        require(op, kernel.block[1:] == (1, 1), "needs a one-dimensional block")
    RULES[operation.name](op)


def _verify_attributes(op: RockOp) -> None:
    definition, attributes = op.definition, op.operation.attributes
    for item in (attributes[position] for position in range(len(attributes))):
        name, value = item.name, from_attribute(item.attr)
        if name in definition.choices:
            choices = definition.choices[name]
            require(op, value in choices, f"has {name} = {item.attr}, but it may be {', '.join(choices)}")
        elif name in definition.defaults:
            kind = type(definition.defaults[name])
            fits = type(value) is kind or (kind is float and type(value) is int)
            require(op, fits, f"has {name} = {item.attr}, but it must be of the kind {kind.__name__}")
        elif str(item.attr).startswith("array<") and name in definition.required:
            require(op, isinstance(value, tuple), f"needs an array of i64 for '{name}'")
        elif name != SEGMENTS:
            known = ", ".join([*definition.required, *definition.defaults]) or "none"
            require(op, name in definition.required, f"has the unknown attribute '{name}'; its attributes are {known}")
            is_odd = isinstance(item.attr, ir.IntegerAttr | ir.BoolAttr) and type(value) is not int
            require(op, not is_odd, f"needs an integer of 2 to 64 bits for '{name}'")
