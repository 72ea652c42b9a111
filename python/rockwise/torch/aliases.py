"""Updates in place that PyTorch's tracing would lose, because it does not know what shares their memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.functional_utils import has_data_mutation, is_fun
from torch._prims_common import is_non_overlapping_and_dense_or_false

from rockwise.base.errors import UnsupportedError
from rockwise.torch.examples import hint, shape_of

_aten = torch.ops.aten


def _trace_as(view: Any, mode: Any, *arguments: Any, **keywords: Any) -> Any:
    with mode:
        return view(*arguments, **keywords)


# These make views and do not say so. They are replaced below autograd, which must still take the parts for new tensors.
SPLITS = {
    unsafe: functools.partial(_trace_as, view)
    for unsafe, view in [
        (_aten.unsafe_chunk.default, _aten.chunk.default),
        (_aten.unsafe_split.Tensor, _aten.split.Tensor),
        (_aten.unsafe_split_with_sizes.default, _aten.split_with_sizes.default),
    ]
}


class Window(NamedTuple):
    """What `as_strided` sees of an input's memory."""

    position: int
    is_inside: bool
    has_offset: bool


def watch_for_windows(module: Any) -> list[Window]:
    """Once Dynamo's graph has been traced, the list holds the windows on inputs that are updated."""
    inputs = module.graph.find_nodes(op="placeholder")
    strided = [x for x in module.graph.nodes if _name_of(x) in ("as_strided", "as_strided_", "as_strided_copy")]
    found = [x for node in strided for position, each in enumerate(inputs) if (x := _window(node, position, each))]
    windows: list[Window] = []

    def note_updates(*tensors: Any) -> None:
        windows.extend(window for window, x in zip(found, tensors, strict=True) if is_fun(x) and has_data_mutation(x))

    if found:
        with module.graph.inserting_before(module.graph.output_node()):
            module.graph.call_function(note_updates, tuple(inputs[x.position] for x in found))
        module.recompile()
    return windows


def checking_windows(compiled: Callable[..., Any], windows: list[Window]) -> Callable[..., Any]:
    """An updated input is traced as a copy, with nothing around it. No guard covers an offset, so each call checks."""

    def run(*inputs: Any) -> Any:
        if any(not x.is_inside or (x.has_offset and inputs[x.position].storage_offset()) for x in windows):
            raise UnsupportedError(
                "as_strided addresses the memory around an input that is a slice and is updated in place; "
                "pass the whole tensor, and slice it inside the compiled function"
            )
        return compiled(*inputs)

    return run if windows else compiled


def _name_of(node: Any) -> str:
    name = getattr(node.target, "__name__", node.target) if node.op in ("call_function", "call_method") else ""
    return str(name).partition(".")[0]


def _window(node: Any, position: int, placeholder: Any) -> Window | None:
    operand, result, whole = (x.meta.get("example_value") for x in (node.all_input_nodes[0], node, placeholder))
    if not all(isinstance(x, torch.Tensor) for x in (operand, result, whole)):
        return None
    if not torch._C._is_alias_of(operand, whole) or 0 in shape_of(result):
        return None
    has_offset = len(node.args) > 3 or "storage_offset" in node.kwargs
    start = hint(result.storage_offset()) - (0 if has_offset else hint(whole.storage_offset()))
    last = start + sum((size - 1) * hint(x) for size, x in zip(shape_of(result), result.stride(), strict=True))
    return Window(position, is_non_overlapping_and_dense_or_false(whole) and last < hint(whole.numel()), has_offset)
