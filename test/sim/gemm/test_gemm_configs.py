"""The fields of `GemmConfig`: each gives the right numbers, by the instructions that it names, or a clear error."""

import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import rockwise as rw
from rockwise.targets.archs import find_arch
from rockwise.targets.matrix import instructions
from sim.gemm.checks import LAYOUTS, check_product, kernel_for, small_kernel
from support.archs import MAIN_ARCHS


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction", "mnemonic"),
    [
        ("gfx908", "bf16", "mfma_16x16x8_bf16", "v_mfma_f32_16x16x8bf16"),
        ("gfx90a", "i8", "mfma_16x16x16_i8", "v_mfma_i32_16x16x16i8"),
        ("gfx942", "f16", "mfma_16x16x16_f16", "v_mfma_f32_16x16x16_f16"),
        ("gfx950", "f16", "mfma_16x16x32_f16", "v_mfma_f32_16x16x32_f16"),
        ("gfx950", "f16", "mfma_32x32x8_f16", "v_mfma_f32_32x32x8_f16"),
        ("sm_90a", "f16", "mma", "mma.sync.aligned.m16n8k16"),
    ],
)
def test_a_named_instruction(arch, dtype, instruction, mnemonic):
    kernel = small_kernel(arch, dtype, instruction=instruction, swap_operands=arch in ("gfx908", "gfx950"))
    check_product(kernel, 75, 48, 112, dtype)
    assert mnemonic in kernel.asm


@pytest.mark.parametrize(
    ("arch", "dtype", "threads", "k_pack", "lds_layout"),
    [
        ("gfx942", "f32", 64, 1, "rotated"),
        ("gfx1100", "f16", 128, 4, "rotated"),
        ("sm_80", "i8", 256, 4, "plain"),
        ("sm_90a", "e4m3", 256, 2, "swizzled"),
    ],
)
def test_without_matrix_cores(arch, dtype, threads, k_pack, lds_layout):
    fields = {"threads": threads, "k_pack": k_pack, "lds_layout": lds_layout}
    kernel = small_kernel(arch, dtype, instruction="fma", block_m=32, block_k=8, **fields)
    check_product(kernel, 75, 48, 48, dtype)
    assert "rock.blockwise_gemm" in kernel.ir() and not re.search(r"mfma|wmma|mma\.", kernel.asm)


def test_rotation_spares_the_banks():
    def conflicts(lds_layout):
        kernel = small_kernel("gfx942", "f16", "mk,nk", block_k=64, k_pack=8, lds_layout=lds_layout)
        return check_product(kernel, 40, 40, 136, "f16", "mk,nk").bank_conflicts

    assert conflicts("rotated") == 0 < conflicts("plain")


@pytest.mark.parametrize(("k_pack", "read"), [(4, "vector<4xf16>"), (8, "vector<8xf16>")])
def test_k_packing_widens_the_reads(k_pack, read):
    kernel = small_kernel("gfx942", "f16", "mk,nk", k_pack=k_pack)
    check_product(kernel, 40, 40, 72, "f16", "mk,nk")
    assert set(re.findall(r"vector\.load .*workgroup>>, (\S+)", kernel.ir("target"))) == {read}


@pytest.mark.parametrize(
    ("arch", "layout", "reads", "load"),
    [
        ("gfx942", "mk,nk", "none", "buffer_load_dword"),
        ("gfx950", "mk,nk", "none", "buffer_load_dwordx4"),
        ("gfx950", "km,kn", "both", "buffer_load_dwordx4"),
    ],
)
def test_direct_to_lds(arch, layout, reads, load):
    kernel = small_kernel(arch, "f16", layout, loads="async", stages=2, transposing_reads=reads)
    check_product(kernel, 72, 40, 200, "f16", layout, padding=8)
    loads = [
        line.split() for line in kernel.asm.splitlines() if line.lstrip().startswith(("buffer_load", "global_load"))
    ]
    assert {(words[0], words[-1]) for words in loads} == {(load, "lds")}
    assert kernel.binary.startswith(b"\x7fELF")


@pytest.mark.parametrize("instruction", ["mfma_16x16x32_f16", "mfma_32x32x16_f16"])
@pytest.mark.parametrize(("reads", "count"), [("a", 4), ("b", 4), ("both", 8)])
def test_transposing_reads(instruction, reads, count):
    kernel = small_kernel("gfx950", "f16", "km,kn", instruction=instruction, transposing_reads=reads)
    check_product(kernel, 72, 40, 77, "f16", "km,kn")
    assert kernel.asm.count("ds_read_b64_tr_b16") == count  # A read gives 256 of an operand's 32 x 32 elements.


@pytest.mark.parametrize(("block_k", "swizzle"), [(16, 32), (32, 64), (64, 128)])
def test_each_swizzle_of_wgmma(block_k, swizzle):
    kernel = small_kernel("sm_90a", "f16", "mk,nk", block_k=block_k)
    check_product(kernel, 72, 40, 136, "f16", "mk,nk")
    assert set(re.findall(r"swizzle = (\d+)", kernel.ir("loops"))) == {str(swizzle)}


