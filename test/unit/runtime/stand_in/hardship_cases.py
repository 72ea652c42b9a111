"""Threads, forks and a GPU that is out of memory."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import rockwise as rw
from rockwise.abi.description import Integer, Pointer, Workspace
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant
from support.processes import at_once, in_fork
from support.stand_in_drivers import OUT_OF_MEMORY

X = np.random.default_rng(0).standard_normal(100).astype(np.float32)


def four_times(driver, workspace_bytes="4 * n"):
    first = replace(DOUBLE_LAUNCH, arguments=(Pointer("x"), Integer("n", 32), Pointer("twice")))
    second = replace(DOUBLE_LAUNCH, arguments=(Pointer("twice"), Integer("n", 32), Pointer("y")))
    variant = described_variant(first, second, workspaces=(Workspace("twice", workspace_bytes, zeroed=True),))
    return described_kernel(variant, arch=driver.arch)


def test_new_threads_load_a_kernel_once_and_keep_their_results_apart(driver):
    kernel = four_times(driver)

    def calls(scale):
        x = rw.to_device(X * scale)
        return [kernel(x).numpy() for _ in range(10)]

    rw.to_device(X)
    for scale, results in enumerate(at_once(*(functools.partial(calls, scale) for scale in range(6)))):
        np.testing.assert_array_equal(results, [4 * (X * scale)] * 10)
    assert len(driver.images) == 1


def test_the_child_of_a_fork_is_refused_before_it_reaches_the_driver(driver):
    plain, with_workspace = described_kernel(arch=driver.arch), four_times(driver)
    x, y, doomed = rw.to_device(X), rw.to_device(X), [rw.to_device(X)]
    calls = [lambda: plain(x, out=y), lambda: with_workspace(x, out=y), lambda: rw.to_device(X), x.numpy]
    for call in calls:
        call()

    def child():
        before = len(driver.log), len(driver.memory)
        for call in [*calls, lambda: rw.to_device(X, device=1)]:
            with pytest.raises(rw.DeviceError, match=r"forked from one that used it; .*'spawn'"):
                call()
        doomed.clear()
        assert (len(driver.log), len(driver.memory)) == before

    in_fork(child)
    np.testing.assert_array_equal(plain(x, out=y).numpy(), 2 * X)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ("cuMemAlloc hipMalloc", "cannot allocate 400 bytes"),
        ("cuMemAllocFromPoolAsync hipMallocAsync", "cannot allocate 512 bytes"),
        ("cuMemsetD8Async hipMemsetAsync", "Memset"),
        ("cuModuleLoadData hipModuleLoadData", "ModuleLoadData"),
        ("cuLaunchKernelEx hipModuleLaunchKernel", "launching double"),
    ],
)
def test_the_call_after_running_out_of_memory_works(driver, functions, message):
    kernel, x = four_times(driver), rw.to_device(X)
    held = set(driver.memory)
    driver.failures = dict.fromkeys(functions.split(), OUT_OF_MEMORY)
    with pytest.raises(rw.DeviceError, match=rf"(?i){message}.* failed with \w+out_?of_?memory"):
        kernel(x)
    assert set(driver.memory) <= held
    assert (("clear error",) in driver.log) == (driver.arch == "gfx942")
    driver.failures = {}
    np.testing.assert_array_equal(kernel(x).numpy(), 4 * X)


def test_sizes_that_no_gpu_has(driver):
    with pytest.raises(rw.DeviceError, match=f"cannot allocate {100**11} bytes"):
        four_times(driver, " * ".join("n" * 11))(rw.to_device(X))
    driver.failures = dict.fromkeys(["cuMemAlloc", "hipMalloc"], OUT_OF_MEMORY)
    with pytest.raises(rw.DeviceError, match=f"cannot allocate {4 << 50} bytes"):
        rw.to_device(np.broadcast_to(X[0], 1 << 50))
