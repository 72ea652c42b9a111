"""What the CUDA and the HIP runtime must do alike."""

import sys
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise.abi.description import Integer, Pointer, Workspace
from rockwise.runtime.arrays import read_array
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant
from support.stand_in_drivers import OUT_OF_MEMORY, array_at

X = np.random.default_rng(0).standard_normal(100).astype(np.float32)


def address_of(array):
    return read_array(array, 0)[0]


class Foreign:
    """An array of a library that Rockwise has never heard of."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **options)


@pytest.fixture
def cupy(driver, monkeypatch):
    """As much of CuPy as the runtime reads, with a current stream that a test can set."""

    class Array:
        def __init__(self, host, offset=0):
            self.memory = rw.to_device(host)
            self.shape, self.strides, self.dtype = host[offset:].shape, host.strides, host.dtype
            self.data = SimpleNamespace(ptr=address_of(self.memory) + offset * host.itemsize)
            self.device = SimpleNamespace(id=0)

    stream = SimpleNamespace(ptr=0)
    runtime = SimpleNamespace(is_hip=driver.arch == "gfx942")
    cuda = SimpleNamespace(runtime=runtime, get_current_stream=lambda device: stream)
    monkeypatch.setitem(sys.modules, "cupy", module := SimpleNamespace(ndarray=Array, cuda=cuda, stream=stream))
    return module


@pytest.mark.parametrize(
    "host",
    [
        X.reshape(4, 25),
        X.reshape(4, 25).T,
        X.reshape(2, 5, 10).swapaxes(1, 2),
        X.reshape(10, 10)[::-3, 1::2],
        np.broadcast_to(X[:3], (4, 3)),
        X.astype(ml_dtypes.bfloat16),
        X.astype(">f4"),
        X[:0].reshape(3, 0),
        X[7],
    ],
)
def test_to_device_and_back(driver, host):
    back = rw.to_device(host).numpy()
    assert back.shape == host.shape and back.dtype == host.dtype.newbyteorder("=")
    np.testing.assert_array_equal(back.astype(np.float64), host.astype(np.float64))


def test_to_device_keeps_a_transposed_matrix_transposed(driver):
    assert read_array(rw.to_device(X.reshape(4, 25).T), 0)[1].strides == (1, 25)


def test_memory_lives_as_long_as_its_array_or_a_capsule(driver):
    array = rw.to_device(X)
    address, capsule = address_of(array), array.__dlpack__(max_version=(1, 0))
    del array
    assert address in driver.memory
    del capsule
    assert address not in driver.memory


def test_a_call_launches_with_the_described_grid_and_arguments(driver):
    x = rw.to_device(X)
    driver.log.clear()
    y = described_kernel(arch=driver.arch)(x)
    assert driver.log == [("launch", 0)]  # And does not synchronise.
    (launch,) = driver.launches
    assert (launch.grid, launch.block) == ((2, 1, 1), (64, 1, 1))
    assert launch.arguments == (address_of(x), 100, address_of(y))
    np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_new_arrays_and_sizes_reuse_the_loaded_code(driver):
    kernel = described_kernel(arch=driver.arch)
    for host in (X, X + 1, X[:33], X):
        np.testing.assert_array_equal(kernel(rw.to_device(host)).numpy(), 2 * host)
    assert len(driver.images) == 1


def test_formulas_see_the_multiprocessor_count_and_64_bits(driver):
    driver.kernels["double"] = "iqi", lambda *arguments: None
    arguments = Integer("0 - n", 32), Integer("n * 1000000000000", 64), Integer("x.stride0", 32)
    launch = replace(DOUBLE_LAUNCH, grid=("min(n, multiprocessors)", "2", "3"), arguments=arguments, shared_bytes=60000)
    described_kernel(described_variant(launch), arch=driver.arch)(rw.to_device(X))
    (seen,) = driver.launches
    assert (seen.grid, seen.shared_bytes, seen.arguments) == ((7, 2, 3), 60000, (-100, 10**14, 1))


def test_the_arrays_device_is_used_and_the_callers_is_restored(driver):
    kernel = described_kernel(arch=driver.arch)
    for device in (1, 0, 1):
        np.testing.assert_array_equal(kernel(rw.to_device(X, device=device)).numpy(), 2 * X)
    assert [launch.device for launch in driver.launches] == [1, 0, 1]
    assert driver.device == 0 if driver.arch == "gfx942" else (driver.contexts, driver.capture_mode) == ([], 0)


def test_each_call_takes_the_current_stream(driver, cupy):
    kernel, x, y = described_kernel(arch=driver.arch), cupy.ndarray(X), cupy.ndarray(X * np.nan)
    for cupy.stream.ptr in (0x7000_0000_1000, 0, 0x2000):
        assert kernel(x, out=y) is y
    assert [launch.stream for launch in driver.launches] == [0x7000_0000_1000, 0, 0x2000]


def test_a_dlpack_producer_is_told_the_stream(driver, cupy):
    x, y = Foreign(rw.to_device(X)), cupy.ndarray(X * np.nan)
    cupy.stream.ptr = 0x2000
    driver.log.clear()
    described_kernel(arch=driver.arch)(x, out=y)
    assert x.streams == [0x2000]
    assert driver.log[:4] == [("record", 0), ("wait", 0x2000), ("destroy event",), ("launch", 0x2000)]
    np.testing.assert_array_equal(y.memory.numpy(), 2 * X)


def test_the_streams_of_two_libraries_wait_for_each_other(driver, cupy):
    x, y, kernel = cupy.ndarray(X), rw.to_device(X * np.nan), described_kernel(arch=driver.arch)
    cupy.stream.ptr = 0x2000
    driver.log.clear()
    kernel(x, out=y)
    steps = [entry for entry in driver.log if entry != ("destroy event",)]
    assert steps == [("record", 0), ("wait", 0x2000), ("launch", 0x2000), ("record", 0x2000), ("wait", 0)]
    driver.capturing.add(0x2000)
    driver.log.clear()
    kernel(x, out=y)
    assert driver.log == [("launch", 0x2000)]


def test_memory_that_a_capsule_owns_lives_until_the_kernel_has_ended(driver, cupy):
    class Lazy(Foreign):
        def __dlpack__(self, **options):
            weakref.finalize(array := rw.to_device(X), is_freed.set)
            return array.__dlpack__(**options)

    is_freed, y = threading.Event(), cupy.ndarray(X * np.nan)
    driver.work_has_ended.clear()
    described_kernel(arch=driver.arch)(Lazy(y.memory), out=y)
    was_freed_early = is_freed.is_set()
    driver.work_has_ended.set()
    assert not was_freed_early and is_freed.wait(60)
    np.testing.assert_array_equal(y.memory.numpy(), 2 * X)


def test_a_write_to_an_array_of_an_unknown_library_has_ended_when_the_call_returns(driver):
    described_kernel(arch=driver.arch)(rw.to_device(X), out=Foreign(rw.to_device(X)))
    assert ("wait on the host",) in driver.log[driver.log.index(("launch", 0)) :]


def test_dlpack_arrays_alone_use_the_default_stream(driver):
    x = Foreign(rw.to_device(X))
    np.testing.assert_array_equal(described_kernel(arch=driver.arch)(x).numpy(), 2 * X)
    assert x.streams == [0 if driver.arch == "gfx942" else 1]


def test_the_variant_follows_the_address(driver, cupy):
    driver.kernels["wide"] = driver.kernels["double"]
    wide = described_variant(replace(DOUBLE_LAUNCH, entry="wide"), name="wide", guards=("x.address % 16 == 0",))
    kernel, y = described_kernel(wide, described_variant(), arch=driver.arch), rw.to_device(X[:96])
    for offset in (4, 1, 0):
        kernel(cupy.ndarray(X[: 96 + offset], offset), out=y)
        np.testing.assert_array_equal(y.numpy(), 2 * X[offset : 96 + offset])
    assert [launch.entry for launch in driver.launches] == ["wide", "double", "wide"]


def test_a_workspace_is_made_zeroed_and_freed_in_stream_order(driver, cupy):
    def accumulate(x, n, total):
        array_at(total, n, "float32")[:] += array_at(x, n, "float32")

    driver.kernels["accumulate"] = "QiQ", accumulate
    first = replace(DOUBLE_LAUNCH, entry="accumulate", arguments=(Pointer("x"), Integer("n", 32), Pointer("total")))
    second = replace(DOUBLE_LAUNCH, arguments=(Pointer("total"), Integer("n", 32), Pointer("y")))
    variant = described_variant(first, second, workspaces=(Workspace("total", "4 * n", zeroed=True),))
    kernel, x, y = described_kernel(variant, arch=driver.arch), cupy.ndarray(X), cupy.ndarray(X * np.nan)
    for cupy.stream.ptr in (64, 128):
        driver.log.clear()
        kernel(x, out=y)
        steps = [("allocate", 512), ("zero", 512), ("launch",), ("launch",), ("free",)]  # 400 bytes, aligned.
        assert driver.log == [(*step, cupy.stream.ptr) for step in steps]
        np.testing.assert_array_equal(y.memory.numpy(), 2 * X)


def test_nothing_is_launched_for_empty_arrays_or_an_empty_grid(driver):
    assert described_kernel(arch=driver.arch)(rw.to_device(X[:0])).shape == (0,)
    never = replace(DOUBLE_LAUNCH, grid=("n // 1000", "1", "1"), arguments=(Integer("1 // (n // 1000)", 32),))
    described_kernel(described_variant(never), arch=driver.arch)(rw.to_device(X))
    assert not driver.launches


def test_a_loaded_kernel_runs(driver, tmp_path):
    described_kernel(arch=driver.arch).save(tmp_path / "double.rock")
    np.testing.assert_array_equal(rw.load(tmp_path / "double.rock")(rw.to_device(X)).numpy(), 2 * X)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"grid": ("1", "n * 1000", "1")}, rw.UnsupportedError, r"needs a grid of \(1, 100000, 1\)"),
        ({"arguments": (Integer("n * 100000000", 32),)}, rw.ArgumentError, "does not fit the kernel's 32-bit"),
    ],
)
def test_a_launch_that_would_be_cut_short_is_refused(driver, change, error, message):
    with pytest.raises(error, match=message):
        described_kernel(described_variant(replace(DOUBLE_LAUNCH, **change)), arch=driver.arch)(rw.to_device(X))
    assert not driver.launches


def test_wrong_devices_are_refused(driver):
    kernel, x = described_kernel(arch=driver.arch), rw.to_device(X)
    with pytest.raises(rw.ArgumentError, match=r"one device, but x is on \w+:0, y is on the host"):
        kernel(x, out=X.copy())
    with pytest.raises(rw.ArgumentError, match=r"x is on \w+:0, y is on \w+:1"):
        kernel(x, out=rw.to_device(X, device=1))
    with pytest.raises(rw.UnsupportedError, match=f"compiled for gfx1100, .*Stand-in GPU.* for {driver.arch}"):
        described_kernel(arch="gfx1100")(x)
    with pytest.raises(rw.DeviceError, match="sees 2 GPUs"):
        rw.to_device(X, device=2)


def test_driver_errors_are_named(driver):
    x, y = rw.to_device(X), rw.to_device(X)
    driver.failures = dict.fromkeys(
        ["cuMemAlloc", "hipMalloc", "cuLaunchKernelEx", "hipModuleLaunchKernel"], OUT_OF_MEMORY
    )
    with pytest.raises(rw.DeviceError, match=r"(?i)(cuMemAlloc|hipMalloc) failed with \w+out_?of_?memory"):
        rw.to_device(X)
    with pytest.raises(rw.DeviceError, match=r"launching double with grid \(2, 1, 1\) and block \(64, 1, 1\) failed"):
        described_kernel(arch=driver.arch)(x, out=y)


def test_no_gpu_gives_both_vendors_reasons(driver):
    driver.gpus = 0
    with pytest.raises(rw.DeviceError, match=r"found no GPU: .*CUDA_ERROR_NO_DEVICE.*; .*hip"):
        rw.to_device(X)
