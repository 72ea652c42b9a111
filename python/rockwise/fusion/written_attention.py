"""Turns attention that is written out in matmuls and a softmax into a call of the attention kernel.

All the work on the scores, with its masks and its roundings, becomes the kernel's score function. No block is skipped,
so infinities and NaN reach the rows that they did. Two matmuls with only pointwise work between them take the same
kernel, without its softmax.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size, divides, example, is_always_one
from rockwise.fusion.attention_pattern import Product, WrittenAttention, find_attention
from rockwise.fusion.placed_nodes import Placed, add_steps, first_write_of_a_kernel
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, users_of
from rockwise.graph.opaque import ResultType
from rockwise.graph.operands import strides_and_offset
from rockwise.graph.primitives import CAST, CONVERT, SCALAR, VIEW
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.attention.calls import ATTENTION
from rockwise.ops.attention.functions import with_heads_once
from rockwise.ops.attention.options import ROW_MAJOR, TOKENS_FIRST, AttentionOptions
from rockwise.ops.attention.score_functions import Bound
from rockwise.ops.attention.subgraphs import SCORE, Extraction, Subgraph
from rockwise.ops.matmul import MATMUL, transposed
from rockwise.ops.pointwise import DIVIDE, MULTIPLY
from rockwise.runtime.memory import row_major_strides

_MOST_HEAD_SIZE = 256  # Beyond it, the kernel computes the scores more than once.
# A tile of queries walks all its keys alone, unless it is the only one of its head. Few tiles with a long walk would
# leave most of the GPU idle.
_SPLIT_QUERIES, _LONG_WALK, _FEW_ROWS = 64, 4096, 4096
# Without a softmax there is less to save, and the keys are never split.
_SHORT_WALK, _MANY_TILES, _TILE_ROWS, _NARROW_HEAD = 256, 128, 128, 128


def with_attention_kernels(graph: Graph) -> Graph:
    live = graph.live_nodes()
    if sum(node.op is MATMUL for node in live) < 2:
        return graph
    users, results = users_of(live), {*graph.outputs, *graph.effects, *graph.updates.values()}
    if not (found := _matches(live, users, results)):
        return graph
    narrowed: set[Node] = set()  # The views and casts of results that the kernel has rounded already.

    def replace(node: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        if node in narrowed:
            source = new[node.inputs[0]]
            return nodes.with_views(source, [node]) if node.op is VIEW else source
        if node not in found:
            return copy
        rounding = _rounding_of(node, users, results)
        order = TOKENS_FIRST if _is_rearranged(node, users) else ROW_MAJOR
        try:
            result = _call(found[node], new, order, is_rounded=rounding is not None)
        except UnsupportedError:  # The work on its scores is too long.
            return copy
        narrowed.update(rounding or ())
        return result

    return graph.rewritten(replace)


def _matches(
    live: Sequence[Node], users: Mapping[Node, Sequence[Node]], results: Container[Node]
) -> dict[Node, WrittenAttention]:
    """By their second matmuls. Those with a softmax come first, and no matmul is part of two."""
    end = first_write_of_a_kernel(live)  # The call reads its operands later than the first matmul did.
    free, found = dict.fromkeys(x for x in live if x.op is MATMUL and x.number < end), dict[Node, WrittenAttention]()
    for has_softmax, matmul in itertools.product((True, False), list(free)):
        match = find_attention(matmul, users, results, has_softmax=has_softmax) if matmul in free else None
        if match and match.first.node in free and _suits_the_kernel(match):
            found[matmul] = match
            del free[matmul], free[match.first.node]
    return found


def _suits_the_kernel(found: WrittenAttention) -> bool:
    q, (batch, queries, keys) = found.first.node.inputs[0], map(example, found.first.shape)
    if not all(type(x) is int and x <= _MOST_HEAD_SIZE for x in (q.shape[2], found.second.shape[2])):
        return False
    if found.has_softmax:
        return queries <= _SPLIT_QUERIES or keys <= _LONG_WALK or batch * queries >= _FEW_ROWS
    has_enough_tiles = keys <= _SHORT_WALK or batch * ceil_div(queries, _TILE_ROWS) >= _MANY_TILES
    is_narrow = max(q.shape[2], found.second.shape[2]) <= _NARROW_HEAD
    return has_enough_tiles and is_narrow and q.dtype.bits == 16 and _has_aligned_lines(found)


def _has_aligned_lines(found: WrittenAttention) -> bool:
    """Otherwise the kernel loads single elements. It takes k and v in either order, but q only by rows."""
    (q, k), (_, v) = found.first.factors, found.second.factors

    def is_aligned(x: Node, axes: Sequence[int]) -> bool:
        strides, offset = strides_and_offset(x) or (row_major_strides(x.shape), 0)
        rests = ([x.shape[axis], offset, *strides[:axis], *strides[axis + 1 :]] for axis in axes if strides[axis] == 1)
        return any(all(divides(CHUNK_BYTES // x.dtype.bytes, number) for number in rest) for rest in rests)

    return is_aligned(q, [1 if found.first.is_transposed else 2]) and all(is_aligned(x, [1, 2]) for x in (k, v))


def _rounding_of(matmul: Node, users: Mapping[Node, Sequence[Node]], results: Container[Node]) -> list[Node] | None:
    """The nodes that take it to its operands' dtype. None if anything needs it in f32."""
    dtype, found, pending = matmul.inputs[0].dtype, list[Node](), [matmul]
    while pending and dtype is not dtypes.f32:
        if (node := pending.pop()) in results and node.dtype is not dtype:
            return None
        if not all(x.op is VIEW or (x.op in (CAST, CONVERT) and x.dtype is dtype) for x in users[node]):
            return None
        found += users[node]
        pending += [x for x in users[node] if x.op is not CAST]
    return found


