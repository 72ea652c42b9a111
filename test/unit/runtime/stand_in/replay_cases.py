"""Programs of several kernels: their arena, their packed launches and their graphs."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import rockwise as rw
from rockwise.abi.description import Integer, Operand, Pointer
from rockwise.base import dtypes
from rockwise.base.symbolic import symbol
from rockwise.runtime.arrays import adapter_of, read_array
from rockwise.runtime.kernel_call import ArrayView, KernelCall, KernelChoice, KernelStep
from rockwise.runtime.memory import Layout
from rockwise.runtime.program import InputArray, Program
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant
from support.processes import at_once
from support.stand_in_drivers import array_at

X = np.random.default_rng(0).integers(-99, 99, 100).astype(np.float32)
STEPS = 6


def add(x, n, number, y):
    array_at(y, n, "float32")[:] = array_at(x, n, "float32") + number


@pytest.fixture
def chain(driver):
    """Adds a scalar to the first `n` elements, six times over. All but the last sum are temporaries."""
    driver.kernels["add"] = "QiqQ", add
    arguments = Pointer("x"), Integer("n", 32), Integer("number", 64), Pointer("y")
    launch = replace(DOUBLE_LAUNCH, entry="add", arguments=arguments, starts_early=driver.arch == "sm_90a")
    signature = (
        Operand("x", "f32", ("n",)),
        Operand("number", "i64", (), "scalar"),
        Operand("y", "f32", ("n",), "output"),
    )
    kernel = described_kernel(described_variant(launch), arch=driver.arch, signature=signature)
    device = read_array(rw.to_device(X), 0)[1].device
    layout = Layout((symbol("n", least=2),), (1,), dtypes.f32, device)
    choice = KernelChoice(lambda: KernelCall(kernel, [ArrayView(0, layout), ArrayView(1, layout)], [symbol("number")]))
    slots = [0, *range(3, 3 + STEPS)]

    def make(**settings):
        program = Program(
            device,
            [KernelStep(choice, pair, ("number",)) for pair in itertools.pairwise(slots)],
            slot_count=3 + STEPS,
            inputs={0: InputArray("x", layout)},
            allocated=dict.fromkeys(slots[1:], layout),
            results=slots[-1:],
            symbols={"n": 1, "number": 2},
            sizes=["n"],
            **{"uses_graphs": True} | settings,
        )

        def run(x, number=1, stream=0, n=None):
            numbers = [read_array(x, 0)[0], n or x.shape[0], number]
            return program.run([x], numbers, stream, adapter_of(type(x)), x)[0]

        return run

    return make


def counts(driver):
    found = [entry[0] for entry in driver.log]
    driver.log.clear()
    return SimpleNamespace(**{kind: found.count(kind) for kind in ("launch", "replay", "instantiate", "update")})


def test_later_calls_are_one_replay_and_earlier_results_stay(driver, chain):
    run, inputs = chain(), [rw.to_device(X + shift) for shift in range(8)]
    results = [run(x) for x in inputs]
    for shift, result in enumerate(results):
        np.testing.assert_array_equal(result.numpy(), X + shift + STEPS)
    edge = "programmatic" if driver.arch == "sm_90a" else "plain"
    assert [entry for entry in driver.log if entry[0] == "instantiate"] == [("instantiate", *[edge] * (STEPS - 1))]
    seen = counts(driver)
    assert (seen.launch, seen.replay) == (2 * STEPS, 6)


def test_a_replay_follows_scalars_and_sizes(driver, chain):
    run, x = chain(), rw.to_device(X)
    for number, n in [(1, 100), (1, 100), (1, 100), (-5, 100), (-5, 7), (2**20, 65), (1, 100)]:
        np.testing.assert_array_equal(run(x, number, n=n).numpy(), X[:n] + STEPS * number)
    assert counts(driver).replay == 5


def test_only_the_launches_that_differ_are_updated(driver, chain, monkeypatch):
    run, arena, result = chain(), rw.to_device(np.zeros(1024, np.float32)), rw.to_device(X)
    adapter, inputs = adapter_of(type(arena)), [rw.to_device(X + shift) for shift in range(2)]
    monkeypatch.setattr(adapter, "scratch", lambda *_: (read_array(arena, 0)[0], arena))
    monkeypatch.setattr(adapter, "empty", lambda *_: result)
    for _ in range(3):
        run(inputs[0])
    counts(driver)
    run(inputs[0])
    assert counts(driver) == SimpleNamespace(launch=0, replay=1, instantiate=0, update=0)
    np.testing.assert_array_equal(run(inputs[1]).numpy(), X + 1 + STEPS)
    assert counts(driver) == SimpleNamespace(launch=0, replay=1, instantiate=0, update=1)
    for shift in (0, 1) * 3:  # Addresses that come again get graphs of their own.
        counts(driver)
        np.testing.assert_array_equal(run(inputs[shift]).numpy(), X + shift + STEPS)
    assert counts(driver) == SimpleNamespace(launch=0, replay=1, instantiate=0, update=0)


def test_temporaries_share_an_arena_by_lifetime(driver, chain):
    chain()(rw.to_device(X))
    assert [entry for entry in driver.log if entry[0] == "allocate"] == [("allocate", 2 * 512, 0)]


def test_each_stream_has_its_own_graph_and_a_capture_gets_plain_launches(driver, chain):
    run, x = chain(), rw.to_device(X)
    for stream in (64, 128) * 3:
        np.testing.assert_array_equal(run(x, stream, stream).numpy(), X + STEPS * stream)
    assert [entry[1] for entry in driver.log if entry[0] == "replay"] == [64, 128] * 2
    assert counts(driver).instantiate == 2
    driver.capturing.add(64)
    np.testing.assert_array_equal(run(x, 3, 64).numpy(), X + STEPS * 3)
    assert counts(driver) == SimpleNamespace(launch=STEPS, replay=0, instantiate=0, update=0)


def test_threads_keep_their_results_apart(driver, chain):
    run = chain()
    run(rw.to_device(X)), run(rw.to_device(X))

    def calls(number):
        x = rw.to_device(X)
        return [run(x, number).numpy() for _ in range(20)]

    for number, results in enumerate(at_once(*(functools.partial(calls, number) for number in range(4)))):
        np.testing.assert_array_equal(results, [X + STEPS * number] * 20)
    assert counts(driver).replay == 80


def test_only_cuda_replays_unasked(driver, chain):
    run, x = chain(uses_graphs=None), rw.to_device(X)
    for _ in range(4):
        run(x)
    assert counts(driver).replay == (2 if driver.arch == "sm_90a" else 0)
