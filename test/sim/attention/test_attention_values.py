"""Attention and its gradients against float64. Shapes are (batch, heads, kv heads, queries, keys, head, value)."""

from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise.kernels.attention import variants
from support.attention_cases import check, operands
from support.sweeps import SWEEP, sampled

ARCHS = ["gfx942", "gfx950", "gfx1100", "sm_80", "sm_90a"]
RANDOM = np.random.default_rng(0)


def column(*values):
    return np.float32(values).reshape(1, 1, -1, 1)


@pytest.mark.parametrize("arch", sampled(ARCHS, "gfx950", "gfx1100", "sm_90a"))
@pytest.mark.long
def test_grouped_heads_with_unequal_lengths(arch):
    with rw.simulate(arch, multiprocessors=2):
        check((1, 2, 1, 150, 270, 40, 32), "bf16", causal="bottom-right")


def test_persistent_blocks_pair_long_and_short_tiles():
    with rw.simulate("sm_90a", multiprocessors=2):
        check((1, 2, 2, 300, 270, 40, 32), "bf16", causal=True)
        check((2, 1, 1, 140, 9, 40, 32), "bf16", causal="bottom-right")  # Most rows see no key.
        check((1, 1, 1, 70, 300, 40, 32), "bf16")


@pytest.mark.parametrize("shape", [(1, 2, 1, 200, 300, 128, 128), (1, 1, 1, 2050, 140, 16, 16)])
def test_two_or_three_warpgroups_take_turns(shape):
    with rw.simulate("sm_90a", multiprocessors=2) as sim:
        check(shape, "bf16", causal=True, backward=False)
    assert sim.launches[0].kernel.config.ping_pong


@pytest.mark.parametrize(
    ("arch", "dtype", "sizes"),
    [("sm_90a", "f16", (256, 96)), ("gfx942", "f32", (256, 256)), ("gfx1100", "f16", (128, 16))],
)
@pytest.mark.long
def test_head_sizes(arch, dtype, sizes):
    with rw.simulate(arch):
        check((1, 1, 1, 66, 35, *sizes), dtype, backward=arch != "gfx1100")


WIDE = [
    ("sm_90a", "f16", (576, 512)),
    ("gfx942", "f32", (576, 576)),
    ("sm_80", "bf16", (264, 40)),
    ("gfx1100", "f16", (64, 320)),
]
WIDE += [("sm_90a", "f32", (300, 300)), ("gfx950", "bf16", (512, 512)), ("sm_120", "f16", (576, 576))]


@pytest.mark.parametrize(("arch", "dtype", "sizes"), sampled(WIDE, "gfx1100"))
def test_wide_heads(arch, dtype, sizes):
    with rw.simulate(arch):
        check((1, 2, 1, 66, 35, *sizes), dtype, backward=SWEEP, causal="bottom-right")


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1, 600, {"kv_lengths": np.int32([555]), "sinks": np.float32([1, -1]), "softcap": 3.0}),
        (20, 140, {"mask": np.arange(140) % 130 < 9, "dropout": 0.25, "seed": 1, "layout": "misaligned"}),
        (20, 40, {"mask": np.float16(np.arange(800).reshape(20, 40) % 3 + 1100)}),  # Its log-sum-exp is coarse.
    ],
    ids=["decoding", "lists", "bias"],
)
def test_wide_heads_with_options(arch, queries, keys, options):
    with rw.simulate(arch, multiprocessors=12):
        check((1, 2, 1, queries, keys, 288, 320), "f16", **options)


@pytest.mark.parametrize(("arch", "layout"), [("sm_90a", "misaligned"), ("gfx950", "transposed")])
@pytest.mark.long
def test_any_strides_with_a_boolean_mask(arch, layout):
    mask = RANDOM.random((2, 1, 20, 45)) < 0.7
    mask[0, 0, 3] = mask[1, 0, :, 8:] = False
    with rw.simulate(arch):
        check((2, 2, 1, 20, 45, 17, 5), "f16", layout=layout, mask=mask, scale=-0.3)


@pytest.mark.parametrize("arch", sampled(["gfx942", "sm_90a"], "sm_90a"))
def test_offsets_beyond_32_bits(arch):
    def spread_out(x):
        memory = np.zeros(2**31 + x.size, x.dtype)  # Only the pages that are touched take room.
        view = np.lib.stride_tricks.as_strided(memory, x.shape, (2**31 * x.itemsize, *x[0].copy().strides))
        view[...] = x
        return view

    with rw.simulate(arch):
        check((2, 1, 1, 70, 40, 16, 16), "f16", causal=True, place=spread_out)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90a", "bf16"), ("gfx942", "f16"), ("sm_80", "f32")])
@pytest.mark.long
def test_whole_rows_under_a_finite_mask(arch, dtype):
    """As left padding gives. The mask swamps those rows' scores even in float64, so their weights are equal."""
    mask = np.where(np.tri(70, 37, -5), 0, np.finfo(np.float32).min).astype(np.float32)
    mask[1], mask[2] = -1e30, -np.inf
    with rw.simulate(arch):
        check((1, 2, 1, 70, 37, 16, 16), dtype, mask=mask)


