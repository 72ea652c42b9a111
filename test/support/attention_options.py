"""Cases for attention's windows, lengths, pages, sinks and functions, which the simulator and a GPU both run."""

import numpy as np

import rockwise as rw
from support.attention_cases import DTYPES, TOLERANCES, check, operands, reference


def _same(x):
    return x


def _functions(place):
    """A bias by distance that also scales, ALiBi and documents."""
    random = np.random.default_rng(0)
    arrays = random.normal(size=(400, 2)).astype(np.float32), np.float32([0.1, 0.02])
    documents = np.repeat(np.arange(4), [40, 200, 30, 130])

    def score_mod(table, slopes):
        return lambda score, b, h, q, k: score * table[q - k, h] + slopes[h] * (k - q)

    def mask_mod(documents):
        return lambda b, h, q, k: documents[q] == documents[k]

    return {
        "score_mod": score_mod(*map(place, arrays)),
        "modified": lambda score, b, h, q, k: (score_mod(*arrays)(score, b, h, q, k), arrays[0][q - k, h]),
        "mask_mod": mask_mod(place(documents)),
        "kept": mask_mod(documents),
    }


_SHAPE = (2, 2, 1, 150, 270, 32, 32)
CASES = {
    "window": (_SHAPE, lambda _: {"window": (70, 20), "dropout": 0.25, "seed": 3}),
    "padding": (_SHAPE, lambda _: {"mask": np.arange(270) < np.reshape([100, 270], (2, 1, 1, 1))}),
    "dense mask": (_SHAPE, lambda _: {"mask": np.random.default_rng(0).random((2, 2, 150, 270)) < 0.6, "causal": True}),
    "bias": (
        (1, 2, 1, 150, 144, 32, 32),
        lambda _: {"mask": np.sin(np.arange(21600.0)).reshape(150, 144).astype("f2")},
    ),
    "cap and sinks": (_SHAPE, lambda _: {"softcap": 2.0, "causal": True, "sinks": np.float32([1, -np.inf])}),
    "lengths": (
        _SHAPE,
        lambda _: {
            "kv_lengths": np.int32([135, 0]),
            "causal": "bottom-right",
            "window": (131, 5),
            "sinks": np.float32([1, -1]),
        },
    ),
    "functions": ((1, 2, 1, 150, 270, 32, 32), _functions),
    "decoding": (
        (2, 4, 2, 1, 600, 32, 32),
        lambda _: {
            "kv_lengths": np.int64([599, 77]),
            "window": (300, None),
            "causal": "bottom-right",
            "sinks": np.float32([1, -1, 0, 3]),
            "mask_mod": lambda b, h, q, k: k % 7 != b,
            "score_mod": lambda score, b, h, q, k: score * (h + 1) + q,
            "modified": lambda score, b, h, q, k: (score * (h + 1) + q, h + 1),
        },
    ),
}


def check_case(name, dtype="f16", *, backward=True, place=_same, fetch=_same):
    shape, options = CASES[name]
    check(shape, dtype, backward=backward, place=place, fetch=fetch, **options(place))


def _assert_near(result, expected, dtype):
    atol = TOLERANCES[dtype] * abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=atol)


def check_pages(page_size, queries, dtype="f16", *, size=32, place=_same, fetch=_same):
    """Every slot that no key uses holds NaN, and so does the page that the unused entries of the table name."""
    lengths, entries = np.int32([page_size + 131, 0, 3]), 131 // page_size + 4
    q, k, v, grad = operands((3, 4, 2, queries, entries * page_size, size, size), dtype)
    table = 1 + np.random.default_rng(0).permutation(3 * entries).reshape(3, entries)
    stored = np.full((2, 3 * entries + 1, page_size, 2, size), np.nan, DTYPES[dtype])
    for sequence, length in enumerate(lengths):
        pages, slots = table[sequence, np.arange(length) // page_size], np.arange(length) % page_size
        stored[:, pages, slots] = np.stack([k, v])[:, sequence, :, :length].swapaxes(1, 2)
        table[sequence, -(-length // page_size) :] = -sequence
    paged = [place(x.swapaxes(1, 2)) for x in stored]
    result = rw.attention(place(q), *paged, causal="bottom-right", kv_lengths=place(lengths), page_table=place(table))
    _assert_near(fetch(result), reference(q, k, v, grad, causal="bottom-right", kv_lengths=lengths)[0], dtype)


def check_packed(dtype="f16", *, size=32, backward=True, place=_same, fetch=_same, **options):
    """The tokens that belong to no sequence hold NaN."""
    ends_q, ends_k, random = (
        np.int32([2, 133, 133, 140, 143]),
        np.int32([1, 141, 146, 146, 216]),
        np.random.default_rng(0),
    )
    shapes = (150, 2, size), (220, 1, size), (220, 1, size), (150, 2, size)
    arrays = [random.normal(size=x).astype(DTYPES[dtype]) for x in shapes]
    for x, ends in zip(arrays, (ends_q, ends_k, ends_k, ends_q), strict=True):
        x[: ends[0]] = x[ends[-1] :] = np.nan
    expected = [np.zeros(shapes[0]), np.full((150, 2), -np.inf), *map(np.zeros, shapes[:3])]
    for number in range(4):
        rows, columns = slice(*ends_q[number : number + 2]), slice(*ends_k[number : number + 2])
        parts = [x[at].swapaxes(0, 1)[None] for x, at in zip(arrays, (rows, columns, columns, rows), strict=True)]
        for whole, at, part in zip(
            expected, (rows, rows, rows, columns, columns), reference(*parts, **options), strict=True
        ):
            whole[at] = part[0].swapaxes(0, 1)
    (q, k, v, grad), bounds = map(place, arrays), (place(ends_q), place(ends_k), 131, 140)
    results = rw.varlen_attention(q, k, v, *bounds, return_lse=True, **options)
    if backward:
        results += rw.varlen_attention_backward(grad, q, k, v, *results, *bounds, **options)
    for result, wanted in zip(results, [expected[0], expected[1].T, *expected[2:]], strict=False):
        _assert_near(fetch(result), wanted, dtype)
