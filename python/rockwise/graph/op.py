"""`Op`: the one definition of an operation. Passes ask for its kind and its properties, and never for its name."""

from __future__ import annotations

import enum
import importlib
import pickle
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from rockwise.base.dtypes import DType
from rockwise.base.errors import UnsupportedError

_BUILT_IN: dict[tuple[str, str], Op] = {}


class Kind(enum.Enum):
    SOURCE = "It reads no other tensor."
    VIEW = "Each element is one of an input's, at a place that the shapes decide."
    POINTWISE = "Each element depends on the elements of its inputs at the same position."
    REDUCTION = "It combines each row of its inputs."
    SCAN = "It makes a new row of each row of its inputs, as a scan or a sort does."
    GATHER = "It reads memory at indices that are data."
    SCATTER = "It writes to the memory of an array that exists."
    CONTRACTION = "It is a matmul, which reads its operands from memory."
    OPAQUE = "A kernel of its own or the host computes it, from memory."


ALONG_ROWS = (Kind.REDUCTION, Kind.SCAN)  # Their nodes are tuples, and their rows and columns are their kernel's.


class Op:
    """There is one instance of each operation, so compare with `is`. What varies is in a node's `attrs`."""

    kind: ClassVar[Kind]
    instructions: float = 1  # About how many it takes for an element. The partitioner weighs them against bytes.
    run_length = 1  # Aligned runs of so many consecutive positions, in its first input, share their work.
    only_moves = False  # Whether it only moves or converts elements.
    _module: str

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        op = super().__new__(cls)
        op._module = sys._getframe(1).f_globals["__name__"]
        return op

    def __init__(self, name: str) -> None:
        self.name = name
        if self._module.startswith("rockwise."):
            _BUILT_IN[self._module, name] = self

    def is_rounded(self, inputs: Sequence[Any]) -> bool:
        """Whether a narrow float that it gives fits its dtype. What is computed keeps the precision of f32."""
        return False

    def emit(self, tiles: Sequence[Any], dtype: DType, attrs: Any) -> Any:
        """The tile of its result, in the kernel that is being traced."""
        raise NotImplementedError

    def gradient(self, node: Any, grad: Any) -> Sequence[Any]:
        """From the gradient of the node's result, one for each input: a tensor that broadcasts to it, or None.

        For a tuple or a call, `grad` is a dict that has the gradients of the results that were used, by position.
        """
        raise UnsupportedError(f"{self.name} has no gradient")

    def keeps_partial_sums(self, are_partial: tuple[bool, ...]) -> bool:
        """Whether it is linear in these inputs together, so that devices can each apply it to their own terms."""
        return False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, for the workers that compile kernels. They cannot import a program that defines its own op."""
        if _BUILT_IN.get((self._module, self.name)) is not self:
            raise pickle.PicklingError(f"the op {self.name} is not one of Rockwise's")
        return _find, (self._module, self.name)


def _find(module: str, name: str) -> Op:
    importlib.import_module(module)
    return _BUILT_IN[module, name]
