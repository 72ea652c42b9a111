"""Ops that take vectors and structs apart, and put them together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.simulator.ops.arithmetic import BINARY
from rockwise.simulator.ops.table import effect, pure
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.values import Array, join, spread

EXTRACTIONS = ("vector.extract", "vector.extract_strided_slice", "llvm.extractvalue")  # Each makes a copy.
INSERTIONS = {"vector.insert": 1, "vector.insert_strided_slice": 1, "llvm.insertvalue": 0}  # The operand changed.
_LANES = (slice(None), slice(None))


def _static_index(op: ParsedOp, part_shape: tuple[int, ...]) -> tuple[Any, ...]:
    if "strided_slice" not in op.name:
        return (*_LANES, *op.attribute("static_position", op.attribute("position")))
    offsets = op.attribute("offsets")
    dropped = max(len(offsets) - len(part_shape), 0)
    ranges = (slice(begin, begin + size) for begin, size in zip(offsets[dropped:], part_shape, strict=False))
    return (*_LANES, *offsets[:dropped], *ranges)


def _chosen(op: ParsedOp, vector: Array, position: Array) -> Array:
    """A mask of the element at a position that is known only at run time."""
    if vector.ndim != 3:
        raise op.unsupported("it takes run-time positions only in vectors of rank 1")
    return position[..., None] == np.arange(vector.shape[2])


@pure(*EXTRACTIONS)
def _extract(op: ParsedOp) -> Any:
    if len(op.operands) == 1:
        index = _static_index(op, op.type.shape)
        return lambda vector: vector[index].copy()

    def extract(vector: Array, position: Array) -> Array:
        return np.take_along_axis(vector, _chosen(op, vector, position).argmax(axis=2, keepdims=True), axis=2)[..., 0]

    return extract


def insertion(op: ParsedOp, may_overwrite: bool) -> Callable[..., Array]:
    if len(op.operands) > 2:
        return lambda part, vector, position: np.where(_chosen(op, vector, position), part[..., None], vector)
    index = _static_index(op, op.operands[1 - INSERTIONS[op.name]].type.shape)

    def insert(part: Array, vector: Array) -> Array:
        result = spread(vector, max(len(part), len(vector)), max(part.shape[1], vector.shape[1]))
        if result is vector and not may_overwrite:
            result = vector.copy()
        result[index] = part
        return result

    return insert if INSERTIONS[op.name] == 1 else lambda vector, part: insert(part, vector)


pure(*INSERTIONS, lane_work=8)(functools.partial(insertion, may_overwrite=False))


@pure("vector.from_elements", lane_work=2)
def _from_elements(op: ParsedOp) -> Any:
    shape = op.type.shape

    def build(*elements: Array) -> Array:
        flat = join(elements)
        return flat.reshape(flat.shape[:2] + shape)

    return build


@pure("vector.to_elements")
def _to_elements(op: ParsedOp) -> Any:
    def split(vector: Array) -> Any:
        elements = np.moveaxis(vector.reshape(*vector.shape[:2], -1), 2, 0)
        return elements if len(elements) > 1 else elements[0]

    return split


@pure("vector.broadcast")
def _broadcast(op: ParsedOp) -> Any:
    shape, source = op.type.shape, op.operands[0].type.shape
    padded = (1,) * (len(shape) - len(source)) + source

    def broadcast(value: Array) -> Array:
        result = np.empty(value.shape[:2] + shape, value.dtype)
        result[...] = value.reshape(value.shape[:2] + padded)
        return result

    return broadcast


@pure("vector.shape_cast", lane_work=0)
def _reshape(op: ParsedOp) -> Any:
    shape = op.type.shape
    return lambda vector: vector.reshape(vector.shape[:2] + shape)


@pure("vector.shuffle", lane_work=2)
def _shuffle(op: ParsedOp) -> Any:
    picks, row = np.array(op.attribute("mask")), op.type.shape[1:]

    def shuffle(first: Array, second: Array) -> Array:
        both = first if first is second else join((first, second))
        return both.reshape(*both.shape[:2], -1, *row).take(picks, axis=2, mode="wrap")

    return shuffle


@pure("vector.step", lane_work=0)
def _step(op: ParsedOp) -> Any:
    value = np.arange(op.type.shape[0], dtype=op.type.dtype)[None, None]
    return lambda: value


@effect("vector.reduction", work=8, lane_work=8, is_pure=True)
def _reduce(op: ParsedOp) -> Any:
    kind = op.keyword("kind")
    combine = BINARY.get(kind) or BINARY[kind + ("i" if op.type.dtype.kind in "ib" else "f")]
    return lambda vector, *start: functools.reduce(combine, [*start, *np.moveaxis(vector, 2, 0)])
