"""`flex_attention` and its backward pass. Their score and mask graphs arrive as functions of traced tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._higher_order_ops.flex_attention

from rockwise.base import dtypes
from rockwise.base.symbolic import Size, example, is_always_one, is_zero
from rockwise.graph import nodes
from rockwise.graph.derivatives import gradients_of_call
from rockwise.graph.operands import strides_and_offset
from rockwise.graph.tensor import Tensor
from rockwise.layout.expr import ceil_div
from rockwise.ops.attention.functions import attend
from rockwise.ops.attention.options import ROW_MAJOR, TOKENS_FIRST
from rockwise.ops.attention.score_functions import constant_of
from rockwise.ops.pointwise import where
from rockwise.ops.shapes import broadcast_to
from rockwise.runtime.memory import row_major_strides
from rockwise.torch.lowerings.table import LOWERINGS, Kind, Lowering

FLEX_ATTENTION = torch.ops.higher_order.flex_attention
_NO_BLOCKS = 2**30  # The block size of a call that has no BlockMask.
_PARTIAL, _FULL = 1, 2
_LISTS = slice(2, 6)  # Of a BlockMask's tuple: the counts and the indices of its partial blocks, and of its full ones.


def _with_sizes(x: Tensor, leading: Sequence[Size]) -> Tensor:
    """Each list has symbols of its own for sizes that are equal."""
    shape = [wanted if is_zero(wanted - size) else size for size, wanted in zip(x.shape, leading, strict=False)]
    return Tensor(nodes.strided(x.node, [*shape, *x.shape[len(shape) :]], row_major_strides(x.shape)))


def _kinds_of_blocks(lists: Sequence[Any], columns: Size) -> Tensor:
    """As (batch, heads, rows, columns), with 0 for a block that is not listed."""
    lists = [x if x is None else _with_sizes(x, lists[0].shape) for x in lists]

    def is_listed(counts: Tensor, indices: Tensor) -> Tensor:
        places, wanted = Tensor(nodes.position([indices.shape[-1]])), Tensor(nodes.position([columns, 1]))
        return ((places < counts[..., None, None]) & (indices[..., None, :] == wanted)).any(-1)

    kinds = is_listed(*lists[:2]).astype(dtypes.u8) * _PARTIAL
    return kinds if lists[2] is None else where(is_listed(*lists[2:]), _FULL, kinds)


def _mask_mod(block_mask: Sequence[Any], captured: Sequence[Any], keys: Size) -> Callable[..., Any] | None:
    """As in PyTorch's compiled kernels, the lists decide, and the mask graph applies only to the partial blocks."""
    *_, height, width, function = block_mask
    if example(height) == example(width) == _NO_BLOCKS:
        return None if function.is_always_true else lambda *place: function(*place, *captured)
    kinds = _kinds_of_blocks(block_mask[_LISTS], ceil_div(keys, width))

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        batch, head = (0 if is_always_one(size) else x for size, x in zip(kinds.shape, (b, h), strict=False))
        kind = kinds[batch][head][q // height][k // width]
        return (kind == _FULL) | ((kind == _PARTIAL) & function(b, h, q, k, *captured))

    return mask_mod


def _attend(
    score_mod: Any, block_mask: Sequence[Any], scale: Any, count: int, q: Tensor, k: Tensor, v: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    """The `others` are the lists, `count` values that the score graph captures, and those of the mask graph."""
    block_mask, captured = [*block_mask[:2], *others[:4], *block_mask[6:]], others[4:]
    k, v = (broadcast_to(x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    strides = (strides_and_offset(q.node) or [(3, 2, 1, 0)])[0]
    return attend(
        {"q": q, "k": k, "v": v},
        True,
        TOKENS_FIRST if 0 < example(strides[1]) < example(strides[2]) else ROW_MAJOR,  # As PyTorch's result has.
        scale=scale,
        score_mod=lambda *place: score_mod(*place, *captured[:count]),
        mask_mod=_mask_mod(block_mask, captured[count:], k.shape[2]),
    )


def _unit_of_lse(options: Mapping[str, Any]) -> float:
    return 1.0 if options.get("BACKEND") == "FLASH" else math.log(2)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    block_mask: Sequence[Any],
    scale: Any,
    options: Mapping[str, Any],
    of_score: Sequence[Any] = (),
    of_mask: Sequence[Any] = (),
) -> list[Tensor]:
    """A call whose third result, the max, is used stays with PyTorch."""
    out, lse = _attend(score_mod, block_mask, scale, len(of_score), q, k, v, *block_mask[_LISTS], *of_score, *of_mask)
    return [out, *[lse / _unit_of_lse(options)] * 2]


def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, of_out: Any, of_lse: Any, *rest: Any
) -> list[Any]:
    """It differentiates the score graph itself, and needs PyTorch's joint graph only to see which gradients exist."""
    score_mod, joint, block_mask, scale, options, of_score, of_mask = rest
    unit, has_gradient = _unit_of_lse(options), joint.gives[5 : 5 + len(of_score)]
    of_lse = None if of_lse is None or constant_of(of_lse.node) == 0 else of_lse / unit
    arguments = q, k, v, *block_mask[_LISTS], *of_score, *of_mask
    wanted = [*[True] * 3, *[False] * 4, *has_gradient, *[False] * len(of_mask)]
    function = functools.partial(_attend, score_mod, block_mask, scale, len(of_score))
    dq, dk, dv, *others = gradients_of_call(function, arguments, wanted, [of_out, of_lse], [out, lse * unit])
    # PyTorch's graph may have a place for the gradient of a tensor that gets none.
    unused = [Tensor(nodes.full(x.shape, 0, x.dtype)) if isinstance(x, Tensor) else None for x in of_score]
    return [dq, dk, dv, [others.pop(0) if flag else x for flag, x in zip(has_gradient, unused, strict=True)]]


LOWERINGS[FLEX_ATTENTION] = Lowering(Kind.OTHER, _forward)
LOWERINGS[torch.ops.higher_order.flex_attention_backward] = Lowering(Kind.OTHER, _backward)
