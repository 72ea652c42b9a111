"""What the assembly of the default kernels shows, since no test can time them."""

import pytest

import rockwise as rw
from rockwise.cli.amdgcn import amdgcn_figures
from rockwise.cli.main import main
from rockwise.compiler.compilation import Compilation
from sim.gemm.checks import LAYOUTS, variant_named


@pytest.mark.parametrize(
    ("arch", "layout"), [*(("gfx942", layout) for layout in LAYOUTS), ("gfx90a", "km,nk"), ("gfx950", "mk,kn")]
)
def test_the_default_on_cdna(arch, layout, capsys):
    flags = f"-m 4096 -n 4096 -k 4096 -t f16 --arch {arch} --a-layout {layout[:2]} --b-layout {layout[3:]}"
    assert main(f"gen gemm {flags} --emit resources".split()) == 0
    figures = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert figures["tile"] in ("256 x 256 x 64", "128 x 256 x 64") and figures["global_load_bits"] == "128"
    # A thread's whole share of the next two tiles, in vectors of 8.
    assert int(figures["loads_ahead"]) == sum(map(int, figures["tile"].split(" x ")[:2])) * 64 // 512 // 8
    assert {figures[x] for x in ("spill_bytes", "spilled_registers", "scratch_bytes", "bank_conflicts")} == {"0"}


def test_the_report_sees_bank_conflicts_and_narrow_loads(capsys):
    config = "block_m=32,block_n=32,threads=64,lds_layout=plain"
    assert main(f"gen gemm -k 1001 --arch gfx942 --config {config} --emit resources".split()) == 0
    figures = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert int(figures["bank_conflicts"]) > 0 and figures["global_load_bits"] == "16"


@pytest.mark.parametrize(
    ("wait", "ahead"), [("s_nop 0", 2), ("s_waitcnt vmcnt(1) lgkmcnt(0)", 1), ("s_waitcnt vmcnt(0)", 0)]
)
def test_a_wait_between_the_loads_and_an_mfma_shows(wait, ahead):
    assembly = f"""
        s_branch .Lloads
    .Lproducts:
        v_mfma_f32_32x32x8_f16 a[0:15], v[0:1], v[2:3], a[0:15]
        {wait}
        v_mfma_f32_32x32x8_f16 a[0:15], v[0:1], v[2:3], a[0:15]
    .Lloads: ; the loop starts here
        s_waitcnt vmcnt(0)
        s_cbranch_scc1 .Lproducts
        global_load_dwordx4 v[4:7], v[12:13], off
        global_load_dwordx2 v[8:9], v[14:15], off
        s_branch .Lproducts
        .vgpr_spill_count: 3
        .private_segment_fixed_size: 12
    """
    figures = {"spilled_registers": 3, "scratch_bytes": 12, "global_load_bits": 64, "loads_ahead": ahead}
    assert amdgcn_figures(assembly) == figures


@pytest.mark.parametrize(
    ("arch", "dtype", "layout", "variant"),
    [
        ("sm_90a", "bf16", "mk,nk", "aligned"),
        ("sm_90a", "bf16", "km,kn", "aligned"),
        ("sm_90a", "e4m3", "mk,nk", "aligned"),
        ("sm_80", "f16", "mk,kn", "aligned"),
        ("sm_90a", "f16", "mk,kn", "any strides"),
        ("sm_80", "f16", "mk,kn", "any strides"),
    ],
)
def test_ptxas_has_no_complaint(arch, dtype, layout, variant):
    kernel = rw.gemm_kernel(dtype=dtype, arch=arch, a_layout=layout[:2], b_layout=layout[3:])
    _, report = Compilation(variant_named(kernel, f"{variant}, 32-bit").ir()).assembled
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    assert "Potential Performance Loss" not in report and "ignored" not in report
