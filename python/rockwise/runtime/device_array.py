"""GPU memory for users who have only NumPy."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from rockwise.base.dtypes import DType
from rockwise.runtime import dlpack
from rockwise.runtime.device import open_device
from rockwise.runtime.memory import Device, Layout, layout_of, row_major_strides


class DeviceArray:
    """A dense array on a GPU, made by `to_device` or returned by a kernel. It works on the default stream."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        device: Device,
        *,
        transposed: bool = False,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        strides = strides or row_major_strides(shape)
        if transposed:
            *outer, rows, columns = shape
            *outer_strides, column_stride, row_stride = row_major_strides((*outer, columns, rows))
            strides = (*outer_strides, row_stride, column_stride)
        self._layout = layout_of(shape, strides, dtype, device)
        self._context = open_device(device)
        self._bytes = math.prod(shape) * dtype.bytes
        self._address = self._context.allocate(self._bytes) if self._bytes else 0
        if self._address:
            weakref.finalize(self, self._context.free, self._address).atexit = False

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
            self._context.copy_to_host(memory.ctypes.data, self._address, self._bytes)
        strides = tuple(stride * self.dtype.itemsize for stride in self._layout.strides)
        return np.ndarray(self.shape, self.dtype, memory, strides=strides)

    def __array__(self, *args: Any, **options: Any) -> np.ndarray[Any, Any]:
        raise TypeError("a DeviceArray is on the GPU; call .numpy() to copy it to the host")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self._layout.dtype}, device={self._layout.device})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.code_of(self._layout.device)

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
            self._context.order_streams(0, stream)
        return dlpack.export(self, self._address, self._layout, max_version)


def address_and_layout(array: DeviceArray) -> tuple[int, Layout]:
    return array._address, array._layout
