"""The language that kernels are written in: `from rockwise import lang as rl`.

A kernel's Python function runs once, at compile time, and each call in it adds blockwise ops.
"""

from rockwise.lang.gemm import Accumulator, accumulator, gemm, prefetch_operands
from rockwise.lang.indexing import gather, scatter
from rockwise.lang.loops import cluster_rank, grid, loop, pipelined, tiles, when
from rockwise.lang.math import (
    abs,
    bitcast,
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
from rockwise.lang.memory import barrier, fill, load, load_shared, prefetch, shared, store
from rockwise.lang.parameters import Constant, InOut, Input, Output
from rockwise.lang.printing import printf
from rockwise.lang.reductions import max, min, prod, reduce, sum
from rockwise.lang.register_tiles import Tile, coordinates, full, maximum, minimum, where
from rockwise.lang.views import View
from rockwise.layout.expr import ceil_div

__all__ = [
    "Accumulator",
    "Constant",
    "InOut",
    "Input",
    "Output",
    "Tile",
    "View",
    "abs",
    "accumulator",
    "barrier",
    "bitcast",
    "ceil",
    "ceil_div",
    "cluster_rank",
    "coordinates",
    "copysign",
    "cos",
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
    "full",
    "gather",
    "gemm",
    "grid",
    "isinf",
    "isnan",
    "load",
    "load_shared",
    "log",
    "log1p",
    "log2",
    "loop",
    "max",
    "maximum",
    "min",
    "minimum",
    "pipelined",
    "pow",
    "prefetch",
    "prefetch_operands",
    "printf",
    "prod",
    "reduce",
    "round",
    "rsqrt",
    "scatter",
    "shared",
    "sigmoid",
    "sin",
    "sqrt",
    "store",
    "sum",
    "tanh",
    "tiles",
    "trunc",
    "when",
    "where",
]


def __dir__() -> list[str]:
    return __all__
