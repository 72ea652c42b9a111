"""`matmul`: NumPy's rules for operands, mapped onto the batched GEMM kernel without a copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import check_precision, layouts_of, matmul_shape, result_dtype
from rockwise.graph.graph import current_graph
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.arrays import ArrayAdapter, read_array, read_arrays
from rockwise.runtime.binding import check_addresses, check_same_place, check_writable
from rockwise.runtime.device import open_device
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.kernel import Kernel, plan_call
from rockwise.runtime.memory import HOST, Layout, layout_of, row_major_strides
from rockwise.runtime.plan import EmptyPlan, Plan
from rockwise.runtime.simulation import current_settings
from rockwise.targets.archs import Arch

_LABELS = ("a", "b", "out")
_ConfigFields: TypeAlias = tuple[tuple[str, Any], ...]


def matmul_with_config(config: Mapping[str, Any] | None) -> Callable[..., Any]:
    """`matmul`, but with these config fields in place of the choice that it would make for the sizes."""
    fields = tuple(config.items()) if config else None

    def matmul(a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, precision: str | None = None) -> Any:
        """The matrix product, with NumPy's rules for 1-D operands and for broadcasting leading axes.

        It runs on the arrays' GPU and current stream, or in the simulator for host arrays. Sums accumulate in 32 bits
        or more. `out` must have the result's shape and dtype. `precision` may be "tf32" for f32, or "fast" for fp8.
        """
        if current_graph.get() is not None:
            from rockwise.ops.matmul import traced_matmul

            return traced_matmul(a, b, out, out_dtype, precision)
        library, leader, stream, addresses, layouts = read_arrays((a, b) if out is None else (a, b, out), _LABELS)
        dtype = None if out_dtype is None else as_dtype(out_dtype)
        if precision is not None:
            check_precision(precision)
        result = out
        if out is None:
            result = library.empty(leader, *_result_type(layouts[0], layouts[1], dtype))
            address, layout = read_array(result, stream)
            addresses, layouts = (*addresses, address), (*layouts, layout)
        simulated = None
        if layouts[0].device is HOST:
            settings = current_settings()
            simulated = settings.arch, settings.multiprocessors
        _plan(layouts, dtype, precision, fields, simulated).run(addresses, stream, library)
        library.launched(() if out is None else (out,))
        return library.finish(leader, result) if out is None else out

    matmul.__qualname__ = matmul.__name__
    return known_to_pytorch(matmul)


matmul = matmul_with_config(None)


@functools.lru_cache(maxsize=4096)
def _result_type(a: Layout, b: Layout, out_dtype: DType | None) -> tuple[tuple[int, ...], DType]:
    check_same_place(_LABELS, (a, b))
    return matmul_shape(a.shape, b.shape, a.dtype, b.dtype), out_dtype or result_dtype(a.dtype)


class _Axis(NamedTuple):
    """One loop of the product: its length, and each array's stride along it."""

    size: int
    a: int
    b: int
    c: int

    def absorb(self, outer: _Axis) -> _Axis | None:
        """One axis that covers this one and `outer`, if the strides allow it."""
        if self.size == 1:
            return outer
        if outer[1:] == tuple(stride * self.size for stride in self[1:]):
            return self._replace(size=self.size * outer.size)
        return None

    def swapped(self) -> _Axis:
        return _Axis(self.size, self.b, self.a, self.c)


@dataclass(frozen=True)
class _Product:
    """c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n]"""

    batch: tuple[_Axis, ...]
    m: _Axis
    n: _Axis
    k: _Axis

    @classmethod
    def of(cls, a: Layout, b: Layout, c: Layout) -> _Product:
        """The product with as few batch axes as the strides allow, the longest of them last."""
        a_strides, b_strides, c_strides = list(a.strides), list(b.strides), list(c.strides)
        n = _Axis(b.shape[-1], 0, b_strides.pop(), c_strides.pop()) if len(b.shape) > 1 else _Axis(1, 0, 0, 0)
        k = _Axis(a.shape[-1], a_strides.pop(), b_strides.pop(), 0)
        m = _Axis(a.shape[-2], a_strides.pop(), 0, c_strides.pop()) if len(a.shape) > 1 else _Axis(1, 0, 0, 0)
        padding = [0] * len(c_strides)  # An array that lacks a batch axis has stride 0 along it.
        columns = c.shape[: len(c_strides)], a_strides, b_strides, c_strides
        axes = [_Axis(*axis) for axis in zip(*([*padding, *x][len(x) :] for x in columns), strict=True)]
        batch: list[_Axis] = []
        for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.c)):
            # Matrices that share their b are just more rows, and that fills the tiles better.
            if axis.b == 0 and (rows := m.absorb(axis)):
                m = rows
            elif batch and (merged := batch[-1].absorb(axis)):
                batch[-1] = merged
            else:
                batch.append(axis)
        return cls(tuple(sorted(batch)) or (_Axis(1, 0, 0, 0),), m, n, k)

    @property
    def writes_columns(self) -> bool:
        """The fast epilogue writes rows, and the rows of the transposed product are the columns of this one."""
        return self.m.c == 1 and self.n.c != 1

    def key(self, dtype: DType, out_dtype: DType, precision: str | None) -> GemmKey:
        m, n, k = self.m, self.n, self.k
        a_layout, b_layout = layouts_of((m.a, k.a), (k.b, n.b))
        sizes = self.batch[-1].size, m.size, n.size, k.size
        return GemmKey.of(sizes, dtype, out_dtype, a_layout, b_layout, precision)

    def transposed(self) -> _Product:
        """The same sums, read as the product of b's transpose by a's."""
        return _Product(tuple(x.swapped() for x in self.batch), self.n.swapped(), self.m.swapped(), self.k.swapped())


