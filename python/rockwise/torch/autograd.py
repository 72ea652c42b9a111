"""Records a fused call as one node of PyTorch's autograd graph. Its backward pass is a fused function too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rockwise.api.arguments import Arguments
from rockwise.api.fuse import call_fused, look_up
from rockwise.api.traces import Recording, Trace, Traces
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.graph.graph import Graph, Node
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.torch_guards import is_being_recorded
from rockwise.torch import dtensors


class _RecordedGraph(Graph):
    """The function is traced with gradients enabled, as its caller had them."""

    def __init__(self, array_type: type | None, device_type: str) -> None:
        super().__init__(array_type, device_type, is_differentiated=True)

    @contextlib.contextmanager
    def being_traced(self) -> Iterator[None]:
        with torch.enable_grad(), super().being_traced():
            yield

    def add(self, *arguments: Any, **options: Any) -> Node:
        node = super().add(*arguments, **options)
        if not torch.is_grad_enabled():
            self.unrecorded.add(node)
        return node


def is_pending(value: Any) -> bool:
    """The result of a collective that is under way, or the zeros that autograd does not trouble to store."""
    return isinstance(value, torch.Tensor) and (
        type(value).__name__ == "AsyncCollectiveTensor" or value._is_zerotensor()
    )


def in_memory(tensor: Any) -> Any:
    return (
        torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if tensor._is_zerotensor()
        else tensor.wait()
    )


def can_record(values: Sequence[Any]) -> bool:
    """Not for tensors that PyTorch is tracing, which have no memory."""
    if not dtensors.needs_gradient(values) or is_being_recorded(torch):
        return False
    plain = torch.Tensor.__torch_dispatch__
    wrappers = [x for x in values if getattr(type(x), "__torch_dispatch__", plain) is not plain]
    return all(dtensors.is_dtensor(x) or is_pending(x) for x in wrappers)


def record(traces: Traces, arguments: Arguments, labels: Sequence[str]) -> Any:
    arrays = arguments.arrays
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError("torch.func cannot differentiate a function of Rockwise; use torch.autograd.grad")
    for label, array in zip(labels, arrays, strict=False) if torch.autograd.forward_ad._current_level >= 0 else ():
        if isinstance(array, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise ArgumentError(f"cannot use {label}: it has a forward-mode tangent, which a kernel would drop")
    call = _Call(traces, arguments, labels)
    outputs = Rockwise.apply(call, *arrays)
    derivative, arguments.arrays = call.trace.derivative, arrays
    assert derivative is not None
    # PyTorch's own copy rewrites the history of the argument, and of each of its views.
    for position, value in zip(derivative.assigned[::-1], outputs[::-1], strict=False):
        arrays[position].copy_(value)
    return call.trace.results.make(arguments, outputs, call.values)


class _Call:
    trace: Trace
    values: Sequence[Any]

    def __init__(self, traces: Traces, arguments: Arguments, labels: Sequence[str]) -> None:
        self._traces, self._arguments, self._labels = traces, arguments, labels

    def run(self, wanted: tuple[int, ...]) -> list[Any]:
        arguments, recording = self._arguments, Recording(wanted, _RecordedGraph)
        if any(map(dtensors.is_dtensor, given := arguments.arrays)):
            self.trace, outputs, self.values = dtensors.outputs_on_shards(self._traces, arguments, recording)
            return outputs
        arguments.arrays = [in_memory(x) if is_pending(x) else x for x in given]
        read, self.trace, self.values = look_up(self._traces, arguments, self._labels, recording)
        if not isinstance(read[1], torch.Tensor):
            raise ArgumentError("a tensor requires grad, but the results would be CuPy arrays; use torch.from_dlpack")
        assert self.trace.derivative is not None
        for position in self.trace.derivative.assigned:
            _check_can_be_assigned(given[position], self._labels[position])
        return self.trace.run(arguments, read, self.values)


def _check_can_be_assigned(array: Any, label: str) -> None:
    if not isinstance(array, torch.Tensor):
        raise ArgumentError(f"cannot update {label} with a value that requires grad: it is no PyTorch tensor")
    if (base := array._base if array._is_view() else array).is_leaf and base.requires_grad:
        raise ArgumentError(
            f"cannot update {label} in place: it is a leaf that requires grad, or a view of one; "
            "call under torch.no_grad()"
        )


class Rockwise(torch.autograd.Function):
    """PyTorch names the node after this class."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *arrays: Any) -> tuple[Any, ...]:
        wanted = tuple([position for position, flag in enumerate(ctx.needs_input_grad[1:]) if flag])
        outputs, derivative = call.run(wanted), call.trace.derivative
        assert derivative is not None
        everything = (*arrays, *outputs)
        save(ctx, [everything[place] for place in derivative.saved])
        ctx.set_materialize_grads(False)
        ctx.numbers, ctx.traces, ctx.wanted = [call.values[x] for x in derivative.slots], call.trace.backward, wanted
        ctx.mark_non_differentiable(*[x for x, y in zip(outputs, derivative.is_differentiable, strict=False) if not y])
        return tuple(outputs[: len(derivative.is_differentiable)])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        results: list[Any] = [None] * len(ctx.needs_input_grad)
        if any(x is not None for x in grads):
            refuse_second_derivatives()
            found = _call_backward(ctx.traces, *grads, *restored(ctx), *ctx.numbers)
            for position, grad in zip(ctx.wanted, found, strict=True):
                results[1 + position] = grads[grad] if type(grad) is int else grad
        return tuple(results)


def save(ctx: Any, values: Sequence[Any]) -> None:
    ctx.save_for_backward(*[x if isinstance(x, torch.Tensor) else None for x in values])
    ctx.others = [None if isinstance(x, torch.Tensor) else x for x in values]


def restored(ctx: Any) -> list[Any]:
    return [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "Rockwise gives no gradient of a gradient, so create_graph=True cannot pass its functions"
        )


@known_to_pytorch
def _call_backward(traces: Traces, *arguments: Any) -> Any:
    return call_fused(traces, arguments, {})
