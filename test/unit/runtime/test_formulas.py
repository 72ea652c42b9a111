import pytest

from rockwise.abi.formulas import evaluate, names_in
from rockwise.base.errors import ArgumentError

VALUES = {"m": 130, "zero": 0, "a.stride0": -8}


@pytest.mark.parametrize(
    "formula, value",
    [
        ("min(ceil_div(m, 128) * 3, 4)", 4),
        ("ceil_div(m - 2, 128)", 1),
        ("max(-a.stride0, 1) + m % 4", 10),
        ("a.stride0 // 3", -3),
        ("m > 128 and a.stride0 % 8 == 0", True),
        ("zero != 0 and m // zero > 1", False),
        ("zero == 0 or m // zero > 1", True),
    ],
)
def test_values(formula, value):
    assert evaluate(formula, VALUES) == value


def test_names():
    assert names_in("min(m, a.stride0) + 1") == {"m", "a.stride0"}


@pytest.mark.parametrize("text", ["", "m +", "m ** 2", "m / 2", "1.5", "abs(m)", "a.b.c", "m[0]", "0 < m < 9", "'m'"])
def test_other_python_is_no_formula(text):
    with pytest.raises(ArgumentError, match="is not an integer formula"):
        evaluate(text, VALUES)


@pytest.mark.parametrize(
    "text, message",
    [
        ("q + 1", "unknown name 'q'"),
        ("m % zero", "divides by zero"),
        ("1+" * 3000, "over the limit"),
        ("m" + "+1" * 201, "nested deeper than the limit of 200"),
        (str(2**64), "over the limit of 64 bits"),
    ],
)
def test_errors_name_their_cause(text, message):
    with pytest.raises(ArgumentError, match=message):
        evaluate(text, VALUES)
