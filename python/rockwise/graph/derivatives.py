"""Splits a differentiated graph into a forward graph, what that saves, and a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any

from rockwise.base.errors import UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.differentiation import Composite, dependents, gradients, through_view
from rockwise.graph.graph import Graph, Node, reachable, users_of
from rockwise.graph.op import Kind
from rockwise.graph.opaque import RESULT, Call
from rockwise.graph.operands import as_operand, strides_and_offset
from rockwise.graph.primitives import ACCUMULATE, COPY, INPUT, MEMBER, OVERWRITE, SCALAR, PartialUpdate
from rockwise.graph.scalars import Scalar
from rockwise.graph.tensor import Tensor
from rockwise.runtime.memory import row_major_strides


class Derivative:
    """Of a traced graph, for the arguments at the positions in `wanted`.

    An update of an argument that carries a gradient becomes one more output, which the caller must copy there.
    `assigned` has the positions of those arguments.
    """

    def __init__(self, traced: Graph, wanted: Collection[int]) -> None:
        live = traced.live_nodes()
        active = dependents(live, [x for x in live if x.op is INPUT and x.attrs.position in wanted])
        if not active.isdisjoint(traced.unrecorded):
            raise UnsupportedError(
                "a fused function cannot turn gradients off for a tensor that requires them; "
                "pass that tensor's .detach() as another argument"
            )
        assigned = {x: value for x, value in traced.updates.items() if x in active or value in active}
        self.assigned, self._wanted = [x.attrs.position for x in assigned], wanted
        # A result over an empty axis is a constant, which no longer shows what it came from.
        self._has_empty_arrays = not all(x.size for x in traced.all_nodes())
        self._arguments = {x.attrs.position: x for x in traced.all_nodes() if x.op is INPUT}
        self._marked, new = _rewritten(traced, lambda node, copy: _as_value(copy) if node in active else copy)
        self._marked.outputs += [new[value] for value in assigned.values()]
        # An update that changes nothing stays, so that the program checks that the argument overlaps no other.
        self._marked.updates |= {new[x]: new[x] for x in assigned}
        live = self._marked.live_nodes()
        self._inputs = {x.attrs.position: x for x in live if x.op is INPUT}
        self._active = dependents(live, [x for position, x in self._inputs.items() if position in wanted])
        self.is_differentiable = [
            x.dtype.is_float and (x in self._active or self._has_empty_arrays) for x in self._marked.outputs
        ]
        self.graph, self._unmarked = _rewritten(self._marked, _unmarked)
        with self.graph.being_traced():
            self.graph.outputs = list(map(as_operand, self.graph.outputs))

    def walk(self, given: Sequence[bool], errors: list[str]) -> tuple[list[Node], list[Node | None]]:
        """Adds to `graph` a stand-in for the gradient of each output that is `given`, and the wanted gradients."""
        with self._marked.being_traced():
            seeds = [
                (x, nodes.argument(-1 - place, x.shape, x.dtype, None))
                for place, (x, is_given) in enumerate(zip(self._marked.outputs, given, strict=True))
                if is_given
            ]
            found = gradients(seeds, self._active, errors)
            results = [found.get(self._inputs.get(position)) for position in self._wanted]  # type: ignore[arg-type]
            if self._has_empty_arrays:
                arguments = map(self._arguments.__getitem__, self._wanted)
                results = [x or nodes.full(y.shape, 0, y.dtype) for x, y in zip(results, arguments, strict=True)]
        with self.graph.being_traced():
            new = dict(self._unmarked)
            for node in reachable([*(seed for _, seed in seeds), *filter(None, results)], self._unmarked):
                new[node] = new.get(node) or _copy(node, new, node.attrs)
        return [new[seed] for _, seed in seeds], [x and new[x] for x in results]

    def backward(
        self, grads: Sequence[Tensor | None], known: Mapping[Node, Node], numbers: Mapping[int, Any] | None = None
    ) -> list[Tensor | None]:
        """The wanted gradients, in the graph being traced. That has the `known` nodes of `graph`, and computes the
        others again. `numbers` replace the run-time scalars, by their slots."""
        errors: list[str] = []
        seeds, results = self.walk([x is not None for x in grads], errors)
        if errors:
            raise UnsupportedError(errors[0])
        given = [
            nodes.convert(x.node, y.dtype) for x, y in zip((x for x in grads if x is not None), seeds, strict=True)
        ]
        new = {**known, **dict(zip(seeds, given, strict=True))}
        order = reachable(filter(None, results), new)
        # What is computed again comes just before its first use, so that it is not held for long.
        on_the_way = set(seeds)
        for node in order:
            on_the_way |= set() if on_the_way.isdisjoint(node.inputs) else {node}
        for node in sorted(order, key=lambda node: node not in on_the_way):
            for each in reachable([node], new):
                new[each] = new.get(each) or _copy(each, new, _with_numbers(each, numbers))
        return [None if x is None else Tensor(new[x]) for x in results]


def gradients_of_call(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
    results: Sequence[Tensor] = (),
) -> list[Tensor]:
    """For a function of traced tensors, within the graph being traced. It uses the call's `results`, if it has them."""
    given = {place: x.node for place, x in enumerate(arguments) if isinstance(x, Tensor)}
    with (graph := Graph(is_differentiated=True)).being_traced():
        stand_ins = {place: Tensor(nodes.argument(place, x.shape, x.dtype, _strides(x))) for place, x in given.items()}
        returned = function(*[stand_ins.get(place, x) for place, x in enumerate(arguments)])
        graph.outputs = [x.node for x in (returned if isinstance(returned, tuple) else [returned])]
    derivative = Derivative(graph, places := [place for place, is_wanted in enumerate(wanted) if is_wanted])
    known = {x: given[x.attrs.position] for x in derivative.graph.live_nodes() if x.op is INPUT}
    for output, result in zip(derivative.graph.outputs, results, strict=False):
        known |= _seen_through_views(output, result.node)
    found = zip(derivative.backward(grads, known), map(given.__getitem__, places), strict=True)
    return [Tensor(nodes.full(x.shape, 0, x.dtype)) if grad is None else grad for grad, x in found]


