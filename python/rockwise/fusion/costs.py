"""What the partitioner weighs. Costs are in seconds on a large GPU; only their ratios matter, so they serve any."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from rockwise.base.symbolic import example
from rockwise.graph.graph import Node
from rockwise.graph.groups import Group
from rockwise.graph.nodes import under_views
from rockwise.graph.op import Kind
from rockwise.graph.operands import strides_in_memory
from rockwise.graph.primitives import INPUT, MEMBER
from rockwise.layout.strided import StridedMap, SubAxis, compose

LAUNCH_SECONDS = 2e-6
BYTE_SECONDS = 1 / 3e12
# The matrix cores idle during an epilogue, whose first few instructions hide behind its stores. A kernel that is bound
# by memory hides them all.
_HIDDEN_INSTRUCTIONS, _INSTRUCTION_SECONDS = 12, 1 / 1.3e13
_PRODUCT_SECONDS = {1: 1 / 7e14, 2: 1 / 3.5e14, 4: 1 / 2.5e13}  # By the bytes of an operand's element.
_MORE_BYTES = 1.25  # So that a bias or a row's statistics do not tip the balance.
_MANY_INSTRUCTIONS = 12
_SLOW_INSTRUCTIONS = 4  # From here on an op is a division or a math function, which loads do not hide.
_LONGEST_HELD_ROW, _LONGEST_HELD_COLUMN = 1 << 17, 64


def bytes_of(node: Node) -> int:
    return example(node.size) * node.storage_dtype.bytes


def matmul_seconds(matmul: Node) -> float:
    """Of its arithmetic alone."""
    a = matmul.inputs[0]
    return example(matmul.size) * example(a.shape[2]) * _PRODUCT_SECONDS[min(a.dtype.bytes, 4)]


def epilogue_seconds(instructions: float, elements: int) -> float:
    return max(instructions - _HIDDEN_INSTRUCTIONS, 0) * elements * _INSTRUCTION_SECONDS


def seconds_of(group: Group) -> float:
    """Of a kernel that is bound by memory."""
    length = example(group.length)

    def moved(nodes: Iterable[Node]) -> int:
        return sum(min(bytes_of(node), length * node.storage_dtype.bytes) for node in nodes)

    reads, writes = moved(each.node for each in group.loads), moved(root.node for root, _ in group.writes)
    return LAUNCH_SECONDS + BYTE_SECONDS * (reads * (1 + _reads_twice(group)) + writes)


def _reads_twice(group: Group) -> bool:
    """Registers hold only a row that is short, or is contiguous. Any other is read again to write its elements."""
    loads = [each for each in group.loads if each.indexing]
    if group.sizes is None or group.scan or not loads or not _needs_rows_again(group):
        return False
    node, indexing = max(loads, key=lambda each: bytes_of(each.node))
    offsets = compose(indexing, StridedMap.flat(map(SubAxis, node.shape, strides_in_memory(node))))[0].sub_axes
    is_contiguous = not offsets or abs(example(offsets[-1].stride)) <= 1
    return example(group.sizes[1]) > (_LONGEST_HELD_ROW if is_contiguous else _LONGEST_HELD_COLUMN)


def _needs_rows_again(group: Group) -> bool:
    """Whether it writes elements, and those or a further reduction have to wait for a reduction.

    Slow math counts as such too. It needs the many blocks of a pointwise kernel to hide its loads.
    """
    is_slow = any(x.node.op.instructions >= _SLOW_INSTRUCTIONS for x in group.operands if x.node.kind is Kind.POINTWISE)
    elements = (root for root, _ in group.writes if root.node.size == group.length)
    return any(is_slow or group.has_chained_reductions or root in group.after_reductions for root in elements)


def is_worth_storing(node: Node, stored: Container[Node]) -> bool:
    """For a node that several kernels need: whether computing it in each would read more bytes, or take long."""
    size, sources = example(node.size), {x for x, _ in map(under_views, node.inputs) if x.kind is not Kind.SOURCE}
    if node.op is MEMBER:
        return True
    if len(sources) == 1 and all(x.size == node.size and bytes_of(x) < bytes_of(node) for x in sources):
        return False  # It would be cheaper to store that.
    read, instructions = 0.0, 0.0
    for each, is_loaded in _inlined_with(node, stored):
        if each.op is MEMBER and not is_loaded and example(each.size) >= size:
            return True
        if is_loaded or each.op is MEMBER:
            read += min(example(each.size), size) * each.storage_dtype.bytes
        elif each.shape:
            instructions += each.op.instructions
        if size > 1 and (read > _MORE_BYTES * bytes_of(node) or instructions >= _MANY_INSTRUCTIONS):
            return True
    return False


def is_worth_computing_once(node: Node, instructions: Sequence[float], uses: int) -> bool:
    """For a node that one kernel broadcasts to so many elements, and the ops that it takes."""
    if max(instructions, default=0) < _SLOW_INSTRUCTIONS:
        return False
    saved = sum(instructions) * (uses - example(node.size)) * _INSTRUCTION_SECONDS
    return saved > LAUNCH_SECONDS + 2 * bytes_of(node) * BYTE_SECONDS


def _inlined_with(root: Node, stored: Container[Node]) -> Iterable[tuple[Node, bool]]:
    """The nodes below the root, down to reductions and memory. Each comes with whether it is read from memory."""
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        yield node, (is_loaded := node.op is INPUT or node in stored)
        if not is_loaded and node.op is not MEMBER and node.kind not in (Kind.CONTRACTION, Kind.SOURCE):
            pending += (new := [each for each in dict.fromkeys(node.inputs) if each not in seen])
            seen.update(new)
