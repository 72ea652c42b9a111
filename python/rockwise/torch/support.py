"""Decides which nodes of an ATen graph Rockwise computes. It tries each one's lowering, so no second list can err."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._prims_common import clone_preserve_strides

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import Error, UnsupportedError
from rockwise.graph.graph import Graph
from rockwise.graph.tensor import Tensor
from rockwise.runtime.memory import row_major_strides
from rockwise.torch.attention import ATTENTION, ATTENTION_BACKWARD
from rockwise.torch.draws import is_draw
from rockwise.torch.examples import hint, is_dense, shape_of, tensors_in, value_of
from rockwise.torch.lowerings import LOWERINGS, Kind
from rockwise.torch.replay import generator_state
from rockwise.torch.steps import Step

WHOLE_KERNELS = {op.overload: op.run for op in (ATTENTION, ATTENTION_BACKWARD)}  # Ours, but called as they stand.


class Support:
    """`kinds` has the nodes that can be fused. `refusals` has the others that compute a tensor, with the reasons."""

    def __init__(self, graph: Any) -> None:
        self.kinds: dict[Any, Kind] = {}
        self.refusals: dict[Any, str] = {}
        self._has_gpu = any(x.is_cuda for node in graph.nodes for x in tensors_in(value_of(node)))
        self._has_mutation = any(x.target._schema.is_mutable for x in graph.nodes if hasattr(x.target, "_schema"))
        calls = [node for node in graph.nodes if node.op == "call_function"]
        for node in reversed([node for node in calls if node.target is not operator.getitem]):
            try:
                self.kinds[node] = self._kind_of(node)
            except Error as error:
                if _computes(node):
                    self.refusals[node] = str(error)
            else:
                self.kinds |= {x: self.kinds[node] for x in node.users if x.target is operator.getitem}

    def _kind_of(self, node: Any) -> Kind:
        if node.target not in LOWERINGS:
            raise UnsupportedError("it draws from PyTorch's generator" if is_draw(node) else "Rockwise has no such op")
        if self._has_mutation:
            raise UnsupportedError("its graph writes in place, so no op may be moved")
        kind, results = LOWERINGS[node.target].kind, tensors_in(value_of(node))
        operands = [x for each in node.all_input_nodes for x in tensors_in(value_of(each))]
        if not results or any(x.layout != torch.strided or x.is_neg() for x in operands + results):
            raise UnsupportedError("it has no plain strided tensors")
        device = results[0].device
        if any(x.device != device and not _is_host_number(x) for x in operands):
            raise UnsupportedError("it copies between devices")
        if self._has_gpu and kind in (Kind.POINTWISE, Kind.CREATION) and all(map(_is_host_number, operands + results)):
            kind = Kind.VIEW  # Such as a float attribute of a module. Each kernel repeats the arithmetic.
        elif device.type != ("cuda" if self._has_gpu else "cpu"):
            raise UnsupportedError(f"it runs on the device '{device.type}'")
        _try_lowering(node)
        if kind is not Kind.VIEW and not all(map(is_dense, results)) and self._is_seen_outside(node):
            raise UnsupportedError("its result has gaps in memory")
        return kind

    def _is_seen_outside(self, node: Any) -> bool:
        return any(x not in self.kinds or (self.kinds[x] is Kind.VIEW and self._is_seen_outside(x)) for x in node.users)


def _is_host_number(tensor: Any) -> bool:
    return tensor.ndim == 0 and tensor.device.type == "cpu"


def _computes(node: Any) -> bool:
    if node.target in (*WHOLE_KERNELS, clone_preserve_strides, generator_state) or getattr(
        node.target, "is_view", False
    ):
        return False
    return bool(tensors_in(value_of(node))) or node.target is torch.ops.aten._local_scalar_dense.default


def _try_lowering(node: Any) -> None:
    graph = Graph()

    def stand_in(position: int, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if not isinstance(number := hint(value), int | float):
                raise UnsupportedError("an operand is neither a tensor nor a number")
            return number
        shape = shape_of(value)
        return Tensor(graph.add_input(position, shape, as_dtype(value.dtype), row_major_strides(shape)))

    wanted = [(shape_of(x), as_dtype(x.dtype)) for x in tensors_in(value_of(node))]
    with graph.being_traced():
        operands = [stand_in(position, value_of(each)) for position, each in enumerate(node.all_input_nodes)]
        try:
            result = Step.of(node, {each: x for x, each in enumerate(node.all_input_nodes)}).run(operands)
        except (TypeError, LookupError, ZeroDivisionError, AttributeError) as error:
            raise UnsupportedError(f"Rockwise does not take these arguments ({error})") from None
    if (found := [(x.shape, x.dtype) for x in (result if isinstance(result, list) else [result])]) != wanted:
        raise UnsupportedError(f"Rockwise would give {found} for these arguments, and PyTorch {wanted}")
