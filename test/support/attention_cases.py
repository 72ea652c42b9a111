"""Attention and its gradients in float64 NumPy, and random operands to check against them."""

import ml_dtypes
import numpy as np

import rockwise as rw
from support import philox

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e4m3fnuz": ml_dtypes.float8_e4m3fnuz}
DTYPES |= FP8
TOLERANCES = {"f16": 3e-3, "bf16": 2e-2, "f32": 2e-5}  # Shares of the largest expected value.
TOLERANCES |= dict.fromkeys(FP8, TOLERANCES["bf16"])


def reference(q, k, v, grad, mask=None, causal=False, scale=None, dropout=0.0, seed=None, offset=0, **others):
    """out, lse, dq, dk and dv. For `score_mod` it takes `modified`, which gives the new scores and their slopes.

    `kept` replaces a `mask_mod` whose arrays are on a GPU.
    """
    q, k, v, grad = (x.astype(np.float64) for x in (q, k, v, grad))
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    b, h, i, j = np.ogrid[:batch, :heads, :queries, :keys]
    lengths = np.reshape(others.get("kv_lengths", keys), (-1, 1, 1, 1))
    k, v = (np.repeat(np.where(j.mT < lengths, x, 0), heads // kv_heads, axis=1) for x in (k, v))
    scale = size**-0.5 if scale is None else scale
    scores, inner = q @ k.mT * scale, 1.0
    if cap := others.get("softcap"):
        scores, inner = cap * np.tanh(scores / cap), np.cosh(scores / cap) ** -2
    if modified := others.get("modified"):
        scores, slope = modified(scores, b, h, i, j)
        inner = inner * slope
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(np.float64)
    ahead, (left, right) = j - i - (lengths - queries) * (causal == "bottom-right"), others.get("window", (None, None))
    hidden = (j >= lengths) | (ahead > (0 if causal else np.inf if right is None else right))
    hidden = hidden | (-ahead > (np.inf if left is None else left))
    if mask_mod := others.get("kept", others.get("mask_mod")):
        hidden = hidden | ~mask_mod(b, h, i, j)
    scores, inner = np.where(hidden, -np.inf, scores), np.where(hidden, 0, inner)
    sinks = np.asarray(others.get("sinks", -np.inf), np.float64).reshape(-1, 1, 1)
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-1e300), sinks)
    total = (weights := np.exp(scores - peak)).sum(-1, keepdims=True) + np.exp(sinks - peak)
    weights /= np.where(total == 0, 1, total)
    boost = 1.0
    if dropout:
        uniform = philox.uniform(scores.shape, int(np.ravel(seed)[0]), int(np.ravel(offset)[0]))
        boost = (uniform >= np.float32(dropout)) / (1 - dropout)
    slopes = grad @ v.mT * boost
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) * scale * inner
    with np.errstate(divide="ignore"):
        lse = (peak + np.log(total))[..., 0]

    def over_groups(x):
        return x.reshape(batch, kv_heads, heads // kv_heads, *x.shape[2:]).sum(2)

    return weights * boost @ v, lse, slopes @ k, over_groups(slopes.mT @ q), over_groups((weights * boost).mT @ grad)


def among_nans(values, layout="aligned"):
    """A view with NaN all around it. Its heads lie inside its length, as a projection leaves them."""
    batch, heads, length, size = values.shape
    if layout == "transposed":
        view = np.full((batch, heads, size + 1, length + 3), np.nan, values.dtype)[:, :, 1:, :length].mT
    else:
        start = max(8, 16 // values.itemsize) if layout == "aligned" else 3
        whole = np.full((batch, length + 2, heads, size + 2 * start), np.nan, values.dtype)
        view = whole[:, 1:-1, :, start:-start].transpose(0, 2, 1, 3)
    view[...] = values
    return view


def operands(shape, dtype, layout="aligned"):
    """q, k, v and grad, for the shape (batch, heads, kv heads, queries, keys, head size, value size)."""
    batch, heads, kv_heads, queries, keys, size, value_size = shape
    shapes = (heads, queries, size), (kv_heads, keys, size), (kv_heads, keys, value_size), (heads, queries, value_size)
    random = np.random.default_rng(shape)
    return [among_nans(random.normal(size=(batch, *x)).astype(DTYPES[dtype]), layout) for x in shapes]


def check(shape, dtype, *, layout="aligned", backward=True, place=lambda x: x, fetch=lambda x: x, **options):
    """`place` takes an array to where the calls run, and `fetch` brings one back. Gives the results."""
    arrays = operands(shape, dtype, layout)
    for sequence, length in enumerate(options.get("kv_lengths", ())):
        arrays[1][sequence, :, length:] = arrays[2][sequence, :, length:] = np.nan
    q, k, v, grad = map(place, arrays)
    placed = {
        name: place(x) if isinstance(x, np.ndarray) else x
        for name, x in options.items()
        if name not in ("modified", "kept")
    }
    results = rw.attention(q, k, v, return_lse=True, **placed)
    if backward:
        results += rw.attention_backward(grad, q, k, v, *results, **placed)
    results = [fetch(x) for x in results]
    for name, result, expected in zip(("out", "lse", "dq", "dk", "dv"), results, reference(*arrays, **options)):  # noqa: B905
        wanted = "f32" if name == "lse" else "bf16" if dtype in FP8 else dtype
        assert (result.shape, result.dtype) == (expected.shape, DTYPES[wanted]), name
        of_lse = 3e-3 if dtype in FP8 else 1e-4  # Hopper sums products of fp8 in about 14 bits.
        tolerance = of_lse if name == "lse" else TOLERANCES[dtype] * max(abs(expected).max(initial=0), 0.1)
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=tolerance, err_msg=name)
    return results
