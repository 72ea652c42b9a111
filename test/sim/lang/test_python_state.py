"""A kernel follows the Python state that it reads, and cannot change that state in a run-time loop or branch."""

import copy
import itertools
import pickle
import random
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl

FACTOR, ROW = 2, 0
SETTINGS = {"shift": 0}


def shift():
    return SETTINGS["shift"]


@rw.kernel(threads=32)
def scaled(x: rl.Input("f32", 8), y: rl.Output("f32", 8)):
    rl.store(rl.load(x) * FACTOR + shift(), y)


def test_all_variants_see_the_current_state(monkeypatch):
    strided = np.random.default_rng(0).normal(size=16).astype(np.float32)[::2]
    x, fixed, (fast, *_) = strided.copy(), scaled.for_arch("gfx942"), scaled.variants
    assert_array_equal([scaled(x), fixed(x)], [2 * x] * 2)
    monkeypatch.setitem(globals(), "FACTOR", 4)
    assert_array_equal([scaled(strided), scaled(x), fixed(x)], [4 * x] * 3)
    monkeypatch.setitem(SETTINGS, "shift", 1)
    assert_array_equal(scaled(strided), 4 * x + 1)
    assert fast.ir() == scaled.ir()


def test_kernels_can_be_pickled_and_copied():
    x = np.arange(8, dtype=np.float32)
    assert pickle.loads(pickle.dumps(scaled)) is scaled is copy.deepcopy(scaled)
    assert_array_equal(pickle.loads(pickle.dumps(scaled.for_arch("sm_80").variants[-1]))(x), 2 * x)


def changes():
    state, counts, holder, rows, count = {"row": 0}, [0], types.SimpleNamespace(row=0), iter(range(9)), 0

    def in_a_dict():
        state["row"] += 1

    def in_a_list():
        counts.append(len(counts))

    def in_an_attribute():
        holder.row += 1

    def in_a_closure():
        nonlocal count
        count += 1

    def in_a_global():
        global ROW
        ROW += 1

    return [in_a_dict, in_a_list, in_an_attribute, in_a_closure, in_a_global, lambda: next(rows), random.random]


@pytest.mark.parametrize("change", changes())
def test_a_change_in_a_loop_or_a_branch_is_refused(change):
    def in_a_loop(x: rl.InOut("f32", "n")):
        for _ in rl.loop(x.shape[0]):
            change()

    def in_a_branch(x: rl.InOut("f32", "n")):
        with rl.when(x.shape[0] > 1):
            change()

    for function in (in_a_loop, in_a_branch):
        with pytest.raises(rw.ArgumentError, match=rf"py:{function.__code__.co_firstlineno + 1}: .* happens once"):
            rw.kernel(function).ir()


def test_taking_from_any_iterator_in_a_loop_is_refused():
    @rw.kernel
    def kernel(x: rl.InOut("f32", "n")):
        signs = itertools.cycle([1, -1])
        for _ in rl.loop(x.shape[0]):
            next(signs)

    with pytest.raises(rw.ArgumentError, match="binds 'signs' anew or changes it"):
        kernel.ir()


def test_a_kernel_follows_a_tensor_that_it_takes_a_number_from():
    gain, x = pytest.importorskip("torch").tensor(2.0), np.arange(8, dtype=np.float32)

    @rw.kernel(threads=32)
    def kernel(x: rl.Input("f32", 8), y: rl.Output("f32", 8)):
        rl.store(rl.load(x) * gain.item(), y)

    assert_array_equal(kernel(x), 2 * x)
    gain.fill_(3)
    assert_array_equal(kernel(x), 3 * x)


def test_a_local_dict_may_change_outside_a_loop_but_not_inside():
    def make(inside):
        @rw.kernel(threads=32)
        def kernel(x: rl.Input("i32", 3, 4), y: rl.Output("i32", 4)):
            state = {"row": 0, "total": rl.full((4,), 0)}
            state["row"] += 1
            for _ in rl.loop(2):
                state["total"] += rl.load(x[state["row"]])
                state["row"] += inside
            rl.store(state["total"], y)

        return kernel

    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    assert_array_equal(make(0)(x), 2 * x[1])
    with pytest.raises(rw.ArgumentError, match=r"state\['row'\]"):
        make(1)(x)
