"""Defining, calling and saving kernels. The annotations in this file are postponed."""

from __future__ import annotations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import whole_numbers


def make_shift(dtype, block):
    """Only the annotations use `dtype`, and `scaled` is bound after the kernel."""

    @rw.kernel(threads=64)
    def shift(scale: float, y: rl.Output(dtype, "2 * n"), x: rl.Input(dtype, "n"), by: int):
        start = rl.grid(rl.ceil_div(y.shape[0], block)) * block
        rl.store(scaled(rl.load(x.tile((start - by,), (block,))), scale), y.tile((start,), (block,)))

    def scaled(tile, scale):
        return tile * scale

    return shift


shift = make_shift("f32", 64)
X = whole_numbers(50)


def test_scalars_and_outputs_in_any_position():
    assert_array_equal(shift(2, X, 7), np.pad(2 * X, (7, 43)))
    y = np.empty(100, np.float32)
    assert shift(np.float32(0.5), X, np.int64(-3), out=y) is y
    assert_array_equal(y, np.pad(X[3:] / 2, (0, 53)))
    assert_array_equal(shift(1.0, X, 2**32 + 7), np.zeros(100))
    assert shift(1.0, X[:0], 0).shape == (0,)


def test_for_arch_save_and_load(tmp_path):
    kernel = shift.for_arch("gfx942")
    assert (kernel.arch, shift.arch) == ("gfx942", "sm_90a")
    assert shift.for_arch("gfx942:xnack-") is kernel
    kernel.save(tmp_path / "shift.rock")
    loaded = rw.load(tmp_path / "shift.rock")
    assert loaded.arch == "gfx942"
    assert_array_equal(loaded(-3.0, X, 1), np.pad(-3 * X, (1, 49)))
    assert_array_equal(rw.compile_mlir(kernel.variants[-1].ir())(-3.0, X, 1), np.pad(-3 * X, (1, 49)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.0, X, 1.5), "by must be a Python integer"),
        ((1.0, X, 2**64 + 1), "by"),
        ((X, X, 1), "scale must be a Python number"),
        ((1.0, X), r"takes \(scale, x, by\)"),
        ((1.0, X.astype(np.float64), 1), "x has dtype f64"),
        ((1.0, 2.0, 1), "x"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(rw.ArgumentError, match=message):
        shift(*arguments)


def test_requires():
    @rw.kernel(requires="n <= limit")
    def kernel(x: rl.InOut("f32", "n"), limit: int):
        rl.fill(x.tile((0,), (8,)), 1)

    with pytest.raises(rw.ArgumentError, match="n <= limit"):
        kernel(np.zeros(9, np.float32), 8)


def unannotated(x): ...
def with_default(scale: float = 1.0): ...
def with_keyword(*, scale: float): ...
def unbound_size(x: rl.Input("f32", "2 * n")): ...
def size_as_scalar(x: rl.Input("f32", "n"), n: int): ...
def unknown_dtype(x: rl.Input("f33", "n")): ...
def bad_formula(x: rl.Input("f32", "n +")): ...
def bare_class(x: rl.Input): ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unannotated, "annotate 'x'"),
        (with_default, "cannot have a default"),
        (with_keyword, "plain positional"),
        (unbound_size, "'n' must stand alone"),
        (size_as_scalar, "name nothing else"),
        (unknown_dtype, "unknown dtype"),
        (bad_formula, "not an integer formula"),
        (bare_class, "annotate 'x'"),
    ],
)
def test_bad_signatures(function, message):
    with pytest.raises(rw.ArgumentError, match=f"test_definitions.py:{function.__code__.co_firstlineno}: .*{message}"):
        rw.kernel(function)


def test_the_language_outside_a_kernel():
    for call in (lambda: rl.full((4,), 0), lambda: rl.loop(3), lambda: rl.when(True), lambda: rl.sum(X)):
        with pytest.raises(rw.ArgumentError, match=r"^[a-z]+ works only inside a kernel"):
            call()
