"""Finds the work that a kernel would repeat for each element, although it depends only on broadcast operands.

A kernel of its own can do that work once for each value, as for the square root and the division of a batch norm.
"""

from __future__ import annotations

import math
from typing import cast

from rockwise.base.symbolic import example
from rockwise.fusion.arrangement import Cuts
from rockwise.fusion.costs import is_worth_computing_once
from rockwise.graph.groups import Group
from rockwise.graph.indexed_nodes import IndexedNode
from rockwise.graph.op import Kind
from rockwise.graph.primitives import MEMBER, Contraction

_WORK = (Kind.POINTWISE, Kind.GATHER)
_PER_ELEMENT = (Kind.SOURCE, Kind.VIEW, *_WORK)
_GATHER_INSTRUCTIONS = 4  # Its elements cannot share an index or a check, as those of a gathered row do.


def broadcast_work(group: Group) -> Cuts:
    """The last nodes of such work, where storing them costs less."""
    from_memory: set[IndexedNode] = set()  # No reduction or product of this kernel leads to these.
    for each, operands in group.operands.items():
        is_plain = each.node.kind in _PER_ELEMENT and each.node.op is not MEMBER
        if operands is None or (is_plain and from_memory.issuperset(operands)):
            from_memory.add(each)
    cuts: Cuts = {}
    reached = {root for root, _ in group.writes}
    for each, operands in reversed(group.operands.items()):
        if operands is None or each not in reached:
            continue
        is_candidate = each in from_memory and each.node.kind in _WORK and _is_repeated(each, group)
        if is_candidate and is_worth_computing_once(each.node, _work_for(each, group), example(group.length)):
            cuts[each.node] = "it is broadcast, and computing it for each element would cost more"
        else:
            reached.update(operands)
    return cuts


def _is_repeated(each: IndexedNode, group: Group) -> bool:
    """Not if it is the same all along a row of the kernel, since its tile then has one column. A convolution's rows may
    run along any axis."""
    columns = group.sizes[1] if group.sizes else group.anchor.shape[-1] if group.anchor else group.length
    sub_axes = each.indexing[0].sub_axes
    has_rows = not (group.anchor and cast(Contraction, group.anchor.op).writes_any_order)
    if not sub_axes or (has_rows and not sub_axes[-1].stride and example(sub_axes[-1].size) >= example(columns)):
        return False
    return math.prod(example(x.size) for mapping in each.indexing for x in mapping.sub_axes if not x.stride) > 1


def _work_for(root: IndexedNode, group: Group) -> list[float]:
    """The instructions of each node that it takes, but for single numbers, which a thread computes once."""
    pending, seen, found = [root], {root}, []
    while pending:
        if (operands := group.operands[each := pending.pop()]) is not None and example(each.node.size) > 1:
            found.append(_GATHER_INSTRUCTIONS if each.node.kind is Kind.GATHER else each.node.op.instructions)
            pending += (new := [x for x in dict.fromkeys(operands) if x not in seen])
            seen.update(new)
    return found
