"""How much the analyses find on ordinary stacks. That they never claim too much is in test_stacks.py."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rockwise.layout import analysis, tiles
from rockwise.layout.builders import BottomUpBuilder, TopDownBuilder
from rockwise.layout.expr import variable
from rockwise.layout.maps import locate

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
static_sizes = st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16])
any_sizes = static_sizes | st.sampled_from([variable("m"), variable("n", divisor=8)])
multiples = st.sampled_from([1, 2, 4, 6, 8, 16, 24, 32])


def digits_of(sizes):
    return {f"d{axis}": size for axis, size in enumerate(sizes)}


def matrix(rows, columns, stride):
    return BottomUpBuilder(offset=None).embed("offset", row=(rows, stride), column=(columns, 1)).build()


@seeded
@given(st.lists(any_sizes, min_size=1, max_size=4))
def test_a_merge_under_a_matching_unmerge_leaves_no_division(sizes):
    digits = digits_of(sizes)
    stack = TopDownBuilder(**digits).unmerge("flat", *digits).below().merge("flat", **digits).build()
    assert analysis.compose(stack) == (tuple(analysis.coordinates_of(stack)), ())


@seeded
@given(st.lists(any_sizes, min_size=1, max_size=4))
def test_an_unmerge_under_a_matching_merge_leaves_no_division(sizes):
    digits = digits_of(sizes)
    stack = TopDownBuilder(flat=math.prod(sizes)).merge("flat", **digits).below().unmerge("flat", *digits).build()
    assert analysis.compose(stack) == (tuple(analysis.coordinates_of(stack)), ())


@seeded
@given(st.lists(static_sizes, min_size=2, max_size=4), st.sampled_from([1, 3, variable("stride")]), multiples)
def test_digits_rejoin_under_a_stride(sizes, stride, multiple):
    digits = digits_of(sizes)
    weights = {name: stride * math.prod(sizes[axis + 1 :]) for axis, name in enumerate(digits)}
    builder = TopDownBuilder(flat=math.prod(sizes)).merge("flat", **digits).below()
    flat = variable("flat", below=math.prod(sizes), divisor=multiple)
    assert locate(builder.embed("offset", None, **weights).build(), [flat]).coordinates == (stride * flat,)


@seeded
@given(multiples, multiples, multiples, multiples, st.booleans(), st.sampled_from([8, 16, 32, 64]))
def test_vector_width_of_a_window_is_the_most_that_its_numbers_allow(tile, origin, columns, stride, static, bits):
    known = {"origin": origin, "columns": 64 + columns, "stride": 128 + stride}
    given = known if static else {name: variable(name, divisor=value) for name, value in known.items()}
    shape = [variable("rows"), given["columns"]]
    stack = tiles.window(shape, [variable("top"), given["origin"]], [4, tile]) + matrix(*shape, given["stride"])
    if static:  # The window ends before the matrix does, so the number of columns is of no account.
        del known["columns"]
    assert analysis.vector_width(stack, 1, bits) == math.gcd(128 // bits, tile, *known.values())
    assert analysis.vector_width(stack, 0, bits) == 1


@pytest.mark.parametrize(("left", "right", "width"), [(0, 0, 8), (8, 8, 8), (4, 4, 4), (0, 2, 2), (1, 7, 1)])
def test_padding_limits_the_vector_width(left, right, width):
    assert analysis.vector_width(BottomUpBuilder(x=32).pad("x", left, right).build(), 0, 16) == width


@pytest.mark.parametrize(("alignment", "width"), [(1024, 8), (64, 4), (96, 2), (16, 1), (8, 1)])
def test_alignment_limits_the_vector_width(alignment, width):
    assert analysis.vector_width(tiles.row_major([48]), 0, 16, alignment) == width


@pytest.mark.parametrize(("multiple", "width"), [(1, 1), (4, 4), (8, 8), (32, 8)])
def test_vector_width_through_a_run_time_merge(multiple, width):
    rows, columns = variable("rows"), variable("columns", divisor=multiple)
    flat = BottomUpBuilder(row=rows, column=columns).merge("flat", "row", "column").build()
    assert analysis.vector_width(flat + matrix(rows, columns, variable("stride", divisor=8)), 0, 16) == width


def test_ranges_remove_the_masks_that_cannot_fail():
    def tile_number(below):
        return tiles.window([64, 64], [16 * variable("tile", below=below), 0], [16, 64])

    assert analysis.is_always_valid(tile_number(below=4))
    assert len(analysis.compose(tile_number(below=5)).conditions) == 1


@pytest.mark.parametrize(
    "builder",
    [
        TopDownBuilder(x=4, y=4).embed("z", 7, x=1, y=1),
        TopDownBuilder(x=8).broadcast("x", 4),
        TopDownBuilder(x=8).const_dim("y", 1, 2),
        TopDownBuilder(x=8, y=2).slice("y", 1, of=4).below().ignore("y"),
    ],
)
def test_no_inverse(builder):
    assert analysis.invert(builder.build()) is None


def test_a_window_beside_an_ignored_dimension_has_an_inverse():
    stack = TopDownBuilder(x=8, y=2, z=2).slice("x", 1, of=16).below().ignore("z").below().ignore("y").build()
    assert locate(analysis.invert(stack), [5]) == ((4, 0, 0), ())


def test_enumerating_an_index():
    wave, lane = variable("wave", bounds=(0, 4), divisor=2), variable("lane", below=4)
    expected = [[[8 * w + (i ^ 1)] for i in range(4)] for w in (0, 2, 4)]
    np.testing.assert_array_equal(analysis.enumerate_index(8 * wave + (lane ^ 1), [lane, 0]), expected)
    assert analysis.enumerate_index(variable("unbounded") + lane, [lane]) is None
