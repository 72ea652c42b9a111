"""Gives traced tensors the strides that eager mode would.

PyTorch traces many ops by their decompositions, whose results can lie in another order than those of the real kernel.
That order decides what `as_strided` reads, and whether `reshape` and `contiguous` copy. So wherever it is in doubt,
the real kernel is run once, on scratch tensors.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

from rockwise.base.errors import UnsupportedError
from rockwise.torch.eager import run_eagerly
from rockwise.torch.examples import hint, is_dense, memory_order, shape_of, tensors_in
from rockwise.torch.lowerings import LOWERINGS, Kind

_Tag = torch.Tag
_NOT_RUN = {_Tag.nondeterministic_seeded, _Tag.dynamic_output_shape, _Tag.data_dependent_output}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any

    @staticmethod
    def of(tensor: Any) -> _Layout:
        strides = [hint(x) for x in tensor.stride()]
        return _Layout(shape_of(tensor), tuple(strides), tensor.dtype, tensor.device)

    @property
    def steps(self) -> list[int]:
        """The strides that an index ever multiplies."""
        return [stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]

    @property
    def is_permuted(self) -> bool:
        steps = [x for x in self.steps if x]
        return steps != sorted(steps, reverse=True)

    def filled(self, value: int) -> Any:
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return torch.full((span,), value, dtype=self.dtype, device=self.device).as_strided(self.shape, self.strides)


@contextlib.contextmanager
def eager_strides(fake_mode: Any) -> Iterator[None]:
    """Corrects the results of each op on this mode's tensors."""
    original, is_nested = fake_mode.dispatch, False

    def empty(like: Any, order: list[int]) -> Any:
        with fake_mode:
            return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)

    def dispatch(op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        nonlocal is_nested
        keywords = keywords or {}
        if is_nested or not _may_be_traced_wrongly(op):
            return original(op, types, arguments, keywords)
        is_nested = True
        try:
            return _corrected(op, arguments, keywords, original(op, types, arguments, keywords), empty)
        finally:
            is_nested = False

    fake_mode.dispatch = dispatch
    try:
        yield
    finally:
        fake_mode.dispatch = original


def with_eager_strides(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """The copy costs nothing, because it fuses with the op's last step."""

    def copy(x: Any, order: list[int]) -> Any:
        return torch.ops.aten.copy.default(torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device), x)

    def decompose(*arguments: Any, **keywords: Any) -> Any:
        return _corrected(op, arguments, keywords, decomposition(*arguments, **keywords), copy)

    return decompose


@functools.cache
def _may_be_traced_wrongly(op: Any) -> bool:
    if getattr(op, "namespace", None) != "aten" or op.is_view or op._schema.is_mutable or _NOT_RUN & set(op.tags):
        return False
    if op in LOWERINGS:
        return LOWERINGS[op].kind in (Kind.POINTWISE, Kind.OTHER)
    return op in decomposition_table or _Tag.pointwise in op.tags


def _corrected(op: Any, arguments: Any, keywords: Any, result: Any, reorder: Callable[[Any, list[int]], Any]) -> Any:
    traced = tensors_in(result)
    if all(x.ndim < 2 for x in traced):
        return result
    leaves, structure = pytree.tree_flatten((list(arguments), dict(keywords)))
    if any(x.layout != torch.strided or x.is_nested or x.is_meta for x in tensors_in(leaves) + traced):
        return result
    try:
        operands = tuple(_Layout.of(x) if isinstance(x, torch.Tensor) else hint(x) for x in leaves)
        results = [_Layout.of(x) for x in traced]
    except UnsupportedError:  # A size depends on data.
        return result
    layouts = [x for x in operands if isinstance(x, _Layout)]
    if not any(x.is_permuted for x in layouts + results) or any(0 in x.shape for x in layouts):
        return result
    takes_any_integer = op in LOWERINGS or _Tag.pointwise in op.tags  # Others may trust theirs, such as pivots.
    if not (takes_any_integer or all(x.dtype.is_floating_point or x.dtype.is_complex for x in layouts)):
        return result
    replaced = {
        id(x): reorder(x, order)
        for x, layout, (eager, order) in zip(traced, results, _run(op, structure, *operands), strict=False)
        if order and eager.shape == layout.shape and eager.steps != layout.steps
    }
    return pytree.tree_map(lambda x: replaced.get(id(x), x), result) if replaced else result


@functools.lru_cache(maxsize=4096, typed=True)
def _run(op: Any, structure: Any, *operands: Any) -> list[tuple[_Layout, list[int] | None]]:
    """The layout of each real result, and its order of axes if it is dense."""
    value = int(_Tag.pointwise in op.tags or op is torch.ops.aten.floor_divide.default)  # A divisor, or an index.

    def run() -> list[tuple[_Layout, list[int] | None]]:
        try:
            leaves = [x.filled(value) if isinstance(x, _Layout) else x for x in operands]
            arguments, keywords = pytree.tree_unflatten(leaves, structure)
            results = tensors_in(op(*arguments, **keywords))
        except (RuntimeError, IndexError, ValueError):  # Eager mode has no result to follow, or no room for one.
            return []
        return [(_Layout.of(x), list(memory_order(x) or range(x.ndim)) if is_dense(x) else None) for x in results]

    return run_eagerly(run)
