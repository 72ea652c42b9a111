"""What eager mode defines beyond ordinary values: aliases, strides, autocast, and numbers at the edges of dtypes."""

import functools
import math
import threading

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import rockwise as rw
from rockwise.torch import backend
from support.pytorch import assert_compiles_as_eager, long_cases


def compiled(function, **settings):
    return torch.compile(function, backend="rockwise", fullgraph=True, **settings)


def test_an_update_passes_through_ops_that_return_their_input(device):
    def function(x):
        F.dropout(x, training=False).add_(5)
        same = F.dropout(x.contiguous().float().type_as(x).flatten(), 0.0).mul_(2)
        x.unsafe_chunk(2)[0].add_(1)
        x.unsafe_split(1)[1].add_(1)
        x.unsafe_split_with_sizes([3, 1])[1].add_(3)
        return 2 * x, same

    x = torch.arange(4.0, device=device)
    doubled, same = compiled(function)(x)
    assert doubled.tolist() == [22, 28, 28, 38] and x.tolist() == [11, 14, 14, 19] and same is x


def test_as_strided_does_not_read_around_an_updated_input(device):
    ours = compiled(lambda x: x.add_(1).as_strided((2,), (1,), 0) * 1)
    assert ours(torch.arange(4.0, device=device)).tolist() == [1, 2]
    whole = torch.arange(6.0, device=device)
    for part in (whole[2:], whole[::2]):
        with pytest.raises(rw.UnsupportedError, match="pass the whole tensor"):
            ours(part)
    assert whole.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_gradients_use_the_old_values_of_an_input_that_is_updated(budget, device):
    def function(x):
        y = x.T.exp()
        x *= x.tanh()
        return y

    leaf, gradients = torch.randn(3, 4, device=device, requires_grad=True), []
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for each in (compiled(function), function):
            y = each(x := leaf.clone())
            gradients += torch.autograd.grad(y.sum() + x.sum(), leaf)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_are_eager_modes(dynamic, device):
    def function(x, y):
        quotient = x // y
        copied = quotient.contiguous().add_(1)  # It is a copy only if the quotient has x's strides.
        rebuilt = quotient.as_strided(quotient.shape, quotient.stride()) + quotient.is_contiguous()
        return x.roll(1, 2).as_strided((6,), (7,)), quotient.permute(0, 2, 3, 1).view(-1), copied, rebuilt

    x, y = torch.randn(2, 4, 5, 3, device=device).permute(0, 3, 1, 2), torch.randn(2, 3, 4, 5, device=device)
    assert_compiles_as_eager(function, x, y, strict=False, dynamic=dynamic)


class Quotient(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))  # DistributedDataParallel wants one.

    def forward(self, x, y):
        quotient = x // y
        return quotient.as_strided(quotient.shape, quotient.stride()), quotient.is_contiguous()


@pytest.mark.parametrize("wrapper", ["partial", "lambda", "ddp"])
def test_strides_are_eager_modes_behind_a_wrapper(wrapper, request):
    model, x, y = Quotient(), torch.arange(12.0).view(4, 3).T, torch.ones(3, 4)
    wrapped = {"partial": functools.partial(backend, options={}), "lambda": lambda *graph: backend(*graph)}
    if wrapper == "ddp":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    torch.testing.assert_close(torch.compile(model, backend=wrapped.get(wrapper, "rockwise"))(x, y), (x, False))


