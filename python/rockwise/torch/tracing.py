"""The settings under which PyTorch traces a graph the way that eager mode would run it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.convert_frame import compile_lock
from torch._guards import detect_fake_mode
from torch._prims_common import suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from rockwise.torch.aliases import SPLITS
from rockwise.torch.in_place_draws import TRACERS
from rockwise.torch.lowerings.images import UPSAMPLINGS
from rockwise.torch.strides import eager_strides

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_META = torch._C.DispatchKey.Meta


@contextlib.contextmanager
def tracing_as_eager(inputs: Sequence[Any]) -> Iterator[None]:
    """For the forward and the backward graph."""
    with compile_lock, contextlib.ExitStack() as stack:  # Dynamo holds the lock already, but another caller may not.
        # Despite its home, this is what makes all of PyTorch's passes keep a draw whose result is unused.
        stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        if torch._functorch.config.backward_pass_autocast == "same_as_forward":  # The default, which no user chose.
            stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        if not torch._dynamo.config.trace_autograd_ops:  # Then this pass has no work, but refuses checkpointed draws.
            stack.enter_context(torch._functorch.config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False))
        for op, tracer in (TRACERS | SPLITS).items():
            stack.enter_context(_with_python_kernels(op, "python_key_table", {FunctionalTensorMode: tracer}))
        stack.enter_context(eager_layouts(detect_fake_mode(inputs)))
        yield


@contextlib.contextmanager
def eager_layouts(fake_mode: Any) -> Iterator[None]:
    """Traced tensors get eager mode's strides and aliases."""
    with contextlib.ExitStack() as stack:
        corrections: dict[Any, Any] = {_aten.dropout.default: _dropout, _aten.matmul.default: _matmul}
        for op, correction in corrections.items():
            kernels: dict[Any, Any] = {
                key: functools.partial(correction, kernel) for key, kernel in op.py_kernels.items()
            }
            stack.enter_context(_with_python_kernels(op, "py_kernels", kernels))
        kernels = dict.fromkeys([*_aten.rrelu.default.py_kernels, _COMPOSITE], _rrelu)
        stack.enter_context(_with_python_kernels(_aten.rrelu.default, "py_kernels", kernels))
        for name in UPSAMPLINGS:
            stack.enter_context(_kept_whole(getattr(_aten, name)))
            backward = getattr(_aten, f"{name}_backward").default
            stack.enter_context(_with_python_kernels(backward, "py_kernels", {_META: _upsampling_gradient}))
        if fake_mode is not None:
            stack.enter_context(eager_strides(fake_mode))
        yield


def _dropout(python_kernel: Any, x: Any, p: float, train: bool) -> Any:
    """The Python kernel copies where the real one returns its input, and draws a mask where that draws none."""
    if train and p != 0 and (x.is_nested or has_free_unbacked_symbols(x)):  # The real one asks whether x is empty.
        return python_kernel(x, p, train)
    return _aten.dropout.default._op_dk(_COMPOSITE, x, p, train)


def _matmul(python_kernel: Any, a: Any, b: Any, **options: Any) -> Any:
    """The real kernel's result is no view."""
    result = python_kernel(a, b, **options)
    return _aten._unsafe_view.default(result, result.shape) if result._is_view() else result


def _rrelu(x: Any, *arguments: Any, **keywords: Any) -> Any:
    """The real kernel's result is row-major, and its functional twin's is so only for such an operand."""
    return _aten.rrelu.default._op_dk(_COMPOSITE, x.contiguous(), *arguments, **keywords)


def _upsampling_gradient(grad: Any, lengths: Any, shape: Any, *_: Any, **__: Any) -> Any:
    """PyTorch's own rules for its shape do not all take symbolic sizes."""
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


@contextlib.contextmanager
def _kept_whole(packet: Any) -> Iterator[None]:
    """PyTorch would spell an upsampling as subscripts, whose gradient needs atomics.

    Another thread that traces meanwhile also gets the op itself, which computes the same.
    """

    def by_sizes_or_factors(x: Any, lengths: Any, *options: Any) -> Any:
        *flags, factors = options
        lengths = upsample_compute_output_size(x.shape, lengths, factors)
        return packet.default(x, lengths, *flags, *(factors or ()))

    op, keys = packet.default, (torch._C.DispatchKey.Autograd, _COMPOSITE)
    original, op.py_kernels = op.py_kernels, {key: x for key, x in op.py_kernels.items() if key not in keys}
    op._dispatch_cache.clear()
    try:
        with _with_python_kernels(packet.vec, "py_kernels", dict.fromkeys(keys, by_sizes_or_factors)):
            yield
    finally:
        op.py_kernels = original
        op._dispatch_cache.clear()


@contextlib.contextmanager
def _with_python_kernels(op: Any, table: str, kernels: dict[Any, Any]) -> Iterator[None]:
    """The op's table belongs to the process, so other threads that trace meanwhile are passed on to what it held."""
    owner, original = threading.get_ident(), getattr(op, table)

    def dispatch(key: Any, *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() == owner:
            return kernels[key](*arguments, **keywords)
        if key in original:
            return original[key](*arguments, **keywords)
        if table == "py_kernels":
            return op._op_dk(key, *arguments, **keywords)
        with arguments[0]:  # The mode.
            return op._op_dk(torch._C.DispatchKey.Python, *arguments[1:], **keywords)

    setattr(op, table, original | {key: functools.partial(dispatch, key) for key in kernels})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        setattr(op, table, original)
        op._dispatch_cache.clear()
