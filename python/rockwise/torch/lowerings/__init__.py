"""What each ATen op is, in Rockwise's functions.

A lowering takes the op's arguments, with traced tensors and sizes, which may be symbolic. It need not mind the
result's dtype or strides: the caller rounds to the one, as eager mode does after each op, and arranges the other.
"""

from rockwise.torch.attention import ATTENTION, ATTENTION_BACKWARD, ATTENTION_GRADIENTS
from rockwise.torch.attention_calls import ATTENTION_CALL, ATTENTION_CALL_GRADIENTS
from rockwise.torch.functions import OPS
from rockwise.torch.lowerings import (  # noqa: F401  (Each enters its lowerings in the table.)
    arrangements,
    convolutions,
    creation,
    flex_attention,
    images,
    indexing,
    pointwise,
    products,
    quantised,
    reductions,
    scans,
    searches,
    special,
    views,
    windows,
)
from rockwise.torch.lowerings.table import LOWERINGS, Kind, Lowering

__all__ = ["LOWERINGS", "Kind"]

LOWERINGS.update(
    {
        op.overload: Lowering(Kind.OTHER, op.run)
        for op in (
            *OPS.values(),
            ATTENTION,
            ATTENTION_BACKWARD,
            ATTENTION_GRADIENTS,
            ATTENTION_CALL,
            ATTENTION_CALL_GRADIENTS,
        )
    }
)
