"""Ids, loops and branches, built with `with`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import affine, gpu, scf

from rockwise.ir.dialect import rock
from rockwise.ir.indices import as_value
from rockwise.ir.number import Number
from rockwise.ir.types import index_type, integer_type


def thread_id() -> Number:
    return Number(gpu.thread_id(gpu.Dimension.x))


def elected() -> Number:
    """True in one thread of the wave."""
    return Number(rock.elect(result=integer_type(1)).result)


def wave_id() -> Number:
    """Unlike the thread id divided by the wave size, the target knows this to be the same across a wave."""
    return Number(ir.Operation.create("gpu.subgroup_id", [index_type()]).results[0])


def block_id() -> Number:
    return Number(gpu.block_id(gpu.Dimension.x))


def grid_size() -> Number:
    return Number(gpu.grid_dim(gpu.Dimension.x))


@contextlib.contextmanager
def filling(block: ir.Block, terminator: str) -> Iterator[list[Number]]:
    """Builds in an empty block, with its arguments at hand, and ends it."""
    with ir.InsertionPoint(block):
        yield [Number(argument) for argument in block.arguments]
        ir.Operation.create(terminator)


def new_block(op: ir.Operation, types: Sequence[ir.Type] = ()) -> ir.Block:
    return op.regions[0].blocks.append(*types, arg_locs=[op.location] * len(types))


@contextlib.contextmanager
def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Number]:
    """A loop that stays one."""
    with filling(scf.ForOp(as_value(start), as_value(stop), as_value(step)).body, "scf.yield") as (counter,):
        yield counter


@contextlib.contextmanager
def unrolled(count: int) -> Iterator[Number | int]:
    """An `affine.for`, which is unrolled on the way to the target. A single trip needs none."""
    if count == 1:
        yield 0
    else:
        with filling(affine.AffineForOp(0, count).body, "affine.yield") as (counter,):
            yield counter


@contextlib.contextmanager
def when(condition: Number) -> Iterator[None]:
    if condition.constant:
        yield
    else:
        with filling(scf.IfOp(condition.value).then_block, "scf.yield"):
            yield


def choose(condition: Number, compute: Callable[[], Number], otherwise: Number) -> Number:
    """Like `select`, but `compute` runs only where the condition holds."""
    if condition.constant:
        return compute()
    branch = scf.IfOp(condition.value, [otherwise.type], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_([compute().value])
    with ir.InsertionPoint(branch.else_block):
        scf.yield_([otherwise.value])
    return Number(branch.results[0])
