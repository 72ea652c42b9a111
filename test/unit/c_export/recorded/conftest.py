"""Fixtures for the cases that test_against_python.py runs. It builds the libraries, and names them in ROCM_PATH."""

import ctypes
import itertools
import os
import re
from pathlib import Path

import pytest

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.c_export.source import c_files
from rockwise.runtime.binding import scalar_word
from rockwise.runtime.device import open_device
from rockwise.runtime.kernel import saved_form
from rockwise.runtime.memory import Device, layout_of
from support import c_tools, stand_in_drivers
from support.recording_drivers import RecordingCuda, RecordingHip

collect_ignore_glob = ["*_cases.py"]  # They run only when named.

STREAM = 0x7000_0000_1000
COMPLAINTS = {  # What the Python runtime says where C gives each status.
    "BAD_SIZE": "divides by zero|negative shape",
    "BAD_POINTER": "its address is 0|no multiple of its",
    "BAD_STRIDES": "wrong layout|share memory",
    "OVERLAP": "is written, but overlaps",
    "NO_VARIANT": r"the kernel needs .*, but|no variant",
    "TOO_LARGE": "does not fit the kernel's|needs a grid|counts threads",
    "WRONG_DEVICE": "cannot run|bytes of shared memory",
}
_numbers = itertools.count()


class Twins:
    """A kernel, and the same as compiled C. All that is known of the C is read from its header."""

    def __init__(self, kernel, driver, folder):
        self.kernel, self.driver, driver.variants = kernel, driver, kernel._variants
        header, source = c_files(saved_form(kernel), "twin")
        (path := folder / f"twin{next(_numbers)}.c").write_text(source)
        # Any undefined behaviour, such as a signed overflow or an index out of bounds, stops the process.
        checks = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-fstack-protector-all"]
        library = Path(os.environ["ROCM_PATH"], "lib", driver.library)
        c_tools.compile_c(*checks, "-shared", "-fPIC", path, library, "-o", path.with_suffix(".so"))
        self.c = ctypes.CDLL(str(path.with_suffix(".so")))
        self.c.twin_error_string.restype = ctypes.c_char_p
        self.statuses = {int(value): name for name, value in re.findall(r"ROCKWISE_(\w+) = (-?\d+),", header)}
        fields = [
            (name, ctypes.c_void_p if star else getattr(ctypes, "c_" + re.sub(r"(?<=\d)_t", "", kind)))
            for kind, star, name in re.findall(r"^    (?:const )?(\w+) (\*?)(\w+);", header, re.MULTILINE)
        ]
        self.Arguments = type("Arguments", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})

    def _status(self, number):
        return self.statuses.get(number, number)

    def _arguments(self, members):
        arrays = {key: (ctypes.c_int64 * len(x))(*x) for key, x in members.items() if isinstance(x, tuple)}
        assert members.keys() <= dict(self.Arguments._fields_).keys()
        return self.Arguments(**members | {key: ctypes.addressof(x) for key, x in arrays.items()}), arrays

    def launch(self, **members):
        """The status, and what the driver was asked to do."""
        (arguments, _alive), start = self._arguments(members), len(self.driver.log)
        status = self.c.twin_launch(ctypes.byref(arguments), ctypes.c_void_p(STREAM))
        return self._status(status), self.driver.log[start:]

    def workspace_bytes(self, **members):
        (arguments, _alive), size = self._arguments(members), ctypes.c_size_t(12345)
        return self._status(self.c.twin_workspace_bytes(ctypes.byref(arguments), ctypes.byref(size))), size.value

    def compare(self, numbers, arrays, dense=()):
        """Makes one call both ways, and gives the common outcome. Each array is (address, shape, strides)."""
        place, signature = Device("hip" if self.kernel.arch.startswith("gfx") else "cuda"), self.kernel._signature
        layouts = [layout_of(*arrays[x.name][1:], as_dtype(x.dtype), place) for x in signature if x.name in arrays]
        words = [arrays[x.name][0] for x in signature if x.name in arrays]
        words += [scalar_word(x, numbers[x.name]) for x in signature if x.role == "scalar"]
        start, expected = len(self.driver.log), "OK"
        try:
            order = self.kernel._signature_order
            passed = sorted(range(len(order)), key=order.__getitem__)
            numbers_passed = (*(words[x] for x in passed), *words[len(order) :])
            self.kernel._program(tuple(layouts[x] for x in passed)).launch(numbers_passed, STREAM, None, None)
        except rw.Error as error:
            (expected,) = [status for status, words in COMPLAINTS.items() if re.search(words, str(error))]
        expected_log = self.driver.log[start:]
        members = {name: address for name, (address, _, _) in arrays.items()}
        members |= {f"{name}_strides": x[2] for name, x in arrays.items() if x[2] and name not in dense}
        status, log = self.launch(**numbers, **members)
        assert status == expected, (numbers, arrays)
        assert log == expected_log if status == "OK" else not any(step[0] == "launch" for step in log)
        return status, log


@pytest.fixture(scope="session")
def _drivers():
    folder = Path(os.environ["ROCM_PATH"]) / "lib"
    return {kind: stand_in_drivers.load(kind, folder) for kind in (RecordingCuda, RecordingHip)}


def _fresh(driver, arch):
    driver.reset(gpus=2)
    driver.select(0)
    driver.arch = arch
    open_device.cache_clear()
    yield driver
    assert not driver.errors


@pytest.fixture
def cuda(_drivers):
    yield from _fresh(_drivers[RecordingCuda], "sm_90a")


@pytest.fixture
def hip(_drivers):
    pytest.importorskip("hip")
    yield from _fresh(_drivers[RecordingHip], "gfx942")


@pytest.fixture(params=["cuda", "hip"])
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def twins(tmp_path):
    return lambda kernel, driver: Twins(kernel, driver, tmp_path)
