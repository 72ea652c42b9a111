"""Packed weights of PyTorch's tensors: gradients, `torch.compile`, and saving."""

import io
import pickle

import numpy as np
import pytest
import torch

import rockwise as rw
from support.pytorch import assert_near_float64, poisoned_outputs
from support.quantised import as_gptq, dequantised, quantised
from support.sweeps import sampled


def weight_and_matrix(device, n, k, group, bits=4):
    parts = quantised(n, k, group, bits)
    weight = rw.pack_weight(*(torch.from_numpy(x).to(device) for x in parts), bits=bits)
    return weight, torch.from_numpy(dequantised(*parts, bits, np.float32)).to(device)


def leaves(device, *shapes, dtype=torch.float16):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("group", "k", "bits", "dtype"),
    sampled([(32, 160, 4, torch.float16), (45, 45, 8, torch.bfloat16), (3, 141, 8, torch.float32)]),
)
def test_gradients(group, k, bits, dtype, device):
    weight, matrix = weight_and_matrix(device, 21, k, group, bits)
    inputs = leaves(device, (2, 3, k), 21, dtype=dtype)
    assert_near_float64(
        lambda x, bias: rw.linear(x, weight, bias), lambda x, bias: x @ matrix.T.double() + bias, *inputs
    )


@pytest.mark.long
def test_the_gradients_of_scales_and_zero_points(device):
    codes, scales, zeros = (torch.from_numpy(x).to(device) for x in quantised(21, 96, 32, 4, "f32", "fractions"))
    weight = rw.pack_weight(codes, scales, zeros)

    def reference(x, scales, zeros):
        return x @ ((codes.T - zeros[:, :21].repeat_interleave(32, 0)) * scales[:, :21].repeat_interleave(32, 0))

    inputs = *leaves(device, (5, 96), dtype=torch.float32), *(x.clone().requires_grad_() for x in weight[1:3])
    assert_near_float64(lambda x, s, z: rw.linear(x, weight._replace(scales=s, zeros=z)), reference, *inputs)


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    sampled([("rockwise", None), ("aot_eager", None)], "rockwise") + sampled([("rockwise", True)]),
)
@pytest.mark.long
def test_a_compiled_module_with_scattered_groups(backend, dynamic, device):
    (codes, scales, zeros), groups = quantised(24, 96, 32), np.random.default_rng(0).permutation(96) // 32
    matrix = torch.from_numpy(dequantised(codes, scales[:, groups], zeros[:, groups], 4, np.float16)).to(device)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            checkpoint = map(torch.from_numpy, (*as_gptq(codes, scales, zeros, 4), groups))
            self.weight = rw.pack_weight.from_gptq(*checkpoint, checkpoint_format="gptq").to(device)

        def forward(self, x, bias):
            return rw.linear(x, self.weight, bias) * 2

    options = {"options": {"strict": True}} if backend == "rockwise" else {}
    layer = torch.compile(Layer(), backend=backend, fullgraph=True, dynamic=dynamic, **options)
    for rows in (5, 20) if dynamic else (5,):
        assert_near_float64(layer, lambda x, bias: (x @ matrix.T + bias) * 2, *leaves(device, (rows, 96), 24))


@pytest.mark.long
def test_weights_as_arguments_under_autocast(device):
    compiled = torch.compile(lambda x, w: rw.linear(x, w).relu(), backend="rockwise", fullgraph=True)
    for n, k, group, bits in [(21, 64, 32, 4), (40, 256, 128, 8), (9, 24, 24, 4)]:
        (weight, matrix), x = weight_and_matrix(device, n, k, group, bits), torch.randn(4, k, device=device)
        with torch.autocast(device, torch.bfloat16), poisoned_outputs():
            results = compiled(x, weight), rw.linear(x, weight).relu()
        for y in results:
            torch.testing.assert_close(y, (x.bfloat16().double() @ matrix.bfloat16().double().T).relu().bfloat16())


def test_saving(device):
    codes, scales, _ = quantised(5, 64, 32)
    weight = rw.pack_weight(torch.from_numpy(codes), torch.from_numpy(scales).bfloat16()).to(device)
    torch.save(weight._asdict(), file := io.BytesIO())
    for other in (rw.PackedWeight(**torch.load(io.BytesIO(file.getvalue()))), pickle.loads(pickle.dumps(weight))):
        assert other[2:] == weight[2:] and torch.equal(other.words, weight.words) and other.words.device.type == device
        assert torch.equal(other.scales[:, :5].cpu(), torch.from_numpy(scales).bfloat16().T)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 100, 2000])
@pytest.mark.parametrize(
    ("n", "k", "group", "bits"), [(14336, 4096, 128, 4), (1001, 4000, 4000, 8), (4096, 960, 96, 4)]
)
def test_the_sizes_of_models(m, n, k, group, bits):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without GPU support")
    weight, matrix = weight_and_matrix("cuda", n, k, group, bits)
    assert_near_float64(lambda x: rw.linear(x, weight), lambda x: x @ matrix.T.double(), *leaves("cuda", (m, k)))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["rockwise", "cupy"])
def test_other_arrays_on_a_gpu(library):
    to_gpu = rw.to_device if library == "rockwise" else pytest.importorskip("cupy").asarray
    parts, x = quantised(21, 256, 64), np.ones((2, 256), np.float16)
    weight = rw.pack_weight(*map(to_gpu, parts))
    for each in (weight, pickle.loads(pickle.dumps(weight)), rw.pack_weight(*parts).to("cuda")):
        y = rw.linear(to_gpu(x), each)
        y = y.numpy() if library == "rockwise" else y.get()
        np.testing.assert_allclose(y, x @ dequantised(*parts, 4, np.float16).T, rtol=1e-3, atol=1e-3)
