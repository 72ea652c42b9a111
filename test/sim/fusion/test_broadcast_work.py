"""Slow work on a broadcast operand is done once for each of its values."""

import re

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise.fusion import broadcast_work
from support.random_graphs import MODES, check_in_simulator, planning_for
from support.sweeps import sampled

BF16 = ml_dtypes.bfloat16


def batch_norm(x, mean, variance, weight):
    return rw.relu((x - mean) * (weight / rw.sqrt(variance + 1e-5)))


def images(shape, is_channels_last, dtype=BF16):
    n, c, h, w = shape
    return np.empty((n, h, w, c), dtype).transpose(0, 3, 1, 2) if is_channels_last else np.empty(shape, dtype)


def slow_instructions(function, *arguments):
    """The square roots and divisions of floats in each kernel."""
    with rw.simulate("sm_90a", multiprocessors=132):
        kernels = rw.fuse(function).explain(*arguments).kernels
    return [len(re.findall(r"\b(?:r?sqrt|div|rcp)\.\S*f32", kernel.asm)) for kernel in kernels]


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(broadcast_work, "is_worth_computing_once", lambda node, instructions, uses: node.size > 1)


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_batch_norm_takes_each_root_once(is_channels_last):
    x, channel = images((64, 256, 28, 28), is_channels_last), np.empty((256, 1, 1), BF16)
    assert slow_instructions(batch_norm, x, channel, channel, channel) == [2, 0]


def test_an_epilogue_reads_the_factors():
    x, w, channel = np.empty((65536, 64), BF16), np.empty((64, 64), BF16), np.empty(64, BF16)
    assert slow_instructions(lambda x, w, *rest: batch_norm(x @ w, *rest), x, w, channel, channel, channel) == [2, 0]


@pytest.mark.parametrize(
    ("function", "shape", "operand"),
    [
        (lambda x, y: x / rw.sqrt(y), (64, 256), (256,)),  # A launch would cost more.
        (lambda x, y: x * (y + 1), (65536, 256), (256,)),  # The loads hide this.
        (lambda x, y: x * rw.sqrt(y), (65536, 256), ()),
        (lambda x, y: (x * rw.sqrt(y)).sum(1), (65536, 256), (65536, 1)),  # Its tile has one column.
        (lambda x, y: rw.layer_norm(x, y), (65536, 256), (256,)),
    ],
)
def test_other_work_stays_in_its_kernel(function, shape, operand):
    assert len(rw.fuse(function).explain(np.empty(shape, BF16), np.empty(operand, BF16)).kernels) == 1


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_the_bits_do_not_change(is_channels_last, request):
    rng, x = np.random.default_rng(0), images((3, 8, 4, 6), is_channels_last)
    x[...], channels = rng.standard_normal(x.shape), (rng.random((3, 8, 1, 1)) + 0.1).astype(BF16)

    def run():
        with planning_for("even"), rw.simulate("gfx942") as sim:
            return rw.fuse(lambda *arrays: batch_norm(*arrays).astype("f32"))(x, *channels), len(sim.launches)

    inlined = run()
    request.getfixturevalue("always")
    stored = run()
    assert (inlined[1], stored[1]) == (1, 2) and inlined[0].tobytes() == stored[0].tobytes()
    mean, variance, weight = channels.astype(np.float64)
    exact = np.maximum((x.astype(np.float64) - mean) * weight / np.sqrt(variance + 1e-5), 0)
    np.testing.assert_allclose(stored[0], exact, rtol=1e-5)


@pytest.mark.parametrize("seed", sampled(range(60), 0))
def test_random_graphs_with_all_such_work_stored(seed, always):
    check_in_simulator(seed, MODES[seed % len(MODES)], ("gfx942", "sm_90a")[seed % 2])
