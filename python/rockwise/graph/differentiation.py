"""Reverse-mode differentiation: one walk, and the rules of the primitives. Every other op has its own `gradient`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size, divides, example
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node, reachable, traced_graph
from rockwise.graph.op import Kind, Op
from rockwise.graph.opaque import RESULT
from rockwise.graph.primitives import (
    ACCUMULATE,
    BITCAST,
    CAST,
    CONVERT,
    COPY,
    GATHER,
    MEMBER,
    OVERWRITE,
    PAD,
    SCATTER,
    VIEW,
    Bounds,
    Gathering,
)
from rockwise.graph.tensor import FUNCTIONS, Tensor
from rockwise.layout.strided import StridedMap, SubAxis, compose


class GradientOf(NamedTuple):
    """What a rule may give in place of an input's gradient: that of a node below the input."""

    node: Node
    grad: Tensor


class Composite(Op):
    """A function of several nodes, whose gradient has a better formula than the walk would find, or another convention.

    Its node only marks the function's result, which is its first input, and never reaches a kernel. The rule takes the
    gradient of the result, the result, the other inputs and then the options.
    """

    kind = Kind.POINTWISE

    def __init__(self, name: str, gradient: Callable[..., Sequence[Any]]) -> None:
        super().__init__(name)
        self._gradient = gradient

    def __call__(self, result: Tensor, inputs: Sequence[Node], *options: Any) -> Tensor:
        if not traced_graph().is_differentiated:
            return result
        return Tensor(nodes.add(self, [result.node, *inputs], result.shape, result.node.dtype, options))

    def is_rounded(self, inputs: Sequence[Node]) -> bool:
        return inputs[0].is_rounded

    def gradient(self, node: Node, grad: Tensor) -> Sequence[Any]:
        return None, *self._gradient(grad, *map(Tensor, (node, *node.inputs[1:])), *node.attrs)


def dependents(order: Iterable[Node], inputs: Collection[Node]) -> set[Node]:
    """The nodes through which a gradient can reach these inputs."""
    found = set(inputs)
    for node in order:
        is_a_call = node.kind is Kind.OPAQUE and node.op is not RESULT
        if (node.dtype.is_float or is_a_call) and node.op is not BITCAST and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def gradients(seeds: Sequence[tuple[Node, Node]], active: Container[Node], errors: list[str]) -> Mapping[Node, Node]:
    """The gradient of each `active` node that the outputs depend on, from pairs of an output and its gradient.

    It goes on past an op that has no gradient, and adds its message to the `errors`.
    """
    found: dict[Node, Any] = {}

    def accumulate(node: Node, grad: Node) -> None:
        grad = nodes.as_node(grad, node.dtype, node.shape)
        found[node] = (Tensor(found[node]) + Tensor(grad)).node if node in found else grad

    for output, seed in seeds:
        accumulate(output, seed)
    for node in reversed(reachable(output for output, _ in seeds)):
        if node not in found or node not in active or not node.inputs or not node.size:
            continue
        if node.op is MEMBER or node.op is RESULT:
            found.setdefault(node.inputs[0], {})[node.attrs] = Tensor(found[node])
            continue
        grad = found[node] if isinstance(found[node], dict) else Tensor(found[node])
        try:
            given = _RULES.get(node.op, node.op.gradient)(node, grad)
        except UnsupportedError as error:
            errors.append(str(error))
            continue
        for each, part in zip(node.inputs, given, strict=True):
            if each in active and part is not None:
                target, tensor = part if isinstance(part, GradientOf) else (each, part)
                accumulate(target, tensor.node)
    return found


def zeros_like(x: Tensor) -> Tensor:
    return Tensor(nodes.full(x.shape, 0, x.node.dtype))


def through_view(node: Node, grad: Tensor) -> Sequence[Any]:
    return [_onto(node.inputs[0], grad.node, node.attrs.sub_axes, node.attrs.offset)]


def _of_pad(node: Node, grad: Tensor) -> Sequence[Any]:
    source, mapping = node.inputs[0], node.attrs
    lows, weights = [x.span[0] for x in mapping.sub_axes], mapping.weights()
    valid = [SubAxis(x.span[1] - x.span[0], x.stride) for x in mapping.sub_axes]
    part = nodes.strided(grad.node, [x.size for x in valid], weights, _dot(lows, weights))
    offset = mapping.offset + _dot(lows, [x.stride for x in valid])
    around = nodes.add(PAD, [nodes.full(source.shape, 0, node.dtype), grad.node], node.shape, node.dtype, mapping)
    return _onto(source, part, valid, offset), Tensor(around) if mapping.is_masked else None


def _dot(first: Sequence[Size], second: Sequence[Size]) -> Size:
    return sum(x * y for x, y in zip(first, second, strict=True))


