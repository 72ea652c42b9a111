"""Attention with huge scores, on operands whose products are exact in f32, so that the problem is well conditioned."""

import numpy as np

import rockwise as rw
from support.attention_cases import DTYPES, TOLERANCES, operands, reference

MAGNITUDES = {"f16": 60_000.0, "bf16": 1.8e19, "f32": 1.8e19}  # Their squares are near the ends of the range.


def huge_operands(shape, dtype):
    """The first column of q and k makes the scores huge, by a factor that differs from row to row.

    Half of the keys tie for the highest score, and the others for the lowest. Small integers in the next columns tell
    them apart, but only in rows whose scores are below 2^24. The last columns reach no score, and make the gradients.
    """
    q, k, v, grad = operands(shape, dtype)
    random, largest = np.random.default_rng(0), MAGNITUDES[dtype]
    k[..., 0] = np.where(random.random(k.shape[:3]) < 0.5, largest, largest * 0.75)
    k[:, :, -k.shape[2] // 3 :, 0] = largest * 0.75  # So the max rises as the keys go by.
    k[..., 1], k[..., 2:4] = 1024, random.integers(-2, 3, (*k.shape[:3], 2))
    q[..., :4] = 0
    sizes = np.exp(random.uniform(np.log(1e4 / largest), np.log(largest), q.shape[:3]))
    sizes[:, :, :2] = largest
    q[..., 0] = sizes * random.choice([-1, 1], sizes.shape)
    if q.shape[2] > 2:
        moderate = q[:, :, 2::3]
        moderate[..., :4] = random.integers(-2, 3, (*moderate.shape[:3], 4)) * [0, 8, 1, 1]
    q[..., 4:10] = k[..., 10:] = 0
    return q, k, v, grad


def check_huge(shape, dtype, *, backward=True, place=lambda x: x, fetch=lambda x: x, **options):
    arrays = huge_operands(shape, dtype)
    results = _run(arrays, backward, place, fetch, options)
    for name, result, expected in zip(("out", "lse", "dq", "dk", "dv"), results, reference(*arrays, **options)):  # noqa: B905
        if name == "lse":
            np.testing.assert_allclose(result, expected, rtol=3e-7, atol=1e-4, err_msg=name)
            continue
        if name in ("dq", "dk"):  # In the first columns, huge terms cancel.
            assert not np.isnan(result).any(), name
            result, expected = result[..., 2:], expected[..., 2:]
        np.testing.assert_allclose(result, expected, rtol=0, atol=TOLERANCES[dtype] * abs(expected).max(), err_msg=name)


def check_one_hot(shape, dtype, *, place=lambda x: x, fetch=lambda x: x):
    """With random huge scores, every launch must round each of them in the same way."""
    q, k, v, grad = operands(shape, dtype)
    for x in (q, k):
        x[...] = (x.astype(np.float64) * MAGNITUDES[dtype] / 30).astype(DTYPES[dtype])
    out, _, dq, dk, dv = _run((q, k, v, grad), True, place, fetch, {})
    expected = reference(q, k, v, grad)
    assert np.isfinite(dq).all()
    assert np.isfinite(dk).all()
    for result, wanted in ((out, expected[0]), (dv, expected[4])):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=TOLERANCES[dtype] * abs(wanted).max())


def _run(arrays, backward, place, fetch, options):
    q, k, v, grad = map(place, arrays)
    placed = {name: place(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    results = rw.attention(q, k, v, return_lse=True, **placed)
    if backward:
        results += rw.attention_backward(grad, q, k, v, *results, **placed)
    return [fetch(x).astype(np.float64) for x in results]
