"""The language that kernels are written in: `from rockwise import lang as rl`.

A kernel's Python function runs once, at compile time, and each call in it adds blockwise ops.
"""

from rockwise.lang.gemm import Accumulator, accumulator, gemm, prefetch_operands
from rockwise.lang.loops import grid, loop, pipelined, tiles, when
from rockwise.lang.memory import barrier, fill, load, load_shared, prefetch, shared, store
from rockwise.lang.printing import printf
from rockwise.lang.reductions import max, min, prod, reduce, sum
from rockwise.lang.register_tiles import Tile, coordinates, full, maximum, minimum, where
from rockwise.lang.views import View
from rockwise.layout.expr import ceil_div

__all__ = [
    "Accumulator",
    "Tile",
    "View",
    "accumulator",
    "barrier",
    "ceil_div",
    "coordinates",
    "fill",
    "full",
    "gemm",
    "grid",
    "load",
    "load_shared",
    "loop",
    "max",
    "maximum",
    "min",
    "minimum",
    "pipelined",
    "prefetch",
    "prefetch_operands",
    "printf",
    "prod",
    "reduce",
    "shared",
    "store",
    "sum",
    "tiles",
    "when",
    "where",
]
