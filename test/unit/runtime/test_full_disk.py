"""With no room for any file, kernels still compile, and whatever has to be written says why it cannot be."""

import contextlib
import io
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise.base import cache
from rockwise.cli.main import main
from rockwise.tuning import store
from support.processes import environment, in_fork

X = np.random.default_rng(0).integers(-9, 9, (3, 8)).astype(np.float32)
LIMITED_COMMAND = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4))
runpy.run_module("rockwise", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path / "cache"))


@contextlib.contextmanager
def full_disk():
    """No file may grow past a few bytes. Use it in a fork, since that holds for the files of pytest too."""
    sys.dont_write_bytecode = True  # Python would keep a .pyc that was cut short, and later imports would fail on it.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_a_kernel_compiles_and_runs(arch):
    def job():
        with full_disk():
            kernel = rw.reduce_kernel((3, 8), 1, "min", arch=arch)
            assert kernel.binary.startswith(b"\x7fELF") and kernel.resources.registers
            np.testing.assert_array_equal(kernel(X), X.min(1))
        assert not cache.entries()

    in_fork(job)


def test_files_that_exist_are_kept(tmp_path):
    (folder := tmp_path / "files").mkdir()
    shutil.copy(Path(__file__).parents[2] / "data" / "tuning_store_v1.json", folder / "tuning.json")
    for name in ("sums.rock", "sums.mlir", "tuning.json.lock"):
        (folder / name).write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}

    def job():
        rw.use_tuning_store(folder / "tuning.json")
        with full_disk():
            with pytest.raises(rw.Error, match=r"cannot write the kernel file .*sums\.rock: File too large"):
                rw.reduce_kernel((3, 8), 1).variants[0].save(folder / "sums.rock")
            for write in (store.check_writable, lambda: store.add(store.read(store.location())[0])):
                with pytest.raises(rw.Error, match=r"cannot write the tuning store .*tuning\.json: File too large"):
                    write()
            with contextlib.redirect_stderr(io.StringIO()):
                assert main(["gen", "reduce", "-o", str(folder / "sums.mlir")]) == 2
                assert "sums.mlir: File too large" in sys.stderr.getvalue()

    in_fork(job)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(("argument", "unbuffered"), [("cmake-dir", ""), ("cmake-dir", "1"), ("--version", "1")])
def test_standard_output_is_never_cut_short_in_silence(argument, unbuffered, tmp_path):
    command = [sys.executable, "-B", "-c", LIMITED_COMMAND, argument]
    with (tmp_path / "output").open("wb") as output:
        options = {"stdout": output, "stderr": subprocess.PIPE, "env": environment(PYTHONUNBUFFERED=unbuffered)}
        done = subprocess.run(command, **options)
    assert (done.returncode, done.stderr) == (2, b"rockwise: error: cannot write standard output: File too large\n")
