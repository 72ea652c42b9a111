"""Times scans, sorts and top-k of f32 against eager PyTorch. It needs a GPU and PyTorch.

python tools/time_scans.py [NAME...]
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from timed_rows import Calls, time_rows

import rockwise as rw


def row(function: Callable[[Any, Any], Any], *shape: int) -> Calls:
    """The function takes a library and an array."""
    x = torch.randn(shape)
    return {"Rockwise": lambda: function(rw, x), "eager": lambda: function(torch, x)}


def sort(library: Any, x: Any) -> Any:
    """Both sides find the indices too, as PyTorch always does."""
    return (values_and_indices(x) if library is rw else torch.sort(x))[0]


values_and_indices = rw.fuse(lambda x: (rw.sort(x), rw.argsort(x)))
ROWS = {
    "cumsum-rows": (lambda library, x: library.cumsum(x, 1), 16384, 4096),
    "cumsum-all": (lambda library, x: library.cumsum(x, 0), 1 << 26),
    "cumsum-columns": (lambda library, x: library.cumsum(x, 0), 4096, 16384),
    "top-8": (lambda library, x: library.topk(x, 8)[0], 32768, 128),
    "top-50": (lambda library, x: library.topk(x, 50)[0], 64, 128256),
    "sort-rows": (sort, 8192, 1024),
    "sort-all": (sort, 1 << 22),
}

if __name__ == "__main__":
    time_rows({name: functools.partial(row, *each) for name, each in ROWS.items()})