def test_warpgroups_that_split_a_line_unevenly():
    """A line of b has 192 bytes, but each warpgroup's half has no whole slabs of 64."""
    check_product(small_kernel("sm_90a", block_n=96, threads=256, waves_m=1), 72, 104, 72)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "gfx9000"}, "unknown arch 'gfx9000'; the archs are gfx908"),
        ({"dtype": "f17"}, "unknown dtype 'f17'"),
        ({"m": -1}, "m is -1, but must be a size"),
        ({"a_layout": "kn"}, "a_layout is 'kn', but must be 'mk' or 'km'"),
        ({"precision": "low"}, "unknown precision 'low'"),
        ({"config": {"tile": 1}}, "has no field 'tile'; its fields are block_m"),
        ({"config": {"stages": 0}}, "stages is 0, but must be an integer of at least 1"),
        ({"config": {"stages": 9}}, r"needs \d+ bytes of LDS for its stages, but the limit is 65536"),
        ({"config": {"block_m": 100}}, "a tile of 128 x 100 does not split among 256 threads"),
        ({"config": {"block_k": 20}}, "block_k = 20 is no multiple of 8"),
        ({"config": {"threads": 2048}}, "needs 2048 threads, but the limit is 1024"),
        ({"config": {"cluster": 2}}, "needs 2 blocks in a cluster, but the limit is 1"),
        ({"config": {"instruction": "wgmma"}}, "there is no instruction 'wgmma'"),
        ({"config": {"k_pack": 6}}, "k_pack = 6 does not suit mfma_32x32x8_f16"),
        ({"config": {"transposing_reads": "a"}}, "transposing_reads is for 16-bit operands on gfx950"),
        ({"config": {"instruction": "fma", "threads": 192}}, "needs 64, 128 or 256 threads, not 192"),
        (
            {
                "arch": "sm_90a",
                "dtype": "e4m3",
                "config": {"block_m": 128, "block_n": 256, "threads": 256, "stages": 1},
            },
            "needs 256 registers of sums",
        ),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.gemm_kernel(**{"arch": "gfx942"} | options)


def test_operands_that_do_not_fit_are_refused():
    kernel, a, b = rw.gemm_kernel(None, 8, 16, arch="sm_80"), np.ones((4, 16), np.float16), np.ones((16, 8), np.float16)
    for arrays, message in [
        ((a[:, :15], b), "expected 16, but got 15"),
        ((a.astype(np.float32), b), "a has dtype f32, but the kernel takes f16"),
        ((a, np.asfortranarray(b)), "b has the wrong layout"),
    ]:
        with pytest.raises(rw.ArgumentError, match=message):
            kernel(*arrays)
    with pytest.raises(rw.ArgumentError, match="a has k = 16, but b has k = 4"):
        rw.matmul(a, a)


@st.composite
def problems(draw):
    """The config is built around an instruction, so that most fit. Each rarer field may spoil it."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    arch = find_arch(pick("sm_90a", "gfx950", *MAIN_ARCHS))
    instruction = pick(
        *(x for x in instructions(arch).values() if x.a_type is x.b_type and not x.scale_type and x.n <= 64)
    )
    waves, run = (pick(1, 2), pick(1, 2)), instruction.a.run
    sides = instruction.m * waves[0] * pick(1, 2, 3), instruction.n * waves[1] * pick(1, 2)
    config = {"swap_operands": pick(False, True), "instruction": pick(instruction.name, instruction.family, "auto")}
    config["block_m"], config["block_n"] = sides[::-1] if config["swap_operands"] else sides
    config |= {"block_k": instruction.k * pick(2, 1, 3, 4), "threads": instruction.threads * waves[0] * waves[1]}
    config |= {"stages": pick(2, 1, 3), "cluster": min(pick(1, 2, 3), arch.max_cluster), "group": pick(8, 1, 3)}
    config |= {"persistent": pick(False, True), "loads": pick("best", "async", "registers")}
    rarer = {"k_pack": 2 * run, "lds_layout": pick("rotated", "plain"), "waves_m": pick(1, 2), "occupancy": 2}
    config["cluster_along"] = pick("m", "n")
    rarer |= {"split_k": pick(2, 3), "instruction": "fma", "transposing_reads": pick("a", "b", "both")}
    config |= {name: rarer[name] for name in draw(st.sets(st.sampled_from(list(rarer)), max_size=2))}
    unit = pick(16, 1)
    sizes = [unit * draw(st.integers(1, 3 * config[f"block_{axis}"] // unit + 1)) for axis in "mnk"]
    dtype = "tf32" if instruction.is_tf32 else instruction.a_type.name
    return arch.name, dtype, pick(*LAYOUTS), config, sizes, pick((), (2,))


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 3)
@hypothesis.given(problems())
@pytest.mark.long
def test_a_config_is_refused_at_once_or_is_right(problem):
    arch, dtype, layout, config, sizes, batch = problem
    try:
        kernel = kernel_for(arch, dtype, layout, **config)
    except rw.ArgumentError:
        hypothesis.reject()
    check_product(kernel, *sizes, dtype, layout, batch=batch, sms=2)
