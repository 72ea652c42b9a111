"""Questions about a stack. Each answer is safe: what cannot be proved is not claimed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise.layout.expr import Index, bind, bounds, divisor, substitute, variable, variables
from rockwise.layout.maps import Less, Place, Stack, TransformMap, locate, upper_shape

MAX_VECTOR_BITS = 128


def coordinates_of(stack: Stack) -> list[Index]:
    """One variable for each upper dimension, with that dimension's range."""
    return [variable(f"{dim.name}#{axis}", below=dim.size) for axis, dim in enumerate(stack[0].upper)]


def compose(stack: Stack) -> Place:
    """The whole stack as simplified expressions in `coordinates_of(stack)`."""
    return locate(stack, coordinates_of(stack))


def is_always_valid(stack: Stack) -> bool:
    return not compose(stack).conditions


def needs_64_bits(stack: Stack) -> bool:
    """Whether some lower coordinate may not fit a signed 32-bit integer."""
    return any(low < -(2**31) or high >= 2**31 for low, high in map(bounds, compose(stack).coordinates))


def invert(stack: Stack) -> Stack | None:
    """A stack that finds an upper coordinate for each lower one, or None if some transform has no inverse."""
    inverted = []
    for layer in reversed(stack):
        transforms = [each.inverse(*layer.sizes_of(each)) for each in layer.transforms]
        if None in transforms:
            return None
        inverted.append(TransformMap(layer.lower, layer.upper, tuple(filter(None, transforms))))
    return tuple(inverted)


def vector_width(stack: Stack, axis: int, element_bits: int, alignment_bits: int = MAX_VECTOR_BITS) -> int:
    """The most elements along an upper `axis` that one access can move, when the stack ends in a flat buffer.

    Every vector that starts at a multiple of that width is contiguous, aligned, and valid or invalid as a whole.
    `alignment_bits` is that of the buffer's first element.
    """
    limit = max(1, min(MAX_VECTOR_BITS, alignment_bits) // element_bits)
    width = math.gcd(limit, divisor(upper_shape(stack)[axis]))
    while width > 1 and not _moves_as_vector(stack, axis, width):
        width //= 2
    return width


def _moves_as_vector(stack: Stack, axis: int, width: int) -> bool:
    coordinates, lane = coordinates_of(stack), variable("#lane", below=width)
    coordinates[axis] = variable("#vector", below=upper_shape(stack)[axis] // width) * width + lane

    def starts_aligned(index: Index) -> bool:
        return not mentions_lane(index - lane) and divisor(index - lane) % width == 0

    def mentions_lane(index: Index) -> bool:
        return any(unknown.name == "#lane" for unknown in variables(index))

    def is_uniform(condition: Less) -> bool:
        excess = condition.left - condition.right  # The condition holds when this is negative.
        return not mentions_lane(excess) or starts_aligned(excess) or starts_aligned(-excess - 1)

    (offset,), conditions = locate(stack, coordinates)
    return starts_aligned(offset) and all(map(is_uniform, conditions))


def enumerate_stack(stack: Stack) -> tuple[np.ndarray, ...]:
    """For a static stack, each lower coordinate of every upper one, as arrays of the upper shape."""
    shape = upper_shape(stack)
    place = locate(stack, np.indices(shape, sparse=True))
    return tuple(np.broadcast_to(coordinate, shape) for coordinate in place.coordinates)


def enumerate_index(index: Index, axes: Sequence[Index]) -> np.ndarray | None:
    """Every value of `index`: an axis for all other variables together, then one for each variable in `axes`.

    An axis may also be the constant 0, which is what a variable of range 1 becomes. The result is None if a
    variable has no small range.
    """
    named = [next(iter(variables(axis)), None) for axis in axes]
    others = [unknown for unknown in variables(index) if unknown not in named]
    everything = [*others, *named]
    if math.prod(each.bounds[1] - each.bounds[0] + 1 for each in everything if each) > 1 << 22:
        return None
    ranges = [np.arange(each.bounds[0], each.bounds[1] + 1, each.divisor, int) if each else [0] for each in everything]
    grids: dict[Any, Any] = dict(zip(everything, np.meshgrid(*ranges, indexing="ij", sparse=True), strict=True))
    shape = [len(values) for values in ranges]
    return np.broadcast_to(substitute(index, grids.__getitem__), shape).reshape(-1, *shape[len(others) :])


def linear_weights(index: Index, coordinates: Sequence[Index]) -> list[Index] | None:
    """The weights that make `index` a weighted sum of the variables `coordinates`, if there are any."""
    names = [unknown.name for unknown in variables(*coordinates)]
    origin = dict.fromkeys(names, 0)
    weights: list[Index] = [
        bind(index, origin | {unknown.name: 1 for unknown in variables(coordinate)}) for coordinate in coordinates
    ]
    rebuilt = sum(weight * coordinate for weight, coordinate in zip(weights, coordinates, strict=True))
    return weights if rebuilt == index else None
