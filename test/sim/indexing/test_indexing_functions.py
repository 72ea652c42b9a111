"""Gathers and scatters against NumPy and PyTorch."""

import functools
import re

import numpy as np
import pytest

import rockwise as rw
from support import indexing_cases as cases
from support.indexing_cases import BF16, CASES, LARGE, SMALL, torch_function, wide
from support.random_graphs import MODES, planning_for
from support.sweeps import sampled

ARCHS = ["gfx942", "gfx950", "gfx1100", "sm_80", "sm_90a"]


@pytest.mark.parametrize("turn", sampled(range(len(ARCHS)), 0, 1, 2))
@pytest.mark.parametrize("name", CASES)
def test_case(name, turn):
    """Each case runs on every arch in the sweep, and else on three, of both vendors. It has small operands on one."""
    arguments = cases.arguments_of(name, LARGE if turn else SMALL)
    with rw.simulate(ARCHS[(list(CASES).index(name) + 2 * turn) % len(ARCHS)]) as sim:
        result = rw.fuse(CASES[name][1])(*arguments)
    cases.check(name, arguments, result)
    assert len(sim.launches) == CASES[name][-1]


@pytest.mark.parametrize("seed", sampled(range(20), *range(0, 20, 2)))
def test_random_chain(seed):
    arrays, function = cases.random_chain(seed)
    with planning_for(MODES[seed % len(MODES)]), rw.simulate(ARCHS[seed // 4 % len(ARCHS)]):
        results = rw.fuse(functools.partial(function, rw))(*arrays)
    for result, expected in zip(results, function(cases.NumPy(), *map(wide, arrays)), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_an_ignored_label():
    assert rw.cross_entropy(np.float32([[1, 2, 3], [1, 2, 3]]), np.array([2, -100])) == pytest.approx(0.407606, 1e-6)
    assert np.isnan(rw.cross_entropy(np.float32([[1, 2, 3], [1, 2, 3]]), np.array([-100, -100])))


def test_a_negative_label_does_not_wrap():
    logits, labels = np.float32([[1, 2, 3], [1, 2, 3]]), np.array([2, -1])
    with pytest.raises(rw.SimulationError, match="index -1, which is out of range"):
        rw.cross_entropy(logits, labels, reduction="none")
    assert rw.cross_entropy(logits, labels, ignore_index=-1) == pytest.approx(0.407606, 1e-6)
    with pytest.raises(rw.ArgumentError, match="ignore_index must be an integer"):
        rw.cross_entropy(logits, labels, ignore_index=None)


def test_the_last_class_follows_the_shape():
    loss = rw.fuse(rw.cross_entropy)
    for classes in (5, 7, 3, 6):
        assert loss(np.zeros((2, classes), np.float32), np.array([0, classes - 1])) == pytest.approx(np.log(classes))


@pytest.mark.parametrize(("shape", "reduction"), [((5, 7, 3), "none"), ((7,), "sum"), ((2, 20000), "none")])
def test_cross_entropy(random, shape, reduction):
    axis = min(len(shape) - 1, 1)
    logits, labels = 50 * random(*shape), np.random.default_rng(0).integers(0, 7, np.delete(shape, axis))
    options = {"ignore_index": 4, "reduction": reduction}
    expected = torch_function("cross_entropy", **options)(wide(logits), labels)
    np.testing.assert_allclose(rw.cross_entropy(logits, labels, **options), expected, 1e-6, 1e-6)


@pytest.mark.parametrize("norm_type", [1, 3.0, np.inf])
def test_max_norm_leaves_the_table_alone(random, norm_type):
    table, index = random(6, 5), np.array([[5, 0, 2], [2, 1, 3]])
    before, options = table.copy(), {"max_norm": 1.5, "norm_type": norm_type}
    expected = torch_function("embedding", **options)(index, wide(table))
    np.testing.assert_allclose(rw.embedding(index, table, **options), expected, 1e-5)
    assert (table == before).all()


@pytest.mark.parametrize(
    ("arch", "load"), [("sm_90a", r"ld\.global[.\w]*\.v[24]\.b"), ("gfx942", "global_load_dwordx4")]
)
def test_rows_of_an_embedding_are_read_as_vectors(arch, load):
    with rw.simulate(arch):
        (kernel,) = rw.fuse(rw.embedding).explain(np.zeros(512, np.int32), np.zeros((100, 64), BF16)).kernels
    assert len(re.findall(load, kernel.asm)) == 1
    assert "rock.blockwise_gather" in kernel.ir("blockwise")
    assert "check_index" in kernel.ir("target") and "check_index" not in kernel.ir("llvm")


def test_subscripts(random):
    def subscripts(x, i):
        return x[i], x[..., i, None, 1:], x[1, :, i], x[:, 2, i], x[None, i, ..., 0], x[::-1, i[0, 0]]

    x, i = random(4, 3, 5), np.array([[0, -1], [2, 1], [-3, 2]])
    for result, expected in zip(rw.fuse(subscripts)(x, i), subscripts(x, i), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", sampled([np.float64, BF16, np.int64, np.uint8, np.bool_], BF16, np.int64, np.bool_))
def test_dtypes(dtype):
    def all_three(x, index, source):
        return rw.gather(x, 0, index), rw.scatter(x, 0, index, source), rw.scatter_add(x, 0, index, source)

    rng = np.random.default_rng(0)
    x, source = (rng.integers(0, 3, size).astype(dtype) for size in (4, 3000))
    index = rng.integers(-3, 0, 3000)
    sums = cases.scattered(wide(x), 0, index, wide(source), is_added=True)  # Far beyond what bf16 can count to.
    expected = x[index], cases.scattered(x, 0, index, source), sums.astype(dtype)
    for result, wanted in zip(rw.fuse(all_three)(x, index, source), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_two_scatters_keep_apart_and_take_numbers():
    def both(x, i, j):
        return rw.scatter_add(x, 0, i, 1), rw.scatter_add(x, 0, j, 1) + rw.scatter(x, 0, j, 10)

    first, second = rw.fuse(both)(np.zeros(3, np.int32), np.array([0, 0, 2]), np.array([1, 1, 1]))
    assert (first.tolist(), second.tolist()) == ([2, 0, 1], [0, 13, 0])


def test_a_scatter_of_row_sums_and_a_gather_in_an_epilogue(random):
    def both(x, w, i, table):
        return rw.scatter_add(table[0], 0, i, x.sum(1)), x @ w + table[i]

    x, w, table, i = random(40, 16), random(16, 24), random(24, 24), np.random.default_rng(0).integers(0, 24, 40)
    sums, product = rw.fuse(both)(x, w, i, table)
    np.testing.assert_allclose(sums, table[0] + np.bincount(i, wide(x).sum(1), 24), atol=1e-4)
    np.testing.assert_allclose(product, wide(x) @ wide(w) + table[i], atol=1e-4)


def test_an_array_is_permuted_in_place(random):
    x, order = random(700), np.random.default_rng(0).permutation(700)
    expected = x[order]
    rw.fuse(lambda x, order: x.copy_(x[order]))(x, order)
    assert (x == expected).all()


def test_offsets_beyond_32_bits():
    memory = np.zeros(2**31 + 4, np.int8)  # Only the pages that are touched take memory.
    memory[[1, 2**31 + 1]] = 5, 7
    assert rw.take(memory, np.array([2**31 + 1, 1, -3])).tolist() == [7, 5, 7]


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize(
    "call",
    [
        rw.take,
        lambda x, i: rw.scatter(x, 0, i, 1),
        lambda x, i: rw.scatter_add(x, 0, i, 1),
        lambda x, i: rw.cross_entropy(x, i[1:].reshape(())),
    ],
)
def test_the_simulator_names_an_index_out_of_range(call, bad):
    with pytest.raises(rw.SimulationError, match=f"index {bad}, .* length 5") as raised:
        call(np.zeros(5, np.float32), np.array([0, bad]))
    assert raised.value.kind == "out-of-bounds"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i][1:],
        lambda x, i: (x[i], x + 1)[1],
        lambda x, i: (rw.scatter(x, 0, i, 1.0), x + 1)[1],
        lambda x, i: rw.pad(x[i], (-1, 0)),
    ],
)
def test_an_index_is_checked_although_its_result_is_not_used(function):
    fused, x = rw.fuse(function), np.float32([1, 2, 3])
    np.testing.assert_array_equal(fused(x, np.array([-3, 1])), function(x, np.array([-3, 1])))
    with pytest.raises(rw.SimulationError, match="index 7"):
        fused(x, np.array([7, 1]))


def test_the_mode_fill_reads_zeros_and_drops_writes():
    results = rw.fuse(cases.filling)(np.float32([1, 2, 3, 4]), np.array(cases.MOSTLY_OUT_OF_RANGE))
    assert [x.tolist() for x in results] == cases.FILLED
    nothing, index = np.zeros(0, np.float32), np.array([0, 1])
    assert rw.take(nothing, index, mode="fill").tolist() == [0, 0]
    assert rw.scatter(nothing, 0, index, 1, mode="fill").shape == (0,)


@pytest.mark.parametrize(
    ("arch", "assertion"), [("sm_80", "__assertfail"), ("gfx942", "s_trap"), ("gfx1100", "s_trap")]
)
def test_a_binary_asserts_unless_the_mode_is_fill(arch, assertion):
    for mode in ("raise", "fill"):
        with rw.simulate(arch):
            (kernel,) = rw.fuse(rw.take).explain(np.zeros(5, np.float32), np.zeros(3, np.int64), mode=mode).kernels
        assert kernel.binary and (assertion in kernel.asm) == (mode == "raise")


def test_an_assertion_in_an_epilogue_makes_no_call_that_would_serialise_wgmma():
    x, i = np.zeros((256, 256), BF16), np.zeros(256, np.int64)
    (kernel,) = rw.fuse(lambda x, i: x @ x + x[i]).explain(x, i).kernels
    assert "wgmma" in kernel.asm and "trap;" in kernel.asm and ".extern .func" not in kernel.asm


def test_empty_arrays():
    x, none = np.ones((3, 2), np.float32), np.zeros((0, 2), np.int64)
    with rw.simulate() as sim:
        assert rw.take(x, none, 0).shape == (0, 2, 2) and rw.take(x[:0], none, 0).shape == (0, 2, 2)
        assert rw.take(x[:0], np.array([1]), 1).shape == (0, 1) and rw.gather(x, 0, none).shape == (0, 2)
        assert rw.embedding(none, x, max_norm=1.0).shape == (0, 2, 2)
        assert rw.cross_entropy(x[:0], none[:, 0], reduction="none").shape == (0,)
    assert not sim.launches
    assert (rw.scatter(x, 0, none, x) == x).all() and (rw.scatter_add(x, 1, none, x) == x).all()
    assert rw.cross_entropy(x[:0], none[:, 0], reduction="sum") == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: rw.take(x, x), "indices must be integers, not f32"),
        (lambda x, i: rw.take(x, i, mode="clip"), "mode must be 'raise' or 'fill'"),
        (lambda x, i: rw.take(x[:0], i, 0), "out of range for the empty axis 0"),
        (lambda x, i: rw.take_along_axis(x, i[0], 1), "need as many axes"),
        (lambda x, i: rw.take_along_axis(x, i, 0), "do not broadcast beside axis 0"),
        (lambda x, i: rw.gather(x, 0, i), r"exceed the shape \(2, 3\) along axis 1"),
        (lambda x, i: rw.scatter(x, 1, i, x), r"exceed the shape \(2, 3\) along axis 1"),
        (lambda x, i: rw.scatter_add(x, 2, i, x), "axis 2 is out of range"),
        (lambda x, i: rw.embedding(i, x[0]), "has two axes"),
        (lambda x, i: rw.embedding(i, x, padding_idx=2), "padding_idx 2 is out of range"),
        (lambda x, i: rw.embedding(i, x, max_norm=1, norm_type=0), "norm_type must be a positive number"),
        (lambda x, i: rw.cross_entropy(x, i), r"labels need the shape \(2,\)"),
        (lambda x, i: rw.cross_entropy(x, i[:, 0], reduction="max"), "reduction must be"),
        (rw.fuse(lambda x, i: x[i, i]), "only one tensor"),
        (rw.fuse(lambda x, i: x[x > 0]), "only one tensor, of integers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((rw.ArgumentError, rw.UnsupportedError), match=message):
        call(np.zeros((2, 3), np.float32), np.zeros((2, 4), np.int64))
