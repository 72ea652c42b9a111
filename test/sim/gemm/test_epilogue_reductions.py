"""Reductions in a GEMM's epilogue."""

import numpy as np
import pytest

import rockwise as rw
from rockwise.fusion import epilogue_reductions
from support.epilogue_cases import REDUCTIONS, assert_matches, integers, layer, reduced, with_fields
from support.random_graphs import poisoned_outputs
from support.sweeps import sampled


@pytest.fixture
def _at_any_cost(monkeypatch):
    monkeypatch.setattr(epilogue_reductions, "_LEAST_GAIN", -1)


def check(function, arrays, arch):
    """Gives the count of kernels."""
    fused = rw.fuse(lambda *tensors: function(rw, *tensors))
    with rw.simulate(arch, multiprocessors=4), poisoned_outputs():
        assert_matches(function, arrays, fused)
        return len(fused.explain(*arrays).kernels)


@pytest.mark.usefixtures("_at_any_cost")
class TestValues:
    @pytest.mark.parametrize("name", sampled(REDUCTIONS, "stored too"))
    def test_on_hopper(self, name):
        assert check(reduced(name), layer(150, 136, 24), "sm_90a") == 1

    @pytest.mark.parametrize("name", sampled(REDUCTIONS, "rows"))
    def test_a_batch_of_odd_squares_on_amd(self, name):
        assert check(reduced(name), layer(67, 67, 9, batch=(2,)), "gfx942") == 1

    @pytest.mark.long
    @pytest.mark.parametrize("arch", rw.archs())
    @pytest.mark.parametrize("name", ["stored too", "extremes of rows"])
    def test_every_arch(self, name, arch):
        assert check(reduced(name), layer(270, 264, 16), arch) == 1

    @pytest.mark.long
    @pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
    @pytest.mark.parametrize(("name", "arch"), [("columns", "sm_90a"), ("extremes of rows", "gfx942")])
    def test_other_dtypes(self, name, arch, dtype):
        assert check(reduced(name), layer(70, 80, 16, dtype=dtype), arch) == 1

    @pytest.mark.parametrize(("name", "arch"), sampled([("columns", "sm_80"), ("variance", "sm_90a")], "columns"))
    def test_a_split_of_k(self, name, arch, monkeypatch):
        with_fields(monkeypatch, split_k=3)
        assert check(reduced(name), layer(21, 136, 200), arch) == 1

    @pytest.mark.long
    @pytest.mark.parametrize(("name", "sizes"), [("columns", (8300, 8, 8)), ("positions in rows", (3, 8504, 8))])
    def test_lines_of_many_pieces(self, name, sizes):
        assert check(reduced(name), layer(*sizes), "sm_90a") == 1

    @pytest.mark.long
    def test_totals_of_leading_axes_update_an_argument(self):
        def function(_, x, w, gradient):
            gradient[2:26] += (x @ w + 1).sum((0, 1))
            return x @ w

        assert check(function, (integers(3, 8, 8), integers(8, 24), integers(30)), "sm_80") <= 2

    @pytest.mark.long
    def test_nan_reaches_only_its_own_line(self):
        arrays = layer(40, 48, 16)
        arrays[0][39, 3] = np.nan
        assert check(reduced("extremes of rows"), arrays, "sm_80") == 1

    @pytest.mark.long
    @pytest.mark.parametrize(("name", "arch"), [("stored too", "sm_90a"), ("rows", "gfx942")])
    def test_a_saved_kernel_takes_any_sizes(self, name, arch, tmp_path):
        function = reduced(name)
        kernel = rw.fuse(lambda *x: function(rw, *x)).kernel(*layer(40, 72, 16), arch=arch, dynamic=True)
        assert "gemm_totals" in kernel.ir()
        kernel.save(tmp_path / "fused.rock")
        for sizes in [(150, 136, 24), (1, 8, 8), (19, 1, 3), (7, 7, 7)]:
            assert_matches(function, layer(*sizes), rw.load(tmp_path / "fused.rock"))

    @pytest.mark.parametrize(
        "function",
        [
            pytest.param(lambda y: y - y.max(-1, keepdims=True), id="rows are needed again"),
            pytest.param(lambda y: (y - y.max(-1, keepdims=True)).sum(-1), id="two rounds"),
            pytest.param(lambda y: (y + y.T).sum(-1), id="two places"),
            pytest.param(lambda y: y.sum(-1) + y[:, 0], id="one column too"),
            pytest.param(lambda y: y.reshape(64, 16).sum(-1), id="parts of rows"),
            pytest.param(lambda y: y[:, :8].sum(0), id="some columns"),
        ],
    )
    def test_other_reductions_keep_their_kernel(self, function):
        with rw.simulate("sm_90a"):
            assert len(rw.fuse(lambda x, w: function(x @ w)).explain(*integers(2, 32, 32)).kernels) > 1


@pytest.mark.parametrize(
    ("reduction", "kernels"),
    [(lambda y, r: y.sum(0), 1), (lambda y, r: rw.logsumexp(y, -1), 2), (lambda y, r: (y * r).sum(0), 2)],
    ids=["a sum", "a softmax", "a further array"],
)
def test_a_result_that_is_stored_anyway_takes_only_light_work(reduction, kernels):
    function = rw.fuse(lambda x, w, r: (y := (x @ w).astype("f16"), reduction(y, r)))
    with rw.simulate("sm_90a"):
        assert len(function.explain(*np.empty((3, 4096, 4096), np.float16)).kernels) == kernels


@pytest.mark.parametrize(("m", "n", "kernels"), [(8192, 3072, 1), (64, 64, 2), (1 << 20, 16, 2)])
def test_the_cost_decides(m, n, kernels):
    """A small result is not worth a GEMM of its own, and few blocks would combine the pieces of a tall one."""
    function = rw.fuse(lambda x, w: rw.relu(x @ w).sum(0))
    with rw.simulate("sm_90a"):
        assert len(function.explain(np.empty((m, 64), np.float16), np.empty((64, n), np.float16)).kernels) == kernels
