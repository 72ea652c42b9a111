"""Attention and its gradients: maps their arrays onto the kernels, without a copy."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rockwise.abi.configs import AttentionBackwardConfig
from rockwise.base.dtypes import bool_, i32
from rockwise.base.matmul_rules import result_dtype
from rockwise.base.symbolic import Size, is_always_one, maximum, minimum, size_class
from rockwise.kernels.attention.config import (
    MAX_SPLITS,
    AttentionSpec,
    choose_config,
    choose_splits,
    classify_rows,
    other_configs,
)
from rockwise.kernels.attention.operands import Mapped, sequence_spec
from rockwise.kernels.attention.variants import STREAMED, backward_kernel, forward_kernel
from rockwise.kernels.family import Buffer, Filling, OpaqueFamily, OpaqueProblem, Trial
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.attention.calls import ATTENTION, ATTENTION_BACKWARD
from rockwise.ops.attention.options import ROW_MAJOR
from rockwise.ops.attention.subgraphs import PACKED_MASK, Captured, Step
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


class AttentionFamily(OpaqueFamily):
    name, ops = "attention", (ATTENTION, ATTENTION_BACKWARD)

    def default_config(self, problem: OpaqueProblem, target: Target) -> AttentionChoice:
        mapped = _Attention(problem)
        if not (spec := mapped.spec).can_split:
            return AttentionChoice()
        tiles, length = size_class(math.prod(mapped.arrays["q"].shape[:2]), _TILES), size_class(mapped.keys, _KEYS)
        config = choose_config(target.arch, spec, "out")
        return AttentionChoice(splits=choose_splits(config, tiles, length, target.multiprocessors))

    def configs(self, problem: OpaqueProblem, target: Target) -> Iterator[AttentionChoice]:
        yield (default := self.default_config(problem, target))
        mapped, arch = _Attention(problem), target.arch
        arrays, spec = mapped.arrays, mapped.spec
        if spec.can_split:
            most = max(min(MAX_SPLITS, mapped.keys // _FEWEST_KEYS), 1)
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

    def operations(self, problem: OpaqueProblem) -> Size:
        """Of the scores that the causal diagonal leaves. What other masks hide is data, so it counts too."""
        mapped = _Attention(problem)
        (batch, heads, queries, _), spec, keys = mapped.arrays["q"].shape, mapped.spec, mapped.keys
        hidden = minimum(maximum(keys - 1 - mapped.scalars["diagonal"], 0), keys)  # From the first query.
        rows = 0 if spec.sequences.is_grouped else minimum(hidden, queries)
        scores = batch * heads * (queries * keys - rows * (2 * hidden - rows + 1) // 2)
        return (
            2
            * scores
            * (
                3 * spec.head_size + 2 * spec.value_size
                if "grad" in mapped.arrays
                else spec.head_size + spec.value_size
            )
        )

    def fields(self, config: AttentionChoice) -> dict[str, Any]:
        return (dataclasses.asdict(config.config) if config.config else {}) | {"splits": config.splits}

    def trial(self, problem: OpaqueProblem) -> Trial | None:
        """The scores have a deviation of at most 1, and `lse` is about theirs. So no weight overflows.

        Random data would not show the work that lengths, block lists and a function's integers decide.
        """
        mapped = _Attention(problem)
        arrays, spec = mapped.arrays, mapped.spec
        if (
            spec.sequences.lengths
            or spec.functions.keep is not None
            or any(x.bounds or not x.dtype.is_float for x in spec.functions.captured)
        ):
            return None
        scale = abs(np.int32(mapped.scalars["scale"]).view(np.float32).item())
        factors = Filling(deviation=max(scale * math.sqrt(spec.head_size), 1) ** -0.5)
        fillings = {arrays["q"].array: factors, arrays["k"].array: factors}
        if "grad" in arrays:
            fillings[arrays["lse"].array] = Filling(math.log(arrays["k"].shape[2] + 1) + 0.5, 0.1)
        return Trial(problem, fillings)

    def call(self, problem: OpaqueProblem, config: AttentionChoice, target: Target) -> KernelCall:
        mapped = _Attention(problem)
        spec, mapped.scalars["splits"] = dataclasses.replace(mapped.spec, is_split=config.splits > 1), config.splits
        return mapped.call(
            (backward_kernel if "grad" in mapped.arrays else forward_kernel)(target.arch, spec, config.config)
        )


class _Attention(Mapped):
    def __init__(self, problem: OpaqueProblem) -> None:
        super().__init__(problem)
        options, arrays, is_packed = self.options, self.arrays, self.options.lengths == "packed"
        for name in _RESULTS if "grad" in arrays else ["out"]:
            arrays[name] = _permuted(arrays[name], [*map(options.order.index, ROW_MAJOR)])
        (_, heads, queries, head_size), (_, kv_heads, self.keys, value_size) = arrays["q"].shape, arrays["v"].shape
        page_size = self.keys if "page_table" in arrays else 0
        if page_size:
            self.keys = arrays["page_table"].shape[1] * page_size
        elif is_packed:
            queries, self.keys = self.scalars["most_queries"], self.scalars["most_keys"]
        types, lists = {name: buffer.dtype for name, buffer in arrays.items()}, arrays.get("query_lists")
        lists_vary = (not is_always_one(lists.shape[0]), not is_always_one(lists.shape[1])) if lists else (False, False)
        functions = options.functions
        if "packed_mask" in arrays:
            words = Captured("packed_mask", i32, (*lists_vary, True, True))
            functions = functions.with_keep(Step(PACKED_MASK, bool_, attrs=words))
        self.spec = AttentionSpec(
            dtype=(dtype := result_dtype(types["q"])),
            fp8=None if types["q"] is dtype else types["q"],
            widens_values=types["v"] is not dtype,
            head_size=head_size,
            value_size=value_size,
            sequences=sequence_spec(options, has_own_sizes=is_packed or bool(page_size), page_size=page_size),
            functions=functions,
            epilogue=options.epilogue,
            has_lists=lists is not None,
            lists_vary=lists_vary,
            sinks=Captured("sinks", types["sinks"], (False, True, False, False)) if "sinks" in types else None,
            has_positive_scale=options.has_positive_scale,
            dropout=(types.get("seed"), types.get("offset")) if "dropout" in self.scalars else None,
            has_lse="lse" in arrays,
            out_dtype=None if types["out"] is dtype else types["out"],
            is_nan_without_keys=options.is_nan_without_keys,
            has_softmax=options.has_softmax,
        )
        self.add_band(self.spec.sequences, queries, self.keys)
        if "grad" not in arrays:
            if queries == 1 and heads > kv_heads and not (is_packed or self.spec.lists_vary[1]):
                queries = self._group(heads // kv_heads)
            takes_either = types["q"].bits == 16 and self.spec.sequences.lengths is None and not self.spec.is_wide
            along_keys = tuple(name for name in "kv" if takes_either and _is_transposed(arrays[name]))
            self.spec = dataclasses.replace(self.spec, rows=classify_rows(queries), along_keys=along_keys)
        self.scalars |= {"most_queries": queries, "most_keys": self.keys}

    def _group(self, group: Size) -> Size:
        """The heads of a group become the rows of one tile, so that their keys are read once."""
        spec, kv_heads = self.spec, self.arrays["k"].shape[1]
        self.arrays |= {
            name: _grouped(self.arrays[name], kv_heads) for name in ("q", "out", "lse") if name in self.arrays
        }
        if spec.is_plain and not (spec.sinks or spec.epilogue.steps) and self.scalars["diagonal"] >= self.keys - 1:
            self.scalars["diagonal"] = self.keys
        else:
            self.spec = dataclasses.replace(spec, sequences=dataclasses.replace(spec.sequences, is_grouped=True))
        return group


def _has_aligned_rows(buffer: Buffer) -> bool:
    *strides, last = buffer.layout.strides
    counts = buffer.offset, buffer.shape[-1], *strides
    return buffer.is_aligned and last == 1 and all(x * buffer.dtype.bytes % CHUNK_BYTES == 0 for x in counts)


def _is_transposed(buffer: Buffer) -> bool:
    """As the weights of a linear layer are, where they stand for v."""
    return is_always_one(buffer.layout.strides[2]) and not is_always_one(buffer.layout.strides[3])


def _permuted(buffer: Buffer, axes: list[int]) -> Buffer:
    return buffer._replace(shape=tuple(buffer.shape[x] for x in axes), strides=tuple(buffer.strides[x] for x in axes))


def _grouped(buffer: Buffer, kv_heads: Size) -> Buffer:
    """From (batch, heads, 1, ...) to (batch, kv heads, group, ...)."""
    (batch, heads, _, *rest), (batch_stride, stride, _, *strides) = buffer.shape, buffer.layout.strides
    group = heads // kv_heads
    return buffer._replace(
        shape=(batch, kv_heads, group, *rest), strides=(batch_stride, group * stride, stride, *strides)
    )
