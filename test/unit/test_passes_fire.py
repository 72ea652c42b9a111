"""Each pass does its work on some kernel of the library. A lit test alone could pass on IR that no kernel has."""

import re

import numpy as np
from mlir import ir

import rockwise as rw
from rockwise.ir.context import new_context
from rockwise.passes.base import Pass
from rockwise.passes.pipeline import PASSES, run_passes, steps_to


def passes_that_change(kernel):
    with new_context():
        module, flags = ir.Module.parse(kernel.ir()), set()
        texts = [str(module)]

        def after_each(step, module):
            texts.append(str(module))
            if isinstance(step, Pass) and texts[-1] != texts[-2]:
                flags.add(step.flag)

        run_passes(module, steps_to("llvm"), after_each)
    return flags


def test_every_pass_changes_a_kernel_of_the_library():
    q = np.zeros((1, 1, 4096, 64), np.float16)
    attention = rw.fuse(rw.attention).explain(q, q, q).kernels[0]
    gemm = rw.gemm_kernel(dtype="f16", arch="sm_80", out_dtype="e4m3", config={"block_m": 64, "block_n": 64})
    pair = {"block_n": 32, "block_k": 16, "cluster": 2, "instruction": "tcgen05"}
    paired = rw.gemm_kernel(dtype="f16", arch="sm_100a", config=pair)
    x = np.zeros((2048, 256), np.float16)
    with rw.simulate(multiprocessors=32):
        (residual,) = rw.fuse(lambda x, w: (x @ w.T).astype(x.dtype) + x).explain(x, x[:256]).kernels
        (widening,) = rw.fuse(lambda x: x.astype("f32")).explain(x.astype(np.int8)).kernels
    assert set().union(*map(passes_that_change, (attention, gemm, paired, residual, widening))) == set(PASSES)


def test_a_step_of_the_gemm_runs_on_into_the_next():
    assembly = rw.gemm_kernel(1024, 1024, 1024, "bf16", "sm_90a", b_layout="nk").asm
    assert re.findall(r"wgmma\.wait_group\S*\s+(\d)", assembly) == ["1", "0"]
