"""How `matmul` maps NumPy's rules onto one batched kernel. Where many shapes are drawn, NumPy stands in for it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import rockwise as rw
from rockwise.runtime import launch_stage
from rockwise.runtime.memory import as_numpy

generator = np.random.default_rng(0)


def small_integers(*shape, dtype=np.float16):
    return generator.integers(-4, 5, shape).astype(dtype)


@pytest.fixture(scope="class")
def launches():
    """Replaces the plain GEMM with NumPy, and collects the batch, m, n and k of each such launch."""
    seen, simulate = [], launch_stage.run_simulated

    def run(call, variant, values):
        if [operand.name for operand in call.kernel._signature] != ["a", "b", "c"]:
            return simulate(call, variant, values)
        a, b, c = (
            as_numpy(view.layout, values[f"{name}.address"]) for view, name in zip(call.views, "abc", strict=True)
        )
        seen.append((*c.shape, a.shape[2]))
        c[...] = np.einsum("bmk,bkn->bmn", a.astype(np.float64), b.astype(np.float64))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch_stage, "run_simulated", run)
        yield seen


@st.composite
def view_into_nan(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    memory = np.full([shape[axis] * abs(steps[axis]) for axis in order], np.nan, np.float16)
    return memory.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)], memory


class TestAgainstNumPy:
    @settings(max_examples=200)
    @given(mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=3, min_side=0, max_side=3), st.data())
    def test_any_shapes_and_strides(self, launches, shapes, data):
        (a, _), (b, _), (c, memory) = (data.draw(view_into_nan(x)) for x in (*shapes.input_shapes, shapes.result_shape))
        a[...], b[...] = small_integers(*a.shape), small_integers(*b.shape)
        expected = np.asarray(a.astype(np.float64) @ b.astype(np.float64), np.float16)
        assert rw.matmul(a, b, out=c) is c
        np.testing.assert_array_equal(c, expected)
        assert np.isfinite(memory).sum() == c.size
        np.testing.assert_array_equal(rw.matmul(a, b), expected, strict=True)

    @pytest.mark.parametrize(
        "a_shape, b_shape, expected",
        [
            ((2, 3, 5, 4), (4, 6), [(1, 30, 6, 4)]),
            ((2, 3, 5, 4), (2, 3, 4, 6), [(6, 5, 6, 4)]),
            ((2, 3, 5, 4), (2, 1, 4, 6), [(2, 15, 6, 4)]),
            ((2, 1, 5, 4), (1, 3, 4, 6), [(6, 5, 6, 4)]),
        ],
    )
    def test_batch_axes_fold_into_few_launches(self, launches, a_shape, b_shape, expected):
        launches.clear()
        rw.matmul(small_integers(*a_shape), small_integers(*b_shape))
        assert launches == expected

    def test_result_dtypes(self, launches):
        for dtype, out_dtype, expected in [
            (ml_dtypes.bfloat16, None, ml_dtypes.bfloat16),
            (np.float16, "fp32", np.float32),
            (np.int8, None, np.int32),
            (ml_dtypes.float8_e4m3fn, None, ml_dtypes.bfloat16),
        ]:
            a = small_integers(2, 2, dtype=dtype)
            assert rw.matmul(a, a, out_dtype=out_dtype).dtype == expected


A, B = small_integers(5, 4), small_integers(4, 6)


@pytest.mark.parametrize(
    "a, b, options, message",
    [
        (A, A, {}, r"a of shape \(5, 4\) by b of shape \(5, 4\): a has k = 4, but b has k = 5"),
        (A[0, 0, ...], B, {}, "each needs at least one axis"),
        (small_integers(2, 5, 4), small_integers(3, 4, 6), {}, r"batch axes \(2,\) and \(3,\) do not broadcast"),
        (A, B.astype(np.float32), {}, "a has dtype f16 and b has dtype f32"),
        (A, B.tolist(), {}, "cannot use b: it is a list"),
        (A, B, {"out": small_integers(6, 5)}, r"out has shape \(6, 5\), but .* has shape \(5, 6\)"),
        (A, B, {"out": np.zeros((5, 6), np.float32)}, "pass out_dtype='f32'"),
        (A, B, {"out": np.broadcast_to(B[0], (5, 6))}, "out is written, but .* share memory"),
        (A, A[:4], {"out": A}, "out is written, but overlaps a"),
        (A, B, {"out_dtype": "f17"}, "unknown dtype 'f17'"),
        (A, B, {"precision": "high"}, "unknown precision 'high'"),
    ],
)
def test_refusals(a, b, options, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.matmul(a, b, **options)


def test_the_simulator_runs_the_chosen_arch_and_records_each_launch():
    a, b = small_integers(2, 1, 8, 16), small_integers(1, 3, 16, 8)
    with rw.simulate("sm80") as outer, rw.simulate("gfx942") as inner:
        c = rw.matmul(a, b, out=np.full((2, 3, 8, 8), np.nan, np.float16))
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    assert [launch.kernel.arch for launch in inner.launches] == [
        "gfx942"
    ] * 2  # One copies both operands, to give them one batch axis.
    assert outer.launches == inner.launches


def test_cpu_tensors_give_a_tensor():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x) for x in (small_integers(8, 16), small_integers(16, 8)))
    with rw.simulate("gfx942"):
        c = rw.matmul(a, b)
    assert c.dtype == torch.float16 and torch.equal(c.double(), a.double() @ b.double())
