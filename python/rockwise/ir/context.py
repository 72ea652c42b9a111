"""MLIR contexts that know the rock dialect."""

from __future__ import annotations

import sys
import types
from importlib import resources

from mlir import ir
from mlir.dialects import irdl

# For each op that they wrap, the bindings search the disk for a Python module of its dialect, until they find one.
sys.modules.setdefault("mlir.dialects.rock", types.ModuleType("mlir.dialects.rock"))

# The dialects whose ops Python builds. The parser and upstream's passes load any others that they need.
_BUILT = ("affine", "amdgpu", "arith", "cf", "gpu", "llvm", "math", "memref", "nvvm", "rocdl", "scf", "ub", "vector")


def dialect_source() -> str:
    return resources.files(__package__).joinpath("rock.irdl.mlir").read_text(encoding="utf-8")


def plain_context(*dialects: str) -> ir.Context:
    """One without rock. Loading all of upstream's dialects takes 10 ms, and slows every canonicalisation."""
    context = ir.Context(load_on_create_dialects=dialects)
    context.enable_multithreading(False)  # Python passes hold the GIL anyway, and a thread pool breaks fork.
    return context


def new_context() -> ir.Context:
    context = plain_context(*_BUILT)
    with context, ir.Location.unknown():
        irdl.load_dialects(ir.Module.parse(dialect_source()))
    return context
