"""Windows, lengths, pages, packed sequences, sinks, and score and mask functions.

With ROCKWISE_TEST_SWEEP=1, every case runs in both directions on each kind of arch.
"""

import dataclasses
import functools
import re

import numpy as np
import pytest

import rockwise as rw
from support.attention_cases import check, operands, reference
from support.attention_options import CASES, check_case, check_packed, check_pages
from support.sweeps import SWEEP

ARCHS = ("sm_90a", "sm_80", "gfx942", "gfx1201")
QUICK = [
    ("lengths", "sm_90a", True),
    ("functions", "gfx942", True),
    ("decoding", "sm_90a", False),
    ("bias", "sm_90a", False),
    ("dense mask", "sm_90a", False),
    ("cap and sinks", "gfx1201", False),
]
SMALL = operands((1, 2, 2, 5, 7, 8, 8), "f32")


@pytest.mark.parametrize(("name", "arch", "backward"), [(x, y, True) for x in CASES for y in ARCHS] if SWEEP else QUICK)
def test_options(name, arch, backward):
    with rw.simulate(arch):
        check_case(name, backward=backward)


@pytest.mark.parametrize("arch", ARCHS if SWEEP else ARCHS[:1])
@pytest.mark.parametrize(("page_size", "queries"), [(2, 1), (64, 1), *[(16, 70), (256, 70)] * SWEEP])
def test_pages(arch, page_size, queries):
    with rw.simulate(arch):
        check_pages(page_size, queries)


@pytest.mark.parametrize("arch", ARCHS if SWEEP else ARCHS[:1])
@pytest.mark.long
def test_packed_sequences(arch):
    with rw.simulate(arch):
        check_packed(causal="bottom-right", backward=SWEEP or arch != "sm_90a")


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHS[:2])
def test_wide_heads_in_pages_and_packed(arch):
    with rw.simulate(arch):
        check_pages(16, 1, size=264)
        check_pages(64, 1, size=264)
        check_packed(size=264, causal=True)


def test_hidden_blocks_are_never_read():
    q, k, v, grad = operands((1, 1, 1, 3, 500, 8, 8), "f32")
    mask = np.arange(500) // 128 % 2 == 1
    expected = reference(q, k, v, grad, mask)[0]
    v[:, :, ~mask] = np.nan
    np.testing.assert_allclose(rw.attention(q, k, v, mask=mask), expected, atol=1e-5)


def test_layers_share_the_lists_of_a_mask_that_is_never_stored():
    @rw.fuse
    def layers(x, documents):
        places = rw.arange(x.shape[2])
        mask = (places[:, None] >= places) & (documents[:, None] == documents)
        for _ in range(3):
            x = rw.attention(x, x, x, mask=mask)
        return x

    text = str(layers.explain(np.ones((1, 1, 9, 8), np.float32), np.zeros(9, np.int32)))
    assert re.findall(r"^\d+ +(\w+)", text, re.MULTILINE) == ["block_lists", *["attention"] * 3]


@dataclasses.dataclass
class _Bias:
    table: np.ndarray

    def __call__(self, score, b, h, q, k):
        return score + self.of(h)[q][k]

    def of(self, head):
        return self.table[head]


def test_captured_arrays_are_read_at_each_call():
    q, k, v, grad = SMALL
    random, bias = np.random.default_rng(0), _Bias(np.zeros((2, 5, 7), np.float32))
    held = {"bias": [bias]}
    functions = (
        bias,
        bias.__call__,
        lambda score, b, h, q, k: score + held["bias"][0].table[h, q, k],
        functools.partial(lambda *x, by: by(*x), by=bias),
    )
    for function in functions * 2:
        bias.table = random.normal(size=(2, 5, 7)).astype(np.float32)
        np.testing.assert_allclose(
            rw.attention(q, k, v, score_mod=function), reference(q, k, v, grad, bias.table)[0], atol=1e-5
        )


def test_only_the_indices_of_keys_that_are_seen_must_be_in_range():
    (q, k, v, grad), table = SMALL, np.float32([0.5, -1, 2, 0, 1])

    def score_mod(score, b, h, q, k):
        return score + table[q - k]

    bias = table[np.maximum(np.subtract.outer(np.arange(5), np.arange(7)), 0)]
    expected = reference(q, k, v, grad, bias, causal=True)[0]
    np.testing.assert_allclose(rw.attention(q, k, v, score_mod=score_mod, causal=True), expected, atol=1e-5)
    with pytest.raises(rw.SimulationError, match="-6"):
        rw.attention(q, k, v, score_mod=score_mod)


