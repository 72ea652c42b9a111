"""Runs the cases in recorded/, in a process where both the C and the Python runtime find stand-ins for the drivers."""

import sys
from pathlib import Path

import pytest

from support import c_tools, stand_in_drivers
from support.recording_drivers import RecordingCuda, RecordingHip


def test_generated_c_makes_the_same_calls_as_python(tmp_path):
    pytest.importorskip("cuda.bindings")
    c_tools.tool("cc"), c_tools.cuda_include()
    (folder := tmp_path / "lib").mkdir()
    for kind in (RecordingCuda, RecordingHip):
        stand_in_drivers.build(kind, folder)
    cases = sorted(Path(__file__).with_name("recorded").glob("*_cases.py"))
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    assert " passed" in c_tools.run(sys.executable, "-m", "pytest", *options, *cases, ROCM_PATH=str(tmp_path))
