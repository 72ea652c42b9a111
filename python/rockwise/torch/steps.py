"""A part of an FX graph as plain data, and as a fused function. The parts of equal layers are then one function."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import rockwise as rw
from rockwise.api.arguments import map_nested
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.torch.casts import cast
from rockwise.torch.examples import memory_order, tensors_in, value_of
from rockwise.torch.lowerings import LOWERINGS
from rockwise.torch.precision import may_use_tf32
from rockwise.torch.promotion import converted, operand_dtype


@dataclass(frozen=True)
class _Reference:
    position: int
    dtype: Any  # To convert it to, or None.

    def among(self, values: Sequence[Any], device: Any) -> Any:
        return converted(values[self.position], self.dtype, device)


@dataclass(frozen=True)
class Step:
    target: Any
    arguments: list[Any]
    keywords: dict[str, Any]
    dtypes: Any  # Nested as the result is.
    device: Any

    @staticmethod
    def of(node: Any, positions: dict[Any, int]) -> Step:
        def plain(place: int | str, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [plain(place, each) for each in value]
            dtype = operand_dtype(node, place, value)
            is_node = isinstance(value, torch.fx.Node)
            return _Reference(positions[value], dtype) if is_node else converted(value, dtype, None)

        keywords = {name: plain(name, value) for name, value in node.kwargs.items()}
        if may_use_tf32(node):
            keywords["precision"] = "tf32"
        dtypes = map_nested(value_of(node), lambda x: getattr(x, "dtype", None))
        device = next((x.device for x in tensors_in(value_of(node))), None)
        return Step(node.target, [plain(*pair) for pair in enumerate(node.args)], keywords, dtypes, device)

    def run(self, values: Sequence[Any]) -> Any:
        arguments, keywords = map_nested(
            (self.arguments, self.keywords), lambda x: x.among(values, self.device) if isinstance(x, _Reference) else x
        )
        if self.target is operator.getitem:
            return arguments[0][arguments[1]]
        result = LOWERINGS[self.target].function(*arguments, **keywords)
        if isinstance(result, Tensor):
            return cast(result, self.dtypes, self.device)
        return [cast(each, dtype, self.device) for each, dtype in zip(result, self.dtypes, strict=True)]


_FUSED = weakref.WeakValueDictionary[str, Any]()


class FusedPart:
    """Computes `outputs` from `inputs`, which are tensors, tensors of one number on the host, or sizes."""

    def __init__(self, inputs: Sequence[Any], body: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.__name__ = self.__qualname__ = "rockwise_fusion"
        self.device = value_of(outputs[0]).device
        tensors = [x for x in inputs if tensors_in(value_of(x)) and value_of(x).device == self.device]
        numbers = [x for x in inputs if tensors_in(value_of(x)) and x not in tensors]
        self.inputs = [*tensors, *numbers, *(x for x in inputs if not tensors_in(value_of(x)))]
        self._ends = len(tensors), len(tensors) + len(numbers)
        positions = {node: position for position, node in enumerate([*self.inputs, *body])}
        orders = [memory_order(value_of(node)) for node in outputs]
        self._restorations = [order and sorted(range(len(order)), key=order.__getitem__) for order in orders]
        description = (
            self._ends[0],
            [value_of(node).dtype for node in numbers],
            [Step.of(node, positions) for node in body],
            [(positions[node], order) for node, order in zip(outputs, orders, strict=True)],
        )
        self._fused = _FUSED.get(key := repr(description)) or _FUSED.setdefault(key, _fuse(*description))

    def __call__(self, *inputs: Any) -> list[Any]:
        first, second = self._ends
        tensors = inputs[:first] or (torch.empty(0, device=self.device),)  # It says where the call runs.
        results = self._fused(inputs[second:], [x.item() for x in inputs[first:second]], *tensors)
        # Without `detach` it would be a view, which autograd lets no one update.
        return [x.permute(order).detach() if order else x for x, order in zip(results, self._restorations, strict=True)]


def _fuse(count: int, dtypes: Sequence[Any], steps: Sequence[Step], outputs: Sequence[tuple[int, Any]]) -> Any:
    @rw.fuse(static="sizes")
    def part(sizes: Sequence[int], numbers: Sequence[Any], *tensors: Tensor) -> list[Tensor]:
        values: list[Any] = [*tensors[:count], *map(rw.asarray, numbers, dtypes), *sizes]
        for step in steps:
            values.append(step.run(values))
        return [Tensor(nodes.permute(values[x].node, order)) if order else values[x] for x, order in outputs]

    return part
