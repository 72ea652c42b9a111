"""Random stacks from both builders, against a table of every coordinate.

Each drawn level is made twice: by a builder, with symbols for some numbers, and as a plain function of integers.
"""

import itertools
import math

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rockwise.layout import analysis
from rockwise.layout.builders import BottomUpBuilder, TopDownBuilder
from rockwise.layout.expr import bind, substitute, variable
from rockwise.layout.maps import check_stack, locate
from rockwise.layout.notation import parse_map

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200, suppress_health_check=HealthCheck)
randoms = st.randoms(use_true_random=True)
MAX_POINTS = 400
INVERTIBLE = ["split", "join", "pad", "slice", "extra", "xor"]
EVERY_KIND = [*INVERTIBLE, "split", "join", "embed", "broadcast", "constant"]


class RandomStack:
    """`stack` ends in a flat buffer. `table` has the offset of each upper coordinate, or None where that is invalid."""

    def __init__(self, rng, kinds=EVERY_KIND):
        self.rng, self.symbols, self.steps = rng, {}, []
        self.joined = {}  # What was multiplied to make each size, so that it can be split that way again.
        self.names = (f"d{number}" for number in itertools.count())
        self.symbol_odds, self.downwards = rng.choice([0, 0, 0.4]), rng.random() < 0.5
        self.level = {next(self.names): self.size() for _ in range(rng.randint(1, 2) if self.downwards else 1)}
        self.builder = (TopDownBuilder if self.downwards else BottomUpBuilder)(**self.level)
        first = dict(self.level)
        for _ in range(rng.randint(1, 5)):
            draw = self.draw_below if self.downwards else self.draw_above
            if self.points() <= MAX_POINTS and (step := draw(rng.choice(kinds), rng.choice(list(self.level)))):
                self.steps.append(step)
                (self.builder.below if self.downwards else self.builder.above)()
        order = rng.sample(list(self.level), len(self.level))
        if self.downwards:
            self.stack = self.builder.unmerge("offset", *order).build()
            self.upper, self.lower = first, {name: self.level[name] for name in order}
        else:
            self.stack = self.builder.build(*order)
            self.upper, self.lower = {name: self.level[name] for name in order}, first
            self.steps.reverse()
        self.shape = [self.value(size) for size in self.upper.values()]
        self.table = {point: self.follow(point) for point in itertools.product(*map(range, self.shape))}

    def follow(self, point):
        at = dict(zip(self.upper, point, strict=True))
        for step in self.steps:
            for name, (coordinate, size) in step(at).items():
                if not 0 <= coordinate < self.value(size):
                    return None
                at[name] = coordinate
        return self.join([at[name] for name in self.lower], self.lower.values())

    def value(self, index):
        return bind(index, self.symbols)

    def points(self):
        return math.prod(map(self.value, self.level.values()))

    def number(self, *choices):
        value = self.rng.choice(choices)
        if self.rng.random() >= self.symbol_odds:
            return value
        self.symbols[name := f"s{len(self.symbols)}"] = value
        known = self.rng.choice([(min(value, 1), math.inf), (value - 3, value + 8), (-math.inf, math.inf)])
        return variable(name, bounds=known, divisor=math.gcd(value, self.rng.choice([1, 4, 16, 16])))

    def size(self):
        return self.number(1, 2, 3, 4, 6, 8, 8, 12, 16, 16)

    def join(self, digits, sizes):
        return int(np.ravel_multi_index(digits, [self.value(size) for size in sizes]))

    def split(self, number, sizes):
        digits = np.unravel_index(number, [self.value(size) for size in sizes.values()])
        return {name: (int(digit), sizes[name]) for name, digit in zip(sizes, digits, strict=True)}

    def factors(self, size):
        if isinstance(size, int):
            first = self.rng.choice([factor for factor in range(1, size + 1) if size % factor == 0])
            second = math.gcd(size // first, self.rng.choice([1, 2, 3, 4]))
            sizes = [first, second, size // first // second]
        else:
            first = math.gcd(size.constant, *size.terms.values())
            sizes = self.rng.choice([[first, size // first], *self.joined.get(size, [])])
        return {next(self.names): each for each in self.rng.sample(sizes, len(sizes))}

    def take_some(self):
        names = self.rng.sample(list(self.level), self.rng.randint(1, min(3, len(self.level))))
        sizes = {name: self.level.pop(name) for name in names}
        self.joined[math.prod(sizes.values())] = [list(sizes.values())] * 3
        return sizes

    def draw_xor(self, name):
        size, others = self.level[name], [other for other in self.level if other != name]
        if not isinstance(size, int) or not others:
            return None
        by, step, period = self.rng.choice(others), self.rng.randint(1, 3), math.gcd(size, self.rng.choice([2, 4, 8]))
        self.builder.xor(name, by=by, step=step, period=period)
        return lambda at: {name: (at[name] ^ (at[by] // step % period), size)}

    def draw_below(self, kind, name):
        builder, level, size, new = self.builder, self.level, self.level[name], next(self.names)
        match kind:
            case "split":
                level.update(digits := self.factors(level.pop(name)))
                builder.merge(name, **digits)
                return lambda at: self.split(at[name], digits)
            case "join":
                digits = self.take_some()
                level[new] = length = math.prod(digits.values())
                builder.unmerge(new, *digits)
                return lambda at: {new: (self.join([at[each] for each in digits], digits.values()), length)}
            case "embed":
                weights = {each: self.number(0, 1, 1, 1, 2, 4, 8, 9, 16, 32, -1, -8) for each in self.take_some()}
                level[new] = length = self.number(7, 16, 32, 60, 256)
                builder.embed(new, length, **weights)
                return lambda at: {new: (sum(at[each] * self.value(by) for each, by in weights.items()), length)}
            case "pad" if self.value(size) > 8:
                left, right = self.number(0, 0, 1, 2, 4), self.number(0, 1, 2, 4)
                level[name] = length = size - left - right
                builder.pad(name, left, right)
                return lambda at: {name: (at[name] - self.value(left), length)}
            case "slice":
                begin, length = self.number(-4, -1, 0, 0, 1, 4, 8), self.size()
                level[name] = length
                builder.slice(name, begin, of=length)
                return lambda at: {name: (at[name] + self.value(begin), length)}
            case "broadcast":
                level[name] = length = self.size()
                builder.broadcast(name, length)
                return lambda at: {name: (at[name] % self.value(length), length)}
            case "extra" if len(level) > 1:
                del level[name]
                builder.ignore(name)
                return lambda at: {}
            case "constant":
                value, level[new] = self.number(0, 1, 2), 4
                builder.const_dim(new, value, 4)
                return lambda at: {new: (self.value(value), 4)}
            case "xor":
                return self.draw_xor(name)

    def draw_above(self, kind, name):
        builder, level, size, new = self.builder, self.level, self.level[name], next(self.names)
        match kind:
            case "split":
                level.update(digits := self.factors(level.pop(name)))
                builder.unmerge(name, **digits)
                return lambda at: {name: (self.join([at[each] for each in digits], digits.values()), size)}
            case "join":
                digits = self.take_some()
                level[new] = math.prod(digits.values())
                builder.merge(new, *digits)
                return lambda at: self.split(at[new], digits)
            case "embed":
                axes = {next(self.names): (self.number(2, 3, 4, 8), self.number(0, 1, 1, 2, 4, 5, -1)) for _ in "ab"}
                del level[name]
                level.update({each: length for each, (length, _) in axes.items()})
                builder.embed(name, **axes)
                return lambda at: {name: (sum(at[each] * self.value(by) for each, (_, by) in axes.items()), size)}
            case "pad":
                left, right = self.number(0, 0, 1, 2, 4), self.number(0, 1, 2, 4)
                level[name] = left + size + right
                builder.pad(name, left, right)
                return lambda at: {name: (at[name] - self.value(left), size)}
            case "slice":
                begin, level[name] = self.number(-4, -1, 0, 0, 1, 4, 8), self.size()
                builder.slice(name, begin, begin + level[name])
                return lambda at: {name: (at[name] + self.value(begin), size)}
            case "broadcast":
                level[name] = self.size()
                builder.broadcast(name, level[name])
                return lambda at: {name: (at[name] % self.value(size), size)}
            case "extra":
                level[new] = self.number(1, 2, 4)
                builder.add_dim(new, level[new])
                return lambda at: {}
            case "constant" if len(level) > 1:
                value = self.number(*range(self.value(level.pop(name))))
                builder.const_dim(name, value)
                return lambda at: {name: (self.value(value), size)}
            case "xor":
                return self.draw_xor(name)

    def evaluate(self, place, values):
        """The coordinates of a symbolic place once its unknowns have values, or None if it is invalid."""
        values = self.symbols | values
        if all(bind(left, values) < bind(right, values) for left, right in place.conditions):
            return tuple(bind(coordinate, values) for coordinate in place.coordinates)
        return None

    def moves_as_vector(self, axis, width):
        if self.shape[axis] % width:
            return False
        for point in (point for point in self.table if point[axis] % width == 0):
            run = [self.table[(*point[:axis], point[axis] + lane, *point[axis + 1 :])] for lane in range(width)]
            if run != [None] * width and (None in run or run[0] % width or run != [*range(run[0], run[0] + width)]):
                return False
        return True


def check_compose(drawn):
    check_stack(drawn.stack)
    place = analysis.compose(drawn.stack)
    names = [f"{name}#{axis}" for axis, name in enumerate(drawn.upper)]
    values = drawn.symbols | dict(zip(names, np.indices(drawn.shape), strict=True))

    def everywhere(index):
        return np.broadcast_to(substitute(index, lambda unknown: values[unknown.name]), drawn.shape).ravel()

    valid = np.ones(len(drawn.table), bool)
    for left, right in place.conditions:
        valid &= everywhere(left) < everywhere(right)
    assert np.where(valid, everywhere(place.coordinates[0]), None).tolist() == list(drawn.table.values())
    assert not (analysis.is_always_valid(drawn.stack) and None in drawn.table.values())


def check_locate(drawn):
    for point in drawn.rng.choices(list(drawn.table), k=8):
        expected = None if drawn.table[point] is None else (drawn.table[point],)
        assert drawn.evaluate(locate(drawn.stack, point), {}) == expected
        assert drawn.evaluate(locate([layer.with_indices(drawn.value) for layer in drawn.stack], point), {}) == expected


def check_vector_width(drawn):
    for axis in range(len(drawn.shape)):
        assert drawn.moves_as_vector(axis, analysis.vector_width(drawn.stack, axis, element_bits=8))


def check_invert(drawn):
    if (inverse := analysis.invert(drawn.stack)) is None:
        kinds = {type(transform).__name__ for layer in drawn.stack for transform in layer.transforms}
        assert "AddDim" in kinds and kinds & {"Slice", "Pad"}  # A window may miss the copy that an inverse picks.
        return
    place = locate(inverse, [variable("offset")])
    reached = set(drawn.table.values())
    for offset in range(math.prod(map(drawn.value, drawn.lower.values()))):
        point = drawn.evaluate(place, {"offset": offset})
        assert drawn.table[point] == offset if offset in reached else point is None


def check_notation(drawn):
    for layer in drawn.stack:
        parsed = parse_map(layer.signature(), [str(transform) for transform in layer.transforms])
        assert parsed == layer
        assert parsed.with_indices(drawn.value) == layer.with_indices(drawn.value)


@seeded
@given(randoms)
def test_composed_coordinates_and_validity(rng):
    check_compose(RandomStack(rng))


@seeded
@given(randoms)
def test_locating_one_coordinate_before_and_after_symbols_are_bound(rng):
    check_locate(RandomStack(rng))


@settings(seeded, max_examples=400)
@given(randoms)
def test_vector_width_is_safe(rng):
    check_vector_width(RandomStack(rng))


@seeded
@given(randoms)
def test_the_inverse_finds_exactly_the_offsets_that_are_reached(rng):
    check_invert(RandomStack(rng, INVERTIBLE))


@seeded
@given(randoms)
def test_maps_print_and_parse_back(rng):
    check_notation(RandomStack(rng))
