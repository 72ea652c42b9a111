"""A user's kernel as an op of PyTorch's: by `custom_op`, and by a plain call under `torch.compile`."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import rockwise as rw
from rockwise import lang as rl
from rockwise.runtime.arrays import read_arrays
from rockwise.torch import custom_op, kernel_ops

OFFSET = 0
BACK_ENDS = ["eager", "aot_eager", "rockwise"]


@rw.kernel(threads=32)
def scaled(x: rl.Input("T", "m", "n"), scale: float, y: rl.Output("T", "m", "n"), *, power: rl.Constant = 1):
    origin = rl.grid(x.shape[0], rl.ceil_div(x.shape[1], 32))
    tile = rl.load(x[origin[0]].tile((origin[1] * 32,), (32,)))
    rl.store(scale * tile**power + OFFSET, y[origin[0]].tile((origin[1] * 32,), (32,)))


@rw.kernel(threads=32, requires="n <= 30")
def add_and_shift(total: rl.InOut("f32", "n"), x: rl.Input("f32", "n"), by: int, y: rl.Output("f32", "n + 2")):
    rl.store(rl.load(total.tile((0,), (32,))) + rl.load(x.tile((0,), (32,))), total.tile((0,), (32,)))
    rl.store(rl.load(x.tile((-by,), (32,))), y.tile((0,), (32,)))


@rw.kernel(threads=32)
def mapped(x: rl.Input("f32", 8), y: rl.Output("f32", 8), doubled: rl.Output("f32", 8), function: rl.Constant):
    rl.store(function(rl.load(x)), y)
    rl.store(2 * rl.load(x), doubled)


@rw.autotune([{"block": 8}, {"block": 32}])
@rw.kernel(threads=32, requires="n <= block")
def negated(x: rl.Input("f32", "n"), y: rl.Output("f32", "n"), block: rl.Constant):
    rl.store(-rl.load(x.tile((0,), (block,))), y.tile((0,), (block,)))


def times(factor):
    return lambda tile: tile * factor


@pytest.mark.parametrize("backend", [*BACK_ENDS, "inductor"])
def test_kernels_break_no_graph(device, backend):
    def function(x, total, out):
        y = scaled(x, 0.5, power=2)
        return scaled(y.T, 3), add_and_shift(total, x[0], 1), scaled(x, 2.0, out=out), negated(x[1])

    x, total, out = torch.randn(3, 9, device=device), torch.ones(9, device=device), torch.zeros(3, 9, device=device)
    results = torch.compile(function, backend=backend, fullgraph=True)(x, total, out)
    assert_close(results, (1.5 * x.T**2, torch.nn.functional.pad(x[0], (1, 1)), 2 * x, -x[1]))
    assert_close((total, out), (x[0] + 1, 2 * x))
    assert results[2] is out


@pytest.mark.parametrize("backend", BACK_ENDS[1:])
def test_symbolic_sizes_need_one_graph(device, backend):
    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def function(x, by):
        return scaled(x + 1, 2.0).sum(0), add_and_shift(x[1].clone(), x[0], by)

    for m, n, by in [(3, 9, 2), (4, 16, 3)]:
        x = torch.randn(m, n, device=device)
        with torch.compiler.set_stance("default" if m == 3 else "fail_on_recompile"):
            assert_close(function(x, by), (2 * (x + 1).sum(0), torch.nn.functional.pad(x[0], (by, 2 - by))))


@pytest.mark.parametrize("reads_old_values", [False, True])
def test_the_back_end_updates_an_input_in_place_unless_its_old_values_are_read(reads_old_values, monkeypatch):
    @torch.compile(backend="rockwise", fullgraph=True, options={"strict": True})
    def function(totals, x):
        before = (totals if reads_old_values else x) * 2
        add_and_shift(totals[1], x, 0)
        add_and_shift(totals[1], x + 1, 0)
        return before + totals, totals.clone()

    totals, x, written = torch.randn(2, 8), torch.randn(8), []
    old, new = totals.clone(), totals + torch.stack([0 * x, 2 * x + 1])
    monkeypatch.setattr("rockwise.runtime.kernel.read_arrays", lambda *x: written.append(x[0][0]) or read_arrays(*x))
    sums, clone = function(totals, x)
    assert_close((sums, clone, totals), (2 * (old if reads_old_values else x) + new, new, new))
    assert clone.data_ptr() != totals.data_ptr()
    assert [x.data_ptr() == totals[1].data_ptr() for x in written] == [not reads_old_values] * 2


def test_the_back_end_puts_the_kernel_in_its_program_and_follows_its_state(monkeypatch):
    @torch.compile(backend="rockwise", fullgraph=True, options={"strict": True})
    def function(x):
        return scaled(x.T.contiguous(), 2.0)

    x = torch.randn(4, 8)
    assert_close(function(x), 2 * x.T)
    monkeypatch.setitem(globals(), "OFFSET", 1)
    assert_close(function(x), 2 * x.T + 1)
    monkeypatch.setattr(type(scaled), "_kernel_for", None)  # A program has no more need of it.
    with rw.simulate() as simulation:
        function(x)
    assert simulation.launches[-1].variant == "aligned, 32-bit"


def test_another_kernel_or_constant_gets_another_graph(device):
    @torch.compile(backend="eager", fullgraph=True)
    def function(kernel, x, power, activation):
        return kernel(x, 1.0, power=power), mapped(x[0], function=activation)[0]

    def make(sign):
        @rw.kernel(threads=32)
        def signed(x: rl.Input("f32", 2, 8), scale: float, y: rl.Output("f32", 2, 8), power: rl.Constant):
            rl.store(sign * rl.load(x) ** power, y)

        return signed

    x, plus, minus, two = torch.randn(2, 8, device=device), make(1), make(-1), times(2)
    assert_close(function(plus, x, 1, two), (x, 2 * x[0]))
    assert_close(function(minus, x, 1, two), (-x, 2 * x[0]))
    assert_close(function(minus, x, 2, two), (-(x**2), 2 * x[0]))
    assert_close(function(minus, x, 3, two), (-(x**3), 2 * x[0]))
    assert_close(function(minus, x, 3, times(5)), (-(x**3), 5 * x[0]))


def test_a_name_says_which_kernel_it_is_or_is_never_used_again():
    def local(x: rl.Input("f32", 8), y: rl.Output("f32", 8)):
        rl.store(rl.load(x), y)

    sums = [rw.reduce_kernel((3, 8), 1, op) for op in ("sum", "max")]
    named = [scaled, scaled.specialize(power=2), scaled.specialize(power=3), scaled.for_arch("sm_80"), *sums]
    identities = list(map(kernel_ops._identity_of, named))
    assert None not in identities and len(set(identities)) == len(named) and " at 0x" not in str(identities)
    assert kernel_ops._identity_of(rw.kernel(local)) is None
    assert kernel_ops._identity_of(mapped.specialize(function=times(2))) is None
    assert custom_op(scaled) is custom_op(scaled)


@pytest.mark.parametrize("backend", BACK_ENDS[1:])
def test_a_kernel_of_the_library(backend):
    sums, x = rw.reduce_kernel((None, 8), 1), torch.randn(3, 8)
    assert_close(torch.compile(lambda x: sums(x * 2) + 1, backend=backend, fullgraph=True)(x), 2 * x.sum(1) + 1)


def test_a_recorded_graph_holds_the_op(device):
    x, other = torch.randn(2, 3, 8, device=device)
    assert_close(make_fx(lambda x: scaled(x, 2.0, power=2))(x)(other), 2 * other**2)


def test_the_op_passes_pytorchs_checks(device):
    x, checks = torch.randn(3, 9, device=device), ("test_schema", "test_faketensor")
    torch.library.opcheck(custom_op(scaled), (x.half(), 2.0), {"power": 2}, test_utils=checks)
    torch.library.opcheck(custom_op(add_and_shift), (x[0].clone(), x[1], 1), test_utils=checks)


@pytest.mark.parametrize("backend", [None, *BACK_ENDS[1:]])
def test_gradients(device, backend):
    def backward(grad, x, scale, power, *, result):
        return scaled(grad, float(power)) * result / x

    op = custom_op(scaled, backward=backward)
    function = lambda x: op(op(x, 0.5, power=3), 2.0)  # noqa: E731
    x = (torch.rand(3, 9, device=device) + 1).requires_grad_()
    y = (torch.compile(function, backend=backend, fullgraph=True) if backend else function)(x)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (x**3, 3 * x**2))


def test_a_kernel_in_an_autograd_function(device):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(x, 2.0)

        @staticmethod
        def backward(ctx, grad):
            return scaled(grad, 2.0)

    x = torch.randn(3, 8, device=device, requires_grad=True)
    torch.compile(lambda x: Double.apply(x).square(), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert_close(x.grad, 8 * x)


def test_refusals():
    x = torch.randn(3, 8, requires_grad=True)
    with pytest.raises(rw.ArgumentError, match="requires grad"):
        torch.compile(lambda x: scaled(x, 2.0), backend="eager")(x)
    with pytest.raises(rw.ArgumentError, match="takes a Kernel"):
        custom_op(len)
    with pytest.raises(rw.UnsupportedError, match="updates an array, such as total"):
        custom_op(add_and_shift, backward=print)
    with pytest.raises(rw.ArgumentError, match="for each of x, but gave 3"):
        custom_op(scaled, backward=lambda grad, x, scale: (grad,) * 3)(x, 1.0).sum().backward()
