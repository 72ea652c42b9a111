"""`attention` and `attention_backward`: their rules for operands, mapped onto the kernels without a copy."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.calls import Bound, Callee
from rockwise.graph.graph import current_graph
from rockwise.graph.scalars import Scalar, as_word, derive, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.kernels.attention.config import MAX_HEAD_SIZE, AttentionSpec, choose_config, choose_splits, classify_rows
from rockwise.kernels.attention.variants import backward_kernel, forward_kernel
from rockwise.ops.base import node_of
from rockwise.ops.matmul import by_strides
from rockwise.runtime.arrays import read_array, read_arrays
from rockwise.runtime.binding import check_same_place
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.kernel import Kernel, plan_call
from rockwise.runtime.memory import HOST, Layout, layout_of
from rockwise.runtime.simulation import Target, target_at

_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32)
_ALIGNMENTS = ("top-left", "bottom-right")
_LARGEST_SCALE = 2.0**126
_Results: TypeAlias = dict[str, tuple[tuple[int, ...], dtypes.DType]]


@known_to_pytorch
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
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`, for arrays of (batch, heads, length, head size).

    k and v may have fewer heads than q, each serving a group of neighbours. `mask` broadcasts to (batch, heads,
    queries, keys); a boolean one says which keys to keep. `causal` is True, which aligns the top-left corners, or
    "bottom-right". A row that sees no key gives 0. `scale` defaults to 1 / sqrt(head size). `dropout` needs a `seed`.
    With `return_lse`, the f32 log-sum-exp of each row's scores is a second result.
    """
    results = attend({"q": q, "k": k, "v": v}, mask, causal, scale, dropout, seed, offset, bool(return_lse))
    return results if return_lse else results[0]


@known_to_pytorch
def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    mask: Any = None,
    causal: bool | str = False,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    offset: Any = 0,
) -> tuple[Any, ...]:
    """The gradients (dq, dk, dv), from that of the result. `out` and `lse` are what `attention` gave for the same
    operands and options. The same call always gives the same bits."""
    arrays = {"q": q, "k": k, "v": v, "grad": grad, "out": out, "lse": lse}
    return attend(arrays, mask, causal, scale, dropout, seed, offset, True)


class _Options(NamedTuple):
    causal: str | None
    has_positive_scale: bool
    has_dropout: bool


def attend(
    arrays: dict[str, Any],
    mask: Any,
    causal: Any,
    scale: Any,
    dropout: Any,
    seed: Any,
    offset: Any,
    has_lse: bool,
    results: Sequence[Any] = (),
) -> tuple[Any, ...]:
    """Backward, if the arrays include `grad`. Outside a fusion, the `results` may be given, with any strides."""
    # These may choose the kernel, so a fused function is traced again when they change.
    causal, scale, dropout = map(pinned_value, (causal, scale, dropout))
    if not (scale is None or (isinstance(scale, numbers.Real) and abs(float(scale)) <= _LARGEST_SCALE)):
        raise ArgumentError(f"scale is {scale!r}, but must be a finite Python number or None")
    if mask is not None:
        arrays["mask"] = mask
    random_words = _dropout_words(dropout, {"seed": seed, "offset": offset}, arrays)
    options = _Options(_alignment(causal), scale is None or float(scale) >= 1 / _LARGEST_SCALE, bool(random_words))

    def callee_for(layouts: tuple[Layout, ...]) -> Callee:
        wanted = _result_types(names := tuple(arrays), layouts, has_lse)
        words = _f32_word(layouts[0].shape[3] ** -0.5 if scale is None else scale), *random_words
        name = "attention_backward" if "grad" in arrays else "attention"
        bind = functools.partial(_bind, (*names, *wanted), options)
        # Dropout draws by each weight's position, which a part of the problem would not know.
        return Callee(name, list(wanted.values()), bind, words, independent_axes=0 if random_words else 2)

    if (graph := current_graph.get()) is not None:
        inputs = [node_of(array) for array in arrays.values()]
        callee = callee_for(tuple(layout_of(x.shape, (0,) * len(x.shape), x.dtype, HOST) for x in inputs))
        if mask is not None:
            shape = inputs[place := list(arrays).index("mask")].shape
            inputs[place] = nodes.reshape(inputs[place], (1, 1, 1, 1, *shape)[-4:])
        return tuple(map(Tensor, callee.called_on(graph, list(map(by_strides, inputs)))))
    library, leader, stream, addresses, layouts = read_arrays(tuple(arrays.values()), tuple(arrays))
    callee = callee_for(layouts)
    results = results or [library.empty(leader, shape, dtype) for shape, dtype in callee.results]
    result_addresses, result_layouts = zip(*(read_array(result, stream) for result in results), strict=True)
    bound = callee.bind(layouts + result_layouts, target_at(layouts[0].device))
    bound.plan.run((*addresses, *result_addresses, *bound.words, *callee.words), stream, library)
    library.launched(())
    return tuple(library.finish(leader, result) for result in results)


