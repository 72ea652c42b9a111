"""`attention`, `varlen_attention` and their gradients, as tensor functions."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import result_dtype
from rockwise.base.symbolic import Size, Symbolic, example, fits, is_always_one
from rockwise.graph import nodes
from rockwise.graph.graph import Node, traced_graph
from rockwise.graph.opaque import ResultType
from rockwise.graph.primitives import INPUT
from rockwise.graph.scalars import Scalar, as_word, derive, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.layout.expr import ceil_div
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.ops.attention import checks
from rockwise.ops.attention.calls import ATTENTION, BLOCK_LISTS, backward
from rockwise.ops.attention.lengths import Packing, checked_lengths, checked_packing, checked_pages, page_table_node
from rockwise.ops.attention.options import LISTED_BLOCK, ROW_MAJOR, TOKENS_FIRST, WORD_BITS, AttentionOptions, Lengths
from rockwise.ops.attention.score_functions import Bound, ScoreFunctions
from rockwise.ops.attention.subgraphs import ARRAY, BATCH, HEAD, KEY, QUERY, Subgraph, is_always_zero
from rockwise.ops.base import node_of, tensor_function
from rockwise.runtime.memory import row_major_strides

_LARGEST_SCALE = 2.0**126
_FEW_QUERIES = 64


@tensor_function
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool | str = False,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    offset: Any = 0,
    return_lse: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    kv_lengths: Any = None,
    page_table: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`, for arrays of (batch, heads, length, head size).

    k and v may have fewer heads than q, each serving a group of neighbours. `mask` broadcasts to (batch, heads,
    queries, keys); a boolean one says which keys to keep. `causal` is True, which aligns the top-left corners, or
    "bottom-right". A row that sees no key gives 0. `scale` defaults to 1 / sqrt(head size). `dropout` needs a `seed`.
    With `return_lse`, the f32 log-sum-exp of each row's scores is a second result.

    `window` is how many keys a query sees before and after its own position. `softcap` bounds the scores by tanh.
    `sinks` has a logit for each head, which joins the softmax's denominator. `score_mod(score, b, h, q, k)` changes
    one score, and `mask_mod(b, h, q, k)` says whether to keep it. `kv_lengths` has each sequence's count of keys.
    With a `page_table` of (batch, pages), k and v are (all pages, kv heads, page size, head size).
    """
    functions = {"mask": mask, "softcap": softcap, "score_mod": score_mod, "mask_mod": mask_mod, "sinks": sinks}
    keys = {"causal": causal, "window": window, "kv_lengths": kv_lengths, "page_table": page_table}
    draws = {"dropout": dropout, "seed": seed, "offset": offset}
    has_lse = bool(return_lse) or traced_graph().is_differentiated
    results = attend({"q": q, "k": k, "v": v}, has_lse, scale=scale, **functions, **keys, **draws)
    return results if return_lse else results[0]


@tensor_function
def attention_backward(grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, **options: Any) -> tuple[Any, ...]:
    """The gradients (dq, dk, dv), from that of the result. `out` and `lse` are what `attention` gave for the same
    operands and options, but for `return_lse`. The same call always gives the same bits."""
    _refuse(options, "attention_backward", "return_lse")
    return attend({"q": q, "k": k, "v": v, "grad": grad, "out": out, "lse": lse}, True, ROW_MAJOR, None, **options)


