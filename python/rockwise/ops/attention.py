"""Attention and its gradients: the ops, and their rules for operands."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.base.symbolic import Symbolic, is_symbolic
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.opaque import Call, Opaque, ResultType
from rockwise.graph.operands import as_operand
from rockwise.graph.scalars import Scalar, as_word, derive, pinned_value
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of, tensor_function

MAX_HEAD_SIZE = 256
ROW_MAJOR = (0, 1, 2, 3)
_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32)
_ALIGNMENTS = ("top-left", "bottom-right")
_LARGEST_SCALE = 2.0**126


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


ATTENTION, ATTENTION_BACKWARD = _Attention("attention"), _Attention("attention_backward")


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
    results = attend({"q": q, "k": k, "v": v}, mask, causal, scale, dropout, seed, offset, bool(return_lse))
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
    options = AttentionOptions((*inputs, *results), alignment, is_positive, bool(dropout_scalars), tuple(order))
    scalars = [(inputs["q"].shape[3] ** -0.5 if scale is None else float(scale), dtypes.f32), *dropout_scalars]
    stored = [x._replace(shape=tuple(x.shape[y] for y in order)) if len(x.shape) == 4 else x for x in results.values()]
    call = Call(tuple(stored), options, tuple((nodes.Literal.of(number), dtype) for number, dtype in scalars))
    made = (ATTENTION_BACKWARD if "grad" in inputs else ATTENTION)(list(map(as_operand, inputs.values())), call)
    return tuple(Tensor(nodes.permute(x, [*map(order.index, ROW_MAJOR)]) if len(x.shape) == 4 else x) for x in made)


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
        or (0 < kv_heads < heads and heads % kv_heads == 0),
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
    if len(mask.shape) > 4 or any(x not in (1, size) for x, size in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ArgumentError(
            f"mask has shape {mask.shape}, which does not broadcast to (batch, heads, queries, keys) = {shape}"
        )