@functools.lru_cache(maxsize=4096)
def _plan(
    layouts: tuple[Layout, ...],
    out_dtype: DType | None,
    precision: str | None,
    config: _ConfigFields | None,
    simulated: tuple[Arch, int] | None,
) -> Plan:
    a, b, c = layouts
    _check_out(layouts, out_dtype)
    if c.is_empty:
        return EmptyPlan()

    product = _Product.of(a, b, c)
    if is_transposed := product.writes_columns:
        product, a, b = product.transposed(), b, a
    *outer, batch = product.batch
    m, n, k = product.m, product.n, product.k
    matrices = (
        a.view((batch.size, m.size, k.size), (batch.a, m.a, k.a)),
        b.view((batch.size, k.size, n.size), (batch.b, k.b, n.b)),
        c.view((batch.size, m.size, n.size), (batch.c, m.c, n.c)),
    )
    problem = product.key(a.dtype, c.dtype, precision)
    if simulated is None:
        device = open_device(c.device)
        kernel = _choose_kernel(problem, config, device.arch, device.multiprocessors, device.name)
    else:
        kernel = _choose_kernel(problem, config, *simulated, None)
    plan = plan_call(kernel, matrices, ("b", "a", "out") if is_transposed else _LABELS)
    if outer:
        return _LoopPlan(plan, layouts, tuple(outer), is_transposed)
    return _TransposedPlan(plan) if is_transposed else plan


def _check_out(layouts: Sequence[Layout], out_dtype: DType | None) -> None:
    a, b, c = layouts
    check_same_place(_LABELS, layouts)
    shape, dtype = _result_type(a, b, out_dtype)
    if c.shape != shape:
        raise ArgumentError(f"out has shape {c.shape}, but the product of {a.shape} and {b.shape} has shape {shape}")
    if c.dtype is not dtype:
        advice = "" if out_dtype else f"; pass out_dtype='{c.dtype}' if that is meant"
        raise ArgumentError(f"out has dtype {c.dtype}, but the product has dtype {dtype}{advice}")
    check_writable("out", c)


def key_of_call(layouts: Sequence[Layout], out_dtype: DType | None, precision: str | None) -> GemmKey:
    """What `matmul` looks up in the tuning store, for a and b, and perhaps out."""
    check_precision(precision)
    a, b, *given = layouts
    shape, dtype = _result_type(a, b, out_dtype)
    c = given[0] if given else layout_of(shape, row_major_strides(shape), dtype, a.device)
    _check_out((a, b, c), out_dtype)
    if a.is_empty or b.is_empty:
        raise ArgumentError(f"the product of {a.shape} and {b.shape} has no terms, so there is nothing to tune")
    product = _Product.of(a, b, c)
    return (product.transposed() if product.writes_columns else product).key(a.dtype, dtype, precision)


def _choose_kernel(
    problem: GemmKey, fields: _ConfigFields | None, arch: Arch, multiprocessors: int, device: str | None
) -> Kernel:
    from rockwise.kernels.gemm.calls import default_config, kernel_for
    from rockwise.tuning import store

    store.on_change(_forget_plans)
    tuned = None if fields or device is None else store.tuned_config(problem, arch, device)
    return kernel_for(problem, arch, fields or tuned or default_config(problem, arch, multiprocessors))


def _forget_plans() -> None:
    _plan.cache_clear()


@dataclass(frozen=True)
class _TransposedPlan:
    plan: Plan

    def run(self, addresses: tuple[int, ...], stream: int, library: ArrayAdapter | None = None) -> None:
        a, b, c = addresses
        self.plan.run((b, a, c), stream, library)


@dataclass(frozen=True)
class _LoopPlan:
    """One launch for each index of the batch axes that the kernel's own batch axis cannot cover."""

    plan: Plan
    layouts: tuple[Layout, ...]
    axes: tuple[_Axis, ...]
    is_transposed: bool

    def run(self, addresses: tuple[int, ...], stream: int, library: ArrayAdapter | None = None) -> None:
        # Each launch sees only its own slices, and one's output may be another's input.
        check_addresses(_LABELS, ("input", "input", "output"), self.layouts, addresses)
        a, b, c = addresses
        if self.is_transposed:
            a, b = b, a
        input_bytes, output_bytes = self.layouts[0].dtype.bytes, self.layouts[2].dtype.bytes
        for indices in itertools.product(*(range(axis.size) for axis in self.axes)):
            steps = list(zip(indices, self.axes, strict=True))
            slices = (
                a + input_bytes * sum(index * axis.a for index, axis in steps),
                b + input_bytes * sum(index * axis.b for index, axis in steps),
                c + output_bytes * sum(index * axis.c for index, axis in steps),
            )
            self.plan.run(slices, stream, library)
