"""Imports every op of `linalg` that has indexing maps and a body. A named op is read as the generic that it means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import linalg

from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import body_of, children
from rockwise.linalg.bodies import Loops, compute_body, loop_index
from rockwise.linalg.reductions import reduced
from rockwise.linalg.scope import Scope
from rockwise.linalg.slices import Axis, written
from rockwise.runtime.memory import row_major_strides


class _Index(NamedTuple):
    """One result of an indexing map."""

    loop: int | None
    constant: int = 0


_Map = Sequence[_Index]


def is_structured(op: ir.Operation) -> bool:
    return op.name.startswith("linalg.") and linalg.get_indexing_maps(op) is not None


def import_structured(scope: Scope, op: ir.Operation) -> list[Tensor]:
    affine_maps = [each.value for each in linalg.get_indexing_maps(op)]
    operands, first_output = [scope.tensors[x] for x in op.operands], len(op.operands) - len(op.results)
    maps = list(map(_indices_of, affine_maps))
    places = _places_of_loops(maps[first_output:], affine_maps[0].n_dims)
    maps = [[x if x.loop is None else _Index(places[x.loop]) for x in each] for each in maps]
    sizes = _loop_sizes(maps, operands, len(places))

    body = body_of(op)
    *steps, terminator = children(body)
    for argument, operand, indices in zip(body.arguments, operands, maps, strict=True):
        scope.tensors[argument] = _along_loops(scope, operand, indices, sizes)
    compute_body(scope, steps, lambda loop: loop_index(sizes, places[loop]))

    outputs = list(body.arguments)[first_output:]
    updates = dict(zip(outputs, terminator.operands, strict=True))
    loops = {x: Loops(sizes, _loops_of(indices)) for x, indices in zip(outputs, maps[first_output:], strict=True)}
    carried = {x for x in outputs if loops[x].reduced}  # For these and all that follows, that was only the first step.
    for step in steps:
        carried.update(step.results if any(x in carried for x in step.operands) else ())

    results = []
    for output, init, indices in zip(outputs, operands[first_output:], maps[first_output:], strict=True):
        if output in carried:
            alike = {x: updates[x] for x in outputs if loops[x].reduced == loops[output].reduced}
            result = reduced(scope, output, alike, carried, loops[output])
        elif updates[output] in carried:
            raise UnsupportedError("a result depends on the partial results of a reduction")
        else:
            result = scope.tensors[updates[output]]
        results.append(_stored(scope, result, init, indices, loops[output]))
    return results


def _indices_of(mapping: ir.AffineMap) -> _Map:
    indices = [
        _Index(x.position) if isinstance(x, ir.AffineDimExpr) else _Index(None, x.value)
        for x in mapping.results
        if isinstance(x, ir.AffineDimExpr) or (isinstance(x, ir.AffineConstantExpr) and x.value >= 0)
    ]
    if len(indices) < len(mapping.results) or len(set(loops := _loops_of(indices))) < len(loops):
        raise UnsupportedError(
            f"the indexing map {mapping} is no projected permutation: each result must be a constant, "
            "or a dimension that it has only once"
        )
    return indices


def _loops_of(indices: _Map) -> list[int]:
    return [x.loop for x in indices if x.loop is not None]


def _places_of_loops(output_maps: Sequence[_Map], count: int) -> list[int]:
    """The axis of each loop in the body's values. In the order of the result, they can be a matmul's epilogue.

    Reduced loops must stay in their order, which decides ties.
    """
    kept = _loops_of(output_maps[0])
    if any(set(_loops_of(each)) != set(kept) for each in output_maps):
        return list(range(count))
    moved = dict(zip(kept, sorted(kept), strict=True))
    return [moved.get(loop, loop) for loop in range(count)]


def _loop_sizes(maps: Sequence[_Map], operands: Sequence[Tensor], count: int) -> list[Size]:
    """A static size goes before a dynamic one."""
    found: list[list[Size]] = [[] for _ in range(count)]
    for indices, operand in zip(maps, operands, strict=True):
        for index, size in zip(indices, operand.shape, strict=True):
            if index.loop is not None:
                found[index.loop].append(size)
    return [min(sizes, key=lambda size: not isinstance(size, int)) for sizes in found]


def _along_loops(scope: Scope, operand: Tensor, indices: _Map, sizes: Sequence[Size]) -> Tensor:
    """A view with an axis for each loop."""
    shape, strides, offset = [1] * len(sizes), [0] * len(sizes), 0
    for (loop, constant), size, stride in zip(indices, operand.shape, row_major_strides(operand.shape), strict=True):
        if loop is None:
            scope.require_at_most(constant + 1, size, f"the index {constant} is outside an axis of length {size}")
            offset += constant * stride
        else:
            scope.agree(sizes[loop], size)
            shape[loop], strides[loop] = sizes[loop], stride
    return Tensor(nodes.strided(operand.node, shape, strides, offset)) if operand.shape else operand


def _stored(scope: Scope, value: Tensor, init: Tensor, indices: _Map, loops: Loops) -> Tensor:
    """A constant index writes one slice, and leaves the others as they were."""
    lengths = [None if x.loop is None else loops.sizes[x.loop] for x in indices]
    spread = nodes.broadcast(value.node, [size if loop in loops.kept else 1 for loop, size in enumerate(loops.sizes)])
    in_order = nodes.permute(spread, [*loops.kept, *loops.reduced])
    part = Tensor(nodes.reshape(in_order, [1 if length is None else length for length in lengths]))
    axes = [Axis(index.constant, 1, length) for index, length in zip(indices, part.shape, strict=True)]
    return part if len(loops.kept) == len(indices) else written(scope.with_shape(init, lengths), part, axes)
