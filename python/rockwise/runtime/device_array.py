"""GPU memory for users who have only NumPy."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from rockwise.dtypes import DType, as_dtype
from rockwise.errors import ArgumentError
from rockwise.runtime import dlpack
from rockwise.runtime.device import first_gpu, open_device
from rockwise.runtime.memory import HOST, Layout, Place, as_numpy, layout_of, row_major_strides


class DeviceArray:
    """A dense array on a GPU, made by `to_device` or returned by a kernel. It works on the default stream."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, place: Place, *, transposed: bool = False) -> None:
        strides = row_major_strides(shape)
        if transposed:
            *outer, rows, columns = shape
            *outer_strides, column_stride, row_stride = row_major_strides((*outer, columns, rows))
            strides = (*outer_strides, row_stride, column_stride)
        self._layout = layout_of(shape, strides, dtype, place)
        self._device = open_device(place)
        self._bytes = math.prod(shape) * dtype.bytes
        self._address = self._device.allocate(self._bytes) if self._bytes else 0
        if self._address:
            weakref.finalize(self, self._device.free, self._address).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype.numpy

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, taken once the GPU has finished its work."""
        memory = np.empty(self._bytes, np.uint8)
        if self._bytes:
            self._device.copy_to_host(memory.ctypes.data, self._address, self._bytes)
        strides = tuple(stride * self.dtype.itemsize for stride in self._layout.strides)
        return np.ndarray(self.shape, self.dtype, memory, strides=strides)

    def __array__(self, *args: Any, **options: Any) -> np.ndarray[Any, Any]:
        raise TypeError("a DeviceArray is on the GPU; call .numpy() to copy it to the host")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self._layout.dtype}, device={self._layout.place})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._layout.place)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is shared in place; call .numpy() for a copy on the host")
        if stream is not None and stream > 1:  # The others mean the default stream, or no waiting.
            self._device.order_streams(0, stream)
        return dlpack.export(self, self._address, self._layout, max_version)


def address_and_layout(array: DeviceArray) -> tuple[int, Layout]:
    return array._address, array._layout


def to_device(x: Any, *, device: int = 0) -> DeviceArray:
    """Copies a host array to the GPU with this number.

    The copy is row-major, except that transposed matrices stay transposed: `to_device(w.T)` has the layout "nk".
    """
    if isinstance(x, DeviceArray) and x._layout.place.ordinal == device:
        return x
    if not isinstance(device, int) or device < 0:
        raise ArgumentError(f"device must be the number of a GPU, not {device!r}")
    host = _on_host(x)
    dtype = as_dtype(host.dtype.newbyteorder("=") if not host.dtype.isnative else host.dtype)
    transposed = host.ndim >= 2 and min(host.shape[-2:]) > 1 and host.strides[-2] == dtype.bytes != host.strides[-1]
    array = DeviceArray(host.shape, dtype, first_gpu(device), transposed=transposed)
    if host.size:
        stored = np.ascontiguousarray(host.swapaxes(-1, -2) if transposed else host, dtype.numpy)
        array._device.copy_to_device(array._address, stored.ctypes.data, stored.nbytes)
    return array


def _on_host(x: Any) -> np.ndarray[Any, Any]:
    if type(x) is np.ndarray or isinstance(x, np.generic):
        return np.asarray(x)
    from rockwise.runtime.arrays import read_arrays  # That module makes DeviceArrays, so it imports this one.

    _library, *_, (address,), (layout,) = read_arrays([x], ["x"])
    if layout.place != HOST:
        raise ArgumentError(f"to_device takes a host array, and this one is on {layout.place}")
    return as_numpy(layout, address).copy("K")  # Memory that is lent through DLPack lives as long as the library.
