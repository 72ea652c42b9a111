"""Turns a call of attention into the arguments of the op `attention_call`. Dynamo traces this file, so it is plain.

Score and mask functions run on stand-ins, and what is done to those is listed. Dynamo follows that too, so it guards
the Python values that they read, and the tensors that they capture become inputs of its graph.
"""

from __future__ import annotations

import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from rockwise.base.dtypes import DType, as_dtype
from rockwise.graph.graph import Graph
from rockwise.graph.tensor import FUNCTIONS, Tensor
from rockwise.ops.attention.score_functions import stand_ins
from rockwise.runtime.arrays import torch_dtype
from rockwise.torch.dtensors import is_dtensor

POSITIONAL = {
    "attention": ("q", "k", "v"),
    "varlen_attention": ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
}
_FUNCTIONS = ("score_mod", "mask_mod")
_RUN_TIME_INTEGERS = ("seed", "offset", "max_seqlen_q", "max_seqlen_k")
_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_ARITHMETIC |= {name: name for name in _ARITHMETIC.values()}
_OTHERS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"}
_OTHERS |= {"neg": "negative", "invert": "bitwise_invert", "bitwise_not": "bitwise_invert", "getitem": "getitem"}
_OTHERS |= {name: name for name in ("abs", "cos", "exp", "log", "relu", "rsqrt", "sigmoid", "sin", "sqrt", "tanh")}
# By the names under which PyTorch reports operators and methods.
_FORWARD = {name: function for x, function in (_ARITHMETIC | _OTHERS).items() for name in (x, f"__{x}__")}
_REFLECTED = {f"__r{name}__": function for name, function in _ARITHMETIC.items()}
_IN_PLACE = {name: function for x, function in _ARITHMETIC.items() for name in (f"{x}_", f"__i{x}__")}
# The function that Dynamo is following. Only its own copy of this list ever has an item.
RECORDINGS: list[_Recording] = []


def op_arguments(name: str, positional: Any, named: dict[str, Any]) -> tuple[Any, ...] | None:
    """None for a call that the op cannot hold. The usual route then runs it, or says what is wrong with it."""
    has_functions = any(named.get(option) is not None for option in _FUNCTIONS)
    if has_functions and not torch.compiler.is_dynamo_compiling():
        return None
    try:
        return _Arguments().of(POSITIONAL[name], positional, named)
    except Exception:
        return None


class _Arguments:
    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.integers: list[Any] = []

    def of(self, names: tuple[str, ...], positional: Any, named: dict[str, Any]) -> tuple[Any, ...]:
        required = [*positional, *[named[name] for name in names[len(positional) :]]]
        if len(required) != len(names) or not all(isinstance(x, torch.Tensor) for x in required[:3]):
            raise TypeError("these are not its operands")
        others = [(name, x) for name, x in named.items() if name not in (*names[len(positional) :], "return_lse")]
        if any(name in POSITIONAL["varlen_attention"] for name, _ in others):
            raise TypeError("it has no such option")
        options = [(name, self._option(name, x)) for name, x in [*zip(names, required), *others]]  # noqa: B905
        return self.arrays, self.integers, _as_json(tuple(options))

    def _option(self, name: str, value: Any) -> Any:
        if name not in _FUNCTIONS or value is None:
            return self.encoded(value, is_fixed=name not in _RUN_TIME_INTEGERS)
        recording = _Recording(self, [torch.float32] * (name == "score_mod") + [torch.int32] * 4)
        RECORDINGS.append(recording)
        try:
            with recording:
                returned = value(*recording.values)
            return "function", tuple(recording.steps), self.encoded(returned)
        finally:
            RECORDINGS.pop()

    def encoded(self, value: Any, is_fixed: bool = False) -> Any:
        if RECORDINGS and isinstance(value, torch.Tensor) and _has_stand_ins(value):
            return "step", RECORDINGS[-1].number_of(value)
        if isinstance(value, torch.Tensor) and not is_dtensor(value):
            self.arrays.append(value)
            return "array", len(self.arrays) - 1
        if isinstance(value, tuple) or (is_fixed and isinstance(value, list)):
            return "tuple", tuple([self.encoded(x, is_fixed) for x in value])
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, int | torch.SymInt) and not is_fixed:
            self.integers.append(value - 2**64 if value >= 2**63 else value)
            return "integer", len(self.integers) - 1
        if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
            return guard_scalar(value)
        if isinstance(value, DType):
            return value.name
        if isinstance(value, torch.dtype):
            return _name_of(value)
        raise TypeError("the op cannot hold this value")


