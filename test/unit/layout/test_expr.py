"""Symbolic integers against Python's own, at every point of small ranges."""

import itertools
import math
import operator

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rockwise.layout.expr import bind, bounds, ceil_div, divisor, variable, variables, weighted_sum

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=HealthCheck)
SIZES = [1, 2, 2, 3, 4, 4, 6, 8, 8, 16, 32]
WEIGHTS = [*SIZES, -1, -4, 9, 12, 33]


class Number:
    """An index, next to its true value at each point. The values come from Python's integers alone."""

    def __init__(self, index, values):
        self.index, self.values = index, values

    def combine(self, operation, other):
        other = other if isinstance(other, Number) else Number(other, [other] * len(self.values))
        return Number(operation(self.index, other.index), list(map(operation, self.values, other.values)))


def random_unknowns(rng):
    """Every point of three signed unknowns and a positive one, and those four. Some know less than their range."""
    ranges, indices = [], []
    for name in "xyzn":
        step = rng.choice([1, 1, 1, 2, 3, 4, 8])
        first = rng.choice([1, 1, 2] if name == "n" else [0, 0, 0, 0, 1, -1, -3])
        ranges.append(range(first * step, (first + rng.choice([2, 2, 3, 4, 9 if name == "x" else 2])) * step, step))
        low, high = ranges[-1][0], ranges[-1][-1]
        known = rng.choice([(low, high)] * 4 + [(low, math.inf), (-math.inf, math.inf)])
        indices.append(variable(name, bounds=known, divisor=step))
    points = list(itertools.product(*ranges))
    return points, [Number(index, values) for index, values in zip(indices, zip(*points, strict=True), strict=True)]


def random_number(rng, unknowns, depth):
    if depth == 0:
        return rng.choice(unknowns).combine(operator.mul, rng.choice([1, rng.choice(WEIGHTS)]))
    left, positive = random_number(rng, unknowns, depth - 1), unknowns[-1]
    size = rng.choice([*SIZES, positive, positive.combine(operator.mul, 4), positive.combine(operator.add, 2)])
    match rng.choice(["add", "add", "add", "sub", "xor", "mul", "scale", "divide", "divide", "constant", "digits"]):
        case "scale":
            return left.combine(operator.mul, rng.choice(WEIGHTS))
        case "divide":
            return left.combine(rng.choice([operator.floordiv, operator.mod]), size)
        case "constant":
            constant = Number(value := rng.randint(-9, 40), [value] * len(left.values))
            reflected = constant.combine(rng.choice([operator.floordiv, operator.mod, operator.xor]), size)
            return rng.choice([constant, reflected]).combine(rng.choice([operator.add, operator.sub]), left)
        case "digits":
            return weighted_digits(rng, left, [size, rng.choice(SIZES)], rng.choice([*unknowns, 1, 1, 1, 3, -2]))
        case name:
            return left.combine(getattr(operator, name), random_number(rng, unknowns, rng.randrange(depth)))


def weighted_digits(rng, number, sizes, scale):
    """A sum of the digits of a number. Most weights are those that rejoin them, and some just miss."""
    digits, weights = [], [Number(1, [1] * len(number.values)).combine(operator.mul, scale)]
    for size in sizes:
        digits.append(number.combine(operator.mod, size))
        number = number.combine(operator.floordiv, size)
        weights.append(weights[-1].combine(operator.mul, size))
    digits.append(number)
    weights = [weight.combine(operator.mul, rng.choice([1, 1, 1, 1, 1, 0, 2])) for weight in weights]
    products = [weight.combine(operator.mul, digit).values for weight, digit in zip(weights, digits, strict=True)]
    index = weighted_sum([weight.index for weight in weights], [digit.index for digit in digits])
    return Number(index, [sum(terms) for terms in zip(*products, strict=True)])


def check_random_number(rng):
    points, unknowns = random_unknowns(rng)
    number = random_number(rng, unknowns, rng.randint(1, 4))
    printed = eval(f"lambda x, y, z, n: {number.index}")
    assert [printed(*point) for point in points] == list(number.values), number.index

    low, high = bounds(number.index)
    assert low <= min(number.values) and max(number.values) <= high, number.index
    assert math.gcd(*number.values, divisor(number.index)) == divisor(number.index), number.index

    x, y, z, n = points[position := rng.randrange(len(points))]
    assert bind(bind(number.index, {"y": y, "n": n}), {"x": x, "z": z}) == number.values[position], number.index


@settings(seeded, max_examples=400)
@given(st.randoms(use_true_random=True))
def test_value_text_bounds_and_divisor_agree_with_enumeration(rng):
    check_random_number(rng)


x, lane = variable("x"), variable("lane", below=8)
stride, by_16 = variable("stride"), variable("by_16", divisor=16)
pack, row = variable("pack", below=4), variable("row", below=16)


@pytest.mark.parametrize(
    ("index", "simplest"),
    [
        ((8 * x + lane) // 8, x),
        ((8 * x + lane) % 8, lane),
        ((8 * x + lane) // 32, x // 4),
        (x // 4 // 8, x // 32),
        (x % 32 % 8, x % 8),
        (by_16 % 8, 0),
        ((by_16 + lane) // 64, by_16 // 64),
        (by_16 // 2 // 4, by_16 // 8),
        ((33 * pack + row) // 32, pack),
        ((33 * pack + row) % 32, pack + row),
        ((8 * x + lane) // by_16, 8 * x // by_16),
        ((8 * x + lane) % by_16, 8 * x % by_16 + lane),
        ((8 * x + pack) ^ lane, 8 * x + (pack ^ lane)),
        (x * stride - stride * x, 0),
        (ceil_div(by_16, 16), by_16 // 16),
        (weighted_sum([12, 3], [x // 4, x % 4]), 3 * x),
        (weighted_sum([4, 1], [x // 4 % 8, x % 4]), x % 32),
        (weighted_sum([4, 1], [by_16 // 4, by_16 % 4]), by_16),
        (weighted_sum([4 * stride, stride], [x // 4, x % 4]), stride * x),
        (weighted_sum([stride, 1], [x // stride, x % stride]), x),
    ],
    ids=str,
)
def test_simplifies(index, simplest):
    assert index == simplest


@pytest.mark.parametrize("text", ["x // 4", "(x // 4) % 2", "(x + 1) // by_16", "-x + 2 * (x % 3) - 1", "x - stride"])
def test_prints_as_written(text):
    assert str(eval(text)) == text


def test_an_exact_quotient_keeps_the_rest_of_the_divisor():
    assert divisor(by_16 // 4) == 4


def test_a_variable_with_one_value_is_that_value():
    assert variable("one", below=1) == 0
    assert variable("eight", bounds=(1, 15), divisor=8) == 8


def test_variables_come_in_order_of_first_use():
    assert [unknown.name for unknown in variables((row + x) // stride, lane + x)] == ["row", "x", "stride", "lane"]


@pytest.mark.parametrize("operation", [operator.floordiv, operator.mod])
@pytest.mark.parametrize("by", [0, -2])
def test_refuses_a_divisor_that_is_not_positive(operation, by):
    with pytest.raises(ValueError, match="only by a positive number"):
        operation(x, by)
