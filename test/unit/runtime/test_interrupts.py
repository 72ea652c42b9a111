"""A Ctrl-C or a lack of memory reaches the caller as what it is, and the next call works."""

import contextlib
import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.base.forks import ForkSafeLock
from rockwise.base.signals import holding_signals
from support.processes import at_once, environment

X = np.random.default_rng(0).standard_normal(64).astype(np.float32)
DURING_AN_IMPORT = """
import signal, sys, numpy as np, rockwise as rw

def interrupt(frame, event, argument):
    if event == "return" and frame.f_code.co_name == "<module>" and "_arith_ops_gen" in frame.f_code.co_filename:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.setprofile(interrupt)
try:
    rw.sum(np.ones(8, np.float32))
except KeyboardInterrupt:
    print(rw.sum(np.ones(8, np.float32)))
"""


@pytest.fixture(autouse=True)
def _with_ctrl_c_and_no_cache(monkeypatch):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", "/dev/null/none")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def no_memory():
    raise MemoryError


@contextlib.contextmanager
def striking(fault, name, count=0):
    """The fault comes as a Python function of this name starts or resumes, after it has done so `count` times."""
    counter = itertools.count()

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == name and next(counter) == count:
            sys.setprofile(None)
            fault()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def new_kernel():
    @rw.kernel(threads=64, arch="sm_80")
    def double(x: rl.Input("f32", 64), y: rl.Output("f32", 64)):
        for _ in rl.loop(2):
            rl.store(rl.load(x) * 2, y)

    return double


def check(kernel):
    np.testing.assert_array_equal(kernel(X, out=np.full_like(X, np.nan)), 2 * X)
    assert kernel.asm == new_kernel().asm


@pytest.mark.parametrize(
    ("fault", "error", "name", "count"),
    [
        (ctrl_c, KeyboardInterrupt, "double", 0),
        (ctrl_c, KeyboardInterrupt, "closing_loops", 1),
        (ctrl_c, KeyboardInterrupt, "run_python_pass", 5),
        (ctrl_c, KeyboardInterrupt, "before", 1),
        (ctrl_c, KeyboardInterrupt, "scalarize", 0),
        (ctrl_c, KeyboardInterrupt, "__del__", 0),
        (no_memory, MemoryError, "replace", 1),
        (no_memory, MemoryError, "_make_arguments_static", 0),
    ],
)
def test_a_compile_that_is_cut_short_is_made_again(fault, error, name, count):
    kernel = new_kernel()
    with pytest.raises(error), striking(fault, name, count):
        _ = kernel.asm
    at_once(lambda: check(kernel))  # No lock is left held.


def test_ctrl_c_as_mlir_is_first_imported():
    assert subprocess.check_output([sys.executable, "-c", DURING_AN_IMPORT], env=environment()) == b"8.0\n"


def test_ctrl_c_in_the_code_of_a_kernel_does_not_wait():
    steps = []

    @rw.kernel(threads=64, arch="sm_80")
    def slow(y: rl.Output("f32", 64)):
        ctrl_c()
        steps.append("went on")

    with pytest.raises(KeyboardInterrupt):
        slow.ir()
    assert not steps


def test_a_second_ctrl_c_does_not_wait():
    steps = []
    with pytest.raises(KeyboardInterrupt), holding_signals(), holding_signals():
        for step in range(2):
            ctrl_c()
            steps.append(step)
    assert steps == [0]


def test_no_python_runs_between_taking_a_lock_and_the_code_that_it_guards():
    lock, taken = ForkSafeLock(), []
    sys.setprofile(lambda frame, event, argument: event in ("call", "return") and taken.append(lock._lock._is_owned()))
    with lock:
        pass
    sys.setprofile(None)
    assert taken and not any(taken)
