"""Decides which nodes of an ATen graph Rockwise computes. It tries each one's lowering, so no second list can err."""

from __future__ import annotations

import collections
import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch._prims_common import clone_preserve_strides
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import Error, UnsupportedError
from rockwise.base.symbolic import assuming, example
from rockwise.graph import nodes
from rockwise.graph.graph import Graph
from rockwise.graph.tensor import Tensor
from rockwise.runtime.memory import row_major_strides
from rockwise.torch.attention import ATTENTION, ATTENTION_BACKWARD
from rockwise.torch.attention_calls import ATTENTION_CALL, ATTENTION_CALL_GRADIENTS
from rockwise.torch.draws import is_draw
from rockwise.torch.examples import is_dense, tensors_in, value_of
from rockwise.torch.kernel_ops import KERNEL_OPS, joins_graphs
from rockwise.torch.kernel_updates import call_updating_kernel
from rockwise.torch.lowered_node import LoweredNode
from rockwise.torch.lowerings import LOWERINGS, Kind
from rockwise.torch.lowerings.flex_attention import FLEX_ATTENTION
from rockwise.torch.replay import generator_state
from rockwise.torch.sizes import SYMBOLIC_TYPES, Sizes

# Where one of these cannot join the graph, as with a symbolic head size, the host makes a direct call of it.
_DIRECT_CALLS = {
    op.overload: op.run for op in (ATTENTION, ATTENTION_BACKWARD, ATTENTION_CALL, ATTENTION_CALL_GRADIENTS)
}
_DIRECT_CALLS[call_updating_kernel] = call_updating_kernel


class Support:
    """`lowered` has the nodes that kernels compute. `refusals` has the others that compute a tensor, with the reasons.

    `views` are those of the lowered nodes that PyTorch makes for itself when it needs them. `updates` are the nodes
    that end the graph by copying a new value into an input.
    """

    def __init__(self, graph: Any, sizes: Sizes) -> None:
        calls = [node for node in graph.nodes if node.op == "call_function"]
        results = [x for node in calls for x in tensors_in(value_of(node))]
        has_gpu = any(x.is_cuda for node in graph.nodes for x in tensors_in(value_of(node)))
        counts = collections.Counter(x.device for x in results if x.is_cuda)
        self.device = counts.most_common(1)[0][0] if counts else None if has_gpu else torch.device("cpu")
        self._sizes, final_copies = sizes, _final_copies(calls)
        self._has_mutation = any(_is_mutation(node) for node in calls if node not in final_copies)
        self.updates = set() if self._has_mutation else set(filter(self._can_update, final_copies))
        self._decide_all(calls)
        while unsafe := self._updates_that_pytorch_would_see(calls):
            self.updates -= unsafe
            self._decide_all(calls)

    def readers(self, node: Any) -> Iterator[Any]:
        """Its users, and in place of a view the users of that."""
        pending, seen = [node], {node}
        while pending:
            seen.update(users := [x for x in pending.pop().users if x not in seen])
            pending += [x for x in users if x in self.views]
            yield from (x for x in users if x not in self.views)

    def _decide_all(self, calls: list[Any]) -> None:
        self.lowered: dict[Any, LoweredNode] = {}
        self.refusals: dict[Any, str] = {}
        self.views: set[Any] = set()
        with assuming(self._sizes.examples):
            for node in reversed([x for x in calls if x.target is not operator.getitem and x not in self.updates]):
                self._decide(node)

    def _decide(self, node: Any) -> None:
        try:
            self.lowered[node], is_view = self._lower(node)
        except Error as error:
            if _computes(node):
                self.refusals[node] = str(error)
        else:
            items = list(_items_of(node))
            self.lowered |= {x: LoweredNode(x) for x in items}
            self.views.update([node, *items] if is_view else ())

    def _lower(self, node: Any) -> tuple[LoweredNode, bool]:
        if node.target not in LOWERINGS and not joins_graphs(node.target):
            raise UnsupportedError("it draws from PyTorch's generator" if is_draw(node) else "Rockwise has no such op")
        if node.target is FLEX_ATTENTION and any(x.args[1] == 2 and x.users for x in _items_of(node)):
            raise UnsupportedError("the max of its scores is used")
        if self._has_mutation:
            raise UnsupportedError("its graph writes in place, so no op may be moved")
        kind, results = lowering_kind(node.target), tensors_in(value_of(node))
        operands = [x for each in node.all_input_nodes for x in tensors_in(value_of(each))]
        if not results or not all(map(_is_plain, operands + results)):
            raise UnsupportedError("it has no plain strided tensors")
        if any(x.dtype in (torch.uint16, torch.uint32, torch.uint64) for x in operands + results):
            raise UnsupportedError("it has unsigned integers of more than 8 bits")
        device = results[0].device
        if any(x.device != device and not is_host_number(x) for x in operands):
            raise UnsupportedError("it copies between devices")
        if device != self.device:
            if (
                self.device is None
                or kind in (Kind.OTHER, Kind.MATMUL, Kind.CONVOLUTION)
                or not all(map(is_host_number, operands + results))
            ):
                raise UnsupportedError(f"it runs on the device '{device if device.type == 'cuda' else device.type}'")
            kind = Kind.VIEW  # Such as a float attribute of a module. Each kernel repeats the arithmetic.
        lowered = self._try_lowering(node)
        if kind is not Kind.VIEW and not all(map(is_dense, results)) and self._is_seen_outside(node):
            raise UnsupportedError("its result has gaps in memory")
        return lowered, kind is Kind.VIEW

    def _is_seen_outside(self, node: Any) -> bool:
        readers = [x for x in self.readers(node) if x not in self.updates and not self._sizes.knows(value_of(x))]
        return any(x not in self.lowered for x in readers)

    def _try_lowering(self, node: Any) -> LoweredNode:
        def stand_in(each: Any) -> Any:
            if not isinstance(value := value_of(each), torch.Tensor):
                if not isinstance(value, (int, float, *SYMBOLIC_TYPES)):
                    raise UnsupportedError("an operand is neither a tensor nor a number")
                return self._sizes.of(value)
            shape, _ = self._sizes.all_of(value.shape), self._sizes.all_of(value.stride())
            position = node.all_input_nodes.index(each)
            return Tensor(nodes.argument(position, shape, as_dtype(value.dtype), row_major_strides(shape)))

        wanted = [(self._sizes.all_of(x.shape), as_dtype(x.dtype)) for x in tensors_in(value_of(node))]
        with Graph().being_traced():
            try:
                result = (lowered := LoweredNode(node)).trace(stand_in)
            except (TypeError, LookupError, ZeroDivisionError, AttributeError) as error:
                raise UnsupportedError(f"Rockwise does not take these arguments ({error})") from None
        found = [(x.shape, x.dtype) for x in tree_leaves(result) if x is not None]
        if lowering_kind(node.target) is Kind.CONVOLUTION:  # It fixes sizes that PyTorch leaves symbolic.
            found, wanted = ([(tuple(map(example, shape)), dtype) for shape, dtype in x] for x in (found, wanted))
        if found != wanted:
            raise UnsupportedError(f"Rockwise would give {found} for these arguments, and PyTorch {wanted}")
        return lowered

    def _can_update(self, copy: Any) -> bool:
        target, value = map(value_of, copy.args[:2])
        if not (isinstance(value, torch.Tensor) and _is_plain(target) and _is_plain(value)):
            return False
        try:
            kinds = {(self._sizes.all_of(x.shape), as_dtype(x.dtype), x.device) for x in (target, value)}
            self._sizes.all_of(target.stride() + value.stride())
        except Error:
            return False
        return len(kinds) == 1 and target.device == self.device

    def _updates_that_pytorch_would_see(self, calls: list[Any]) -> set[Any]:
        """The result of an op that stays with PyTorch may share an input's memory, and would change too early."""
        held = {x for node in calls if node not in self.lowered and node not in self.updates for x in _memory_of(node)}
        return {copy for copy in self.updates if _memory_of(copy.args[0]) & held}