def _onto(source: Node, grad: Node, sub_axes: Sequence[SubAxis], offset: Size) -> Tensor:
    """Each element of the source gets the sum over the places that read it."""
    if not grad.size:
        return zeros_like(Tensor(source))
    grad = nodes.reshape(grad, [x.size for x in sub_axes])
    if repeated := [axis for axis, x in enumerate(sub_axes) if not x.stride]:
        grad, sub_axes = Tensor(grad).sum(repeated).node, [x for x in sub_axes if x.stride]
    # Now see it in the source's order: the greatest stride first, and none negative.
    pairs = sorted(
        zip(sub_axes, StridedMap((tuple(sub_axes),)).weights(), strict=True), key=lambda x: -abs(example(x[0].stride))
    )
    flipped = [(x, weight) for x, weight in pairs if x.stride < 0]
    steps = [-weight if x.stride < 0 else weight for x, weight in pairs]
    grad = nodes.strided(grad, [x.size for x, _ in pairs], steps, sum((x.size - 1) * weight for x, weight in flipped))
    offset += sum((x.size - 1) * x.stride for x, _ in flipped)
    ordered = [SubAxis(x.size, -x.stride if x.stride < 0 else x.stride) for x, _ in pairs]
    if any(x.stride < _extent(ordered[axis + 1 :]) for axis, x in enumerate(ordered)):  # Windows that overlap.
        places = nodes.strided(nodes.position([source.size]), grad.shape, [x.stride for x in ordered], offset)
        grad = _scattered(source, source.size, 0, *(nodes.reshape(x, [grad.size]) for x in (places, grad)))
    else:
        grad = _among_zeros(grad, ordered, offset, source.size)
    return Tensor(_as_one_view(nodes.reshape(grad, source.shape)))


def _extent(sub_axes: Sequence[SubAxis]) -> Size:
    return 1 + sum((x.size - 1) * x.stride for x in sub_axes)


def _among_zeros(values: Node, sub_axes: Sequence[SubAxis], offset: Size, length: Size) -> Node:
    """Its last axes become one of this length, along which they have these strides."""
    leading, start = values.shape[: len(values.shape) - len(sub_axes)], 0
    if sub_axes:
        (_, stride, _), *inner = sub_axes
        if not divides(stride, offset) and offset % stride + _extent(inner) <= stride:
            start = offset % stride
        values = _among_zeros(values, inner, start, stride)
    values = nodes.reshape(values, (*leading, math.prod(values.shape[len(leading) :])))
    if values.shape[-1] == length and offset == start:
        return values
    return nodes.place(values, [*[0] * len(leading), offset - start], nodes.full((*leading, length), 0, values.dtype))


def _as_one_view(node: Node) -> Node:
    """So that an epilogue can follow a matmul through two transposes that cancel."""
    source, views = nodes.under_views(node)
    if len(views) < 2 or len(mappings := compose((views[0].attrs,), *(x.attrs for x in views[1:]))) > 1:
        return node
    return nodes.add(VIEW, [source], node.shape, node.dtype, mappings[0])


def _scattered(source: Node, length: Size, axis: int, index: Node, values: Node) -> Node:
    """The sums are rounded only if the source of the elements was."""
    zeros = nodes.full(lookups.with_length(index.shape, axis, length), 0, nodes.under_views(source)[0].storage_dtype)
    return nodes.convert(lookups.accumulate(zeros, zeros, index, values, axis, Bounds.FILL), values.dtype)


def _of_gather(node: Node, grad: Tensor) -> Sequence[Any]:
    (source, index), axis = node.inputs, node.attrs.axis
    length = source.shape[axis]
    if index.shape[axis] != 1:
        return Tensor(_scattered(source, length, axis, index, grad.node)), None
    # One index for each line, as a loss has, needs no memory and no sort.
    places = Tensor(nodes.position(lookups.with_length([1] * len(source.shape), axis, length)))
    return FUNCTIONS["where"]((places == Tensor(index)) | (places - length == Tensor(index)), grad, 0), None


def _of_overwrite(node: Node, grad: Tensor) -> Sequence[Any]:
    write = node.inputs[1]
    if write.op is not SCATTER:
        return write.op.gradient(write, {})  # A called kernel, which raises.
    assert write.attrs.is_distinct  # It sets elements among zeros. The others take integers, or are made by planning.
    return grad, Tensor(lookups.gather(grad.node, write.inputs[1], Gathering(write.attrs.axis, Bounds.FILL)))


def _of_accumulation(node: Node, grad: Tensor) -> Sequence[Any]:
    seen = lookups.seen_by(node.attrs, grad.node)
    return grad, None, Tensor(lookups.gather(seen, node.inputs[1], Gathering(node.attrs.axis, Bounds.FILL)))


_RULES: dict[Op, Callable[[Node, Any], Sequence[Any]]] = {
    VIEW: through_view,
    PAD: _of_pad,
    **dict.fromkeys((CAST, CONVERT, COPY), lambda node, grad: [grad]),
    GATHER: _of_gather,
    ACCUMULATE: _of_accumulation,
    OVERWRITE: _of_overwrite,
    SCATTER: lambda node, grad: [None, None, grad],
}
