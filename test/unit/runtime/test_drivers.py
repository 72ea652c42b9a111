"""Runs the cases in stand_in/, in a process where the vendors' bindings find stand-ins for the drivers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import stand_in_drivers


def test_runtimes_through_the_real_bindings(tmp_path):
    pytest.importorskip("cuda.bindings")
    (folder := tmp_path / "lib").mkdir()
    for kind in (stand_in_drivers.Cuda, stand_in_drivers.Hip):
        stand_in_drivers.build(kind, folder)
    cases = sorted(Path(__file__).with_name("stand_in").glob("*_cases.py"))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}", *cases],
        env={**os.environ, "ROCM_PATH": str(tmp_path)},  # That is where hip-python looks.
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
