"""Each array of a user's kernel has an alignment class of its own."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers

EXAMPLE = Path(__file__).parents[3] / "examples" / "gemm.py"


def placed(values, offset=0, padding=0):
    """A copy that starts so many elements after an aligned address, with poison between its rows."""
    shape = (*values.shape[:-1], values.shape[-1] + padding)
    memory = poisoned(np.prod(shape) + 16 + offset, values.dtype)
    start = -memory.ctypes.data % 16 // values.itemsize + offset
    array = memory[start : start + np.prod(shape)].reshape(shape)[..., : values.shape[-1]]
    array[...] = values
    return array


def name_of(variant):
    return repr(variant).rpartition(": ")[2][:-1]


def main_loop(kernel):
    """The instructions from the first load of an operand or the first product to the last, less their registers."""
    lines = [x.split()[x.split()[0][0] == "@"] for x in kernel.asm.splitlines() if re.match(r"\s+[a-z@]", x)]
    marked = [place for place, x in enumerate(lines) if re.search(r"mma\.|mma_async|v_mfma", x)]
    return lines[marked[0] : marked[-1] + 1], sorted(
        x for x in lines if re.match(r"cp\.async|ldmatrix|.*load_dwordx4", x)
    )


@pytest.mark.parametrize(("arch", "size"), [("sm_90a", "9"), ("sm_90a", '"groups"'), ("sm_80", '"groups"')])
def test_a_side_array_changes_nothing_in_the_main_loop_of_the_example(arch, size, tmp_path):
    text = EXAMPLE.read_text().replace("c: rl.Output", f'side: rl.Input("f32", {size}), c: rl.Output')
    text = text.replace("rl.store(sums,", "rl.store(sums + rl.sum(rl.load(side.tile((0,), (16,)))),")
    (tmp_path / "with_side.py").write_text(text)
    plain, with_side = (runpy.run_path(str(x))["gemm"].for_arch(arch) for x in (EXAMPLE, tmp_path / "with_side.py"))
    a, side = placed(np.ones((64, 64), np.float16)), placed(np.ones(9, np.float32))
    variant = with_side.variant_for(a, a, side)
    assert name_of(variant) == "aligned a b c, 32-bit"
    assert main_loop(variant) == main_loop(plain) and main_loop(plain)[1]


@rw.kernel(threads=128)
def product(
    a: rl.Input("f16", "m", "k"), b: rl.Input("f16", "k", "n"), bias: rl.Input("i8", "n"), c: rl.Output("f32", "m", "n")
):
    for row, column in rl.tiles(c.shape, (64, 64)):
        sums = rl.accumulator((64, 64), a.dtype)
        for step in rl.pipelined(rl.ceil_div(a.shape[1], 32)):
            tiles = a.tile((row, step * 32), (64, 32)), b.tile((step * 32, column), (32, 64))
            rl.gemm(*rl.prefetch_operands(sums, *tiles), sums)
        rl.store(sums + rl.load(bias.tile((column,), (64,))), c.tile((row, column), (64, 64)))


def operands(k, n, a=(), b=(), bias=()):
    shapes = [((40, k), np.float16, a), ((k, n), np.float16, b), ((n,), np.int8, bias)]
    return [placed(whole_numbers(x, dtype, -4, 5, seed), *place) for seed, (x, dtype, place) in enumerate(shapes)]


def check_product(call, a, b, bias):
    call(a, b, bias, c := placed(poisoned((len(a), len(bias)))))
    assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64) + bias)


CASES = {
    "aligned, 32-bit": operands(40, 48),
    "aligned a b c, 32-bit": operands(40, 24),  # The bias shares n, which is no multiple of its 16 elements.
    "aligned b bias c, 32-bit": operands(40, 48, a=(1,)),
    "aligned, ragged a, 32-bit": operands(37, 48, a=(0, 3)),
    "aligned a b, ragged b, 32-bit": operands(40, 21, b=(0, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_array_keeps_its_class(name, run):
    assert name_of(product.variant_for(*CASES[name])) == name
    check_product(lambda *arrays: run(product, *arrays), *CASES[name])


def test_the_other_arrays_keep_their_loads():
    with rw.simulate("sm_90a"):
        assert "cp.async.bulk.tensor" in product.variant_for(*CASES["aligned, ragged a, 32-bit"]).asm
        assert re.search(r"cp\.async|ld\.global\S*v4", product.variant_for(*CASES["aligned b bias c, 32-bit"]).asm)


@rw.kernel(threads=32)
def plus_total(x: rl.Input("f32", "m", "n"), side: rl.Input("f32", "groups"), y: rl.Output("f32", "m", "n")):
    rl.store(rl.load(x.tile((0, 0), (4, 32))) + rl.sum(rl.load(side.tile((0,), (16,)))), y.tile((0, 0), (4, 32)))


def test_a_file_takes_any_arrays_and_keeps_the_large_ones_fast(tmp_path):
    plus_total.for_arch("sm_80").save(tmp_path / "kernel.rock")
    loaded, x, side = rw.load(tmp_path / "kernel.rock"), whole_numbers((4, 32)), whole_numbers(12)
    assert len(loaded.variants) <= 7
    for name, arrays in [
        ("aligned, 32-bit", (placed(x), placed(side))),
        ("aligned x y, 32-bit", (placed(x), placed(side[:9]))),
        ("aligned x y, 32-bit", (placed(x), placed(side, 1))),
        ("any strides, 32-bit", (placed(x, 1), placed(side[:0]))),
    ]:
        with rw.simulate() as simulation:
            assert_array_equal(loaded(*arrays), x + arrays[1].sum())
        assert simulation.launches[0].variant == name == name_of(loaded.variant_for(*arrays))


def test_variant_for_checks_its_arguments_and_runs_nothing():
    sums, x, out = rw.reduce_kernel((None, None), 1), placed(whole_numbers((4, 32))), poisoned(4)
    with rw.simulate() as simulation:
        variant = sums.variant_for(x[:, ::2], out=out)
        assert not simulation.launches and np.isnan(out).all()
        assert_array_equal(sums(x[:, ::2]), variant(x[:, ::2]))
    assert simulation.launches[0].variant == name_of(variant) != name_of(sums.variant_for(x))
    with pytest.raises(rw.ArgumentError, match=r"takes \(x, side\)"):
        plus_total.variant_for(x)
    with pytest.raises(rw.ArgumentError, match="side has dtype f64"):
        plus_total.variant_for(x, np.zeros(3))
