"""`matmul` on arrays. It is a fused function of one op, whose programs a warm call finds by a shorter way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import check_precision, matmul_shape, result_dtype
from rockwise.fusion.compiled_graph import CompiledGraph, tuned_or_default
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, current_graph
from rockwise.graph.tensor import Tensor
from rockwise.kernels.family import Family
from rockwise.kernels.gemm.choice import config_to_change
from rockwise.kernels.gemm.config import names_tcgen05, with_fields
from rockwise.kernels.gemm.family import GemmFamily
from rockwise.kernels.gemm.key import GemmKey
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops import matmul as ops
from rockwise.runtime.arrays import read_array, read_arrays
from rockwise.runtime.binding import check_same_place
from rockwise.runtime.interception import known_to_pytorch
from rockwise.runtime.memory import HOST, Layout, layout_of, row_major_strides
from rockwise.runtime.program import InputArray, Program
from rockwise.runtime.simulation import Target, target_at
from rockwise.tuning import store

_LABELS = ("a", "b", "out")


def matmul_with_config(config: Mapping[str, Any] | None) -> Callable[..., Any]:
    """`matmul`, but with these config fields in place of the choice that it would make for the sizes."""
    fields = tuple(config.items()) if config else None

    def matmul(a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, precision: str | None = None) -> Any:
        if current_graph.get() is not None:
            return ops.matmul(a, b, out=out, out_dtype=out_dtype, precision=precision)
        adapter, leader, stream, addresses, layouts = read_arrays((a, b) if out is None else (a, b, out), _LABELS)
        dtype = None if out_dtype is None else as_dtype(out_dtype)
        if precision is not None:
            check_precision(precision)
        result = out
        if out is None:
            result = adapter.empty(leader, *_result_type(layouts[0], layouts[1], dtype))
            address, layout = read_array(result, stream)
            addresses, layouts = (*addresses, address), (*layouts, layout)
        aligned = None
        if (addresses[0] | addresses[1] | addresses[2]) % CHUNK_BYTES:
            aligned = tuple([address % CHUNK_BYTES == 0 for address in addresses])
        simulated = target_at(HOST) if layouts[0].device is HOST else None
        _program(layouts, aligned, dtype, precision, fields, simulated).launch(addresses, stream, adapter, leader)
        adapter.launched(() if out is None else (out,))
        return adapter.finish(leader, result) if out is None else out

    matmul.__qualname__, matmul.__doc__ = matmul.__name__, ops.matmul.__doc__
    return known_to_pytorch(matmul)


matmul = matmul_with_config(None)


@functools.lru_cache(maxsize=4096)
def _result_type(a: Layout, b: Layout, out_dtype: DType | None) -> tuple[tuple[int, ...], DType]:
    check_same_place(_LABELS, (a, b))
    return matmul_shape(a.shape, b.shape, a.dtype, b.dtype), out_dtype or result_dtype(a.dtype)


@functools.lru_cache(maxsize=4096)
def _program(
    layouts: tuple[Layout, ...],
    aligned: tuple[bool, ...] | None,
    out_dtype: DType | None,
    precision: str | None,
    fields: tuple[tuple[str, Any], ...] | None,
    simulated: Target | None,
) -> Program:
    check_same_place(_LABELS, layouts)
    target = simulated or target_at(layouts[0].device)
    choose = functools.partial(_with_fields, dict(fields)) if fields else tuned_or_default
    return _compiled(layouts, aligned, out_dtype, precision, target, choose).program


store.on_change(_program.cache_clear)


def _compiled(
    layouts: Sequence[Layout],
    aligned: Sequence[bool] | None,
    out_dtype: DType | None,
    precision: str | None,
    target: Target,
    choose: Callable[..., Any] = tuned_or_default,
) -> CompiledGraph:
    with (graph := Graph()).being_traced():
        a, b, out = (
            Tensor(nodes.argument(x, y.shape, y.dtype, y.strides), is_input=True) for x, y in enumerate(layouts)
        )
        ops.matmul(a, b, out=out, out_dtype=out_dtype, precision=precision)
    inputs = list(map(InputArray, _LABELS, layouts))
    return CompiledGraph(graph, inputs, aligned or [True] * 3, layouts[0].device, target, choose_config=choose)


def _with_fields(fields: Mapping[str, Any], family: Family, problem: Any, target: Target) -> Any:
    """They mean the same for any sizes."""
    if not isinstance(family, GemmFamily):
        return family.default_config(problem, target)
    key = problem.key()
    options = {"a_layout": key.a_layout, "b_layout": key.b_layout, "precision": key.precision}
    config = with_fields(config_to_change(target.arch, problem.a.dtype, **options), fields)
    if target.specific is not None and names_tcgen05(config):
        raise ArgumentError(f"for tcgen05, tune this product, or build it with gemm_kernel(arch='{target.specific}')")
    return config


def key_of_call(layouts: Sequence[Layout], out_dtype: DType | None, precision: str | None) -> GemmKey:
    """What `matmul` looks up in the tuning store, for a and b, and perhaps out."""
    a, b, *given = layouts
    shape, dtype = _result_type(a, b, out_dtype)
    check_same_place(_LABELS, layouts)
    c = given[0] if given else layout_of(shape, row_major_strides(shape), dtype, a.device)
    compiled = _compiled((a, b, c), None, out_dtype, precision, target_at(HOST))
    if a.is_empty or b.is_empty:
        raise ArgumentError(f"the product of {a.shape} and {b.shape} has no terms, so there is nothing to tune")
    return next(x.problem.key() for x in compiled.kernels if isinstance(x.family, GemmFamily))