def _seen_through_views(output: Node, result: Node) -> dict[Node, Node]:
    """The output may be a reshape or a permutation of what the backward pass reads."""
    source, views = nodes.under_views(output)
    if source.op is INPUT or not all(x.attrs.is_permutation_of(source.size) for x in views):
        return {output: result}
    for view in views:
        result = through_view(view, Tensor(result))[0].node  # The gradient of a permutation is its inverse.
    return {source: result}


def _strides(node: Node) -> tuple[Any, ...]:
    """So that a matmul merges the axes that it would for the node itself."""
    return (strides_and_offset(node) or [row_major_strides(node.shape)])[0]


class SplitDerivative(Derivative):
    """The forward pass saves matmuls, reductions and whole kernels' results. Pointwise work is done again.

    `forward` has the outputs of `graph`, and then some more. `saved` has places among its inputs and then its outputs.
    """

    def __init__(self, traced: Graph, wanted: Collection[int], input_count: int) -> None:
        super().__init__(traced, wanted)
        graph, forward = self.graph, self.graph.live_nodes()
        # These cost nothing to save. An argument that is updated has to be copied first.
        places = {nodes.under_reshapes(x): input_count + place for place, x in enumerate(graph.outputs)}
        places |= {x: x.attrs.position for x in forward if x.op is INPUT and x not in graph.updates}
        places = {x: place for x, place in places.items() if x.inputs or x.op is INPUT}
        roots = list(filter(None, self.walk(self.is_differentiable, [])[1]))
        self._saved = _choose_saved(roots, set(forward), places)
        self.slots = sorted({x.number._slot for node in reachable(roots, self._saved) for x in _scalars_of(node)})
        extra = [x for x in self._saved if x not in places]
        places |= {x: input_count + len(graph.outputs) + place for place, x in enumerate(extra)}
        self.saved, self.forward = [places[x] for x in self._saved], _with_outputs(graph, extra, users_of(forward))

    def __call__(self, *arguments: Any) -> list[Any]:
        """The backward pass, from the outputs' gradients, what was saved, and the values of the `slots`.

        In place of a gradient that is an output's unchanged, it gives the place of that.
        """
        count = len(self.is_differentiable)
        grads, saved, numbers = arguments[:count], arguments[count:], arguments[count + len(self.saved) :]
        known = {
            x: nodes.convert(nodes.reshape(y.node, x.shape), x.dtype) for x, y in zip(self._saved, saved, strict=False)
        }
        places = {grad.node: place for place, grad in enumerate(grads) if grad is not None}
        found = self.backward(grads, known, dict(zip(self.slots, numbers, strict=True)))
        return [None if x is None else places.get(x.node, x) for x in found]


