"""Attention and its gradients: the ops, and their rules for operands."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Symbolic, is_symbolic
from rockwise.graph import nodes
from rockwise.graph.differentiation import zeros_like
from rockwise.graph.graph import Node, traced_graph
from rockwise.graph.opaque import Call, Opaque, ResultType, result_of
from rockwise.graph.operands import as_operand
from rockwise.graph.primitives import SCALAR
from rockwise.graph.scalars import Scalar, as_word, derive, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of, tensor_function
from rockwise.ops.matmul import matmul
from rockwise.ops.normalizations import softmax
from rockwise.ops.pointwise import where
from rockwise.ops.random import uniform

MAX_HEAD_SIZE = 256
ROW_MAJOR = (0, 1, 2, 3)
_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32)
_ALIGNMENTS = ("top-left", "bottom-right")
_LARGEST_SCALE = 2.0**126
_BACKWARD_INPUTS = ("q", "k", "v", "grad", "out", "lse", "mask", "seed", "offset")


class AttentionOptions(NamedTuple):
    names: tuple[str, ...]  # Of its inputs, and then of its results.
    causal: str | None
    has_positive_scale: bool
    has_dropout: bool
    order: tuple[int, ...]  # Its results of four axes have them in this order.


class _Attention(Opaque):
    def independent_axes(self, call: Call) -> int:
        """Dropout draws by each weight's position, which a part of the problem would not know."""
        return 0 if call.options.has_dropout else 2


class _Forward(_Attention):
    def gradient(self, node: Node, grad: Mapping[int, Tensor]) -> Sequence[Any]:
        options, scalars = node.attrs.options, node.attrs.scalars
        given = dict(zip(options.names, node.inputs, strict=False))
        out, lse = _from_order(result_of(node, 0), options.order), result_of(node, 1)
        parts: list[Sequence[Tensor]] = []
        if 0 in grad:
            saved = {"grad": _from_order(grad[0].node, options.order), "out": out, "lse": lse}
            parts.append(_backward(given | saved, options, scalars))
        if 1 in grad:
            # The scores get weights * (grad @ v.T - sum(grad * out)). These stand-ins make that weights * grad[1].
            rows, dtype = (*lse.shape, 1), out.dtype
            stand_ins = {name: x for name, x in given.items() if name not in ("seed", "offset")} | {
                "v": nodes.full((*given["v"].shape[:3], 1), 0, dtype),
                "grad": nodes.full(rows, 1, dtype),
                "out": nodes.convert((-grad[1]).reshape(rows).node, dtype),
                "lse": lse,
            }
            parts.append(_backward(stand_ins, options._replace(has_dropout=False), scalars[:1])[:2])
        sums = [functools.reduce(operator.add, [x[place] for x in parts]) for place in (0, 1)]
        found = dict(zip("qkv", [*sums, *parts[0][2:]], strict=False))
        if "mask" in given and given["mask"].dtype.is_float:
            of_out = Tensor(_from_order(grad[0].node, options.order)) if 0 in grad else None
            found["mask"] = _of_mask(node, given, of_out, grad.get(1))
        return list(map(found.get, given))


ATTENTION, ATTENTION_BACKWARD = _Forward("attention"), _Attention("attention_backward")


