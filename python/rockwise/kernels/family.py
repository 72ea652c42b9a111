"""`Family`: what each kind of kernel implements, so that the partitioner, the tuner and the runtime need know none."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from rockwise.base.dtypes import DType
from rockwise.base.symbolic import Size
from rockwise.graph.graph import Node
from rockwise.graph.groups import Group
from rockwise.graph.nodes import Literal, under_views
from rockwise.graph.operands import strides_and_offset
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.runtime.kernel_call import ArrayView, KernelCall
from rockwise.runtime.memory import Device, Layout
from rockwise.runtime.simulation import Target


class Buffer(NamedTuple):
    """One of a group's arrays, or a view of it. It holds no slot, so equal layers have equal buffers."""

    array: int  # Its number within the group.
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: DType
    device: Device
    is_aligned: bool  # Whether the whole array starts on 16 bytes.
    offset: Size = 0  # In elements.

    @property
    def layout(self) -> Layout:
        return Layout((), (), self.dtype, self.device).view(self.shape, self.strides)

    @property
    def view(self) -> ArrayView:
        return ArrayView(self.array, self.layout, self.offset * self.dtype.bytes)

    @property
    def to_offsets(self) -> StridedMap:
        return StridedMap.flat(map(SubAxis, self.shape, self.strides))


class Arguments(Protocol):
    """Gives a group its arrays and its scalars."""

    def buffer(self, node: Node) -> Buffer:
        """The memory of a stored node."""

    def result(self, call: Node, position: int) -> Buffer: ...

    def scalar(self, literal: Literal, dtype: DType) -> Size:
        """An integer, or the bits of a float."""


def operand_buffer(arguments: Arguments, node: Node) -> Buffer:
    """For a strided view of a stored node."""
    found = strides_and_offset(node)
    assert found is not None
    return arguments.buffer(under_views(node)[0])._replace(shape=node.shape, strides=found[0], offset=found[1])


class Filling(NamedTuple):
    """The random values that suit an array. Floats are normal, and integers uniform."""

    mean: float = 0.0
    deviation: float = 1.0
    integers: range = range(-128, 128)


class Trial(NamedTuple):
    """A problem as the tuner runs it, which no random data can make fail."""

    problem: Any
    fillings: Mapping[int, Filling]  # For the arrays that need other values than the usual ones.
    originals: Mapping[int, int] | None = None  # The addresses of a caller's arrays, to copy in place of random data.


class Family(ABC):
    """A problem is all that a kernel and its arguments depend on. Its sizes may be symbolic.

    Then `default_config` and `call` run once for each class of sizes, which is what their comparisons tell apart.
    """

    name: str

    @abstractmethod
    def accepts(self, group: Group) -> bool: ...

    @abstractmethod
    def problem(self, group: Group, arguments: Arguments) -> Hashable: ...

    def default_config(self, problem: Any, target: Target) -> Any:
        return None

    def configs(self, problem: Any, target: Target) -> Iterable[Any]:
        """For fixed sizes: the default, and then the others that are worth timing, the most promising first."""
        return [self.default_config(problem, target)]

    def cost(self, problem: Any, config: Any, target: Target) -> float | None:
        """Estimated seconds, if the family has a model."""
        return None

    def operations(self, problem: Any) -> Size:
        """How many its products take, where a multiply-add is two. Profiles show it."""
        return 0

    def fields(self, config: Any) -> dict[str, Any]:
        """What tells a config from the problem's others, as JSON values. The tuning store keeps these."""
        return {name: list(x) if isinstance(x, tuple) else x for name, x in dataclasses.asdict(config).items()}

    def trial(self, problem: Any) -> Trial | None:
        """None if the problem cannot be tuned."""
        return None

    @abstractmethod
    def call(self, problem: Any, config: Any, target: Target) -> KernelCall:
        """Its kernel takes sizes as arguments, and is shared by all problems that differ only in those."""


class OpaqueProblem(NamedTuple):
    """That of a call of a whole kernel."""

    buffers: tuple[Buffer, ...]  # Its inputs, and then its results.
    options: Any
    scalars: tuple[Size, ...]


class OpaqueFamily(Family):
    ops: tuple[Any, ...]

    def accepts(self, group: Group) -> bool:
        return group.anchor is not None and group.anchor.op in self.ops

    def problem(self, group: Group, arguments: Arguments) -> OpaqueProblem:
        call = group.anchor
        assert call is not None
        inputs = [operand_buffer(arguments, each) for each in call.inputs]
        results = [arguments.result(call, position) for position in range(len(call.attrs.results))]
        scalars = tuple(arguments.scalar(*each) for each in call.attrs.scalars)
        return OpaqueProblem((*inputs, *results), call.attrs.options, scalars)
