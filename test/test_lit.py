"""Runs the lit suite, one folder at a time, so that pytest's workers can share it."""

import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "lit"
TESTS = [path.relative_to(SUITE) for path in SUITE.rglob("*") if path.suffix in (".mlir", ".test")]


@pytest.mark.parametrize("part", sorted({path.parts[0] for path in TESTS if "Inputs" not in path.parts}))
def test_lit(part, tmp_path):
    lit = [sys.executable, "-c", "from lit.main import main; main()"]  # The package has no __main__.
    result = subprocess.run(
        [*lit, "--verbose", f"--param=output={tmp_path}", str(SUITE / part)], capture_output=True, text=True
    )
    if result.returncode != 0:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