def _is_rearranged(node: Node, users: Mapping[Node, Sequence[Node]]) -> bool:
    """As for the projection that follows, which reads all the heads of a token together."""
    following = (x for x in users[node] if x.op in (VIEW, CAST, CONVERT))
    return any((x.op is VIEW and nodes.under_reshapes(x) is x) or _is_rearranged(x, users) for x in following)


class _Operands(NamedTuple):
    arrays: dict[str, Node]
    functions: Bound

    @property
    def copied(self) -> int:
        """The elements that would be copied first, because no strides describe them."""
        every = *self.arrays.values(), *self.functions.arrays.values()
        return sum(example(x.size) for x in every if not strides_and_offset(x))


def _call(found: WrittenAttention, new: Mapping[Node, Node], order: Sequence[int], *, is_rounded: bool) -> Node:
    """What stands for the second matmul."""
    q, k = _factors(found.first, new)
    v, scale = _factors(found.second, new)[1], _scale_of(found) if found.has_softmax else None

    def operands(shape: tuple[Size, ...]) -> _Operands:
        shared = shape[0], k.shape[0] // shape[0], shape[3]
        arrays = {
            "q": nodes.reshape(q, (*shape[:3], q.shape[2])),
            "k": nodes.reshape(transposed(k), (*shared, k.shape[1])),
            "v": nodes.reshape(v, (*shared, v.shape[2])),
        }
        functions = Bound(Subgraph(), {}, {}) if scale else _score_function(found, new, shape)
        return _Operands(arrays | with_heads_once(arrays["k"], arrays["v"]), functions)

    arrays, functions = min(map(operands, _shapes_of_scores(found, [q, k, v])), key=lambda x: x.copied)
    out = ResultType((*arrays["q"].shape[:3], v.shape[2]), q.dtype if is_rounded else dtypes.f32)
    order = ROW_MAJOR if found.second.is_transposed else tuple(order)
    options = AttentionOptions(
        functions=functions.subgraph, order=order, is_nan_without_keys=True, has_softmax=found.has_softmax
    )
    scalars = {"scale": (nodes.Literal.of(scale or 1.0), dtypes.f32)} | functions.scalars
    (result,) = ATTENTION.of(arrays | functions.arrays, {"out": out}, options, scalars)
    product = nodes.reshape(result.node, found.second.shape)
    return transposed(product) if found.second.is_transposed else product


def _factors(product: Product, new: Mapping[Node, Node]) -> list[Node]:
    return [transposed(new[x]) if product.is_transposed else new[x] for x in product.factors]


def _shapes_of_scores(found: WrittenAttention, operands: Sequence[Node]) -> Iterator[tuple[Size, ...]]:
    """The matmuls have one batch axis, and perhaps a group's heads among their rows. The views around them suggest how
    to split those."""
    batch, rows, keys = found.first.shape
    of_scores = [x.shape for x in found.between if len(x.shape) > 3]
    of_operands = [x.shape for each in operands for x in nodes.under_views(each)[1] if len(x.shape) > 3]
    batches = [x[0] for x in (*of_scores, *of_operands) if divides(x[0], batch)]
    lengths = [x[-2] for x in of_scores if divides(x[-2], rows)]
    for first in dict.fromkeys([*batches, 1]):
        for queries in dict.fromkeys([*(x for x in lengths if not is_always_one(x)), rows, *lengths]):
            yield first, batch // first * (rows // queries), queries, keys


def _scale_of(found: WrittenAttention) -> float | None:
    """If the scores are the product times a positive constant, with no rounding."""
    node, scale = found.scores.node, 1.0
    while node is not found.first.node:
        inside = [x for x in node.inputs if x in found.between]
        if len(inside) != 1 or not node.dtype.is_float:
            return None
        if node.op is MULTIPLY or (node.op is DIVIDE and inside[0] is node.inputs[0]):
            (factor,) = (nodes.under_views(x)[0] for x in node.inputs if x is not inside[0])
            if factor.op is not SCALAR or type(number := factor.attrs.number) not in (int, float) or number <= 0:
                return None
            scale *= number if node.op is MULTIPLY else 1 / number
        elif not (node.op in (VIEW, CONVERT) or (node.op is CAST and node.dtype is dtypes.f32)):
            return None
        node = inside[0]
    return scale if 2.0**-24 <= scale <= 1 else None  # A larger one could have overflowed.


def _score_function(found: WrittenAttention, new: Mapping[Node, Node], shape: Sequence[Size]) -> Bound:
    extraction = Extraction(shape)

    def read(x: Placed) -> int:
        if x.node is found.first.node:
            return extraction.step(SCORE, dtypes.f32)
        return _read(extraction, nodes.add(VIEW, [new[x.node]], shape, x.node.dtype, x.map))

    score = extraction.step(CONVERT, dtypes.f32, add_steps(extraction, found.scores, found.between, read))
    return Bound(Subgraph(extraction.steps, score), extraction.arrays, extraction.scalars)


def _read(extraction: Extraction, node: Node) -> int:
    """A number, a mask or a bias. If it has to be stored, that does not round it."""
    source, views = nodes.under_views(node)
    if is_always_one(source.size):
        return extraction.add_function(node, ())
    stored = extraction.add_mask(nodes.with_views(nodes.convert(source, source.storage_dtype), views))
    return stored if source.is_rounded else extraction.step(CONVERT, node.dtype, stored)
