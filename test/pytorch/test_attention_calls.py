"""Attention with any options is one op, so it does not break the graph."""

import math
import operator

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rockwise as rw
from support.pytorch import assert_near_float64
from support.sweeps import SWEEP, sampled

BACKENDS = ["rockwise", "aot_eager"]
OPERATORS = "add sub mul truediv, floordiv mod pow and_, or_ xor lshift rshift, lt le gt, ge eq ne, "
OPERATORS += "iadd isub imul ifloordiv imod ipow iand ior ixor ilshift irshift"


def plain(q, k, v, modified=lambda score, *_: score, keep=lambda b, h, q, k: k >= 0):
    places = [x.to(q.device) for x in torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")]
    scores = modified(q @ k.mT / math.sqrt(q.shape[3]), *places).masked_fill(~keep(*places), -math.inf)
    return scores.softmax(3) @ v


def whole(function, backend, **options):
    strict = {"options": {"strict": True}} if backend == "rockwise" else {}
    return torch.compile(function, backend=backend, fullgraph=True, **strict, **options)


def operands(device, requires_grad=False, keys=9):
    return [torch.randn(2, 2, length, 16, device=device, requires_grad=requires_grad) for length in (5, keys, keys)]


@pytest.mark.parametrize("backend", sampled(BACKENDS))
def test_gradients_with_a_window_a_cap_lengths_and_a_captured_tensor(backend, device):
    lengths, slopes = torch.tensor([9, 6], device=device), torch.rand(2, device=device, requires_grad=True)

    def ours(q, k, v, slopes):
        def score_mod(score, b, h, q, k):
            return score + slopes[h] * (k - q)

        return rw.attention(q, k, v, window=(2, None), softcap=3.0, kv_lengths=lengths, score_mod=score_mod)

    def reference(q, k, v, slopes):
        def modified(score, b, h, q, k):
            return 3 * (score / 3).tanh() + slopes[h] * (k - q)

        return plain(q, k, v, modified, lambda b, h, q, k: (k >= q - 2) & (k < lengths[b]))

    assert_near_float64(whole(ours, backend), reference, *operands(device, True), slopes)


@pytest.mark.parametrize("backend", sampled(BACKENDS, "aot_eager"))
@pytest.mark.long
def test_functions_follow_the_values_that_they_capture(backend, device):
    state = {
        "reach": 1,
        "gain": 0.5,
        "table": torch.randn(13, 2, device=device),
        "first": torch.tensor(2, device=device),
    }

    def functions(library):
        def score_mod(score, b, h, q, k):
            return library.where(q > 1, library.tanh(score) * state["gain"], -score) + state["table"][q - k + 8, h]

        return (
            score_mod,
            lambda b, h, q, k: (
                ((q - k).abs() <= state["reach"]) | ~(state["first"] < k) | (8 - k - q == state["reach"])
            ),
        )

    score_mod, mask_mod = functions(rw)
    compiled = whole(lambda *x: rw.attention(*x, score_mod=score_mod, mask_mod=mask_mod), backend)
    changes = [{}, {"reach": 2, "gain": 2.0}, {"reach": 3, "table": torch.randn(13, 2, device=device)}]
    for change in changes if SWEEP else changes[:1]:
        state |= change
        inputs = operands(device)
        with torch.compiler.set_stance("fail_on_recompile" if "table" in change else "default"):
            actual = compiled(*inputs)
        torch.testing.assert_close(actual, plain(*inputs, *functions(torch)), rtol=1e-4, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("names", OPERATORS.split(", "))
def test_each_operator_with_numbers_and_tensors_on_either_side(names, device):
    two, inputs = torch.tensor(2, device=device), operands(device)
    operators = [(getattr(operator, name), name.startswith("i")) for name in names.split()]

    def score_mod(score, b, h, q, k):
        x = (q + k) % 3 + 1
        for function, is_in_place in operators:
            if is_in_place:
                function(alias := x + 2, x)
                score += alias * 0.01
            else:
                score = score + (function(x, 2) * 2 + function(2, x) * 3 + function(two, x) * 5) * 0.01
        return score

    compiled = torch.compile(lambda *x: rw.attention(*x, score_mod=score_mod), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), plain(*inputs, score_mod), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", sampled(BACKENDS))
def test_packed_sequences_of_dynamic_lengths(backend, device):
    def ours(q, k, v, ends, most):
        return rw.varlen_attention(q, k, v, ends, ends, most, most, causal=True)

    def reference(q, k, v, ends, most):
        sequences = zip(*(x.transpose(0, 1)[None].split(ends.diff().tolist(), 2) for x in (q, k, v)), strict=True)
        return torch.cat([plain(*x, keep=lambda b, h, q, k: q >= k) for x in sequences], 2)[0].transpose(0, 1)

    compiled = whole(ours, backend)
    for ends, most in (([0, 2, 7], 5), ([0, 6, 9, 11], 6)):
        leaves = [torch.randn(ends[-1], 2, 16, device=device, requires_grad=True) for _ in "qkv"]
        assert_near_float64(compiled, reference, *leaves, torch.tensor(ends, device=device), most)


@pytest.mark.long
def test_pages_and_sinks_are_recorded_as_one_op(device):
    def ours(q, k, v, lengths, table, sinks):
        return rw.attention(q, k=k, v=v, kv_lengths=lengths, page_table=table, sinks=sinks)

    q, k, v = operands(device, keys=4)
    others = [torch.tensor(x, device=device) for x in ([4, 3], [[1], [0]], [-math.inf] * 2)]
    recorded = make_fx(ours)(q, k, v, *others)
    assert recorded.code.count("ops.rockwise") == 1
    expected = plain(q, k.flip(0), v.flip(0), keep=lambda b, h, q, k: k < 4 - b)
    torch.testing.assert_close(recorded(q, k, v, *others), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "bias",
    [lambda x, k: rw.sin(x)[k], lambda x, k: x[k].astype("f32").sin(), lambda x, k: x[abs(k)].sin()],
    ids=["function", "method", "abs"],
)
def test_a_function_that_dynamo_cannot_follow_breaks_the_graph(bias, device):
    table, inputs = torch.randn(9, device=device), operands(device)
    compiled = torch.compile(
        lambda *x: rw.attention(*x, score_mod=lambda score, b, h, q, k: score + bias(table, k)) * 2, backend="aot_eager"
    )
    expected = plain(*inputs, lambda score, b, h, q, k: score + table.sin()[k]) * 2
    for _ in range(2):
        torch.testing.assert_close(compiled(*inputs), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"window": (None, None)}], ids=["plain", "options"])
def test_fp8_gives_bf16(options):
    inputs = [torch.randn(1, 2, length, 32).to(torch.float8_e4m3fn) for length in (5, 9, 9)]
    actual = whole(lambda *x: rw.attention(*x, **options) * 2, "rockwise")(*inputs)
    torch.testing.assert_close(actual, plain(*(x.float() for x in inputs)).bfloat16() * 2, rtol=0, atol=5e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"window": (-1, 0)}, "None for no limit"), ({"mask_mod": lambda b, h, q, k: q > 0 and k > 0}, "cannot branch")],
    ids=["window", "branch"],
)
def test_bad_options_are_the_same_errors(options, message):
    with pytest.raises(rw.ArgumentError, match=message):
        torch.compile(lambda *x: rw.attention(*x, **options), backend="eager")(*operands("cpu"))
