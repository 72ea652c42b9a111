"""The matmuls, softmax and the norms as ops. Each has a second op for its gradients, which is one fused function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.graph import nodes
from rockwise.graph.derivatives import gradients_of_call
from rockwise.graph.graph import Graph
from rockwise.graph.tensor import Tensor
from rockwise.runtime.arrays import torch_dtype
from rockwise.torch.custom_ops import Op, backward_op

OPS: dict[str, Op] = {}


def _define(
    name: str,
    parameters: str,
    run: Callable[..., Any],
    shape_of: Callable[..., Any] = lambda x, *_: x.shape,
    saves_result: bool = False,
    keeps_dtype: bool = False,
) -> None:
    """With `saves_result`, the gradient reads the result and not the first argument, so one stands in for the other."""

    def fake(*arguments: Any) -> Any:
        dtype = None if keeps_dtype else _result_dtype(run, arguments)
        return arguments[0].new_empty(shape_of(*arguments), dtype=dtype)

    def saved(arguments: Sequence[Any], result: Any) -> Sequence[Any]:
        return (result, *arguments[1:]) if saves_result else arguments

    def run_backward(grad: Tensor, wanted: Sequence[bool], *kept: Any) -> list[Tensor]:
        return gradients_of_call(run, kept, wanted, [grad], kept[:saves_result])

    backward = backward_op(f"{name}_backward", f"Tensor grad, bool[] wanted, {parameters}", run_backward)
    OPS[name], OPS[backward.name] = Op(name, f"({parameters}) -> Tensor", run, fake), backward
    OPS[name].set_gradient(saved, lambda grads, *others: backward.overload(grads[0], *others))


def _result_dtype(run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """From the definition, on arrays of one element, since a graph cannot hold PyTorch's symbolic sizes."""

    def stand_in(place: int, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return Tensor(nodes.argument(place, (1,) * x.ndim, as_dtype(x.dtype), (1,) * x.ndim))

    with Graph().being_traced():
        return torch_dtype(run(*[stand_in(*pair) for pair in enumerate(arguments)]).dtype)


def _matmul_shape(a: Any, b: Any, *_: Any) -> Any:
    # PyTorch's own matmul can reason about its symbols.
    return torch.matmul(*(x.new_empty(x.shape, dtype=torch.float32) for x in (a, b))).shape


def _packed_linear_shape(x: Any, bias: Any, precision: Any, *fields: Any) -> Any:
    for size in (*x.shape[-1:], *(size for each in fields if isinstance(each, torch.Tensor) for size in each.shape)):
        int(size)  # The weight's integers fix these, so PyTorch must not leave them symbolic.
    return torch.broadcast_shapes((*x.shape[:-1], rw.PackedWeight(*fields).n), () if bias is None else bias.shape)


_define(
    "matmul",
    "Tensor a, Tensor b, ScalarType? out_dtype, str? precision",
    lambda a, b, out_dtype, precision: rw.matmul(a, b, out_dtype=out_dtype, precision=precision),
    _matmul_shape,
)
_define(
    "linear",
    "Tensor x, Tensor w, Tensor? bias, str? precision",
    lambda x, w, bias, precision: rw.linear(x, w, bias, precision=precision),
    lambda x, w, *_: _matmul_shape(x, w.t()),
)
_define(
    "packed_linear",
    "Tensor x, Tensor? bias, str? precision, "
    "Tensor words, Tensor scales, Tensor? zeros, Tensor? order, int n, int k, int group_size, int bits",
    lambda x, bias, precision, *fields: rw.linear(x, rw.PackedWeight(*fields), bias, precision=precision),
    _packed_linear_shape,
    keeps_dtype=True,
)
_define("softmax", "Tensor x, int[] axes", rw.softmax, saves_result=True)
_define("log_softmax", "Tensor x, int[] axes", rw.log_softmax, saves_result=True)
_define(
    "layer_norm",
    "Tensor x, Tensor? weight, Tensor? bias, int[] axes, float eps",
    lambda x, weight, bias, axes, eps: rw.layer_norm(x, weight, bias, axis=axes, eps=eps),
)
_define(
    "rms_norm",
    "Tensor x, Tensor? weight, int[] axes, float eps",
    lambda x, weight, axes, eps: rw.rms_norm(x, weight, axis=axes, eps=eps),
)
