"""`@rw.autotune`. The configs really run, in the simulator, and the test makes up their times."""

import json
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from rockwise.runtime.simulation import target_at
from rockwise.tuning.scratch import Scratch

X = np.random.default_rng(0).integers(-9, 9, (3, 40)).astype(np.float32)
CONFIGS = [{"block": 16}, {"block": 32, "threads": 64}, {"block": 64}]
SHIFT = 0


def make(configs=CONFIGS, key="n", spoils=0, requires=None):
    """A new kernel, as a later process would have. With the block `spoils` it is wrong."""

    @rw.autotune(configs=configs, key=key)
    @rw.kernel(threads=32, requires=requires)
    def doubled(x: rl.Input("T", "m", "n"), y: rl.Output("T", "m", "n"), block: rl.Constant, lds: rl.Constant = 4):
        assert block % 2 == 0, "the block is odd"
        row, column = rl.grid(x.shape[0], rl.ceil_div(x.shape[1], block))
        rl.fill(zeros := rl.shared((lds, block), x.dtype), SHIFT + (block == spoils))
        tile = rl.load(x[row].tile((column * block,), (block,)))
        rl.store(2 * tile + rl.load(zeros[0]), y[row].tile((column * block,), (block,)))

    return doubled


def block_of(kernel, *arguments, **constants):
    """Of the config that a call runs."""
    with rw.simulate() as simulation:
        assert_array_equal(kernel(*arguments, **constants), 2 * arguments[0] + SHIFT)
    return simulation.launches[-1].kernel.variant_for(*arguments).config["block"]


@pytest.fixture
def gpu(paper_gpu, monkeypatch):
    """`microseconds` has the time for each block, and `problems` gets the scratch arrays of each tuning."""
    gpu, launcher = paper_gpu, Scratch.launcher
    gpu.microseconds, gpu.problems, gpu.is_capturing = {16: 100, 32: 50, 64: 70}, {}, False

    def timed_launcher(scratch, call):
        run, gpu.problems[scratch] = launcher(scratch, call), call

        def tick():
            gpu.clock += gpu.microseconds[call.kernel._config["block"]]

        return lambda number: run(number) if gpu.graph is None else gpu.graph.append(tick)

    context = types.SimpleNamespace(is_capturing=lambda stream: gpu.is_capturing, mark=lambda stream: lambda: None)
    monkeypatch.setattr(Scratch, "launcher", timed_launcher)
    monkeypatch.setattr("rockwise.api.autotune.open_device", lambda device: context)
    monkeypatch.setattr("rockwise.api.autotune.target_at", lambda x: target_at(x)._replace(device="Paper GPU"))
    return gpu


def test_without_a_gpu_the_first_config_that_fits_serves(caplog, tmp_path):
    configs = [{"block": 16, "lds": 2**13}, {"block": 7}, {"block": 8}, {"block": 64}]
    kernel = make(configs, requires="n <= 4 * block")
    assert [block_of(kernel, x) for x in (X, X[:, :8], X[:2])] == [64, 8, 64]
    assert len(caplog.messages) == 2
    assert "skips the config {'block': 16, 'lds': 8192}" in caplog.messages[0] and "bytes" in caplog.messages[0]
    assert "the block is odd" in caplog.messages[1]
    assert block_of(kernel, X[:, :8], block=64) == 64
    with pytest.raises(rw.ArgumentError, match=r"(?s)no config of doubled fits:.*'block': 64}: .* n <= 4 \* 64"):
        kernel(np.zeros((1, 300), np.float32))
    with pytest.raises(rw.DeviceError, match="needs a GPU"):
        kernel.tune(X)


def test_a_file_has_the_configs_that_some_call_needs(tmp_path):
    @rw.autotune([{"block": 4}, {"block": 4, "threads": 64}, {"block": 8}])
    @rw.kernel(threads=32, arch="sm_80", requires="n <= block")
    def blocks(n: int, y: rl.Output("i32"), block: rl.Constant):
        rl.fill(y, block)

    assert blocks.config == {"block": 4}
    blocks.save(tmp_path / "blocks.rock")
    loaded = rw.load(tmp_path / "blocks.rock")
    assert [loaded(n, np.zeros((), np.int32)) for n in (3, 7)] == [4, 8] and len(loaded.variants) == 4


