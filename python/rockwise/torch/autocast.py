"""Under autocast, each function casts its operands as PyTorch's function of the same name does."""

from __future__ import annotations

from typing import Any

import torch

from rockwise.graph.graph import current_graph
from rockwise.graph.tensor import Tensor
from rockwise.runtime.interception import AUTOCAST_OPS

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_TO_LOWER_PRECISION: tuple[str, ...] = ("matmul", "linear", "attention", "varlen_attention")
_TO_LOWER_PRECISION += tuple(name for name in AUTOCAST_OPS if name.startswith("conv"))
_DEVICE_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
# Which ops are cast differs between devices and between versions of PyTorch.
_CAST_ON = {
    device: {x for x, op in AUTOCAST_OPS.items() if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)}
    for device, key in _DEVICE_KEYS.items()
}


def autocast(name: str, positional: Any, named: dict[str, Any], is_traced: bool = False) -> tuple[Any, dict[str, Any]]:
    """The arguments, cast. A call that says its result's array or its precision is left as it is."""
    if name not in AUTOCAST_OPS or named.get("out") is not None or named.get("precision") is not None:
        return positional, named
    if name == "interpolate" and "area" in (named.get("mode"), *positional[3:4]):  # That is pooling.
        return positional, named
    cast = _cast_traced if is_traced else _cast
    return [cast(name, x) for x in positional], {key: cast(name, x) for key, x in named.items()}


def _dtype_for(name: str, device_type: str) -> Any:
    if name not in _CAST_ON.get(device_type, ()) or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type) if name in _TO_LOWER_PRECISION else torch.float32


def _cast(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _CASTABLE and (dtype := _dtype_for(name, value.device.type)):
        return value.to(dtype)
    return value


def _cast_traced(name: str, value: Any) -> Any:
    graph = current_graph.get()
    if graph is None or graph.array_type is not torch.Tensor or not isinstance(value, Tensor):
        return value
    dtype = _dtype_for(name, graph.device_type)
    return value.astype(dtype) if dtype and value.dtype in _CASTABLE and value.dtype != dtype else value
