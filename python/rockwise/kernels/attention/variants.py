"""The signatures of the attention kernels, and the variants that together take any operands."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from rockwise.abi.configs import AttentionBackwardConfig, AttentionConfig
from rockwise.abi.description import Operand
from rockwise.base.interning import Interned
from rockwise.kernels.attention.backward import backward_parts
from rockwise.kernels.attention.config import AttentionSpec, choose_config
from rockwise.kernels.attention.forward import forward
from rockwise.kernels.attention.operands import function_operands, packed_mask, scalar_operands, with_aligned_captures
from rockwise.lang.assumptions import MAX_32_BIT_INDEX, Assumptions, usual_assumptions
from rockwise.lang.module_builder import variant, variant_in_parts
from rockwise.ops.attention.subgraphs import PACKED_MASK
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch

_QUERIES, _KEYS = ("batch", "heads", "queries"), ("batch", "kv_heads", "keys")
STREAMED = frozenset({"q", "k", "v", "grad"})
_STATISTICS_FIT = f"2 * batch * heads * (queries + 3) <= {MAX_32_BIT_INDEX}"


@Interned
def forward_kernel(arch: Arch, spec: AttentionSpec, tuned: AttentionConfig | None = None) -> Kernel:
    """It takes q, k, v, the optional arrays, out and perhaps lse; and then the scalars.

    `tuned` replaces the config for aligned operands.
    """
    outputs = [Operand("out", (spec.out_dtype or spec.dtype).name, (*_QUERIES, str(spec.value_size)), "output")]
    outputs += [Operand("lse", "f32", _QUERIES, "output")] * spec.has_lse
    splits = [Operand("splits", "i64", (), "scalar")] * spec.is_split
    signature = (*_inputs(spec), *_optional_arrays(spec), *outputs, *splits, *_scalars(spec))
    variants = []
    for case, is_aligned in _cases(signature, spec):
        chosen = tuned if tuned and is_aligned else choose_config(arch, spec, "out", is_aligned=is_aligned)
        variants.append(variant("attention", arch, case, chosen, functools.partial(forward, spec=spec, config=chosen)))
    return Kernel("attention", arch, signature, variants)


@Interned
def backward_kernel(arch: Arch, spec: AttentionSpec, tuned: AttentionBackwardConfig | None = None) -> Kernel:
    """It takes q, k, v, grad, out, lse, the optional arrays, dq, dk and dv; and then the scalars."""
    saved = [Operand(name, spec.dtype.name, (*_QUERIES, str(spec.value_size))) for name in ("grad", "out")]
    saved.append(Operand("lse", "f32", _QUERIES))
    gradients = [Operand(f"d{x.name}", x.dtype, x.shape, "output") for x in _inputs(spec)]
    signature = (
        *_inputs(spec),
        *saved,
        *_optional_arrays(spec),
        *_lists(spec, "key_lists"),
        *gradients,
        *_scalars(spec),
    )
    variants = []
    for case, is_aligned in _cases(signature, spec):
        choose = functools.partial(choose_config, arch, spec, is_aligned=is_aligned)
        chosen = tuned if tuned and is_aligned else AttentionBackwardConfig(dq=choose("dq"), dk_dv=choose("dk dv"))
        fitting = dataclasses.replace(case, requirements=(_STATISTICS_FIT,) if case.index_bits == 32 else ())
        made = variant_in_parts("attention_backward", arch, fitting, chosen, backward_parts(spec, chosen))
        variants.append(dataclasses.replace(made, parts=()) if tuned else made)  # The tuner has compiled it whole.
    return Kernel("attention_backward", arch, signature, variants)


def _inputs(spec: AttentionSpec) -> list[Operand]:
    keys = ("pages", "kv_heads", spec.sequences.page_size) if spec.sequences.page_size else _KEYS
    shapes = {"q": (*_QUERIES, spec.head_size), "k": (*keys, spec.head_size), "v": (*keys, spec.value_size)}
    narrow = dict.fromkeys("qkv" if spec.widens_values else "qk", spec.fp8)
    axes = dict.fromkeys(spec.along_keys, 2)
    return [
        Operand(name, (narrow.get(name) or spec.dtype).name, tuple(map(str, shape)), contiguous_axis=axes.get(name))
        for name, shape in shapes.items()
    ]


def _lists(spec: AttentionSpec, name: str) -> list[Operand]:
    return [Operand(name, "i32", ("list_batch", "list_heads", f"{name}_count", f"{name}_length"))] * spec.has_lists


def _optional_arrays(spec: AttentionSpec) -> Iterator[Operand]:
    yield from function_operands(spec.sequences, spec.all_steps)
    yield from _lists(spec, "query_lists")
    if any(step.op is PACKED_MASK for step in spec.functions.steps):
        yield packed_mask("input")
    if spec.sequences.page_size:
        yield Operand("page_table", "i32", ("batch", "table_entries"))
    if spec.sinks:
        yield Operand("sinks", spec.sinks.dtype.name, ("1", "all_heads", "1", "1"))
    for name, dtype in zip(("seed", "offset"), spec.dropout or (), strict=False):
        if dtype:
            yield Operand(name, dtype.name, ("1", "1"))


def _scalars(spec: AttentionSpec) -> Iterator[Operand]:
    """`dropout_scale` makes up for the weights that are dropped."""
    yield from scalar_operands(spec.sequences, spec.all_steps)
    dtypes = {"scale": "f32"}
    if spec.dropout:
        # These are 64 plain bits. As an i64 they would be indices, and a large seed would slow the kernel down.
        integers = {name: "f64" for name, array in zip(("seed", "offset"), spec.dropout, strict=True) if not array}
        dtypes |= {"dropout": "f32", "dropout_scale": "f32", **integers}
    yield from (Operand(name, dtype, (), "scalar") for name, dtype in dtypes.items())


def _cases(signature: tuple[Operand, ...], spec: AttentionSpec) -> Iterator[tuple[Assumptions, bool]]:
    """Each with whether all of q, k, v and grad are aligned."""
    names, usual = {x.name for x in signature}, usual_assumptions(signature, among=(*STREAMED, "out", "dq", "dk", "dv"))
    for case in (*with_aligned_captures(usual[0], spec.all_steps), *usual):
        yield case, case.aligned >= STREAMED & names
