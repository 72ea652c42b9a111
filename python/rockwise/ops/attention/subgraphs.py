"""Attention's score and mask functions, as steps that a kernel computes on each tile of scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size, Symbolic, is_always_one
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node, traced_graph, working_dtype
from rockwise.graph.op import Op
from rockwise.graph.primitives import CONVERT, GATHER, POSITION, SCALAR, VIEW, Bounds, Gathering, Source
from rockwise.graph.tensor import Tensor
from rockwise.graph.vectorization import is_elementwise
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.ops.pointwise import ADD, MULTIPLY, where
from rockwise.runtime.memory import row_major_strides

BATCH, HEAD, QUERY, KEY = range(4)
SCORE, SCORE_GRADIENT = Source("score"), Source("score_gradient")
COORDINATE = Source("coordinate")  # Along the axis that is its attributes.
NUMBER = Source("number")  # Its attributes are the name of a scalar of the call.
ARRAY = Source("array")  # It reads a `Captured`.
TABLE = Source("table")  # The same, but with one more axis, along which its input is the index.
PACKED_MASK = Source("packed_mask")  # It reads a `Captured` that has a word of bits for each run of keys.
_MOST_STEPS = 256
_MOST_STEPS_OF_A_MASK = 48  # A longer one is stored.


class Captured(NamedTuple):
    """An input of the call. It has length 1 along those of the scores' four axes on which it does not depend."""

    name: str
    dtype: DType
    varies: tuple[bool, ...]
    bounds: Bounds | None = None  # Of a table.

    @property
    def is_dense(self) -> bool:
        return self.varies[QUERY] and self.varies[KEY]


class Step(NamedTuple):
    op: Op
    dtype: DType
    inputs: tuple[int, ...] = ()  # Earlier steps.
    attrs: Any = None


class Subgraph(NamedTuple):
    """It holds no sizes and no numbers, so it is part of a kernel's key. Each result is a step's number, or None."""

    steps: tuple[Step, ...] = ()
    score: int | None = None  # From the scaled score, the one that the softmax takes.
    keep: int | None = None  # Whether the query sees the key.
    gradient: int | None = None  # From that of `score`, that of the scaled score.

    def needed_for(self, *results: int | None) -> list[Step]:
        return [self.steps[number] for number in self._numbers_for(*results)]

    def with_keep(self, keep: Step) -> Subgraph:
        """For a step with no inputs. Those that only the old function needed are dropped."""
        new = {old: number for number, old in enumerate(self._numbers_for(self.score, self.gradient))}
        steps = [(x := self.steps[old])._replace(inputs=tuple(new[y] for y in x.inputs)) for old in new]
        score, gradient = (None if old is None else new[old] for old in (self.score, self.gradient))
        return Subgraph((*steps, keep), score, len(steps), gradient)

    def _numbers_for(self, *results: int | None) -> list[int]:
        needed = {number for number in results if number is not None}
        for number in reversed(range(len(self.steps))):
            needed.update(self.steps[number].inputs if number in needed else ())
        return sorted(needed)

    @property
    def captured(self) -> list[Captured]:
        return _captured_by(self.steps)

    @property
    def reads_along_keys(self) -> bool:
        """Whether it loads something for each key, whose addresses and values take registers."""
        return any(x.varies[KEY] or x.bounds for x in self.captured)

    def varies_along(self, axis: int) -> bool:
        return self.counts_along(axis) or any(x.varies[axis] for x in self.captured)

    def counts_along(self, axis: int) -> bool:
        return any(step.op is COORDINATE and step.attrs == axis for step in self.steps)


NO_FUNCTIONS = Subgraph()


def _captured_by(steps: Sequence[Step]) -> list[Captured]:
    return list(dict.fromkeys(step.attrs for step in steps if step.op is ARRAY or step.op is TABLE))


class _Seen(NamedTuple):
    """A node, with its row-major position as a linear function of a score's coordinates."""

    node: Node
    strides: tuple[Size, ...]
    offset: Size = 0

    @property
    def is_dense(self) -> bool:
        return not (is_always_zero(self.strides[QUERY]) or is_always_zero(self.strides[KEY]))


def is_always_zero(size: Size) -> bool:
    """It leaves no guard."""
    return type(size) is not Symbolic and size == 0


class _TooLongError(UnsupportedError):
    pass


