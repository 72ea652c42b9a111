"""When matmuls of one left operand become one kernel.

A pair has one epilogue over both results, as for SwiGLU. Matmuls that lie side by side each keep their own, and may
differ in width, as the queries, keys and values of attention do.
"""

from __future__ import annotations

from rockwise.base.matmul_rules import layouts_of
from rockwise.base.symbolic import divides, example
from rockwise.fusion.arrangement import MOST_ACCESSES, count_accesses
from rockwise.fusion.costs import BYTE_SECONDS, LAUNCH_SECONDS, bytes_of, matmul_seconds
from rockwise.graph.graph import Node
from rockwise.graph.groups import Group
from rockwise.graph.indexed_nodes import IndexedNode
from rockwise.graph.operands import strides_and_offset
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.matmul import MATMUL
from rockwise.targets.archs import Arch

# Two accumulators read the left tile from LDS twice, where one that is twice as wide reads it once. The GEMM's model
# puts that at this share for the widest tiles.
_SLOWDOWN = 0.025
# Side by side, products of any size save about a launch. Less than this share of their time is not worth a new kernel.
_LEAST_SHARE, _MOST_SIDE_BY_SIDE = 0.025, 4


def can_share_a_launch(first: Group, second: Group, arch: Arch) -> bool:
    """The warp that issues tcgen05 serves only one accumulator, in one loop."""
    left, right = first.anchor, second.anchor
    if (
        left is None
        or right is None
        or arch.tensor_memory_columns
        or any(x.sibling or x.prologue for x in (first, second))
    ):
        return False
    if not (left.op is right.op is MATMUL and left.inputs[0] is right.inputs[0]):
        return False
    layouts = [_aligned_layout(x.inputs) for x in (left, right)]
    return left.inputs[0].dtype.bits == 16 and layouts[0] is not None and layouts[0] == layouts[1]


def can_pair(first: Group, second: Group) -> bool:
    return [x.shape for x in first.matmuls] == [x.shape for x in second.matmuls]


def is_worth_pairing(first: Group, second: Group, pair: Group) -> bool:
    """False also if the pair's epilogue would need a result elsewhere than at its own place."""
    assert first.anchor is not None
    if any(each != IndexedNode.whole(each.node) for each in pair.operands if each.node in pair.matmuls):
        return False
    handed_on = first.written & second.needs
    saved = LAUNCH_SECONDS + BYTE_SECONDS * sum(bytes_of(x) * (1 + (x not in pair.written)) for x in handed_on)
    return saved > 2 * matmul_seconds(first.anchor) * _SLOWDOWN


def side_by_side(first: Group, second: Group) -> Group | None:
    """The group of both, which must not depend on each other, if that costs less."""
    groups = (*(first.side_by_side or [first]), second)
    accesses = sum(count_accesses(x.operands) + len(x.writes) for x in groups)
    saved = LAUNCH_SECONDS - BYTE_SECONDS * sum(map(_further_tile_bytes, groups))
    least = _LEAST_SHARE * sum(map(matmul_seconds, first.matmuls + second.matmuls))
    if len(groups) > _MOST_SIDE_BY_SIDE or accesses > MOST_ACCESSES or saved < least:
        return None
    length, writes = first.length + second.length, first.writes + second.writes
    return Group(None, length, writes, first.operands | second.operands, first.anchor, side_by_side=groups)


def _further_tile_bytes(group: Group) -> int:
    """What an epilogue moves in whole tiles, beyond one result. Beside other products, LDS has no room to stage it."""
    moved = [*(each.node for each in group.loads if each.indexing), *(store.value for _, store in group.writes[1:])]
    return sum(bytes_of(node) for node in moved if example(node.size) == example(group.length))


def _aligned_layout(operands: tuple[Node, ...]) -> tuple[str, str] | None:
    """Only the plain GEMM repacks operands that are not made of whole vectors."""
    vector, found = CHUNK_BYTES // operands[0].dtype.bytes, []
    for operand in operands:
        strides, offset = strides_and_offset(operand) or ((), 0)
        numbers = [size if stride == 1 else stride for size, stride in zip(operand.shape, strides, strict=False)]
        if 1 not in strides[1:] or not all(divides(vector, x) and example(x) >= 0 for x in (*numbers, offset)):
            return None
        found.append(strides)
    return layouts_of(*found)
