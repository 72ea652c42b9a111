"""Matmuls whose results are reduced, and matmuls that lie side by side. Small integers keep their sums exact.

Each function takes the module to compute with first. The references are NumPy's, in float64.
"""

import dataclasses

import numpy as np

from rockwise.kernels.gemm.family import GemmFamily
from rockwise.kernels.gemm.side_by_side import SideBySideFamily

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype=np.float16):
    return RANDOM.integers(-2, 3, shape).astype(dtype)


def _logsumexp(module, x):
    return np.logaddexp.reduce(x, -1) if module is np else module.logsumexp(x, -1)


def _updating(_, y, bias, residual):
    residual += y
    return residual.sum(-2)


def _stored_too(_, y, bias, residual):
    rounded = (y * residual + 1).astype("float16")
    return rounded, rounded.astype("float32").sum(-2) + bias


# They take `x @ w`, a bias and a residual. What lies beyond an edge would change each result, if it counted.
REDUCTIONS = {
    "columns": lambda module, y, bias, residual: module.maximum(y + 1, 0).sum(-2),
    "rows": lambda module, y, bias, residual: ((y + bias + 1) ** 2).mean(-1, keepdims=True),
    "stored too": _stored_too,
    "extremes of rows": lambda module, y, bias, residual: ((-1 - y * y).max(-1), (1 + y * y).min(-1)),
    "extremes of columns": lambda module, y, bias, residual: (-1 - y * y).max(-2) * (1 + y * y).min(-2),
    "counts": lambda module, y, bias, residual: (y >= bias).sum(-2),
    "positions in rows": lambda module, y, bias, residual: (y - 500).argmax(-1),
    "positions in columns": lambda module, y, bias, residual: (y + 500).argmin(-2),
    "variance": lambda module, y, bias, residual: (y + 100).var(-1),
    "logsumexp": lambda module, y, bias, residual: _logsumexp(module, y / 8),
    "update": _updating,
}


def reduced(name):
    return lambda module, x, w, bias, residual: REDUCTIONS[name](module, x @ w, bias, residual)


def layer(m, n, k, batch=(), dtype=np.float16):
    """The arguments of a function from `reduced`."""
    factors = integers(*batch, m, k, dtype=dtype), integers(*batch, k, n, dtype=dtype)
    return *factors, integers(n, dtype=np.float32), integers(*batch, m, n, dtype=np.float32)


def projections(module, x, queries, keys, values, bias):
    return x @ queries.T, module.maximum(x @ keys.T + bias, 0), (x @ values.T).astype("float32")


def heads(m, widths, k):
    """The arguments of `projections`."""
    return integers(m, k), *(integers(n, k) for n in widths), integers(widths[1])


def with_fields(monkeypatch, **fields):
    """Changes the default configs."""
    for family in (GemmFamily, SideBySideFamily):
        choose = family.default_config
        monkeypatch.setattr(family, "default_config", lambda *x, f=choose: dataclasses.replace(f(*x), **fields))


def assert_matches(function, arrays, run):
    """`run` takes the arrays, and may update them."""
    wide = [x.astype(np.float64) for x in arrays]
    expected, results = function(np, *wide), run(*arrays)
    expected, results = ((x if isinstance(x, tuple) else (x,)) for x in (expected, results))
    for result, wanted in zip((*results, *arrays), (*expected, *wide), strict=True):
        assert result.shape == wanted.shape
        # Quotients and logarithms are rounded twice.
        is_exact = np.array_equal(wanted, wanted.round()) and float(np.abs(wanted).max(initial=0)) < 2**24
        tolerance = 0 if is_exact else 2 * np.finfo(result.dtype).eps + 1e-6
        np.testing.assert_allclose(result, wanted.astype(result.dtype), rtol=tolerance, equal_nan=True)
