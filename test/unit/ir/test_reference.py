"""The generated pages, and the lit suite's coverage of the dialect."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise.ir.dialect import definitions
from rockwise.layout.transforms import KINDS
from rockwise.passes.pipeline import PASSES

ROOT = Path(__file__).parents[3]
LIT = ROOT / "test" / "lit"


def lit_text(folder):
    return "\n".join(path.read_text() for path in (LIT / folder).glob("*.mlir"))


def test_pages_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "tools" / "write_dialect_reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run tools/write_dialect_reference.py"


def test_every_op_is_in_the_reference():
    page = (ROOT / "docs" / "dialect.md").read_text(encoding="utf-8")
    assert re.findall(r"^### `(rock\.\w+)`", page, re.MULTILINE) == list(definitions())


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "sm_90a"])
def test_the_example_runs(arch):
    text = re.search(r"```mlir\n(.*?)```", (ROOT / "docs" / "dialect.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    rows = np.random.default_rng(0).standard_normal((100, 4)).astype(np.float32)
    sums = np.full((2, 4), np.nan, np.float32)
    kernel = rw.compile_mlir(text, arch=arch)
    kernel(rows.ravel(), sums.ravel())
    np.testing.assert_allclose(sums, [part.sum(0, np.float64) for part in (rows[:64], rows[64:])], atol=1e-5)
    assert "column_sums" in kernel.asm


def test_every_op_has_a_lit_test():
    checked = re.findall(r'// CHECK.*?"(rock\.\w+)"', lit_text("dialect"))
    assert not set(definitions()) - set(checked), "add the op to test/lit/dialect"


def test_every_transform_has_a_lit_test():
    assert not set(KINDS) - set(re.findall(r"([A-Z]\w+)[{(]", lit_text("transforms"))), "add it to test/lit/transforms"


def test_every_pass_has_a_lit_test():
    flags = re.findall(r"--(rock-[\w-]+)", "\n".join(re.findall(r"RUN:.*", lit_text("passes"))))
    assert not set(PASSES) - set(flags), "add a file to test/lit/passes"
