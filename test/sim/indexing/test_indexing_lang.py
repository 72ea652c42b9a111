"""`gather` and `scatter` of the kernel language, and the manual's examples."""

import re
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl


@pytest.mark.parametrize("arch", ["gfx1100", "sm_80"])
def test_rows_are_gathered_and_scattered(random, arch):
    @rw.kernel(threads=64, arch=arch)
    def move(
        table: rl.Input("f32", "v", "d"),
        index: rl.Input("i64", 16, 1),
        rows: rl.Output("f32", 16, 32),
        sums: rl.InOut("f32", "v", "d"),
    ):
        indices = rl.load(index)
        tile = rl.gather(table, indices, (4,), (32,), padding=-1)
        rl.store(tile, rows)
        rl.scatter(tile, sums, indices, (4,), method="add")

    table, index, sums = random(6, 24), np.arange(-8, 8)[:, None], np.zeros((6, 24), np.float32)
    expected = np.full((16, 32), -1.0)
    expected[2:14, :20] = table[index[2:14, 0], 4:]
    assert (move(table, index, sums) == expected).all()
    assert (sums[:, 4:] == 2 * table[:, 4:]).all() and not sums[:, :4].any()
    assert re.search(r"(vector|buffer)\.load.*vector<4x[fi]32>", move.ir("target"))


@pytest.mark.parametrize("arch", ["gfx942", "sm_80"])
def test_a_gather_from_lds(random, arch):
    @rw.kernel(threads=128, arch=arch)
    def look_up(table: rl.Input("f32", 100), index: rl.Input("i32", 256), found: rl.Output("f32", 256)):
        rl.store(rl.gather(rl.load_shared(table), rl.load(index), padding=7), found)

    table, index = random(100), np.random.default_rng(0).permutation(256).astype(np.int32) - 128
    assert (look_up(table, index) == np.where((index >= -100) & (index < 100), table[index % 100], 7)).all()


def test_elements_are_scattered_once_and_checked_if_strict():
    @rw.kernel(threads=64)
    def count(index: rl.Input("i32", 5), counts: rl.InOut("i32", "n")):
        indices = rl.load(index)
        rl.scatter(rl.full(indices, 1), counts, indices, method="add", strict=True)

    count(np.int32([0, 2, 2, -1, 2]), counts := np.zeros(4, np.int32))
    assert counts.tolist() == [1, 0, 3, 1]
    with pytest.raises(rw.SimulationError, match=r"test_indexing_lang.py:\d+.* index 4, .* length 4"):
        count(np.int32([0, 2, 4, -1, 2]), counts)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, y, i: rl.gather(x, i), "leaves 1 axes"),
        (lambda x, y, i: rl.gather(x, i, (0,), (3,)), "do not broadcast"),
        (lambda x, y, i: rl.gather(x, i * 0.5, (0,), (4,)), "indices must be integers"),
        (lambda x, y, i: rl.scatter(i, rl.shared((4,), "f32"), i), "global memory"),
        (lambda x, y, i: rl.scatter(i, x[0], i), "it is an input"),
        (lambda x, y, i: rl.scatter(i, y, i, method="min"), "method is"),
        (lambda x, y, i: rl.scatter(i, y, i, method="add"), "global memory of f64, f32, i32 or i64"),
        (lambda x, y, i: rl.scatter(rl.full((1,), 0), y, i), "do not broadcast"),
    ],
)
def test_mistakes(body, message):
    @rw.kernel(threads=64, arch="sm_80")
    def kernel(x: rl.Input("f32", 8, 4), y: rl.Output("f16", 8)):
        body(x, y, rl.full((4,), 0))

    with pytest.raises(rw.Error, match=message):
        kernel.ir("threadwise")


def test_the_examples_of_the_manual_run():
    page = (Path(__file__).parents[3] / "docs" / "indexing.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 3
    exec("\n".join(examples), {})
