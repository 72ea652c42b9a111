"""Calls from several threads, and across a fork. Those on a GPU are in stand_in/ and test/gpu."""

import functools
import importlib
import os
import sys
import threading
import time
import types

import numpy as np
import pytest

import rockwise as rw
from rockwise.base.forks import ForkSafeLock
from rockwise.base.interning import Interned
from support.processes import at_once, in_fork, in_new_process


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path))


def random(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def check_product(seed, arch="gfx942"):
    a, b, c = random(seed, 24, 16), random(seed + 100, 16, 8), np.full((24, 8), np.nan, np.float16)
    with rw.simulate(arch) as simulation:
        rw.matmul(a.astype(np.float16), b.astype(np.float16), out=c)
    np.testing.assert_array_equal(c, a @ b)
    assert [launch.kernel.arch for launch in simulation.launches] == [arch]


def check_sum(seed):
    np.testing.assert_array_equal(rw.sum(x := random(seed, 5, 40), axis=1), x.sum(1))


def check_own_kernel(seed):
    from rockwise import lang as rl

    @rw.kernel(threads=64, arch="sm_80")
    def scaled(x: rl.Input("f32", 64), y: rl.Output("f32", 64)):
        for _ in rl.loop(1):
            rl.store(rl.load(x) * seed, y)

    np.testing.assert_array_equal(scaled(x := random(seed, 64)), x * seed)
    assert ".entry scaled" in scaled.asm and ".entry scaled" in rw.compile_mlir(scaled.ir()).asm


def first_calls_then_warm_ones():
    jobs = [check_product, check_product, functools.partial(check_product, arch="sm_80"), check_sum, check_sum]
    at_once(*(functools.partial(job, seed) for seed, job in enumerate([*jobs, check_own_kernel, check_own_kernel])))
    at_once(*(functools.partial(job, seed) for seed, job in enumerate(jobs * 2, 10)))


def test_threads_import_compile_and_simulate_at_once():
    in_new_process(first_calls_then_warm_ones)


def test_threads_share_a_fused_function_and_count_one_miss():
    function, inputs = rw.fuse(lambda x, scale: x * scale + 1), [random(seed, 3 + seed % 2, 8) for seed in range(6)]
    results = at_once(*(functools.partial(function, x, float(scale)) for scale, x in enumerate(inputs)))
    for scale, (x, result) in enumerate(zip(inputs, results, strict=True)):
        np.testing.assert_array_equal(result, x * scale + 1)
    assert function.cache_info().misses == 1


def test_threads_that_all_miss_a_kernel_make_one_plan(monkeypatch):
    from rockwise.kernels import fused

    all_have_missed, make = threading.Barrier(3, timeout=60), fused.Kernel
    monkeypatch.setattr(fused, "Kernel", lambda *given: (all_have_missed.wait(), make(*given))[1])
    fused.fused_kernel.cache_clear()
    function, x = rw.fuse(lambda x: x * 3 + 1), random(0, 4, 8)
    np.testing.assert_array_equal(at_once(*[lambda: function(x)] * 3), [x * 3 + 1] * 3)
    assert function.cache_info() == (2, 1)


def test_threads_that_all_miss_get_one_object():
    all_have_missed = threading.Barrier(4, timeout=60)
    make = Interned(lambda key: (all_have_missed.wait(), object())[1])
    first, again, other, other_again = at_once(*(functools.partial(make, key) for key in "aabb"))
    assert first is again is make("a") and other is other_again is not first


def test_a_failure_is_not_interned_and_old_objects_are_dropped():
    divisors = iter([0, 1, 2, 4])
    make = Interned(lambda number: number / next(divisors), most=1)
    with pytest.raises(ZeroDivisionError):
        make(8)
    assert [make(8), make(8), make(6), make(8)] == [8, 8, 3, 2]


def test_the_child_of_a_fork_compiles_and_simulates():
    check_own_kernel(1)
    in_fork(lambda: check_own_kernel(2))


def fork_during(work, job):
    """Forks once another thread has called `pause` in `work`. That returns when the fork is under way."""
    is_paused, is_forking = threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)  # The latest hook runs first.
    thread = threading.Thread(target=work, args=[lambda: (is_paused.set(), is_forking.wait())])
    thread.start()
    is_paused.wait()
    in_fork(job)
    thread.join()


def test_a_child_calls_the_kernel_that_another_thread_was_compiling():
    from rockwise import lang as rl

    pauses, x = [], random(0, 64)

    @rw.kernel(threads=64, arch="gfx942")
    def double(x: rl.Input("f32", 64), y: rl.Output("f32", 64)):
        pauses[0]()
        rl.store(rl.load(x) * 2, y)

    fork_during(
        lambda pause: (pauses.append(pause), double(x)), lambda: np.testing.assert_array_equal(double(x), 2 * x)
    )


def test_a_fork_waits_for_a_lock_and_what_it_guards():
    lock, steps = ForkSafeLock(), []

    def work(pause):
        with lock:
            pause()
            with lock:
                time.sleep(0.05)
                steps.append("done")

    def job():
        with lock:
            assert steps == ["done"]

    fork_during(work, job)


def test_a_thread_that_holds_a_lock_may_fork():
    with (lock := ForkSafeLock()):
        in_fork(lambda: (lock.__exit__(), at_once(lock.__enter__)))


def test_a_fork_waits_for_an_import_of_ours(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time, helper\nhelper.pause()\ntime.sleep(0.05)\nIS_WHOLE = True\n")
    monkeypatch.setattr(rw, "__path__", [*rw.__path__, str(tmp_path)])

    def work(pause):
        monkeypatch.setitem(sys.modules, "helper", types.SimpleNamespace(pause=pause))
        importlib.import_module("rockwise.slow")

    fork_during(work, lambda: importlib.import_module("rockwise.slow").IS_WHOLE)
    del sys.modules["rockwise.slow"], rw.slow


def test_a_fork_waits_while_a_module_of_ours_is_still_sought(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("late_name = 1\n")
    monkeypatch.setattr(rw, "__path__", [*rw.__path__, str(tmp_path)])
    monkeypatch.setitem(rw._LAZY, "late_name", "late")

    def work(pause):
        finder = types.SimpleNamespace(find_spec=lambda *_: (pause(), time.sleep(0.05), None)[2])
        monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
        rw.late_name  # noqa: B018

    fork_during(work, lambda: sys.modules["rockwise.late"].late_name)
    del sys.modules["rockwise.late"], rw.late, rw.late_name


def test_a_cached_property_that_another_thread_computes_at_a_fork():
    from rockwise.layout.expr import Expr, variable

    def work(pause):
        Expr(types.SimpleNamespace(items=lambda: (pause(), time.sleep(0.2), ())[2])).bounds  # noqa: B018

    def job():
        assert (variable("x", below=4) + 1).bounds == (1, 4)

    fork_during(work, job)
