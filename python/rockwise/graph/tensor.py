"""What a fused function gets in place of each array."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from rockwise.base.dtypes import DType, kind_of
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.aliasing import Storage, View, put_back_reshaped
from rockwise.graph.graph import Node, current_graph, traced_graph
from rockwise.graph.impersonation import callers_dtype, is_pytorch, is_testing_a_type
from rockwise.graph.scalars import as_integer, is_number
from rockwise.lang.locations import is_user_code

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # By name. `rockwise.ops` writes them on tensors, and enters them here.
_NAMES_OF_UFUNCS = {"power": "pow", "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift"}


class _MissingMethodError(UnsupportedError, AttributeError):
    """It is both, so that `hasattr` still works."""


def _function(name: str) -> Callable[..., Any]:
    return lambda self, *positional, **named: _as_result(FUNCTIONS[name](self, *positional, **named))


def _as_result(tensor: Tensor) -> Tensor:
    """NumPy's methods and operators give a scalar in place of a new array with no axes."""
    tensor._is_numpy_scalar = not tensor.shape and tensor._array_type is np.ndarray and not tensor._is_view
    return tensor


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """The plain, the reflected and the in-place form."""
    plain = _function(name)
    return (
        plain,
        lambda self, other: _as_result(FUNCTIONS[name](other, self)),
        lambda self, other: plain(self, other) if self._is_numpy_scalar else self._update(plain(self, other)),
    )


def _varargs(name: str) -> Callable[..., Any]:
    """For `x.reshape(2, 3)` beside `x.reshape((2, 3))`."""
    return lambda self, *sizes: _function(name)(
        self, sizes[0] if len(sizes) == 1 and not is_number(sizes[0]) else sizes
    )


