"""Scalars that come from memory, slices of views, and views that `take` gives."""

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers

FAR = {"i32": [2**31 - 1, -(2**31), 2**30, 2**26], "i64": [2**63 - 1, -(2**63), 2**32, 2**32 + 1, 2**58]}


def rows_or_zeros(x, rows):
    return np.stack([x[row] if 0 <= row < len(x) else np.zeros_like(x[0]) for row in rows])


@pytest.mark.parametrize("dtype", FAR)
def test_a_loaded_scalar_out_of_range_is_masked(run, dtype):
    @rw.kernel(threads=128)
    def copy(
        x: rl.Input("f32", "m", 8, 64),
        sources: rl.Input(dtype, "n"),
        y: rl.Output("f32", "n", 8, 64),
        flat: rl.Output("f32", "n", 64),
        z: rl.InOut("f32", "m", 8, 64),
    ):
        for step in rl.pipelined(sources.shape[0]):
            source = rl.load_scalar(sources, step)
            (tile,) = rl.prefetch(x[source])
            rl.store(rl.load(tile), y[step])
            rl.store(rl.load(tile), z.tile((source, 0, 0), (8, 64)))
            rl.store(rl.load(x.tile((1, 0, source), (64,))), flat[step])

    x, sources = whole_numbers((5, 8, 64)), np.array([3, -1, 5, *FAR[dtype], 0, 4, 70][-8:], f"int{dtype[1:]}")
    run(copy, x, sources, z := np.zeros_like(x), y := poisoned((8, 8, 64)), flat := poisoned((8, 64)))
    assert (y == rows_or_zeros(x, sources.tolist())).all()
    assert (z == x * np.isin(np.arange(5), sources)[:, None, None]).all()
    for found, source in zip(flat, sources.tolist(), strict=True):
        assert found.tolist() == [x[1, 0, source + i] if 0 <= source + i < 64 else 0 for i in range(64)]


def test_bounds_conditions_and_every_kind_of_element(run):
    @rw.kernel(threads=64)
    def segments(
        x: rl.Input("f32", "m", 4),
        ends: rl.Input("u16", "n"),
        wanted: rl.Input("bool", "n"),
        scale: rl.Input("bf16"),
        y: rl.Output("f32", "n", 4),
    ):
        segment, total = rl.grid(ends.shape[0]), rl.full((4,), 0.0)
        with rl.when(rl.load_scalar(wanted, segment)):
            for row in rl.loop(rl.load_scalar(ends, segment - 1), rl.load_scalar(ends, segment)):
                total += rl.load(x[row])
        rl.store(total * rl.load_scalar(scale) + rl.load_scalar(x, -1, 9, padding=0.5), y[segment])

    x, ends, wanted = whole_numbers((20, 4)), np.uint16([3, 3, 11, 20]), np.array([True, True, False, True])
    run(segments, x, ends, wanted, np.array(2, ml_dtypes.bfloat16), y := poisoned((4, 4)))
    assert (y == np.stack([part.sum(0) for part in np.split(x, ends[:-1])]) * wanted[:, None] * 2 + 0.5).all()


def test_a_scalar_from_lds_and_from_an_array_that_changes(run):
    @rw.kernel(threads=64)
    def walk(x: rl.Input("i32", 8, 64), at: rl.InOut("i32", 1), y: rl.Output("i32", 4, 64)):
        for step in rl.pipelined(4):
            (row,) = rl.prefetch(x.tile((rl.load_scalar(at), 0), (1, 64)))
            rl.store(rl.load(row), y.tile((step, 0), (1, 64)))
            rl.barrier()
            rl.fill(at, rl.load_scalar(row, 0, step))
            rl.barrier()

    x, rows = whole_numbers((8, 64), np.int32, 0, 8), [2]
    run(walk, x, np.int32(rows), y := poisoned((4, 64), np.int32))
    for step in range(3):
        rows.append(x[rows[-1], step])
    assert (y == x[rows]).all()