def test_strides_are_eager_modes_after_the_main_thread_has_ended(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # As Python sets it then.
    x, y = torch.randn(7, 5).T, torch.randn(5, 7)
    assert compiled(lambda x, y: x // y)(x, y).stride() == (x // y).stride()


def test_other_threads_trace_as_before_during_a_compile():
    traces = []

    def function(a, b):
        return F.dropout(F.rrelu(a.mT).mT @ b, training=False).unsafe_split(1)[0].mT.clone().normal_()

    def trace():
        with enable_python_dispatcher():
            traces.append(make_fx(function, tracing_mode="fake")(torch.ones(2, 3, 4), torch.ones(4, 4)).code)

    def trace_in_a_thread():
        thread = threading.Thread(target=trace)
        thread.start()
        thread.join()
        return 1

    trace_in_a_thread()
    constant = torch.compiler.assume_constant_result(trace_in_a_thread)
    compiled(lambda x: x.view(constant()))(torch.ones(1))
    assert len(traces) == 2 and traces[0] == traces[1]


@pytest.mark.parametrize("is_training", [False, True])
def test_results_are_views_only_where_eager_modes_are(is_training, device):
    def function(x, w):
        updated = x * 2
        updated.transpose(0, 1).add_(1)
        return F.batch_norm(F.conv2d(x, w), None, None, training=True), updated, x[0] @ x[1].mT

    x = torch.randn(2, 4, 4, 3, device=device, requires_grad=is_training).permute(0, 3, 1, 2)
    w = torch.randn(2, 3, 1, 1, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for ours, eager in zip(compiled(function)(x, w), function(x, w), strict=True):
            assert ours._base is None and ours.stride() == eager.stride()
            torch.testing.assert_close(ours.relu_(), eager.relu_(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_does_not_reach_the_backward_pass(dtype, device):
    def function(h, w):
        with torch.autocast(device, enabled=False):
            return (h.float() @ w) * 2**18

    h, w = torch.randn(4, 8, device=device).to(dtype), torch.randn(8, 4, device=device, requires_grad=True)
    grad, grads = torch.randn(4, 4, device=device), []
    for each in (compiled(function), function):
        with torch.autocast(device, dtype):
            y = each(h, w)
        grads.append(torch.autograd.grad(y, w, grad)[0] / 2**18)
    torch.testing.assert_close(*grads)


def test_a_term_with_a_zero_factor_is_not_read(device):
    def function(c, nan):
        return torch.addmm(c, nan, c, alpha=0), torch.addmv(nan[0], nan, c[0], alpha=0, beta=0)

    c = torch.randn(3, 3, device=device)
    first, second = compiled(function)(c, torch.full_like(c, math.nan))
    assert torch.equal(first, c) and not second.any()


def test_a_reduction_converts_when_eager_mode_does(device):
    def function(x):
        return x.mean(1, dtype=torch.float16), x.sum(1, dtype=torch.float16), x.sum(1, dtype=torch.uint8)

    assert_compiles_as_eager(function, torch.tensor([[77100, -76800], [1.75, 1.75]], device=device))


def test_casts_out_of_range_are_the_installed_pytorchs(device):
    def function(x):
        integers = [x.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)]
        return [*integers, x.half().to(torch.uint8)] + [
            x.to(dtype).float() for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        ]

    x = torch.tensor([300, 470, 255.9, 0.5, 60000, 70000, 2**31, 3e9 + 768, 1e19, math.inf, math.nan], device=device)
    x = torch.cat([x, -x])
    ours = compiled(function, options={"strict": True})(x)
    torch.testing.assert_close(ours, function(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_python_integers_wrap(dynamic, device):
    def function(x, small, large):
        return x != small, x < large, x // large, x.clamp(max=small), x.masked_fill(x > 9, small)

    x, ours = torch.tensor([255, 44, 3], dtype=torch.uint8, device=device), compiled(function, dynamic=dynamic)
    for numbers in [(2, 7), (-1, 300)][not dynamic :]:
        torch.testing.assert_close(ours(x, *numbers), function(x, *numbers))
    with pytest.raises((RuntimeError, rw.ArgumentError), match="without overflow"):
        ours(x, 300, 300)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float16, False), (torch.bfloat16, True)])
def test_scalars_beside_narrow_floats_are_rounded_where_eager_mode_rounds_them(dtype, dynamic, device):
    def function(x, count, tenth, number):
        with_numbers = [x + 2049.0, x + number, x * number, x % 0.1, x == 0.1]
        return [*with_numbers, x[5] / count, x * count, count * x, x / count[None], x - tenth, x * tenth]

    x = torch.tensor([-2048, 1, 7, 0.001, 0.1, 60000], dtype=dtype, device=device)
    arguments = x, torch.tensor(70000, device=device), torch.tensor(0.1), 2049
    ours = compiled(function, dynamic=dynamic, options={"strict": True})(*arguments)
    torch.testing.assert_close(ours, function(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("function", [lambda x: x.masked_fill(x > 1, -1e9), lambda x: x.clamp(min=-1e9)])
def test_a_number_that_overflows_is_refused_where_eager_mode_refuses_it(function, device):
    def outcome(each):
        try:
            return each(torch.tensor([1, 2], dtype=torch.float16, device=device)).tolist()
        except RuntimeError as error:
            return "without overflow" in str(error)

    assert outcome(compiled(function)) == outcome(function)


@pytest.mark.parametrize(
    ("arch", "expected"), [("gfx90a", 1024.5), ("gfx950", 1024.5), ("gfx1100", 1024.5), ("sm_80", 1024)]
)
def test_an_arch_without_tf32_runs_f32(arch, expected, monkeypatch):
    monkeypatch.setattr("rockwise.torch.precision.is_tf32_allowed", lambda device: True)
    with rw.simulate(arch):
        assert (compiled(lambda a, b: a @ b)(torch.full((16, 16), 1024.5), torch.eye(16)) == expected).all()


@pytest.mark.parametrize(("size", "expected"), [(4, 1024.5), pytest.param(130, 1024, marks=pytest.mark.long)])
def test_a_small_convolution_runs_f32_although_tf32_is_allowed(size, expected, monkeypatch):
    monkeypatch.setattr("rockwise.torch.precision._is_allowed_in_convolutions", lambda device: True)
    x, w = torch.full((1, size, size, 16), 1024.5).movedim(-1, 1), torch.eye(16)[..., None, None]
    with rw.simulate("sm_80"):
        assert (compiled(lambda x, w: F.conv2d(x, w))(x, w) == expected).all()


@pytest.mark.parametrize("reduction", long_cases(["none", "mean", "sum"]))
def test_soft_margin_loss_overflows_where_eager_modes_steps_do(reduction, device):
    x = torch.tensor([[-12, -9, 0.3, 5], [1, -2, 7, 0]], dtype=torch.float16, device=device)

    def losses(x):
        return [F.soft_margin_loss(row, torch.ones_like(row), reduction=reduction) for row in x]

    torch.testing.assert_close(compiled(losses)(x), losses(x))
