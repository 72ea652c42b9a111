"""Test data."""

import numpy as np


def poisoned(shape, dtype=np.float32):
    return np.full(shape, 77 if np.dtype(dtype).kind in "iub" else np.nan, dtype)


def whole_numbers(shape, dtype=np.float32, low=-50, high=50, seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)
