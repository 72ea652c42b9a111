"""The settings under which PyTorch traces a graph the way that eager mode would run it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensorMode

from rockwise.torch.in_place_draws import TRACERS
from rockwise.torch.strides import eager_strides

_aten = torch.ops.aten


@contextlib.contextmanager
def tracing_as_eager(inputs: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Despite its home, this is what makes all of PyTorch's passes keep a draw whose result is unused.
        stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        if torch._functorch.config.backward_pass_autocast == "same_as_forward":  # The default, which no user chose.
            stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        if not torch._dynamo.config.trace_autograd_ops:  # Then this pass has no work, but refuses checkpointed draws.
            stack.enter_context(torch._functorch.config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False))
        # Dropout's Python kernel copies where the real one returns its input, and draws a mask where that draws none.
        stack.enter_context(_with_python_kernels(_aten.dropout.default, "py_kernels", {}))
        kernels = {key: _giving_no_view(kernel) for key, kernel in _aten.matmul.default.py_kernels.items()}
        stack.enter_context(_with_python_kernels(_aten.matmul.default, "py_kernels", kernels))
        for op, tracer in TRACERS.items():
            stack.enter_context(_with_python_kernels(op, "python_key_table", {FunctionalTensorMode: tracer}))
        if (fake_mode := detect_fake_mode(inputs)) is not None:
            stack.enter_context(eager_strides(fake_mode))
        yield


def _giving_no_view(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = kernel(*arguments, **keywords)
        return _aten._unsafe_view.default(result, result.shape) if result._is_view() else result

    return call


@contextlib.contextmanager
def _with_python_kernels(op: Any, table: str, kernels: dict[Any, Any]) -> Iterator[None]:
    """Only tracing uses those, so eager mode in other threads is not affected."""
    original = getattr(op, table)
    setattr(op, table, kernels)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        setattr(op, table, original)
        op._dispatch_cache.clear()
