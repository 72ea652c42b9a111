"""The ready-made stacks against NumPy's own indexing and the hardware's formulas."""

import itertools

import numpy as np
import pytest

from rockwise.layout import analysis, tiles
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.expr import variable
from rockwise.layout.maps import locate, upper_shape
from rockwise.layout.transforms import LayoutError


def offsets(stack):
    """The offset of every upper coordinate, or -1 where it is invalid."""
    (offset,), conditions = locate(stack, np.indices(upper_shape(stack)))
    for left, right in conditions:
        offset = np.where(left < right, offset, -1)
    return offset


def oriented(lines, length, contiguous_axis):
    """A tile's shape, each element's line, and its place along that line."""
    shape = (lines, length) if contiguous_axis else (length, lines)
    indices = np.indices(shape)
    return shape, indices[1 - contiguous_axis], indices[contiguous_axis]


def test_views_match_numpy():
    shape = (3, 5, 7)
    array, flat = np.arange(105).reshape(shape), tiles.row_major(shape)
    np.testing.assert_array_equal(offsets(flat), array)
    np.testing.assert_array_equal(offsets(tiles.permuted(shape, [2, 0, 1]) + flat), array.transpose(2, 0, 1))
    np.testing.assert_array_equal(offsets(tiles.selected(shape, [2, 1]) + flat), array[2, 1])
    padded = np.pad(array, 4, constant_values=-1)
    np.testing.assert_array_equal(offsets(tiles.window(shape, [1, -1, 5], [4, 4]) + flat), padded[5, 3:7, 9:13])
    np.testing.assert_array_equal(offsets(tiles.window(shape, [3, 0, 0], [2, 2]) + flat), np.full((2, 2), -1))


def test_a_builder_sends_some_dimensions_through_another_stack():
    builder = TopDownBuilder(row=2, x=4, y=3).through(tiles.permuted((3, 4), [1, 0]), ["x", "y"], ["p", "q"])
    stack = builder.unmerge("offset", "row", "p", "q").build()
    np.testing.assert_array_equal(offsets(stack), np.arange(24).reshape(2, 3, 4).transpose(0, 2, 1))


@pytest.mark.parametrize("contiguous_axis", [0, 1])
@pytest.mark.parametrize("element_bytes", [1, 2, 4, 8])
@pytest.mark.parametrize(("width", "bits"), [(128, 3), (64, 2), (32, 1), (16, 0)])
def test_swizzled_is_the_hardware_xor(width, bits, element_bytes, contiguous_axis):
    for lines, slabs in [(8, 1), (24, 3), (64, 2), (5, 1)]:
        shape, line, along = oriented(lines, slabs * width // element_bytes, contiguous_axis)
        byte = along * element_bytes
        plain = byte // width * lines * width + line * width + byte % width
        physical = plain ^ (((plain >> 7) & (2**bits - 1)) << 4)

        stack = tiles.swizzled(shape, contiguous_axis, element_bytes, width)
        np.testing.assert_array_equal(offsets(stack) * element_bytes, physical)
        np.testing.assert_array_equal(tiles.swizzle_address(plain, width), physical)
        assert analysis.vector_width(stack, contiguous_axis, 8 * element_bytes) == 16 // element_bytes


def test_widest_swizzle():
    assert [tiles.widest_swizzle(line) for line in (256, 128, 192, 96, 48)] == [128, 128, 64, 32, 16]


@pytest.mark.parametrize("contiguous_axis", [0, 1])
@pytest.mark.parametrize("pack", [1, 4, 8])
def test_rotated_adds_a_stride_for_each_pack(pack, contiguous_axis):
    for lines, packs, stride in itertools.product([1, 6, 32], [1, 3, 16], [0, 1, 4, 40]):
        shape, d, k = oriented(lines, packs * pack, contiguous_axis)
        expected = (k // pack * lines + (d + stride * (k // pack)) % lines) * pack + k % pack

        stack = tiles.rotated(shape, contiguous_axis, pack, stride)
        np.testing.assert_array_equal(offsets(stack), expected)
        assert analysis.is_always_valid(stack)
        assert analysis.vector_width(stack, contiguous_axis, 16) >= pack


def test_a_rotation_costs_one_remainder():
    row, pack, element = variable("row", below=16), variable("pack", below=4), variable("element", below=8)
    place = locate(tiles.rotated((16, 32), 1, pack=8, stride=1), [row, 8 * pack + element])
    assert place.coordinates == (128 * pack + 8 * ((pack + row) % 16) + element,)


def test_a_line_must_split_evenly():
    with pytest.raises(LayoutError, match="48 elements is no multiple of 128 bytes"):
        tiles.swizzled((8, 48), 1, 2, 128)
    with pytest.raises(LayoutError, match="30 elements does not split into packs of 8"):
        tiles.rotated((8, 30), 1, 8, 1)


@pytest.mark.parametrize("contiguous_axis", [0, 1])
def test_spread_deals_the_vectors_round_after_round(contiguous_axis):
    for lines, chunks, vector, threads in itertools.product([1, 5, 16], [1, 3, 8], [1, 4], [1, 6, 32, 256]):
        shape, _, _ = oriented(lines, chunks * vector, contiguous_axis)
        tile = np.arange(lines * chunks * vector).reshape(shape)
        vectors = (tile if contiguous_axis else tile.T).reshape(-1, vector)
        dealt = np.pad(vectors, [(0, -len(vectors) % threads), (0, 0)], constant_values=-1)
        expected = dealt.reshape(-1, threads, vector).transpose(1, 0, 2).reshape(threads, -1)

        stack = tiles.spread(shape, threads, vector, contiguous_axis) + tiles.row_major(shape)
        np.testing.assert_array_equal(offsets(stack), expected, strict=True)
        assert analysis.is_always_valid(stack) == (len(vectors) % threads == 0)
        assert not contiguous_axis or analysis.vector_width(stack, 1, 32) >= vector


def test_blocked_repeats_a_grid_of_threads():
    expected = np.full((7, 8), -1)
    for thread, register in itertools.product(range(6), range(8)):
        row, column = 2 * (register // 4) + thread // 3, 6 * (register // 2 % 2) + 2 * (thread % 3) + register % 2
        if row < 3 and column < 10:
            expected[thread, register] = 10 * row + column
    stack = tiles.blocked((3, 10), threads=7, threads_along=(2, 3), vector=(1, 2)) + tiles.row_major((3, 10))
    np.testing.assert_array_equal(offsets(stack), expected)
