"""`fused.kernel` and `rw.attention_kernel` in the simulator, against NumPy in float64."""

import math
import pickle
import struct

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from support import attention_cases, random_graphs
from support.fusion_fixtures import untouchable

ROWS = {"x": {0: "rows"}}


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)


def run(kernel, *arguments, **options):
    """With the name of the variant that ran."""
    with rw.simulate() as simulation:
        results = kernel(*arguments, **options)
    (variant,) = {launch.variant for launch in simulation.launches}
    return results, variant


def version_of(path):
    return struct.unpack_from("<I", path.read_bytes(), 8)[0]


@rw.fuse
def statistics(x, weight, eps):
    return rw.rms_norm(x, weight, eps=eps), x.mean(0)


def check_statistics(kernel, x, weight):
    (y, means), variant = run(kernel, x, weight, 0.25)
    x, weight = wide(x, weight)
    assert_close(y, x / np.sqrt((x * x).sum(1, keepdims=True) / x.shape[1] + 0.25) * weight)
    assert_close(means, x.sum(0) / len(x))
    return variant


def test_run_time_sizes_and_any_strides(random):
    kernel = statistics.kernel(untouchable(6, 40, dtype="f4"), untouchable(40, dtype="f4"), 1e-5, dynamic=True)
    misaligned = random(241)[1:].reshape(6, 40)
    cases = {
        "like the example": [random(6, 40), random(1, 8)],
        "aligned sizes": [random(70, 132)],
        "any sizes": [random(3, 13), random(5, 1), random(1, 1)],
        "any strides": [misaligned, random(8, 5).T, np.broadcast_to(random(8), (3, 8))],
        "any strides, 64-bit": [random(5, 16)[::-1, ::-2]],
        "any strides, like x_size0 = 0": [random(0, 8)],
    }
    for variant, arrays in cases.items():
        assert [check_statistics(kernel, x, random(x.shape[1])) for x in arrays] == [variant] * len(arrays)
    with pytest.raises(rw.ArgumentError, match=r"expected x_size1 = 8 from x of shape \(3, 8\), but got 9"):
        kernel(random(3, 8), random(9), 0.25)


def test_a_file_of_version_1_holds_several_kernels(random, tmp_path):
    x, weight = random(5, 24), random(24)
    kernel = statistics.kernel(x, weight, 1.0, arch="gfx942")
    kernel.save(tmp_path / "statistics.rock")
    assert version_of(tmp_path / "statistics.rock") == 1 and kernel.ir().count("gpu.func") == 2
    for loaded in rw.load(tmp_path / "statistics.rock"), pickle.loads(pickle.dumps(kernel)):
        assert (loaded.binary, loaded.resources) == (kernel.binary, kernel.resources)
        assert [check_statistics(loaded, y, weight) for y in (x, x[::-1])] == [
            "like the example",
            "any strides, 64-bit",
        ]
    assert check_statistics(rw.compile_mlir(kernel.ir()), x, weight) == "default"
    with pytest.raises(rw.ArgumentError, match=r"does not fit x\[5, 24\]"):
        kernel(x[:4], weight, 1.0)


def test_matmuls_with_epilogues_on_slices(random, tmp_path):
    @rw.fuse
    def mlp(x, weights, bias):
        return rw.relu(x[:, 64:] @ weights["up"].T + bias) @ weights["down"]

    up, down, bias = random(32, 64, dtype="f2") / 8, random(32, 16, dtype="f2") / 8, random(32, dtype="f2")
    kernel = mlp.kernel(random(9, 128, dtype="f2"), bias=bias, weights={"up": up, "down": down}, dynamic=ROWS)
    assert "mlp(x: f16[rows, 128], weights_up: f16[32, 64], weights_down: f16[32, 16], bias: f16[32]" in repr(kernel)
    assert "wgmma" in kernel.asm and "cp.async.bulk.tensor" in kernel.asm
    kernel.variants[0].save(tmp_path / "mlp.rock")
    assert version_of(tmp_path / "mlp.rock") == 2
    for each, x, variant in [
        (rw.load(tmp_path / "mlp.rock"), random(11, 128, dtype="f2"), "like the example"),
        (kernel, random(128, 3, dtype="f2").T, "any strides"),
    ]:
        out = np.full((len(x), 16), np.nan, np.float16)
        assert run(each, x, up, down, bias, out=out)[1] == variant
        x64, up64, down64, bias64 = wide(x, up, down, bias)
        assert_close(out, np.maximum(x64[:, 64:] @ up64.T + bias64, 0) @ down64, 5e-3)


