"""Functions of linalg on the GPU, against upstream MLIR's lowering for the CPU."""

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from support import random_linalg
from support.linalg_layers import WAYS, layer
from support.random_graphs import poisoned_outputs

pytestmark = pytest.mark.gpu


def run(torch, kernel, *arguments):
    def moved(array):
        words = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
        return words.cuda().view(getattr(torch, array.dtype.name)).reshape(array.shape)

    with poisoned_outputs():
        results = kernel(*[moved(x) if isinstance(x, np.ndarray) else x for x in arguments])
    return [
        x.reshape(-1).view(torch.uint8).cpu().numpy().view(str(x.dtype).removeprefix("torch.")).reshape(x.shape)
        for x in (results if isinstance(results, tuple) else [results])
    ]


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_random_function(torch, arch, seed):
    case = random_linalg.draw(seed)
    case.check(run(torch, rw.compile_mlir(case.text, arch), *case.arguments))


@pytest.mark.parametrize("way", WAYS)
def test_a_matmul_with_a_bias_and_a_relu(torch, arch, way):
    rng, (m, n, k) = np.random.default_rng(0), (1000, 1024, 512)
    a, b, bias = (rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in [(m, k), (k, n), (n,)])
    (result,) = run(torch, rw.compile_mlir(layer(way, m, n, k), arch), a, b, bias)
    wanted = np.maximum(a.astype(float) @ b.astype(float) + bias.astype(float), 0)
    np.testing.assert_allclose(result.astype(float), wanted, rtol=2**-7, atol=2**-5)
