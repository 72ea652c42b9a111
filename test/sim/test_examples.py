"""Runs the examples, and the Python in the pages on the kernel language. Each checks its own results."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from support.sweeps import sampled

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize(
    "arch", sampled(["sm_80", "gfx1201"], "gfx1201")
)  # Each example runs itself on sm_90a and gfx942.
@pytest.mark.parametrize("name", ["int4_gemm", "grouped_gemm", "paged_attention", "row_scan", "histogram"])
def test_an_example_on_other_archs(name, arch):
    names = example(name)
    arguments, expected = names["problem"]()
    with rw.simulate(arch):
        result = names[name](*arguments)
    np.testing.assert_allclose(arguments[-1] if result is None else result, expected, rtol=2e-3, atol=4e-3)


def test_the_grouped_gemm_uses_tma_and_wgmma():
    names = example("grouped_gemm")
    assembly = names["multiply_groups"].specialize(T="f16").for_arch("sm_90a").asm
    a, w, ends = names["problem"]()[0]
    assert names["multiply_groups"].variant_for(a, w, ends, ends).asm == assembly
    assert "cp.async.bulk.tensor" in assembly and "wgmma.mma_async" in assembly and "cp.async.cg" not in assembly


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_int4_gemm_has_no_barrier_for_its_unpacking(arch):
    # The one barrier sets up TMA's mbarriers, or else guards the ring of cp.async.
    assert example("int4_gemm")["int4_gemm"].for_arch(arch).asm.count("bar.sync") == 1


@pytest.mark.parametrize("page", ["first-kernel.md", "language.md", "tiles.md"])
def test_page(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py")


def test_every_name_of_the_language_is_documented():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("language.md", "tiles.md", "math.md"))
    assert [name for name in rl.__all__ if not re.search(rf"`(rl\.)?{name}[`(]", text)] == []
