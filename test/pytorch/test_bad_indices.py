"""An index that eager mode refuses is an error in the back end too. test/gpu/test_indexing.py has the GPU's side."""

import pytest
import torch
from torch.nn import functional as F

import rockwise as rw


@pytest.mark.parametrize(
    ("function", "negative"),
    [
        (lambda x, index: F.embedding(index, x), -1),
        (lambda x, index: x.long().gather(1, index[:, None]), -1),
        (lambda x, index: x.index_select(1, index), -1),
        (lambda x, index: x.scatter_add(0, index[None], x), -1),
        (lambda x, index: x.scatter(0, index[None], x), -1),
        (lambda x, index: torch.zeros(3, 3).scatter(1, index[:, None], 1.0) * x, -1),
        (lambda x, index: F.cross_entropy(x, index), -1),
        (lambda x, index: F.embedding(index, x)[-1] * 2, -1),
        (lambda x, index: x[index], -4),
        (lambda x, index: x[index, index], -4),
    ],
)
def test_an_index_out_of_range(function, negative):
    compiled, x = torch.compile(function, backend="rockwise", options={"strict": True}), torch.randn(3, 3)
    good = torch.tensor([2, negative + 1, 1])
    torch.testing.assert_close(compiled(x, good), function(x, good))
    for bad in (3, negative):
        with pytest.raises(rw.SimulationError, match="out of range"):
            compiled(x, torch.tensor([2, bad, 1]))
