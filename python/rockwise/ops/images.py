"""What pooling and interpolation share: their operands, an argument for each spatial axis, and their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, example
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.op import Kind
from rockwise.graph.operands import strides_and_offset
from rockwise.graph.primitives import CAST, CONVERT, INPUT
from rockwise.graph.scalars import as_integers
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of
from rockwise.runtime.memory import row_major_strides


def checked_images(x: Any, rank: int, name: str, *, needs_floats: bool = True) -> Tensor:
    """With `rank` spatial axes, after the channels and perhaps a batch."""
    node = node_of(x)
    if len(node.shape) not in (rank + 1, rank + 2):
        raise ArgumentError(f"{name} takes an array with {rank + 1} or {rank + 2} axes, not the shape {node.shape}")
    if not all(node.shape[-rank - 1 :]):
        raise ArgumentError(f"only the batch of {name} may be empty, unlike in the shape {node.shape}")
    if node.dtype is dtypes.bool_ or (needs_floats and not node.dtype.is_float):
        raise ArgumentError(f"{name} takes {'floats' if needs_floats else 'numbers'}, not {node.dtype}")
    return Tensor(node)


def for_each_axis(value: Any, rank: int, name: str, least: int) -> tuple[Size, ...]:
    """One integer serves all of them."""
    values = as_integers(value, name)
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} must be one integer, or one for each of the {rank} spatial axes, not {values}")
    if any(each < least for each in values):
        raise ArgumentError(f"{name} must be at least {least}, not {values}")
    return values * (rank // len(values))


def laid_out_as(result: Tensor, x: Tensor, rank: int, dtype: dtypes.DType | None = None) -> Tensor:
    """In the dtype of `x`, and with its channels last if `x` has them last."""
    dtype = dtype or x.dtype
    if not (x.ndim == rank + 2 and result.size and _has_channels_last(x.node)):
        return Tensor(nodes.convert(result.node, dtype))
    batch, channels, *sizes = result.shape
    of_batch, *others, _ = row_major_strides((batch, *sizes, channels))
    is_exact = result.dtype is dtype and result.node.is_rounded
    node = nodes.add(CAST if is_exact else CONVERT, [result.node], result.shape, dtype, "channels last")
    node.strides = of_batch, 1, *others
    return Tensor(node)


def _has_channels_last(node: Node) -> bool:
    """What is computed counts as lying in the order of its first whole operand."""
    while (source := nodes.under_views(node)[0]).kind is Kind.POINTWISE and source.strides is None:
        whole = [x for x in source.inputs if nodes.under_views(x)[0].size == source.size]
        if not whole:
            return False
        node = nodes.with_views(whole[0], nodes.under_views(node)[1])
    found = strides_and_offset(node) if source.op is INPUT or source.strides else None
    return found is not None and _is_fastest(found[0][1], found[0][2:])


def _is_fastest(stride: Size, others: Sequence[Size]) -> bool:
    steps = [abs(example(x)) for x in others if example(x)]
    return bool(steps) and 0 < abs(example(stride)) < min(steps)