def _extreme(name: str) -> Callable[..., Any]:
    def reduce(self: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        result = _function(name)(self, axis, keepdims=keepdims)
        result._is_a_pair_in_pytorch = self._is_pytorchs and is_number(axis)
        return result

    return reduce


class Tensor:
    """An array of the graph that is being traced, with NumPy's operators and the usual methods.

    It refuses each of Python's protocols that it cannot answer as the caller's own array would.
    """

    __slots__ = ("_dtype", "_is_a_pair_in_pytorch", "_is_numpy_scalar", "_is_view", "_shape", "_storage")

    def __init__(self, node: Node, view: View | None = None, *, is_input: bool = False) -> None:
        graph = traced_graph()
        self._storage, self._shape, self._dtype = Storage(graph, node, view, is_input=is_input), node.shape, node.dtype
        self._is_view, self._is_numpy_scalar, self._is_a_pair_in_pytorch = view is not None, False, False

    @property
    def node(self) -> Node:
        self._check_is_current()
        return self._storage.read()

    def _check_is_current(self) -> None:
        if self._storage.graph is not current_graph.get():
            raise ArgumentError("this tensor belongs to a fused call that has ended; return it from that function")

    @property
    def _array_type(self) -> type | None:
        return self._storage.graph.array_type

    @property
    def _is_pytorchs(self) -> bool:
        return is_pytorch(self._array_type)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        if self._array_type is not None and is_user_code(frame := sys._getframe(1)):
            return callers_dtype(self._dtype, self._array_type, frame)
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def copy_(self, value: Any) -> Tensor:
        """Updates the array in place. Its views see the new values, and so does the caller if it is an argument."""
        if not (isinstance(value, Tensor) and value.node is self.node):  # As at the end of `x[i] += 1`.
            self._storage.write(
                FUNCTIONS["broadcast_to"](FUNCTIONS["asarray"](value, dtype=self.dtype), self.shape).node
            )
        return self

    def index_copy_(self, axis: int, index: Any, source: Any) -> Tensor:
        """Writes the slices of `source` along the axis to these places. Of equal indices, the last wins."""
        self._storage.write(FUNCTIONS["index_copy"](self, axis, index, source).node)
        return self

    def _update(self, value: Tensor) -> Tensor:
        """`x += y` keeps the shape and the dtype, as it does for an array."""
        if value.shape != self.shape or kind_of(value.dtype) > kind_of(self.dtype):
            raise ArgumentError(f"the result {value!r} does not fit {self!r} in place; write x = x + y")
        self._storage.write(nodes.convert(value.node, self.dtype))
        return self

    def transpose(self, *axes: Any) -> Tensor:
        """As NumPy's: a permutation, or none to reverse the axes."""
        if len(axes) == self.ndim == 2 and as_integer(axes[0], "an axis") in (0, -2):
            raise ArgumentError(f"transpose{axes} swaps in PyTorch but not in NumPy; use .T, swapaxes or permute")
        return self.permute(*(axes or [range(self.ndim)[::-1]]))

    def swapaxes(self, first: int, second: int) -> Tensor:
        return FUNCTIONS["swapaxes"](self, first, second)

    def flatten(self) -> Tensor:
        """A view in PyTorch, and a copy in NumPy."""
        return self.reshape(-1) if self._is_pytorchs else Tensor(self.reshape(-1).node)

    def repeat(self, *positional: Any, **named: Any) -> Tensor:
        if self._is_pytorchs and "axis" not in named:
            raise ArgumentError(
                "repeat tiles the array in PyTorch, but repeats each element in NumPy; use rw.tile, rw.repeat, or axis="
            )
        return FUNCTIONS["repeat"](self, *positional, **named)

    def __getitem__(self, index: Any) -> Tensor:
        if self._is_a_pair_in_pytorch and is_number(index):
            raise ArgumentError(
                "max and min along an axis give (values, indices) in PyTorch, but only the values here, so this "
                "subscript is ambiguous; use rw.max and rw.argmax, or rw.min and rw.argmin"
            )
        part = self._part(index)
        is_element = not part.shape and not any(item is Ellipsis for item in _items_of(index))
        return _as_result(Tensor(part.node)) if is_element and self._array_type is np.ndarray else part

    def __setitem__(self, index: Any, value: Any) -> None:
        if any(isinstance(item, Tensor) for item in _items_of(index)):
            FUNCTIONS["assign_by_tensor"](self, _items_of(index), value, integers_are_arrays=not self._is_pytorchs)
        else:
            self._part(index).copy_(value)

    def _part(self, index: Any) -> Tensor:
        if not any(isinstance(item, Tensor) for item in _items_of(index)):
            return FUNCTIONS["subscript"](self, index)
        return FUNCTIONS["subscript_by_tensor"](self, _items_of(index), integers_are_arrays=not self._is_pytorchs)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    __add__, __radd__, __iadd__ = _operator("add")
    __sub__, __rsub__, __isub__ = _operator("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator("floor_divide")
    __mod__, __rmod__, __imod__ = _operator("remainder")
    __pow__, __rpow__, __ipow__ = _operator("pow")
    __and__, __rand__, __iand__ = _operator("bitwise_and")
    __or__, __ror__, __ior__ = _operator("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operator("bitwise_right_shift")
    __matmul__, __rmatmul__, __imatmul__ = _operator("matmul")
    __lt__, __le__, __gt__, __ge__ = map(_function, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _function("equal"), _function("not_equal")
    __neg__, __abs__, __invert__ = map(_function, ("negative", "abs", "bitwise_invert"))

    def __pos__(self) -> Tensor:
        return self if self._is_pytorchs else Tensor(self.node)

    def __copy__(self) -> Tensor:
        """PyTorch's shallow copy shares its memory."""
        return Tensor(self.node, View(self._storage, (), put_back_reshaped) if self._is_pytorchs else None)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return Tensor(self.node)

    reshape, permute = _varargs("reshape"), _varargs("permute_dims")
    sum, prod, mean, var = map(_function, ("sum", "prod", "mean", "var"))
    max, min = _extreme("max"), _extreme("min")
    argmax, argmin, any, all = map(_function, ("argmax", "argmin", "any", "all"))
    astype, squeeze, clip, take = map(_function, ("astype", "squeeze", "clip", "take"))
    abs, exp, log, sqrt, rsqrt, tanh = map(_function, ("abs", "exp", "log", "sqrt", "rsqrt", "tanh"))
    sin, cos, sigmoid, relu, softmax = map(_function, ("sin", "cos", "sigmoid", "relu", "softmax"))

    def _has_no_values(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(
            "a traced tensor has no values yet, so Python cannot branch on it or convert it; use rw.where"
        )

    __bool__ = __int__ = __float__ = __index__ = __reduce_ex__ = item = tolist = _has_no_values

    def __hash__(self) -> NoReturn:
        self._check_is_current()
        raise ArgumentError(
            "a traced tensor is not the caller's array and has no values yet, so it cannot be a key or be looked up; "
            "pass what belongs to it as an argument"
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(x, torch.Tensor)` and the like."""
        frame = sys._getframe(1)
        if self._array_type is None or not (is_user_code(frame) and is_testing_a_type(frame)):
            return Tensor
        return self._dtype.numpy.type if self._is_numpy_scalar else self._array_type

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise _foreign("NumPy")

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        # This is how `np.float32(2) * x` arrives. For a comparison, NumPy first makes a 0-d array of the number.
        number = operands[0][()] if isinstance(operands[0], np.ndarray) else operands[0]
        name = _NAMES_OF_UFUNCS.get(function.__name__, function.__name__)
        if method == "__call__" and not options and isinstance(number, np.generic) and name in FUNCTIONS:
            return FUNCTIONS[name](number, *operands[1:])
        raise _foreign(f"np.{function.__name__}")

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise _foreign(f"np.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise _foreign(f"torch.{getattr(function, '__name__', function)}")

    def __getattr__(self, name: str) -> NoReturn:
        # `getattr(x, "is_cuda", False)` must not pass for an answer.
        is_a_fact = not (name.startswith("_") or callable(getattr(self._array_type, name, callable)))
        raise (UnsupportedError if is_a_fact else _MissingMethodError)(
            f"a traced tensor has no '{name}', so it cannot be fused"
        )

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


def _items_of(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def view_of(
    source: Any, node: Node, put_back: Callable[[Node, Node], Node] | None, *, may_copy: bool = False
) -> Tensor:
    """For a node that is one view of `source`, or is its node. The two then share their updates."""
    if not isinstance(source, Tensor) or source._is_numpy_scalar:
        return Tensor(node)
    return Tensor(node, View(source._storage, () if node is source.node else (node,), put_back, may_copy))


def _foreign(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} cannot be fused; use the functions of rockwise, and pass arrays as arguments")
