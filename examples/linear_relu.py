"""Takes linear_relu.mlir, a function of linalg on tensors, to AMDGCN and to PTX. It needs no GPU."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np

import rockwise as rw

path = Path(__file__).with_suffix(".mlir")
rng = np.random.default_rng(0)
x, w = (rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in [(70, 128), (128, 256)])
bias = rng.standard_normal(256, np.float32)
expected = np.maximum(x.astype(float) @ w.astype(float) + bias, 0)

for arch, language, instruction in [("gfx942", "AMDGCN", r"v_mfma\S+"), ("sm_90a", "PTX", r"wgmma\.mma_async\S+")]:
    kernel = rw.compile_mlir(path.read_text(), arch, filename=path.name)

    # The kernel takes the function's arguments and returns its results. Host arrays run in the simulator.
    np.testing.assert_allclose(kernel(x, w, bias).astype(float), expected, rtol=2**-8, atol=1e-4)

    # The bias and the ReLU are in the GEMM's own kernel.
    assert kernel.ir().count("gpu.func") == 1
    print(f"{arch}: {len(kernel.asm.splitlines())} lines of {language}, with {re.findall(instruction, kernel.asm)[0]}")
