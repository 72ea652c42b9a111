"""The problems that rocmlir-gen's flags describe: GEMMs, convolutions and attention."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rockwise.api.conv_geometry import DTYPES, ConvGeometry, conv_geometry
from rockwise.api.problems import AttentionCall, Key, gemm_key
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.kernels.gemm.key import GemmKey
from rockwise.tuning.gemm_rows import GEMM_FORMAT
from rockwise.tuning.suite_files import boolean, dtype_among, one_of, positive_integer, whole_number

_Values = Mapping[str, Any]
_DIRECTIONS = {"": "forward", "_bwd_data": "data", "_bwd_weight": "weight"}


class _Operation(NamedTuple):
    readers: Mapping[str, Callable[[str], Any]]
    required: Sequence[str]
    key: Callable[[_Values], Key]


def key_of_flags(flags: Mapping[str, str], spellings: Mapping[str, str]) -> Key:
    """Without `-operation`, the flags of the sizes say which is meant."""

    def value(name: str, read: Callable[[str], Any]) -> Any:
        try:
            return read(flags[name])
        except ValueError as error:
            raise ArgumentError(f"{spellings[name]} is '{flags[name]}', which {error}") from None

    if "operation" in flags:
        kind = value("operation", one_of(*_OPERATIONS))
    else:
        kind = max(_OPERATIONS, key=lambda each: len(flags.keys() & set(_OPERATIONS[each].required)))
    readers, required, key = _OPERATIONS[kind]
    if unknown := [name for name in flags if name not in (*readers, "operation")]:
        raise ArgumentError(f"unknown flag '{spellings[unknown[0]]}'; the flags of {kind} are -{' -'.join(readers)}")
    values = {name: value(name, read) for name, read in readers.items() if name in flags}
    _require(values, required)
    return key({**values, "operation": kind})


def _require(values: _Values, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in values]:
        raise ArgumentError(f"the line lacks -{missing[0]}")


def _gemm_dtype(text: str) -> str:
    if re.fullmatch(r"(fp8|bf8)(_(fp8|bf8))?", text.lower()):
        raise ValueError("means another type on each arch; write e4m3, e5m2, e4m3fnuz or e5m2fnuz")
    return GEMM_FORMAT.columns["dtype"].read(text)


def _gemm(values: _Values) -> GemmKey:
    orders = [
        axes[::-1] if values.get(f"trans{x}") else axes for x, axes in zip("abc", ("mk", "kn", "mn"), strict=True)
    ]
    sizes = values.get("g", 1), values["m"], values["n"], values["k"]
    return gemm_key(sizes, values["t"], values.get("out_datatype"), orders)


def _conv(values: _Values) -> ConvGeometry:
    """rocMLIR has the depth as the last spatial axis."""
    axes = "hwd" if any(re.search("_d(_|$)", name) for name in values) else "hw"
    _require(values, [f"{name}_{axis}" for name in ("in", "fil") for axis in axes])
    sizes, taps, strides, dilations = (
        [values.get(f"{name}_{axis}", 1) for axis in axes] for name in ("in", "fil", "conv_stride", "dilation")
    )
    padding, groups = [_widths(values, f"padding_{axis}") for axis in axes], values.get("g", 1)
    layouts = {name: _layout(values, name, len(axes), groups) for name in ("in_layout", "fil_layout", "out_layout")}
    if len(set(layouts.values())) > 1:
        last, first = (next(name for name in layouts if layouts[name] == x) for x in ("nhwc", "nchw"))
        raise ArgumentError(f"-{last} has the channels last and -{first} does not; all three layouts must agree")
    direction = _DIRECTIONS[re.sub("^conv(2d)?", "", values["operation"])]
    options = taps, values["t"], strides, padding, dilations, groups, layouts["in_layout"], direction
    geometry = conv_geometry(values["batchsize"], sizes, values["in_channels"], values["out_channels"], *options)
    if (given := values.get("out_datatype")) not in (None, wanted := geometry.result_dtype.name):
        raise ArgumentError(f"a convolution of {geometry.dtype} gives {wanted}, not {given}")
    return geometry


def _widths(values: _Values, name: str) -> tuple[int, int]:
    both, sides = values.get(name, 0), (values.get(f"{name}_l", 0), values.get(f"{name}_r", 0))
    if both and any(sides) and sides != (both, both):
        raise ArgumentError(f"-{name} is {both}, but -{name}_l and -{name}_r are {sides[0]} and {sides[1]}")
    return (both, both) if both else sides


def _layout(values: _Values, name: str, rank: int, groups: int) -> str:
    """Spatial axes are digits or letters. In the short form, each array has the letters of the images."""
    if name not in values:
        return "nchw"
    order, pixels = values[name].lower().translate(str.maketrans("hwdyxz", "012012")), "012"[:rank]
    order = order.replace("k", "n" if name == "fil_layout" else "c")
    order = re.sub("g" if groups == 1 else "^g" if name == "fil_layout" else "g(?=c)", "", order, count=1)
    if order not in (layouts := {f"nc{pixels}": "nchw", f"n{pixels}c": "nhwc"}):
        usual = {"in_layout": "ngchw or nhwgc", "fil_layout": "gkcyx or gkyxc", "out_layout": "ngkhw or nhwgk"}[name]
        raise ArgumentError(f"-{name} is '{values[name]}', but its {rank} spatial axes must lie as in {usual}")
    return layouts[order]


def _attention(values: _Values) -> AttentionCall:
    """By default rocMLIR has k as (head size, keys), which is the transpose of ours."""
    heads, kv_heads = values.get("num_heads_q", 1), values.get("num_heads_kv", 1)
    if heads % kv_heads:
        raise ArgumentError(f"-num_heads_q = {heads} is no multiple of -num_heads_kv = {kv_heads}")
    queries, keys, head_size, value_size = (values[name] for name in _ATTENTION_SIZES)
    has_bias = values.get("with_attn_bias", False)
    arrays = ("q", "k", "v", *["bias"] * has_bias)
    return AttentionCall(
        *(values.get("g", 1), heads, kv_heads, queries, keys, head_size, value_size),
        dtype=as_dtype(values["t"]),
        causal=values.get("causal", False),
        return_lse=values.get("return_lse", False),
        has_bias=has_bias,
        transposed=tuple(name for name in arrays if values.get(f"trans{name}", False) != (name == "k")),
    )


def _false(text: str) -> bool:
    if boolean(text):
        raise ValueError("rw.attention has no option for")
    return False


_GEMM = _Operation(
    {
        "t": _gemm_dtype,
        "out_datatype": dtype_among("f64", "f32", "f16", "bf16", "i32", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"),
        **dict.fromkeys(("g", "m", "n", "k"), positive_integer),
        **dict.fromkeys(("transa", "transb", "transc"), boolean),
    },
    ("t", "m", "n", "k"),
    _gemm,
)
_CONV = _Operation(
    {
        "t": dtype_among(*DTYPES),
        "out_datatype": dtype_among("f64", "f32", "f16", "bf16", "i32"),
        **dict.fromkeys(("g", "batchsize", "in_channels", "out_channels"), positive_integer),
        **dict.fromkeys(("in_layout", "fil_layout", "out_layout"), str),
        **{f"{name}_{axis}": positive_integer for name in ("in", "fil", "conv_stride", "dilation") for axis in "hwd"},
        **{f"padding_{axis}{side}": whole_number for axis in "hwd" for side in ("", "_l", "_r")},
    },
    ("t", "batchsize", "in_channels", "out_channels"),
    _conv,
)
_ATTENTION_SIZES = ("seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v")
_ATTENTION = _Operation(
    {
        "t": dtype_among("f32", "f16", "bf16"),
        **dict.fromkeys(("g", "num_heads_q", "num_heads_kv", *_ATTENTION_SIZES, "split_kv"), positive_integer),
        **dict.fromkeys(("causal", "return_lse", "with_attn_bias", "transq", "transk", "transv", "transbias"), boolean),
        **dict.fromkeys(("transo", "with_attn_scale"), _false),
    },
    ("t", *_ATTENTION_SIZES),
    _attention,
)
_OPERATIONS = {
    "gemm": _GEMM,
    **{f"{name}{direction}": _CONV for name in ("conv", "conv2d") for direction in _DIRECTIONS},
    "attention": _ATTENTION,
}
