"""Attention that is written out in a fused function, against the same program in float64 NumPy."""

import re

import numpy as np
import pytest

import rockwise as rw
from support.sweeps import sampled

RANDOM = np.random.default_rng(0)
KEEP = RANDOM.random((2, 1, 5, 70)) < 0.7
KEEP[1, 0, 2] = False
BIAS = RANDOM.normal(size=(4, 5, 70)).astype(np.float16)


def softmax(library, x, axis=-1):
    return rw.softmax(x, axis) if library is rw else by_hand(np, x, axis)


def by_hand(library, x, axis=-1):
    weights = library.exp(x - library.max(x, axis, keepdims=True))
    return weights / library.sum(weights, axis, keepdims=True)


def grouped(library, q, k, v, keep, bias):
    scores = q.reshape(2, 2, 2, 5, 16) @ k[:, :2, None].mT / 4 + bias.reshape(2, 2, 5, 70)
    return softmax(library, library.where(keep[:, None], scores, -1e4)) @ v[:, :2, None]


def heads_last(library, q, k, v, keep, bias):
    out = softmax(library, q @ library.repeat(k[:, :2], 2, axis=1).mT * 0.25) @ library.repeat(v[:, :2], 2, axis=1)
    return library.permute_dims(out, (0, 2, 1, 3)).reshape(2, 5, 32)


PROGRAMS = {
    "hidden row": lambda np, q, k, v, keep, bias: softmax(np, np.where(keep, q @ k.mT / 4, -float("inf"))) @ v,
    "finite mask": lambda np, q, k, v, keep, bias: by_hand(np, np.where(keep, q @ k.mT + bias, -3e38)) @ v,
    "heads last": heads_last,
    "grouped": grouped,
    "capped": lambda np, q, k, v, keep, bias: softmax(np, np.tanh(q @ k.mT * -0.1) * 9) @ v,
    "transposed": lambda np, q, k, v, keep, bias: (v.mT @ softmax(np, k @ q.mT * 0.25 + bias.mT, -2)).mT,
    "no softmax": lambda np, q, k, v, keep, bias: (1 / (1 + np.abs(q @ k.mT + bias)) * 0.1) @ v,
    "infinite on padding": lambda np, q, k, v, keep, bias: np.where((x := q @ k.mT) == 0, float("inf"), x / 99) @ v,
    "by positions": lambda np, q, k, v, keep, bias: (
        softmax(np, np.where(np.arange(5)[:, None] * 9 >= np.arange(70), q @ k.mT, -float("inf"))) @ v
    ),
}
OTHERS = {
    "weights are a result": lambda q, k, v: ((weights := rw.softmax(q @ k.mT)) @ v, weights),
    "scores are reduced": lambda q, k, v: rw.softmax(scores := q @ k.mT) @ v + scores.sum(3, keepdims=True),
    "along the queries": lambda q, k, v: rw.softmax(q @ k.mT, 2) @ v,
    "along two axes": lambda q, k, v: rw.softmax(q @ k.mT, (2, 3)) @ v,
    "work on the weights": lambda q, k, v: rw.softmax(q @ k.mT) ** 2 @ v,
    "coarser weights": lambda q, k, v: rw.softmax(q @ k.mT).astype("e4m3").astype("f16") @ v,
    "mixed scores": lambda q, k, v: rw.softmax((scores := q @ k.mT) + rw.flip(scores, 3)) @ v,
    "another max": lambda q, k, v: (x := rw.exp(q @ k.mT - q.max(3, keepdims=True))) / x.sum(3, keepdims=True) @ v,
    "another sum": lambda q, k, v: (
        (x := rw.exp((scores := q @ k.mT) - scores.max(3, keepdims=True))) / (x * x).sum(3, keepdims=True) @ v
    ),
}


def operands(keys=70):
    return [RANDOM.normal(size=(2, 4, *x)).astype(np.float16) for x in ((5, 16), (keys, 16), (keys, 8))]


def families(function, *arguments):
    return re.findall(r"^\d+ +(\w+)", str(function.explain(*arguments)), re.MULTILINE)


def assert_as_numpy(program, *arguments):
    with np.errstate(invalid="ignore"):
        expected = program(np, *(x if x.dtype == bool else x.astype(np.float64) for x in arguments))
    function = rw.fuse(lambda *x: program(rw, *x))
    np.testing.assert_allclose(function(*arguments), expected, rtol=0, atol=5e-3)
    return families(function, *arguments)


