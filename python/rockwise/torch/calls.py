"""Where `runtime.interception` sends a call. `torch.compile` traces much of this file, so that part is plain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.graph.graph import current_graph
from rockwise.runtime.arrays import NoPlainTensorError, torch_dtype
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.packed_weight import PackedWeight
from rockwise.runtime.torch_guards import is_being_recorded
from rockwise.torch import autograd, dtensors, functions, kernel_calls  # noqa: F401  (`functions` registers its ops.)
from rockwise.torch.attention import ROW_MAJOR
from rockwise.torch.attention_arguments import POSITIONAL, RECORDINGS, op_arguments
from rockwise.torch.attention_calls import ATTENTION_CALL
from rockwise.torch.autocast import autocast
from rockwise.torch.custom_ops import is_transformed

_fused_matmul = rw.fuse(rw.matmul)  # Every other tensor function is a fused function already.
_FURTHER_OPTIONS = ("window", "softcap", "sinks", "score_mod", "mask_mod", "kv_lengths", "page_table")


def call_while_compiling(name: str, function: Callable[..., Any], positional: Any, named: dict[str, Any]) -> Any:
    """A call that no op can serve breaks the graph, and runs as it would without `torch.compile`."""
    if RECORDINGS:
        return RECORDINGS[-1].record(name, positional, named)
    positional, named = autocast(name, positional, named)
    has_dtensors = any(map(dtensors.is_dtensor, (*positional, *named.values())))
    if _has_op(name, positional, named) and not has_dtensors and not is_transformed():
        return _call_op(name, positional, named)
    if name in POSITIONAL and not is_transformed() and (arguments := op_arguments(name, positional, named)):
        return _call_attention(arguments, named)
    if name in kernel_calls.NAMES and (call := kernel_calls.as_op(positional, named)) is not None:
        return kernel_calls.call_op(*call)
    return _outside_the_graph(function, positional, named)


@torch.compiler.disable(
    reason="in Rockwise only matmul, linear, softmax, the norms, attention and kernels on tensors that need no "
    "gradient are ops"
)
def _outside_the_graph(function: Callable[..., Any], positional: Any, named: dict[str, Any]) -> Any:
    return known_to_pytorch(function)(*positional, **named)


def cast_for_call(name: str, positional: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return autocast(name, positional, named, is_traced=current_graph.get() is not None)


def call_through_pytorch(
    name: str, function: Callable[..., Any], positional: Any, named: dict[str, Any], refusal: str
) -> Any:
    """For a call that has refused a tensor, because it wants a gradient or has no memory of its own."""
    if pytree.tree_any(_is_pending, (positional, named)):
        positional, named = pytree.tree_map_only(_is_pending, autograd.in_memory, (positional, named))
        return known_to_pytorch(function)(*positional, **named)
    values = [*positional, *named.values()]
    is_recorded = autograd.can_record(values) and named.get("out") is None
    if name == "matmul" and (is_recorded or dtensors.can_run_on_shards(values)):
        return _fused_matmul(*positional, **named)
    if _has_op(name, positional, named):
        return _call_op(name, positional, named)
    is_traced = is_being_recorded(torch) or any(map(is_fake, values))
    if is_traced and name in POSITIONAL and (arguments := op_arguments(name, positional, named)):
        return _call_attention(arguments, named)
    if is_traced and name in kernel_calls.NAMES and (call := kernel_calls.as_op(positional, named)) is not None:
        return kernel_calls.call_op(*call)
    raise NoPlainTensorError(refusal)


def _is_pending(value: Any) -> bool:
    return autograd.is_pending(value) and not dtensors.needs_gradient([value])


def _has_op(name: str, positional: Any, named: dict[str, Any]) -> bool:
    if name not in _ARGUMENTS or named.get("out") is not None or isinstance(named.get("eps"), torch.Tensor):
        return False
    if name == "attention" and any(named.get(option) is not None for option in _FURTHER_OPTIONS):
        return False
    return any(isinstance(value, torch.Tensor) for value in (*positional, *named.values()))


def _call_op(name: str, positional: Any, named: dict[str, Any]) -> Any:
    arguments = _ARGUMENTS[name](*positional, **named)
    if name == "linear" and isinstance(arguments[1], PackedWeight):
        x, weight, bias, precision = arguments
        return torch.ops.rockwise.packed_linear.default(x, bias, precision, *weight)
    result = getattr(torch.ops.rockwise, name).default(*arguments)
    return result[0] if name == "attention" and not named.get("return_lse") else result


def _call_attention(arguments: Any, named: dict[str, Any]) -> Any:
    out, lse = ATTENTION_CALL.overload(*arguments)
    return (out, lse) if named.get("return_lse") else out


@torch.compiler.assume_constant_result
def _dtype(spelling: Any) -> Any:
    return None if spelling is None else torch_dtype(as_dtype(spelling))


def _axes(x: Any, axis: Any) -> list[int]:
    return list(range(x.ndim)) if axis is None else list(axis) if isinstance(axis, tuple | list) else [axis]


def _parameter(x: Any, value: Any) -> Any:
    if isinstance(value, int | float):
        return x.new_full((), value, dtype=torch.promote_types(x.dtype, torch.float32))
    return value


def _matmul(a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, precision: Any = None) -> tuple[Any, ...]:
    return a, b, _dtype(out_dtype), precision


def _linear(x: Any, w: Any, bias: Any = None, *, precision: Any = None) -> tuple[Any, ...]:
    return x, w, _parameter(x, bias), precision


def _softmax(x: Any, /, axis: Any = -1) -> tuple[Any, ...]:
    return x, _axes(x, axis)


def _layer_norm(x: Any, /, weight: Any = None, bias: Any = None, *, axis: Any = -1, eps: Any = 1e-5) -> tuple[Any, ...]:
    return x, _parameter(x, weight), _parameter(x, bias), _axes(x, axis), eps


def _rms_norm(x: Any, /, weight: Any = None, *, axis: Any = -1, eps: Any = 1e-5) -> tuple[Any, ...]:
    return x, _parameter(x, weight), _axes(x, axis), eps


def _attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: Any = False,
    scale: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    offset: Any = 0,
    return_lse: bool = False,
    **unused: None,
) -> tuple[Any, ...]:
    if unknown := [name for name in unused if name not in _FURTHER_OPTIONS]:
        raise TypeError(f"attention() got an unexpected keyword argument '{unknown[0]}'")
    alignment = causal if isinstance(causal, str) else "top-left" if causal else None
    numbers = [
        None if x is None or isinstance(x, torch.Tensor) else x - 2**64 if x >= 2**63 else x for x in (seed, offset)
    ]
    arrays = [x if isinstance(x, torch.Tensor) else None for x in (seed, offset)]
    return q, k, v, mask, alignment, scale, dropout, *numbers, *arrays, ROW_MAJOR


# From each function's signature to its op's arguments.
_ARGUMENTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "matmul": _matmul,
    "linear": _linear,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "attention": _attention,
}
