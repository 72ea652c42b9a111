"""`torch.compile(backend="rockwise")` on whole functions and modules."""

import copy
import re
import tomllib
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import rockwise as rw
import rockwise.torch
from support.pytorch import assert_compiles_as_eager, with_gradients


def normal(device, *shape, requires_grad=True):
    return torch.randn(shape, device=device, requires_grad=requires_grad)


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["torch_dynamo_backends"] == {"rockwise": "rockwise.torch:backend"}
    assert torch._dynamo.lookup_backend("rockwise") is rockwise.torch.backend


def test_one_graph_serves_all_sizes(device):
    class Layer(torch.nn.Module):
        scale = 0.25  # PyTorch passes a float that may change as a tensor on the host.

        def forward(self, x, w):
            h = (x.flatten(0, 1) @ w).tanh().view(*x.shape[:2], -1)
            return (h * self.scale / x.shape[1] + torch.arange(x.shape[1], device=x.device)[:, None]).softmax(1)

    layer, w = Layer(), normal(device, 6, 4)
    layer.scale = 0.5
    compiled = assert_compiles_as_eager(layer, normal(device, 2, 3, 6), w, dynamic=True)
    layer.scale, x = 1.5, normal(device, 5, 7, 6)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(with_gradients(compiled, [x, w]), with_gradients(layer, [x, w]))


def test_the_report_lists_what_stays_with_pytorch(device, caplog):
    def function(x):
        return (x.sin().renorm(2, 0, 1) + 1).renorm(2, 1, 1).median() * 2, torch.fft.fft(x).abs()

    assert_compiles_as_eager(function, normal(device, 3, 4, requires_grad=False), strict=False)
    report = rockwise.torch.report()
    assert (report.graphs, report.ops) == (1, 3)
    assert report.left == {
        "aten.renorm.default": 2,
        "aten.median.default": 1,
        "aten._fft_r2c.default": 1,
        "aten.abs.default": 1,
    }
    assert "complex" in report.reasons["aten.abs.default"]
    assert "aten.median.default" in str(report) and "aten.median.default" in caplog.text


