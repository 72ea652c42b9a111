"""What a fused function gets in place of each array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

import rockwise
from rockwise.dtypes import DType, kind_of
from rockwise.errors import ArgumentError, UnsupportedError
from rockwise.fusion import nodes
from rockwise.fusion.graph import Node
from rockwise.fusion.scalars import as_integer, is_number

_UPDATE = "update"
_NAMES_OF_UFUNCS = {"power": "pow", "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift"}


class _MissingMethodError(UnsupportedError, AttributeError):
    """It is both, so that `hasattr` still works."""


def _function(name: str) -> Callable[..., Any]:
    """The functions are written on tensors, so a method looks its own up when it is called."""
    return lambda self, *positional, **named: getattr(rockwise, name)(self, *positional, **named)


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """The plain, the reflected and the in-place form."""
    plain = _function(name)
    return (
        plain,
        lambda self, other: getattr(rockwise, name)(other, self),
        lambda self, other: self._update(plain(self, other)),
    )


def _varargs(name: str) -> Callable[..., Any]:
    """For `x.reshape(2, 3)` beside `x.reshape((2, 3))`."""
    return lambda self, *sizes: _function(name)(
        self, sizes[0] if len(sizes) == 1 and not is_number(sizes[0]) else sizes
    )


class Tensor:
    """A node of the graph that is being traced, with NumPy's operators and the usual methods."""

    def __init__(self, node: Node) -> None:
        self._node, self._graph = node, nodes.current_graph.get()
        self._input: Node | None = None

    @staticmethod
    def of_input(node: Node) -> Tensor:
        tensor = Tensor(node)
        tensor._input = node
        return tensor

    @property
    def node(self) -> Node:
        if self._graph is not nodes.current_graph.get():
            raise ArgumentError("this tensor belongs to a fused call that has ended; return it from that function")
        return self._node

    @property
    def _is_updated(self) -> bool:
        return self._input is not None and self._node is not self._input

    @property
    def shape(self) -> tuple[int, ...]:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def copy_(self, value: Any) -> Tensor:
        """Updates an argument in place. Later uses of this tensor see the new values; views made before do not."""
        if self._input is None or self._graph is None:
            raise UnsupportedError("only a whole argument of the fused function can be updated in place")
        source = rockwise.broadcast_to(rockwise.asarray(value, dtype=self.dtype), self.shape).node
        # A node of its own, so that it can be stored apart from what it copies.
        self._node = self._graph.updates[self._input] = nodes.add("cast", [source], self.shape, self.dtype, _UPDATE)
        return self

    def _update(self, value: Tensor) -> Tensor:
        """`x += y` keeps the shape and the dtype, as it does for an array. An argument's memory changes too."""
        if value.shape != self.shape or kind_of(value.dtype) > kind_of(self.dtype):
            raise ArgumentError(f"the result {value!r} does not fit {self!r} in place; write x = x + y")
        if self._input is not None:
            return self.copy_(value)
        source, views = nodes.under_views(self.node)
        if views and (source.operation == "input" or source.detail == _UPDATE):
            raise UnsupportedError("a view of an argument cannot be updated in place; write x = x + y, or use copy_")
        self._node = nodes.convert(value.node, self.dtype)
        return self

    def transpose(self, *axes: Any) -> Tensor:
        """As NumPy's: a permutation, or none to reverse the axes."""
        if len(axes) == self.ndim == 2 and as_integer(axes[0], "an axis") in (0, -2):
            raise ArgumentError(f"transpose{axes} swaps in PyTorch but not in NumPy; use .T, swapaxes or permute")
        return self.permute(*(axes or [range(self.ndim)[::-1]]))

    def swapaxes(self, first: int, second: int) -> Tensor:
        from rockwise.functions.shapes import swapped_axes

        return self.permute(swapped_axes(first, second, self.ndim))

    def flatten(self) -> Tensor:
        return self.reshape(-1)

    def __getitem__(self, index: Any) -> Tensor:
        from rockwise.functions.indexing import subscript_by_tensor
        from rockwise.functions.shapes import subscript

        items = index if isinstance(index, tuple) else (index,)
        if any(isinstance(item, Tensor) for item in items):
            return subscript_by_tensor(self, items)
        return self if _takes_all(index) else subscript(self, index)  # So that `x[:] += 1` updates x.

    def __setitem__(self, index: Any, value: Any) -> None:
        if not _takes_all(index):
            raise UnsupportedError(
                "only a whole argument can be assigned to: use x.copy_(value), with rw.where or rw.concat"
            )
        self.copy_(value)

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
    __hash__ = object.__hash__

    def __pos__(self) -> Tensor:
        return Tensor(self.node)

    reshape, permute = _varargs("reshape"), _varargs("permute_dims")
    sum, prod, max, min, mean, var = map(_function, ("sum", "prod", "max", "min", "mean", "var"))
    argmax, argmin, any, all = map(_function, ("argmax", "argmin", "any", "all"))
    astype, squeeze, repeat, clip, take = map(_function, ("astype", "squeeze", "repeat", "clip", "take"))
    abs, exp, log, sqrt, rsqrt, tanh = map(_function, ("abs", "exp", "log", "sqrt", "rsqrt", "tanh"))
    sin, cos, sigmoid, relu, softmax = map(_function, ("sin", "cos", "sigmoid", "relu", "softmax"))

    def _has_no_values(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(
            "a traced tensor has no values yet, so Python cannot branch on it or convert it; use rw.where"
        )

    __bool__ = __int__ = __float__ = __index__ = item = tolist = _has_no_values

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise _foreign("NumPy")

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        # This is how `np.float32(2) * x` arrives. For a comparison, NumPy first makes a 0-d array of the number.
        number = operands[0][()] if isinstance(operands[0], np.ndarray) else operands[0]
        name = _NAMES_OF_UFUNCS.get(function.__name__, function.__name__)
        if method == "__call__" and not options and isinstance(number, np.generic) and name in rockwise.__all__:
            return getattr(rockwise, name)(number, *operands[1:])
        raise _foreign(f"np.{function.__name__}")

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise _foreign(f"np.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise _foreign(f"torch.{getattr(function, '__name__', function)}")

    def __getattr__(self, name: str) -> NoReturn:
        raise _MissingMethodError(f"a traced tensor has no '{name}', so it cannot be fused")

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


def _takes_all(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index.start is index.stop is index.step is None)


def _foreign(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} cannot be fused; use the functions of rockwise, and pass arrays as arguments")
