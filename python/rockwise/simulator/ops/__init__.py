"""What each op does. Importing a module here enters its ops in `DEFINITIONS`."""

from rockwise.simulator.ops import (  # noqa: F401
    arithmetic,
    buffers,
    copies,
    inline_ptx,
    intrinsics,
    lane_exchanges,
    matrix,
    memory,
    synchronisation,
    tcgen05,
    threads,
    vectors,
    wgmma,
)
from rockwise.simulator.ops.table import DEFINITIONS

__all__ = ["DEFINITIONS"]
