import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.layout.tiles import spread
from rockwise.ops import philox
from support import philox as reference


def test_known_answers():
    @rw.kernel(threads=64)
    def blocks(words: rl.Input("i32", 6, 3), results: rl.Output("i32", 4, 3)):
        tiles = [rl.load(words[0])]
        tiles += [rl.load(words[row], like=tiles[0]) for row in range(1, 6)]
        for row, result in enumerate(philox.block(tiles[:4], tiles[4:])):
            rl.store(result, results[row])

    table = np.array(reference.KNOWN_ANSWERS, np.uint32).T
    assert (blocks(table[:6].view(np.int32)).view(np.uint32) == table[6:]).all()
    for row in reference.KNOWN_ANSWERS:
        assert reference.block(row[:4], row[4:6]) == row[6:]


@pytest.mark.parametrize(("width", "runs_along", "products"), [(4, None, 8), (1, 1, 8), (2, 1, 4), (8, 1, 2)])
def test_elements_take_the_same_words_in_any_layout(width, runs_along, products):
    @rw.kernel(threads=64)
    def draw(positions: rl.Input("i64", 8, 64), state: rl.Input("i64", 2, 1), bits: rl.Output("i32", 8, 64)):
        tile = rl.load(positions, layout=spread((8, 64), 64, width, 1))
        seed, offset = (rl.load(state[row], like=tile) for row in range(2))
        rl.store(philox.random_bits(tile, seed, offset, runs_along=runs_along), bits)

    positions, seed, offset = np.arange(512).reshape(8, 64) + (5 << 40), -0x123456789ABCDEF, 0x7EDCBA9876543210
    bits = draw(positions, np.array([[seed], [offset]]))
    assert (bits.view(np.uint32) == reference.bits(positions, seed, offset)).all()
    assert {line.split()[-1] for line in draw.ir().splitlines() if "arith.muli" in line} == {f"vector<{products}xi64>"}
