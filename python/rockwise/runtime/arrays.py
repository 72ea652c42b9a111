"""Reads the arrays of NumPy, PyTorch, CuPy and any DLPack producer, and makes results of the same kind.

No library is imported here: one whose array is being passed has been imported by the caller. `read_arrays` runs
on every call, so the work on an array is to fetch its fields, and to look its layout up by them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError, DeviceError
from rockwise.runtime import dlpack
from rockwise.runtime.borrowing import Borrowed
from rockwise.runtime.device_array import DeviceArray, address_and_layout
from rockwise.runtime.memory import HOST, Device, Layout, layout_of
from rockwise.runtime.torch_guards import SeenTensors, is_being_recorded

_Read: TypeAlias = tuple["ArrayAdapter", Any, int, tuple[int, ...], tuple[Layout, ...]]
NewArray: TypeAlias = tuple[tuple[int, ...], DType, tuple[int, ...]]  # A shape, a dtype and dense strides.


class NoPlainTensorError(ArgumentError):
    """A PyTorch tensor is more than its memory. `interception` then looks for another way to make the call."""


class ArrayAdapter:
    """One kind of array. This base class serves any DLPack producer, whose arrays `read_arrays` borrows."""

    has_streams = False

    def read(self, array: Any, stream: int) -> tuple[int, Layout]:
        """The address of the first element, and the layout."""
        raise NotImplementedError

    def context(self, array: Any) -> tuple[Any, ...]:
        """The class of its arrays, and then any settings that change what a traced function means."""
        return (type(array),)

    def launched(self, written: Sequence[Any]) -> None:
        """Ends every call, with those of the caller's arrays that it writes."""

    def read_plain(self, arrays: Sequence[Any]) -> _Read | None:
        """All that `read_arrays` gives, if the library has a quicker way for these arrays."""
        return None

    def current_stream(self, array: Any) -> int:
        """The raw handle of the stream that the caller works on, on this array's device."""
        return 0

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None = None) -> Any:
        """A new array on the device of `like`. The strides are dense, and row-major by default."""
        if (device := dlpack.device_of(like)) == HOST:
            return _empty_in(np, shape, dtype, strides)
        return DeviceArray(shape, dtype, device, strides=strides)

    def empties(self, like: Any, wanted: Sequence[NewArray]) -> list[Any]:
        return [self.empty(like, *each) for each in wanted]

    def address_of_new(self, array: Any, stream: int) -> int:
        """Of an array from `empty`."""
        return read_array(array, stream)[0]

    def scratch(self, device: Device, size: int) -> tuple[int, Any] | None:
        """The address of bytes for work on the current stream, and their owner, which may be dropped once that work
        is enqueued. None if the library has no such allocator."""
        return None

    def finish(self, like: Any, result: Any) -> Any:
        """What the caller gets for an array from `empty`, once the kernel that fills it is launched."""
        if not hasattr(like, "__array_namespace__"):
            return result
        namespace = like.__array_namespace__()
        return namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)


class _NativeAdapter(ArrayAdapter):
    """A library whose `empty` already gives the caller's kind of array."""

    def finish(self, like: Any, result: Any) -> Any:
        return result


class _Rockwise(_NativeAdapter):
    def read(self, array: DeviceArray, stream: int) -> tuple[int, Layout]:
        return address_and_layout(array)


class _NumPy(_NativeAdapter):
    def context(self, array: Any) -> tuple[Any, ...]:
        return (np.ndarray,)

    def read(self, array: Any, stream: int) -> tuple[int, Layout]:
        address, read_only = array.__array_interface__["data"]
        return address, _from_byte_strides(array.shape, array.strides, array.dtype, HOST, not read_only)


class _CuPy(_NativeAdapter):
    has_streams = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._on_hip = cupy.cuda.runtime.is_hip

    def read(self, array: Any, stream: int) -> tuple[int, Layout]:
        device = Device("hip" if self._on_hip else "cuda", array.device.id)
        return array.data.ptr, _from_byte_strides(array.shape, array.strides, array.dtype, device, True)

    def current_stream(self, array: Any) -> int:
        return self._cupy.cuda.get_current_stream(array.device.id).ptr

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None = None) -> Any:
        with self._cupy.cuda.Device(like.device.id):
            return _empty_in(self._cupy, shape, dtype, strides)


def _empty_in(library: Any, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None) -> Any:
    if strides is None:
        return library.empty(shape, dtype.numpy)
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return library.empty([shape[axis] for axis in order], dtype.numpy).transpose([*map(order.index, sorted(order))])


