"""MLIR contexts that know the rock dialect."""

from __future__ import annotations

import sys
import types
from importlib import resources

from mlir import ir
from mlir.dialects import irdl

# For each op that they wrap, the bindings search the disk for a Python module of its dialect, until they find one.
sys.modules.setdefault("mlir.dialects.rock", types.ModuleType("mlir.dialects.rock"))


def dialect_source() -> str:
    return resources.files(__package__).joinpath("rock.irdl.mlir").read_text(encoding="utf-8")


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # Python passes hold the GIL anyway, and a thread pool breaks fork.
    with context, ir.Location.unknown():
        irdl.load_dialects(ir.Module.parse(dialect_source()))
    return context
