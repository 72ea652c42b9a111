"""Constants, and dtypes that are taken from the call."""

import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers

X = whole_numbers(20)


@rw.kernel(threads=32, requires="n <= 4 * block")
def block_sums(
    x: rl.Input("T", "n"), block: rl.Constant, y: rl.Output("T", "ceil_div(n, block)"), *, scale: rl.Constant = 1
):
    index = rl.grid(y.shape[0])
    rl.store(rl.sum(rl.load(x.tile((index * block,), (block,)))) * scale, y.tile((index,), (1,)))


@rw.kernel(threads=32)
def added(a: rl.Input("T", "d"), b: rl.Input("T", "d"), c: rl.Output("Out", "d"), d: rl.Constant):
    rl.store(rl.load(a) + rl.load(b), c)


@rw.kernel(threads=32)
def mapped(x: rl.Input("f32", 20), y: rl.Output("f32", 20), function: rl.Constant = abs):
    rl.store(function(rl.load(x)), y)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_constants_shape_the_output_and_the_dtype_follows_the_call(dtype):
    x = X.astype(dtype)
    assert_array_equal(block_sums(x, block=5), x.reshape(4, 5).sum(1, dtype), strict=True)
    assert_array_equal(block_sums(x, scale=-2, block=np.int64(10)), -2 * x.reshape(2, 10).sum(1, dtype), strict=True)


def test_a_size_and_an_outputs_dtype_come_from_the_arrays_or_from_keywords():
    assert_array_equal(added(X, X, out=poisoned(20, np.float16)), (2 * X).astype(np.float16), strict=True)
    assert_array_equal(added(X[:3], X[3:6], Out=np.float64), X[:3].astype(np.float64) + X[3:6], strict=True)


def test_equal_numbers_of_other_types_are_other_constants():
    @rw.kernel(threads=32)
    def kernel(y: rl.Output("f32", 1), value: rl.Constant):
        rl.fill(y, len(repr(value)))

    values = [1, True, 1.0, 0.0, -0.0, (1,), (1.0,)]
    assert [kernel(poisoned(1), value=x)[0] for x in values] == [len(repr(x)) for x in values]


def test_specialize_gives_the_kernel_that_calls_run(tmp_path):
    kernel = block_sums.specialize(T="fp32", block=5)
    assert kernel is block_sums.specialize(T="fp32", block=5) and kernel.arch == "sm_90a"
    with rw.simulate() as simulation:
        block_sums(X, block=5, scale=1), kernel(X)
    assert simulation.launches[0].kernel is simulation.launches[1].kernel
    assert ".reqntid 64" in kernel.specialize(threads=64).asm.replace("maxntid", "reqntid")
    block_sums.for_arch("gfx942").specialize(T="f32").specialize(block=5).variants[-1].save(tmp_path / "sums.rock")
    assert_array_equal(rw.load(tmp_path / "sums.rock")(X), X.reshape(4, 5).sum(1))
    assert repr(block_sums.specialize(block=5)) == "<Kernel block_sums(x: T[n], y: T[ceil_div(n, block)], block=5)>"


def test_the_state_behind_a_constant_is_followed():
    settings = types.SimpleNamespace(factor=2)
    kernel = mapped.specialize(function=lambda tile: tile * settings.factor)
    fused = rw.fuse(lambda x: kernel(x) + 1)
    for settings.factor in (2, 3):
        assert_array_equal([kernel(X), fused(X) - 1], [settings.factor * X] * 2)
    assert_array_equal(mapped(X), abs(X))


def test_in_a_fused_function():
    @rw.fuse
    def function(x, block):
        return block_sums(added(x, x + 1, Out=x.dtype), block=block) - 1

    for x, block in [(X, 5), (X, 10), (X.astype(np.int32), 10)]:
        assert_array_equal(function(x, block), (2 * x + 1).reshape(-1, block).sum(1, x.dtype) - 1, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: block_sums(X), r"needs a value for block; pass block=\.\.\."),
        (lambda: block_sums.asm, r"use block_sums.specialize\(block=\.\.\., T=\.\.\.\)"),
        (lambda: block_sums(X, blocks=5), "no constant 'blocks'; it takes block, scale, T"),
        (lambda: block_sums(X, 5, 1), r"takes \(x, y\)"),
        (lambda: block_sums(X, block=4), r"needs n <= 4 \* 4, but n = 20"),
        (lambda: block_sums(X, block=5.0), "reads block, so that must be an integer"),
        (lambda: block_sums(X, block=5, scale=[1]), "scale must be hashable"),
        (lambda: block_sums(X, block=5, scale=X), "scale must be hashable and no array"),
        (lambda: block_sums(X, block=5, T="f16"), "x has dtype f32, but the kernel takes f16"),
        (lambda: block_sums(2.0, block=5), "cannot use x"),
        (lambda: block_sums.specialize(block=5)(X, block=6), "block is fixed at 5"),
        (lambda: added(X, X), "needs a value for Out"),
        (lambda: added(X, X.astype(np.float16), X), "T is f32 in a, but f16 in b"),
        (lambda: added(X, X[:3], X), "d is 20 in a, but 3 in b"),
        (lambda: added(X[None], X, X), "a has shape .* but takes 1 axes"),
        (lambda: added.specialize(T="f32", Out="f32", d=-1).ir(), "negative shape"),
        *[(lambda x=x: rl.Input(x, 4), f"unknown dtype '{x}'; the dtypes") for x in ("fp61", "FP61", "Int4", "flaot")],
    ],
)
def test_mistakes(call, message):
    with pytest.raises(rw.ArgumentError, match=message):
        call()
