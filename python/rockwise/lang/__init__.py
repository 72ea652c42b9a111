"""The language that kernels are written in: `from rockwise import lang as rl`.

A kernel's Python function runs once, at compile time, and each call in it adds blockwise ops.
"""

from rockwise.lang.atomics import atomic
from rockwise.lang.gemm import Accumulator, accumulator, gemm, operand_layout, prefetch_operands
from rockwise.lang.indexing import gather, scatter
from rockwise.lang.joins import concat
from rockwise.lang.loops import cluster_rank, grid, loop, pipelined, tiles, when
from rockwise.lang.math import (
    abs,
    ceil,
    copysign,
    cos,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    fast_exp2,
    fast_log2,
    fast_reciprocal,
    fast_rsqrt,
    floor,
    fma,
    fmod,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    pow,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
)
from rockwise.lang.memory import barrier, fill, load, load_scalar, load_shared, positions, prefetch, shared, store
from rockwise.lang.packing import bitcast, unpack
from rockwise.lang.parameters import Constant, InOut, Input, Output
from rockwise.lang.printing import printf
from rockwise.lang.reductions import max, min, prod, reduce, sum
from rockwise.lang.register_tiles import Tile, full
from rockwise.lang.scans import argsort, cumsum, scan, sort, topk
from rockwise.lang.tile_functions import coordinates, maximum, minimum, pin, where
from rockwise.lang.views import View
from rockwise.layout.distribution import Distribution as Layout
from rockwise.layout.expr import ceil_div

__all__ = [
    "Accumulator",
    "Constant",
    "InOut",
    "Input",
    "Layout",
    "Output",
    "Tile",
    "View",
    "abs",
    "accumulator",
    "argsort",
    "atomic",
    "barrier",
    "bitcast",
    "ceil",
    "ceil_div",
    "cluster_rank",
    "concat",
    "coordinates",
    "copysign",
    "cos",
    "cumsum",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "fast_exp2",
    "fast_log2",
    "fast_reciprocal",
    "fast_rsqrt",
    "fill",
    "floor",
    "fma",
    "fmod",
    "full",
    "gather",
    "gemm",
    "grid",
    "isinf",
    "isnan",
    "load",
    "load_scalar",
    "load_shared",
    "log",
    "log1p",
    "log2",
    "loop",
    "max",
    "maximum",
    "min",
    "minimum",
    "operand_layout",
    "pin",
    "pipelined",
    "positions",
    "pow",
    "prefetch",
    "prefetch_operands",
    "printf",
    "prod",
    "reduce",
    "round",
    "rsqrt",
    "scan",
    "scatter",
    "shared",
    "sigmoid",
    "sin",
    "sort",
    "sqrt",
    "store",
    "sum",
    "tanh",
    "tiles",
    "topk",
    "trunc",
    "unpack",
    "when",
    "where",
]


def __dir__() -> list[str]:
    return __all__