@pytest.mark.parametrize("arch", sampled(["sm_90a", "sm_80", "gfx942"], "sm_80"))
@pytest.mark.parametrize("name", sampled(PROGRAMS, "hidden row", "finite mask", "infinite on padding"))
def test_it_is_one_kernel_with_the_same_results(name, arch):
    with rw.simulate(arch):
        assert assert_as_numpy(PROGRAMS[name], *operands(), KEEP, BIAS) == ["attention"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_spelling_is_found(name):
    assert families(rw.fuse(lambda *x: PROGRAMS[name](rw, *x)), *operands(), KEEP, BIAS) == ["attention"]


@pytest.mark.parametrize("name", OTHERS)
def test_other_programs_are_left_alone(name):
    assert "attention" not in families(rw.fuse(OTHERS[name]), *operands())


@pytest.mark.long
def test_values_that_are_not_finite_reach_the_same_rows_when_keys_are_split():
    (q, k, v), keep = operands(600), np.arange(600) < np.reshape([100, 0], (2, 1, 1, 1))
    v[0, 0, 500, 3], k[0, 1, 7, 0], k[0, 2, 400, 0] = np.inf, np.nan, np.nan
    with rw.simulate("sm_90a", multiprocessors=32) as simulation:
        assert_as_numpy(PROGRAMS["hidden row"], q, k, v, keep, BIAS)
    assert len(simulation.launches) == 2


@pytest.mark.long
def test_what_the_function_keeps_in_f32_is_not_rounded():
    """In f16 the bias would overflow, and the result would lose the small part that is all that remains."""

    def program(library, q, k, v, bias):
        return (softmax(library, q @ k.mT + (bias * 0 + 1) * 7e4 - 7e4) @ v - 1024) * 0.25

    q, k, v = operands()
    function, arguments = (
        rw.fuse(lambda *x: program(rw, *x)),
        (q * 0, k[:, :, :64], (v[:, :, :64] > 0) + np.float16(1024), BIAS[0, 0, :64]),
    )
    np.testing.assert_allclose(function(*arguments), program(np, *(x.astype(np.float64) for x in arguments)), atol=1e-3)
    assert "attention" in families(function, *arguments)


@pytest.mark.long
def test_an_operand_that_is_updated_between_the_matmuls():
    @rw.fuse
    def step(q, k, v, scale):
        weights = rw.softmax(q @ k.mT * scale)
        k[:, :, :9] = 0
        return weights @ v

    for scale in (0.25, -0.5):
        q, k, v = operands()
        expected = by_hand(np, q.astype(np.float64) @ k.mT * scale) @ v
        np.testing.assert_allclose(step(q, k, v, scale), expected, rtol=0, atol=5e-3)
        assert not k[:, :, :9].any()
    assert "attention" in families(step, q, k, v, 1.0)


@pytest.mark.long
def test_a_kernel_for_any_lengths():
    def program(library, q, k, v, keep):
        return PROGRAMS["hidden row"](library, q, k, v, keep, None)

    keys = {2: "keys"}
    dynamic = {"q": {2: "queries"}, "k": keys, "v": keys, "keep": {2: "queries", 3: "keys"}}
    function = rw.fuse(lambda q, k, v, keep: program(rw, q, k, v, keep))
    kernel = function.kernel(*operands(), KEEP, arch="sm_80", dynamic=dynamic)
    for queries, count in ((4, 33), (1, 1)):
        q, k, v = operands(count)
        arguments = q[:, :, :queries], k, v, KEEP[:, :, :queries, :count]
        with np.errstate(invalid="ignore"):
            expected = program(np, *(x.astype(np.float64) for x in arguments[:3]), arguments[3])
        np.testing.assert_allclose(kernel(*arguments), expected, rtol=0, atol=5e-3)
    assert "attention" in kernel.asm


@pytest.mark.parametrize("arch", sampled(["sm_90a", "sm_80", "gfx942", "gfx950", "gfx1201", "sm_120"], "sm_90a"))
def test_of_three_narrow_layers_the_first_two_are_one_kernel(arch):
    def layers(library, x, w, bias):
        return library.tanh(1 / (1 + abs(x @ w + bias)) @ w.T * 0.1) @ w * 0.1

    x, w, bias = (RANDOM.normal(size=shape).astype(np.float16) for shape in [(70, 16), (16, 40), 40])
    with rw.simulate(arch) as simulation:
        assert assert_as_numpy(layers, x, w, bias) == ["attention", "matmul"]
    assert simulation.launches[0].variant.startswith("aligned")


@pytest.mark.parametrize(("rows", "expected"), [(16384, ["attention"]), (256, ["matmul", "matmul"])])
def test_a_long_walk_without_a_softmax_needs_many_tiles(rows, expected):
    mlp = rw.fuse(lambda x, up, down: rw.linear(rw.relu(rw.linear(x, up)), down))
    found = families(mlp, *(np.empty(shape, np.float16) for shape in [(rows, 64), (1024, 64), (64, 1024)]))
    assert found == expected
