"""Tuning of every family. The candidates really run, in the simulator, and the test makes up their times."""

import dataclasses
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.main import main
from rockwise.fusion import compiled_graph
from rockwise.runtime.simulation import target_at
from rockwise.tuning import lookup, store, tuner
from rockwise.tuning.keys import key_of
from rockwise.tuning.scratch import Scratch
from support.processes import environment
from support.sweeps import sampled

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


@pytest.fixture
def gpu(paper_gpu, monkeypatch):
    """A problem's candidates take the times in `microseconds`, in turn. `after` may spoil a candidate's arrays."""
    gpu, launcher, counts = paper_gpu, Scratch.launcher, {}
    gpu.microseconds, gpu.after, gpu.problems = [100, 80], lambda number, scratch: None, counts

    def timed_launcher(scratch, call):
        number, run = next(counts.setdefault(scratch, itertools.count())), launcher(scratch, call)

        def tick():
            gpu.clock += gpu.microseconds[min(number, len(gpu.microseconds) - 1)]

        return lambda x: (run(x), gpu.after(number, scratch)) if gpu.graph is None else gpu.graph.append(tick)

    monkeypatch.setattr(Scratch, "launcher", timed_launcher)
    return gpu


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])) @ v


def attention_gradients(grad, q, k, v, *_):
    weights, weight_grads = softmax(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])), grad @ v.swapaxes(-1, -2)
    scores = weights * (weight_grads - (weights * weight_grads).sum(-1, keepdims=True)) / np.sqrt(q.shape[-1])
    return scores @ k, scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ grad


def backward_arguments(length, size):
    grad, q, k, v = (normal(1, 1, length, size) for _ in range(4))
    wide = [x.astype(np.float64) for x in (q, k, v)]
    lse = np.log(np.exp(wide[0] @ wide[1].swapaxes(-1, -2) / np.sqrt(size)).sum(-1))
    return grad, q, k, v, attention(*wide).astype(np.float16), lse.astype(np.float32)


# The function, its reference, and its arguments.
CASES = {
    "pointwise": (lambda x, y: x * y + 1, None, (normal(130, 136), normal(136))),
    "transpose": (lambda x, y: x + y.T, None, (normal(130, 132, dtype="f"), normal(132, 130, dtype="f"))),
    "narrow transpose": (lambda x, y: x + y.T, None, (normal(136, 144), normal(144, 136))),
    "softmax": (lambda x: rw.softmax(4 * x, -1), lambda x: softmax(4 * x), (normal(35, 520),)),
    "long rows": (lambda x: x.sum(-1), None, (normal(2, 20004, dtype="f"),)),
    "columns": (lambda x: x.sum(0), None, (normal(500, 36, dtype="f"),)),
    "epilogue": (lambda x, w: rw.relu(x @ w.T), lambda x, w: np.maximum(x @ w.T, 0), (normal(24, 64), normal(40, 64))),
    "attention": (rw.attention, attention, (normal(1, 1, 70, 32), normal(1, 1, 140, 32), normal(1, 1, 140, 32))),
    "decoding": (rw.attention, attention, (normal(1, 1, 1, 32), normal(1, 1, 520, 32), normal(1, 1, 520, 32))),
    "attention backward": (rw.attention_backward, attention_gradients, backward_arguments(70, 32)),
}


def assert_right(results, reference, arguments):
    wanted = reference(*(x.astype(np.float64) for x in arguments))
    for result, expected in zip(*(x if isinstance(x, tuple) else (x,) for x in (results, wanted)), strict=True):
        np.testing.assert_allclose(result, expected, rtol=4e-3, atol=4e-3 * abs(expected).mean())


@pytest.mark.parametrize("name", sampled(CASES, *CASES.keys() - {"attention backward"}))
def test_each_family_stores_a_right_winner_which_the_next_call_uses(gpu, name):
    function, reference, arguments = CASES[name]
    fused, before = rw.fuse(function), [x.copy() for x in arguments]
    with rw.simulate() as default:
        fused(*arguments)
    (result,) = fused.tune(*arguments, candidates=2)
    assert result.winner is result.candidates[1] and result.default.rejection == "25.0% slower than the winner"
    assert all(map(np.array_equal, arguments, before))
    with rw.simulate() as tuned:
        assert_right(fused(*arguments), reference or function, arguments)
    assert name == "decoding" or tuned.launches[0].kernel is not default.launches[0].kernel