def lowering_kind(target: Any) -> Kind:
    return Kind.OTHER if target in KERNEL_OPS else LOWERINGS[target].kind


def direct_call(target: Any) -> Any:
    """What the host calls in place of one of our own ops that cannot join the graph, or None for any other op."""
    return KERNEL_OPS[target].run if target in KERNEL_OPS else _DIRECT_CALLS.get(target)


def views_under(node: Any, views: Container[Any], known: Container[Any]) -> list[Any]:
    """The views that it is taken from, down to those that are known, in order. A chain can be too long to recurse."""
    pending, found = [node], set()
    while pending:
        pending += (new := [x for x in pending.pop().all_input_nodes if x in views and not (x in known or x in found)])
        found.update(new)
    return sorted(found)


def _items_of(node: Any) -> Iterator[Any]:
    for item in (x for x in node.users if x.target is operator.getitem):
        yield item
        yield from _items_of(item) if isinstance(value_of(item), tuple | list) else ()


def _memory_of(node: Any) -> set[StorageWeakRef]:
    return {StorageWeakRef(x.untyped_storage()) for x in tensors_in(value_of(node)) if torch._C._has_storage(x)}


def _final_copies(calls: list[Any]) -> set[Any]:
    copies = {x for x in calls if x.target is torch.ops.aten.copy_.default and x.args[0].op == "placeholder"}
    is_read_later = any(user.op != "output" and user > x for x in copies for user in (*x.users, *x.args[0].users))
    return set() if is_read_later or len({x.args[0] for x in copies}) < len(copies) else copies


def _is_mutation(node: Any) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def _is_plain(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not tensor.is_neg()


def is_host_number(tensor: Any) -> bool:
    return tensor.ndim == 0 and tensor.device.type == "cpu"


def _computes(node: Any) -> bool:
    if direct_call(node.target) or node.target in (
        clone_preserve_strides,
        generator_state,
        torch.ops.aten.copy_.default,
    ):
        return False
    if getattr(node.target, "is_view", False):
        return False
    return bool(tensors_in(value_of(node))) or node.target is torch.ops.aten._local_scalar_dense.default
