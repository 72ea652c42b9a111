"""The library on Turing and on Blackwell. ROCKWISE_TEST_SWEEP=1 runs every case on every arch."""

import itertools

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.check.cases import cases_for
from rockwise.cli.check.runner import _writing, run_case
from rockwise.runtime.simulation import Target, simulate
from rockwise.targets.archs import ARCHS
from sim.gemm.checks import LAYOUTS, check_product, kernel_for
from support.archs import sm_120_for_hopper
from support.sweeps import SWEEP

SWEPT = ["sm_75", "sm_100a", "sm_103a", "sm_120", "sm_121"]
TILE = {"block_m": 64, "block_n": 32, "threads": 128, "persistent": True}
PRODUCTS = ("gemm", "grouped", "conv", "packed", "scaled")
LAYERS = {
    "gelu": lambda x, w, bias, other: rw.gelu(x @ w.T + bias),
    "residual": lambda x, w, bias, other: x @ w.T + bias + other,
    "gelu and residual": lambda x, w, bias, other: rw.gelu(x @ w.T + bias) + other,
    "gate": lambda x, w, bias, other: rw.silu(x @ w.T) * other,
    "two results": lambda x, w, bias, other: (x @ w.T + bias, rw.gelu(x @ w.T + bias)),
    "SwiGLU": lambda x, w, bias, other: rw.silu(x @ w.T) * (x @ other.T),
}
SOME_CASES = [
    *(("sm_75", title) for title in ("gemm f16 bias relu", "scaled_matmul e2m1 e4m3")),
    ("sm_103a", "gemm f16 bias relu"),
    ("sm_121", "gemm f16 bias relu"),
]
ALL_CASES = [(arch, case.title) for arch in SWEPT for case in cases_for(ARCHS[arch], small=True)]
SOME_PRODUCTS = [("sm_75", "f16", "km,kn"), ("sm_75", "i8", "mk,nk")]
ALL_PRODUCTS = list(itertools.product(SWEPT, ["f16", "bf16", "i8"], LAYOUTS))


@pytest.mark.parametrize(("arch", "title"), ALL_CASES if SWEEP else SOME_CASES)
def test_a_kernel_of_the_library_is_right_and_assembles(arch, title):
    (case,) = (case for case in cases_for(ARCHS[arch], small=True) if case.title == title)
    outcome = run_case(case, Target(ARCHS[arch], 4, None))
    assert outcome.status == "ok", outcome.detail
    fused, *arguments = _writing(case.call())
    with simulate(arch):
        assert all(variant.binary.startswith(b"\x7fELF") for variant in fused.explain(*arguments)._variants())


@pytest.mark.parametrize(("arch", "dtype", "layout"), ALL_PRODUCTS if SWEEP else SOME_PRODUCTS)
def test_ragged_products(arch, dtype, layout):
    kernel = kernel_for(arch, dtype, layout, **TILE)
    assert check_product(kernel, 144, 80, 176, dtype, layout, sms=2).variant == "aligned, 32-bit"
    assert kernel.binary.startswith(b"\x7fELF") and kernel.resources.spill_bytes == 0
    if arch == "sm_75":
        assert "cp.async" not in kernel.asm and ("mma.sync" in kernel.asm) == (dtype != "bf16")
    if SWEEP:
        check_product(kernel, 131, 67, 77, dtype, layout, offset=1)


def spills(arch, function, *arrays):
    with rw.simulate(arch, multiprocessors=148):
        return sum(x.resources.spill_bytes for x in rw.fuse(function).explain(*arrays)._variants())


@pytest.mark.long
@pytest.mark.parametrize("arch", SWEPT)
def test_no_product_spills_at_the_sizes_of_real_work(arch):
    cases = [x for x in cases_for(ARCHS[arch], small=False) if x.title.startswith(PRODUCTS)]
    assert not [case.title for case in cases if spills(arch, (call := case.call()).function, *call.inputs)]


@pytest.mark.long
@pytest.mark.parametrize("arch", SWEPT)
def test_no_usual_epilogue_spills(arch):
    x, bias = np.empty((4096, 4096), np.float16), np.empty(4096, np.float16)
    assert not [name for name, layer in LAYERS.items() if spills(arch, layer, x, x.copy(), bias, x.copy())]


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "a_layout"), [("f16", "mk"), ("i8", "km")])
@pytest.mark.parametrize("arch", ["sm_75", "sm_100a", "sm_120"])
def test_no_variant_spills(arch, dtype, a_layout):
    kernel = rw.gemm_kernel(dtype=dtype, arch=arch, a_layout=a_layout)
    assert not [variant for variant in kernel.variants if variant.resources.spill_bytes]


@pytest.mark.parametrize("for_hopper", [False, True])
def test_one_more_warp_feeds_mma_sync_by_tma(for_hopper, monkeypatch):
    kernel = kernel_for(sm_120_for_hopper(monkeypatch) if for_hopper else "sm_120", "f16", "km,kn", **TILE)
    check_product(kernel, 136, 72, 200, "f16", "km,kn", sms=2)
    assert kernel.binary.startswith(b"\x7fELF") and ".maxntid 160," in kernel.asm
    assert "cp.async.bulk.tensor.3d.shared::cta.global" in kernel.asm and "mma.sync" in kernel.asm
    assert "setmaxnreg" not in kernel.asm and "cp.async.cg" not in kernel.asm


def test_a_producer_does_not_take_the_registers_of_an_accumulator():
    kernel = kernel_for("sm_120", block_m=128, block_n=256, block_k=32, threads=256)
    assert "rock.tma_load" not in kernel.ir("threadwise") and "rock.threadwise_copy_async" in kernel.ir("threadwise")