@tensor_function
def varlen_attention(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`attention` within each of the sequences that are packed into arrays of (tokens, heads, head size).

    Sequence i has the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`, and at most `max_seqlen` of them. The
    options are those of a batch of (sequences, heads, max_seqlen_q, max_seqlen_k). `lse` is (heads, tokens).
    """
    has_lse, bounds = bool(return_lse) or traced_graph().is_differentiated, (cu_seqlens_q, cu_seqlens_k)
    out, *lse = _packed({"q": q, "k": k, "v": v}, has_lse, bounds, (max_seqlen_q, max_seqlen_k), options)
    return (out, *lse) if return_lse else out


@tensor_function
def varlen_attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Any,
) -> tuple[Any, ...]:
    """As `attention_backward`, for what `varlen_attention` gave."""
    _refuse(options, "varlen_attention_backward", "return_lse")
    arrays = {"q": q, "k": k, "v": v, "grad": grad, "out": out, "lse": lse}
    return _packed(arrays, True, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), options)


def _refuse(options: Mapping[str, Any], function: str, *names: str) -> None:
    if given := [name for name in names if name in options]:
        raise ArgumentError(f"{function} has no option {given[0]}")


def _packed(
    arrays: dict[str, Any], has_lse: bool, bounds: tuple[Any, Any], most: tuple[Any, Any], options: dict[str, Any]
) -> tuple[Tensor, ...]:
    """The tokens become the length of a batch of one."""
    _refuse(options, "varlen_attention", "kv_lengths", "page_table")
    given = {name: Tensor(node_of(x)) for name, x in arrays.items()}
    for name, x in given.items():
        if x.ndim != 3 - (name == "lse"):
            wanted = "(heads, tokens)" if name == "lse" else "(tokens, heads, head size)"
            raise ArgumentError(f"{name} has shape {x.shape}, but for packed sequences it must be {wanted}")
    packing = checked_packing(bounds, most, (given["q"].shape[0], given["k"].shape[0]))
    batched = {name: x[None] if name == "lse" else x.permute(1, 0, 2)[None] for name, x in given.items()}
    results = attend(batched, has_lse, TOKENS_FIRST, packing, **options)
    return tuple(x[0].permute(1, 0, 2) if x.ndim == 4 else x[0] for x in results)


def attend(
    arrays: Mapping[str, Any],
    has_lse: bool,
    order: Sequence[int] = ROW_MAJOR,
    packing: Packing | None = None,
    *,
    mask: Any = None,
    causal: Any = False,
    scale: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    offset: Any = 0,
    window: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    kv_lengths: Any = None,
    page_table: Any = None,
) -> tuple[Tensor, ...]:
    """Backward, if the arrays include `grad`. `order` is that of the results' axes in memory, slowest first."""
    # These may choose the kernel, so a fused function is traced again when they change.
    scale, dropout = map(pinned_value, (scale, dropout))
    if not (scale is None or (isinstance(scale, numbers.Real) and abs(float(scale)) <= _LARGEST_SCALE)):
        raise ArgumentError(f"scale is {scale!r}, but must be a finite Python number or None")
    band, inputs = checks.band_of(causal, window), {name: node_of(array) for name, array in arrays.items()}
    checks.check_inputs(q := inputs["q"], inputs["k"], v := inputs["v"], is_paged=page_table is not None)
    dtype = result_dtype(q.dtype)
    results = {"out": ResultType((*q.shape[:3], v.shape[3]), dtype), "lse": ResultType(q.shape[:3], dtypes.f32)}
    if "grad" in inputs:
        checks.check_saved(inputs, results)
    else:
        inputs |= with_heads_once(inputs["k"], v)
    shape, lengths = _add_lengths(inputs, packing, kv_lengths, page_table)
    if v.dtype is not dtype and kv_lengths is None and example(shape[QUERY]) > _FEW_QUERIES:
        inputs["v"] = nodes.cast(inputs["v"], dtype)  # Once, and not in the kernel for each tile of queries.
    functions = ScoreFunctions(
        shape, None if mask is None else checks.checked_mask(mask, shape), softcap, score_mod, mask_mod
    )
    bound, is_positive = functions.bound(), scale is None or float(scale) >= 1 / _LARGEST_SCALE
    options = AttentionOptions(band, lengths, bound.subgraph, is_positive, tuple(order), functions.gradient_error)
    if bound.subgraph.keep is not None and not (is_always_one(shape[QUERY]) and _keeps_by_an_argument(bound)):
        inputs |= _block_lists(shape, functions.bound(only_keep=True), options, inputs)
    if sinks is not None:
        inputs["sinks"] = checks.checked_sinks(sinks, q.shape[1])
    numbers_ = {"scale": (q.shape[3] ** -0.5 if scale is None else float(scale), dtypes.f32)}
    numbers_ |= _dropout_scalars(dropout, {"seed": seed, "offset": offset}, inputs)
    scalars = _literals(numbers_ | (_sizes(shape) if packing else {})) | bound.scalars
    if "grad" in inputs:
        return backward(inputs | bound.arrays, options, scalars)
    return ATTENTION.of(inputs | bound.arrays, results if has_lse else {"out": results["out"]}, options, scalars)


def with_heads_once(k: Node, v: Node) -> dict[str, Node]:
    """If each head was repeated for a group of queries, the same without the repeats. Those need no copy."""
    if (k_once := _heads_once(k)) and (v_once := _heads_once(v)) and k_once.shape[1] == v_once.shape[1]:
        return {"k": k_once, "v": v_once}
    return {"k": k, "v": v}


def _heads_once(x: Node) -> Node | None:
    views = nodes.under_views(x)[1]
    strides = row_major_strides(x.shape)
    heads = compose((StridedMap.of([axis] for axis in map(SubAxis, x.shape, strides)),), *(y.attrs for y in views))[
        0
    ].axes[1]
    if len(heads) != 2 or not is_always_zero(heads[1].stride):
        return None
    return nodes.strided(
        x, (x.shape[0], heads[0].size, *x.shape[2:]), (strides[0], strides[1] * heads[1].size, *strides[2:])
    )


def _add_lengths(
    inputs: dict[str, Node], packing: Packing | None, kv_lengths: Any, page_table: Any
) -> tuple[tuple[Size, ...], Lengths]:
    """Gives the shape of the scores, and the kind of lengths."""
    (batch, heads, queries, _), (pages, _, keys, _) = inputs["q"].shape, inputs["k"].shape
    if packing:
        inputs["lengths"] = packing.lengths
        return (packing.lengths.shape[0], heads, packing.most_queries, packing.most_keys), "packed"
    if kv_lengths is None:
        if page_table is not None:
            raise ArgumentError("a page_table needs kv_lengths, which say how much of it is in use")
        return (batch, heads, queries, keys), None
    table = None if page_table is None else page_table_node(page_table, batch)
    capacity = keys if table is None else table.shape[1] * keys
    inputs["lengths"] = checked_lengths(kv_lengths, batch, capacity)
    if table is not None:
        inputs["page_table"] = checked_pages(table, inputs["lengths"], pages, keys)
    return (batch, heads, queries, capacity), "keys"


def _keeps_by_an_argument(bound: Bound) -> bool:
    """Then decoding reads the mask as it goes. It is bound by launches, and sorting the blocks would add two."""
    first, *others = bound.subgraph.needed_for(bound.subgraph.keep)
    return first.op is ARRAY and not others and nodes.under_views(bound.arrays[first.attrs.name])[0].op is INPUT


def _block_lists(
    shape: Sequence[Size], keep: Bound, options: AttentionOptions, arrays: Mapping[str, Node]
) -> dict[str, Node]:
    """With the packed mask, if that pays. They depend only on what hides keys, so layers that share that share them."""
    lengths, q = arrays.get("lengths"), arrays["q"]
    batch = shape[BATCH] if lengths or keep.subgraph.varies_along(BATCH) else 1
    heads = shape[HEAD] if keep.subgraph.varies_along(HEAD) else 1
    rows, columns = (ceil_div(size, LISTED_BLOCK) for size in shape[2:])
    results = {
        "query_lists": ResultType((batch, heads, rows, columns + 2), dtypes.i32),
        "key_lists": ResultType((batch, heads, columns, rows + 2), dtypes.i32),
    }
    if options.lengths != "packed" and _is_worth_packing(keep.subgraph, shape, q):
        results["packed_mask"] = ResultType((batch, heads, ceil_div(shape[KEY], WORD_BITS), shape[QUERY]), dtypes.i32)
    inputs, own = (
        ({"lengths": lengths} if lengths else {}) | keep.arrays,
        AttentionOptions(options.band, options.lengths, keep.subgraph),
    )
    made = BLOCK_LISTS.of(inputs, results, own, _literals(_sizes(shape)) | keep.scalars)
    return {name: x.node for name, x in zip(results, made, strict=True) if name != "key_lists"}


def _is_worth_packing(keep: Subgraph, shape: Sequence[Size], q: Node) -> bool:
    """Loads for each key would take the registers that the widest tiles need, and a few words of bits do not.

    The bits must take less memory than the mask already does, or than q.
    """
    if not keep.reads_along_keys or example(shape[QUERY]) <= _FEW_QUERIES:
        return False
    heads_for_each = 1 if keep.varies_along(HEAD) else shape[HEAD]
    return any(x.is_dense for x in keep.captured) or fits(shape[KEY], heads_for_each * q.shape[3] * q.dtype.bits)


def _sizes(shape: Sequence[Size]) -> dict[str, Any]:
    return {"most_queries": (shape[2], dtypes.i64), "most_keys": (shape[3], dtypes.i64)}


def _literals(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: (nodes.Literal.of(number), dtype) for name, (number, dtype) in values.items()}


def _dropout_scalars(dropout: Any, counters: Mapping[str, Any], inputs: dict[str, Node]) -> dict[str, Any]:
    """Each with its dtype. A seed or an offset that is no integer joins the `inputs`."""
    if not (isinstance(dropout, numbers.Real) and 0 <= float(dropout) <= 1):
        raise ArgumentError(f"dropout is {dropout!r}, but must be a probability from 0 to 1")
    if not dropout:
        return {}
    if counters["seed"] is None:
        raise ArgumentError("dropout needs a seed, from which attention_backward can draw the same numbers again")
    dropout_scale = 0.0 if dropout == 1 else 1 / (1 - float(dropout))
    scalars: dict[str, Any] = {"dropout": (float(dropout), dtypes.f32), "dropout_scale": (dropout_scale, dtypes.f32)}
    for name, value in counters.items():
        if isinstance(value, numbers.Number | Scalar | Symbolic):
            scalars[name] = derive(as_word, name, value), dtypes.i64
        else:
            inputs[name] = checks.checked_counter(name, value)
    return scalars
