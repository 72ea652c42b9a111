"""AMD GPUs, through the HIP runtime."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hip import hip

from rockwise.abi.build import Build
from rockwise.abi.description import Launch
from rockwise.base.errors import ArgumentError, DeviceError, UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.runtime.context import ArgumentBlock, Field, Packed, TensorMapShape
from rockwise.runtime.driver import Driver
from rockwise.runtime.hip_library import bind_to_process_runtime
from rockwise.targets.archs import ARCHS, Arch, find_arch

# The markers of hipModuleLaunchKernel's `extra` list, and two flags: macros in the C header.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3
_EVENT_BLOCKING_SYNC, _EVENT_DISABLE_TIMING = 1, 2
# A launch's record has a hipKernelNodeParams, the `extra` list, and the size of the arguments.
_GRID_AT, _EXTRA_AT, _SIZE_AT = 32, 64, 104


def _explain(status: Any) -> str:
    hip.hipGetLastError()  # Clears it, or PyTorch would report it again after its own next launch.
    return status.name


_driver = Driver("HIP", _explain)
_call = _driver.call


def _text(characters: bytes | str) -> str:
    return (characters.decode() if isinstance(characters, bytes) else characters).split("\0")[0]


class HipDevice:
    def __init__(self, ordinal: int) -> None:
        try:
            bind_to_process_runtime()
            count = _call(hip.hipGetDeviceCount)
        except (RuntimeError, OSError) as error:  # The bindings raise these where there is no runtime to call.
            raise DeviceError(f"the HIP runtime cannot be loaded ({error})") from None
        if ordinal >= count:
            raise DeviceError(f"there is no hip:{ordinal}, since the runtime sees {count} GPUs")
        properties = _call(hip.hipGetDeviceProperties, ordinal)
        self._ordinal = ordinal
        self._target = _text(properties.gcnArchName)  # Such as gfx942:sramecc+:xnack-
        self._shared_bytes = properties.sharedMemPerBlock or sys.maxsize
        self._images: list[bytes] = []
        self.name = _text(properties.name)
        self.multiprocessors = properties.multiProcessorCount

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        previous = _call(hip.hipGetDevice)
        _call(hip.hipSetDevice, self._ordinal)
        try:
            yield
        finally:
            hip.hipSetDevice(previous)

    @functools.cached_property
    def arch(self) -> Arch:
        try:
            return find_arch(self._target).with_shared_bytes(self._shared_bytes)
        except ArgumentError:
            known = " ".join(arch.name for arch in ARCHS.values() if arch.vendor == "amd")
            raise UnsupportedError(f"{self.name} is {self._target}, and the AMD archs are {known}") from None

    @property
    def driver(self) -> str:
        release, patch = divmod(_call(hip.hipRuntimeGetVersion), 100_000)
        return f"HIP {release // 100}.{release % 100}.{patch}, for {self._target}"

    def can_run(self, arch: Arch) -> bool:
        return arch.name == self._target.split(":")[0]  # A code object runs on its own arch alone.

    def load(self, build: Build, arch: Arch) -> dict[str, Any]:
        image = build.binary
        self._images.append(image)  # Some versions of the runtime read the image again after it is loaded.
        with self._current():
            module = _call(hip.hipModuleLoadData, image)
            entries = {launch.entry for launch in build.description.launches}
            return {entry: _call(hip.hipModuleGetFunction, module, entry.encode()) for entry in entries}

    def tensor_map_encoder(self, shape: TensorMapShape) -> Callable[[int], bytes]:
        raise UnsupportedError(f"{self.name} has no tensor maps")

    def check_grid(self, launch: Launch, grid: Sequence[int]) -> None:
        if any(blocks * threads >= 2**32 for blocks, threads in zip(grid, launch.block, strict=True)):
            raise UnsupportedError(
                f"{launch.entry} needs {grid} blocks of {launch.block} threads, and HIP counts threads in 32 bits"
            )

    def launch_record(
        self, launch: Launch, function: Any, grid: Sequence[Size], arguments: ArgumentBlock
    ) -> Sequence[tuple[Field, Size]]:
        node = [(Field.INT32, x) for x in launch.block] + [(Field.POINTER, _EXTRA_AT), (Field.INT64, int(function))]
        node += [(Field.INT32, x) for x in grid] + [(Field.INT64, 0), (Field.INT64, launch.shared_bytes)]
        extra = [(Field.INT64, _BUFFER_POINTER), (Field.POINTER, arguments.start)]
        extra += [(Field.INT64, _BUFFER_SIZE), (Field.POINTER, _SIZE_AT), (Field.INT64, _END)]
        return [*node, *extra, (Field.INT64, arguments.size)]

    def launcher(self, packed: Packed, stream: int) -> Callable[[Any], None]:
        _driver.check_process()
        grids = [struct.unpack_from("3I", packed.buffer, each.record + _GRID_AT) for each in packed.launches]

        def launch_all(_: Any) -> None:
            with contextlib.nullcontext() if hip.hipGetDevice()[1] == self._ordinal else self._current():
                for (launch, function, _start, record), grid in zip(packed.launches, grids, strict=True):
                    shape, extra = (*grid, *launch.block, launch.shared_bytes), packed.address + record + _EXTRA_AT
                    (status,) = hip.hipModuleLaunchKernel(function, *shape, stream, None, extra)
                    if int(status):
                        action = f"launching {launch.entry} with grid {grid} and block {launch.block}"
                        raise _driver.failure(status, action)

        return launch_all

    def build_graph(self, packed: Packed) -> _Graph:
        with self._current():
            return _Graph(self, packed)

    def allocate_on_stream(self, size: int, stream: int) -> int:
        with self._current():
            return _driver.allocate(hip.hipMallocAsync, size, stream)

    def zero_on_stream(self, address: int, size: int, stream: int) -> None:
        with self._current():
            _call(hip.hipMemsetAsync, address, 0, size, stream)

    def free_on_stream(self, address: int, stream: int) -> None:
        with self._current():
            _call(hip.hipFreeAsync, address, stream)

    def allocate(self, size: int) -> int:
        with self._current():
            return _driver.allocate(hip.hipMalloc, size)

    def free(self, address: int) -> None:
        # This runs in finalizers, where an error has no one to go to.
        with contextlib.suppress(DeviceError), self._current():
            _call(hip.hipFree, address)

    def copy_to_device(self, address: int, host_address: int, size: int) -> None:
        with self._current():
            _call(hip.hipMemcpy, address, host_address, size, hip.hipMemcpyKind.hipMemcpyHostToDevice)

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        with self._current():
            _call(hip.hipDeviceSynchronize)
            _call(hip.hipMemcpy, host_address, address, size, hip.hipMemcpyKind.hipMemcpyDeviceToHost)

    def _record(self, stream: int, flags: int = 0) -> Any:
        event = _call(hip.hipEventCreateWithFlags, flags | _EVENT_DISABLE_TIMING)
        _call(hip.hipEventRecord, event, stream)
        return event

    def order_streams(self, first: int, second: int) -> None:
        with self._current():
            event = self._record(first)
            try:
                _call(hip.hipStreamWaitEvent, second, event, 0)
            finally:
                hip.hipEventDestroy(event)

    def mark(self, stream: int) -> Callable[[], None]:
        with self._current():
            event = self._record(stream, _EVENT_BLOCKING_SYNC)

        def wait() -> None:
            with self._current():
                try:
                    _call(hip.hipEventSynchronize, event)
                finally:
                    hip.hipEventDestroy(event)

        return wait

    def is_capturing(self, stream: int) -> bool:
        with self._current():
            return bool(int(_call(hip.hipStreamIsCapturing, stream)))

    def may_be_capturing(self, stream: int) -> bool:
        try:
            return self.is_capturing(stream)
        except DeviceError:
            return True


class _Graph:
    def __init__(self, device: HipDevice, packed: Packed) -> None:
        self._device, self._nodes, graph = device, list[Any](), _call(hip.hipGraphCreate, 0)
        weakref.finalize(self, _destroy, hip.hipGraphDestroy, graph).atexit = False
        for each in packed.launches:
            previous = (ctypes.c_void_p * 1)(*map(int, self._nodes[-1:]))
            waits_for = (ctypes.addressof(previous), 1) if self._nodes else (None, 0)
            self._nodes.append(_call(hip.hipGraphAddKernelNode, graph, *waits_for, packed.address + each.record))
        self._executable = _call(hip.hipGraphInstantiateWithFlags, graph, 0)
        weakref.finalize(self, _destroy, hip.hipGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        with self._device._current():
            _call(hip.hipGraphLaunch, self._executable, stream)

    def update(self, packed: Packed, launches: Sequence[int]) -> None:
        with self._device._current():
            for number in launches:
                parameters = packed.address + packed.launches[number].record
                _call(hip.hipGraphExecKernelNodeSetParams, self._executable, self._nodes[number], parameters)


def _destroy(function: Any, handle: Any) -> None:
    with contextlib.suppress(DeviceError):  # An error in a finalizer has no one to go to.
        _call(function, handle)
