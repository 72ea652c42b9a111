"""Times attention with masks, score functions, pages and packed sequences, and both of its passes together.

It needs a GPU and PyTorch.

python tools/time_attention_options.py [NAME...]
"""

import functools
import statistics
from typing import Any

import torch
from timed_rows import Calls, time_rows
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import rockwise as rw
from rockwise.tuning.attention_rows import ATTENTION_FORMAT, AttentionRow
from rockwise.tuning.suite_files import read_suite

BACK_ENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def operands(batch: int, heads: int, queries: int, keys: int, size: int, dtype: Any = torch.bfloat16) -> list[Any]:
    return [torch.randn(batch, heads, length, size, dtype=dtype) for length in (queries, keys, keys)]


def against_sdpa(arrays: list[Any], mask: Any = None) -> Calls:
    def theirs(back_end: Any) -> Any:
        with sdpa_kernel(back_end):
            return scaled_dot_product_attention(*arrays, mask)

    peers = {x.name.lower(): functools.partial(theirs, x) for x in BACK_ENDS}
    return {"Rockwise": lambda: rw.attention(*arrays, mask=mask), **peers}


def against_flex(keeps: Any, modifies: Any = None, /, **options: Any) -> Calls:
    """Rockwise gets the same computation through its own options, and sorts the blocks in each call."""
    arrays, blocks = operands(2, 16, 8192, 8192, 128), create_block_mask(keeps, None, None, 8192, 8192)
    compiled = torch.compile(flex_attention, dynamic=False)
    return {
        "Rockwise": lambda: rw.attention(*arrays, causal=True, **options),
        "Inductor": lambda: compiled(*arrays, modifies, blocks),
    }


def causal(b: Any, h: Any, q: Any, k: Any) -> Any:
    return q >= k


def padding() -> Calls:
    return against_sdpa(operands(32, 12, 512, 512, 64), torch.arange(512) < torch.randint(128, 513, (32, 1, 1, 1)))


def bias() -> Calls:
    return against_sdpa(operands(16, 12, 512, 512, 64), torch.randn(1, 12, 512, 512, dtype=torch.bfloat16))


def dense_window() -> Calls:
    return against_sdpa(operands(2, 32, 4096, 4096, 128), torch.ones(4096, 4096, dtype=torch.bool).tril().triu(-1023))


def decoding() -> Calls:
    return against_sdpa(operands(1, 32, 1, 4096, 128))


def f32() -> Calls:
    return against_sdpa(operands(1, 20, 1500, 1500, 64, torch.float32))


def wide() -> Calls:
    return against_sdpa(operands(1, 1, 4096, 4096, 512, torch.float16))


def flex_window() -> Calls:
    return against_flex(lambda b, h, q, k: (q >= k) & (q - k < 1024), window=(1023, 0))


def flex_documents() -> Calls:
    documents = torch.arange(8192, dtype=torch.int32) // 1500

    def same_document(b: Any, h: Any, q: Any, k: Any) -> Any:
        return documents[q] == documents[k]

    return against_flex(and_masks(causal, same_document), mask_mod=same_document)


def flex_softcap() -> Calls:
    return against_flex(causal, lambda score, *_: 30 * torch.tanh(score / 30), softcap=30)


def flex_alibi() -> Calls:
    slopes = torch.exp2(-torch.arange(1, 17) / 2)

    def alibi(score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return score + slopes[h] * (k - q)

    return against_flex(causal, alibi, score_mod=alibi)


def pages() -> Calls:
    q, k, v = torch.randn(32, 32, 1, 128, dtype=torch.bfloat16), *operands(32, 8, 1, 4096, 128)[1:]
    table, lengths = torch.randperm(32 * 256, dtype=torch.int32), torch.full((32,), 4096, dtype=torch.int32)
    paged = [x.unflatten(2, (256, 16)).transpose(1, 2).flatten(0, 1)[table.argsort()] for x in (k, v)]
    return {
        "Rockwise": lambda: rw.attention(q, *paged, kv_lengths=lengths, page_table=table.view(32, 256)),
        "dense": lambda: rw.attention(q, k, v),
    }


def packed() -> Calls:
    arrays = [x.transpose(1, 2).contiguous() for x in operands(8, 16, 2048, 2048, 128)]
    starts, tokens = torch.arange(9, dtype=torch.int32) * 2048, [x.flatten(0, 1) for x in arrays]
    return {
        "Rockwise": lambda: rw.varlen_attention(*tokens, starts, starts, 2048, 2048, causal=True).unflatten(0, (8, -1)),
        "dense": lambda: rw.attention(*(x.transpose(1, 2) for x in arrays), causal=True).transpose(1, 2),
    }


def both_passes(row: AttentionRow) -> Calls:
    """Each contender computes all three gradients, and that of k is checked."""
    dtype = torch.float16 if row.dtype == "f16" else torch.bfloat16
    q, k, v = operands(row.batch, row.heads, row.queries, row.keys, row.head_size, dtype)
    arrays, grad = [q, *(x[:, : row.kv_heads].contiguous() for x in (k, v))], torch.randn_like(q)

    def ours() -> Any:
        saved = rw.attention(*arrays, causal=row.causal, return_lse=True)
        return rw.attention_backward(grad, *arrays, *saved, causal=row.causal)[1]

    def theirs(back_end: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in arrays]
        with torch.enable_grad(), sdpa_kernel(back_end):
            out = scaled_dot_product_attention(*leaves, is_causal=row.causal, enable_gqa=row.heads > row.kv_heads)
        return torch.autograd.grad(out, leaves, grad)[1]

    # The efficient back end takes several times as long as these.
    return {"Rockwise": ours, **{x.name.lower(): functools.partial(theirs, x) for x in BACK_ENDS[:2]}}


ROWS = (
    padding,
    bias,
    dense_window,
    decoding,
    f32,
    wide,
    flex_window,
    flex_documents,
    flex_softcap,
    flex_alibi,
    pages,
    packed,
)


def main() -> None:
    prefill = [row for row in read_suite("attention", [ATTENTION_FORMAT])[1] if row.group == "prefill"]
    trained = {f"train_{row.name}": functools.partial(both_passes, row) for row in prefill}
    ratios = time_rows({row.__name__: row for row in ROWS} | trained)
    for kind in ("flex", "train"):
        if found := [ratio for name, ratio in ratios.items() if name.startswith(kind)]:
            print(f"The geometric mean of {len(found)} {kind} rows is {statistics.geometric_mean(found):.2f}")


if __name__ == "__main__":
    main()
