"""What only a C caller can do: pass any bits, bring a workspace, and load and unload."""

import ctypes
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rockwise.abi.description import Integer, Operand, Pointer, Workspace
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant
from support.recording_drivers import WORKSPACE
from support.stand_in_drivers import INVALID_CONTEXT, OUT_OF_MEMORY

X, Y, OWN = 0x1000_0000, 0x7000_0000_0000, 0x5000_0000_0100
CALL = {"n": 100, "x": X, "y": Y}


@pytest.fixture
def pair(driver, twins):
    launch = replace(DOUBLE_LAUNCH, arguments=(Pointer("sums"),))
    variant = described_variant(launch, workspaces=(Workspace("sums", "4 * n", zeroed=True),))
    return twins(described_kernel(variant, arch=driver.arch), driver)


def test_a_workspace_of_the_callers(pair, driver):
    assert pair.workspace_bytes(n=100) == ("OK", 512)
    assert [pair.workspace_bytes(n=n) for n in (0, -1)] == [("OK", 0), ("BAD_SIZE", 0)]
    status, (zero, launch) = pair.launch(**CALL, workspace=OWN, workspace_bytes=512)
    assert (status, zero[:4]) == ("OK", ("zero", OWN, 0, 512))
    assert launch[4] in (OWN.to_bytes(8, "little"), [OWN.to_bytes(8, "little")])
    for workspace, size in (OWN, 511), (OWN + 128, 1024):
        assert pair.launch(**CALL, workspace=workspace, workspace_bytes=size) == ("BAD_WORKSPACE", [])
    assert pair.c.twin_launch(None, None) == pair.c.twin_workspace_bytes(ctypes.byref(pair.Arguments()), None) == -2


def test_code_loads_once_in_each_place_until_it_is_unloaded(pair, driver):
    driver.while_loading = lambda: time.sleep(0.05)  # Lets the other threads arrive.
    with ThreadPoolExecutor(8, initializer=driver.select, initargs=[0]) as pool:
        assert set(pool.map(lambda _: pair.launch(**CALL)[0], range(16))) == {"OK"}
    driver.select(1)
    assert (pair.c.twin_load(), pair.c.twin_load(), pair.launch(**CALL)[0]) == (0, 0, "OK")
    assert [device for _, _, device in driver.loads] == [0, 1]
    driver.log.clear()
    assert (pair.c.twin_unload(), pair.c.twin_unload()) == (0, 0)
    assert driver.log == [("synchronize", 1), ("unload",)]
    for device in (0, 1):
        driver.select(device)
        assert pair.launch(**CALL)[0] == "OK"
    assert [device for _, _, device in driver.loads] == [0, 1, 1]


def test_a_failure_of_the_driver_is_passed_on_and_leaks_nothing(pair, driver):
    stages = ["ModuleLoadData", "ModuleGetFunction", "MemAllocAsync MallocAsync", "LaunchKernelEx ModuleLaunchKernel"]
    for stage in stages:
        driver.failures = {vendor + name: OUT_OF_MEMORY for vendor in ("cu", "hip") for name in stage.split()}
        status, log = pair.launch(**CALL)
        assert status == OUT_OF_MEMORY and len(driver.modules) == ("Module" not in stage[:6])
    assert [step[0] for step in log] == ["allocate", "zero", "free"] and log[2][1] == WORKSPACE
    driver.failures = {}
    assert pair.launch(**CALL)[0] == "OK"
    assert pair.c.twin_error_string(2) == (b"the driver's own words" if driver.arch == "sm_90a" else b"unknown error")


def test_the_wrong_place(driver, twins):
    pair = twins(described_kernel(arch=driver.arch), driver)
    driver.capability, driver.target = (8, 9), b"gfx9420:xnack-"
    assert pair.launch(**CALL) == ("WRONG_DEVICE", []) and pair.c.twin_load() == -8
    assert pair.c.twin_error_string(-8).decode().endswith(driver.arch)
    if driver.arch == "sm_90a":
        driver.contexts.clear()
        assert pair.launch(**CALL) == (INVALID_CONTEXT, [])


def test_extreme_arguments_give_a_status(cuda, twins):
    signature = (Operand("x", "f64", ("1", "m", "n"), batch_axes=1), Operand("y", "f32", ("m", "n - 1"), "output"))
    launch = replace(DOUBLE_LAUNCH, grid=("1", "1", "1"), arguments=(Integer("m * m * m * m * m % 7", 32),))
    pair = twins(described_kernel(described_variant(launch), signature=signature), cuda)
    edges, seen = [-(2**63), -1, 0, 1, 2, 2**31, 2**63 - 1], set()
    for m, n, row, column in itertools.product(edges, repeat=4):
        for strides in {"x_strides": (row, column)}, {"y_strides": (row, column)}:
            seen.add(status := pair.launch(m=m, n=n, x=2**64 - 8, y=Y, **strides)[0])
            assert status != "OK" or (n > 0 and (n == 1 or 0 <= m <= 2))
    assert seen >= {"OK", "BAD_SIZE", "BAD_STRIDES", "TOO_LARGE"}
    assert pair.launch(m=2**25, n=2, x=X, y=Y)[0] == "OK"
    assert pair.launch(m=2**26, n=2, x=X, y=Y) == ("TOO_LARGE", [])  # Its fifth power is over 128 bits.