def test_bad_settings_are_errors():
    for settings, message in [
        ({"options": {"strict": True}}, "aten.median.default: Rockwise has no such op"),
        ({"options": {"fast": True}}, "no option 'fast'"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ]:
        torch.compiler.reset()
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
            torch.compile(lambda x: x.median(), backend="rockwise", **settings)(torch.ones(3))


def test_layouts_reach_the_ops_that_stay_with_pytorch(device):
    def function(x, w):
        y = F.conv2d(x * 2, w).relu()
        return y, y.as_strided((2, 3), (1, 5), 2) + 1

    x = normal(device, 2, 5, 5, 3, requires_grad=False).permute(0, 3, 1, 2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_compiles_as_eager(function, x, normal(device, 4, 3, 2, 2), strict=False)


def test_outputs_alias_and_inputs_change_as_in_eager_mode(device):
    def function(x, counter):
        counter[1:] += 1
        y = x + counter
        return y, y[1:].t(), x[0], y.clone()

    x, counter = normal(device, 3, 4, requires_grad=False), torch.zeros(4, device=device)
    y, view, row, other = torch.compile(function, backend="rockwise")(x, counter)
    assert counter.tolist() == [0, 1, 1, 1] and row.data_ptr() == x.data_ptr()
    y.zero_()
    assert not view.any() and torch.equal(other, x + counter)


def at_an_odd_address(values):
    """As the weights of a checkpoint may be, when its file is mapped into memory."""
    tensor = torch.frombuffer(bytearray(values.nbytes + 1), dtype=values.dtype, offset=1).view(values.shape)
    assert tensor.data_ptr() % 2
    return tensor.copy_(values.detach()).requires_grad_(values.requires_grad)


def test_host_tensors_may_start_at_any_address():
    def function(q, w, mask):
        h = (q @ w).tanh()
        return F.scaled_dot_product_attention(q, h, h, mask[1:])

    inputs = normal("cpu", 1, 2, 5, 16), normal("cpu", 16, 16), normal("cpu", 6, 5, requires_grad=False)
    assert_compiles_as_eager(function, *map(at_an_odd_address, inputs))


def test_a_tensor_at_an_odd_address_is_still_updated_and_aliased():
    values = torch.randn(3, 4)
    x = at_an_odd_address(values)
    row = torch.compile(lambda x: x.mul_(2)[0], backend="rockwise")(x)
    assert torch.equal(x, values * 2) and row.data_ptr() == x.data_ptr()


def test_sizes_that_depend_on_data_stay_with_pytorch(device):
    x = normal(device, 9, requires_grad=False)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_compiles_as_eager(lambda x: x[x > 0].exp().sum() * 2, x, strict=False)
    assert "depends on data" in rockwise.torch.report().reasons["aten.exp.default"]


def test_dropout_draws_what_eager_mode_draws(device):
    x, results = normal(device, 50), []
    for wrap in (lambda f: f, torch.compile(backend="rockwise")):
        torch.manual_seed(3)
        results.append(with_gradients(wrap(lambda x: F.dropout(x.sin(), 0.5) + 1), [x]))
    torch.testing.assert_close(*results)


def test_a_block_takes_a_kernel_for_each_product_and_norm():
    def block(x, w, scale):
        h = x + F.linear(x, w)
        normed = F.rms_norm(h, scale.shape, scale)
        return h + F.linear(F.silu(F.linear(normed, w)) * (normed @ w), w)

    with rw.simulate() as simulation:
        torch.compile(block, backend="rockwise")(torch.randn(2, 8, 16), torch.randn(16, 16), torch.randn(16))
    assert len(simulation.launches) == 5


def test_grouped_attention_under_a_mask(device):
    def function(q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True).transpose(1, 2).flatten(2)

    q, k, v = normal(device, 2, 5, 4, 16), normal(device, 2, 9, 2, 16), normal(device, 2, 9, 2, 16)
    assert_compiles_as_eager(function, q, k, v, normal(device, 5, 9, requires_grad=False))
    assert rockwise.torch.report().ops < 6  # Spelt out, it would have dozens.


@pytest.mark.parametrize(
    ("first_query", "is_padded", "expected"),
    [(0, False, "None, 'top-left'"), (4, False, "None, 'bottom-right'"), (4, True, "'bottom-right'"), (2, False, "")],
)
def test_a_mask_of_positions_becomes_the_causal_flag(first_query, is_padded, expected, monkeypatch):
    from rockwise.torch import compilation

    def function(q, k, keeps):
        mask = torch.arange(9)[None] <= (torch.arange(5) + first_query)[:, None]
        return F.scaled_dot_product_attention(q, k, k, (mask & keeps if is_padded else mask).expand(2, 1, 5, 9))

    seen, rewrite = [], compilation.AtenGraph
    monkeypatch.setattr(compilation, "AtenGraph", lambda *x: seen.append(x[0].code) or rewrite(*x))
    assert_compiles_as_eager(function, torch.randn(2, 1, 5, 16), torch.randn(2, 1, 9, 16), torch.arange(9) != 1)
    assert expected in seen[0] if expected else "bottom-right" not in seen[0] and "top-left" not in seen[0]


@pytest.mark.long
def test_a_transformer_layer_trains_under_autocast(device):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 48, dropout=0.0, activation="gelu", batch_first=True, device=device)
    exact, x = copy.deepcopy(layer).double(), normal(device, 2, 6, 32)
    with torch.autocast(device, torch.bfloat16):
        compiled = torch.compile(layer, backend="rockwise", fullgraph=True, options={"strict": True})
        y = compiled(x)
    grad = torch.randn_like(y)
    ours = [y, *torch.autograd.grad(y, list(layer.parameters()), grad)]
    y = exact(x.double())
    for actual, wanted in zip(ours, [y, *torch.autograd.grad(y, list(exact.parameters()), grad.double())], strict=True):
        assert (actual - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.gpu
def test_tf32_is_used_only_when_pytorch_allows_it():
    x, identity = torch.full((64, 64), 1024.5, device="cuda"), torch.eye(64, device="cuda")
    product = torch.compile(lambda a, b: a @ b, backend="rockwise")
    assert (product(x, identity) == 1024.5).all()
    torch.set_float32_matmul_precision("high")
    try:
        assert (product(x, identity) == 1024).all()
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_a_compiled_function_can_be_captured_in_a_cuda_graph():
    def function(x, w):
        return (x @ w).softmax(-1)

    x, w, compiled = torch.randn(40, 64).cuda(), torch.randn(64, 24).cuda(), torch.compile(function, backend="rockwise")
    compiled(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x, w)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, function(x, w), rtol=1e-4, atol=1e-5)


def test_the_examples_of_the_manual_run(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert blocks
    exec("\n".join(blocks), {"__name__": "page"})


def test_the_result_of_attention_can_be_updated_where_eager_mode_allows_it():
    def function(q, k):
        return F.scaled_dot_product_attention(q, k, k).add_(1)

    k = torch.randn(1, 2, 8, 5).mT.requires_grad_()  # These strides send eager mode to its plain matmuls.
    assert_compiles_as_eager(function, torch.randn(1, 2, 4, 8, requires_grad=True), k)


@pytest.mark.long
def test_attention_under_torch_func_stays_with_pytorch():
    def attend(q):
        return q + F.scaled_dot_product_attention(q, q, q)

    def derivatives(q):
        return torch.func.jvp(attend, (q,), (q.cos(),))[1], torch.func.grad(lambda q: attend(q).sin().sum())(q)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_compiles_as_eager(derivatives, torch.randn(1, 1, 3, 4), strict=False)
