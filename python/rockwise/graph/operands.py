"""Where a node's elements lie in memory. A GEMM or an opaque kernel reads its operands from there, by strides."""

from __future__ import annotations

from collections.abc import Sequence

from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.op import Kind
from rockwise.graph.opaque import RESULT
from rockwise.graph.primitives import COPY, INPUT, MEMBER, OVERWRITE, PAD, PartialUpdate
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.runtime.memory import row_major_strides


def strides_in_memory(node: Node) -> tuple[Size, ...]:
    """Those that it has, or would have if it were stored."""
    while node.op is OVERWRITE or isinstance(node.op, PartialUpdate):
        node = node.inputs[0]
    if node.op is RESULT:
        given = node.inputs[0].attrs.results[node.attrs].strides
    else:
        given = node.attrs.strides if node.op is INPUT else node.strides
    return row_major_strides(node.shape) if given is None else given


def asked_strides(node: Node) -> tuple[Size, ...] | None:
    """Such as channels last, for a result of a convolution or of pooling. Pointwise work keeps them."""
    seen, pending = {node}, [node]
    while pending:
        if (each := pending.pop()).strides:
            return each.strides
        if each.kind is Kind.POINTWISE and each.op not in (COPY, MEMBER):
            pending += (new := [x for x in reversed(each.inputs) if x not in seen and x.shape == node.shape])
            seen.update(new)
    return None


def strides_and_offset(node: Node) -> tuple[tuple[Size, ...], Size] | None:
    """Within the memory of the first node below it that is no view. None if no strides describe it."""
    source, views = nodes.under_views(node)
    return strides_of_view(node.shape, [view.attrs for view in views], source.shape, strides_in_memory(source))


def strides_of_view(
    shape: tuple[Size, ...], maps: Sequence[StridedMap], source_shape: Sequence[Size], source_strides: Sequence[Size]
) -> tuple[tuple[Size, ...], Size] | None:
    """With the offset. The maps come top first."""
    axes = StridedMap.of([axis] for axis in map(SubAxis, shape, row_major_strides(shape)))
    whole, *rest = compose((axes,), *maps, StridedMap.flat(map(SubAxis, source_shape, source_strides)))
    if rest or any(len(sub_axes) > 1 for sub_axes in whole.axes):
        return None
    return tuple(sub_axes[0].stride if sub_axes else 0 for sub_axes in whole.axes), whole.offset


def is_stored_as_read(operand: Node) -> bool:
    """Whether a kernel computes it that can store it in the order in which a contraction reads it."""
    source = nodes.under_views(operand)[0]
    return source.op is PAD or (
        source.kind in (Kind.POINTWISE, Kind.GATHER, Kind.CONTRACTION) and source.op is not COPY
    )


def as_operand(node: Node) -> Node:
    """The same views, on a node that is rounded to its dtype, as it will be in memory."""
    source, views = nodes.under_views(node)
    return nodes.with_views(nodes.cast(source, source.dtype), views)
