"""The nodes of an ATen graph that stay with PyTorch, as functions for the host steps of a program."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from rockwise.base.dtypes import DType, f64
from rockwise.base.symbolic import Symbolic, applied, symbol
from rockwise.runtime.binding import float_bits
from rockwise.torch.conformance import conformed
from rockwise.torch.examples import value_of
from rockwise.torch.sizes import Sizes
from rockwise.torch.support import direct_call, views_under

_aten = torch.ops.aten
# These change only the sizes, the strides and the offset.
_PLAIN_VIEWS = {
    *(x.default for x in (_aten.view, _aten.t, _aten.permute, _aten.expand, _aten.unsqueeze, _aten.alias)),
    *(_aten.transpose.int, _aten.select.int, _aten.slice.Tensor, _aten.squeeze.dim, _aten.squeeze.dims),
    *(_aten.split.Tensor, _aten.split_with_sizes.default),
}


class HostGraph:
    """Copies nodes into a graph of its own. PyTorch makes the views that they need, so they alias as in eager mode.

    `is_new` says whether a kernel makes a node's value, in new memory and with the strides that were traced.

    The function takes the values of the nodes in `inputs`, and then those of the symbolic sizes.
    """

    def __init__(self, module: Any, sizes: Sizes, views: Container[Any], is_new: Callable[[Any], bool]) -> None:
        self._module, self._sizes, self._views, self._is_new = module, sizes, views, is_new
        self._graph, self._copies = torch.fx.Graph(), dict[Any, Any]()
        self.inputs: list[Any] = []
        self._size_values = self._graph.placeholder("*sizes")
        self._numbers: dict[Symbolic, Any] = {}

    def add(self, node: Any) -> Any:
        copy = self._copies[node] = self._graph.node_copy(node, self.value)
        copy.target = direct_call(node.target) or node.target  # Past the dispatcher, which is slow.
        return copy

    def value(self, node: Any) -> Any:
        if node in self._copies:
            return self._copies[node]
        if self._sizes.knows(value := value_of(node)):
            return self._number(value)
        if (base := self._base_of(node)) is not None:  # One call does the work of a chain of views.
            shape, strides = (tuple(map(self._number, numbers)) for numbers in (value.shape, value.stride()))
            arguments = self.value(base), shape, strides, self._number(value.storage_offset())
            return self._copies.setdefault(node, self._graph.call_method("as_strided", arguments))
        if node in self._views or (node.op == "get_attr" and not isinstance(value, torch.Tensor)):
            for view in views_under(node, self._views, self._copies):
                self.add(view)
            return self.add(node)
        with self._graph.inserting_before(self._size_values):
            self._copies[node] = self._graph.placeholder(f"input{len(self.inputs)}")
        self.inputs.append(node)
        return self._copies[node]

    def _base_of(self, view: Any) -> Any:
        """The new array that it is a plain view of, if there is one."""
        node = view
        while node in self._views and (node.target in _PLAIN_VIEWS or node.target is operator.getitem):
            node = node.args[0]
        if node is view or not self._is_new(node) or not isinstance(value := value_of(view), torch.Tensor):
            return None
        return node if torch._C._is_alias_of(value, value_of(node)) else None  # A rewrite may have replaced it.

    def for_kernels(self, node: Any) -> Any:
        """Its value, with the strides that were traced."""
        value = value_of(node)
        shape, strides = (tuple(map(self._number, numbers)) for numbers in (value.shape, value.stride()))
        return self._graph.call_function(conformed, (self.value(node), shape, strides, value.dtype))

    def as_scalar(self, node: Any) -> Any:
        """For a tensor of one number on the host."""
        return self._graph.call_function(_bits_of, (self.value(node),))

    def function(self, results: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        self._graph.output(list(results))
        return torch.fx.GraphModule(self._module, self._graph).forward

    def _number(self, number: Any) -> Any:
        if type(size := self._sizes.of(number)) is not Symbolic:
            return size
        if size not in self._numbers:
            evaluate = _Evaluation(size, self._sizes.names)
            self._numbers[size] = self._graph.call_function(evaluate, (self._size_values,))
        return self._numbers[size]


class _Evaluation:
    def __init__(self, size: Symbolic, names: Sequence[str]) -> None:
        self.__name__ = self.__qualname__ = "size"
        self._size, self._names = size, names

    def __call__(self, values: Sequence[int]) -> Any:
        return self._size.evaluate(dict(zip(self._names, values, strict=True)))


def _bits_of(tensor: Any) -> int:
    number = tensor.item()
    return float_bits(f64, number) if isinstance(number, float) else int(number)


def number_from_bits(name: str, dtype: DType) -> Any:
    """What `as_scalar` gave, when the symbol of this name stands for that."""
    return applied(_as_float, symbol(name), gives_float=True) if dtype.is_float else symbol(name)


def _as_float(bits: int) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]