@pytest.mark.parametrize(
    "name", sampled(["pointwise", "transpose", "narrow transpose", "long rows", "columns"], "pointwise", "long rows")
)
def test_every_candidate_is_right(gpu, name):
    function, _, arguments = CASES[name]
    (result,) = rw.fuse(function).tune(*arguments, candidates=1000)
    assert len(result.candidates) > 4 and not [x for x in result.candidates if x.microseconds is None]


def channels_last(*shape):
    return np.moveaxis(normal(shape[0], *shape[2:], shape[1]), -1, 1)


def test_a_depthwise_winner_comes_back_from_the_store(gpu):
    fused, arrays = rw.fuse(lambda x, w: rw.conv1d(x, w, groups=4)), (normal(2, 4, 10), normal(4, 1, 3))
    before = fused.explain(*arrays).kernels[0].config
    (result,) = fused.tune(*arrays, candidates=2)
    assert result.winner is result.candidates[1] and fused.explain(*arrays).kernels[0].config.patch != before.patch


def convolve_backward():
    import torch

    x, w = (torch.from_numpy(normal(*shape)).requires_grad_() for shape in [(2, 8, 5, 6), (16, 8, 3, 3)])
    with torch.enable_grad():
        y = torch.compile(lambda x, w: torch.conv2d(x, w, stride=2), backend="rockwise")(x, w)
    y.backward(torch.ones_like(y))


CONV_ROWS, ATTENTION_ROWS = (
    "dtype,n,c,h,w,k,r,s,",
    "batch,heads,kv_heads,queries,keys,head_size,dtype,causal,direction\n",
)
# A file, and a call that should find its entries.
FILES = {
    "conv": (
        f"{CONV_ROWS}pad\nf16,2,8,5,6,16,3,3,1\n",
        lambda: rw.conv2d(channels_last(2, 8, 5, 6), channels_last(16, 8, 3, 3), padding=1),
    ),
    "depthwise": (
        f"{CONV_ROWS}groups,layout\nf16,2,8,5,6,8,3,3,8,nchw\n",
        lambda: rw.conv2d(normal(2, 8, 5, 6), normal(8, 1, 3, 3), groups=8),
    ),
    "conv backward": (
        f"{CONV_ROWS}stride,layout,direction\nf16,2,8,5,6,16,3,3,2,nchw,data\nf16,2,8,5,6,16,3,3,2,nchw,weight\n",
        convolve_backward,
    ),
    "attention": (
        "-t f16 -seq_len_q 70 -seq_len_k 140 -head_dim_qk 32 -head_dim_v 32 -transK -causal",
        lambda: rw.attention(*CASES["attention"][2], causal=True),
    ),
    "attention with a bias": (
        "-t f16 -seq_len_q 70 -seq_len_k 140 -head_dim_qk 32 -head_dim_v 32 -transK --with-attn-bias",
        lambda: rw.attention(*CASES["attention"][2], mask=normal(1, 1, 70, 140)),
    ),
    "attention backward": (
        f"{ATTENTION_ROWS}1,1,1,70,70,32,f16,0,backward\n",
        lambda: rw.attention_backward(*CASES["attention backward"][2]),
    ),
}


@pytest.mark.parametrize("name", sampled(FILES, "conv"))
def test_the_command_stores_what_a_call_looks_up(gpu, name, tmp_path, store_file, capsys, monkeypatch):
    (text, call), asked = FILES[name], []
    (tmp_path / "problems").write_text(text)
    assert main(["tune", str(tmp_path / "problems"), "--candidates", "2"]) == 0
    output, stored = capsys.readouterr().out, {entry.problem for entry in store.read(store_file)}
    assert "1.250 times as fast as the default" in output and f"stored {len(stored)} of {len(stored)}" in output
    monkeypatch.setattr(
        compiled_graph, "tuned_config", lambda family, problem, _: asked.append(key_of(family, problem))
    )
    call()
    assert stored and stored <= set(asked)


