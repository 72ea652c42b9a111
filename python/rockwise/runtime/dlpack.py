"""Both ends of the DLPack protocol. NumPy's own support covers neither GPU memory nor the narrow floats."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.runtime.memory import HOST, Device, Layout, layout_of, row_major_strides

_READ_ONLY, _IS_COPIED = 1, 2
_CPU, _CUDA, _CUDA_PINNED, _ROCM, _ROCM_PINNED, _CUDA_MANAGED = 1, 2, 3, 10, 11, 13
_TYPE_CODES = {
    **dict.fromkeys((dtypes.i8, dtypes.i16, dtypes.i32, dtypes.i64), 0),
    **dict.fromkeys((dtypes.u8, *dtypes.WIDE_UNSIGNED), 1),
    **dict.fromkeys((dtypes.f16, dtypes.f32, dtypes.f64), 2),
    dtypes.bf16: 4,
    dtypes.bool_: 6,
    dtypes.e4m3: 10,
    dtypes.e4m3fnuz: 11,
    dtypes.e5m2: 12,
    dtypes.e5m2fnuz: 13,
    dtypes.e8m0: 14,
}
_DTYPES = {(code, dtype.bits, 1): dtype for dtype, code in _TYPE_CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Private prototypes, since the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags. It is valid only while the capsule lives."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if versioned.major == 1:
            return versioned.tensor, versioned.flags
    raise ArgumentError(f"its DLPack capsule, named {name!r}, is used up or of an unknown version")


def device_of(array: Any) -> Device:
    device_type, ordinal = map(int, array.__dlpack_device__())
    if device_type in (_CPU, _CUDA_PINNED, _ROCM_PINNED):
        return HOST
    if device_type not in (_CUDA, _CUDA_MANAGED, _ROCM):
        raise ArgumentError(f"it is on DLPack device type {device_type}, which is not the host, CUDA or ROCm")
    return Device("hip" if device_type == _ROCM else "cuda", ordinal)


def code_of(device: Device) -> tuple[int, int]:
    """What `__dlpack_device__` returns for an array on this device."""
    return {"host": _CPU, "cuda": _CUDA, "hip": _ROCM}[device.kind], device.ordinal


def read(array: Any, stream: int) -> tuple[int, Layout, object]:
    """The address and layout of a producer's array, which it makes ready for use on `stream`; and the capsule.

    The address is valid only while the capsule lives.
    """
    device = device_of(array)
    # The protocol calls CUDA's default stream 1, and ROCm's 0.
    options = {} if device == HOST else {"stream": stream or int(device.kind == "cuda")}
    try:
        try:
            capsule = array.__dlpack__(**options, max_version=(1, 1), copy=False)
        except TypeError:  # A producer from before version 1.
            capsule = array.__dlpack__(**options)
    except BufferError as error:
        raise ArgumentError(f"it cannot be shared through DLPack: {error}") from None
    tensor, flags = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise ArgumentError(f"its DLPack type (code {tensor.code}, {tensor.lanes} x {tensor.bits} bits) is unknown")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
    layout = layout_of(shape, strides, dtype, device, not flags & (_READ_ONLY | _IS_COPIED))
    return (tensor.data or 0) + tensor.byte_offset, layout, capsule


class _Anchor:
    """Presents memory to NumPy, and keeps its owner alive for as long as NumPy's array lives."""

    def __init__(self, owner: object, address: int, layout: Layout) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address or 256, False),  # NumPy refuses the null address of an empty array.
            "typestr": f"=u{layout.dtype.bytes}",
            "shape": layout.shape,
            "strides": tuple(stride * layout.dtype.bytes for stride in layout.strides),
        }


def export(owner: object, address: int, layout: Layout, max_version: tuple[int, int] | None) -> object:
    """A capsule for an array, which keeps `owner` alive until its consumer is done.

    NumPy makes the capsule, and its device and type are then corrected. That gives it a deleter written in C,
    which consumers may call from any thread, while an exception is pending, or as the interpreter exits.
    """
    if layout.dtype not in _TYPE_CODES:
        raise BufferError(f"DLPack has no type for {layout.dtype} stored one to a byte")
    # NumPy 2.0 makes only capsules with no version, which the protocol lets a producer give to any consumer.
    options: dict[str, Any] = {} if np.__version__.startswith("2.0.") else {"max_version": max_version}
    capsule = np.asarray(_Anchor(owner, address, layout)).__dlpack__(**options)
    tensor, _ = _open(capsule)
    tensor.data = address
    tensor.device_type, tensor.device_id = code_of(layout.device)
    tensor.code = _TYPE_CODES[layout.dtype]
    return capsule
