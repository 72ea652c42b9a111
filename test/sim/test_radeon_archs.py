"""The RDNA archs that most tests leave out."""

import re

import numpy as np
import pytest
from llvmlite import binding as llvm

import rockwise as rw
from rockwise.targets.archs import find_arch
from support.archs import RELATIVES


@pytest.mark.parametrize("arch", RELATIVES)
def test_a_product_is_right_and_compiles_for_the_chip(arch):
    config = {"block_m": 32, "block_n": 32, "block_k": 32, "threads": 64}
    kernel = rw.gemm_kernel(32, 32, 64, "f16", arch, out_dtype="f32", config=config)
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-8, 8, shape).astype(np.float16) for shape in [(32, 64), (64, 32)])
    kernel(a, b, out=(c := np.full((32, 32), np.nan, np.float32)))
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    assert "v_wmma_f32_16x16x16_f16" in kernel.asm and f"amdgcn-amd-amdhsa--{arch}".encode() in kernel.binary


@pytest.mark.parametrize("arch", [*RELATIVES, "gfx1100", "gfx1201"])
def test_the_register_file_is_as_large_as_llvm_takes_it_to_be(arch):

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    loads = "".join(f"%x{i} = load volatile <4 x i32>, ptr addrspace(1) %p\n" for i in range(62))
    stores = "".join(f"store volatile <4 x i32> %x{i}, ptr addrspace(1) %p\n" for i in range(62))
    text = f"define amdgpu_kernel void @f(ptr addrspace(1) %p) {{\n{loads}{stores}ret void }}"
    machine = llvm.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(cpu=arch)
    machine.set_asm_verbosity(True)
    # Unless told otherwise, LLVM gives a kernel only as many registers as let a block have 1,024 threads.
    registers = int(re.search(r"; NumVgprs: (\d+)", machine.emit_assembly(llvm.parse_assembly(text)))[1])
    assert 0 <= find_arch(arch).registers_per_block // 1024 - registers < 8
