"""MLIR contexts that know the rock dialect."""

from __future__ import annotations

from importlib import resources

from mlir import ir
from mlir.dialects import irdl


def dialect_source() -> str:
    return resources.files(__package__).joinpath("rock.irdl.mlir").read_text(encoding="utf-8")


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # Python passes hold the GIL anyway, and a thread pool breaks fork.
    with context, ir.Location.unknown():
        irdl.load_dialects(ir.Module.parse(dialect_source()))
    return context
