"""Hypothesis strategies for the ways in which a block can hold a tile."""

import math

from hypothesis import strategies as st

from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.tiles import blocked, spread

ARCHS = st.sampled_from(["gfx942", "sm_90a"])
THREADS = st.sampled_from([20, 32, 64, 96, 128, 256])
_LENGTHS = st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16, 32, 33, 64])
SHAPES = st.lists(_LENGTHS, min_size=1, max_size=4).map(tuple).filter(lambda shape: 1 < math.prod(shape) <= 1024)


def with_copies(layout, threads, copies, neighbours_share):
    """`layout` is for a share of the threads, and the others hold the same again."""
    registers = layout[0].upper[1].size
    digits = {"holder": threads // copies, "copy": copies}
    builder = TopDownBuilder(thread=threads, register=registers)
    builder.merge("thread", **dict(digits.items() if neighbours_share else reversed(digits.items()))).below()
    return builder.ignore("copy").pass_through("holder", "thread").build("thread", "register") + layout


@st.composite
def layouts(draw, shape, threads):
    """With padding, idle threads and copies."""
    copies, axes = draw(st.sampled_from([1, 1, 2, 4])), range(len(shape))
    holders = left = threads // copies
    if draw(st.integers(0, 3)) == 0:
        axis = draw(st.sampled_from(axes))
        layout = spread(shape, holders, math.gcd(shape[axis], draw(st.sampled_from([1, 2, 4]))), axis)
    else:
        along = [1] * len(shape)
        for axis in draw(st.permutations(axes)):
            counts = [x for x in (64, 32, 16, 8, 5, 4, 3, 2, 1) if x <= min(left, 2 * shape[axis])]
            along[axis] = draw(st.sampled_from(counts[:4]))
            left //= along[axis]
        vector = [draw(st.sampled_from([1, 1, 2, 3])) if size > 4 else 1 for size in shape]
        layout = blocked(shape, holders, along, vector, draw(st.permutations(axes)), draw(st.permutations(axes)))
    return layout if copies == 1 else with_copies(layout, threads, copies, draw(st.booleans()))


@st.composite
def held_tiles(draw, count):
    """A shape, a block size, and that many layouts of a few registers."""
    shape, threads = draw(SHAPES), draw(THREADS)
    small = layouts(shape, threads).filter(lambda layout: layout[0].upper[1].size <= 48)
    return shape, threads, [draw(small) for _ in range(count)]