def test_a_large_matmul_has_the_code_of_a_call():
    layer = rw.fuse(lambda x, w, bias: rw.relu(x @ w + bias))
    examples = untouchable(4096, 4096), untouchable(4096, 4096), untouchable(4096)
    with rw.simulate("sm_90a", multiprocessors=132):
        (called,) = layer.explain(*examples).kernels
    for dynamic in None, ROWS:
        kernel = layer.kernel(*examples, dynamic=dynamic)
        assert kernel.config == called.config and "rock.index_bits = 32" in kernel.ir()


def test_updates_in_place_and_gathers(random):
    @rw.fuse
    def append(cache, table, tokens, count):
        cache[:, 2] = rw.take(table, tokens, axis=0)
        count += 1

    table, count = random(10, 8), np.array(4)
    kernel = append.kernel(random(3, 4, 8), table, np.arange(3), count, arch="gfx1201", dynamic=(0, None, 0))
    for memory, view in (random(5, 4, 8), np.s_[:]), (random(5, 4, 16), np.s_[..., 1::2]):
        expected, tokens = memory.copy(), np.array([9, 0, 3, 3, -1])
        expected[view][:, 2] = table[tokens]
        assert kernel(memory[view], table, tokens, count) is None
        np.testing.assert_array_equal(memory, expected)
    assert count == 6
    with pytest.raises(rw.Error, match="out of range"):
        kernel(random(1, 4, 8), table, np.array([10]), count)


def test_two_updated_arguments_cannot_be_one_array(random):
    kernel, x = rw.fuse(lambda x, y: (x.copy_(x + 1), y.copy_(y * x))[1] + 1).kernel(random(4), random(4)), random(4)
    with pytest.raises(rw.ArgumentError, match=r"x\.address != y\.address"):
        kernel(x, x)