def test_a_problem_with_nothing_to_tune_is_named(gpu, tmp_path, caplog):
    (tmp_path / "problems").write_text(FILES["attention"][0].replace("-transK", ""))
    assert rw.tune(tmp_path / "problems") == []
    assert caplog.messages == [
        "line-1: 1x1/1x70x140x32 f16 causal k.T forward: no kernel of it has a choice of configs"
    ]


def test_a_wrong_candidate_is_rejected_and_the_default_stays(gpu, store_file):
    def spoil(number, scratch):
        if number == 1:
            list(scratch.arrays.values())[-1][0, 777] += 0.25

    gpu.after, gpu.microseconds = spoil, [1000, 1, 995]
    function, _, arguments = CASES["pointwise"]
    (result,) = rw.fuse(function).tune(*arguments, candidates=3)
    assert result.candidates[1].rejection.startswith("wrong: 1 elements differ") and result.winner is result.default
    assert [entry.config for entry in store.read(store_file)] == [None]


def update_rows(x, table, indices, scale):
    x.copy_(x + scale * rw.sqrt(rw.take(table, indices - 1000, axis=0)))


def draw(x, seed):
    return rw.dropout(rw.log(x), 0.25, seed=seed)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (update_rows, (normal(130, 136), normal(7, 136), np.full(130, 1003), 0.5)),
        (draw, (normal(130, 137)[:, 1:], np.array([7]))),
        (lambda x, y: x[::-1] @ y, (normal(24, 64), normal(64, 64)[:, :40])),
    ],
    ids=["indices and an update in place", "a seed and a misaligned view", "a plain product of views"],
)
def test_scratch_data_suits_the_kernel(gpu, function, arguments):
    before, state = [np.copy(x) for x in arguments], gpu.torch.get_rng_state()
    results = rw.fuse(function).tune(*arguments, candidates=2)
    assert results and all(result.winner is result.candidates[1] for result in results)
    assert all(map(np.array_equal, arguments, before)) and gpu.torch.equal(state, gpu.torch.get_rng_state())


def test_equal_layers_are_tuned_once_and_small_kernels_never(gpu):
    fused = rw.fuse(lambda x, v, w: (rw.relu(rw.relu(x @ v) @ w), x + 1))
    results = fused.tune(normal(24, 136), normal(136, 136), normal(136, 136), candidates=2)
    assert [str(result.problem) for result in results] == ["matmul on 1x24x136 f16, 1x136x136 f16, 24x136 f16"]


def test_a_stale_entry_is_ignored_with_a_warning(gpu, store_file):
    function, _, arguments = CASES["pointwise"]
    fused = rw.fuse(function)
    default = fused.explain(*arguments).kernels
    fused.tune(*arguments, candidates=2)
    (entry,) = store.read(store_file)
    store.add(dataclasses.replace(entry, config=entry.config | {"vector": [1, 64]}))
    with pytest.warns(UserWarning, match="has a config for pointwise on .* that is ignored"):
        assert fused.explain(*arguments).kernels == default


def test_no_key_is_built_for_a_family_with_no_entry(gpu, monkeypatch):
    rw.fuse(CASES["pointwise"][0]).tune(*CASES["pointwise"][2], candidates=1)
    monkeypatch.setattr(lookup, "key_of", None)
    for name in ("softmax", "epilogue"):
        assert len(rw.fuse(CASES[name][0]).explain(*CASES[name][2]).kernels) == 1


KEYS = """
import numpy as np, rockwise as rw
from rockwise.api.arguments import Arguments
from rockwise.api.fuse import look_up
from rockwise.tuning.keys import key_of

def digest(function, *arguments):
    (kernel,) = look_up(rw.fuse(function)._traces, Arguments(arguments, {}, frozenset()))[1].compiled.kernels
    return key_of(kernel.family, kernel.problem).digest

x, q = np.ones((200, 200), "f"), np.ones((1, 2, 80, 32), "e")
same = [digest(lambda x: x * 2, x), digest(lambda x: x * 3, x), digest(lambda x, y: x * y, x, 0.5)]
different = [digest(lambda x: x * 2, y) for y in (x, x.T, x[1:], x.astype("e"))] + [digest(lambda x: x + 2, x)]
different += [digest(lambda x, y: rw.relu(x @ y), x, x), digest(rw.softmax, x)]
different += [digest(lambda x: rw.dropout(x, 0.5, seed=1), x)]
different += [digest(lambda q: rw.attention(q, q, q, causal=causal), q) for causal in (False, True)]
"""


