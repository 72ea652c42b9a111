"""The definitions of ops, and the functions that build their nodes. All of these work on traced tensors.

`rockwise.api.functions` makes each callable on arrays too.
"""

from rockwise.ops import (  # noqa: F401  (Each enters its functions in the table that tensors use.)
    accumulations,
    attention,
    convolution,
    creation,
    grouped_matmul,
    indexing,
    interpolation,
    kernel_calls,
    losses,
    matmul,
    normalizations,
    pointwise,
    pooling,
    random,
    reductions,
    scaled_matmul,
    scans,
    shapes,
    sorting,
    updates,
)
