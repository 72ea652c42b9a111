"""One node of an ATen graph, ready to be traced: its lowering, and the conversions that eager mode would make."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rockwise.api.arguments import map_nested
from rockwise.graph.tensor import Tensor
from rockwise.torch.casts import cast
from rockwise.torch.examples import tensors_in, value_of
from rockwise.torch.kernel_ops import KERNEL_OPS
from rockwise.torch.lowerings import LOWERINGS
from rockwise.torch.precision import may_use_tf32
from rockwise.torch.promotion import converted, operand_dtype
from rockwise.torch.scalar_graphs import ScalarGraph


@dataclass(frozen=True)
class _Operand:
    node: Any
    dtype: Any  # To convert it to, or None.


class LoweredNode:
    """It reads PyTorch's settings once, so that a graph that is traced again for other sizes means the same."""

    def __init__(self, node: Any) -> None:
        def plain(place: int | str, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [plain(place, each) for each in value]
            if isinstance(value, torch.fx.Node) and value.op == "get_attr":
                attribute = operator.attrgetter(str(value.target))(node.graph.owning_module)
                if isinstance(attribute, torch.fx.GraphModule):
                    return ScalarGraph(attribute, LoweredNode)
            dtype = operand_dtype(node, place, value)
            return _Operand(value, dtype) if isinstance(value, torch.fx.Node) else converted(value, dtype, None)

        self._target, self._arguments = node.target, [plain(*pair) for pair in enumerate(node.args)]
        self._keywords = {name: plain(name, value) for name, value in node.kwargs.items()}
        self._kernel = KERNEL_OPS[node.target].lowering(node) if node.target in KERNEL_OPS else None
        if may_use_tf32(node):
            self._keywords["precision"] = "tf32"
        self._dtypes = map_nested(value_of(node), lambda x: getattr(x, "dtype", None))
        self._device = next((x.device for x in tensors_in(value_of(node))), None)

    def trace(self, traced: Callable[[Any], Any]) -> Any:
        """`traced` gives the tensor or the number for each of its operands' nodes."""

        def operand(value: Any) -> Any:
            return converted(traced(value.node), value.dtype, self._device) if isinstance(value, _Operand) else value

        arguments, keywords = map_nested((self._arguments, self._keywords), operand)
        if self._target is operator.getitem:
            return arguments[0][arguments[1]]
        result = (self._kernel or LOWERINGS[self._target].function)(*arguments, **keywords)
        return self._rounded(result, self._dtypes)

    def _rounded(self, result: Any, dtypes: Any) -> Any:
        if dtypes is None:
            return None
        if isinstance(result, Tensor):
            return cast(result, dtypes, self._device)
        return [self._rounded(each, dtype) for each, dtype in zip(result, dtypes, strict=True)]
