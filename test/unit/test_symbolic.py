"""Arithmetic on symbols gives what it gives on integers, wherever its guards hold."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from rockwise.base.symbolic import assuming, ceil_div, divides, evaluator, maximum, minimum, symbol

LEAST = {"m": 2, "n": 0, "x": None}
OPERATIONS = [
    *((x, x) for x in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max)),
    (minimum, min),
    (maximum, max),
    (ceil_div, lambda a, b: -(-a // b)),
    (lambda a, b: a if a < b else abs(b),) * 2,
    (lambda a, b: a + 1 if a - b else b,) * 2,
]
expressions = st.recursive(
    st.sampled_from([*LEAST, *LEAST, -3, 0, 1, 2, 4, 6]),
    lambda x: st.tuples(st.sampled_from(OPERATIONS), x, x),
    max_leaves=7,
)
values = st.fixed_dictionaries({name: st.integers(-9 if least is None else least, 9) for name, least in LEAST.items()})


def computed(expression, leaves, side):
    if isinstance(expression, tuple):
        return expression[0][side](*(computed(x, leaves, side) for x in expression[1:]))
    return leaves.get(expression, expression)


@settings(max_examples=600)
@given(expressions, st.lists(values, min_size=4, max_size=4))
def test_against_integers(expression, calls):
    try:
        expected = [computed(expression, call, 1) for call in calls]
    except ZeroDivisionError:
        return
    with assuming(calls[0]) as guards:
        result = computed(expression, {name: symbol(name, least) for name, least in LEAST.items()}, 0)
    assert guards.hold(calls[0])
    for call, wanted in zip(calls, expected, strict=True):
        if guards.hold(call):
            assert evaluator(result)(call) == wanted
            assert not divides(2, result) or wanted % 2 == 0
