"""Fixtures for the cases that test_drivers.py runs. It builds the libraries, and names their place in ROCM_PATH."""

import gc
import os
from pathlib import Path

import pytest

from rockwise.runtime import borrowing
from rockwise.runtime.device import open_device
from support import stand_in_drivers
from support.stand_in_drivers import array_at

collect_ignore_glob = ["*_cases.py"]  # They run only when named.


@pytest.fixture(scope="session")
def _drivers():
    folder = Path(os.environ["ROCM_PATH"]) / "lib"
    return {kind: stand_in_drivers.load(kind, folder) for kind in (stand_in_drivers.Cuda, stand_in_drivers.Hip)}


def _double(x, n, y):
    array_at(y, n, "float32")[:] = 2 * array_at(x, n, "float32")


def _only_driver_with_gpus(drivers, kind, arch):
    for other in drivers.values():
        other.reset(gpus=2 * isinstance(other, kind))
    open_device.cache_clear()
    driver = drivers[kind]
    driver.arch, driver.kernels["double"] = arch, ("QiQ", _double)
    yield driver
    borrowing._releaser.submit(gc.collect, 0).result()  # It waits for the capsules of this test's calls.
    assert not driver.errors


@pytest.fixture
def cuda(_drivers):
    yield from _only_driver_with_gpus(_drivers, stand_in_drivers.Cuda, "sm_90a")


@pytest.fixture
def hip(_drivers):
    pytest.importorskip("hip")
    yield from _only_driver_with_gpus(_drivers, stand_in_drivers.Hip, "gfx942")


@pytest.fixture(params=["cuda", "hip"])
def driver(request):
    return request.getfixturevalue(request.param)
