"""What the tests of convolutions share."""

import contextlib

import torch
from torch.nn import functional as F

import rockwise as rw
from support.pytorch import assert_near_float64


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def simulating(device, arch):
    return rw.simulate(arch, multiprocessors=3) if device == "cpu" else contextlib.nullcontext()


def check(device, arch, name, shape, weights, options, dtype=torch.float16, are_last=(True, True)):
    """In all three directions, against PyTorch in float64."""
    given = zip((torch.randn(each, device=device).to(dtype) for each in (shape, weights)), are_last, strict=True)
    x, w = ((channels_last(each) if is_last else each).requires_grad_() for each, is_last in given)
    functions = [lambda x, w, library=library: getattr(library, name)(x, w, **options) for library in (rw, F)]
    with simulating(device, arch) as simulation:
        assert_near_float64(*functions, x, w)
    return simulation
