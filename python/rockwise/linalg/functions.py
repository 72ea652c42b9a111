"""Finds the function to import."""

from __future__ import annotations

from mlir import ir

from rockwise.ir.attributes import get_attribute
from rockwise.ir.structure import blocks_of, fail, walk


def holds_tensor_function(module: ir.Operation) -> bool:
    """Whether it is for this importer, and not a kernel for the passes."""
    return not walk(module, "gpu.func") and any(map(_has_tensors, walk(module, "func.func")))


def _has_tensors(function: ir.Operation) -> bool:
    type_ = function.attributes["function_type"].value
    return any(isinstance(x, ir.RankedTensorType | ir.UnrankedTensorType) for x in (*type_.inputs, *type_.results))


def entry_function(module: ir.Operation) -> ir.Operation:
    functions = [x for x in walk(module, "func.func") if blocks_of(x)]
    public = [x for x in functions if get_attribute(x, "sym_visibility", "public") == "public"] or functions
    if not public:
        fail(module, "holds no func.func with a body")
    if len(public) > 1:
        fail(public[1], "is a second entry point; a kernel is made of one function, so make the others private")
    (function,) = public
    if len(blocks_of(function)) > 1:
        fail(function, "cannot be imported: it has branches")
    if not function.attributes["function_type"].value.results:
        fail(function, "cannot be imported: it must return its results, as tensors")
    return function
