"""Composition of strided maps, against a listing of their positions."""

import itertools
import math
import random

import pytest

from rockwise.layout.strided import StridedMap, SubAxis, compose


def positions(level):
    """In row-major order of the coordinates, with None for padding."""
    digits = [digit for axis in level.axes for digit in axis]
    return [
        level.offset + sum(value * digit.stride for value, digit in zip(values, digits, strict=True))
        if all(not x.valid or x.valid[0] <= value < x.valid[1] for value, x in zip(values, digits, strict=True))
        else None
        for values in itertools.product(*(range(digit.size) for digit in digits))
    ]


def through(levels):
    found = positions(levels[0])
    for table in map(positions, levels[1:]):
        assert all(position is None or 0 <= position < len(table) for position in found)
        found = [None if position is None else table[position] for position in found]
    return found


def factors(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([each for each in range(1, size + 1) if size % each == 0]))
        size //= shape[-1]
    return [*shape, size]


def random_view(rng, size):
    """The digits and the offset of a reshape of `size` elements, then sliced, padded, broadcast and permuted."""
    digits, offset = [], 0
    for length in factors(rng, size):
        size //= length
        taken = range(length)[:: rng.choice([1, 1, 1, 1, -1, 2, -2, 3])]
        taken = taken[rng.randrange(len(taken)) :][: rng.randint(1, length)] if rng.random() < 0.3 else taken
        before, after = rng.choices([0, 1, 2, 4], k=2) if rng.random() < 0.25 else (0, 0)
        valid = before, before + (len(taken) if rng.random() < 0.98 else 0)
        digits.append(SubAxis(before + len(taken) + after, taken.step * size, valid))
        offset += (taken.start - before * taken.step) * size
    digits += [SubAxis(rng.randint(1, 3), 0)] * (rng.random() < 0.3)
    return rng.sample(digits, len(digits)) if rng.random() < 0.5 else digits, offset


def check_chain(seed):
    """Gives the number of levels that remain."""
    rng, raw = random.Random(seed), []
    size = rng.choice([1, 6, 12, 16, 24, 30, 36, 48, 64])
    for is_top in [False] * rng.randint(1, 3) + [True]:
        digits, offset = random_view(rng, size)
        cut = rng.randint(0, len(digits))
        raw.insert(0, StridedMap((tuple(digits[:cut]), tuple(digits[cut:])) if is_top else (tuple(digits),), offset))
        if (size := math.prod(digit.size for digit in digits)) > 1000:
            break
    top, *lower = (StridedMap.of(level.axes, level.offset) for level in raw)
    composed = compose((top,), *lower)
    assert through(composed) == through(raw), (seed, raw)
    lengths = [[math.prod(digit.size for digit in axis) for axis in level.axes] for level in (composed[0], raw[0])]
    assert lengths[0] == lengths[1]
    listed = positions(top)
    if top.is_permutation_of(size):
        assert sorted(listed) == list(range(size))
    return len(composed)


def test_composition_reaches_the_same_positions():
    depths = [check_chain(seed) for seed in range(4000)]
    assert depths.count(1) > 1000 and max(depths) > 2


def test_equal_maps_compare_equal():
    assert StridedMap.flat(
        [SubAxis(2, 12), SubAxis(1, 99), SubAxis(3, 4), SubAxis(4, 1, (0, 4))]
    ) == StridedMap.identity(24)


@pytest.mark.parametrize(
    ("digits", "offset", "expected"),
    [
        ([SubAxis(3, 1), SubAxis(2, 3)], 0, True),
        ([SubAxis(3, 1), SubAxis(2, 2)], 0, False),
        ([SubAxis(3, 1), SubAxis(2, 0)], 0, False),
        ([SubAxis(6, 1)], 1, False),
        ([SubAxis(6, 1, (0, 5))], 0, False),
    ],
)
def test_permutations(digits, offset, expected):
    assert StridedMap.flat(digits, offset).is_permutation_of(6) == expected


def test_a_slice_of_a_flattened_transpose_stays_two_levels():
    transpose, middle = StridedMap.flat([SubAxis(3, 1), SubAxis(2, 3)]), StridedMap.flat([SubAxis(4, 1)], 1)
    assert compose((middle,), transpose) == (middle, transpose)
