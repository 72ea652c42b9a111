"""When a matmul computes an operand inside its own kernel, as it loads it, and not in a kernel before.

A prologue runs again for each tile of the other operand, and its loads are not pipelined. So it pays beside few rows,
where storing the operand would move most of the bytes, as it does for weights that are dequantised.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rockwise.base.symbolic import ceil_div, example
from rockwise.fusion.costs import BYTE_SECONDS, LAUNCH_SECONDS, bytes_of, matmul_seconds
from rockwise.graph.graph import Node
from rockwise.graph.groups import Group, Prologue
from rockwise.graph.nodes import under_views
from rockwise.graph.op import Kind
from rockwise.graph.primitives import COPY, MEMBER, PAD, VIEW
from rockwise.kernels.gemm.prologues import MOST_OTHER_LINES
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.ops.matmul import MATMUL
from rockwise.runtime.memory import row_major_strides

_INSTRUCTION_SECONDS, _LOAD_INSTRUCTIONS = 1 / 2e13, 3
_UNPIPELINED = 2.5  # How many times longer its products take. It is a guess.
# Smaller operands stay in the L2 cache between two kernels. They gain only if their sources are much smaller still.
_LEAST_BYTES, _LEAST_EXPANSION = 8 << 20, 1.5


def candidates(matmul: Node, users: Mapping[Node, Sequence[Node]]) -> list[int]:
    """The positions of its operands that are computed for it alone, the larger first."""
    positions = [x for x in (1, 0) if matmul.op is MATMUL and _is_only_for(matmul, x, users)]
    return sorted(positions, key=lambda x: -example(matmul.inputs[x].size))


def _is_only_for(matmul: Node, position: int, users: Mapping[Node, Sequence[Node]]) -> bool:
    (source, views), other = under_views(matmul.inputs[position]), under_views(matmul.inputs[1 - position])[0]
    is_computed = source.op is PAD or (source.kind in (Kind.POINTWISE, Kind.GATHER) and source.op not in (COPY, MEMBER))
    is_beside_few = ceil_div(example(matmul.shape[2 - position]), MOST_OTHER_LINES) <= 4
    return is_computed and is_beside_few and source is not other and all(len(users[x]) == 1 for x in (source, *views))


def prologue_of(matmul: Node, position: int, group: Group) -> Prologue | None:
    """If that costs less than running the group, which stores the operand, as a kernel of its own."""
    operand, (source, views) = matmul.inputs[position], under_views(matmul.inputs[position])
    axes = StridedMap.of([x] for x in map(SubAxis, operand.shape, row_major_strides(operand.shape)))
    arrangement, *rest = compose((axes,), *(view.attrs for view in views))
    if group.sizes is not None or rest or not arrangement.is_permutation_of(source.size):
        return None
    stored, elements = bytes_of(source), example(source.size)
    read = sum(min(bytes_of(x), elements * x.storage_dtype.bytes) for x in {each.node for each in group.loads})
    if not read or (stored < _LEAST_BYTES and stored < _LEAST_EXPANSION * read):
        return None
    computed = [x.node for x, below in group.operands.items() if below is not None and x.node.op is not VIEW]
    instructions = _LOAD_INSTRUCTIONS + sum(x.op.instructions for x in computed if x.shape)
    computing, multiplying = elements * instructions * _INSTRUCTION_SECONDS, matmul_seconds(matmul)
    apart = LAUNCH_SECONDS + max(computing, (read + stored) * BYTE_SECONDS) + max(multiplying, stored * BYTE_SECONDS)
    repeats = ceil_div(example(matmul.shape[2 - position]), MOST_OTHER_LINES)
    inside = max(repeats * computing + _UNPIPELINED * multiplying, read * BYTE_SECONDS)
    return Prologue(position, group, arrangement) if inside < apart else None
