"""Drawn distributions and drawn programs, against NumPy. `--hypothesis-profile=thorough` draws many more."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import rockwise as rw
from rockwise import lang as rl
from rockwise.layout.tiles import blocked
from sim.lang.arrays import poisoned, whole_numbers
from sim.lang.distributions import ARCHS, held_tiles

few = settings(max_examples=settings.default.max_examples // 3)


@few
@given(ARCHS, held_tiles(2), st.data())
def test_sums_and_conversions(arch, held, data):
    shape, threads, (first, second) = held
    axis = data.draw(st.integers(0, len(shape) - 1))
    reduced = (*shape[:axis], 1, *shape[axis + 1 :])

    @rw.kernel(threads=threads, arch=arch)
    def kernel(x: rl.Input("i32", *shape), sums: rl.Output("i32", *reduced), y: rl.Output("i32", 2, *shape)):
        tile, other = rl.load(x, layout=first) + 1, rl.load(x, layout=second)  # Padding is then no identity.
        total = rl.sum(tile, axis)
        rl.store(total, sums)
        rl.store(tile - total, y[0])
        rl.store(other * tile + total, y[1])

    x = whole_numbers(shape, np.int32)
    sums, y = kernel(x, poisoned(reduced, np.int32), poisoned((2, *shape), np.int32))
    total = (x + 1).sum(axis, keepdims=True)
    np.testing.assert_array_equal(sums, total)
    np.testing.assert_array_equal(y, [x + 1 - total, x * (x + 1) + total])


SIDE, BUFFERS = 16, 3
_ACTIONS = st.tuples(
    st.sampled_from(["store", "load", "store", "load", "fill", "scratch", "copy", "prefetch", "sum", "transpose"]),
    st.integers(0, BUFFERS - 1),
    st.booleans(),
)
_PROGRAMS = st.recursive(
    st.lists(_ACTIONS, min_size=1, max_size=3),
    lambda inner: st.lists(
        _ACTIONS | st.tuples(st.sampled_from(["loop", "pipelined", "when"]), st.integers(0, 2), inner),
        min_size=2,
        max_size=4,
    ),
    max_leaves=5,
)


def _trace(program, state, buffers, x, counter, two):
    for action, number, detail in program:
        if action in ("loop", "pipelined"):
            for trip in getattr(rl, action)(two + (1, -1, -2)[number]):
                _trace(detail, state, buffers, x, trip, two)
        elif action == "when":
            with rl.when((counter + number) % two == 0):
                _trace(detail, state, buffers, x, counter, two)
        elif action == "store":
            rl.store(state, buffers[number].T if detail else buffers[number])
        elif action == "load":
            state += rl.load(buffers[number].T if detail else buffers[number], like=state)
        elif action == "fill":
            rl.fill(buffers[number], counter + 3)
        elif action == "scratch":
            rl.store(state, scratch := rl.shared((SIDE, SIDE), "i32"))
            state += rl.load(scratch.T, like=state)
        elif action == "copy":
            state += rl.load(rl.load_shared(x).T, like=state)
        elif action == "prefetch":
            (ahead,) = rl.prefetch(x.tile((counter, 0), x.shape), depth=number + 1)
            state += rl.load(ahead.T, like=state)
        elif action == "sum":
            state += rl.sum(state, int(detail))
        else:
            state += 2 * state.T


def _interpret(program, state, buffers, x, counter):
    for action, number, detail in program:
        if action in ("loop", "pipelined"):
            for trip in range((3, 1, 0)[number]):
                _interpret(detail, state, buffers, x, trip)
        elif action == "when":
            if (counter + number) % 2 == 0:
                _interpret(detail, state, buffers, x, counter)
        elif action in ("store", "fill"):
            buffers[number][...] = counter + 3 if action == "fill" else state.T if detail else state
        elif action == "load":
            state += buffers[number].T if detail else buffers[number]
        elif action == "prefetch":
            state += np.pad(x[counter:], [(0, counter), (0, 0)]).T
        elif action == "sum":
            state += state.sum(int(detail), keepdims=True, dtype=np.int32)
        else:
            state += {"scratch": state.T.copy(), "copy": x.T, "transpose": 2 * state.T}[action]


@few
@given(st.sampled_from(["gfx942", "sm_90a", "sm_80", "gfx950"]), _PROGRAMS)
def test_barriers_and_lifetimes(arch, program):
    """The simulator raises where a barrier is missing, and buffers that wrongly share space give other numbers."""

    @rw.kernel(threads=128, arch=arch)
    def kernel(x: rl.Input("i32", SIDE, SIDE), y: rl.Output("i32", SIDE, SIDE), two: int):
        state = rl.load(x, layout=blocked((SIDE, SIDE), 128, (16, 8), (1, 2)))
        buffers = [rl.shared((SIDE, SIDE), "i32") for _ in range(BUFFERS)]
        for number, buffer in enumerate(buffers):
            rl.store(state + number, buffer)
        _trace(program, state, buffers, x, two, two)
        rl.store(state, y)

    x = whole_numbers((SIDE, SIDE), np.int32)
    _interpret(program, expected := x.copy(), [x + number for number in range(BUFFERS)], x, 2)
    np.testing.assert_array_equal(kernel(x, 2, poisoned(x.shape, np.int32)), expected)