@torch.compiler.assume_constant_result
def _as_json(options: Any) -> str:
    return json.dumps(options, separators=(",", ":"))


@torch.compiler.assume_constant_result
def _name_of(dtype: Any) -> str:
    return as_dtype(dtype).name


@torch.compiler.assume_constant_result
def _result_dtype(name: str, positional: Any, named: Any) -> Any:
    """Of a function of single numbers. A tuple holds the dtype of a tensor."""

    def operand(value: Any) -> Any:
        return Tensor(stand_ins(as_dtype(value[0]))[0]) if isinstance(value, tuple) else value

    try:
        with Graph().being_traced():
            result = FUNCTIONS[name](*map(operand, positional), **{key: operand(x) for key, x in named})
            return None if result.shape else torch_dtype(result.dtype)
    except Exception:
        return None


def _example_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.ndim:
            raise TypeError("it is no single number")
        return (value.dtype,)
    if isinstance(value, bool) or not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return value.name if isinstance(value, DType) else value
    return 1 if isinstance(value, int | torch.SymInt) else 1.0


class _Recording(TorchFunctionMode):
    """Lists the steps of one function. Each value has a stand-in of its shape and dtype, on the device `meta`."""

    def __init__(self, arguments: _Arguments, dtypes: list[Any]) -> None:
        self._arguments = arguments
        self.values = [torch.empty((), dtype=dtype, device="meta") for dtype in dtypes]
        self.steps: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        name = function.__name__
        if name == "__get__" or not _has_stand_ins(positional):
            return function(*positional, **(named or {}))
        if named or len(positional) > 2 or not (name in _FORWARD or name in _REFLECTED or name in _IN_PLACE):
            raise TypeError("PyTorch's functions cannot be fused")
        if name in _FORWARD:
            return self.record(_FORWARD[name], positional, {})
        if name in _REFLECTED:
            return self.record(_REFLECTED[name], positional[::-1], {})
        target = positional[0]
        if not _has_stand_ins(target) or self.record(_IN_PLACE[name], positional, {}).dtype != target.dtype:
            raise TypeError("it updates an array, or converts a value in place")
        self.values[-1] = target  # Its other names now mean this step too.
        return target

    def record(self, name: str, positional: Any, named: dict[str, Any]) -> Any:
        if name == "getitem":
            array, index = positional
            items = [_example_of(x) for x in (index if isinstance(index, tuple) else (index,))]
            is_plain = all(type(x) is int or x in ((torch.int32,), (torch.int64,)) for x in items)
            shape, dtype = array.shape[len(items) :], array.dtype if is_plain else None
        else:
            examples = tuple([(key, _example_of(x)) for key, x in named.items()])
            shape, dtype = (), _result_dtype(name, tuple([_example_of(x) for x in positional]), examples)
        if dtype is None:
            raise TypeError("it is no pointwise step")
        keywords = tuple([(key, self._arguments.encoded(x)) for key, x in named.items()])
        self.steps.append((name, self._arguments.encoded(tuple(positional)), keywords))
        self.values.append(torch.empty(shape, dtype=dtype, device="meta"))
        return self.values[-1]

    def number_of(self, stand_in: Any) -> int:
        for number in range(len(self.values) - 1, -1, -1):
            if self.values[number] is stand_in:
                return number
        raise TypeError("it comes from a step that was not recorded")


def _has_stand_ins(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any([_has_stand_ins(x) for x in value])  # noqa: C419
    return isinstance(value, torch.Tensor) and value.device.type == "meta"
