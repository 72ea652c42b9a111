"""Which kernels a function becomes. At model sizes nothing runs, so the arrays' pages are never touched."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from rockwise.graph import indexed_nodes as visits
from support.fusion_fixtures import untouchable
from support.random_graphs import planning_for


def add_rms(x, residual, weight):
    h = x + residual
    return h, rw.rms_norm(h, weight)


def layer_norm_with_statistics(x, weight, bias):
    variance, mean = rw.var_mean(x.astype("f32"), -1, keepdims=True)
    rstd = rw.rsqrt(variance + 1e-5)
    return ((x - mean) * rstd * weight + bias).astype(x.dtype), mean, rstd


def masked_softmax(x, mask):
    return rw.softmax(rw.where(mask > 0, x * 0.125, -np.inf))


def rotary(x, cos, sin):
    return x * cos + rw.concat([-x[..., 64:], x[..., :64]], -1) * sin


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
@pytest.mark.parametrize(
    ("function", "shapes", "scheduler"),
    [
        (add_rms, [(16384, 4096), (16384, 4096), (4096,)], "normalization"),
        (layer_norm_with_statistics, [(8, 2048, 768), (768,), (768,)], "normalization"),
        (masked_softmax, [(8, 16, 1024, 1024), (8, 1, 1024, 1024)], "normalization"),
        (lambda x, bias: rw.gelu(x + bias), [(8192, 16384), (16384,)], "pointwise"),
        (rotary, [(4, 4096, 32, 128), (4096, 1, 128), (4096, 1, 128)], "pointwise"),
        (lambda a, b: a + b.T, [(8192, 4096), (4096, 8192)], "transpose"),
    ],
)
def test_one_kernel_and_no_workspace(function, shapes, scheduler, arch):
    with rw.simulate(arch, multiprocessors=132) as sim:
        plan = rw.fuse(function).explain(*(untouchable(*shape) for shape in shapes))
    assert ([kernel.config.scheduler for kernel in plan.kernels], plan.workspace_bytes) == ([scheduler], 0)
    assert scheduler in str(plan) and not sim.launches


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
@pytest.mark.parametrize(
    ("shape", "axis", "is_expected"),
    [
        ((9, 2048), 1, lambda config: not config.is_looped and config.vector[1] > 1),
        ((37, 701), 1, lambda config: not config.is_looped),
        ((17, 1001), 1, lambda config: config.held_trips == 1 and config.vector[1] > 1),
        ((2, 40000), 1, lambda config: config.cluster > 1 or config.is_looped),
        ((1, 300004), 1, lambda config: config.is_split),
        ((300, 132), 0, lambda config: config.fast_axis == 0 and config.is_looped),
        ((5, 4001), 0, lambda config: config.fast_axis == 0),
    ],
)
def test_each_row_scheduler(shape, axis, is_expected, arch):
    x = whole(*shape)
    function = rw.fuse(lambda x: (rw.softmax(x, axis), x.argmax(axis), (x - x.max(axis, keepdims=True)).var(axis)))
    with rw.simulate(arch) as sim:
        probabilities, places, variances = function(x)
    assert is_expected(sim.launches[0].kernel.config)
    assert_allclose(probabilities, softmax(x.astype(float), axis), 1e-5)
    assert_array_equal(places, x.argmax(axis))
    assert_allclose(variances, x.astype(float).var(axis), 1e-5)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
@pytest.mark.parametrize("shape", [(256, 136), (255, 129)])
def test_transposes_with_outputs_in_both_groups(shape, arch):
    a, b = whole(*shape), whole(*shape[::-1])
    with rw.simulate(arch) as sim:
        results = rw.fuse(lambda a, b: (a + b.T, rw.sin(a), rw.cos(b)))(a, b)
    assert [launch.kernel.config.scheduler for launch in sim.launches] == ["transpose"]
    for actual, expected in zip(results, (a + b.T, np.sin(a), np.cos(b)), strict=True):
        assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 1024, 2, 2, 2, 2, 2), (0, 1, 2, 3, 6, 5, 4)), ((4, 48, 48, 3), (0, 3, 1, 2)), ((4, 3, 48, 48), (0, 2, 3, 1))],
)
def test_transposes_of_short_axes(shape, axes):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert_array_equal(rw.permute_dims(x, axes), x.transpose(axes))


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
@pytest.mark.parametrize("width", [100, 768, 4096, 5120, 16384])
def test_any_number_of_rows_needs_few_plans(width, arch):
    function, x, weight = rw.fuse(rw.rms_norm), untouchable(2000, width), untouchable(width)
    with rw.simulate(arch, multiprocessors=132), pytest.MonkeyPatch.context() as patch:
        patch.setattr("rockwise.runtime.program.Program.run", lambda *_: [None])
        for rows in [*range(1, 170), *range(170, 2001, 61)]:
            function(x[:rows], weight)
    assert function.cache_info().misses <= 4


def test_explain_gives_the_reason_for_a_cut():
    plan = rw.fuse(lambda x: x - x.sum(0) + x.sum(1, keepdims=True)).explain(whole(20, 30))
    assert (len(plan.kernels), plan.workspace_bytes) == (2, 30 * 4)
    assert "along other axes" in str(plan)
    assert plan.graph.count("sum(") == plan.to_dot().count(" sum") == 2


def test_two_reductions_of_one_shape_share_a_pass():
    assert len(rw.fuse(lambda x: (x.sum(0), (x * x).max(0))).explain(whole(20, 30)).kernels) == 1


CHAINS = {
    "pointwise": lambda x: x * 0.5 + x,
    "views": lambda x: (x.T + 1).reshape(x.shape),
    "stencil": lambda x: x + rw.pad(x, ((0, 0), (1, -1))),
    "rows": lambda x: x - x.max(1, keepdims=True),
    "both axes": lambda x: (x - x.max(1, keepdims=True)).T,
}


@pytest.mark.parametrize("name", CHAINS)
def test_planning_a_chain_takes_linear_work(name, monkeypatch):
    def work(length):
        def chain(x):
            for _ in range(length):
                x = CHAINS[name](x)
            return x

        steps, operands = [], visits.IndexedNode.operands
        with monkeypatch.context() as patch, planning_for("odd"):
            patch.setattr(visits.IndexedNode, "operands", lambda visit: steps.append(visit) or operands(visit))
            patch.setattr("rockwise.runtime.program.Program.run", lambda *_: [None])
            rw.fuse(chain)(whole(6, 10))
        return len(steps)

    assert work(120) < 6 * work(30)


def test_the_rows_and_the_columns_of_a_square_are_reduced_apart():
    @rw.fuse
    def gradients(grad, x, weight, scale):
        return grad - rw.sum(grad * x * weight, 1, keepdims=True), rw.sum(grad * x * scale[:, None], 0)

    matrix, vector = untouchable(4096, 4096), untouchable(4096)
    kernels = gradients.explain(matrix, matrix, vector, vector).kernels
    assert sorted(kernel.config.fast_axis for kernel in kernels) == [0, 1]


def test_an_activation_in_an_epilogue_spills_nothing_and_rounds_in_pairs():
    gate = rw.fuse(lambda x, w: rw.silu(rw.linear(x, w).astype(x.dtype)))
    with rw.simulate(multiprocessors=132):
        (kernel,) = gate.explain(untouchable(4096, 4096), untouchable(14336, 4096)).kernels
    assert kernel.config.block_m * kernel.config.block_n == 128 * 256
    assert kernel.resources.spill_bytes == 0 and "cvt.rn.f16.f32" not in kernel.asm
