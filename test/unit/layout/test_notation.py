"""Maps as text, and the errors of maps that do not add up. Random round trips are in test_stacks.py."""

import re

import pytest

from rockwise.layout.builders import BottomUpBuilder, TopDownBuilder
from rockwise.layout.maps import check_stack, locate
from rockwise.layout.notation import parse_map
from rockwise.layout.transforms import LayoutError


def refused(message):
    return pytest.raises(LayoutError, match=re.escape(message))


def test_a_parsed_map_computes_what_it_says():
    layer = parse_map(" (row:16, column: s0 + 1)->(offset: ?)", ["offset=Embed{2*s1 - s0//4, -1}( row,column )"])
    assert locate([layer], [0, 3]).coordinates == (-3,)
    assert layer.signature() == "(row: 16, column: s0 + 1) -> (offset: ?)"
    assert str(layer.transforms[0]) == "offset = Embed{2 * s1 - (s0 // 4), -1}(row, column)"


@pytest.mark.parametrize(
    ("signature", "transform", "message"),
    [
        ("x: 4 -> y: 4", "y = PassThrough(x)", "expected a signature"),
        ("(x) -> (y: 4)", "y = PassThrough(x)", "expected a dimension such as 'row: 4', not 'x'"),
        ("(x: 4) -> (y: 4)", "y = PassThrough", "expected a transform"),
        ("(x: 4) -> (y: 4)", "y = Rotate(x)", "unknown transform 'Rotate'"),
        ("(x: 4) -> (y: 4)", "y = PassThrough(z)", "name each upper dimension once"),
        ("(x: 4) -> (y: 4, z: 4)", "y = PassThrough(x)", "name each lower dimension once"),
        ("(x: 4, x: 4) -> (y: 16)", "y = Unmerge{4, 4}(x, x)", "name each upper dimension once"),
        ("(x: 0) -> (y: 0)", "y = PassThrough(x)", "'x: 0' needs a positive size"),
        ("(x: ?) -> (y: ?)", "y = PassThrough(x)", "'x: ?' needs a positive size"),
        ("(x: 4) -> (y: 5)", "y = PassThrough(x)", "does not fit"),
        ("(x: 8) -> (y: 4)", "y = Pad{1, 2}(x)", "does not fit"),
        ("(x: 8) -> (y: 4)", "y = Pad{4}(x)", "does not fit"),
        ("(x: 3) -> (y: 8)", "y = Slice{1, 5}(x)", "does not fit"),
        ("(x: 3) -> (y: 8)", "y = Embed{1, 5}(x)", "does not fit"),
        ("(x: 2, y: 4) -> (z: 8)", "z = Unmerge{4, 2}(x, y)", "does not fit"),
        ("(x: 9) -> (y: 2, z: 4)", "y, z = Merge{2, 4}(x)", "does not fit"),
        ("(x: 4) -> ()", "AddDim{3}(x)", "does not fit"),
        ("(x: 8) -> (y: 4)", "y = Broadcast{8}(x)", "does not fit"),
        ("() -> (y: 4)", "y = ConstDim{4, 4}()", "does not fit"),
        ("(x: 8, y: 6) -> (x: 8, y: 6)", "x, y = Xor{1, 4}(x, y)", "does not fit"),
        ("(x: 8, y: 6) -> (x: 8, y: 6)", "x, y = Xor{1, 3}(x, y)", "does not fit"),
    ],
)
def test_a_bad_map_is_refused(signature, transform, message):
    with refused(message):
        parse_map(signature, [transform])


_MANY_TERMS = " * ".join(f"(s{2 * n} + s{2 * n + 1})" for n in range(40))


@pytest.mark.parametrize(
    "size",
    ["n", "1.5", "True", "4 / 2", "2 ** 3", "s0 // 0", "s0 % -2", "len(s0)", "s0 +", "9" * 400, _MANY_TERMS],
    ids=lambda size: size[:12],
)
def test_a_bad_size_is_refused(size):
    with refused("is no integer expression"):
        parse_map(f"(x: {size}) -> ()", [f"AddDim{{{size}}}(x)"])


def test_builders_name_the_mistake():
    with refused("no dimension 'y' at this level, which has ['x']"):
        TopDownBuilder(x=8).unmerge("z", "x", "y")
    with refused("'x = Unmerge{2, 3}(y, z)' does not fit"):
        BottomUpBuilder(x=8).unmerge("x", y=2, z=3).build()
    with refused("['y'] is no ordering of ['x']"):
        TopDownBuilder(x=8).build("y")
    with refused("(x: 8) -> (x: 8) does not stack on (x: 4) -> (x: 4)"):
        check_stack(TopDownBuilder(x=8).build() + TopDownBuilder(x=4).build())
