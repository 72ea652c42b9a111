"""Updates in place, of arguments, temporaries, views and containers. The undecorated function is the reference."""

import collections
import copy
import dataclasses
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw


def through_a_slice_of_a_temporary(x):
    h = x + 1
    v = h[:2]
    v *= 0
    return h, v


def view_taken_before(x):
    row, flat, turned = x[1], x.reshape(-1), x.T[::-1]
    x += 1
    return row * 1, flat * 1, turned * 1


def strided_parts(x):
    x[::2, 1::3] = x[1::2, :2] * 2
    x[::-3, None, -1] -= 5
    x[..., 4:1:-2] = 7
    x[3:3] = 9
    return x.sum(0)


def views_of_views(x):
    h = x * 2
    part = h.T[1:5].reshape(2, 2, 4).swapaxes(0, 2)[1]
    part += x[0, :2]
    h.reshape(-1)[5] = -1
    return h, part


def a_reshape_that_copies(x):
    flat, also = x.T.reshape(-1), x.flatten()
    flat += 1
    x *= 2
    return flat, also


def a_reshape_of_views_that_cancel(x):
    flat = x[::-1].T[:, ::-1].T.reshape(3, 8)
    flat[1] = 0
    return x + 0


def overlapping_parts(x):
    x[1:] = x[:-1] * 1
    x[0], x[3] = x[3], x[0]
    return x + 0


def elements_and_sums(x):
    x[0, 0], x[0, 1] = x[0, 1], x[0, 0]
    element, total = x[1, 1], x.sum()
    before = total
    element += 1
    total += 1
    return element, total, before


def copies(x):
    duplicate = copy.deepcopy(x)
    duplicate += 1
    return duplicate


PROGRAMS = [
    through_a_slice_of_a_temporary,
    view_taken_before,
    strided_parts,
    views_of_views,
    a_reshape_that_copies,
    a_reshape_of_views_that_cancel,
    overlapping_parts,
    elements_and_sums,
    copies,
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_views_share_updates_as_numpys_do(function):
    x = np.random.default_rng(0).integers(-99, 99, (4, 6)).astype(np.float32)
    expected = function(reference := x.copy())
    np.testing.assert_equal(rw.fuse(function)(x), expected)
    assert_array_equal(x, reference)


@pytest.mark.parametrize("function", [a_reshape_that_copies, elements_and_sums])
def test_pytorch_tensors_follow_pytorch_where_it_differs(function):
    torch = pytest.importorskip("torch")
    x = torch.randint(-99, 99, (4, 6), generator=torch.Generator().manual_seed(0)).float()
    expected = function(reference := x.clone())
    torch.testing.assert_close((rw.fuse(function)(x), x), (expected, reference))


def test_an_update_whose_reach_depends_on_memory_order_is_refused_only_if_it_shows(random):
    def function(x, uses_both):
        h = x.T * 2
        flat = h.reshape(-1)
        flat += 1
        return h if uses_both else flat

    x = random(3, 4)
    assert_array_equal(rw.fuse(function)(x, False), function(x, False))
    with pytest.raises(rw.UnsupportedError, match="whether they share memory"):
        rw.fuse(function)(x, True)


@dataclasses.dataclass
class Moments:
    mean: np.ndarray
    steps: int


def test_containers_that_are_passed_get_their_updates(random):
    def step(g, state, history, moments, same):
        state["m"] = state["m"] * 0.5 + g
        state["step"] += 1
        state["a"], state["b"] = state["b"], state["a"]
        state.pop("first", None)
        history[:] = [g * same["step"], *history[:1]]
        moments.mean, moments.steps = moments.mean + g, moments.steps + 1
        return state

    state = {"m": random(3), "step": 0, "a": random(3), "b": random(3), "first": True}
    ours, fused = (state, [], Moments(random(3), 0), state), rw.fuse(step)
    theirs, first = copy.deepcopy(ours), state["a"]
    for _ in range(4):
        g = random(3)
        assert fused(g, *ours) is state
        step(g, *theirs)
        np.testing.assert_equal((*ours[:2], vars(ours[2])), (*theirs[:2], vars(theirs[2])))
    assert state["a"] is first


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Frozen, lambda x: x.value),
        (Plain, lambda x: x.value),
        (lambda y: Moments([{"y": y}], 3), lambda x: x.mean[0]["y"]),
        (lambda y: types.SimpleNamespace(y=y), lambda x: x.y),
        (lambda y: collections.OrderedDict(y=y), lambda x: x["y"]),
        (lambda y: collections.defaultdict(list, y=y), lambda x: x["y"]),
        (lambda y: collections.deque([y], 2), lambda x: x[0]),
    ],
)
def test_results_in_any_container_are_arrays(random, wrap, unwrap):
    function, inputs = rw.fuse(lambda x, a: wrap((x * a, a + 1))), [(random(3), 2), (random(3), 5)]
    for result, (x, a) in zip([function(*each) for each in inputs], inputs, strict=True):
        assert type(result) is type(wrap(0)) and type(unwrap(result)[1]) is int
        np.testing.assert_equal(unwrap(result), (x * a, a + 1))


def test_traced_values_that_cannot_become_arrays_are_refused(random):
    kept = Plain(None)

    def keep(x):
        kept.value = x * 2

    for function in (lambda x: (row for row in x), lambda x: lambda: x, keep):
        with pytest.raises(rw.Error, match=r"traced value"):
            rw.fuse(function)(random(3))