def test_keys_tell_problems_apart_and_are_the_same_in_another_process():
    exec(KEYS, names := {})
    assert len(set(names["same"])) == 1 and len(set(names["different"])) == len(names["different"])
    command = [sys.executable, "-c", f"{KEYS}import json; print(json.dumps(different))"]
    assert json.loads(subprocess.check_output(command, env=environment())) == names["different"]


def test_a_fused_function_on_the_host():
    with pytest.raises(rw.DeviceError, match="these arrays are on the host"):
        rw.fuse(lambda x: x + 1).tune(normal(8))


@pytest.fixture
def autotuned(gpu, monkeypatch):
    """Compiles a function of two kernels with max-autotune."""
    torch = gpu.torch
    torch._dynamo.reset()
    gpu.is_capturing = False
    monkeypatch.setattr("rockwise.torch.runner.HOST", None)
    monkeypatch.setattr("rockwise.torch.runner.target_at", lambda x: target_at(x)._replace(device="Paper GPU"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing)
    monkeypatch.setattr(tuner, "_QUICK_CANDIDATES", 2)

    def function(x, y):
        return torch.softmax(x, -1), y * y + 1

    def run(**options):
        inputs = torch.from_numpy(normal(35, 520)), torch.from_numpy(normal(130, 136))
        compiled = torch.compile(function, backend="rockwise", mode="max-autotune", **options)
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
        return len(gpu.problems)

    yield run
    torch._dynamo.reset()


def test_max_autotune_tunes_what_the_store_lacks_once_and_plans_once(gpu, autotuned, store_file, monkeypatch):
    runner, plans, state = sys.modules["rockwise.torch.runner"], [], gpu.torch.get_rng_state()
    compiled_graph = runner.CompiledGraph
    monkeypatch.setattr(runner, "CompiledGraph", lambda *x, **y: plans.append(compiled_graph(*x, **y)) or plans[-1])
    assert [autotuned(), autotuned(), len(plans)] == [2, 2, 1] and gpu.torch.equal(state, gpu.torch.get_rng_state())
    tiles = sorted(list(call.kernel.config.tile) for call in plans[0].calls())
    assert tiles == sorted(entry.config["tile"] for entry in store.read(store_file))
    gpu.torch._dynamo.reset()
    assert [autotuned(), len(plans)] == [2, 2]


def test_max_autotune_waits_for_the_end_of_a_capture(gpu, autotuned):
    gpu.is_capturing = True
    assert autotuned() == 0
    gpu.is_capturing = False
    assert autotuned() == 2


def test_max_autotune_leaves_symbolic_sizes_alone(autotuned, monkeypatch):
    monkeypatch.setattr("rockwise.torch.sizes.Sizes.others", lambda *_: [])
    assert autotuned(dynamic=True) == 0


def test_max_autotune_runs_without_room(gpu, autotuned, tmp_path):
    gpu.free = 1 << 20
    with pytest.warns(UserWarning, match="too little free memory to tune these"):
        assert autotuned() == 0
    gpu.torch._dynamo.reset()
    (tmp_path / "file").touch()
    rw.use_tuning_store(tmp_path / "file" / "tuning.json")
    with pytest.warns(UserWarning, match="nothing is tuned: cannot write the tuning store"):
        assert autotuned() == 0


@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs"])
def test_max_autotune_on_the_host_takes_the_defaults(mode, store_file):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(normal(130, 136))
    torch.testing.assert_close(torch.compile(lambda x: x * x + 1, backend="rockwise", mode=mode)(x), x * x + 1)
    assert not store_file.parent.exists()
