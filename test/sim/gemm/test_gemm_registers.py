"""Operands that come from registers."""

import numpy as np
import pytest

from sim.gemm.checks import assert_is_product, poisoned
from support.register_gemms import chained_products, product_from_registers

RANDOM = np.random.default_rng(0)


def integers(*shape):
    """Their products are exact in f16."""
    return RANDOM.integers(-3, 4, shape).astype(np.float16)


@pytest.mark.parametrize(
    ("arch", "sides"), [("gfx942", "a"), ("gfx950", "ab"), ("gfx1100", "b"), ("sm_80", "ab"), ("sm_90a", "a")]
)
def test_an_operand_in_registers(arch, sides):
    kernel, a, b = product_from_registers(arch, "f16", sides), integers(64, 64), integers(64, 64)
    assert_is_product(kernel(a, b, out=poisoned((64, 64), "f32")[0]), a, b)
    assert kernel.binary.startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_80", "sm_90a"])
def test_sums_feed_a_second_product_without_lds(arch):
    kernel, a, b, d = chained_products(arch), integers(64, 64), integers(64, 64), integers(64, 64)
    assert_is_product(kernel(a, b, d, out=poisoned((64, 64), "f32")[0]), a @ b, d)
    lds_buffers = [
        line for line in kernel.ir("threadwise").splitlines() if "rock.alloc" in line and "workgroup" in line
    ]
    assert len([line for line in lds_buffers if "xf16" in line]) == 3  # Those of a, b and d.
    assert "gpu.shuffle" not in kernel.ir("target") and kernel.binary.startswith(b"\x7fELF")
    if arch == "sm_90a":
        assert kernel.asm.count("}, {") == 4  # The second product's wgmmas have a list of registers for A.
