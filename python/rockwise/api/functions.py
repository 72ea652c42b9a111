"""The tensor functions as users call them. On arrays, each is a fused function of that one call."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from rockwise import ops
from rockwise.api.captures import traced_with_its_arrays
from rockwise.api.fuse import call_fused
from rockwise.api.traces import Traces
from rockwise.graph.graph import current_graph
from rockwise.graph.tensor import FUNCTIONS
from rockwise.ops.scaled_matmul import LABELS
from rockwise.runtime.interception import known_to_pytorch

_CAPTURING = ("score_mod", "mask_mod")


def on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of traced tensors."""
    traces = Traces(function)

    @functools.wraps(function, ("__name__", "__qualname__", "__doc__"))
    def call(*positional: Any, **named: Any) -> Any:
        for name in _CAPTURING if named and current_graph.get() is None else ():
            if callable(named.get(name)):
                named[name] = traced_with_its_arrays(named[name], takes_a_score=name == "score_mod")
        return call_fused(traces, positional, named)

    return known_to_pytorch(call)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise AttributeError(name)
    return globals().setdefault(name, on_arrays(FUNCTIONS[name].__wrapped__))  # type: ignore[attr-defined]


_scaled_matmul = Traces(ops.scaled_matmul.scaled_matmul)


@known_to_pytorch
def scaled_matmul(a: Any, a_scale: Any, b: Any, b_scale: Any, *, out_dtype: Any = "f32") -> Any:
    are_packed = _is_packed(a), _is_packed(b)
    a, b = (x.view(sys.modules["torch"].uint8) if packed else x for x, packed in zip((a, b), are_packed, strict=True))
    return call_fused(_scaled_matmul, (a, a_scale, b, b_scale, are_packed), {"out_dtype": out_dtype}, labels=LABELS)


scaled_matmul.__doc__ = inspect.getdoc(ops.scaled_matmul.scaled_matmul)


def _is_packed(array: Any) -> bool:
    return str(getattr(array, "dtype", None)) == "torch.float4_e2m1fn_x2"
