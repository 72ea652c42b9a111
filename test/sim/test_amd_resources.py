"""No default kernel of any family spills to scratch memory on AMD, and no product meets a bank conflict."""

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.amdgcn import amdgcn_figures
from rockwise.cli.check.cases import cases_for
from rockwise.ops.convolution.functions import convolution_of, gradients
from rockwise.targets.archs import find_arch
from support.archs import RELATIVES
from support.sweeps import SWEEP, sampled

ARCHS = [arch for arch in rw.archs() if arch.startswith("gfx") and arch not in RELATIVES]


def variants(arch, function, *arrays):
    with rw.simulate(arch):
        return rw.fuse(function).explain(*arrays)._variants()


def spills(arch, function, *arrays):
    return [x.resources.spill_bytes for x in variants(arch, function, *arrays)]


@pytest.mark.long
@pytest.mark.parametrize("arch", ARCHS)
def test_no_family_spills_at_the_sizes_of_real_work(arch):
    calls = {case.title: case.call() for case in cases_for(find_arch(arch), small=False)}
    found = {title: spills(arch, call.function, *call.inputs) for title, call in calls.items()}
    assert not {title: sizes for title, sizes in found.items() if any(sizes)}


@pytest.mark.long
@pytest.mark.parametrize("layouts", [("mk", "kn"), ("mk", "nk"), ("km", "kn"), ("km", "nk")])
@pytest.mark.parametrize("arch", ARCHS)
def test_no_layout_of_an_f32_matmul_spills(arch, layouts):
    assert rw.gemm_kernel(dtype="f32", arch=arch, a_layout=layouts[0], b_layout=layouts[1]).resources.spill_bytes == 0


@pytest.mark.long
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_no_matmul_keeps_scalar_registers_in_lanes(arch):
    for case in cases_for(find_arch(arch), small=False):
        if case.title.startswith(("gemm", "grouped", "packed", "scaled")):
            call = case.call()
            found = [amdgcn_figures(x.asm)["spilled_registers"] for x in variants(arch, call.function, *call.inputs)]
            assert not any(found), case


@pytest.mark.long
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("arch", ARCHS)
def test_attention_spills_in_neither_direction(arch, size):
    def both(q):
        return rw.attention_backward(q, q, q, q, *rw.attention(q, q, q, return_lse=True))

    assert spills(arch, both, np.empty((2, 16, 2048, size), np.float16)) == [0, 0]


@pytest.mark.parametrize("size", [32, 64, 128] if SWEEP else [64])
@pytest.mark.parametrize("arch", ARCHS if SWEEP else ["gfx1201"])
def test_the_gradients_of_attention_have_no_bank_conflicts(arch, size):
    q, k, v, grad = np.random.default_rng(0).standard_normal((4, 1, 1, 40, size)).astype(np.float16)
    scores = np.exp(q.astype(float) @ k.mT * size**-0.5)
    weights = scores / scores.sum(3, keepdims=True)
    out, lse = (weights @ v).astype(np.float16), np.log(scores.sum(3)).astype(np.float32)
    slopes = weights * (grad.astype(float) @ v.mT - (weights @ v * grad).sum(3, keepdims=True)) * size**-0.5
    with rw.simulate(arch) as simulation:
        found = rw.attention_backward(grad, q, k, v, out, lse)
    np.testing.assert_allclose(found, [slopes @ k, slopes.mT @ q, weights.mT @ grad], atol=4e-3)
    assert not any(launch.bank_conflicts for launch in simulation.launches)


@pytest.mark.parametrize("size", sampled([32, 64, 96, 128, 256], 32))
@pytest.mark.parametrize("arch", sampled(ARCHS, "gfx1100"))
@pytest.mark.long
def test_attention_in_f32_has_no_bank_conflicts_and_no_spills(arch, size):
    """RDNA multiplies f32 without its matrix cores."""
    q, k, v, grad = np.random.default_rng(0).standard_normal((4, 1, 1, 70, size)).astype(np.float32)
    scores = np.exp(q.astype(float) @ k.mT * size**-0.5)
    weights = scores / scores.sum(3, keepdims=True)
    slopes = weights * (grad.astype(float) @ v.mT - (weights @ v * grad).sum(3, keepdims=True)) * size**-0.5

    def both(q, k, v, grad):
        out, lse = rw.attention(q, k, v, return_lse=True)
        return out, *rw.attention_backward(grad, q, k, v, out, lse)

    with rw.simulate(arch) as simulation:
        found = rw.fuse(both)(q, k, v, grad)
    np.testing.assert_allclose(found, [weights @ v, slopes @ k, slopes.mT @ q, weights.mT @ grad], atol=1e-5)
    assert not any(launch.bank_conflicts for launch in simulation.launches)
    assert spills(arch, both, q, k, v, grad) == [0, 0]


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(("channels", "groups", "taps"), [(96, 96, 3), (96, 96, 5), (3, 1, 7)])
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100"])
def test_depthwise_convolutions_and_first_layers_do_not_spill(arch, channels, groups, taps, order, dtype):
    def both(x, w):
        y = rw.conv2d(x, w, padding=taps // 2, groups=groups)
        return y, gradients(y, x, w, convolution_of(w, 1, taps // 2, 1, groups, None, False)[0], False)[1]

    x = np.empty(np.take((32, channels, 56, 56), order), dtype).transpose(np.argsort(order))
    assert not any(spills(arch, both, x, np.empty((96, channels // groups, taps, taps), dtype)))


def test_a_convolution_with_channels_first_compiles_for_rdna_3():
    """Its stores of single halves abort LLVM, if that is left to use registers of 16 bits."""
    x, w, bias = (np.empty(shape, np.float16) for shape in ((128, 256, 14, 14), (256, 256, 3, 3), 256))
    assert not any(spills("gfx1100", lambda *operands: rw.relu(rw.conv2d(*operands, padding=1)), x, w, bias))


def products(x, w, codes, ends):
    images, weights = x.reshape(2, 8, 8, 128).permute(0, 3, 1, 2), w.reshape(128, 1, 2, 128).permute(0, 3, 1, 2)
    y = rw.conv2d(images, weights)
    of_convolution = gradients(y, images, weights, convolution_of(weights, 1, 0, 1, 1, None, False)[0], False)
    grouped = rw.grouped_matmul(x, w.reshape(2, 128, 128).mT, ends), rw.grouped_matmul(x.T, x, ends)
    return y, *of_convolution, *grouped, (x @ w[:128].T) * (x @ w[128:].T), x @ codes.astype(x.dtype).T


@pytest.mark.long
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_no_product_has_bank_conflicts(arch):
    x, w, codes = np.ones((128, 128), np.float16), np.ones((256, 128), np.float16), np.ones((128, 128), np.int8)
    packed = rw.pack_weight(np.ones((128, 128), np.uint8), np.ones((128, 1), np.float16))
    with rw.simulate(arch, multiprocessors=1) as simulation:
        rw.fuse(products)(x, w, codes, np.int32([50, 128])), rw.linear(x[:16], packed)
    launches = [x for x in simulation.launches if isinstance(x.kernel.config, rw.GemmConfig)]
    assert len({x.kernel for x in launches}) == 8
    assert not {repr(x.kernel)[:40]: x.bank_conflicts for x in launches if x.bank_conflicts}
