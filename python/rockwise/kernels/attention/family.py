"""Attention and its gradients: maps their arrays onto the kernels, without a copy."""

from __future__ import annotations

import dataclasses
from typing import Any

from rockwise.base.symbolic import Size, size_class
from rockwise.kernels.attention.config import AttentionSpec, choose_config, choose_splits, classify_rows
from rockwise.kernels.attention.variants import backward_kernel, forward_kernel
from rockwise.kernels.family import Buffer, OpaqueFamily, OpaqueProblem
from rockwise.ops.attention import ATTENTION, ATTENTION_BACKWARD, ROW_MAJOR
from rockwise.runtime.kernel import Kernel
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target

_RESULTS = ("dq", "dk", "dv")
# The classes of symbolic sizes. The count of splits is an argument, so they need no kernels of their own.
_KEYS, _TILES = (511, 1024, 2048, 4096, 8192, 16384), (8, 32, 64, 128, 1024)


class AttentionFamily(OpaqueFamily):
    name, ops = "attention", (ATTENTION, ATTENTION_BACKWARD)

    def call(self, problem: OpaqueProblem, config: Any, target: Target) -> KernelCall:
        options, arch = problem.options, target.arch
        arrays: dict[str, Buffer] = dict(zip(options.names, problem.buffers, strict=True))
        for name in _RESULTS if "grad" in arrays else ["out"]:
            arrays[name] = _permuted(arrays[name], [*map(options.order.index, ROW_MAJOR)])
        (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = arrays["q"].shape, arrays["v"].shape
        types = {name: buffer.dtype for name, buffer in arrays.items()}
        spec = AttentionSpec(
            dtype=types["q"],
            head_size=head_size,
            value_size=value_size,
            mask=types.get("mask"),
            has_positive_scale=options.has_positive_scale,
            dropout=(types.get("seed"), types.get("offset")) if options.has_dropout else None,
            has_lse="lse" in arrays,
        )
        arrays |= {x: arrays[x]._replace(shape=(1, 1), strides=(0, 0)) for x in ("seed", "offset") if x in arrays}
        if mask := arrays.get("mask"):
            arrays["mask"] = mask._replace(shape=(batch, heads, queries, keys), strides=mask.layout.strides)
        diagonal = {None: keys, "top-left": 0, "bottom-right": keys - queries}[options.causal]

        def call(kernel: Kernel, *scalars: Size) -> KernelCall:
            return KernelCall(kernel, [x.view for x in arrays.values()], (*scalars, *problem.scalars), options.names)

        if "grad" in arrays:
            return call(backward_kernel(arch, spec), diagonal)
        if queries == 1 and diagonal >= keys - 1 and heads > kv_heads:
            # The heads of a group become the rows of one tile, so that their keys are read once.
            heads, queries, diagonal = kv_heads, heads // kv_heads, keys
            arrays |= {name: _grouped(arrays[name], kv_heads) for name in ("q", "mask", "out", "lse") if name in arrays}
        spec, splits = dataclasses.replace(spec, rows=classify_rows(queries)), 1
        if spec.rows == "few":
            tiles, length = size_class(batch * heads, _TILES), size_class(keys, _KEYS)
            splits = choose_splits(choose_config(arch, spec, "out"), tiles, length, target.multiprocessors)
        if splits > 1:
            return call(forward_kernel(arch, dataclasses.replace(spec, is_split=True)), splits, diagonal)
        return call(forward_kernel(arch, spec), diagonal)


def _permuted(buffer: Buffer, axes: list[int]) -> Buffer:
    return buffer._replace(shape=tuple(buffer.shape[x] for x in axes), strides=tuple(buffer.strides[x] for x in axes))


def _grouped(buffer: Buffer, kv_heads: Size) -> Buffer:
    """From (batch, heads, 1, ...) to (batch, kv heads, group, ...)."""
    (batch, heads, _, *rest), (batch_stride, stride, _, *strides) = buffer.shape, buffer.layout.strides
    group = heads // kv_heads
    return buffer._replace(
        shape=(batch, kv_heads, group, *rest), strides=(batch_stride, group * stride, stride, *strides)
    )
