"""NVIDIA GPUs, through the driver API. All work goes to the device's primary context, as PyTorch's and CuPy's does."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from rockwise.abi.build import Build
from rockwise.abi.description import Launch
from rockwise.base.errors import DeviceError, UnsupportedError
from rockwise.runtime.context import PackedArguments, TensorMapShape, tensor_map_enumerators
from rockwise.runtime.driver import FORK_ADVICE, Driver
from rockwise.targets.archs import ARCHS, Arch

_TENSOR_MAP_BYTES = 128
# A wider one fetches lines that nobody needs when rows do not start on cache lines.
_L2_PROMOTION = cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
_MOST_STREAMS = 64
_KEPT_WORKSPACE_BYTES = 256 << 20  # Without this, the pool returns its memory at every synchronisation.


def _explain(status: Any) -> str:
    _, meaning = cu.cuGetErrorString(status)
    words = status.name + (f": {meaning.decode()}" if meaning else "")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # As when only another library used it before a fork.
        return f"{words}. If this process was forked from one that used CUDA: {FORK_ADVICE}"
    if status == cu.CUresult.CUDA_ERROR_ASSERT:
        return f"{words}. An earlier kernel failed a check, such as for an index out of range, and printed which"
    return words


_driver = Driver("CUDA", _explain)
_call = _driver.call


@functools.cache
def _entry_points() -> tuple[Any, Any]:
    """For the two calls of every launch. Converting their arguments in the bindings would cost a fifth of a call.

    The first never waits, so it keeps the interpreter's lock.
    """
    return ctypes.PyDLL("libcuda.so.1").cuCtxGetCurrent, ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.context = (ctypes.c_void_p * 1)()


_this_thread = _ThisThread()


def _functions_in(image: bytes, entries: Iterable[str]) -> dict[str, Any]:
    """A driver that loads lazily may refuse an image only when it is asked for a function."""
    module = _call(cu.cuModuleLoadData, image)
    return {entry: _call(cu.cuModuleGetFunction, module, entry.encode()) for entry in entries}


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        try:
            _call(cu.cuInit, 0)
        except (RuntimeError, OSError) as error:  # The bindings raise these where there is no driver to call.
            raise DeviceError(f"the NVIDIA driver cannot be loaded ({error})") from None
        if ordinal >= (count := _call(cu.cuDeviceGetCount)):
            raise DeviceError(f"there is no cuda:{ordinal}, since the driver sees {count} GPUs")
        self._ordinal = ordinal
        self._device = _call(cu.cuDeviceGet, ordinal)
        self._context = _call(cu.cuDevicePrimaryCtxRetain, self._device)
        self._capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self._shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.name = _call(cu.cuDeviceGetName, 256, self._device).split(b"\0")[0].decode()
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call(cu.cuDeviceGetAttribute, attribute, self._device)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @contextlib.contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """For calls that touch no stream. In the default mode they would ruin a capture under way in any thread."""
        with self._current():
            mode = _call(cu.cuThreadExchangeStreamCaptureMode, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                cu.cuThreadExchangeStreamCaptureMode(mode)

    @functools.cached_property
    def arch(self) -> Arch:
        runnable = [arch for arch in ARCHS.values() if self.can_run(arch)]
        if not runnable:
            major, minor = self._capability
            raise UnsupportedError(f"{self.name} is sm_{major}{minor}, and the oldest NVIDIA arch supported is sm_80")
        return max(runnable, key=lambda arch: arch.capability).with_shared_bytes(self._shared_bytes)

    def can_run(self, arch: Arch) -> bool:
        if arch.vendor != "nvidia":
            return False
        return self._capability >= arch.capability if arch.runs_on_later_gpus else self._capability == arch.capability

    def load(self, build: Build, arch: Arch) -> dict[str, Any]:
        shared_bytes: dict[str, int] = {}
        for launch in build.description.launches:
            shared_bytes[launch.entry] = max(launch.shared_bytes, shared_bytes.get(launch.entry, 0))
        if (needed := max(shared_bytes.values(), default=0)) > self._shared_bytes:
            raise UnsupportedError(
                f"the kernel needs {needed} bytes of shared memory, and {self.name} has {self._shared_bytes}; "
                f"compile it for {self.arch}, or use smaller tiles"
            )
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._outside_capture():
            functions = self._load_cubin(build, arch, shared_bytes) or self._load_ptx(build, arch, shared_bytes)
            for entry, size in shared_bytes.items():
                _call(cu.cuFuncSetAttribute, functions[entry], limit, size)
        return functions

    def _load_cubin(self, build: Build, arch: Arch, entries: Iterable[str]) -> dict[str, Any] | None:
        """None where the driver has to compile the PTX instead."""
        if arch.capability[0] != self._capability[0]:
            return None
        try:
            return _functions_in(build.binary, entries)
        except (UnsupportedError, DeviceError):  # There is no ptxas, or it is newer than the driver.
            return None

    def _load_ptx(self, build: Build, arch: Arch, entries: Iterable[str]) -> dict[str, Any]:
        try:
            return _functions_in(build.asm.encode() + b"\0", entries)
        except DeviceError as error:
            major, minor = divmod(_call(cu.cuDriverGetVersion) // 10, 100)
            if (major, minor) >= arch.oldest_cuda:
                raise
            needed = "{}.{}".format(*arch.oldest_cuda)
            raise DeviceError(
                f"the NVIDIA driver is for CUDA {major}.{minor}, and kernels for {arch} need {needed} or later; "
                f"upgrade the driver ({error})"
            ) from None

    def encode_tensor_map(self, shape: TensorMapShape, address: int) -> bytes:
        kind, swizzle = tensor_map_enumerators(shape.dtype, shape.swizzle_bytes)
        with self._current():
            status, tensor_map = cu.cuTensorMapEncodeTiled(
                getattr(cu.CUtensorMapDataType, kind),
                len(shape.sizes),
                address,
                [cu.cuuint64_t(size) for size in shape.sizes],
                # The bindings pass an empty list as a null pointer, which the driver refuses even for rank 1.
                [cu.cuuint64_t(stride * shape.dtype.bytes % 2**64) for stride in shape.strides or (0,)],
                [cu.cuuint32_t(length) for length in shape.box],
                [cu.cuuint32_t(1) for _ in shape.box],
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(cu.CUtensorMapSwizzle, swizzle),
                _L2_PROMOTION,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        if int(status):
            raise _driver.failure(status, f"encoding {shape} at {address:#x}")
        return ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP_BYTES)

    def prepare(
        self, function: Any, launch: Launch, grid: tuple[int, ...], arguments: PackedArguments
    ) -> Callable[[int], None]:
        _driver.check_process()
        return _PreparedLaunch(self, function, launch, grid, arguments).enqueue

    @functools.cached_property
    def _pool(self) -> Any:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._ordinal
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with self._outside_capture():
            pool = _call(cu.cuMemPoolCreate, properties)
            _call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(_KEPT_WORKSPACE_BYTES))
        return pool

    def allocate_on_stream(self, size: int, stream: int) -> int:
        with self._outside_capture():
            return _driver.allocate(cu.cuMemAllocFromPoolAsync, size, self._pool, stream)

    def zero_on_stream(self, address: int, size: int, stream: int) -> None:
        with self._outside_capture():
            _call(cu.cuMemsetD8Async, address, 0, size, stream)

    def free_on_stream(self, address: int, stream: int) -> None:
        with self._outside_capture():
            _call(cu.cuMemFreeAsync, address, stream)

    def allocate(self, size: int) -> int:
        with self._outside_capture():
            return _driver.allocate(cu.cuMemAlloc, size)

    def free(self, address: int) -> None:
        # This runs in finalizers, where an error has no one to go to. A context that failed keeps saying so.
        with contextlib.suppress(DeviceError), self._outside_capture():
            _call(cu.cuMemFree, address)

    def copy_to_device(self, address: int, host_address: int, size: int) -> None:
        with self._current():
            _call(cu.cuMemcpyHtoD, address, host_address, size)
            _call(cu.cuStreamSynchronize, 0)  # A copy from pageable memory returns once the data is staged.

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        with self._current():
            _call(cu.cuCtxSynchronize)
            _call(cu.cuMemcpyDtoH, host_address, address, size)

    def _record(self, stream: int, flags: int = 0) -> Any:
        event = _call(cu.cuEventCreate, flags | int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        _call(cu.cuEventRecord, event, stream)
        return event

    def order_streams(self, first: int, second: int) -> None:
        with self._current():
            event = self._record(first)
            try:
                _call(cu.cuStreamWaitEvent, second, event, 0)
            finally:
                cu.cuEventDestroy(event)

    def mark(self, stream: int) -> Callable[[], None]:
        with self._current():
            event = self._record(stream, int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC))

        def wait() -> None:
            with self._outside_capture():
                try:
                    _call(cu.cuEventSynchronize, event)
                finally:
                    cu.cuEventDestroy(event)

        return wait

    def is_capturing(self, stream: int) -> bool:
        with self._current():
            return bool(int(_call(cu.cuStreamIsCapturing, stream)))


_stream_object = functools.lru_cache(maxsize=256)(cu.CUstream)


class _PreparedLaunch:
    """Everything that a launch takes, with a config for each stream. A kernel declares its own cluster size."""

    def __init__(
        self, device: CudaDevice, function: Any, launch: Launch, grid: tuple[int, ...], arguments: PackedArguments
    ) -> None:
        self._device, self._context, self._entry = device, int(device._context), launch.entry
        self._arguments = arguments  # The driver reads this buffer, through the pointers, at every launch.
        self._pointers = (ctypes.c_void_p * len(arguments.offsets))(*(arguments.address + x for x in arguments.offsets))
        self._parameters = ctypes.addressof(self._pointers) if arguments.offsets else 0
        self._get_context, self._launch = _entry_points()
        self._function, self._shape = function, (*grid, *launch.block, launch.shared_bytes)
        self._starts_early, self._configs = launch.starts_early, dict[int, Any]()

    def enqueue(self, stream: int) -> None:
        arguments, _ = self._configs.get(stream) or self._config_for(stream)
        self._get_context(current := _this_thread.context)
        if current[0] == self._context:
            status = self._launch(*arguments)
        else:
            with self._device._current():
                status = self._launch(*arguments)
        if status:
            shape = f"grid {self._shape[:3]} and block {self._shape[3:6]}"
            raise _driver.failure(cu.CUresult(status), f"launching {self._entry} with {shape}")

    def _config_for(self, stream: int) -> Any:
        """The arguments of the launch, and the config that they point into."""
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._shape[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = self._shape[3:]
        config.hStream = _stream_object(stream)
        if self._starts_early:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        if len(self._configs) >= _MOST_STREAMS:
            self._configs.clear()
        pointers = config.getPtr(), int(self._function), self._parameters, 0
        entry = self._configs[stream] = tuple(map(ctypes.c_void_p, pointers)), config
        return entry
