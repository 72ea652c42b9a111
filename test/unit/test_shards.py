"""The rule for views of shards, against NumPy on each device of a mesh."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rockwise.graph.shards import Mesh, Split
from rockwise.layout.strided import StridedMap, SubAxis


def positions(level):
    """-1 where it is padding."""
    found = []
    for values in itertools.product(*(range(digit.size) for digit in level.sub_axes)):
        pairs = list(zip(values, level.sub_axes, strict=True))
        is_valid = all(digit.span[0] <= value < digit.span[1] for value, digit in pairs)
        found.append(level.offset + sum(value * digit.stride for value, digit in pairs) if is_valid else -1)
    return np.array(found)


def held(size, placements, sizes, coordinates):
    every = np.arange(size)
    masks = [every // x.weight % count == at for x, count, at in zip(placements, sizes, coordinates, strict=True)]
    return every[np.all(masks, axis=0)]


@st.composite
def views(draw):
    """A source split along two axes, which are each then sliced, padded or left alone, and permuted."""
    shape, counts = draw(st.permutations([4, 6, 2])), draw(st.sampled_from([(2, 2), (2, 3)]))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(3)]
    axes = shape.index(draw(st.sampled_from([2, 4]))), shape.index(6)
    placements = tuple(
        Split(strides[x] * draw(st.sampled_from([1, shape[x] // n]))) for x, n in zip(axes, counts, strict=True)
    )
    digits, offset = [SubAxis(draw(st.integers(1, 2)), 0)], 0
    for size, stride in zip(shape, strides, strict=True):
        taken = range(size)[
            draw(
                st.sampled_from(
                    [*[slice(None)] * 4, slice(1, None), slice(-4, None), slice(None, None, -1), slice(1, None, 2)]
                )
            )
        ]
        before = draw(st.sampled_from([0, 0, 0, 1, 2]))
        digits.append(SubAxis(before + len(taken), stride * taken.step, (before, before + len(taken))))
        offset += stride * (taken.start - before * taken.step)
    return math.prod(shape), counts, placements, StridedMap.flat(draw(st.permutations(digits)), offset)


@settings(max_examples=400)
@given(views())
def test_a_view_that_keeps_the_shards_reads_the_right_elements(drawn):
    size, counts, placements, level = drawn
    whole = positions(level)
    for coordinates in np.ndindex(counts):
        if (found := Mesh(counts, coordinates).through_view(level, whole.shape, placements)) is not None:
            local, shard = positions(found[0]), held(size, placements, counts, coordinates)
            read = np.where(local < 0, -1, shard[local])
            np.testing.assert_array_equal(read, whole[held(whole.size, found[1], counts, coordinates)])


def test_a_transpose_and_a_slice_of_another_axis_keep_the_shards():
    level = StridedMap.flat(
        [SubAxis(6, 1), SubAxis(2, 12)], 6
    )  # x[1::2].T, of a (4, 6) that is split along its columns.
    assert Mesh((2,), (1,)).through_view(level, (6, 2), (Split(3),)) == (
        StridedMap.flat([SubAxis(3, 1), SubAxis(2, 6)], 3),
        (Split(6),),
    )
