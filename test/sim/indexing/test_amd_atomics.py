"""Which atomics are native on AMD. On fine-grained memory some would do nothing, so others have to loop."""

import re

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl

INDEX = np.random.default_rng(0).integers(0, 5, (9, 8))


def atomics_in(*kernels):
    return {name for kernel in kernels for name in re.findall(r"(?:global|buffer|flat)_atomic_(\w+)", kernel.asm)}


def scatter_in_place(x, index, terms):
    x[...] = rw.scatter(x, 0, index, terms)


@pytest.mark.parametrize(("arch", "expected"), [("gfx908", "smax"), ("gfx90a", "smax"), ("gfx1100", "max_i32")])
def test_a_scatter_takes_the_max_natively_and_only_in_its_own_workspace(arch, expected):
    generator, fused = np.random.default_rng(1), rw.fuse(scatter_in_place)
    x, terms = (generator.integers(-9, 9, shape).astype(np.float32) for shape in [(5, 8), (9, 8)])
    wanted = x.copy()
    for places, row in zip(INDEX, terms, strict=True):
        wanted[places, np.arange(8)] = row
    with rw.simulate(arch):
        explanation = fused.explain(x, INDEX, terms)
        fused(x, INDEX, terms)
    np.testing.assert_array_equal(x, wanted)
    assert atomics_in(*explanation.kernels) == {expected} and explanation.workspace_bytes >= x.nbytes


def test_a_kernel_for_c_loops_since_its_workspace_may_be_any_memory():
    x, terms = np.zeros((5, 8), np.float32), np.zeros((9, 8), np.float32)
    kernel = rw.fuse(lambda x, index, terms: rw.scatter(x, 0, index, terms)).kernel(x, INDEX, terms, arch="gfx90a")
    assert atomics_in(kernel) == {"cmpswap"}


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("gfx90a", "cmpswap"), ("gfx1100", "cmpswap_b32"), ("gfx942", "add_f32"), ("gfx1201", "add_f32")],
)
def test_a_callers_array_is_added_to_natively_only_where_any_memory_allows_it(arch, expected):
    @rw.kernel(threads=64, arch=arch)
    def kernel(x: rl.Input("f32", 64), y: rl.InOut("f32", 64)):
        rl.store(rl.load(x), y, method="add")

    assert atomics_in(kernel) == {expected}
