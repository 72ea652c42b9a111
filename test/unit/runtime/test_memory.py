import itertools

from hypothesis import given
from hypothesis import strategies as st

from rockwise.base.dtypes import f16
from rockwise.runtime.memory import HOST, layout_of, overlap, overlaps_itself

axes = st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=3)


def layout(axes):
    return layout_of(tuple(size for size, _ in axes), tuple(stride for _, stride in axes), f16, HOST)


def offsets(axes):
    return [sum(x) for x in itertools.product(*([index * stride for index in range(size)] for size, stride in axes))]


@given(axes)
def test_self_overlap_agrees_with_enumeration(axes):
    assert overlaps_itself(layout(axes)) == (len(set(offsets(axes))) < len(offsets(axes)))


@given(axes, axes, st.integers(-12, 12))
def test_overlap_agrees_with_enumeration(first, second, shift):
    shared = set(offsets(first)) & {offset + shift for offset in offsets(second)}
    assert overlap(layout(first), 4096, layout(second), 4096 + 2 * shift) == bool(shared)


@given(axes)
def test_the_byte_range_is_tight(axes):
    found = offsets(axes)
    assert layout(axes).byte_range == ((2 * min(found), 2 * max(found) + 2) if found else (0, 0))
