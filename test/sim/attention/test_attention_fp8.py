"""fp8 operands, against float64 on the same values."""

import numpy as np
import pytest

import rockwise as rw
from support.attention_cases import check, operands
from support.attention_options import check_packed, check_pages
from support.sweeps import sampled

CASES = [
    ("prefill", "sm_90a", "e4m3", (1, 2, 1, 70, 150, 128, 128)),
    ("decoding", "sm_90a", "e4m3", (1, 4, 2, 1, 600, 128, 128)),
    ("short heads", "sm_90a", "e5m2", (1, 2, 1, 70, 150, 32, 96)),
    ("long heads", "sm_90a", "e4m3", (1, 1, 1, 70, 80, 192, 256)),
    ("wide heads", "sm_90a", "e4m3", (1, 2, 1, 3, 40, 576, 512)),
    ("misaligned", "sm_90a", "e4m3", (1, 2, 1, 9, 40, 40, 24)),
    ("ada", "sm_89", "e4m3", (1, 2, 1, 70, 80, 64, 64)),
    ("ada decoding", "sm_89", "e5m2", (1, 2, 1, 1, 80, 64, 64)),
    ("cdna3", "gfx942", "e4m3fnuz", (1, 2, 1, 70, 80, 64, 64)),
    ("cdna4", "gfx950", "e4m3", (1, 2, 1, 9, 80, 128, 128)),
    ("cdna4 short heads", "gfx950", "e4m3", (1, 2, 1, 70, 80, 32, 32)),
    ("rdna4", "gfx1201", "e4m3", (1, 2, 1, 9, 80, 64, 64)),
]


@pytest.mark.parametrize(("name", "arch", "dtype", "shape"), sampled(CASES, "decoding"))
def test_values(name, arch, dtype, shape):
    with rw.simulate(arch, multiprocessors=12):
        check(shape, dtype, backward=False, causal="bottom-right")


@pytest.mark.long
def test_options():
    options = {
        "kv_lengths": np.int32([135]),
        "softcap": 4.0,
        "mask": np.arange(150) % 5 > 0,
        "sinks": np.float32([1, 0]),
    }
    with rw.simulate("sm_90a"):
        for queries in (9, 70):
            check((1, 2, 1, queries, 150, 32, 32), "e4m3", backward=False, **options)
        check_pages(16, 1, "e4m3")
        check_pages(64, 70, "e4m3")
        check_packed("e4m3", backward=False)


@pytest.mark.long
@pytest.mark.parametrize(("size", "queries"), [(256, 1), (64, 4096), (128, 4096), (256, 4096)])
def test_hopper_multiplies_fp8_and_does_not_spill(size, queries):
    q, k, v, _ = operands((1, 1, 1, queries, 8, size, size), "e4m3")
    kernel = rw.fuse(lambda q, k, v: rw.attention(q, k, v)).kernel(*map(np.ascontiguousarray, (q, k, v)), arch="sm_90a")
    assert "f32.e4m3.e4m3" in kernel.asm
    assert "cp.async.bulk.tensor" in kernel.asm
    assert kernel.resources.spill_bytes == 0


def test_what_cannot_be_done_is_an_error():
    q, k, v, _ = operands((1, 1, 1, 2, 3, 32, 32), "e4m3")
    out = operands((1, 1, 1, 2, 3, 32, 32), "bf16")[0]
    with pytest.raises(rw.UnsupportedError, match="e4m3 has no gradient"):
        rw.attention_backward(out, q, k, v, out, np.zeros((1, 1, 2), np.float32))
    with rw.simulate("sm_80"), pytest.raises(rw.UnsupportedError, match="sm_80 cannot multiply e4m3"):
        rw.attention(q, k, v)
