"""How arrays are matched with a signature. Each refusal comes before any code is compiled or run."""

import numpy as np
import pytest

import rockwise as rw
from rockwise.abi.description import Operand
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.binding import bind, check_addresses, missing_outputs
from support.described import described_kernel, described_variant

GEMM = (
    Operand("a", "f16", ("batch", "m", "k"), contiguous_axis=2, batch_axes=1),
    Operand("b", "f16", ("batch", "k", "8"), contiguous_axis=2, batch_axes=1),
    Operand("c", "f32", ("batch", "m", "8"), "output", batch_axes=1),
)


def half(*shape):
    return np.zeros(shape, np.float16)


def single(*shape):
    return np.zeros(shape, np.float32)


def layouts(*arrays):
    return read_arrays(arrays, "abc")[-1]


def test_sizes_strides_and_spans():
    values = bind(GEMM, layouts(half(3, 10, 6)[:, ::-2, :4], half(4, 8), single(3, 5, 8))).values
    assert [values[name] for name in ("batch", "m", "k")] == [3, 5, 4]
    assert [values[f"a.{name}"] for name in ("stride0", "stride1", "stride2", "span")] == [60, -12, 1, 172]
    assert [values[f"b.{name}"] for name in ("stride0", "stride1", "stride2", "span")] == [0, 8, 1, 32]


@pytest.mark.parametrize("a_batch", [(), (1,), (3,), (0,)])
@pytest.mark.parametrize("b_batch", [(), (1,)])
def test_the_output_has_the_shape_that_numpy_gives(a_batch, b_batch):
    for a, b in [(half(*x, 5, 4), half(*y, 4, 8)) for x, y in [(a_batch, b_batch), (b_batch, a_batch)]]:
        ((shape, dtype),) = missing_outputs(GEMM, (*layouts(a, b), None))
        assert (shape, dtype.name) == ((a @ b).shape, "f32")


@pytest.mark.parametrize(
    "arrays, message",
    [
        ((half(5, 4),), r"takes \(a, b\), then the outputs \(c\) or none of them; got 1"),
        ((single(5, 4), half(4, 8)), "a has dtype f32, but the kernel takes f16"),
        ((half(4), half(4, 8)), r"a has shape \(4,\), but a\[batch, m, k\] takes 2 to 3 axes"),
        ((half(5, 4), half(3, 8)), r"expected k = 4 from a of shape \(5, 4\), but got 3"),
        ((half(5, 4), half(4, 9)), "expected 8, but got 9"),
        ((half(2, 5, 4), half(3, 4, 8)), "expected batch = 2 .* but got 3"),
        ((half(5, 4), half(8, 4).T), "b has the wrong layout: the kernel takes it contiguous along axis 1"),
        ((half(5, 4), half(4, 8), single(6, 8)), r"c has shape \(6, 8\).* expected m = 5"),
        ((half(2, 5, 4), half(4, 8), single(5, 8)), r"c has shape \(5, 8\).* expected batch = 2"),
        ((half(5, 4), half(4, 8), np.broadcast_to(single(8), (5, 8))), "some of its elements share memory"),
        ((half(5, 4), half(4, 8), np.frombuffer(bytes(160), np.float32).reshape(5, 8)), "read-only"),
        ((half(21).view(np.uint8)[1:-1].view(np.float16).reshape(5, 4), half(4, 8)), "no multiple of its 2-byte"),
    ],
)
def test_arrays_that_do_not_fit(arrays, message):
    with pytest.raises(rw.ArgumentError, match=message):
        described_kernel(signature=GEMM)(*arrays)


def test_an_output_may_interleave_with_an_input_but_not_overlap_it():
    memory = single(5, 16)
    b, c = half(4, 8), memory[:, :8]

    def check(a):
        *_, addresses, found = read_arrays((a, b, c), "abc")
        check_addresses("abc", [operand.role for operand in GEMM], found, addresses)

    check(memory.view(np.float16)[:, 16:20])
    with pytest.raises(rw.ArgumentError, match="c is written, but overlaps a in memory"):
        check(memory.view(np.float16)[:, 15:19])


def test_a_size_that_only_the_output_has_needs_out():
    signature = Operand("x", "f32", ("n",)), Operand("y", "f32", ("p",), "output")
    with pytest.raises(rw.ArgumentError, match="no input gives the size p of y, so pass it with out="):
        described_kernel(signature=signature)(single(3))


def test_the_failed_guard_of_each_variant_is_shown():
    kernel = described_kernel(
        described_variant(name="even", guards=("n > 0", "n % 2 == 0")),
        described_variant(name="dense", guards=("x.stride0 == 1",)),
    )
    reasons = "'even' needs n % 2 == 0, but n = 3; 'dense' needs x.stride0 == 1, but x.stride0 = 2"
    with pytest.raises(rw.ArgumentError, match=reasons):
        kernel(single(6)[::2])


@pytest.mark.parametrize("options", [{"arch": "gfx9"}, {"multiprocessors": 0}, {"work_limit": 1e9}])
def test_simulate_checks_its_arguments(options):
    with pytest.raises(rw.ArgumentError, match=next(iter(options))), rw.simulate(**options):
        pass