class _PyTorch(_NativeAdapter):
    has_streams = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._layout = functools.lru_cache(maxsize=8192)(self._make_layout)
        self._address_of, self._seen = torch.Tensor.data_ptr, SeenTensors(torch)
        self._plain_types = torch.Tensor, torch.nn.Parameter
        self._forward_ad, self._count_modes = torch.autograd.forward_ad, torch._C._len_torch_dispatch_stack
        # The public `torch.cuda.current_stream` costs as much as the launch itself. A build for the CPU has neither.
        self._stream_on: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self._current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
        # Inductor's code allocates with this, which passes by the dispatcher.
        self._empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        self.launched = torch._C._increment_version  # type: ignore[method-assign]  # So that autograd sees the write.

    def context(self, array: Any) -> tuple[Any, ...]:
        torch = self._torch
        if not torch._C._is_any_autocast_enabled() or not torch.is_autocast_enabled(array.device.type):
            return (torch.Tensor,)
        return torch.Tensor, torch.get_autocast_dtype(array.device.type)

    def read(self, array: Any, stream: int) -> tuple[int, Layout]:
        if self._forward_ad._current_level >= 0 and self._forward_ad.unpack_dual(array).tangent is not None:
            raise ArgumentError("it has a forward-mode tangent, which a kernel would drop")
        if array._is_zerotensor():
            raise NoPlainTensorError("it is a tensor of zeros with no memory")
        if is_being_recorded(self._torch):
            raise NoPlainTensorError(
                "PyTorch is recording a graph, for torch.export, make_fx or torch.jit.trace, and could not see this "
                "call; only matmul, linear, softmax, the norms, attention and kernels are ops"
            )
        if array.requires_grad and self._torch.is_grad_enabled():
            raise NoPlainTensorError(
                "it requires grad, and this call records no gradient; call under torch.no_grad(), or pass .detach()"
            )
        if array.is_neg():  # Only complex tensors have the conjugate bit, and their dtypes are refused.
            raise ArgumentError("it is a lazily negated view, whose memory holds the other sign; pass .resolve_neg()")
        try:
            return array.data_ptr(), self._layout(array.shape, array.stride(), array.dtype, array.device)
        except RuntimeError as error:
            raise ArgumentError(f"it is not a plain strided tensor: {error}") from None

    def read_plain(self, arrays: Sequence[Any]) -> _Read | None:
        if self._forward_ad._current_level >= 0 or self._count_modes():  # Guards see no tangent, and no recording.
            return None
        try:
            addresses = tuple(map(self._address_of, arrays))
            if (layouts := self._seen.layouts_of(arrays, addresses)) is None:
                layouts = tuple([self.read(x, 0)[1] for x in arrays if type(x) in self._plain_types and x.is_cuda])
                if len(layouts) < len(arrays):
                    return None
                self._seen.remember(arrays, addresses, layouts)
        except (RuntimeError, TypeError, ArgumentError):  # The slower way will say what is wrong, and where.
            return None
        return self, arrays[0], self._stream_on(layouts[0].device.ordinal), addresses, layouts

    def _make_layout(self, shape: Sequence[int], strides: tuple[int, ...], dtype: Any, device: Any) -> Layout:
        if device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"it is on the device '{device}', which is not the host, CUDA or ROCm")
        return layout_of(tuple(shape), strides, as_dtype(dtype), torch_device(device))

    def current_stream(self, array: Any) -> int:
        return self._stream_on(array.get_device()) if array.is_cuda else 0

    def empty(self, like: Any, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None = None) -> Any:
        if strides is None:
            return self._torch.empty(shape, dtype=torch_dtype(dtype), device=like.device)
        return self._torch.empty_strided(shape, strides, dtype=torch_dtype(dtype), device=like.device)

    def empties(self, like: Any, wanted: Sequence[NewArray]) -> list[Any]:
        if (
            (empty := self._empty_on_current_gpu) is None
            or not like.is_cuda
            or like.get_device() != self._current_gpu()
        ):
            return super().empties(like, wanted)
        return [empty(shape, strides, torch_dtype(dtype)) for shape, dtype, strides in wanted]

    def address_of_new(self, array: Any, stream: int) -> int:
        return array.data_ptr()

    def scratch(self, device: Device, size: int) -> tuple[int, Any]:
        try:
            if self._empty_on_current_gpu is not None and device.ordinal == self._current_gpu():
                owner = self._empty_on_current_gpu((size,), (1,), self._torch.uint8)
            else:
                owner = self._torch.empty(size, dtype=self._torch.uint8, device=device.ordinal)
        except self._torch.OutOfMemoryError:
            raise DeviceError(f"{device} has no room for a workspace of {size} bytes") from None
        return owner.data_ptr(), owner


