"""`attention_kernel`: attention for a given arch, to save or to write as C."""

from __future__ import annotations

from typing import Any, Literal

from rockwise.api.gemm_kernel import size_or_name
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.fusion.graph_kernel import graph_kernel
from rockwise.fusion.parameters import ArrayParameter, ScalarParameter
from rockwise.graph.tensor import Tensor
from rockwise.ops.attention.functions import attention
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch, find_arch


def attention_kernel(
    batch: int | None = None,
    heads: int | None = None,
    queries: int | None = None,
    keys: int | None = None,
    head_size: int = 128,
    dtype: Any = "f16",
    arch: str | Arch = "sm_90a",
    *,
    kv_heads: int | Literal["heads"] | None = "heads",
    value_size: int | None = None,
    mask: Any = None,
    **options: Any,
) -> Kernel:
    """A kernel for `rw.attention(q, k, v, **options)`. A size of None, but for a head's, is taken at run time.

    `mask` is the dtype of a mask, which the kernel takes after v. With `dropout` it takes a seed and an offset last.
    """
    if head_size is None:
        raise ArgumentError("head_size is None, but a kernel is compiled for one head size")
    if given := [name for name in ("seed", "offset") if name in options]:
        raise ArgumentError(f"the kernel takes the {given[0]} at each call, so attention_kernel does not")
    sizes = {"batch": batch, "heads": heads, "queries": queries, "keys": keys, "head_size": head_size}
    b, h, m, n, depth = (size_or_name(*each) for each in sizes.items())
    groups = h if kv_heads == "heads" else size_or_name("kv_heads", kv_heads)
    width = depth if value_size is None else size_or_name("value_size", value_size)
    shapes = {"q": (b, h, m, depth), "k": (b, groups, n, depth), "v": (b, groups, n, width)}
    parameters: list[ArrayParameter | ScalarParameter] = [
        ArrayParameter(name, as_dtype(dtype), shape, has_any_pitch=True) for name, shape in shapes.items()
    ]
    if mask is not None:
        parameters.append(ArrayParameter("mask", as_dtype(mask), (b, h, m, n), has_any_strides=True))
    if options.get("dropout"):
        parameters += [ScalarParameter("seed", 0), ScalarParameter("offset", 0)]

    def build(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
        results = attention(q, k, v, **{x.name: y for x, y in zip(parameters[3:], others, strict=True)}, **options)
        return results if isinstance(results, tuple) else (results,)

    # One count of heads has to be a multiple of the other in the examples too.
    examples = {"heads": 4 * groups if isinstance(groups, int) else 32, "kv_heads": h if isinstance(h, int) else 8}
    names = ("out", "lse") if options.get("return_lse") else ("out",)
    return graph_kernel(
        "attention",
        parameters,
        build,
        find_arch(arch),
        examples=examples,
        is_tuned_to_examples=False,
        result_names=names,
    )
