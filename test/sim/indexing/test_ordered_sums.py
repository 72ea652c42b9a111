"""Accumulations by sorted indices, against NumPy in float64."""

import re

import numpy as np
import pytest

import rockwise as rw
from support.archs import MAIN_ARCHS
from support.indexing_cases import BF16, wide
from support.random_graphs import MODES, planning_for
from support.sweeps import sampled

DTYPES = [np.float32, BF16, np.float64, np.float16, np.int32, np.uint8, np.int64]


def added(x, axis, index, terms):
    """An index out of range adds nothing. `index` broadcasts to the terms."""
    index, total = np.broadcast_to(index, terms.shape).astype(np.int64), wide(x).copy()
    places = [*np.indices(terms.shape)]
    places[axis], is_kept = index, (index >= -x.shape[axis]) & (index < x.shape[axis])
    np.add.at(total, tuple(each[is_kept] for each in places), wide(terms)[is_kept])
    return total


def assert_sums(result, x, axis, index, terms):
    """Within one rounding of the result, and the error of a sum in f32 or f64."""
    exact = added(x, axis, index, terms)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    if x.dtype.kind in "iu":
        return np.testing.assert_array_equal(result, exact.astype(np.int64).astype(x.dtype))
    rounding = {2: 2.0**-8 if x.dtype == BF16 else 2.0**-11, 4: 2.0**-24, 8: 2.0**-53}[x.itemsize]
    sizes = added(abs(x), axis, index, abs(terms))
    bound = rounding * (abs(exact) + 2.0**-14) + 64 * min(rounding, 2.0**-24) * sizes
    assert (abs(wide(result) - exact) <= bound).all()


def skewed(rng, length, shape):
    """A few indices are frequent, as tokens are."""
    index = rng.zipf(1.3, shape) % length
    return np.where(rng.random(shape) < 0.3, index - length, index)


def normal(rng, shape, dtype):
    return (rng.standard_normal(shape) if np.dtype(dtype).kind not in "iu" else rng.integers(0, 200, shape)).astype(
        dtype
    )


