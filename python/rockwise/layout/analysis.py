"""Questions about a stack. Each answer is safe: what cannot be proved is not claimed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise.layout.expr import Index, bounds, divisor, substitute, variable, variables
from rockwise.layout.maps import Less, Place, Stack, TransformMap, locate, upper_shape
from rockwise.layout.transforms import AddDim, Pad, PassThrough

MAX_VECTOR_BITS = 128


def coordinates_of(stack: Stack) -> list[Index]:
    """One variable for each upper dimension, with that dimension's range."""
    return [variable(f"{dim.name}#{axis}", below=dim.size) for axis, dim in enumerate(stack[0].upper)]


def compose(stack: Stack) -> Place:
    """The whole stack as simplified expressions in `coordinates_of(stack)`."""
    return locate(stack, coordinates_of(stack))


def is_always_valid(stack: Stack) -> bool:
    return not compose(stack).conditions


def invert(stack: Stack) -> Stack | None:
    """A stack that finds an upper coordinate for each lower one, or None if some transform has no inverse."""
    if _crops_an_ignored_dimension(stack):
        return None
    inverted = []
    for layer in reversed(stack):
        transforms = [each.inverse(*layer.sizes_of(each)) for each in layer.transforms]
        if None in transforms:
            return None
        inverted.append(TransformMap(layer.lower, layer.upper, tuple(filter(None, transforms))))
    return tuple(inverted)


def _crops_an_ignored_dimension(stack: Stack) -> bool:
    """The inverse holds an ignored dimension at 0, and a window on that dimension may not include 0."""
    ignored = [False] * len(stack[-1].lower)
    for layer in reversed(stack):
        lower = {dim.name for dim, is_ignored in zip(layer.lower, ignored, strict=True) if is_ignored}
        upper: set[str] = set()
        for each in layer.transforms:
            if isinstance(each, PassThrough):
                upper.update(above for above, below in zip(each.upper, each.lower, strict=True) if below in lower)
            elif isinstance(each, AddDim) or lower.intersection(each.lower):
                only_adds = isinstance(each, Pad) and all(bounds(padding)[0] >= 0 for padding in each.parameters)
                if each.can_leave_bounds and not only_adds:
                    return True
                upper.update(each.upper)
        ignored = [dim.name in upper for dim in layer.upper]
    return False


def vector_width(stack: Stack, axis: int, element_bits: int, alignment_bits: int = MAX_VECTOR_BITS) -> int:
    """The most elements along an upper `axis` that one access can move, when the stack ends in a flat buffer.

    Every vector that starts at a multiple of that width is contiguous, aligned, and valid or invalid as a whole.
    `alignment_bits` is that of the buffer's first element.
    """
    aligned_bits = math.gcd(MAX_VECTOR_BITS, alignment_bits)
    limit = 1 if aligned_bits % element_bits else aligned_bits // element_bits
    width = math.gcd(limit, divisor(upper_shape(stack)[axis]))
    while width > 1 and not _moves_as_vector(stack, axis, width):
        width //= 2
    return width


def repeat_width(stack: Stack, axis: int, limit: int = 16) -> int:
    """As `vector_width`, but for runs that are all one element of the buffer."""
    width = math.gcd(limit, divisor(upper_shape(stack)[axis]))
    while width > 1 and not _moves_as_vector(stack, axis, width, repeats=True):
        width //= 2
    return width


def _moves_as_vector(stack: Stack, axis: int, width: int, repeats: bool = False) -> bool:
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
    return (not mentions_lane(offset) if repeats else starts_aligned(offset)) and all(map(is_uniform, conditions))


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
    ranges = [range(int(each.bounds[0]), int(each.bounds[1]) + 1, each.divisor) if each else [0] for each in everything]
    grids: dict[Any, Any] = dict(zip(everything, np.meshgrid(*ranges, indexing="ij", sparse=True), strict=True))
    shape = [len(values) for values in ranges]
    return np.broadcast_to(substitute(index, grids.__getitem__), shape).reshape(-1, *shape[len(others) :])
