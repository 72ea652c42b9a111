"""The products, softmax and the norms as ops. Each has a second op for its gradients, which is one fused function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

import rockwise as rw
from rockwise.base.dtypes import as_dtype
from rockwise.base.matmul_rules import result_dtype
from rockwise.ops import layer_gradients as gradients
from rockwise.runtime.arrays import torch_dtype
from rockwise.torch.custom_ops import Op

OPS: dict[str, Op] = {}


def _define(
    name: str,
    parameters: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    of_arguments: Callable[..., Sequence[Any]],
    saves_result: bool = False,
) -> None:
    """With `saves_result`, the gradient sees the result in place of the first argument."""

    @rw.fuse
    def run_backward(grad: Any, wanted: Sequence[bool], *arguments: Any) -> list[Any]:
        found = zip(of_arguments(grad, *arguments), arguments, wanted, strict=False)
        return [x.astype(argument.dtype) for x, argument, is_wanted in found if is_wanted]

    def fake_backward(grad: Any, wanted: Sequence[bool], *arguments: Any) -> list[Any]:
        return [x.new_empty(x.shape) for x, is_wanted in zip(arguments, wanted, strict=True) if is_wanted]

    def saved(arguments: Sequence[Any], result: Any) -> Sequence[Any]:
        return (result, *arguments[1:]) if saves_result else arguments

    def all_gradients(grads: Sequence[Any], wanted: Sequence[bool], *arguments: Any) -> list[Any]:
        found = iter(backward(grads[0], wanted, *arguments))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    schema = f"(Tensor grad, bool[] wanted, {parameters}) -> Tensor[]"
    backward = OPS[f"{name}_backward"] = Op(f"{name}_backward", schema, lambda *x: run_backward(*x), fake_backward)
    OPS[name] = Op(name, f"({parameters}) -> Tensor", run, fake)
    OPS[name].set_gradient(saved, all_gradients)


def _fake_product(a: Any, b: Any, out_dtype: Any, precision: str | None) -> Any:
    # The shapes may be symbols, which PyTorch's own product can reason about.
    shape = torch.matmul(*(x.new_empty(x.shape, dtype=torch.float32) for x in (a, b))).shape
    return a.new_empty(shape, dtype=out_dtype or torch_dtype(result_dtype(as_dtype(a.dtype))))


def _fake_linear(x: Any, w: Any, bias: Any, precision: str | None) -> Any:
    turns_to_floats = bias is not None and bias.is_floating_point() and not x.is_floating_point()
    return _fake_product(x, w.t(), bias.dtype if turns_to_floats else None, precision)


def _fake_floats(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape, dtype=x.dtype if x.is_floating_point() else torch.float32)


_define(
    "matmul",
    "Tensor a, Tensor b, ScalarType? out_dtype, str? precision",
    lambda a, b, out_dtype, precision: rw.matmul(a, b, out_dtype=out_dtype, precision=precision),
    _fake_product,
    gradients.of_matmul,
)
_define(
    "linear",
    "Tensor x, Tensor w, Tensor? bias, str? precision",
    lambda x, w, bias, precision: rw.linear(x, w, bias, precision=precision),
    _fake_linear,
    gradients.of_linear,
)
_define("softmax", "Tensor x, int[] axes", rw.softmax, _fake_floats, gradients.of_softmax, saves_result=True)
_define("log_softmax", "Tensor x, int[] axes", rw.log_softmax, _fake_floats, gradients.of_log_softmax, True)
_define(
    "layer_norm",
    "Tensor x, Tensor? weight, Tensor? bias, int[] axes, float eps",
    lambda x, weight, bias, axes, eps: rw.layer_norm(x, weight, bias, axis=axes, eps=eps),
    _fake_floats,
    gradients.of_layer_norm,
)
_define(
    "rms_norm",
    "Tensor x, Tensor? weight, int[] axes, float eps",
    lambda x, weight, axes, eps: rw.rms_norm(x, weight, axis=axes, eps=eps),
    _fake_floats,
    gradients.of_rms_norm,
)
