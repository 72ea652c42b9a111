"""What the default kernels for AMD must show in their assembly, since no test can time them."""

import functools
import re

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli.amdgcn import amdgcn_figures, instructions_of, main_loop, main_loop_figures, successors_of
from sim.attention.test_attention_resources import kernel_for as attention_kernel
from sim.gemm.checks import check_product, operand, poisoned, small_kernel
from support.sweeps import sampled

COMPUTE_UNITS = {"gfx942": 304, "gfx950": 256}


@functools.cache
def large_gemm(arch, dtype, layout):
    return rw.gemm_kernel(dtype=dtype, arch=arch, a_layout=layout[:2], b_layout=layout[3:])


def waves_on_a_simd(kernel, threads):
    """A compute unit has 4 SIMDs, each with 512 registers for a lane."""
    lds = {"gfx942": 64, "gfx950": 160}[kernel.arch] * 1024
    registers = max(map(int, re.findall(r"\.vgpr_count: +(\d+)", kernel.asm)))
    return min(512 // registers, lds // kernel.resources.shared_bytes * threads // 256)


@pytest.mark.parametrize(
    ("arch", "dtype", "layout", "mfma"),
    [
        ("gfx942", "bf16", "mk,nk", "16x16x16_bf16"),
        ("gfx942", "f16", "mk,kn", "16x16x16_f16"),
        ("gfx942", "bf16", "km,kn", "16x16x16_bf16"),
        ("gfx942", "e4m3fnuz", "mk,kn", "16x16x32_fp8_fp8"),
        ("gfx950", "bf16", "mk,nk", "16x16x32_bf16"),
        ("gfx950", "f16", "km,kn", "16x16x32_f16"),
        ("gfx950", "e4m3", "mk,nk", "16x16x128_f8f6f4"),
    ],
)
def test_a_step_of_the_large_gemm(arch, dtype, layout, mfma):
    kernel = large_gemm(arch, dtype, layout)
    config, loop, figures = kernel.config, main_loop(kernel.asm), main_loop_figures(kernel.asm)
    assert (config.block_m, config.block_n, config.block_k) == (256, 256, 64 if "f16" in dtype else 128)
    names = [line.split()[0] for line in loop]
    assert {name for name in names if "mfma" in name} == {f"v_mfma_f32_{mfma}"} and "s_setprio" in names
    assert {name for name in names if "_load" in name} == {"buffer_load_dwordx4"}
    assert figures["step_branches"] <= 2 and figures["step_valu"] <= 32 and figures["step_waits"] <= 12
    assert waves_on_a_simd(kernel, config.threads) >= 2 and kernel.resources.spill_bytes == 0
    if arch == "gfx950":
        assert figures["step_lds_writes"] == 0 and loads_in_flight_at_mfmas(loop) >= 8


def loads_in_flight_at_mfmas(loop):
    """The fewest, on the second trip of a loop with no branch inside."""
    count, counts = 0, []
    for line in loop * 2:
        count += line.startswith("buffer_load")
        count = min([count, *map(int, re.findall(r"vmcnt\((\d+)\)", line))])
        counts += [count] * line.startswith("v_mfma")
    return min(counts[len(counts) // 2 :])


def unguarded_barriers(assembly):
    """The barriers that a wave can reach, on any path, while a load of its own into LDS may be unfinished.

    One step is in flight at a time, so every barrier comes ahead of the reads of all that was loaded before it. Loads
    end in order, so such a load has ended once the wave waits for no more than the loads that it issued later.
    """
    lines = instructions_of(assembly)
    successors, found = successors_of(lines), set()
    pending = [
        (position, None) for position, line in enumerate(lines) if not position or lines[position - 1] == "s_endpgm"
    ]
    seen = set()
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        position, later_loads = state
        line = lines[position]
        if re.match(r"buffer_load.* lds$|global_load_lds", line):
            later_loads = 0
        elif later_loads is not None and re.match(r"(buffer|global)_load", line):
            later_loads = min(later_loads + 1, 63)
        elif later_loads is not None and any(int(x) <= later_loads for x in re.findall(r"vmcnt\((\d+)\)", line)):
            later_loads = None
        elif later_loads is not None and line == "s_barrier":
            found.add(position)
        pending += [(each, later_loads) for each in successors[position]]
    return found


def kernels_that_load_into_lds():
    yield large_gemm("gfx950", "bf16", "mk,nk").asm
    yield large_gemm("gfx950", "f16", "km,kn").asm
    yield large_gemm("gfx950", "bf16", "mk,nk").variants[1].asm  # It has 64-bit addresses, and no descriptors.
    yield rw.gemm_kernel(16, 4096, 4096, "f16", "gfx950").asm
    yield attention_kernel("gfx950", 128, "some").asm


def test_loads_into_lds_have_ended_at_the_barrier_before_their_reads():
    for assembly in kernels_that_load_into_lds():
        assert any(re.search(r" lds$|_lds_", line) for line in main_loop(assembly))
        assert not unguarded_barriers(assembly)
        waits = {line for line in main_loop(assembly) if "vmcnt" in line}
        assert unguarded_barriers("\n".join(x for x in assembly.splitlines() if x.strip() not in waits))


@pytest.mark.parametrize("arch", COMPUTE_UNITS)
def test_few_rows_fill_the_card(arch):
    for m in range(1, 65):
        for layout in ("kn", "nk"):
            config = rw.gemm_kernel(m, 4096, 4096, "bf16", arch, b_layout=layout).config
            blocks = -(-m // config.block_m) * -(-4096 // config.block_n) * config.split_k
            assert blocks >= 0.8 * COMPUTE_UNITS[arch] and config.block_m <= max(16, 2 * m), (m, config)


@pytest.mark.parametrize(("arch", "size"), [("gfx942", 64), ("gfx942", 128), ("gfx950", 64), ("gfx950", 128)])
def test_attention_keeps_two_waves_on_a_simd(arch, size):
    kernel = attention_kernel(arch, size, "some")
    assert waves_on_a_simd(kernel, kernel.config.threads) >= 2 and kernel.resources.spill_bytes == 0
    assert amdgcn_figures(kernel.asm)["spilled_registers"] == 0
    if (arch, size) == ("gfx950", 128):
        figures = main_loop_figures(kernel.asm)
        assert figures["step_valu"] <= 6 * figures["step_matrix"] and figures["step_lds_writes"] == 0


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_attention_has_no_bank_conflicts(arch):
    q = np.random.default_rng(0).standard_normal((1, 1, 70, 64)).astype(np.float16)
    with rw.simulate(arch) as simulation:
        result = rw.attention(q, q, q)
    weights = np.exp(q.astype(float) @ q.swapaxes(2, 3) / 8)
    np.testing.assert_allclose(result, weights / weights.sum(3, keepdims=True) @ q, atol=4e-3)
    assert simulation.launches[0].bank_conflicts == 0


@pytest.mark.parametrize(
    ("arch", "config"),
    sampled(
        [
            ("gfx942", {"split_k": 2}),
            ("gfx950", {"stages": 2, "transposing_reads": "both"}),
            ("gfx90a", {"stages": 2}),
            ("gfx1201", {}),
        ],
        "gfx942",
        "gfx950",
    ),
)
def test_the_short_step_comes_first_where_both_operands_lie_across_k(arch, config):
    kernel = small_kernel(arch, "f16", "km,kn", **config)
    for k in (1, 32, 33, 127):
        check_product(kernel, 40, 24, k, "f16", "km,kn", padding=8)
    assert not any(line.startswith(("v_cmp", "v_cndmask")) for line in main_loop(kernel.asm))


@pytest.mark.parametrize("step", sampled([1, -1], 1))
def test_an_epilogue_takes_buffer_accesses_unless_an_offset_is_negative(step):
    @rw.fuse
    def fused(a, b, residual, c):
        c[...] = rw.relu(a @ b) + residual

    a, b, residual = operand((40, 32), "f16"), operand((32, 24), "f16"), operand((40, 24), "f16")[::step]
    c, memory = poisoned((40, 24), "f16", padding=8)
    with rw.simulate("gfx942"):
        fused(a, b, residual, c)
        (variant,) = fused.explain(a, b, residual, c)._variants()
    np.testing.assert_allclose(c, np.maximum(a.astype(float) @ b, 0) + residual, rtol=1e-3, atol=1e-4)
    assert np.isnan(memory).sum() == memory.size - c.size
    assert "global_store" not in variant.asm and ("global_load" in variant.asm) == (step < 0)


@pytest.mark.parametrize(("dtype", "guard"), [("f16", 2**30), ("f32", 2**29), ("f64", 2**28)])
def test_an_array_beyond_2_gib_takes_plain_loads(dtype, guard):
    kernel = rw.gemm_kernel(dtype=dtype, arch="gfx942", config={"block_m": 32, "block_n": 32, "threads": 64})
    element = np.dtype(f"float{dtype[1:]}")
    memory = np.zeros(2 * guard, element)  # The pages that are never touched take no room.
    b = np.random.default_rng(0).integers(-3, 4, (64, 32)).astype(element)
    for stride, has_descriptor in ((guard - 64, True), (guard, False)):
        a = np.lib.stride_tricks.as_strided(memory, (2, 64), (stride * element.itemsize, element.itemsize))
        a[...] = b.T[:2]
        assert (kernel(a, b) == b.T[:2] @ b).all()
        assert ("buffer_load" in kernel.variant_for(a, b).asm) == has_descriptor


@pytest.mark.parametrize("tiles", [5, 19])
def test_the_order_by_dies_takes_each_tile_once(tiles):
    config = {"block_m": 32, "block_n": 32, "threads": 64, "persistent": tiles > 8}
    kernel = rw.gemm_kernel(dtype="f16", arch="gfx950", batch=None, out_dtype="f32", config=config)
    check_product(kernel, 32 * tiles - 3, 32, 64, "f16", "mk,kn", sms=11)
