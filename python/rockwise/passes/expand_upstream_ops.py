"""Conveniences of hand-written MLIR, as the few ops that the simulator and the backend know."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, vector
from mlir.passmanager import PassManager

from rockwise.ir.attributes import get_attribute
from rockwise.ir.number import Number, build
from rockwise.ir.source import raising_diagnostics
from rockwise.ir.structure import before, blocks_of, body_of, children, inline_block, walk
from rockwise.ir.types import index_type
from rockwise.passes.base import Pass, replace

_ALIASES = ("memref.subview", "memref.collapse_shape", "memref.expand_shape")
_INDEX_OPS = {
    **{f"index.{name}": f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{f"index.{name}{x}": f"arith.{name}{x}i" for name in ("div", "rem", "min", "max", "shr") for x in "su"},
    "index.casts": "arith.index_cast",
    "index.castu": "arith.index_castui",
}


@dataclass(frozen=True)
class ExpandUpstreamOps(Pass):
    """Inlines calls, folds subviews and reshapes into their accesses, and spells out other shorthands.

    These are `gpu.global_id`, the `index` dialect's arithmetic, and 1-D vector transfers that are in bounds.
    """

    flag = "rock-expand-upstream-ops"
    runs_passes = True

    def run_on_module(self, module: ir.Operation) -> None:
        if not walk(module, "func.call", *_ALIASES, *_EXPANSIONS):  # One walk settles the usual case.
            return
        if walk(module, "func.call"):
            _inline_calls(module)
        if walk(module, *_ALIASES):
            with raising_diagnostics(module.context):
                PassManager.parse("builtin.module(fold-memref-alias-ops,affine-expand-index-ops)").run(module)
        for op in walk(module, *_EXPANSIONS):
            _EXPANSIONS[op.name](op)


def _inline_calls(module: ir.Operation) -> None:
    """The bindings' own inliner does not know the func dialect. Leaves go first, so a recursive call stays."""
    for kernels in walk(module, "gpu.module"):
        functions = walk(kernels, "func.func")
        while leaf := next((x for x in functions if len(blocks_of(x)) == 1 and not walk(x, "func.call")), None):
            name = ir.FlatSymbolRefAttr.get(get_attribute(leaf, "sym_name"))
            for call in walk(kernels, "func.call"):
                if call.attributes["callee"] == name:
                    _inline(call, leaf.clone(ip=False).operation)
            functions.remove(leaf)
            leaf.erase()


def _inline(call: ir.Operation, function: ir.Operation) -> None:
    body = body_of(function)
    for argument, operand in zip(body.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    for result, returned in zip(call.results, children(body)[-1].operands, strict=True):
        result.replace_all_uses_with(returned)
    with before(call):
        inline_block(body)
    call.erase()
    function.erase()


def _global_id(op: ir.Operation) -> None:
    with before(op):
        block, size, thread = (
            build(f"gpu.{name}", index_type(), dimension=op.attributes["dimension"])
            for name in ("block_id", "block_dim", "thread_id")
        )
        result = block * size + thread
    replace(op, result)


def _index_arithmetic(op: ir.Operation) -> None:
    with before(op):
        result = build(_INDEX_OPS[op.name], op.results[0].type, *map(Number, op.operands))
    replace(op, result)


def _index_constant(op: ir.Operation) -> None:
    with before(op):
        result = build("arith.constant", index_type(), value=op.attributes["value"])
    replace(op, result)


def _index_comparison(op: ir.Operation) -> None:
    name = str(op.attributes["pred"]).split()[-1].rstrip(">")
    with before(op):
        result = Number(arith.cmpi(arith.CmpIPredicate[name], *op.operands))
    replace(op, result)


def _transfer(op: ir.Operation) -> None:
    transfer, is_read = op.opview, op.name == "vector.transfer_read"
    type_ = (transfer.result if is_read else transfer.valueToStore).type
    buffer = transfer.base.type
    if type_.rank != 1 or transfer.mask is not None or not transfer.in_bounds[0].value:
        return
    along_last = transfer.permutation_map.value == ir.AffineMap.get_minor_identity(max(buffer.rank, 1), 1)
    if along_last and isinstance(buffer, ir.MemRefType) and isinstance(buffer.layout, ir.AffineMapAttr):
        with before(op):
            if is_read:
                transfer.result.replace_all_uses_with(vector.load(type_, transfer.base, transfer.indices))
            else:
                vector.store(transfer.valueToStore, transfer.base, transfer.indices)
        op.erase()


_EXPANSIONS = {
    "gpu.global_id": _global_id,
    "index.constant": _index_constant,
    "index.cmp": _index_comparison,
    "vector.transfer_read": _transfer,
    "vector.transfer_write": _transfer,
    **dict.fromkeys(_INDEX_OPS, _index_arithmetic),
}
