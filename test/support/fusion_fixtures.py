"""Fixtures for the folders that test fused functions."""

import numpy as np
import pytest

from support.random_graphs import poisoned_outputs


@pytest.fixture(autouse=True)
def poison():
    with poisoned_outputs(), np.errstate(all="ignore"):
        yield


@pytest.fixture
def random():
    """Makes arrays of normal numbers."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)