def test_the_first_call_for_a_key_tunes_and_a_later_process_does_not(gpu, store_file):
    kernel = make()
    assert [block_of(kernel, x) for x in (X, X, X[:2])] == [32] * 3 and len(gpu.problems) == 1
    (entry,) = json.loads(store_file.read_text())["kernels"]
    assert (entry["problem"]["arrays"], entry["config"]) == ("doubled, n=40", CONFIGS[1])
    gpu.microseconds[64] = 10
    assert block_of(make(), X) == 32 and len(gpu.problems) == 1
    assert [block_of(kernel, x) for x in (X[:, :8], X.astype(np.int32), X)] == [64, 64, 32]
    (result,) = kernel.tune(X, seconds=0.1)
    assert [x.microseconds for x in result.candidates] == pytest.approx([100, 50, 10])
    assert result.winner.config == {"block": 64} and block_of(kernel, X) == 64


def test_other_code_or_configs_are_tuned_again(gpu, monkeypatch):
    assert block_of(kernel := make(CONFIGS[:2]), X) == 32
    assert block_of(make(CONFIGS[::2]), X) == 64
    monkeypatch.setitem(globals(), "SHIFT", 1)
    gpu.microseconds[16] = 10
    assert block_of(kernel, X) == 16 and len(gpu.problems) == 3


def test_a_wrong_config_loses_and_one_that_does_not_fit_has_its_reason(gpu):
    kernel = make([{"block": 7}, *CONFIGS], spoils=32)
    with pytest.warns(UserWarning, match=r"'block': 32.*wrong: 120 elements differ") as warned:
        assert block_of(kernel, X) == 64
    assert warned[0].filename == __file__
    (result,) = kernel.tune(X)
    assert result.default.config == {"block": 16} and "the block is odd" in result.candidates[1].rejection


@rw.autotune([{"block": 16}, {"block": 32}], key=["count"])
@rw.kernel(threads=32)
def advance(
    x: rl.Input("f32", "n"),
    count: int,
    indices: rl.InOut("i32", 4),
    total: rl.Output("f32", 4),
    block: rl.Constant,
):
    rl.store(rl.gather(x, old := rl.load(indices), strict=True), total, method="add")
    rl.store(old + count, indices)


def test_tuning_runs_on_copies_that_stay_valid(gpu):
    x, memory, total = X[0, :0:-3], np.int32([9, 7, 12, 7, 0, 7, 3, 7]), np.ones(4, np.float32)
    advance(x, 100, memory[::2], total)
    assert_array_equal(memory, [109, 7, 112, 7, 100, 7, 103, 7])
    assert_array_equal(total, 1 + x[[9, 12, 0, 3]])
    (call,) = gpu.problems.values()
    assert [view.layout.strides for view in call.views] == [(-3,), (2,), (1,)]
    assert advance.variant_for(x, 100, memory[::2], total).config == {"block": 32}
    memory[::2] = 0
    advance(x, 1, memory[::2], total)
    assert len(gpu.problems) == 2


def test_nothing_is_tuned_in_a_capture_or_a_fused_function_or_for_empty_arrays(gpu):
    kernel, gpu.is_capturing = make(), True
    fused = rw.fuse(lambda x: kernel(x + 0))
    assert block_of(kernel, X) == 16
    gpu.is_capturing = False
    assert block_of(fused, X) == 16 and kernel(X[:0]).shape == (0, 40) and not gpu.problems
    assert block_of(kernel, X) == 32 == block_of(fused, X) and len(gpu.problems) == 1


def test_a_call_runs_where_it_cannot_be_tuned(gpu, store_file):
    kernel, gpu.free = make(), 100
    with pytest.warns(UserWarning, match="not tuned.*free memory") as warned:
        assert [block_of(kernel, x) for x in (X, X, X[:2])] == [16] * 3
    assert len(warned) == 1 and not store_file.exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make([]), "one or more dicts"),
        (lambda: make([64]), "a config is a dict"),
        (lambda: make([{"blok": 8}]), r"in the config \{'blok': 8\}, doubled has no constant 'blok'"),
        (lambda: make([{"block": 8, "threads": 0}]), "threads must be an integer"),
        (lambda: make([{"block": 8}, {"threads": 64}]), "lacks block, which has no default"),
        (lambda: make([{"block": 8, "T": "f32"}]), "all configs must take the same arrays"),
        (lambda: make([{"block": abs}]), "for the store to keep it"),
        (lambda: make(key=("n", "k")), "the key names 'k', but .* are m, n"),
        (lambda: make()(X, block=8), "no config of doubled has"),
        (lambda: rw.autotune(CONFIGS)(make), "goes right above @rw.kernel"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(rw.ArgumentError, match=message):
        call()
