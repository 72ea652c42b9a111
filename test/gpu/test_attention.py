"""Attention and its gradients on a GPU. Shapes are (batch, heads, kv heads, queries, keys, head, value)."""

import functools

import numpy as np
import pytest

import rockwise as rw
from support import attention_cases, attention_options, huge_scores

pytestmark = pytest.mark.gpu
RANDOM = np.random.default_rng(0)


@pytest.fixture
def transport(torch):
    def place(view):
        """With the same strides, and the NaNs around it."""
        whole = view if view.base is None else view.base
        dtype, start = getattr(torch, view.dtype.name), (view.ctypes.data - whole.ctypes.data) // view.itemsize
        copy = torch.from_numpy(whole.reshape(-1).view(np.uint8)).cuda()
        copy = copy.view(dtype) if whole.size else torch.empty(0, dtype=dtype, device="cuda")
        return copy.as_strided(view.shape, [x // view.itemsize for x in view.strides], start * bool(view.size))

    def fetch(tensor):
        return tensor.float().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))

    return {"place": place, "fetch": fetch}


@pytest.fixture
def check(transport):
    return functools.partial(attention_cases.check, **transport)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        *[("bf16", (size, size)) for size in (64, 128, 256, 512)],
        *[("f16", sizes) for sizes in ((16, 16), (40, 40), (96, 96), (192, 128), (64, 160), (576, 512), (264, 40))],
        *[("f32", sizes) for sizes in ((40, 64), (256, 256), (576, 576))],
    ],
)
def test_lengths_and_alignments(check, dtype, sizes):
    for causal in (False, True, "bottom-right"):
        for queries, keys in ((333, 515), (400, 129), (3, 70)):
            check((2, 4, 2, queries, keys, *sizes), dtype, causal=causal)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
@pytest.mark.parametrize("size", [40, 64, 128, 256])
def test_fp8(torch, check, dtype, size):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU may have no instruction for this fp8")
    for queries, keys in ((333, 515), (1, 2000), (3, 70)):
        check((2, 4, 2, queries, keys, size, size), dtype, backward=False, causal="bottom-right")


@pytest.mark.parametrize("shape", [(1, 14, 7, 2100, 300, 64, 64), (7, 10, 5, 300, 300, 128, 128)])
def test_more_tiles_than_multiprocessors_give_the_same_bits_twice(check, shape):
    for first, second in zip(*(check(shape, "bf16", causal=True) for _ in range(2)), strict=True):
        assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("layout", ["misaligned", "transposed"])
def test_any_strides(check, layout):
    check((2, 4, 2, 200, 150, 72, 33), "f16", layout=layout, causal=True, scale=-0.2)


@pytest.mark.parametrize("is_additive", [False, True])
def test_masks(check, is_additive):
    keep = RANDOM.random((2, 1, 200, 301)) < 0.6
    keep[0, 0, 5] = keep[1, 0, :, 100:] = False
    mask = np.where(keep, RANDOM.normal(size=keep.shape), -np.inf).astype(np.float16) if is_additive else keep
    check((2, 4, 2, 200, 301, 128, 128), "f16", mask=mask)


def test_whole_rows_under_a_finite_mask(check):
    mask = np.where(np.tri(200, 301, -70), 0, np.finfo(np.float32).min).astype(np.float32)
    check((2, 4, 2, 200, 301, 128, 128), "bf16", mask=mask)


@pytest.mark.parametrize("seed", [2**63 + 5, np.array([7], np.int64)])
def test_dropout(check, seed):
    check((2, 4, 2, 150, 203, 64, 64), "f16", causal=True, dropout=0.25, seed=seed, offset=2**35)


@pytest.mark.parametrize(("dtype", "size"), [("bf16", 128), ("f16", 96), ("f32", 40)])
def test_huge_scores(transport, dtype, size):
    shape = 2, 4, 2, 200, 301, size, size
    huge_scores.check_huge(shape, dtype, scale=1.0, **transport)
    huge_scores.check_huge(shape, dtype, scale=0.25, causal=True, **transport)
    huge_scores.check_huge((1, 8, 2, 1, 4097, size, size), dtype, backward=False, **transport)
    huge_scores.check_one_hot((1, 2, 1, 70, 140, size, size), dtype, **transport)


def test_huge_scores_under_a_mask(transport):
    mask = np.where(RANDOM.random((200, 301)) < 0.7, 0, -np.inf).astype(np.float16)
    huge_scores.check_huge((2, 4, 2, 200, 301, 128, 128), "f16", scale=0.25, mask=mask, **transport)


def test_decoding(check):
    for batch, keys in ((1, 1), (3, 100), (1, 4097), (2, 8192), (70, 600)):
        check((batch, 8, 2, 1, keys, 128, 128), "bf16", causal="bottom-right", backward=False)
    check((1, 2, 2, 5, 3000, 128, 128), "bf16", causal=True, backward=False)


def test_empty_inputs(check):
    for shape in ((0, 2, 1, 3, 4), (1, 2, 1, 0, 4), (1, 2, 1, 3, 0)):
        check((*shape, 16, 16), "f16")


def test_inside_a_fused_function(torch):
    q, k, v = torch.randn(3, 2, 4, 200, 64, device="cuda", dtype=torch.float16)
    fused = rw.fuse(lambda q, k, v: q + rw.attention(2 * q, k[:, :2, 5:], v[:, :2, 5:]))
    wide = [x.double() for x in (2 * q, k[:, :2, 5:], v[:, :2, 5:])]
    expected = q + torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True)
    torch.testing.assert_close(fused(q, k, v).double(), expected, rtol=0, atol=5e-3)


def test_a_replayed_graph_reads_the_offset_again(torch):
    q, k, v = torch.randn(3, 1, 2, 100, 64, device="cuda", dtype=torch.float16)
    offset, graph = torch.zeros((), dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    call = functools.partial(rw.attention, q, k, v, dropout=0.5, seed=3)
    before = call(offset=offset)
    with torch.cuda.graph(graph):
        out = call(offset=offset)
    offset += 1
    graph.replay()
    assert torch.equal(out, call(offset=1))
    assert not torch.equal(out, before)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("name", attention_options.CASES)
def test_options(transport, name, dtype):
    attention_options.check_case(name, dtype, **transport)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("page_size", [2, 16, 256])
def test_pages(transport, page_size, queries):
    attention_options.check_pages(page_size, queries, **transport)


@pytest.mark.parametrize("options", [{}, {"causal": "bottom-right"}, {"window": (20, 3), "softcap": 3.0}])
def test_packed_sequences(transport, options):
    attention_options.check_packed(**transport, **options)
