"""Random functions, against upstream MLIR's lowering for the CPU. LINALG_SEEDS=200 runs that many."""

import os

import pytest

import rockwise as rw
from support import random_linalg

ARCHS = ("sm_80", "gfx942", "sm_90a", "gfx1201")


@pytest.mark.parametrize("seed", range(int(os.environ.get("LINALG_SEEDS", 4))))
def test_random_function(seed):
    case = random_linalg.draw(seed)
    kernel = rw.compile_mlir(case.text, ARCHS[seed // 2 % len(ARCHS)])
    case.check(kernel(*case.arguments))
