"""Losses."""

from __future__ import annotations

from typing import Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.graph import nodes
from rockwise.graph.graph import working_dtype
from rockwise.graph.lookups import with_length
from rockwise.graph.primitives import Bounds
from rockwise.graph.tensor import Tensor
from rockwise.ops import indexing, pointwise, reductions
from rockwise.ops.base import node_of, tensor_function
from rockwise.ops.reductions import SOFTMAX, Lines


@tensor_function
def cross_entropy(logits: Any, labels: Any, *, ignore_index: Any = -100, reduction: str = "mean") -> Any:
    """`-log_softmax(logits)` at each label, from one pass over the logits. As in PyTorch, axis 1 has the classes.

    An ignored label costs 0, and does not count towards the mean. Any other label that is no class is an error.
    """
    scores, classes = node_of(logits), indexing.index_node(labels, "labels")
    if not (isinstance(reduction, str) and reduction in ("mean", "sum", "none")):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if ignore_index is None:
        raise ArgumentError("ignore_index must be an integer, not None")
    if not (scores.dtype.is_float and scores.shape):
        raise ArgumentError(f"logits must be floats with an axis of classes, not {scores.dtype}{list(scores.shape)}")
    axis = min(len(scores.shape) - 1, 1)
    if classes.shape != (wanted := scores.shape[:axis] + scores.shape[axis + 1 :]):
        raise ArgumentError(
            f"logits of shape {scores.shape} have their classes along axis {axis}, "
            f"so the labels need the shape {wanted}, not {classes.shape}"
        )
    wide = nodes.convert(scores, working_dtype(scores.dtype))
    label = Tensor(nodes.convert(nodes.reshape(classes, with_length(scores.shape, axis, 1)), dtypes.i64))
    counts = label != ignore_index
    # A padding label of -1 must not pass for the last class.
    picked = indexing.take_along_axis(wide, pointwise.where(counts, label, 0), axis, mode=Bounds.RAISE_IF_NEGATIVE)
    row_max, row_sum = Lines(wide, axis).reduce(SOFTMAX, wide.dtype, [0, 0])
    losses = pointwise.where(counts, row_max - picked + pointwise.log(row_sum), 0).reshape(classes.shape)
    if reduction != "none":
        losses = reductions.sum(losses)
    if reduction == "mean":
        losses = losses / reductions.sum(counts)
    return nodes.convert(losses.node, scores.dtype)
