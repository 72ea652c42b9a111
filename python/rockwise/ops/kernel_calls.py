"""A `Kernel` that is called on traced tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.opaque import Call, Opaque, ResultType, result_of
from rockwise.graph.operands import as_operand
from rockwise.graph.primitives import OVERWRITE
from rockwise.graph.scalars import current_value
from rockwise.graph.tensor import Tensor
from rockwise.ops.base import node_of
from rockwise.runtime.binding import missing_outputs, scalar_word
from rockwise.runtime.kernel_call import KernelCode
from rockwise.runtime.memory import HOST, layout_of, row_major_strides


class _KernelCall(Opaque):
    def gradient(self, node: Node, grad: Any) -> Sequence[Any]:
        raise UnsupportedError(
            f"the kernel {node.attrs.options[0]._name} has no gradient; wrap its call in a torch.autograd.Function"
        )


KERNEL_CALL = _KernelCall("kernel")  # Its options are the kernel, and the names of the operands that are its inputs.


def call_kernel(kernel: KernelCode, arguments: Sequence[Any]) -> Any:
    """The arguments are as a `Kernel` takes them. It writes to a copy of each array that it is given to write."""
    signature = kernel._signature
    outputs = [x for x in signature if x.role == "output"]
    given = dict(zip([*(x for x in signature if x.role != "output"), *outputs], arguments, strict=False))
    scalars, inputs = [], dict[Any, Node]()
    for operand, value in given.items():
        if operand.role == "scalar":
            scalar_word(operand, current_value(value))  # Raises if it is no number of that kind.
            scalars.append((nodes.Literal.of(value), as_dtype(operand.dtype)))
        elif operand.role == "input":
            inputs[operand] = as_operand(node_of(value))
        elif isinstance(value, Tensor):
            inputs[operand] = nodes.copy(nodes.cast(value.node, value.dtype), "a kernel updates it", is_unique=True)
        else:
            raise ArgumentError(f"{kernel._name} writes {operand.name}, so it must be a tensor, unlike {value!r:.80}")
    arrays = tuple(x for x in signature if x.role != "scalar")
    layouts = {x: layout_of(node.shape, row_major_strides(node.shape), node.dtype, HOST) for x, node in inputs.items()}
    results = tuple(ResultType(*x) for x in missing_outputs(arrays, list(map(layouts.get, arrays))))
    attrs = Call(results, (kernel, tuple(x.name for x in inputs)), tuple(scalars))
    call = KERNEL_CALL.call(list(inputs.values()), attrs)
    for operand, node in inputs.items():
        if operand.role != "input":
            given[operand].copy_(Tensor(nodes.add(OVERWRITE, [node, call], node.shape, node.dtype)))
    made = [Tensor(result_of(call, x)) for x in range(len(results))] or [given[x] for x in outputs]
    return made[0] if len(made) == 1 else tuple(made) or None
