"""Imports every op of `linalg` that has indexing maps and a body. A named op is read as the generic that it means."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import linalg

from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import body_of, children
from rockwise.linalg.bodies import Loops, compute_body, loop_index
from rockwise.linalg.indexing_maps import Access, Index, along_loops, indices_of, loops_of
from rockwise.linalg.reductions import reduced
from rockwise.linalg.scope import Scope
from rockwise.linalg.slices import Axis, written

_Map = Sequence[Index]


def is_structured(op: ir.Operation) -> bool:
    return op.name.startswith("linalg.") and linalg.get_indexing_maps(op) is not None


def import_structured(scope: Scope, op: ir.Operation) -> list[Tensor]:
    affine_maps = [each.value for each in linalg.get_indexing_maps(op)]
    operands, first_output = [scope.tensors[x] for x in op.operands], len(op.operands) - len(op.results)
    maps = list(map(indices_of, affine_maps))
    for mapping, indices in zip(affine_maps[first_output:], maps[first_output:], strict=True):
        _check_output_map(mapping, indices)
    places = _places_of_loops(maps[first_output:], affine_maps[0].n_dims)
    maps = [[Index({places[loop]: x for loop, x in steps.items()}, start) for steps, start in each] for each in maps]
    sizes = _loop_sizes(maps, operands, len(places))

    body = body_of(op)
    *steps, terminator = children(body)
    for argument, value, operand, indices in zip(body.arguments, op.operands, operands, maps, strict=True):
        _require_within(scope, operand, indices, sizes)
        scope.tensors[argument] = along_loops(operand, indices, sizes)
        scope.accesses[argument] = Access(operand, indices, value)
    compute_body(scope, steps, lambda loop: loop_index(sizes, places[loop]))

    outputs = list(body.arguments)[first_output:]
    updates = dict(zip(outputs, terminator.operands, strict=True))
    loops = {x: Loops(sizes, loops_of(indices)) for x, indices in zip(outputs, maps[first_output:], strict=True)}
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


def _check_output_map(mapping: ir.AffineMap, indices: _Map) -> None:
    if any(x.steps and x.loop is None for x in indices) or len(set(loops := loops_of(indices))) < len(loops):
        raise UnsupportedError(
            f"the indexing map {mapping} of an output is no projected permutation: each result must be a constant, "
            "or a dimension that it has only once"
        )


def _places_of_loops(output_maps: Sequence[_Map], count: int) -> list[int]:
    """The axis of each loop in the body's values. In the order of the result, they can be a matmul's epilogue.

    Reduced loops must stay in their order, which decides ties.
    """
    kept = loops_of(output_maps[0])
    if any(set(loops_of(each)) != set(kept) for each in output_maps):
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


def _require_within(scope: Scope, operand: Tensor, indices: _Map, sizes: Sequence[Size]) -> None:
    for index, size in zip(indices, operand.shape, strict=True):
        if index.loop is not None:
            scope.agree(sizes[index.loop], size)
        elif not any(isinstance(sizes[loop], int) and not sizes[loop] for loop in index.steps):
            reaches = [(step > 0, step * (sizes[loop] - 1)) for loop, step in index.steps.items()]
            low, high = (index.constant + sum(x for rises, x in reaches if rises == way) for way in (False, True))
            scope.require_at_most(0, low, f"the index {low} is outside an axis of length {size}")
            scope.require_at_most(high + 1, size, f"the index {high} is outside an axis of length {size}")


def _stored(scope: Scope, value: Tensor, init: Tensor, indices: _Map, loops: Loops) -> Tensor:
    """A constant index writes one slice, and leaves the others as they were."""
    lengths = [None if x.loop is None else loops.sizes[x.loop] for x in indices]
    spread = nodes.broadcast(value.node, [size if loop in loops.kept else 1 for loop, size in enumerate(loops.sizes)])
    in_order = nodes.permute(spread, [*loops.kept, *loops.reduced])
    part = Tensor(nodes.reshape(in_order, [1 if length is None else length for length in lengths]))
    axes = [Axis(index.constant, 1, length) for index, length in zip(indices, part.shape, strict=True)]
    return part if len(loops.kept) == len(indices) else written(scope.with_shape(init, lengths), part, axes)