class _Mixed(ArrayAdapter):
    """Serves one call whose arrays are of several libraries, or are lent through DLPack."""

    def __init__(self, leading: ArrayAdapter, borrowed: Borrowed) -> None:
        self._borrowed = borrowed
        for name in ("context", "empty", "empties", "address_of_new", "scratch", "finish"):
            setattr(self, name, getattr(leading, name))

    def launched(self, written: Sequence[Any]) -> None:
        adapters = [adapter_of(type(array)) for array in written]
        for adapter, array in zip(adapters, written, strict=True):
            adapter.launched([array])
        self._borrowed.give_back(wrote_to_a_capsule=any(type(adapter) is ArrayAdapter for adapter in adapters))


def torch_device(device: Any) -> Device:
    """For a `torch.device` of the host or of a GPU."""
    return HOST if device.type == "cpu" else Device("hip" if sys.modules["torch"].version.hip else "cuda", device.index)


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    if not hasattr(sys.modules["torch"], dtype.numpy.name):
        raise ArgumentError(f"PyTorch has no dtype for a result of {dtype}")
    return getattr(sys.modules["torch"], dtype.numpy.name)


@functools.lru_cache(maxsize=8192)
def _from_byte_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], numpy_dtype: np.dtype[Any], device: Device, writable: bool
) -> Layout:
    if not numpy_dtype.isnative:
        raise ArgumentError(f"its dtype {numpy_dtype.str} has the other byte order; convert it with .astype()")
    dtype = as_dtype(numpy_dtype)
    if 0 not in shape and any(size > 1 and stride % dtype.bytes for size, stride in zip(shape, strides, strict=True)):
        raise ArgumentError(
            f"its strides of {strides} bytes are not multiples of its {dtype.bytes}-byte elements; pass a copy"
        )
    return layout_of(shape, tuple(stride // dtype.bytes for stride in strides), dtype, device, writable)


def _find_adapter(kind: type) -> ArrayAdapter:
    def is_a(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if is_a("numpy.ma", "MaskedArray"):
        raise ArgumentError("it is a masked array, and a kernel would ignore its mask; pass .filled()")
    if issubclass(kind, np.ndarray):
        return _NumPy()
    if issubclass(kind, DeviceArray):
        return _Rockwise()
    if is_a("torch", "Tensor"):
        torch = sys.modules["torch"]
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
            raise NoPlainTensorError(f"it is a {kind.__name__}, which has no memory of its own; pass a plain tensor")
        return _PyTorch(torch)
    if is_a("cupy", "ndarray"):
        return _CuPy(sys.modules["cupy"])
    if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__"):
        return ArrayAdapter()
    raise ArgumentError(f"it is a {kind.__name__}, not an array of NumPy, PyTorch, CuPy or a DLPack producer")


adapter_of: Callable[[Any], ArrayAdapter] = functools.lru_cache(maxsize=256)(_find_adapter)


def read_arrays(arrays: Sequence[Any], names: Sequence[str]) -> _Read:
    """The leading adapter, its array and its stream; then the address and the layout of each array.

    The first array whose library has streams leads, or else the first of all. It decides the stream of the call,
    and the kind of its results. The caller keeps the adapter until it has told it of the launch.
    """
    try:
        if plain := (adapter := adapter_of(type(array := arrays[0]))).read_plain(arrays):
            return plain
        for array in arrays:
            if (adapter := adapter_of(type(array))).has_streams:
                break
        else:
            adapter = adapter_of(type(array := arrays[0]))
        leader, stream = array, adapter.current_stream(array)
        kind, addresses, layouts, capsules, other_streams = type(leader), [], [], [], set[int]()
        for array in arrays:
            if type(owner := adapter if type(array) is kind else adapter_of(type(array))) is ArrayAdapter:
                address, layout, capsule = dlpack.read(array, stream)
                capsules.append(capsule)
            else:
                address, layout = owner.read(array, stream)
                if type(owner) is not type(adapter):
                    other_streams.add(owner.current_stream(array))
            addresses.append(address)
            layouts.append(layout)
    except ArgumentError as error:
        name = next(name for name, other in zip(names, arrays, strict=False) if other is array)
        raise type(error)(f"cannot use {name}: {error}") from None
    if (capsules or other_streams) and len({layout.device for layout in layouts}) == 1:  # If not, the call will fail.
        adapter = _Mixed(adapter, Borrowed(layouts[0].device, stream, other_streams, capsules))
    return adapter, leader, stream, tuple(addresses), tuple(layouts)


def read_array(array: Any, stream: int) -> tuple[int, Layout]:
    """The address and the layout of an array from `ArrayAdapter.empty`, which is to be used on `stream`."""
    return adapter_of(type(array)).read(array, stream)
