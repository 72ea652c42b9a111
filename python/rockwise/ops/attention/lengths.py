"""Lengths and page numbers, which are data. They are checked as indices are, once for all layers that share them."""

from __future__ import annotations

from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.scalars import as_integer
from rockwise.graph.tensor import Tensor
from rockwise.ops.checked_numbers import below
from rockwise.ops.indexing import index_node
from rockwise.ops.pointwise import minimum, where
from rockwise.ops.shapes import stack


class Packing(NamedTuple):
    lengths: Node  # For each sequence: its first query, its queries, its first key and its keys.
    most_queries: Size
    most_keys: Size


def checked_lengths(kv_lengths: Any, batch: Size, keys: Size) -> Node:
    """As a column."""
    if (lengths := index_node(kv_lengths, "kv_lengths")).shape != (batch,):
        raise ArgumentError(
            f"kv_lengths has shape {lengths.shape}, but must have a length for each of {batch} sequences"
        )
    return below(lengths, keys + 1).reshape(batch, 1).node


def page_table_node(page_table: Any, batch: Size) -> Node:
    if len((table := index_node(page_table, "page_table")).shape) != 2 or table.shape[0] != batch:
        raise ArgumentError(f"page_table has shape {table.shape}, but must have a row for each of {batch} sequences")
    return table


def checked_pages(table: Node, lengths: Node, pages: Size, page_size: int) -> Node:
    """The entries that no key uses may hold anything, and become 0."""
    is_used = Tensor(nodes.position([table.shape[1]])).astype(dtypes.i64) * page_size < Tensor(lengths)
    if not pages:  # No page is in range, so the lengths have to be 0.
        return (below(is_used.astype(dtypes.i32).node, 1)).node
    return where(is_used, below(table, pages, checked=where(is_used, table, 0).node), 0).node


def checked_packing(cu_seqlens: tuple[Any, Any], most: tuple[Any, Any], tokens: tuple[Size, Size]) -> Packing:
    bounds = [index_node(x, f"cu_seqlens_{side}") for x, side in zip(cu_seqlens, "qk", strict=True)]
    if len(bounds[0].shape) != 1 or bounds[0].shape != bounds[1].shape or not bounds[0].size:
        raise ArgumentError(
            f"cu_seqlens_q and cu_seqlens_k have the shapes {bounds[0].shape} and {bounds[1].shape}, but each must be "
            "a vector with one entry more than there are sequences"
        )
    longest = [as_integer(x, f"max_seqlen_{side}") for x, side in zip(most, "qk", strict=True)]
    if any(x < 0 for x in longest):
        raise ArgumentError(f"max_seqlen_q and max_seqlen_k are {longest[0]} and {longest[1]}, but cannot be negative")
    columns = []
    for each, limit, count in zip(bounds, longest, tokens, strict=True):
        ends, given = below(each, count + 1), Tensor(each).astype(dtypes.i64)
        stops = below(Tensor(each)[1:].node, limit + 1, checked=(given[1:] - given[:-1]).node)
        # These are the same numbers under two checks, and only the entries that are read get checked.
        columns += [ends[:-1], minimum(stops, ends[1:]) - ends[:-1]]
    return Packing(stack(columns, 1).node, *longest)
