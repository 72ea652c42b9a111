"""When two matmuls of one left operand become one kernel, with one epilogue over both results, as for SwiGLU."""

from __future__ import annotations

from rockwise.base.matmul_rules import layouts_of
from rockwise.base.symbolic import divides, example
from rockwise.fusion.costs import BYTE_SECONDS, LAUNCH_SECONDS, bytes_of, matmul_seconds
from rockwise.graph.graph import Node
from rockwise.graph.groups import Group
from rockwise.graph.indexed_nodes import IndexedNode
from rockwise.graph.operands import strides_and_offset
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.matmul import MATMUL
from rockwise.targets.archs import Arch

# Two accumulators read the left tile from LDS twice, where one that is twice as wide reads it once. The GEMM's model
# puts that at the first share for the widest tiles. Products that share no epilogue have narrower ones.
_SLOWDOWN, _SLOWDOWN_OF_NARROW_TILES = 0.025, 0.1


def can_pair(first: Group, second: Group, arch: Arch) -> bool:
    """The warp that issues tcgen05 serves only one accumulator."""
    left, right = first.anchor, second.anchor
    if (
        left is None
        or right is None
        or arch.tensor_memory_columns
        or any(x.sibling or x.prologue for x in (first, second))
    ):
        return False
    if not (left.op is right.op is MATMUL and left.inputs[0] is right.inputs[0] and left.shape == right.shape):
        return False
    layouts = [_aligned_layout(x.inputs) for x in (left, right)]
    return left.inputs[0].dtype.bits == 16 and layouts[0] is not None and layouts[0] == layouts[1]


def is_worth_pairing(first: Group, second: Group, pair: Group) -> bool:
    """False also if the pair's epilogue would need a result elsewhere than at its own place."""
    assert first.anchor is not None
    if any(each != IndexedNode.whole(each.node) for each in pair.operands if each.node in pair.matmuls):
        return False
    handed_on = first.written & second.needs
    saved = LAUNCH_SECONDS + BYTE_SECONDS * sum(bytes_of(x) * (1 + (x not in pair.written)) for x in handed_on)
    return saved > 2 * matmul_seconds(first.anchor) * (_SLOWDOWN if handed_on else _SLOWDOWN_OF_NARROW_TILES)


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
