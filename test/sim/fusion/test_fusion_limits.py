"""What a trace holds on to, and how much one kernel takes."""

import re

import numpy as np

import rockwise as rw

SHIFT = 1


def test_a_replaced_constant_is_read_again(monkeypatch):
    scale, x = 2.0, np.ones(3, np.float32)
    function = rw.fuse(lambda x: x * scale + SHIFT)
    assert function(x).tolist() == [3] * 3
    scale = 5.0
    assert function(x).tolist() == [6] * 3
    monkeypatch.setitem(globals(), "SHIFT", -1)
    assert function(x).tolist() == [4] * 3
    assert function.cache_info().misses == 1


def test_an_expression_of_many_arrays_is_cut():
    arrays = list(np.random.default_rng(0).integers(-9, 9, (75, 3, 5)).astype(np.float32))
    total = rw.fuse(lambda arrays: sum(arrays[1:], arrays[0]).sum(1))
    with rw.simulate("gfx942"):
        np.testing.assert_array_equal(total(arrays), np.sum(arrays, (0, 2)))
        sizes = [re.search(r"kernarg_segment_size: *(\d+)", kernel.asm)[1] for kernel in total.explain(arrays).kernels]
    assert len(sizes) == 3 and max(map(int, sizes)) <= 4096