@pytest.mark.parametrize("seed", sampled(range(150), 0, 1))
def test_random_accumulation(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = rng.integers(1, 4), DTYPES[seed % len(DTYPES)]
    shape, axis = list(rng.choice([1, 2, 3, 8, 16], rank)), int(rng.integers(rank))
    length, shape[axis] = int(rng.choice([1, 2, 7, 300])), rng.choice([1, 2, 33, 130, 700, 9000 if rank == 1 else 65])
    lines = [size if each == axis or rng.random() < 0.4 else 1 for each, size in enumerate(shape)]
    index, terms = skewed(rng, length, lines).astype(rng.choice(["i8", "i4", "i2"])), normal(rng, shape, dtype)
    if (mode := str(rng.choice(["raise", "fill"]))) == "fill":
        limits = np.iinfo(index.dtype)
        index[rng.random(lines) < 0.2] = rng.choice([length, -length - 1, limits.min, limits.max])
    x = normal(rng, [length if each == axis else size + rng.integers(2) for each, size in enumerate(shape)], dtype)
    x, terms = (np.asfortranarray(each) if rng.random() < 0.3 else each for each in (x, terms))
    result, is_in_place = x.copy("K"), rng.random() < 0.5

    def function(x, index, terms):
        total = rw.scatter_add(x, axis, rw.broadcast_to(index, terms.shape), terms, mode=mode)
        return x.copy_(total) if is_in_place else total

    arch, multiprocessors = rng.choice(rw.archs()), int(rng.choice([1, 132]))
    with planning_for(rng.choice(MODES)), rw.simulate(str(arch), multiprocessors=multiprocessors):
        returned = rw.fuse(function)(result, index, terms)
    assert_sums(returned, x, axis, index, terms)
    np.testing.assert_array_equal(result, returned if is_in_place else x)


@pytest.mark.parametrize(("count", "length"), sampled([(4100, 9), (9000, 9), (5000, 1 << 20), (8192, 2**18 - 2)]))
def test_one_frequent_index_is_shared_among_blocks(count, length):
    rng = np.random.default_rng(0)
    index = np.where(rng.random(count) < 0.9, -1, rng.integers(0, length, count))
    x, terms = normal(rng, (length, 8), BF16), normal(rng, (count, 8), BF16)
    with rw.simulate("sm_90a", multiprocessors=132) as sim:
        result = rw.index_add(x, 0, index, terms)
    assert_sums(result, x, 0, index[:, None], terms)
    assert sim.launches[-1].kernel.config.is_split


def test_special_values_stay_in_their_own_places():
    x, index = np.float32([0, 0, 1, -0.0, -0.0, np.nan]), np.array([0, 1, 2, 1, 3, 2, 3, 3, 3, 3, 3] * 30)
    terms = np.float32([np.nan, np.inf, 1, 2, -0.0, 3, -0.0, -0.0, -0.0, -0.0, -0.0] * 30)
    result = rw.index_add(x, 0, index, terms)
    np.testing.assert_array_equal(result, [np.nan, np.inf, 121, 0, 0, np.nan])
    assert np.signbit(result[3:5]).all()


@pytest.fixture
def fixed_point(monkeypatch):
    """Small arrays then go the way of very many indices."""
    for name in ("_FEWEST_TERMS", "_FEWEST_PLACES"):
        monkeypatch.setattr(f"rockwise.fusion.fixed_point_sums.{name}", 1)


@pytest.mark.parametrize("seed", sampled(range(12), 0))
def test_many_terms_are_added_as_integers_in_any_order(seed, fixed_point):
    rng, dtype = np.random.default_rng(seed), (np.float32, BF16, np.float16)[seed % 3]
    index, scales = skewed(rng, 40, (2, 500)), 2.0 ** rng.integers(*(-9, 4) if seed % 3 == 2 else (-120, 110), 40)
    x, terms = (normal(rng, (2, 40), "f8") * scales).astype(dtype), normal(rng, (2, 500), "f8") * scales[index]
    terms, order = terms.astype(dtype), rng.permutation(500)

    @rw.fuse
    def function(x, index, terms):
        total = rw.scatter_add(x, 1, index, terms)
        return x.copy_(total) if seed % 2 else total

    with rw.simulate(MAIN_ARCHS[seed % len(MAIN_ARCHS)]):
        result, reordered = function(x.copy(), index, terms), function(x.copy(), index[:, order], terms[:, order])
    assert_sums(result, x, 1, index, terms)
    assert result.tobytes() == reordered.tobytes()


@pytest.mark.long
def test_special_values_among_many_terms(fixed_point):
    terms = [[np.nan, 1], [np.inf, 1], [-np.inf, -np.inf], [np.inf, -np.inf], [3e38, 3e38], [1e-45, 3e-45], [0, -0.0]]
    terms, index = np.float32([*terms, [-0.0, -0.0]]).ravel(), np.arange(16) // 2
    x = np.float32([-0.0] * 9 + [7])
    with np.errstate(all="ignore"):
        np.add.at(expected := x.copy(), index, terms)

    @rw.fuse
    def function(x, index, terms):
        sums = rw.index_add(rw.index_add(x, 0, index, terms), 0, index[:1], terms[:1])
        return sums, rw.scatter_reduce(x, 0, index[2:], index[2:] + 0.5, "mean", include_self=False)

    sums, means = function(x, index, terms)
    np.testing.assert_array_equal(sums, expected)
    assert np.signbit(sums[6:9]).tolist() == [False, True, True]
    assert means.tolist() == [0, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 0, 7]


@pytest.mark.parametrize("dtype", sampled([np.float32, np.int32], np.int32))
def test_an_array_is_added_to_itself(dtype):
    def twice(x, index):
        x[...] = rw.index_add(x, 0, index, x)
        x[...] = rw.index_add(x, 0, index, x[index] * 2)

    x, index = np.arange(300).astype(dtype), np.random.default_rng(0).integers(0, 300, 300)
    once = added(x, 0, index, x)
    rw.fuse(twice)(x, index)
    np.testing.assert_array_equal(x, added(once, 0, index, once[index] * 2))


def test_a_chain_of_accumulations_keeps_the_results_that_are_wanted():
    def chain(x, index, terms):
        first = rw.index_add(x, 0, index, terms)
        last = rw.index_add(rw.index_add(first, 0, index, terms), 0, index, terms)
        return first, last, last, first + 1

    x, index, terms = np.float32([1, 2, 3]), np.array([2, 0, 2]), np.float32([10, 20, 30])
    results = rw.fuse(chain)(x, index, terms)
    assert [each.tolist() for each in results] == [[21, 2, 43], [61, 2, 123], [61, 2, 123], [22, 3, 44]]
    assert not np.shares_memory(results[1], results[2])


def embedding_gradient(table, tokens, grad):
    return rw.index_add(rw.full(table.shape, 0, table.dtype), 0, tokens, grad)


def add_rows(table, tokens, grad):
    table[...] = rw.index_add(table, 0, tokens, grad)


def add_elements(table, tokens, grad):
    table[...] = rw.index_put(table, (tokens, tokens % 5), grad[:, 0], accumulate=True)


def set_elements(table, tokens, grad):
    table[...] = rw.scatter(table, 0, tokens[:, None] + rw.arange(3), grad)


@pytest.mark.parametrize("seed", sampled(range(30), 0))
def test_a_few_elements_are_set_in_place_and_the_last_wins(seed):
    rng, axis, keeps_the_old = np.random.default_rng(seed), seed % 2, seed % 5 == 4
    x = normal(rng, (60, 50), DTYPES[seed % len(DTYPES)])
    index = rng.integers(-3, 4, rng.choice([1, 3, 25], 2)) + 1000 * (seed % 3 == 1) * rng.integers(2)
    index[0, 0], old, is_from_itself = -1, x.copy(), seed % 4 == 3
    source = old[1:] if is_from_itself else normal(rng, (25, 25), x.dtype)

    def update(x, index, source):
        new = rw.scatter(x, axis, index, x[1:] if is_from_itself else source, mode="fill" if seed % 3 else "raise")
        kept = rw.flip(x, 0) + 1 if keeps_the_old else None
        x[...] = new
        return kept

    expected = x.copy()
    for place, each in np.ndenumerate(index):
        if each < 50:
            expected[(each, place[1]) if axis == 0 else (place[0], each)] = source[place]
    with rw.simulate(str(rng.choice(rw.archs()))):
        kept = rw.fuse(update)(x, index, source)
    np.testing.assert_array_equal(x, expected)
    assert kept is None or (kept == (old[::-1] + 1).astype(x.dtype)).all()


@pytest.mark.parametrize("arch", sampled(MAIN_ARCHS, "sm_90a"))
def test_the_kernels_of_an_embedding_gradient(arch):
    table, tokens, grad = np.empty((128256, 768), BF16), np.empty(8192, np.int64), np.empty((8192, 768), BF16)
    with rw.simulate(arch, multiprocessors=132):
        plan = rw.fuse(embedding_gradient).explain(table, tokens, grad)
    assert [kernel.config.scheduler for kernel in plan.kernels] == ["pointwise", "sort", "scan"]
    assert plan.workspace_bytes < grad.nbytes // 8 and plan.kernels[1].config.tile == (1, 8192)
    for kernel in plan.kernels:
        assert not re.search(r"\b(atom|red)\.|_atomic_", kernel.asm) and not kernel.resources.spill_bytes
    moves = re.findall(r"(?:ld|st)\.global\S*|(?:global|buffer)_(?:load|store)_\w+", plan.kernels[2].asm)
    assert not [x for x in moves if re.search("16|short", x)] and any(re.search("v4|x4|b128", x) for x in moves)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("function", [add_rows, add_elements, set_elements])
def test_an_update_in_place_takes_no_memory_like_its_array(function, dtype):
    table, tokens, grad = np.empty((100_000, 64), dtype), np.empty(100, np.int64), np.empty((100, 64), dtype)
    plan = rw.fuse(function).explain(table, tokens, grad)
    assert plan.workspace_bytes < grad.nbytes and "6400000" not in str(plan)


@pytest.mark.long
def test_no_sum_of_floats_is_atomic():
    def all_kinds(x, index, terms):
        means = rw.scatter_reduce(x, 0, index, terms, "mean", include_self=False)
        return rw.scatter_add(x, 0, index, terms), means, rw.bincount(index[0], terms[0], length=5)

    x, index = np.empty((5, 8), np.float32), np.empty((9, 8), np.int64)
    with rw.simulate("sm_90a"):
        kernels = rw.fuse(all_kinds).explain(x, index, np.empty((9, 8), np.float32)).kernels
    assert {x[-3:] for kernel in kernels for x in re.findall(r"\b(?:atom|red)\.\S+", kernel.asm)} <= {"u32", "s32"}


@pytest.mark.long
def test_one_kernel_for_all_sizes():
    rng = np.random.default_rng(0)

    def operands(length, count):
        return normal(rng, (length, 8), np.float32), skewed(rng, length, count), normal(rng, (count, 8), np.float32)

    fused = rw.fuse(lambda x, index, terms: rw.index_add(x, 0, index, terms))
    dynamic = {"x": {0: "m"}, "index": {0: "n"}, "terms": {0: "n"}}
    kernel = fused.kernel(*operands(50, 40), arch="sm_90a", dynamic=dynamic)
    for x, index, terms in (operands(50, 40), operands(3, 300), operands(4, 1)):
        assert_sums(kernel(x, index, terms), x, 0, index[:, None], terms)