def _choose_saved(roots: Sequence[Node], forward: Container[Node], free: Container[Node]) -> list[Node]:
    def must_be_saved(node: Node) -> bool:
        if node.op is MEMBER or node.op is RESULT:
            return node.inputs[0] in forward
        return node in forward and (node.op in (INPUT, OVERWRITE, ACCUMULATE) or node.kind is Kind.CONTRACTION)

    saved = {x for x in reachable(roots) if x in free or must_be_saved(x)}
    order = reachable(roots, saved)
    readers: dict[Node, set[Node | None]] = {nodes.under_reshapes(x): {None} for x in roots}
    for node in (x for x in order if x not in saved and nodes.under_reshapes(x) is x):
        for each in node.inputs:
            readers.setdefault(nodes.under_reshapes(each), set()).add(node)
    # Save a later value if that takes no more memory, such as a matmul's rounded result in place of its accumulator.
    for node in (x for x in order if x in forward and x.kind is Kind.POINTWISE and x not in saved and x.op is not COPY):
        sources = set(map(nodes.under_reshapes, node.inputs))
        spared = [x for x in sources if x in saved and x not in free and readers[x] == {node}]
        if spared and sum(map(_bytes_of, spared)) >= _bytes_of(node):
            saved.add(node)
    return [x for x in reachable(roots, saved) if x in saved]


def _bytes_of(node: Node) -> int:
    return node.size * node.storage_dtype.bytes


def _with_outputs(graph: Graph, extra: Sequence[Node], users: Mapping[Node, Sequence[Node]]) -> Graph:
    """Each is written as soon as it is known, with no rounding, so that the backward pass sees the same values."""
    after: dict[Node, list[Node]] = {}
    for node in extra:
        after.setdefault(node.inputs[0] if node.op in (MEMBER, RESULT) else node, []).append(node)
    outputs: dict[Node, Node] = {}

    def add_outputs(node: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        for each in after.get(node, ()):
            # A DTensor can keep its shards in the function's own shape, but perhaps not with those axes merged.
            shape = next((x.shape for x in users.get(each, ()) if nodes.under_reshapes(x) is each), each.shape)
            value = copy if each is node else _copy(each, {node: copy}, each.attrs)
            outputs[each] = nodes.reshape(nodes.convert(value, each.storage_dtype), shape)
        return copy

    forward = graph.rewritten(add_outputs)
    forward.outputs += [outputs[node] for node in extra]
    return forward


def _rewritten(graph: Graph, replace: Callable[[Node, Node], Node]) -> tuple[Graph, dict[Node, Node]]:
    """With what has replaced each node. It is no function of the user's any more, so autocast leaves it alone."""
    new: dict[Node, Node] = {}
    result = graph.rewritten(lambda node, copy, _: new.setdefault(node, replace(node, copy)))
    result.array_type = None
    return result, new


def _as_value(node: Node) -> Node:
    return node.op.as_value(node) if isinstance(node.op, PartialUpdate) else node


def _unmarked(node: Node, copy: Node) -> Node:
    return copy.inputs[0] if isinstance(node.op, Composite) else copy


def _copy(node: Node, new: Mapping[Node, Node], attrs: Any) -> Node:
    copy = nodes.add(node.op, [new[each] for each in node.inputs], node.shape, node.dtype, attrs)
    copy.strides = copy.strides or node.strides
    return copy


def _scalars_of(node: Node) -> list[nodes.Literal]:
    literals = (
        [x for x, _ in node.attrs.scalars] if isinstance(node.attrs, Call) else [node.attrs] * (node.op is SCALAR)
    )
    return [x for x in literals if type(x.number) is Scalar]


def _with_numbers(node: Node, numbers: Mapping[int, Any] | None) -> Any:
    if numbers is None or not (literals := _scalars_of(node)):
        return node.attrs
    new = {x: nodes.Literal.of(numbers[x.number._slot]) for x in literals}
    if node.op is SCALAR:
        return new[node.attrs]
    return node.attrs._replace(scalars=tuple((new.get(x, x), dtype) for x, dtype in node.attrs.scalars))
