"""Keeps the masks of attention out of memory, where they are computed.

Hugging Face's models build one whenever they are compiled. If it only compares positions, a flag takes its place.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rockwise.torch.attention import ATTENTION, ATTENTION_BACKWARD
from rockwise.torch.draws import has_effect
from rockwise.torch.examples import value_of
from rockwise.torch.saved_values import RECOMPUTED

_aten = torch.ops.aten
_FIRST_QUERY_AND_MASK = {ATTENTION.overload: (0, 3), ATTENTION_BACKWARD.overload: (1, 6)}
_ALIASES = (_aten.expand.default, _aten.alias.default, _aten.detach.default)
_RESHAPES = (*_ALIASES, _aten.unsqueeze.default, _aten.view.default, _aten.slice.Tensor)


def recognise_causal_masks(module: Any) -> None:
    for node in [node for node in module.graph.nodes if node.target in _FIRST_QUERY_AND_MASK]:
        first, place = _FIRST_QUERY_AND_MASK[node.target]
        mask, causal = node.args[place : place + 2]
        if mask is None or causal or value_of(mask).dtype != torch.bool:
            continue
        queries, keys = (value_of(x).shape[2] for x in node.args[first : first + 2])
        alignments = [_alignment(term, queries, keys) for term in _terms(mask)]
        if found := next(filter(None, alignments), None):
            node.update_arg(place, mask if len(alignments) > 1 else None)
            node.update_arg(place + 1, found)
            module.graph.eliminate_dead_code(has_effect)
            module.recompile()


def recompute_masks(joint: Any) -> None:
    """The partitioner would save any operand of a custom op, even a mask that is made from a few vectors."""
    attentions = joint.graph.find_nodes(op="call_function", target=ATTENTION.overload)
    for mask in filter(None, dict.fromkeys(x.args[_FIRST_QUERY_AND_MASK[x.target][1]] for x in attentions)):
        found, pending = set(), [mask]
        while pending:
            if (node := pending.pop()) not in found and _has_queries_and_keys(value_of(node)):
                found.add(node)
                pending += node.all_input_nodes
        if all(map(_can_be_recomputed, found)):  # What the user has checkpointed keeps its policy.
            for node in (x for x in found if "recompute" not in x.meta):
                node.meta |= RECOMPUTED


def _has_queries_and_keys(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.ndim >= 2
        and not any(statically_known_true(x == 1) for x in value.shape[-2:])
    )


def _can_be_recomputed(node: Any) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not has_effect(node)
    return is_pointwise or node.target in (*_RESHAPES, _aten._to_copy.default)


def _terms(mask: Any) -> Iterator[Any]:
    """The mask keeps a key only where all of these do."""
    if mask.target in _ALIASES:
        yield from _terms(mask.args[0])
    elif mask.target in (_aten.bitwise_and.Tensor, _aten.logical_and.default):
        for operand in mask.args:
            yield from _terms(operand)
    else:
        yield mask


def _alignment(term: Any, queries: Any, keys: Any) -> str | None:
    if term.target not in (_aten.le.Tensor, _aten.ge.Tensor):
        return None
    key, query = term.args if term.target is _aten.le.Tensor else term.args[::-1]
    first_key, first_query = _first_position(key, -1, keys), _first_position(query, -2, queries)
    if first_key is None or first_query is None:
        return None
    if statically_known_true(first_query == first_key):
        return "top-left"
    return "bottom-right" if statically_known_true(first_query + queries == first_key + keys) else None


def _first_position(node: Any, axis: int, length: Any) -> Any:
    """None unless the node counts up by 1 along this axis, and has no other."""
    if not (isinstance(node, torch.fx.Node) and value_of(node).ndim >= -axis):
        return None
    if not statically_known_true(value_of(node).shape[axis] == length):
        return None
    first = 0
    while value_of(node).dtype == torch.int64 and statically_known_true(value_of(node).numel() == length):
        numbers = [value_of(x) if isinstance(x, torch.fx.Node) else x for x in node.args]
        if node.target in (_aten.arange.default, _aten.arange.start):
            return first + (numbers[0] if len(numbers) > 1 else 0)
        if node.target is _aten.add.Tensor and isinstance(numbers[1], int | torch.SymInt) and not node.kwargs:
            first += numbers[1]
        elif node.target not in _RESHAPES:
            break
        node = node.args[0]
    return None
