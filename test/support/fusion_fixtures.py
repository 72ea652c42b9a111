"""Fixtures for the folders that test fused functions."""

import mmap

import numpy as np
import pytest

from support.random_graphs import poisoned_outputs


def untouchable(*shape, dtype=np.float16):
    """Any access to its data would crash."""
    memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize, prot=0)
    return np.frombuffer(memory, dtype).reshape(shape)


@pytest.fixture(autouse=True)
def poison():
    with poisoned_outputs(), np.errstate(all="ignore"):
        yield


@pytest.fixture
def random():
    """Makes arrays of normal numbers."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)