class Extraction:
    """Follows nodes down from the scores' shape. What it cannot compute in a kernel becomes one of the `arrays`."""

    def __init__(self, shape: Sequence[Size], prefix: str = "") -> None:
        """The names of its arrays and scalars start with the prefix."""
        self._shape, self._prefix, self._numbers_of_steps = tuple(shape), prefix, dict[Step, int]()
        self.arrays: dict[str, Node] = {}
        self.scalars: dict[str, tuple[nodes.Literal, DType]] = {}

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._numbers_of_steps)

    def step(self, op: Op, dtype: DType, *inputs: int, attrs: Any = None) -> int:
        return self._numbers_of_steps.setdefault(Step(op, dtype, inputs, attrs), len(self._numbers_of_steps))

    def add_function(self, result: Node, body: Container[Node]) -> int:
        """The kernel computes the nodes of the `body`."""
        return self._visit(self._whole(result), lambda x: x in body or (x.size == 1 and x.op is not GATHER), {})

    def add_mask(self, mask: Node) -> int:
        """A mask that is computed stays a function, unless reading it from memory costs less."""
        trial, seen = Extraction(self._shape), self._whole(mask)
        if is_always_one(self._shape[KEY]):  # The first step of a growing cache shares the kernel of the later ones.
            captured = self._captured(seen._replace(node=nodes.cast(mask, mask.dtype)), [], None)
            return self.step(ARRAY, mask.dtype, attrs=captured._replace(varies=(*captured.varies[:KEY], True)))
        try:
            trial._visit(seen, _is_part_of_a_mask, {})
        except _TooLongError:
            return self._array(seen)
        dense_bytes = sum(x.dtype.bytes for x in _captured_by(trial.steps) if x.is_dense)
        while seen.node.op is VIEW and (below := self._through(seen, seen.node.attrs, seen.node.inputs[0])):
            seen = below
        is_cheap = len(trial.steps) <= _MOST_STEPS_OF_A_MASK and dense_bytes <= mask.dtype.bytes
        return self._visit(seen, _is_part_of_a_mask, {}) if seen.is_dense and is_cheap else self._array(seen)

    def _whole(self, node: Node) -> _Seen:
        strides = zip(node.shape, row_major_strides(node.shape), strict=True)
        return _Seen(node, tuple(0 if is_always_one(size) else stride for size, stride in strides))

    def _visit(self, seen: _Seen, is_computed: Callable[[Node], bool], known: dict[_Seen, int]) -> int:
        if seen not in known:
            if len(known) > _MOST_STEPS:
                raise _TooLongError(f"a score or mask function may have up to about {_MOST_STEPS} operations")
            known[seen] = -1  # It counts while its inputs are visited, which bounds the recursion.
            known[seen] = self._computed(seen, is_computed, known)
        return known[seen]

    def _computed(self, seen: _Seen, is_computed: Callable[[Node], bool], known: dict[_Seen, int]) -> int:
        node = seen.node
        if node.op is SCORE or node.op is SCORE_GRADIENT:
            return self.step(node.op, node.dtype)
        if node.op is SCALAR and not node.inputs:
            return self._number(node.attrs, node.dtype)
        if node.op is POSITION:
            return self._position(seen)
        if node in traced_graph().unrecorded:  # The check for gradients that were turned off has to find it.
            return self._array(seen)
        if node.op is VIEW and (below := self._through(seen, node.attrs, node.inputs[0])):
            return self._visit(below, is_computed, known)
        if is_elementwise(node) and is_computed(node):
            inputs = [self._visit(seen._replace(node=x), is_computed, known) for x in node.inputs]
            return self.step(node.op, node.dtype, *inputs, attrs=node.attrs)
        if node.op is GATHER and seen.is_dense and is_computed(node) and (table := self._table(seen)):
            index = self._visit(seen._replace(node=node.inputs[1]), is_computed, known)
            return self.step(TABLE, node.dtype, index, attrs=table)
        return self._array(seen._replace(node=nodes.convert(node, node.storage_dtype)), node.dtype)

    def _through(self, seen: _Seen, mapping: StridedMap, below: Node) -> _Seen | None:
        """None if the position is then no longer linear."""
        axes = StridedMap.of(([x] for x in map(SubAxis, self._shape, seen.strides)), seen.offset)
        whole, *rest = compose((axes,), mapping)
        if rest or any(len(sub_axes) > 1 for sub_axes in whole.axes):
            return None
        return _Seen(below, tuple(x[0].stride if x else 0 for x in whole.axes), whole.offset)

    def _number(self, literal: nodes.Literal, dtype: DType) -> int:
        scalar = literal, working_dtype(dtype) if dtype.is_float else dtypes.i64
        name = next(
            (name for name, x in self.scalars.items() if x == scalar), f"{self._prefix}number{len(self.scalars)}"
        )
        self.scalars[name] = scalar
        return self.step(NUMBER, dtype, attrs=name)

    def _position(self, seen: _Seen) -> int:
        dtype, terms = seen.node.dtype, []
        for axis, stride in enumerate(seen.strides):
            if not is_always_zero(stride):
                term = self.step(COORDINATE, dtype, attrs=axis)
                if not is_always_one(stride):
                    term = self.step(MULTIPLY, dtype, term, self._number(nodes.Literal.of(stride), dtype))
                terms.append(term)
        total = (
            terms.pop() if terms and is_always_zero(seen.offset) else self._number(nodes.Literal.of(seen.offset), dtype)
        )
        for term in terms:
            total = self.step(ADD, dtype, total, term)
        return total

    def _array(self, seen: _Seen, dtype: DType | None = None) -> int:
        captured = self._captured(seen, [], None)
        step = self.step(ARRAY, captured.dtype, attrs=captured)
        return step if dtype in (None, captured.dtype) else self.step(CONVERT, dtype, step)

    def _table(self, seen: _Seen) -> Captured | None:
        source, (axis, bounds) = seen.node.inputs[0], seen.node.attrs
        starts = StridedMap.flat(map(SubAxis, seen.node.shape, lookups.strides_across(source.shape, axis)))
        if (start := self._through(seen, starts, source)) is None:
            return None
        return self._captured(start, [SubAxis(source.shape[axis], row_major_strides(source.shape)[axis])], bounds)

    def _captured(self, seen: _Seen, more: list[SubAxis], bounds: Bounds | None) -> Captured:
        shape = [1 if is_always_zero(stride) else size for size, stride in zip(self._shape, seen.strides, strict=True)]
        view = nodes.strided(
            seen.node, [*shape, *(x.size for x in more)], [*seen.strides, *(x.stride for x in more)], seen.offset
        )
        if more:  # Below the views that only repeat it, the table may turn out to be the same along further axes.
            views = nodes.under_views(view)[1]
            axes = StridedMap.of([x] for x in map(SubAxis, view.shape, row_major_strides(view.shape)))
            top = compose((axes,), *(x.attrs for x in views))[0]
            shape = [
                1 if all(is_always_zero(x.stride) for x in axis) else size
                for size, axis in zip(shape, top.axes, strict=False)
            ]
            view = nodes.strided(view, [*shape, more[0].size], row_major_strides(view.shape))
        name = next((name for name, x in self.arrays.items() if x is view), f"{self._prefix}array{len(self.arrays)}")
        self.arrays[name] = view
        return Captured(name, view.dtype, tuple(not is_always_one(size) for size in shape), bounds)


