"""Copies an array of any library to NumPy and back, for work that is done once on the host."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.runtime.arrays import read_arrays, torch_dtype
from rockwise.runtime.device_array import DeviceArray
from rockwise.runtime.memory import HOST, as_numpy
from rockwise.runtime.transfers import to_device


def _is_a(array: Any, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def as_host_array(array: Any, name: str = "the array") -> np.ndarray[Any, Any]:
    """A NumPy array is not copied."""
    if type(array) is np.ndarray:
        return array
    if isinstance(array, DeviceArray):
        return array.numpy()
    if _is_a(array, "cupy", "ndarray"):
        return array.get()
    if _is_a(array, "torch", "Tensor"):
        array = array.detach().cpu()
    _adapter, *_, (address,), (layout,) = read_arrays([array], [name])
    if layout.device != HOST:
        raise ArgumentError(f"{name} is on {layout.device}; pass it on the host, or as an array of PyTorch or CuPy")
    return as_numpy(layout, address).copy("K")


def as_array_like(host: np.ndarray[Any, Any], like: Any) -> Any:
    """A row-major array, of the library of `like` and on its device."""
    host = np.array(host, order="C")
    if isinstance(like, DeviceArray):
        return to_device(host, device=like.__dlpack_device__()[1])
    if _is_a(like, "cupy", "ndarray"):
        with (cupy := sys.modules["cupy"]).cuda.Device(like.device.id):
            return cupy.asarray(host)
    if _is_a(like, "torch", "Tensor"):  # It takes no NumPy array of bf16.
        bits = sys.modules["torch"].from_numpy(host.view(f"i{host.itemsize}"))
        return bits.view(torch_dtype(as_dtype(host.dtype))).to(like.device)
    return host


def gpu_number(device: Any) -> int | None:
    """None is the host."""
    if not (found := re.fullmatch(r"cpu|cuda|(?:cuda:)?(\d+)", str(device))):
        raise ArgumentError(f"a device is 'cpu', 'cuda', 'cuda:1' or the number of a GPU, unlike {device!r}")
    return None if found[0] == "cpu" else int(found[1] or 0)
