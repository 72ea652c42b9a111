"""The ops that give a graph its structure, and the classes of all the others. Those are defined in `rockwise.ops`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.base.dtypes import DType
from rockwise.base.symbolic import Size
from rockwise.graph.graph import Node
from rockwise.graph.op import Kind, Op
from rockwise.layout.strided import StridedMap


class Source(Op):
    kind, instructions = Kind.SOURCE, 0

    def is_rounded(self, inputs: Sequence[Node]) -> bool:
        return self is INPUT


class Argument(NamedTuple):
    """The attributes of an input."""

    position: int
    strides: tuple[Size, ...] | None  # None if it is no array, and only the host can use it.

    def __str__(self) -> str:
        return str(self.position)


INPUT = Source("input")
SCALAR = Source("scalar")  # A number that is an argument of the kernel. Its inputs are only what the host needs first.
POSITION = Source("position")  # Each element's row-major position.


class _Moving(Op):
    instructions, only_moves = 0, True

    def is_rounded(self, inputs: Sequence[Node]) -> bool:
        return all(each.is_rounded for each in inputs)


class View(_Moving):
    """Its attributes are a `StridedMap` from its own positions to those of its first input."""

    kind = Kind.VIEW


VIEW = View("view")
PAD = View("pad")  # Where the map gives padding, it is its second input.


class Conversion(Op):
    kind, only_moves = Kind.POINTWISE, True

    def __init__(self, name: str, instructions: float = 0) -> None:
        super().__init__(name)
        self.instructions = instructions

    def is_rounded(self, inputs: Sequence[Node]) -> bool:
        return self is not CONVERT

    def emit(self, tiles: Sequence[Any], dtype: DType, attrs: Any) -> Any:
        return rl.bitcast(tiles[0], dtype) if self is BITCAST else tiles[0].astype(dtype)


CAST = Conversion("cast", 1.25)  # It rounds to its dtype.
CONVERT = Conversion("convert")  # It changes the dtype, but a narrow float is not rounded.
BITCAST = Conversion("bitcast")


class Copy(NamedTuple):
    """The attributes of a copy. Copies with a `token` of their own are never merged into one."""

    reason: str
    token: object = None

    def __str__(self) -> str:
        return self.reason


class _Copy(_Moving):
    kind = Kind.POINTWISE


COPY = _Copy("copy")  # Its input, in memory of its own.


class Reduction(Op):
    """Along the rows of matrices. Its node is a tuple for each row, from which `MEMBER` picks."""

    kind = Kind.REDUCTION
    has_indices = False  # Whether it takes the columns' positions as a second input, and gives one of them.

    def __init__(self, name: str, reducer: Any, combined_by: str | None = None) -> None:
        super().__init__(name)
        self.reducer, self.combined_by = reducer, combined_by

    def of_one_element(self, rows: Any) -> Sequence[Any] | None:
        """The members for rows of length 1, if they are simple."""
        return [rows] if self.combined_by else None

    def across_devices(
        self, members: Sequence[Any], parts: int, combined: Callable[[Any, str], Any]
    ) -> Sequence[tuple[Any, str | None]]:
        """From the members of one of `parts` equal parts of the rows. Each comes with how the devices must still
        combine it. `combined` has them do that at once."""
        return [(members[0], self.combined_by)]


class RowFunction(Op):
    """A scan or a sort along the rows of matrices. Its node is a matrix of tuples, from which `MEMBER` picks.

    Its rows may be cut short, as those of a top-k are.
    """

    kind = Kind.SCAN

    def member_dtypes(self, inputs: Sequence[Node]) -> list[DType]:
        return [each.dtype for each in inputs]


class _Member(Op):
    kind, instructions = Kind.POINTWISE, 0


MEMBER = _Member("member")


class Contraction(Op):
    """A sum of products that a GEMM computes, from operands in memory. Its node is the accumulator.

    Its attributes become part of its kernel, so they hold no size.
    """

    kind = Kind.CONTRACTION
    is_plain = False  # Whether it takes (batch, m, k) by (batch, k, n). Its attributes are then the precision.
    writes_any_order = False  # Whether its epilogue can store an array that is not row-major quickly.

    def contiguous_axes(self, node: Node, position: int) -> Sequence[int]:
        """The operand must lie in whole vectors along one of these axes, or it is copied. With none, any strides do."""
        return ()

    def without_copies(self, node: Node) -> Node | None:
        """Another form of the node, which reads an operand that it would have to copy, but is stored row-major."""
        return None

    def follows_its_result(self, position: int) -> bool:
        """Whether this operand should be row-major too, if the node is stored in its `other_order`."""
        return False

    def other_order(self, node: Node) -> StridedMap | None:
        """A transposed view of the node, through which its epilogue may follow it too."""
        return None


class Bounds(enum.Enum):
    """What becomes of an index out of range."""

    FILL = "a read gives 0, and a write is dropped"
    RAISE = "it is an error"
    RAISE_IF_NEGATIVE = "it is an error, and so is any negative index"


class Gathering(NamedTuple):
    axis: int
    bounds: Bounds

    def __str__(self) -> str:
        return str(self.axis) + ", filling" * (self.bounds is Bounds.FILL)


class Scattering(NamedTuple):
    axis: int
    # "set", or an atomic: "add" for integers, "max" for those of a new array, or "amax", "amin" or "exchange" for any
    # array. Those three check no bounds.
    method: str
    bounds: Bounds
    is_distinct: bool = False  # Whether no two elements go to one place.

    def __str__(self) -> str:
        return f"{self.method} along axis {self.axis}"


class Accumulating(NamedTuple):
    axis: int
    bounds: Bounds
    views: tuple[tuple[tuple[Size, ...], Any], ...] = ()  # Shapes and maps, through which the indices see the array.
    method: str = "sum"  # Or "mean", "prod", "amax", "amin" or "last". A `Composite` gives the gradients of those.
    includes_self: bool = True  # Whether the old element of a place that is named takes part.

    def __str__(self) -> str:
        return f"{self.method} " * (self.method != "sum") + f"along axis {self.axis}"


class Gather(_Moving):
    kind = Kind.GATHER


class Write(Op):
    kind, instructions, only_moves = Kind.SCATTER, 0, True

    def is_rounded(self, inputs: Sequence[Node]) -> bool:
        return inputs[0].is_rounded


GATHER = Gather("gather")  # Elements of its first input, whose coordinate along one axis is its second.
SCATTER = Write("scatter")  # It updates the memory of its first input, at its second, with its third.
# An array's next value, in the memory of its first input, which is the value before. Its second input is a scatter or a
# kernel that writes there, or else elements: those of the `StridedMap` that is its attributes, or with None all.
OVERWRITE = Write("overwrite")


class PartialUpdate(Write):
    """Its first input, with some elements replaced. Planning turns it into one of two forms."""

    def as_value(self, node: Node) -> Node:
        """The whole new value, computed from the old one."""
        raise NotImplementedError

    def in_place(self, node: Node) -> Node:
        """An `OVERWRITE` of only those elements."""
        raise NotImplementedError


class _Accumulation(PartialUpdate):
    def as_value(self, node: Node) -> Node:
        """It stays one node, which has a gradient, until `fusion/accumulations.py` takes it apart."""
        return node


ACCUMULATE = _Accumulation("accumulate")  # Its first input, combined with its third at the indices in its second.