def _is_part_of_a_mask(node: Node) -> bool:
    return node.op is not GATHER


def as_nodes(
    subgraph: Subgraph,
    score: Node,
    arrays: Mapping[str, Node],
    scalars: Mapping[str, tuple[nodes.Literal, DType]],
    visible: Tensor | None = None,
) -> list[Node | None]:
    """The subgraph's score and keep, as nodes of the graph that is being traced.

    Floats are read only where they are `visible`, so that a NaN at a hidden score does not reach their gradients.
    """
    made: list[Node] = []
    for op, dtype, numbers, attrs in subgraph.steps:
        inputs = [made[number] for number in numbers]
        if op is SCORE or op is SCORE_GRADIENT:  # What follows from the gradient is never used.
            made.append(score)
        elif op is COORDINATE:
            made.append(nodes.convert(nodes.position(lookups.with_length([1] * 4, attrs, score.shape[attrs])), dtype))
        elif op is NUMBER:
            made.append(nodes.add(SCALAR, [], (), dtype, scalars[attrs][0]))
        elif op is ARRAY or op is TABLE:
            read = _looked_up(arrays[attrs.name], *inputs) if inputs else arrays[attrs.name]
            made.append(where(visible, read, 0).node if visible is not None and dtype.is_float else read)
        else:
            shape = nodes.common_shape(inputs)
            made.append(nodes.add(op, [nodes.broadcast(x, shape) for x in inputs], shape, dtype, attrs))
    return [None if number is None else made[number] for number in (subgraph.score, subgraph.keep)]


def _looked_up(table: Node, index: Node) -> Node:
    *shape, length = table.shape
    place = Tensor(nodes.convert(index, dtypes.i64))
    place = where(place < 0, place + length, place)
    flat = where((place >= 0) & (place < length), Tensor(nodes.position(shape)) * length + place, table.size)
    line = nodes.reshape(flat.node, [math.prod(flat.shape)])
    return nodes.reshape(
        lookups.gather(nodes.reshape(table, [table.size]), line, Gathering(0, Bounds.FILL)), flat.shape
    )
