"""An output that joins equal parts is written part by part."""

import numpy as np
import pytest

import rockwise as rw


def rotary(module, x, cos, sin):
    first, second = x[..., :32], x[..., 32:]
    return module.concat([first * cos - second * sin, second * cos + first * sin], -1).reshape(6, 100, 128)


def normalized_halves(module, x, cos, sin):
    joined = module.concat([x - x.sum(-1, keepdims=True), x * 2], 1)
    return joined, joined[:, ::-1] + 1


@pytest.mark.parametrize(("function", "kernels"), [(rotary, 1), (normalized_halves, None)])
def test_parts_land_in_their_places(function, kernels):
    random = np.random.default_rng(0)
    arrays = [
        random.integers(-9, 9, shape).astype(np.float32) for shape in ((6, 100, 2, 64), (100, 1, 32), (100, 1, 32))
    ]
    fused = rw.fuse(lambda *tensors: function(rw, *tensors))
    np.testing.assert_array_equal(fused(*arrays), function(np, *arrays))
    if kernels:
        (kernel,) = fused.explain(*arrays).kernels
        assert "rock.iota_buffer" not in kernel.ir(), "it masks by position"
