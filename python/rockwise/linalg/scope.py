"""What is known of a function's values while it is imported, and what its ops ask of their sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlir import ir

from rockwise.base.errors import ArgumentError, CompileError, UnsupportedError
from rockwise.base.symbolic import Size, maximum
from rockwise.graph import nodes
from rockwise.graph.tensor import Tensor
from rockwise.ir.structure import ancestors, diagnostic
from rockwise.linalg.indexing_maps import Access
from rockwise.linalg.types import declared_shape
from rockwise.runtime.memory import row_major_strides
from rockwise.targets.archs import Arch


class Condition(NamedTuple):
    """`left == right`, or else `left <= right`. Each call must meet it."""

    left: Size
    right: Size
    is_equality: bool


class Integer(NamedTuple):
    """A value that the host can compute before the kernels run."""

    number: Any  # An integer, perhaps symbolic, or for a tensor a list of them.
    naturals: tuple[Size, ...] = ()  # It is right only if none of these is negative.
    reads_arguments: bool = False  # Whether it depends on a scalar argument.


class Padding(NamedTuple):
    source: Tensor
    low: Sequence[Size]
    high: Sequence[Size]


class Scope:
    def __init__(self, arch: Arch) -> None:
        self.arch, self.conditions = arch, list[Condition]()
        self.tensors: dict[ir.Value, Tensor] = {}  # A scalar has no axes, or in a body an axis for each loop.
        self.integers: dict[ir.Value, Integer] = {}
        self.accesses: dict[ir.Value, Access] = {}  # Of the arguments of bodies.
        self.zero_paddings: dict[ir.Value, Padding] = {}

    def offset(self, value: ir.Value | int) -> Any:
        if isinstance(value, int):
            return value
        if value not in self.integers:
            raise UnsupportedError("an offset must be computed from constants, tensor.dim and scalar arguments")
        for number in self.integers[value].naturals:
            self.require_at_most(0, number, f"the arithmetic of a size or an offset reads {number} as unsigned")
        return self.integers[value].number

    def size(self, value: ir.Value | int) -> Any:
        if not isinstance(value, int) and (value not in self.integers or self.integers[value].reads_arguments):
            raise UnsupportedError("a size must be computed from constants and tensor.dim")
        return self.offset(value)

    def agree(self, first: Size, second: Size) -> None:
        if isinstance(difference := first - second, int):
            if difference:
                raise ArgumentError(f"the sizes {first} and {second} must be equal")
        else:
            self.conditions.append(Condition(first, second, is_equality=True))

    def require_at_most(self, size: Size, limit: Size, what: str) -> None:
        if isinstance(room := limit - size, int) and room < 0:
            raise ArgumentError(what)
        if not is_natural(room):
            self.conditions.append(Condition(size, limit, is_equality=False))

    def checked_shape(self, shape: Sequence[Size]) -> Sequence[Size]:
        for size in shape:
            self.require_at_most(0, size, f"the size {size} is negative")
        return shape

    def with_shape(self, tensor: Tensor, shape: Sequence[Size | None]) -> Tensor:
        """The same tensor, with its sizes spelt as these are. None leaves one as it is."""
        sizes = [own if size is None else size for own, size in zip(tensor.shape, shape, strict=True)]
        for own, size in zip(tensor.shape, sizes, strict=True):
            self.agree(own, size)
        return Tensor(nodes.strided(tensor.node, sizes, row_major_strides(tensor.shape)))

    def define(self, value: ir.Value, tensor: Tensor) -> None:
        self.tensors[value] = self.with_shape(tensor, declared_shape(value.type))


def is_natural(number: Size) -> bool:
    """Whether it is known to be no less than 0 in every call."""
    return isinstance(excess := maximum(number, 0) - number, int) and not excess


@contextlib.contextmanager
def blaming(op: ir.Operation) -> Iterator[None]:
    """Gives an error the op's place. The implicit body of a named op has none, so that op's serves."""
    try:
        yield
    except (ArgumentError, UnsupportedError) as error:
        found = [diagnostic(x.location, f"'{op.name}' op cannot be imported: {error}") for x in (op, *ancestors(op))]
        raise CompileError(next((x for x in found if x.file is not None), found[0])) from None
