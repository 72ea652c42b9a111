"""Runs the cases in stand_in/, in a process where the vendors' bindings find stand-ins for the drivers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import stand_in_drivers
from support.processes import environment

TWO_RUNTIMES = """
import ctypes, pathlib, rockwise as rw
from rockwise.runtime import device, memory
from support import stand_in_drivers

load = lambda path: stand_in_drivers.load(stand_in_drivers.Hip, pathlib.Path(path).absolute().parent)
system = {system!r}
{before}
(driver := load("{package}/lib/libamdhip64.so")).reset(gpus=1)
try:
    device.open_device(memory.Device("hip", 0)).allocate(8)
    print("its own" * len(driver.memory))
except rw.DeviceError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("system") / "lib").mkdir()
    for kind in (stand_in_drivers.Cuda, stand_in_drivers.Hip):
        stand_in_drivers.build(kind, folder)
    return folder


@pytest.mark.parametrize(
    ("package", "before", "expected"),
    [
        ("other", "", "its own"),
        ("torch", "ctypes.CDLL(system)", "its own"),
        ("torch", "import hip; kept = load(system); hip.hip.hipGetDeviceCount()", "several HIP runtimes"),
    ],
)
def test_the_hip_runtime_of_the_process_is_used(package, before, expected, libraries, tmp_path):
    pytest.importorskip("hip")
    shutil.copytree(libraries, tmp_path / package / "lib")
    (tmp_path / package / "__init__.py").touch()
    program = TWO_RUNTIMES.format(system=str(libraries / "libamdhip64.so"), package=package, before=before)
    options = {"cwd": tmp_path, "env": environment(ROCM_PATH=str(libraries.parent)), "text": True}
    assert expected in subprocess.check_output([sys.executable, "-c", program], **options)


def test_runtimes_through_the_real_bindings(libraries, tmp_path):
    pytest.importorskip("cuda.bindings")
    cases = sorted(Path(__file__).with_name("stand_in").glob("*_cases.py"))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}", *cases],
        env={**os.environ, "ROCM_PATH": str(libraries.parent)},  # That is where hip-python looks.
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
