"""Stand-in drivers that touch no memory and only record, so that two runtimes can be compared on made-up addresses."""

import ctypes
import hashlib
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p

from rockwise.abi.description import TensorMap
from support.stand_in_drivers import INVALID_IMAGE, INVALID_VALUE, Cuda, Hip, read, write

WORKSPACE = 0x7700_0000_0000


def _with_inherited_functions(kind):
    """A stand-in library exports only what its own class defines."""
    for name in dir(kind):
        if name.startswith(("cu", "hip")):
            setattr(kind, name, getattr(kind, name))
    return kind


def _lies_at(data, address):
    """In small steps, so that it stops at the end of a shorter image."""
    steps = range(0, len(data), 16)
    return all(ctypes.string_at(address + at, len(data[at : at + 16])) == data[at : at + 16] for at in steps)


class _Recorder:
    def reset(self, gpus):
        super().reset(gpus)
        self.variants, self.modules, self.loads, self.while_loading = [], {}, [], lambda: None

    def _load(self, result, image):
        self.while_loading()
        forms = [(x, kind) for x in self.variants for kind in ("binary", "asm")]
        variant, kind = next((x, y) for x, y in forms if _lies_at(x.binary if y == "binary" else x.asm.encode(), image))
        if kind == "binary" and getattr(self, "refuses_cubins", False):
            return INVALID_IMAGE
        self.loads.append((variant.name, kind, self.device))
        self.modules[len(self.loads)] = variant, kind, self.device
        return write(result, "Q", len(self.loads))

    def _unload(self, module: c_size_t):
        assert self.modules.pop(module)[2] == self.device
        self.log.append(("unload",))

    def _find(self, result: c_void_p, module: c_size_t, name: c_char_p):
        write(result, "Q", len(self.functions))
        self.functions.append((module, name.decode()))

    def _code_of(self, function):
        """What runs, and the size of each of its arguments."""
        module, entry = self.functions[function]
        variant, kind, device = self.modules[module]
        assert device == self.device, "the function belongs to another device"
        launch = next(x for x in variant.description.launches if x.entry == entry)
        sizes = [128 if isinstance(x, TensorMap) else getattr(x, "bits", 64) // 8 for x in launch.arguments]
        return (variant.name, kind, entry), sizes

    def _allocate(self, result: c_void_p, size: c_size_t, stream: c_size_t):
        self.log.append(("allocate", size, stream))
        write(result, "Q", WORKSPACE)

    def _zero(self, address: c_size_t, byte: ctypes.c_ubyte, size: c_size_t, stream: c_size_t):
        self.log.append(("zero", address, byte, size, stream))

    def _free(self, address: c_size_t, stream: c_size_t):
        self.log.append(("free", address, stream))


@_with_inherited_functions
class RecordingCuda(_Recorder, Cuda):
    cuModuleUnload, cuModuleGetFunction = _Recorder._unload, _Recorder._find
    cuMemAllocAsync, cuMemsetD8Async, cuMemFreeAsync = _Recorder._allocate, _Recorder._zero, _Recorder._free

    def reset(self, gpus):
        super().reset(gpus)
        self.resets, self.load_modes = 0, set()

    def select(self, device):
        self.contexts[:] = [1000 + device]

    def cuCtxGetId(self, context: c_size_t, result: c_void_p):
        write(result, "Q", context + 100 * self.resets)

    def cuCtxGetDevice(self, result: c_void_p):
        write(result, "i", self.device)

    def cuModuleLoadData(self, result: c_void_p, image: c_size_t):
        self.load_modes.add(self.capture_mode)
        return self._load(result, image)

    def cuMemAllocFromPoolAsync(self, result: c_void_p, size: c_size_t, pool: c_size_t, stream: c_size_t):
        self._allocate(result, size, stream)

    def cuLaunchKernelEx(self, config: c_size_t, function: c_size_t, parameters: c_size_t, extra: c_size_t):
        *shape, stream, attributes, count = read(config, "7I4xQQI")
        code, sizes = self._code_of(function)
        pointers = read(parameters, f"{len(sizes)}Q") if sizes else ()
        arguments = [ctypes.string_at(*each) for each in zip(pointers, sizes, strict=True)]
        settings = [read(attributes + 72 * index, "i4xi") for index in range(count)]
        assert not extra and shape[6] <= self.shared_limits[function]
        self.log.append(("launch", code, shape, stream, arguments, settings))

    def cuTensorMapEncodeTiled(
        self, result: c_void_p, dtype: c_int, rank: c_uint, address: c_size_t, sizes: c_void_p, strides: c_void_p,
        box: c_void_p, steps: c_void_p, interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int,
    ):  # fmt: skip
        if address % 16:
            return INVALID_VALUE
        lists = read(sizes, f"{rank}Q"), read(strides, f"{rank - 1}Q"), read(box, f"{rank}I"), read(steps, f"{rank}I")
        fields = dtype, address, lists, interleave, swizzle, promotion, fill
        return write(result, "128s", hashlib.shake_128(repr(fields).encode()).digest(128))

    def cuTensorMapEncodeIm2col(
        self, result: c_void_p, dtype: c_int, rank: c_uint, address: c_size_t, sizes: c_void_p, strides: c_void_p,
        lower: c_void_p, upper: c_void_p, channels: c_uint, pixels: c_uint, steps: c_void_p, interleave: c_int,
        swizzle: c_int, promotion: c_int, fill: c_int,
    ):  # fmt: skip
        corners = read(lower, f"{rank - 2}i"), read(upper, f"{rank - 2}i")
        lists = read(sizes, f"{rank}Q"), read(strides, f"{rank - 1}Q"), corners, read(steps, f"{rank}I")
        fields = dtype, address, lists, channels, pixels, interleave, swizzle, promotion, fill
        return write(result, "128s", hashlib.shake_128(repr(fields).encode()).digest(128))


@_with_inherited_functions
class RecordingHip(_Recorder, Hip):
    hipModuleUnload, hipModuleGetFunction = _Recorder._unload, _Recorder._find
    hipMallocAsync, hipMemsetAsync, hipFreeAsync = _Recorder._allocate, _Recorder._zero, _Recorder._free

    def select(self, device):
        self.device = device

    def hipGetErrorString(self, status: c_int):
        """A callback cannot return a pointer, so this gives null."""

    def hipModuleLoadData(self, result: c_void_p, image: c_size_t):
        return self._load(result, image)

    def launch(self, function, shape, stream, read_arguments):
        self.log.append(("launch", self._code_of(function)[0], shape, stream, self.argument_buffers[-1]))