def _of_mask(call: Node, given: Mapping[str, Node], of_out: Tensor | None, of_lse: Tensor | None) -> Tensor:
    """No kernel gives the gradients of the scores, so here they pass through memory."""
    options, (q, k, v, mask) = call.attrs.options, (Tensor(given[name]) for name in ("q", "k", "v", "mask"))
    numbers = (Tensor(nodes.add(SCALAR, [], (), dtype, literal)) for literal, dtype in call.attrs.scalars)
    shape = *_, queries, keys = (*q.shape[:3], k.shape[2])

    def by_groups(rows: Tensor, shared: Tensor) -> Tensor:
        grouped = rows.reshape(*shared.shape[:2], rows.shape[1] // shared.shape[1] * queries, rows.shape[3])
        return matmul(grouped, shared.mT, out_dtype=dtypes.f32).reshape(shape)

    if not math.prod(shape):
        return zeros_like(mask)
    scores = by_groups(q, k) * next(numbers) + mask
    if options.causal:
        last = Tensor(nodes.position([queries, 1])) + (keys - queries if options.causal == "bottom-right" else 0)
        scores = where(Tensor(nodes.position([keys])) <= last, scores, -math.inf)
    weights = where(Tensor(result_of(call, 1))[..., None] == -math.inf, 0, softmax(scores))
    slopes = zeros_like(weights) if of_out is None else by_groups(of_out, v)
    if options.has_dropout:
        dropout, dropout_scale = next(numbers), next(numbers)
        counters = {name: given.get(name) or next(numbers) for name in ("seed", "offset")}
        slopes = where(uniform(shape, **counters) >= dropout, slopes * dropout_scale, 0)
    slopes = slopes - (weights * slopes).sum(3, keepdims=True) + (0 if of_lse is None else of_lse[..., None])
    return (weights * slopes).sum([x for x in ROW_MAJOR if mask.shape[x] != shape[x]], keepdims=True)


def _backward(inputs: Mapping[str, Node], options: AttentionOptions, scalars: tuple[Any, ...]) -> Sequence[Tensor]:
    inputs = {name: inputs[name] for name in _BACKWARD_INPUTS if name in inputs}
    return _call(inputs, _result_types(inputs, True), options, scalars)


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
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`, for arrays of (batch, heads, length, head size).

    k and v may have fewer heads than q, each serving a group of neighbours. `mask` broadcasts to (batch, heads,
    queries, keys); a boolean one says which keys to keep. `causal` is True, which aligns the top-left corners, or
    "bottom-right". A row that sees no key gives 0. `scale` defaults to 1 / sqrt(head size). `dropout` needs a `seed`.
    With `return_lse`, the f32 log-sum-exp of each row's scores is a second result.
    """
    has_lse = bool(return_lse) or traced_graph().is_differentiated
    results = attend({"q": q, "k": k, "v": v}, mask, causal, scale, dropout, seed, offset, has_lse)
    return results if return_lse else results[0]


@tensor_function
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


def attend(
    arrays: dict[str, Any],
    mask: Any,
    causal: Any,
    scale: Any,
    dropout: Any,
    seed: Any,
    offset: Any,
    has_lse: bool,
    order: Sequence[int] = ROW_MAJOR,
) -> tuple[Any, ...]:
    """Backward, if the arrays include `grad`. `order` is that of the results' axes in memory, slowest first."""
    # These may choose the kernel, so a fused function is traced again when they change.
    causal, scale, dropout = map(pinned_value, (causal, scale, dropout))
    if not (scale is None or (isinstance(scale, numbers.Real) and abs(float(scale)) <= _LARGEST_SCALE)):
        raise ArgumentError(f"scale is {scale!r}, but must be a finite Python number or None")
    if mask is not None:
        arrays["mask"] = mask
    dropout_scalars = _dropout_scalars(dropout, {"seed": seed, "offset": offset}, arrays)
    alignment, inputs = _alignment(causal), {name: node_of(array) for name, array in arrays.items()}
    results = _result_types(inputs, has_lse)
    if mask is not None:
        inputs["mask"] = nodes.reshape(inputs["mask"], (1, 1, 1, 1, *inputs["mask"].shape)[-4:])
    is_positive = scale is None or float(scale) >= 1 / _LARGEST_SCALE
    options = AttentionOptions((), alignment, is_positive, bool(dropout_scalars), tuple(order))
    scalars = [(inputs["q"].shape[3] ** -0.5 if scale is None else float(scale), dtypes.f32), *dropout_scalars]
    return _call(inputs, results, options, tuple((nodes.Literal.of(number), dtype) for number, dtype in scalars))


def _call(
    inputs: Mapping[str, Node], results: Mapping[str, ResultType], options: AttentionOptions, scalars: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    order = options.order
    stored = [x._replace(shape=tuple(x.shape[y] for y in order)) if len(x.shape) == 4 else x for x in results.values()]
    call = Call(tuple(stored), options._replace(names=(*inputs, *results)), scalars)
    made = (ATTENTION_BACKWARD if "grad" in inputs else ATTENTION)(list(map(as_operand, inputs.values())), call)
    return tuple(Tensor(_from_order(x, order) if len(x.shape) == 4 else x) for x in made)


def _from_order(stored: Node, order: Sequence[int]) -> Node:
    return nodes.permute(stored, [*map(order.index, ROW_MAJOR)])


def _alignment(causal: Any) -> str | None:
    if isinstance(causal, numbers.Integral | np.bool_) and causal in (0, 1):
        return _ALIGNMENTS[0] if causal else None
    if not (isinstance(causal, str) and causal in _ALIGNMENTS):
        raise ArgumentError(f"causal is {causal!r}, but must be False, True, 'top-left' or 'bottom-right'")
    return causal


def _dropout_scalars(dropout: Any, counters: Mapping[str, Any], arrays: dict[str, Any]) -> list[Any]:
    """Each with its dtype. A seed or an offset that is no integer joins the `arrays`."""
    if not (isinstance(dropout, numbers.Real) and 0 <= float(dropout) <= 1):
        raise ArgumentError(f"dropout is {dropout!r}, but must be a probability from 0 to 1")
    if not dropout:
        return []
    if counters["seed"] is None:
        raise ArgumentError("dropout needs a seed, from which attention_backward can draw the same numbers again")
    scalars = [(float(dropout), dtypes.f32), (0.0 if dropout == 1 else 1 / (1 - float(dropout)), dtypes.f32)]
    for name, value in counters.items():
        if isinstance(value, numbers.Number | Scalar | Symbolic):
            scalars.append((derive(as_word, name, value), dtypes.i64))
        else:
            arrays[name] = value
    return scalars


def _result_types(given: Mapping[str, Node], has_lse: bool) -> dict[str, ResultType]:
    q, k, v = (given[name] for name in "qkv")
    _check_inputs(q, k, v)
    if "mask" in given:
        _check_mask(given["mask"], (*q.shape[:3], k.shape[2]))
    for name in ("seed", "offset"):
        if (x := given.get(name)) and (x.dtype not in (dtypes.i64, dtypes.i32) or math.prod(x.shape) != 1):
            raise ArgumentError(f"{name} has shape {x.shape} and dtype {x.dtype}, but must hold one i64 or i32")
    results = {"out": ResultType((*q.shape[:3], v.shape[3]), q.dtype), "lse": ResultType(q.shape[:3], dtypes.f32)}
    if "grad" not in given:
        return results if has_lse else {"out": results["out"]}
    for name, (shape, dtype, _) in {"grad": results["out"], **results}.items():
        if (given[name].shape, given[name].dtype) != (shape, dtype):
            found = f"{name} has shape {given[name].shape} and dtype {given[name].dtype}"
            raise ArgumentError(f"{found}, but for these q and v it must have shape {shape} and dtype {dtype}")
    return {f"d{name}": ResultType(given[name].shape, q.dtype) for name in "qkv"}


def _check_inputs(q: Node, k: Node, v: Node) -> None:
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
        or (0 < kv_heads <= heads and heads % kv_heads == 0),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ArgumentError(f"{shapes}, but {rule}")
    if is_symbolic([q.shape[3], v.shape[3]]):
        raise UnsupportedError(f"{shapes}, but a kernel is compiled for one head size")
    if not all(1 <= x.shape[3] <= MAX_HEAD_SIZE for x in (q, v)):
        raise UnsupportedError(f"{shapes}, but attention takes head sizes from 1 to {MAX_HEAD_SIZE}")


def _check_mask(mask: Node, shape: tuple[int, ...]) -> None:
    if mask.dtype not in (dtypes.bool_, *_FLOATS):
        raise ArgumentError(f"mask has dtype {mask.dtype}, but must be bool to keep keys, or f16, bf16 or f32 to add")
    if len(mask.shape) > 4 or any(x not in (size, 1) for x, size in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ArgumentError(
            f"mask has shape {mask.shape}, which does not broadcast to (batch, heads, queries, keys) = {shape}"
        )