@pytest.mark.parametrize(
    ("lengths", "pages", "message"), [(15, 0, "15"), (-1, 0, "-1"), (8, 1, "1"), (8, -1, "-1")], ids=str
)
def test_lengths_and_used_pages_out_of_range_are_errors(lengths, pages, message):
    with pytest.raises(rw.SimulationError, match=f"index {message}"):
        rw.attention(*SMALL[:3], kv_lengths=np.int32([lengths]), page_table=np.int32([[0, pages]]))


@pytest.mark.parametrize("ends", [[0, 3, 2], [0, 3, 6], [0, 4, 5], [-1, 2, 5]], ids=str)
def test_bad_cu_seqlens_are_errors(ends):
    x = np.ones((5, 1, 8), np.float32)
    with pytest.raises(rw.SimulationError, match="index"):
        rw.varlen_attention(x, x, x, np.int32(ends), np.int32([0, 2, 5]), 3, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (-1, 0)}, "None for no limit"),
        ({"window": 3}, "must be (left, right)"),
        ({"softcap": 0}, "softcap is 0"),
        ({"sinks": np.ones(3, np.float32)}, "each of the 2 heads"),
        ({"kv_lengths": np.ones(1)}, "kv_lengths must be integers"),
        ({"kv_lengths": np.int32([1, 2])}, "each of 1 sequences"),
        ({"page_table": np.int32([[0]])}, "needs kv_lengths"),
        ({"score_mod": 3}, "must be a function"),
        ({"mask_mod": lambda b, h, q, k: q - k}, "one bool for each"),
        ({"score_mod": lambda score, b, h, q, k: rw.stack([score, score]).max()}, "must be pointwise"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_options(options, message):
    with pytest.raises(rw.Error, match=re.escape(message)):
        rw.attention(*SMALL[:3], **options)


def test_repeated_heads_are_read_in_place():
    q, k, v, grad = operands((1, 6, 2, 5, 7, 8, 8), "f32")
    repeated = rw.fuse(lambda q, k, v: rw.attention(q, rw.repeat(k, 3, axis=1), rw.repeat(v, 3, axis=1)))
    np.testing.assert_allclose(repeated(q, k, v), reference(q, k, v, grad)[0], atol=1e-5)
    assert len(re.findall(r"^\d+ ", str(repeated.explain(q, k, v)), re.MULTILINE)) == 1


def test_a_mask_with_more_heads_in_a_group_than_a_listed_block_has_rows():
    check((1, 130, 1, 1, 24, 8, 8), "f32", backward=False, mask_mod=lambda b, h, q, k: k % 3 > 0)


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "options", [{}, {"kv_lengths": np.int32([290, 131]), "window": (200, 0), "causal": "bottom-right"}]
)
def test_one_query_reads_its_mask_in_every_step(arch, options):
    mask = np.random.default_rng(0).random((2, 4, 1, 300)) < 0.5
    with rw.simulate(arch) as simulation:
        check((2, 4, 2, 1, 300, 32, 32), "f16", mask=mask, **options)
    assert not any("block_lists" in repr(x.kernel) for x in simulation.launches)


def test_an_additive_mask_that_is_cast_to_bool():
    (q, k, v, grad), flags = SMALL, np.arange(7) % 3 == 0
    function = rw.fuse(lambda q, k, v, x: rw.attention(q, k, v, mask=rw.where(x, 0.0, -np.inf).astype("bool")))
    np.testing.assert_allclose(function(q, k, v, flags), reference(q, k, v, grad, ~flags)[0], atol=1e-5)


@pytest.mark.long
def test_a_function_does_not_see_positions_past_the_ends():
    """There it would index out of range, and divide by 0 in a head whose log-sum-exp is coarse."""
    table, temperatures = np.linspace(0, 1, 199, dtype=np.float32), np.full(100, 2, np.float32)

    def score_mod(score, b, h, q, k):
        return score / temperatures[q] + table[k - q + 99] + 1030

    with rw.simulate("sm_90a"):
        check((1, 1, 1, 100, 100, 16, 16), "f16", score_mod=score_mod, modified=lambda *x: (score_mod(*x), 0.5))