def _alignment(causal: Any) -> str | None:
    if isinstance(causal, numbers.Integral | np.bool_) and causal in (0, 1):
        return _ALIGNMENTS[0] if causal else None
    if not (isinstance(causal, str) and causal in _ALIGNMENTS):
        raise ArgumentError(f"causal is {causal!r}, but must be False, True, 'top-left' or 'bottom-right'")
    return causal


def _f32_word(value: Any) -> int:
    return struct.unpack("i", struct.pack("f", value))[0]


def _dropout_words(dropout: Any, counters: Mapping[str, Any], arrays: dict[str, Any]) -> list[Any]:
    """The scalars of the dropout. A seed or an offset that is no integer joins the `arrays`."""
    if not (isinstance(dropout, numbers.Real) and 0 <= float(dropout) <= 1):
        raise ArgumentError(f"dropout is {dropout!r}, but must be a probability from 0 to 1")
    if not dropout:
        return []
    if counters["seed"] is None:
        raise ArgumentError("dropout needs a seed, from which attention_backward can draw the same numbers again")
    words = [_f32_word(dropout), _f32_word(0 if dropout == 1 else 1 / (1 - float(dropout)))]
    for name, value in counters.items():
        if isinstance(value, numbers.Number | Scalar):
            words.append(derive(functools.partial(as_word, name), value))
        else:
            arrays[name] = value
    return words


@functools.lru_cache(maxsize=4096)
def _result_types(names: tuple[str, ...], layouts: tuple[Layout, ...], has_lse: bool) -> _Results:
    check_same_place(names, layouts)
    given, (q, k, v) = dict(zip(names, layouts, strict=True)), layouts[:3]
    _check_inputs(q, k, v)
    if "mask" in given:
        _check_mask(given["mask"], (*q.shape[:3], k.shape[2]))
    for name in ("seed", "offset"):
        if (x := given.get(name)) and (x.dtype not in (dtypes.i64, dtypes.i32) or math.prod(x.shape) != 1):
            raise ArgumentError(f"{name} has shape {x.shape} and dtype {x.dtype}, but must hold one i64 or i32")
    results = {"out": ((*q.shape[:3], v.shape[3]), q.dtype), "lse": (q.shape[:3], dtypes.f32)}
    if "grad" not in given:
        return results if has_lse else {"out": results["out"]}
    for name, (shape, dtype) in {"grad": results["out"], **results}.items():
        if (given[name].shape, given[name].dtype) != (shape, dtype):
            found = f"{name} has shape {given[name].shape} and dtype {given[name].dtype}"
            raise ArgumentError(f"{found}, but for these q and v it must have shape {shape} and dtype {dtype}")
    return {f"d{name}": (given[name].shape, q.dtype) for name in "qkv"}


