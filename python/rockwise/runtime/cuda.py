"""NVIDIA GPUs, through the driver API. All work goes to the device's primary context, as PyTorch's and CuPy's does."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any

from cuda.bindings import driver as cu

from rockwise.abi.build import Build
from rockwise.abi.description import Launch
from rockwise.base.dtypes import DType
from rockwise.base.errors import DeviceError, UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.runtime.context import (
    TENSOR_MAP_BYTES,
    ArgumentBlock,
    Field,
    Packed,
    TensorMapShape,
    tensor_map_enumerators,
)
from rockwise.runtime.driver import FORK_ADVICE, Driver
from rockwise.targets.archs import ARCHS, Arch

# A launch's record has a CUlaunchConfig, a CUDA_KERNEL_NODE_PARAMS, a CUlaunchAttribute and pointers to the arguments.
_NODE_AT, _ATTRIBUTE_AT, _PARAMETERS_AT = 56, 128, 200
_PROGRAMMATIC_EDGE = struct.pack("3B5x", 1, 0, 1)  # A CUgraphEdgeData: from the programmatic port, and of that type.
# A wider one fetches lines that nobody needs when rows do not start on cache lines.
_L2_PROMOTION = cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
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
def _library(*, waits: bool) -> Any:
    """For the calls of every launch, which the bindings would slow down by converting their arguments.

    A function that never waits keeps the interpreter's lock.
    """
    return (ctypes.CDLL if waits else ctypes.PyDLL)("libcuda.so.1")


def _call_directly(name: str, *arguments: Any) -> None:
    """An integer is passed as a 64-bit word."""
    _driver.check_process()
    words = [c_void_p(x) if isinstance(x, int) else x for x in arguments]
    if status := getattr(_library(waits=True), name)(*words):
        raise _driver.failure(cu.CUresult(status), name)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.context, self.capture_status = (c_void_p * 1)(), (ctypes.c_int * 1)()
        memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        start = -ctypes.addressof(memory) % TENSOR_MAP_BYTES
        self.tensor_map = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(memory, start)


_this_thread = _ThisThread()


@functools.cache
def _tensor_map_format(
    dtype: DType, box: tuple[int, ...], swizzle_bytes: int, traversals: tuple[tuple[int, int, int], ...]
) -> tuple[int, tuple[Any, ...]]:
    """The arguments of the driver's encoder that no size changes: the data type, and all after the strides."""
    (kind, swizzle), array = tensor_map_enumerators(dtype, swizzle_bytes), ctypes.c_uint32 * len(box)
    walk: tuple[Any, ...] = array(*box), array(*[1] * len(box))
    if traversals:
        (lower, upper, strides), corner = zip(*traversals, strict=True), ctypes.c_int * len(traversals)
        walk = corner(*lower), corner(*upper), *box[:2], array(1, *strides, 1)
    return int(getattr(cu.CUtensorMapDataType, kind)), (
        *walk,
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cu.CUtensorMapSwizzle, swizzle)),
        int(_L2_PROMOTION),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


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
        self._handle = int(self._context)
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
        runnable = [arch for arch in ARCHS.values() if self.can_run(arch) and not arch.stand_in]
        if not runnable:
            major, minor = self._capability
            raise UnsupportedError(f"{self.name} is sm_{major}{minor}, and the oldest NVIDIA arch supported is sm_75")
        return max(runnable, key=lambda arch: arch.capability).with_shared_bytes(self._shared_bytes)

    @property
    def driver(self) -> str:
        return "for CUDA {}.{}".format(*divmod(_call(cu.cuDriverGetVersion) // 10, 100))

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

    def tensor_map_encoder(self, shape: TensorMapShape) -> Callable[[int], bytes]:
        kind, tiling = _tensor_map_format(shape.dtype, shape.box, shape.swizzle_bytes, shape.traversals)
        rank, library = len(shape.sizes), _library(waits=False)
        function = library.cuTensorMapEncodeIm2col if shape.traversals else library.cuTensorMapEncodeTiled
        sizes = (ctypes.c_uint64 * rank)(*shape.sizes)
        strides = (ctypes.c_uint64 * rank)(*[stride * shape.dtype.bytes for stride in shape.strides])

        def encode(address: int) -> bytes:
            result = _this_thread.tensor_map
            if status := self._in_context(function, result, kind, rank, c_void_p(address), sizes, strides, *tiling):
                raise _driver.failure(cu.CUresult(status), f"encoding {shape} at {address:#x}")
            return result.raw

        return encode

    def _in_context(self, function: Callable[..., int], *arguments: Any) -> int:
        """Quicker than `_current` where the context is current already."""
        _driver.check_process()
        _library(waits=False).cuCtxGetCurrent(current := _this_thread.context)
        if current[0] == self._handle:
            return function(*arguments)
        with self._current():
            return function(*arguments)

    def check_grid(self, launch: Launch, grid: Sequence[int]) -> None:
        return

    def launch_record(
        self, launch: Launch, function: Any, grid: Sequence[Size], arguments: ArgumentBlock
    ) -> Sequence[tuple[Field, Size]]:
        """A kernel declares its own cluster size."""
        shape, null = [(Field.INT32, x) for x in (*grid, *launch.block, launch.shared_bytes)], (Field.INT64, 0)
        config = [*shape, (Field.STREAM, 0), (Field.POINTER, _ATTRIBUTE_AT), (Field.INT64, int(launch.starts_early))]
        node = [(Field.INT64, int(function)), *shape, (Field.POINTER, _PARAMETERS_AT), null, null, null]
        early_start = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute = [(Field.INT64, int(early_start)), (Field.INT64, 1), *[null] * 7]
        return [*config, *node, *attribute, *((Field.POINTER, offset) for offset in arguments.offsets)]

    def launcher(self, packed: Packed, stream: int) -> Callable[[Any], None]:
        _driver.check_process()
        get_context, launch, own = (
            _library(waits=False).cuCtxGetCurrent,
            _library(waits=True).cuLaunchKernelEx,
            self._handle,
        )
        calls = [
            (c_void_p(at := packed.address + x.record), c_void_p(int(x.function)), c_void_p(at + _PARAMETERS_AT), x)
            for x in packed.launches
        ]

        def launch_all(_: Any) -> None:
            get_context(current := _this_thread.context)
            if is_foreign := current[0] != own:
                _call(cu.cuCtxPushCurrent, self._context)
            try:
                for config, function, parameters, each in calls:
                    if status := launch(config, function, parameters, None):
                        grid = struct.unpack_from("3I", packed.buffer, each.record)
                        shape = f"grid {grid} and block {each.launch.block}"
                        raise _driver.failure(cu.CUresult(status), f"launching {each.launch.entry} with {shape}")
            finally:
                if is_foreign:
                    cu.cuCtxPopCurrent()

        return launch_all

    def build_graph(self, packed: Packed) -> _Graph:
        with self._outside_capture():
            return _Graph(self, packed)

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

    def may_be_capturing(self, stream: int) -> bool:
        ask, answer = _library(waits=False).cuStreamIsCapturing, _this_thread.capture_status
        return bool(self._in_context(ask, c_void_p(stream), answer) or answer[0])


class _Graph:
    def __init__(self, device: CudaDevice, packed: Packed) -> None:
        self._device, self._nodes = device, [c_void_p() for _ in packed.launches]
        graph, self._executable = c_void_p(), c_void_p()  # Updates name the nodes of the graph, so it stays too.
        weakref.finalize(self, _destroy_graph, device, graph, self._executable).atexit = False
        _call_directly("cuGraphCreate", ctypes.byref(graph), 0)
        previous = None
        for node, each in zip(map(ctypes.byref, self._nodes), packed.launches, strict=True):
            overlaps = previous is not None and each.launch.starts_early
            waits_for = (None, 0) if overlaps or previous is None else (previous, 1)
            _call_directly("cuGraphAddKernelNode_v2", node, graph, *waits_for, packed.address + each.record + _NODE_AT)
            if overlaps:
                _call_directly("cuGraphAddDependencies_v2", graph, previous, node, _PROGRAMMATIC_EDGE, 1)
            previous = node
        _call_directly("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, 0)

    def launch(self, stream: int) -> None:
        if status := self._device._in_context(_library(waits=True).cuGraphLaunch, self._executable, c_void_p(stream)):
            raise _driver.failure(cu.CUresult(status), f"launching a graph of {len(self._nodes)} kernels")

    def update(self, packed: Packed, launches: Sequence[int]) -> None:
        set_parameters, start = _library(waits=True).cuGraphExecKernelNodeSetParams_v2, packed.address + _NODE_AT
        with self._device._outside_capture():
            for number in launches:
                parameters = c_void_p(start + packed.launches[number].record)
                if status := set_parameters(self._executable, self._nodes[number], parameters):
                    raise _driver.failure(cu.CUresult(status), "updating a graph")


def _destroy_graph(device: CudaDevice, graph: c_void_p, executable: c_void_p) -> None:
    """The driver lets a replay that is under way end first. An error in a finalizer has no one to go to."""
    with contextlib.suppress(DeviceError), device._outside_capture():
        for name, handle in (("cuGraphExecDestroy", executable), ("cuGraphDestroy", graph)):
            if handle:
                _call_directly(name, handle)