@pytest.mark.parametrize(("start", "stop"), [(2, 5), (0, 99), (5, 2), (-3, 4)])
def test_slices_of_a_view(run_once, start, stop):
    @rw.kernel(threads=64)
    def parts(x: rl.Input("i32", "m", 6), start: int, stop: int, y: rl.Output("i32", 3, 8, 4)):
        for position, view in enumerate([x[start:stop, 1:-1], x[-3:, :2], x[:, 4].broadcast_to((4, x.shape[0])).T]):
            rl.store(rl.load(view.tile((0, 0), (8, 4)), padding=-1), y[position])

    x = whole_numbers((7, 6), np.int32, 0)
    run_once(parts, x, start, stop, y := poisoned((3, 8, 4), np.int32))
    for found, part in zip(y, [x[max(start, 0) : stop, 1:-1], x[-3:, :2], x[:, 4:5].repeat(4, 1)], strict=True):
        assert (found == np.pad(part, [(0, 8 - part.shape[0]), (0, 4 - part.shape[1])], constant_values=-1)).all()


def gathered_gemm(indices_change):
    @rw.kernel(threads=128)
    def gemm(
        a: rl.Input("f16", "m", "k"),
        rows: rl.Input("i32", "r"),
        b: rl.Input("f16", 64, "k"),
        c: rl.Output("f32", 64, 64),
    ):
        accumulator, taken = rl.accumulator((64, 64), "f16"), a.take(rl.load(rows.tile((0,), (64,))))
        for step in rl.pipelined(rl.ceil_div(a.shape[1], 32)):
            view = a.take(rl.load(rows.tile((step,), (64,))) + 0) if indices_change else taken
            tiles = view.tile((0, step * 32), (64, 32)), b.tile((0, step * 32), (64, 32)).T
            rl.gemm(*rl.prefetch_operands(accumulator, *tiles, depth=3), accumulator)
        rl.store(accumulator, c)

    return gemm


@pytest.mark.parametrize("indices_change", [False, True])
def test_a_gathered_view_is_prefetched(run, arch, indices_change):
    a, b = whole_numbers((30, 136), np.float16, -4, 4), whole_numbers((64, 136), np.float16, -4, 4, seed=1)
    rows, kernel = whole_numbers(72, np.int32, -35, 35), gathered_gemm(indices_change)
    run(kernel, a, rows, b, c := poisoned((64, 64)))
    everything = rows_or_zeros(a, np.where(rows < 0, rows + 30, rows))
    steps = [everything[step * indices_change :][:64, step * 32 :][:, :32] for step in range(5)]
    assert (c == np.concatenate(steps, 1).astype(float) @ b.T).all()
    if arch == "sm_90a":  # The gather runs ahead by cp.async, and the other operand keeps TMA.
        assembly = kernel.for_arch(arch).asm
        assert "cp.async.cg" in assembly and "cp.async.bulk.tensor" in assembly and "st.shared.b16" not in assembly


def test_loads_and_stores_through_take(run):
    @rw.kernel(threads=64)
    def move(x: rl.Input("f32", 3, 9, 12), i: rl.Input("i64", 5), y: rl.Output("f32", 4, 9), z: rl.InOut("f32", 12, 4)):
        indices = rl.load(i)
        columns = x.take(indices, axis=-1)
        indices += 1  # The view keeps the indices that it was given.
        rl.store(rl.load(rl.load_shared(columns[1].T[1:])), y)
        rl.store(rl.load(columns.tile((2, 7, 0), (4, 5)), padding=1).T, z.take(indices))

    x, i = whole_numbers((3, 9, 12)), np.int64([4, 0, -2, 7, 30])
    run(move, x, i, z := np.zeros((12, 4), np.float32), y := poisoned((4, 9)))
    assert (y[:3] == x[1][:, i[1:4]].T).all() and not y[3].any()
    expected = np.zeros_like(z)
    expected[i[:4] + 1] = np.pad(x[2, 7:][:, i[:4]], [(0, 2), (0, 0)], constant_values=1).T
    assert (z == expected).all()
