"""Attention for one new token of each sequence, whose keys and values lie in pages that a table names."""

import math

import numpy as np

import rockwise as rw
from rockwise import lang as rl

HEADS, PAGE, SIZE = 16, 64, 64  # The most heads that share their keys; the tokens of a page; the size of a head.


@rw.kernel(threads=128, requires=f"group <= {HEADS}")
def paged_attention(
    q: rl.Input("f16", "batch", "kv_heads", "group", SIZE),
    k: rl.Input("f16", "pages", "kv_heads", PAGE, SIZE),
    v: rl.Input("f16", "pages", "kv_heads", PAGE, SIZE),
    table: rl.Input("i32", "batch", "most_pages"),
    lengths: rl.Input("i32", "batch"),
    out: rl.Output("f16", "batch", "kv_heads", "group", SIZE),
):
    sequence, head = rl.grid(*q.shape[:2])
    length = rl.load_scalar(lengths, sequence)
    queries = rl.load(q.tile((sequence, head, 0, 0), (HEADS, SIZE)))
    accumulator = rl.accumulator((HEADS, SIZE), "f16")
    row_max = rl.full(accumulator.layout.reduced(1), -math.inf)
    row_sum = rl.full(row_max, 0.0)
    # Both the trip count and the page come from memory, and the loads still run ahead.
    for step in rl.pipelined(rl.ceil_div(length, PAGE)):
        page, left = rl.load_scalar(table, sequence, step), length - step * PAGE
        keys, values = rl.prefetch(k[page, head], v[page, head], depth=3)
        scores = rl.accumulator((HEADS, PAGE), "f16")
        rl.gemm(queries, keys.T, scores)
        scores = rl.where(rl.coordinates(scores, 1) < left, scores * SIZE**-0.5, -math.inf)
        new_max = rl.maximum(row_max, rl.max(scores, 1))
        weights, decay = rl.exp(scores - new_max), rl.exp(row_max - new_max)
        row_sum.assign(row_sum * decay + rl.sum(weights, 1))
        row_max.assign(new_max)
        accumulator *= decay
        # The rest of the last page may hold anything, and 0 times NaN is NaN.
        values = rl.load(values)
        rl.gemm(weights.astype("f16"), rl.where(rl.coordinates(values, 0) < left, values, 0), accumulator)
    result = rl.where(row_sum > 0, accumulator / row_sum, 0)
    rl.store(result, out.tile((sequence, head, 0, 0), (HEADS, SIZE)))


def problem(lengths=(150, 0, 64), kv_heads=2, group=4):
    """The arguments, and the result in float64."""
    random, most_pages = np.random.default_rng(0), -(-max(lengths) // PAGE)
    table = random.permutation(len(lengths) * most_pages).astype(np.int32).reshape(len(lengths), most_pages)
    q = random.standard_normal((len(lengths), kv_heads, group, SIZE)).astype(np.float16)
    k, v = np.full((2, table.size, kv_heads, PAGE, SIZE), np.nan, np.float16)
    expected = np.zeros(q.shape)
    for sequence, length in enumerate(lengths):
        pages, slots = table[sequence, np.arange(length) // PAGE], np.arange(length) % PAGE
        keys, values = random.standard_normal((2, length, kv_heads, SIZE)).astype(np.float16)
        k[pages, :, slots], v[pages, :, slots] = keys, values
        weights = np.exp(np.einsum("hgd,thd->hgt", q[sequence].astype(np.float64), keys) * SIZE**-0.5)
        expected[sequence] = np.einsum("hgt,thd->hgd", weights / weights.sum(2, keepdims=True), values)
    return (q, k, v, table, np.int32(lengths)), expected


def main():
    arguments, expected = problem()
    for arch in ("gfx942", "sm_90a"):
        with rw.simulate(arch):
            np.testing.assert_allclose(paged_attention(*arguments), expected, rtol=2e-3, atol=4e-3)
        print(f"{arch}: the attention matches float64")


if __name__ == "__main__":
    main()
