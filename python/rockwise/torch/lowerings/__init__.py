"""What each ATen op is, in Rockwise's functions.

A lowering takes the op's arguments, with traced tensors and plain integers. It need not mind the result's dtype or
strides: the caller rounds to the one, as eager mode does after each op, and arranges the other.
"""

from rockwise.torch.functions import OPS
from rockwise.torch.lowerings import arrangements, creation, indexing, pointwise, products, reductions, views  # noqa: F401
from rockwise.torch.lowerings.table import LOWERINGS, Kind, Lowering

__all__ = ["LOWERINGS", "Kind"]

_KINDS = {
    "matmul": Kind.PRODUCT,
    "linear": Kind.PRODUCT,
    "matmul_backward": Kind.CLOSED,
    "linear_backward": Kind.CLOSED,
}
LOWERINGS.update({op.overload: Lowering(_KINDS.get(name, Kind.MEMORY), op.run) for name, op in OPS.items()})
