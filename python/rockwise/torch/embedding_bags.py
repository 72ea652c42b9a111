"""Spells `embedding_bag` as a gather and a sum. The extra results of its ATen op differ between devices."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional


def replace_embedding_bags(module: Any) -> None:
    """In Dynamo's graph, which has checked the arguments."""
    for each in (x for x in module.modules() if isinstance(x, torch.fx.GraphModule)):
        if found := each.graph.find_nodes(op="call_function", target=functional.embedding_bag):
            for node in found:
                node.target = _embedding_bag
            each.recompile()


def _embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    is_plain = max_norm is None and not (scale_grad_by_freq or sparse or input.is_nested or input.is_floating_point())
    if not is_plain or mode == "max":
        options = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx
        return functional.embedding_bag(input, weight, offsets, max_norm, norm_type, *options)
    rows = functional.embedding(input, weight).to(torch.promote_types(weight.dtype, torch.float32))
    is_counted = torch.ones_like(input, dtype=torch.bool)[..., None]
    if padding_idx is not None:
        is_counted = (input != padding_idx % weight.shape[0])[..., None]
        rows = torch.where(is_counted, rows, 0)
    if per_sample_weights is not None:  # Both factors are masked, since either may be infinite.
        rows = rows * torch.where(is_counted, per_sample_weights[..., None], 0)
    if input.ndim == 2:
        sums, counts = rows.sum(1), is_counted.sum(1)
    else:
        # Offsets that decrease make an index out of range.
        offsets = torch.where(offsets < offsets.cummax(0).values, input.shape[0] + 1, offsets)
        starts = offsets.new_zeros(input.shape[0] + 1).index_add(0, offsets, torch.ones_like(offsets))
        bags, length = starts.cumsum(0)[:-1] - 1, offsets.shape[0]
        sums, counts = (
            x.new_zeros(length, x.shape[1]).index_add(0, bags, x)[: length - int(include_last_offset)]
            for x in (rows, is_counted.int())
        )
    return (sums / counts.clamp(min=1) if mode == "mean" else sums).to(weight.dtype, copy=True).contiguous()
