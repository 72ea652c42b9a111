"""Attention and its gradients: maps their arrays onto the kernels, without a copy."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rockwise.abi.configs import AttentionBackwardConfig
from rockwise.base.symbolic import Size, size_class
from rockwise.kernels.attention.config import (
    MAX_SPLITS,
    AttentionSpec,
    choose_config,
    choose_splits,
    classify_rows,
    other_configs,
)
from rockwise.kernels.attention.variants import STREAMED, backward_kernel, forward_kernel
from rockwise.kernels.family import Buffer, Filling, OpaqueFamily, OpaqueProblem, Trial
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.attention import ATTENTION, ATTENTION_BACKWARD, ROW_MAJOR
from rockwise.runtime.kernel_call import KernelCall
from rockwise.runtime.simulation import Target

_RESULTS = ("dq", "dk", "dv")
# The classes of symbolic sizes. The count of splits is an argument, so they need no kernels of their own.
_KEYS, _TILES = (511, 1024, 2048, 4096, 8192, 16384), (8, 32, 64, 128, 1024)
_FEWEST_KEYS = 64  # In a split that the tuner tries.


@dataclasses.dataclass(frozen=True)
class AttentionChoice:
    config: Any = None  # An `AttentionConfig` or an `AttentionBackwardConfig`. With None, each variant has its default.
    splits: int = 1


class _Mapped(NamedTuple):
    arrays: dict[str, Buffer]
    spec: AttentionSpec
    diagonal: Size


class AttentionFamily(OpaqueFamily):
    name, ops = "attention", (ATTENTION, ATTENTION_BACKWARD)

    def default_config(self, problem: OpaqueProblem, target: Target) -> AttentionChoice:
        arrays, spec, _ = _mapped(problem)
        if spec.rows != "few":
            return AttentionChoice()
        tiles, length = size_class(math.prod(arrays["q"].shape[:2]), _TILES), size_class(arrays["k"].shape[2], _KEYS)
        config = choose_config(target.arch, spec, "out")
        return AttentionChoice(splits=choose_splits(config, tiles, length, target.multiprocessors))

    def configs(self, problem: OpaqueProblem, target: Target) -> Iterator[AttentionChoice]:
        yield (default := self.default_config(problem, target))
        (arrays, spec, _), arch = _mapped(problem), target.arch
        if spec.rows == "few":
            most = max(min(MAX_SPLITS, arrays["k"].shape[2] // _FEWEST_KEYS), 1)
            counts = {min(2 * default.splits, most), max(default.splits // 2, 1), min(4 * default.splits, most)}
            yield from (AttentionChoice(splits=count) for count in sorted(counts - {default.splits}))
        if not all(_has_aligned_rows(buffer) for name, buffer in arrays.items() if name in STREAMED):
            return
        if "grad" not in arrays:
            yield from (AttentionChoice(config, default.splits) for config in other_configs(arch, spec, "out"))
            return
        usual = AttentionBackwardConfig(dq=choose_config(arch, spec, "dq"), dk_dv=choose_config(arch, spec, "dk dv"))
        for dk_dv, dq in itertools.zip_longest(other_configs(arch, spec, "dk dv"), other_configs(arch, spec, "dq")):
            changes = [{"dk_dv": dk_dv}] * bool(dk_dv) + [{"dq": dq}] * bool(dq)
            changes += [{"dk_dv": dk_dv, "dq": dq}] * bool(dk_dv and dq)
            yield from (AttentionChoice(dataclasses.replace(usual, **change)) for change in changes)

    def fields(self, config: AttentionChoice) -> dict[str, Any]:
        return (dataclasses.asdict(config.config) if config.config else {}) | {"splits": config.splits}

    def trial(self, problem: OpaqueProblem) -> Trial:
        """The scores have a deviation of at most 1, and `lse` is about theirs. So no weight overflows."""
        arrays, spec, _ = _mapped(problem)
        scale = abs(np.int32(problem.scalars[0]).view(np.float32).item())
        factors = Filling(deviation=max(scale * math.sqrt(spec.head_size), 1) ** -0.5)
        fillings = {arrays["q"].array: factors, arrays["k"].array: factors}
        if "grad" in arrays:
            fillings[arrays["lse"].array] = Filling(math.log(arrays["k"].shape[2] + 1) + 0.5, 0.1)
        return Trial(problem, fillings)

    def call(self, problem: OpaqueProblem, config: AttentionChoice, target: Target) -> KernelCall:
        arrays, spec, diagonal = _mapped(problem)
        spec = dataclasses.replace(spec, is_split=config.splits > 1)
        kernel = (backward_kernel if "grad" in arrays else forward_kernel)(target.arch, spec, config.config)
        scalars = *[config.splits] * spec.is_split, diagonal, *problem.scalars
        return KernelCall(kernel, [x.view for x in arrays.values()], scalars, problem.options.names)


def _mapped(problem: OpaqueProblem) -> _Mapped:
    options = problem.options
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
    if "grad" in arrays:
        return _Mapped(arrays, spec, diagonal)
    if queries == 1 and diagonal >= keys - 1 and heads > kv_heads:
        # The heads of a group become the rows of one tile, so that their keys are read once.
        queries, diagonal = heads // kv_heads, keys
        arrays |= {name: _grouped(arrays[name], kv_heads) for name in ("q", "mask", "out", "lse") if name in arrays}
    return _Mapped(arrays, dataclasses.replace(spec, rows=classify_rows(queries)), diagonal)


def _has_aligned_rows(buffer: Buffer) -> bool:
    *strides, last = buffer.layout.strides
    counts = buffer.offset, buffer.shape[-1], *strides
    return buffer.is_aligned and last == 1 and all(x * buffer.dtype.bytes % CHUNK_BYTES == 0 for x in counts)


def _permuted(buffer: Buffer, axes: list[int]) -> Buffer:
    return buffer._replace(shape=tuple(buffer.shape[x] for x in axes), strides=tuple(buffer.strides[x] for x in axes))


def _grouped(buffer: Buffer, kv_heads: Size) -> Buffer:
    """From (batch, heads, 1, ...) to (batch, kv heads, group, ...)."""
    (batch, heads, _, *rest), (batch_stride, stride, _, *strides) = buffer.shape, buffer.layout.strides
    group = heads // kv_heads
    return buffer._replace(
        shape=(batch, kv_heads, group, *rest), strides=(batch_stride, group * stride, stride, *strides)
    )