def test_the_hosts_arithmetic_moves_into_the_kernel(random):
    @rw.fuse(static=("power",))
    def scaled(x, rate, step, power):
        return x**power * (1 - rate**step) * x.shape[0] ** -0.5 + (step // 2 - x.shape[0] % 3)

    kernel, x = scaled.kernel(random(4), 0.5, 1, 2, arch="sm_80", dynamic=True), random(11)
    assert "(x: f32[x_size0], rate: f64[], step: i64[], out: f32[x_size0])" in repr(kernel)
    assert_close(kernel(x, 0.999, 7), wide(x)[0] ** 2 * (1 - 0.999**7) / math.sqrt(11) + 1)


def test_python_that_compares_sizes_is_never_wrong(random):
    @rw.fuse
    def by_length(x):
        return x + 1 if x.shape[0] == 1 else x + 2 if x.shape[0] == 12 else x + 3 if x.shape[0] < 20 else x + 4

    kernel = by_length.kernel(random(5), arch="sm_80", dynamic=ROWS)
    for length, added in (1, 1), (7, 3), (21, 4):
        assert_close(kernel(x := random(length)), wide(x)[0] + added)
    with pytest.raises(rw.ArgumentError, match="needs rows != 12, but rows = 12"):
        kernel(random(12))


def test_sizes_that_the_function_needs_stay_fixed(random):
    kernel = rw.fuse(lambda x: sum(x[:, i] for i in range(x.shape[1]))).kernel(random(5, 3), dynamic=True)
    assert "x: f32[x_size0, 3]" in repr(kernel)
    assert_close(kernel(x := random(9, 3)), wide(x)[0].sum(1))


def test_a_users_kernel_joins_the_others(random):
    @rw.kernel(threads=64)
    def scale(x: rl.Input("f32", "n"), y: rl.Output("f32", "n"), factor: float):
        block = rl.grid(rl.ceil_div(x.shape[0], 64))
        rl.store(rl.load(x.tile((block * 64,), (64,))) * factor, y.tile((block * 64,), (64,)))

    kernel = rw.fuse(lambda x, factor: scale(x[3:] + 1, factor).sum()).kernel(random(67), 2.0, dynamic=ROWS)
    assert_close(kernel(x := random(100), 0.5), (wide(x)[0][3:] + 1).sum() * 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed):
    graph = random_graphs.draw(seed, "general")
    memories = [argument.memory.copy() for argument in graph.arguments]
    arguments = list(map(random_graphs.Argument.within, graph.arguments, memories))
    results = graph.function().kernel(*arguments, arch="sm_80", dynamic=seed % 2 == 0)(*arguments)
    random_graphs.check_results(graph, [results] if len(graph.outputs) == 1 else results or (), memories)


@pytest.mark.parametrize(
    "function, dynamic, error, message",
    [
        (lambda x, n: x[:n], None, rw.UnsupportedError, "needs the value of n .* static="),
        (lambda x, n: rw.dropout(x, n / 4, seed=0), None, rw.UnsupportedError, "only Python can compute .* from n"),
        (lambda x, n: x * {4: 1.0}.get(x.shape[0], 2.0), ROWS, rw.UnsupportedError, "rows changes from call to call"),
        (lambda x, n: x[9:], ROWS, rw.ArgumentError, "only empty arrays for these examples"),
        (lambda x, n: {"y": x}, None, rw.UnsupportedError, "returns a dict"),
        (lambda x, n: None, None, rw.ArgumentError, "returns no array and updates none"),
        (lambda x: x, None, rw.ArgumentError, r"do not fit the function's parameters \(x\)"),
        (lambda x, n: x, "all", rw.ArgumentError, "dynamic is 'all'"),
        (lambda x, n: x, {"y": [0]}, rw.ArgumentError, "the argument 'y', which holds no array; the arrays are x"),
        (lambda x, n: x, {"x": [2]}, rw.ArgumentError, r"the axis 2 of x, which has the shape \(4, 6\)"),
        (lambda x, n: x, {"x": {0: "a b"}}, rw.ArgumentError, "no ASCII identifier"),
        (lambda x, n: x, {"x": {0: "m", 1: "m"}}, rw.ArgumentError, "is 6 in the examples, and another .* is 4"),
        (lambda x, n: x * n, {"x": {0: "n"}}, rw.ArgumentError, "the name n is used twice"),
    ],
)
def test_bad_requests(function, dynamic, error, message, random):
    with pytest.raises(error, match=message):
        rw.fuse(function).kernel(random(4, 6), 2, dynamic=dynamic)


def test_attention_with_run_time_sizes(random):
    kernel = rw.attention_kernel(kv_heads=2, head_size=32, arch="sm_80", causal="bottom-right", return_lse=True)
    for heads, queries, keys in (4, 9, 20), (2, 1, 1):
        q = random(2, queries, heads, 32, dtype="f2").swapaxes(1, 2)
        k, v = random(2, 2, 2, 24, 32, dtype="f2")[:, :, :, :keys]
        results, variant = run(kernel, q, k, v)
        assert not variant.startswith("any strides")
        for actual, expected in zip(
            results, attention_cases.reference(q, k, v, q, causal="bottom-right"), strict=False
        ):
            assert_close(actual, expected, 5e-3)
    with pytest.raises(rw.ArgumentError, match="heads % 2 == 0, but heads = 3"):
        kernel(random(2, 3, 1, 32, dtype="f2"), k, v)


@pytest.mark.long
def test_attention_with_a_mask_and_dropout(random):
    kernel = rw.attention_kernel(1, 2, 5, None, 16, "f16", "gfx942", mask="bool", dropout=0.25, scale=0.5)
    q, (k, v) = random(1, 2, 5, 16, dtype="f2"), random(2, 1, 2, 11, 16, dtype="f2")
    mask = np.broadcast_to(random(11) > -0.5, (1, 2, 5, 11))
    out, variant = run(kernel, q, k, v, mask, 2**40, 3)
    assert_close(out, attention_cases.reference(q, k, v, q, mask, False, 0.5, 0.25, 2**40, 3)[0], 5e-3)
    assert not variant.startswith("any strides")


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"head_size": None}, rw.ArgumentError, "one head size"),
        ({"head_size": 640}, rw.UnsupportedError, "head sizes from 1 to 576"),
        ({"heads": 6, "kv_heads": 4}, rw.ArgumentError, "a multiple of those of k"),
        ({"keys": -1}, rw.ArgumentError, "keys is -1"),
        ({"dropout": 0.5, "seed": 1}, rw.ArgumentError, "takes the seed at each call"),
        ({"casual": True}, TypeError, "casual"),
    ],
)
def test_bad_attention(arguments, error, message):
    with pytest.raises(error, match=message):
        rw.attention_kernel(**arguments)
