"""What a call of attention holds besides its arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from rockwise.base.dtypes import DType
from rockwise.graph import nodes
from rockwise.ops.attention.subgraphs import Subgraph

ROW_MAJOR, TOKENS_FIRST = (0, 1, 2, 3), (0, 2, 1, 3)
LISTED_BLOCK = 128  # The side of the blocks of scores that are skipped, masked or taken whole.
WORD_BITS = 32  # So many keys of a query share a word of a packed mask.

# What the input `lengths` has for each sequence: its count of keys, or its first query, queries, first key and keys.
Lengths: TypeAlias = Literal["keys", "packed"] | None
Scalars: TypeAlias = Mapping[str, tuple[nodes.Literal, DType]]


class Band(NamedTuple):
    """How many keys a query sees before and after its own position. None is no limit."""

    left: int | None = None
    right: int | None = None
    is_bottom_right: bool = False


class AttentionOptions(NamedTuple):
    band: Band = Band()
    lengths: Lengths = None
    functions: Subgraph = Subgraph()
    has_positive_scale: bool = True
    order: tuple[int, ...] = ROW_MAJOR  # Its results of four axes have them in this order.
    gradient_error: str | None = None
    is_nan_without_keys: bool = False  # Whether a row that sees no key gives what a plain softmax does, and not 0.
    has_softmax: bool = True  # Without it, the scores are the weights.
    epilogue: Subgraph = Subgraph()  # For it, the elements of the result are the scores, and their columns the keys.
    names: tuple[str, ...] = ()  # Of its inputs, and then of its results.
    scalar_names: tuple[str, ...] = ()
