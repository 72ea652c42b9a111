"""Tells LLVM that reads of LDS do not depend on the direct-to-LDS loads that are in flight.

Otherwise it waits for all of those ahead of each read, so nothing overlaps. Our passes have already put a wait and a
barrier between each such load and its readers.
"""

from __future__ import annotations

from mlir import ir

from rockwise.ir.structure import walk

_COPIES = ("rocdl.raw.ptr.buffer.load.lds", "rocdl.load.to.lds")
_DOMAIN = '#llvm.alias_scope_domain<id = "rock.lds">'


def separate_reads_from_copies(function: ir.Operation) -> None:
    if not (copies := walk(function, *_COPIES)):
        return
    of_copies, of_reads = (
        ir.Attribute.parse(f'[#llvm.alias_scope<id = "{name}", domain = {_DOMAIN}>]') for name in ("copies", "reads")
    )
    for op in copies:
        op.attributes["alias_scopes"] = of_copies
    for op in walk(function, "llvm.load", "rocdl.ds.read.tr16.b64"):
        if str(op.operands[0].type) == "!llvm.ptr<3>":
            op.attributes["alias_scopes"], op.attributes["noalias_scopes"] = of_reads, of_copies
