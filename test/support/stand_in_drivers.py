"""Stand-ins for libcuda and libamdhip64, so that the runtimes can be tested through the vendors' real bindings.

The libraries that `build` makes only forward each call to a method here. Device memory is host memory, and a launch
runs whatever Python function a test has given its entry point. Bindings keep their library for the life of the
process, so the tests that load these have a process of their own.
"""

import ctypes
import importlib.util
import itertools
import struct
import subprocess
import sys
import threading
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_IMAGE, INVALID_CONTEXT = 1, 2, 100, 200, 201
CAPTURE_UNSUPPORTED = 900


def read(address, layout):
    return struct.unpack(f"<{layout}", ctypes.string_at(address, struct.calcsize(f"<{layout}")))


def write(address, layout, *values):
    data = struct.pack(f"<{layout}", *values)
    ctypes.memmove(address, data, len(data))


def array_at(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


@dataclass(frozen=True)
class SeenLaunch:
    entry: str
    device: int
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    arguments: tuple


def _per_thread(name, default):
    """For state that the real driver keeps for each thread."""
    return property(
        lambda driver: vars(driver.this_thread).setdefault(name, default()),
        lambda driver, value: setattr(driver.this_thread, name, value),
    )


class Driver:
    """What both vendors share. Methods named cu... or hip... are the library, and None means success."""

    def __init__(self):
        self.reset(gpus=0)

    def reset(self, gpus):
        self.gpus, self.this_thread = gpus, threading.local()
        self.kernels = {}  # By entry point: the `struct` layouts of its arguments, and what it does with them.
        self.failures = {}  # The status that a function is to return, by its name.
        self.launches, self.images, self.log, self.errors = [], [], [], []
        self.memory, self.functions = {}, [None]
        self.capturing, self.work_has_ended = set(), threading.Event()
        self.work_has_ended.set()
        self.graphs, self.next_handle = {}, itertools.count(1).__next__

    def create_graph(self, result):
        self.graphs[handle := self.next_handle()] = SimpleNamespace(nodes={}, edges={})
        write(result, "Q", handle)

    def add_node(self, result, graph, dependencies, count, parameters):
        """The driver copies the arguments now."""
        self.graphs[graph].nodes[node := self.next_handle()] = self.read_node(parameters)
        self.graphs[graph].edges |= {(earlier, node): "plain" for earlier in read(dependencies, f"{count}Q")}
        write(result, "Q", node)

    def instantiate(self, result, graph):
        nodes, edges = self.graphs[graph].nodes, self.graphs[graph].edges
        assert sorted(edges) == list(itertools.pairwise(nodes)), "the nodes are no chain"
        self.graphs[handle := self.next_handle()] = SimpleNamespace(nodes=dict(nodes), edges=edges)
        self.log.append(("instantiate", *edges.values()))
        write(result, "Q", handle)

    def update_node(self, executable, node, parameters):
        assert node in self.graphs[executable].nodes
        self.graphs[executable].nodes[node] = self.read_node(parameters)
        self.log.append(("update",))

    def replay(self, executable, stream):
        if stream in self.capturing:
            return CAPTURE_UNSUPPORTED
        self.log.append(("replay", stream))
        for entry, arguments in list(self.graphs[executable].nodes.values()):
            self.kernels[entry][1](*arguments)
        return None

    def destroy_graph(self, handle):
        self.graphs.pop(handle, None)  # That of an earlier test is gone already.

    def allocate(self, result, size):
        block = np.full(size + 256, 0xFF, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.memory[address] = block
        write(result, "Q", address)

    def free(self, address):
        return INVALID_VALUE if self.memory.pop(address, None) is None else None

    def find_function(self, result, name):
        write(result, "Q", len(self.functions))
        self.functions.append((name.decode(), self.device))

    def launch(self, function, shape, stream, read_arguments):
        entry, loaded_on = self.functions[function]
        assert loaded_on == self.device, "the function belongs to another device"
        layouts, body = self.kernels[entry]
        arguments = read_arguments(layouts)
        self.launches.append(SeenLaunch(entry, self.device, shape[:3], shape[3:6], shape[6], stream or 0, arguments))
        self.log.append(("launch", stream or 0))
        body(*arguments)


class Cuda(Driver):
    library = "libcuda.so.1"
    contexts, capture_mode = _per_thread("contexts", list), _per_thread("capture_mode", int)

    def reset(self, gpus):
        super().reset(gpus)
        self.capability, self.refuses_cubins, self.capture_mode = (9, 0), False, 0
        self.contexts, self.shared_limits, self.shared_bytes = [], {}, None
        self.version, self.loads_lazily = 13000, False

    @property
    def device(self):
        assert self.contexts, "no context is current"
        return self.contexts[-1] - 1000

    def cuGetProcAddress_v2(self, name: c_char_p, result: c_void_p):
        function = self.callbacks.get(name.decode())
        write(result, "Q", ctypes.cast(function, c_void_p).value if function else 0)

    def cuDriverGetVersion(self, result: c_void_p):
        write(result, "i", self.version)

    def cuGetErrorString(self, status: c_int, result: c_void_p):
        write(result, "Q", ctypes.cast(b"the driver's own words", c_void_p).value)

    def cuInit(self, flags: c_uint):
        return None if self.gpus else NO_DEVICE

    def cuDeviceGetCount(self, result: c_void_p):
        write(result, "i", self.gpus)

    def cuDeviceGet(self, result: c_void_p, ordinal: c_int):
        write(result, "i", ordinal)

    def cuDeviceGetName(self, result: c_void_p, length: c_int, device: c_int):
        write(result, "16s", b"Stand-in GPU")

    def cuDeviceGetAttribute(self, result: c_void_p, attribute: c_int, device: c_int):
        shared_bytes = self.shared_bytes or (232448 if self.capability[0] in (9, 10) else 101376)
        write(result, "i", {16: 7, 75: self.capability[0], 76: self.capability[1], 97: shared_bytes}[attribute])

    def cuDevicePrimaryCtxRetain(self, result: c_void_p, device: c_int):
        write(result, "Q", 1000 + device)

    def cuCtxPushCurrent(self, context: c_size_t):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, result: c_void_p):
        write(result, "Q", self.contexts.pop())

    def cuCtxGetCurrent(self, result: c_void_p):
        write(result, "Q", self.contexts[-1] if self.contexts else 0)

    def cuCtxSynchronize(self):
        self.log.append(("synchronize", self.device))

    def cuStreamSynchronize(self, stream: c_size_t):
        self.log.append(("synchronize", self.device))

    def cuThreadExchangeStreamCaptureMode(self, mode: c_void_p):
        previous, (self.capture_mode,) = self.capture_mode, read(mode, "i")
        write(mode, "i", previous)

    def cuModuleLoadData(self, result: c_void_p, image: c_char_p):
        assert self.capture_mode == 2, "this would ruin a capture under way"
        if self.refuses_cubins and image.startswith(b"\x7fELF") and not self.loads_lazily:
            return INVALID_IMAGE
        self.images.append(image)
        return write(result, "Q", 1 + self.device)

    def cuModuleGetFunction(self, result: c_void_p, module: c_size_t, name: c_char_p):
        if self.refuses_cubins and self.images[-1].startswith(b"\x7fELF"):
            return INVALID_IMAGE
        return self.find_function(result, name)

    def cuFuncSetAttribute(self, function: c_size_t, attribute: c_int, value: c_int):
        assert attribute == 8
        self.shared_limits[function] = value

    def cuLaunchKernelEx(self, config: c_size_t, function: c_size_t, parameters: c_size_t, extra: c_size_t):
        gx, gy, gz, x, y, z, shared_bytes, stream = read(config, "7I4xQ")

        def read_arguments(layouts):
            pointers = read(parameters, f"{len(layouts)}Q")
            return tuple(read(pointer, layout)[0] for pointer, layout in zip(pointers, layouts, strict=True))

        if extra or shared_bytes > self.shared_limits.get(function, 48 * 1024):
            return INVALID_VALUE
        return self.launch(function, (gx, gy, gz, x, y, z, shared_bytes), stream, read_arguments)

    def read_node(self, parameters):
        function, *_, pointers, extra, kernel, context = read(parameters, "Q7I4x4Q")
        assert not (extra or kernel or context) and self.capture_mode == 2
        entry, _ = self.functions[function]
        layouts = self.kernels[entry][0]
        return entry, [read(x, y)[0] for x, y in zip(read(pointers, f"{len(layouts)}Q"), layouts, strict=True)]

    def cuGraphCreate(self, result: c_void_p, flags: c_uint):
        self.create_graph(result)

    def cuGraphAddKernelNode_v2(
        self, result: c_void_p, graph: c_size_t, dependencies: c_size_t, count: c_size_t, parameters: c_size_t
    ):
        self.add_node(result, graph, dependencies, count, parameters)

    def cuGraphAddDependencies_v2(
        self, graph: c_size_t, first: c_size_t, second: c_size_t, data: c_size_t, count: c_size_t
    ):
        assert count == 1 and read(data, "8B") == (1, 0, 1, 0, 0, 0, 0, 0)
        self.graphs[graph].edges[read(first, "Q")[0], read(second, "Q")[0]] = "programmatic"

    def cuGraphInstantiateWithFlags(self, result: c_void_p, graph: c_size_t, flags: c_size_t):
        self.instantiate(result, graph)

    def cuGraphExecKernelNodeSetParams_v2(self, executable: c_size_t, node: c_size_t, parameters: c_size_t):
        self.update_node(executable, node, parameters)

    def cuGraphLaunch(self, executable: c_size_t, stream: c_size_t):
        assert self.contexts
        return self.replay(executable, stream)

    def cuGraphDestroy(self, graph: c_size_t):
        self.destroy_graph(graph)

    cuGraphExecDestroy = cuGraphDestroy

    def cuTensorMapEncodeTiled(
        self, result: c_void_p, dtype: c_int, rank: c_uint, address: c_size_t, sizes: c_void_p, strides: c_void_p,
        box: c_void_p, steps: c_void_p, interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int,
    ):  # fmt: skip
        """A real map is opaque. This one spells out its fields."""
        byte_strides = read(strides, f"{rank - 1}Q")
        if any(x % 16 or x >= 2**40 for x in byte_strides) or address % 16 or interleave or fill:
            return INVALID_VALUE
        assert set(read(steps, f"{rank}I")) == {1} and self.contexts
        fields = dtype, address, read(sizes, f"{rank}Q"), byte_strides, read(box, f"{rank}I"), swizzle
        return write(result, "128s", repr(fields).encode())

    def cuMemAlloc(self, result: c_void_p, size: c_size_t):
        return self.allocate(result, size) if self.contexts else INVALID_CONTEXT

    def cuMemFree(self, address: c_size_t):
        return self.free(address)

    def cuMemcpyHtoD(self, target: c_size_t, source: c_size_t, size: c_size_t):
        ctypes.memmove(target, source, size)

    cuMemcpyDtoH = cuMemcpyHtoD

    def cuMemPoolCreate(self, result: c_void_p, properties: c_void_p):
        assert read(properties, "4i") == (1, 0, 1, self.device)  # Pinned, not shared, on this device.
        write(result, "Q", 1)

    def cuMemPoolSetAttribute(self, pool: c_size_t, attribute: c_int, value: c_void_p):
        assert attribute == 4 and read(value, "Q")[0] > 0

    def cuMemAllocFromPoolAsync(self, result: c_void_p, size: c_size_t, pool: c_size_t, stream: c_size_t):
        self.log.append(("allocate", size, stream))
        self.allocate(result, size)

    def cuMemsetD8Async(self, address: c_size_t, byte: ctypes.c_ubyte, size: c_size_t, stream: c_size_t):
        self.log.append(("zero", size, stream))
        ctypes.memset(address, byte, size)

    def cuMemFreeAsync(self, address: c_size_t, stream: c_size_t):
        self.log.append(("free", stream))
        return self.free(address)

    def cuEventCreate(self, result: c_void_p, flags: c_uint):
        write(result, "Q", 1)

    def cuEventRecord(self, event: c_size_t, stream: c_size_t):
        self.log.append(("record", stream))

    def cuStreamWaitEvent(self, stream: c_size_t, event: c_size_t, flags: c_uint):
        self.log.append(("wait", stream))

    def cuEventSynchronize(self, event: c_size_t):
        self.work_has_ended.wait()
        self.log.append(("wait on the host",))

    def cuStreamIsCapturing(self, stream: c_size_t, result: c_void_p):
        write(result, "i", stream in self.capturing)

    def cuEventDestroy(self, event: c_size_t):
        self.log.append(("destroy event",))


class Hip(Driver):
    library = "libamdhip64.so"
    device = _per_thread("device", int)

    def reset(self, gpus):
        super().reset(gpus)
        self.device, self.target, self.argument_buffers = 0, b"gfx942:sramecc+:xnack-", []
        self.shared_bytes = 65536

    def hipGetDeviceCount(self, result: c_void_p):
        write(result, "i", self.gpus)
        return None if self.gpus else NO_DEVICE

    def hipGetDevicePropertiesR0600(self, properties: c_void_p, ordinal: c_int):
        write(properties, "256s", b"Stand-in GPU")
        write(properties + 296, "Q", self.shared_bytes)  # sharedMemPerBlock
        write(properties + 388, "i", 7)  # multiProcessorCount
        write(properties + 1160, "256s", self.target)  # gcnArchName

    def hipRuntimeGetVersion(self, result: c_void_p):
        write(result, "i", 60443482)

    def hipGetLastError(self):
        self.log.append(("clear error",))

    def hipGetDevice(self, result: c_void_p):
        write(result, "i", self.device)

    def hipSetDevice(self, ordinal: c_int):
        self.device = ordinal

    def hipDeviceSynchronize(self):
        self.log.append(("synchronize", self.device))

    def hipModuleLoadData(self, result: c_void_p, image: c_size_t):
        self.images.append(image)
        write(result, "Q", 1 + self.device)

    def hipModuleGetFunction(self, result: c_void_p, module: c_size_t, name: c_char_p):
        self.find_function(result, name)

    def hipModuleLaunchKernel(
        self, function: c_size_t, gx: c_uint, gy: c_uint, gz: c_uint, x: c_uint, y: c_uint, z: c_uint,
        shared_bytes: c_uint, stream: c_size_t, parameters: c_size_t, extra: c_size_t,
    ):  # fmt: skip
        pointer_marker, buffer, size_marker, size, end_marker = read(extra, "5Q")
        assert not parameters and (pointer_marker, size_marker, end_marker) == (1, 2, 3)
        self.argument_buffers.append(data := ctypes.string_at(buffer, read(size, "Q")[0]))
        shape = gx, gy, gz, x, y, z, shared_bytes
        self.launch(function, shape, stream, lambda layouts: struct.unpack_from("@" + "".join(layouts), data))

    def read_node(self, parameters):
        *_, extra, function, _, _, _, pointers, _ = read(parameters, "3I4x2Q3I4xQI")
        _, buffer, _, size, _ = read(extra, "5Q")
        assert not pointers
        entry, _ = self.functions[function]
        return entry, struct.unpack_from(
            "@" + "".join(self.kernels[entry][0]), ctypes.string_at(buffer, read(size, "Q")[0])
        )

    hipGraphCreate, hipGraphAddKernelNode = Cuda.cuGraphCreate, Cuda.cuGraphAddKernelNode_v2
    hipGraphInstantiateWithFlags = Cuda.cuGraphInstantiateWithFlags
    hipGraphExecKernelNodeSetParams = Cuda.cuGraphExecKernelNodeSetParams_v2
    hipGraphDestroy = hipGraphExecDestroy = Cuda.cuGraphDestroy

    def hipGraphLaunch(self, executable: c_size_t, stream: c_size_t):
        return self.replay(executable, stream)

    def hipMalloc(self, result: c_void_p, size: c_size_t):
        self.allocate(result, size)

    def hipMallocAsync(self, result: c_void_p, size: c_size_t, stream: c_size_t):
        self.log.append(("allocate", size, stream))
        self.allocate(result, size)

    def hipMemcpy(self, target: c_size_t, source: c_size_t, size: c_size_t, direction: c_int):
        assert {1: target, 2: source}[direction] in self.memory
        ctypes.memmove(target, source, size)

    def hipMemsetAsync(self, address: c_size_t, byte: c_int, size: c_size_t, stream: c_size_t):
        self.log.append(("zero", size, stream))
        ctypes.memset(address, byte, size)

    hipFree, hipFreeAsync = Cuda.cuMemFree, Cuda.cuMemFreeAsync
    hipEventCreateWithFlags, hipEventRecord = Cuda.cuEventCreate, Cuda.cuEventRecord
    hipEventSynchronize, hipStreamIsCapturing = Cuda.cuEventSynchronize, Cuda.cuStreamIsCapturing
    hipStreamWaitEvent, hipEventDestroy = Cuda.cuStreamWaitEvent, Cuda.cuEventDestroy


def _functions_of(kind):
    return [name for name in vars(kind) if name.startswith(("cu", "hip"))]


def build(kind, folder):
    """Compiles the library. Each function passes on twelve words, whether or not its caller gave so many."""
    words = [f"a{index}" for index in range(12)]
    source = ["int (*table[64])(" + ", ".join(["long"] * 12) + ");"]
    for slot, name in enumerate(_functions_of(kind)):
        source.append(f"int {name}(long {', long '.join(words)}) {{ return table[{slot}]({', '.join(words)}); }}")
    (source_file := folder / f"{kind.__name__}.c").write_text("\n".join(source))
    compiler = [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else ["cc"]
    flags = ["-O1", "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{kind.library}"]
    subprocess.run([*compiler, *flags, "-o", folder / kind.library, source_file], check=True)


def load(kind, folder):
    """A driver that answers the calls to the library in `folder`."""
    driver = kind()
    driver.callbacks = {name: _callback(driver, name) for name in _functions_of(kind)}
    table = (c_void_p * 64).in_dll(ctypes.CDLL(str(folder / kind.library)), "table")
    for slot, callback in enumerate(driver.callbacks.values()):
        table[slot] = ctypes.cast(callback, c_void_p)
    return driver


def _callback(driver, name):
    method = getattr(driver, name)

    def call(*arguments):
        try:
            return driver.failures.get(name) or method(*arguments) or 0
        except Exception as error:  # It cannot pass through C.
            driver.errors.append(error)
            return INVALID_VALUE

    return ctypes.CFUNCTYPE(c_int, *method.__annotations__.values())(call)
