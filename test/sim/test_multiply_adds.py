"""True f32 products on NVIDIA. Small integers keep them exact."""

from itertools import product

import numpy as np
import pytest

import rockwise as rw
from rockwise.kernels.gemm.multiply_adds import multiply_add_configs
from rockwise.targets.archs import find_arch
from support.sweeps import sampled

CONFIGS = [x for x in multiply_add_configs(find_arch("sm_90a"), "kn") if x.split_k == 1]
LAYOUTS = list(product(("mk", "km"), ("kn", "nk")))


def operand(rows, columns, is_transposed):
    values = np.random.default_rng(rows).integers(-3, 4, (rows, columns)).astype(np.float32)
    return np.asfortranarray(values) if is_transposed else values


def simulated(config, layouts, m, n, k):
    a, b = operand(m, k, layouts[0] == "km"), operand(k, n, layouts[1] == "nk")
    kernel = rw.gemm_kernel(dtype="f32", a_layout=layouts[0], b_layout=layouts[1], config=config)
    with rw.simulate("sm_90a", multiprocessors=2) as simulation:
        np.testing.assert_array_equal(kernel(a, b, out=np.full((m, n), np.nan, np.float32)), a @ b)
    return simulation.launches


@pytest.mark.parametrize(("config", "layouts"), sampled(product(CONFIGS, LAYOUTS), CONFIGS[4]))
def test_each_layout_is_read_without_bank_conflicts(config, layouts):
    """Those of the stores do not grow with k."""
    (short,), (long,) = (simulated(config, layouts, config.block_m + 4, config.block_n - 4, k) for k in (8, 40))
    assert long.bank_conflicts == short.bank_conflicts


@pytest.mark.parametrize("layouts", sampled([(x,) for x in LAYOUTS], LAYOUTS[3]))
def test_misaligned_operands(layouts):
    simulated(CONFIGS[4], layouts, 37, 67, 41)


@pytest.mark.parametrize(("config", "layouts"), sampled(product(CONFIGS, LAYOUTS), CONFIGS[3])[::3])
def test_a_result_of_an_odd_width(config, layouts):
    simulated(config, layouts, config.block_m + 4, config.block_n + 3, 8)


def test_all_row_counts_share_a_few_configs():
    with rw.simulate("sm_90a"):
        assert len({rw.gemm_kernel(m, 1024, 1024, "f32").config for m in range(1, 4096, 37)}) <= 12