@pytest.mark.long
def test_additive_mask_in_f32():
    mask = RANDOM.normal(size=(2, 1, 50)).astype(np.float32)
    mask[0, 0, 20:] = mask[1] = -np.inf
    with rw.simulate("sm_80"):
        check((1, 2, 2, 9, 50, 16, 16), "f32", mask=mask, causal="bottom-right")


@pytest.mark.parametrize(
    ("arch", "seed"),
    sampled(
        zip(ARCHS, [np.int64([2**40 + 1]), 7, 2**63 + 5, np.int32([3]), 2**63 + 5], strict=True), "gfx942", "sm_90a"
    ),
)
@pytest.mark.long
def test_backward_replays_the_dropout(arch, seed):
    with rw.simulate(arch):
        check((2, 2, 1, 10, 37, 16, 16), "f16", dropout=0.3, seed=seed, offset=2**33 + 2)


@pytest.mark.parametrize("arch", sampled(ARCHS, "sm_90a"))
def test_decoding_splits_the_keys_and_compiles_few_kernels(arch):
    mask = RANDOM.random((4, 1, 8192)) < 0.5
    mask[1], mask[2, 0, :600] = False, False  # A head with no keys, and one with parts that have none.
    variants.forward_kernel.cache_clear()
    with rw.simulate(arch, multiprocessors=12) as sim:
        for keys in (1, 2, 63, 513, 1100, 8192):
            check((1, 4, 2, 1, keys, 16, 16), "f16", backward=False, causal="bottom-right", mask=mask[..., :keys])
    assert len(sim.launches) == 3 + 2 * 3
    assert variants.forward_kernel.cache_info().misses == 2


@pytest.mark.parametrize("arch", sampled(ARCHS, "gfx942"))
def test_more_splits_and_columns_than_a_wave_merges_at_once(arch):
    bias = np.sin(np.arange(4000) / 300).astype(np.float32) * 3  # So the splits have unlike maxes.
    with rw.simulate(arch, multiprocessors=100):
        check((1, 2, 1, 1, 4000, 16, 40), "f16", backward=False, mask=bias)


@pytest.mark.parametrize("arch", sampled(["gfx942", "sm_90a"], "gfx942"))
def test_known_answers(arch):
    with rw.simulate(arch):
        keep = np.array([[True, True], [False, False]])
        assert rw.attention(column(0, 0), column(0, 0), column(1, 3), mask=keep).ravel().tolist() == [2, 0]
        for causal, expected in ((True, [1, 1.5]), ("bottom-right", [1.5, 7 / 3])):
            out = rw.attention(column(0, 0), column(0, 0, 0), column(1, 2, 4), causal=causal)
            np.testing.assert_allclose(out.ravel(), expected, rtol=1e-6)
        far_below = rw.attention(column(1), column(-1000, -1001, -1002), column(1, 0, 0))
        np.testing.assert_allclose(far_below.ravel(), [0.665241], rtol=1e-5)
        out = rw.attention(column(0, 0), column(0, np.nan), column(1, 3), causal=True).ravel()
        assert out[0] == 1
        assert np.isnan(out[1])


@pytest.mark.parametrize("shape", [(0, 2, 1, 3, 4), (1, 2, 1, 0, 4), (1, 2, 1, 3, 0)])
def test_empty_inputs(shape):
    with rw.simulate("sm_80"):
        check((*shape, 16, 16), "f16")


Q, K, V, GRAD = operands((1, 4, 2, 3, 5, 8, 8), "f16")
LSE = np.zeros((1, 4, 3), np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, "each must be .batch, heads"),
        ({"q": Q[:, :3]}, "multiple of those of k"),
        ({"q": Q[..., :4]}, "same head size"),
        ({"v": V[:, :, :4]}, "same heads and length"),
        ({"v": V.astype(np.float32)}, "dtypes f16, f16 and f32"),
        ({"mask": np.ones((3, 4), bool)}, "does not broadcast"),
        ({"mask": np.ones((3, 5), np.int32)}, "mask has dtype i32"),
        ({"causal": "yes"}, "causal is 'yes'"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"dropout": 1.5, "seed": 1}, "probability"),
        ({"dropout": 0.5}, "needs a seed"),
        ({"dropout": 0.5, "seed": 0.5}, "seed must be an integer of 64 bits or an array that holds one, not 0.5"),
        ({"dropout": 0.5, "seed": 1, "offset": np.arange(2)}, "offset has shape"),
        ({"lse": LSE.astype(np.float16)}, "lse has shape .* f16, but"),
        ({"grad": GRAD[:, :2]}, "grad has shape"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.attention_backward(**{"grad": GRAD, "q": Q, "k": K, "v": V, "out": GRAD, "lse": LSE} | change)


def test_the_manual_example_runs():
    page = (Path(__file__).parents[3] / "docs" / "attention.md").read_text(encoding="utf-8")
    with rw.simulate("sm_80"):
        exec(page.split("```python\n")[1].split("```")[0], {})


def test_heads_that_are_too_wide():
    with pytest.raises(rw.UnsupportedError, match="head sizes from 1 to 576"):
        rw.attention(*operands((1, 1, 1, 2, 2, 584, 8), "f16")[:3])
