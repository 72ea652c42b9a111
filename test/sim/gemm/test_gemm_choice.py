"""The configs that Hopper's cost model chooses among. No test here depends on which one it prefers."""

import random

import pytest

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.base.matmul_rules import layouts_of
from rockwise.kernels.gemm.calls import default_config, kernel_for
from rockwise.kernels.gemm.choice import promising_configs
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.model import GemmSizes
from rockwise.runtime.binding import bind
from rockwise.runtime.variant import choose_variant
from rockwise.targets.archs import find_arch
from rockwise.tuning.gemm_rows import dense_layouts
from sim.gemm.checks import LAYOUTS, check_product, small_kernel
from support.sweeps import sampled

HOPPER = find_arch("sm_90a")


def all_configs(dtype, precision, layout):
    return promising_configs(HOPPER, as_dtype(dtype), GemmSizes(1, 512, 512, 512), 132, *layout.split(","), precision)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("f16", None), ("bf16", None), ("f32", "tf32"), ("i8", None), ("e4m3", None), ("e5m2", None), ("e4m3", "fast")],
)
def test_every_candidate_fits_and_uses_wgmma(dtype, precision):
    for config in {config for layout in LAYOUTS for config in all_configs(dtype, precision, layout)}:
        assert tiling_of(config, HOPPER, as_dtype(dtype), precision).instruction.reads_lds, config


@pytest.mark.parametrize(
    ("dtype", "precision", "layout"),
    [("bf16", None, "km,nk"), ("f16", None, "mk,kn"), ("f32", "tf32", "mk,nk"), ("e4m3", None, "mk,nk")],
)
def test_candidates_with_the_most_sums_do_not_spill(dtype, precision, layout):
    configs = sorted(all_configs(dtype, precision, layout), key=repr)
    most = max(x.block_m * x.block_n // x.threads for x in configs)
    config = random.Random(dtype).choice([x for x in configs if x.block_m * x.block_n // x.threads == most])
    options = {"a_layout": layout[:2], "b_layout": layout[3:], "precision": precision, "config": config}
    assert rw.gemm_kernel(dtype=dtype, batch=None, **options).resources.spill_bytes == 0, config


@pytest.mark.parametrize(
    ("n", "k", "layout"),
    sampled([(4096, 4096, "mk,nk"), (50257, 768, "mk,nk"), (1025, 257, "mk,kn")], 4096, 1025),
)
def test_every_m_to_4096_needs_at_most_12_kernels(n, k, layout):
    """Each variant is a compile of its own."""
    variants, f16 = set(), as_dtype("f16")

    for m in range(1, 4097):
        layouts = dense_layouts((1, m, n, k), f16, f16, (*layout.split(","), "mn"))
        key = GemmKey.of((1, m, n, k), f16, f16, *layouts_of(layouts[0].strides, layouts[1].strides), None)
        kernel = kernel_for(key, HOPPER, default_config(key, HOPPER, 132))
        variants.add(choose_variant(kernel._variants, bind(kernel._signature, layouts).values_at((256, 256, 256), 132)))
    assert 0 < len(variants) <= 12


@pytest.mark.parametrize(("along", "blocks"), [("m", 2), ("n", 2), ("n", 4)])
def test_a_cluster_shares_its_tiles(along, blocks):
    kernel = small_kernel("sm_90a", "f16", "mk,nk", cluster=blocks, cluster_along=along, persistent=True, group=2)
    check_product(kernel, 136, 72, 136, "f16", "mk,nk", batch=(2,), sms=blocks)  # Some blocks lie past the edge.
    assert kernel.ir("loops").count("{multicast}") == 1


@pytest.mark.parametrize(("rows", "layout", "parts"), [(8, "mk,nk", 1), (16, "mk,kn", 3)])
def test_few_rows_swap_the_operands(rows, layout, parts):
    fields = {"block_m": rows, "block_n": 64, "swap_operands": True, "split_k": parts, "persistent": True}
    kernel = small_kernel("sm_90a", "bf16", layout, out_dtype="bf16", **fields)
    for m in (1, rows + 3):
        check_product(kernel, m, 136, 200, "bf16", layout, out_dtype="bf16", sms=2)
    assert f"m = 64, n = {rows}," in kernel.ir("target")
