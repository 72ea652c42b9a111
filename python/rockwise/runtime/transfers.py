"""Copies host arrays to a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.device import first_gpu
from rockwise.runtime.device_array import DeviceArray
from rockwise.runtime.memory import HOST, as_numpy


def to_device(x: Any, *, device: int = 0) -> DeviceArray:
    """Copies a host array to the GPU with this number.

    The copy is row-major, except that transposed matrices stay transposed: `to_device(w.T)` has the layout "nk".
    """
    if isinstance(x, DeviceArray) and x._layout.device.ordinal == device:
        return x
    if not isinstance(device, int) or device < 0:
        raise ArgumentError(f"device must be the number of a GPU, not {device!r}")
    host = _on_host(x)
    dtype = as_dtype(host.dtype.newbyteorder("=") if not host.dtype.isnative else host.dtype)
    transposed = host.ndim >= 2 and min(host.shape[-2:]) > 1 and host.strides[-2] == dtype.bytes != host.strides[-1]
    array = DeviceArray(host.shape, dtype, first_gpu(device), transposed=transposed)
    if host.size:
        stored = np.ascontiguousarray(host.swapaxes(-1, -2) if transposed else host, dtype.numpy)
        array._context.copy_to_device(array._address, stored.ctypes.data, stored.nbytes)
    return array


def _on_host(x: Any) -> np.ndarray[Any, Any]:
    if type(x) is np.ndarray or isinstance(x, np.generic):
        return np.asarray(x)
    _adapter, *_, (address,), (layout,) = read_arrays([x], ["x"])
    if layout.device != HOST:
        raise ArgumentError(f"to_device takes a host array, and this one is on {layout.device}")
    return as_numpy(layout, address).copy("K")  # Memory that is lent through DLPack lives as long as the adapter.