def _check_inputs(q: Layout, k: Layout, v: Layout) -> None:
    if not q.dtype is k.dtype is v.dtype or q.dtype not in _FLOATS:
        raise ArgumentError(f"q, k and v have the dtypes {q.dtype}, {k.dtype} and {v.dtype}; use one of f16 bf16 f32")
    shapes = f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}"
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4:
        raise ArgumentError(f"{shapes}, but each must be (batch, heads, length, head size)")
    heads, kv_heads = q.shape[1], k.shape[1]
    rules = {
        "they must have the same batch": q.shape[0] == k.shape[0] == v.shape[0],
        "k and v must have the same heads and length": k.shape[1:3] == v.shape[1:3],
        "q and k must have the same head size": q.shape[3] == k.shape[3],
        "the heads of q must be a multiple of those of k": heads == kv_heads
        or (0 < kv_heads < heads and heads % kv_heads == 0),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ArgumentError(f"{shapes}, but {rule}")
    if not all(1 <= x.shape[3] <= MAX_HEAD_SIZE for x in (q, v)):
        raise UnsupportedError(f"{shapes}, but attention takes head sizes from 1 to {MAX_HEAD_SIZE}")


def _check_mask(mask: Layout, shape: tuple[int, ...]) -> None:
    if mask.dtype not in (dtypes.bool_, *_FLOATS):
        raise ArgumentError(f"mask has dtype {mask.dtype}, but must be bool to keep keys, or f16, bf16 or f32 to add")
    if len(mask.shape) > 4 or any(x not in (1, size) for x, size in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ArgumentError(
            f"mask has shape {mask.shape}, which does not broadcast to (batch, heads, queries, keys) = {shape}"
        )


@functools.lru_cache(maxsize=4096)
def _bind(names: tuple[str, ...], options: _Options, layouts: tuple[Layout, ...], target: Target) -> Bound:
    arrays, (q, _, v) = dict(zip(names, layouts, strict=True)), layouts[:3]
    (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
    arch, multiprocessors = target.arch, target.multiprocessors
    types = {name: layout.dtype for name, layout in arrays.items()}
    form = AttentionSpec(
        dtype=q.dtype,
        head_size=head_size,
        value_size=value_size,
        mask=types.get("mask"),
        has_positive_scale=options.has_positive_scale,
        dropout=(types.get("seed"), types.get("offset")) if options.has_dropout else None,
        has_lse="lse" in arrays,
    )
    arrays |= {name: arrays[name].view((1, 1), (0, 0)) for name in ("seed", "offset") if name in arrays}
    if mask := arrays.get("mask"):
        arrays["mask"] = mask.view((batch, heads, queries, keys), (0, 0, 0, 0, *mask.strides)[-4:])
    diagonal = {None: keys, "top-left": 0, "bottom-right": keys - queries}[options.causal]

    def bound(kernel: Kernel, *words: int) -> Bound:
        return Bound(kernel, seen := list(arrays.values()), plan_call(kernel, seen, names), words)

    if "grad" in arrays:
        return bound(backward_kernel(arch, form), diagonal)
    if queries == 1 and diagonal >= keys - 1 and heads > kv_heads:
        # The heads of a group become the rows of one tile, so that their keys are read once.
        heads, queries, diagonal = kv_heads, heads // kv_heads, keys
        arrays |= {name: _grouped(arrays[name], kv_heads) for name in ("q", "mask", "out", "lse") if name in arrays}
    form, splits = dataclasses.replace(form, rows=classify_rows(queries)), 1
    if form.rows == "few":
        splits = choose_splits(choose_config(arch, form, "out"), batch * heads, keys, multiprocessors)
    if splits > 1:
        return bound(forward_kernel(arch, dataclasses.replace(form, is_split=True)), splits, diagonal)
    return bound(forward_kernel(arch, form), diagonal)


def _grouped(layout: Layout, kv_heads: int) -> Layout:
    """From (batch, heads, 1, ...) to (batch, kv heads, group, ...)."""
    (batch, heads, _, *rest), (batch_stride, stride, _, *strides) = layout.shape, layout.strides
    group = heads // kv_heads
    return layout.view((batch, kv_heads, group, *rest), (batch_stride, group * stride, stride, *strides))
