"""The IR of each stage holds all that is needed to go on, and every barrier and wait in it matters."""

import re

import numpy as np
import pytest

import rockwise as rw
from rockwise.cli import rock_opt
from sim.gemm.checks import TARGETS, assert_is_product, operand, small_kernel

A, B = operand((136, 232), "f16"), operand((232, 40), "f16")


def run(kernel, b=B):
    with rw.simulate(multiprocessors=2):
        return kernel(A, b)


def test_printed_ir_gives_the_same_ptx(tmp_path, capsys):
    kernel = rw.gemm_kernel(dtype="bf16", arch="sm_90a")
    (tmp_path / "gemm.mlir").write_text(kernel.ir("blockwise"))
    assert rock_opt.run([str(tmp_path / "gemm.mlir"), "--lower-to=asm"]) == 0
    assert capsys.readouterr().out.strip() == kernel.asm.strip()


@pytest.mark.parametrize("arch", TARGETS)
def test_each_stage_parses_back_and_gives_the_same_bits(arch):
    kernel = small_kernel(arch)
    assert_is_product(c := run(kernel), A, B)
    for stage in ("blockwise", "threadwise", "loops", "target"):
        parsed = rw.compile_mlir(kernel.ir(stage))
        assert parsed.arch == arch and run(parsed).tobytes() == c.tobytes()


BARRIER = r'rock\.lds_barrier"?(\(\))? (?!.*scope)'


@pytest.mark.parametrize(
    ("arch", "config", "stage", "patterns"),
    [
        ("gfx942", {}, "threadwise", [BARRIER]),
        ("gfx942", {"stages": 2}, "target", [r"amdgpu\.lds_barrier"]),
        # The wait inside the loop. The one after it matters only if the epilogue uses LDS.
        (
            "gfx950",
            {"stages": 2, "loads": "async"},
            "target",
            [r"amdgpu\.lds_barrier", r" {8}amdgpu\.memory_counter_wait"],
        ),
        ("sm_80", {}, "target", ["barrier", r"cp\.async\.wait", r"cp\.async\.commit"]),
        (
            "sm_90a",
            {"cluster": 1},
            "target",
            [r"mbarrier\.try_wait", r"wgmma\.wait", r"fence\.proxy", "bulk.wait_group"],
        ),
        ("sm_90a", {"loads": "async"}, "threadwise", [r"rock\.async_fence(?!.*kind)", r"rock\.async_wait(?!.*store)"]),
    ],
)
def test_removing_synchronisation_raises(arch, config, stage, patterns):
    layout = "mk,nk" if arch == "gfx950" else "mk,kn"
    lines = small_kernel(arch, "f16", layout, block_m=64, threads=128, **config).ir(stage).splitlines()
    b = np.asfortranarray(B) if layout == "mk,nk" else B
    for pattern in patterns:
        found = [number for number, line in enumerate(lines) if re.search(pattern, line)]
        assert found, pattern
        for number in found:
            with pytest.raises(rw.SimulationError):
                run(rw.compile_mlir("\n".join(lines[:number] + lines[number + 1 :])), b)


def test_a_cluster_must_start_together_and_drain_its_ring():
    lines = small_kernel("sm_90a").ir("target").splitlines()
    start = [number for number, line in enumerate(lines) if "nvvm.cluster." in line]
    assert len(start) == 2 and "relaxed" in lines[start[0]]
    # Slots are released in order, so the producer's last wait covers the others of its last lap.
    last_wait = max(number for number, line in enumerate(lines) if "mbarrier.try_wait" in line)
    for removed in (start, [last_wait]):
        with pytest.raises(rw.SimulationError):
            run(rw.compile_mlir("\n".join(line for number, line in enumerate(lines) if number not in removed)))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_each_launch_on_hopper_awaits_the_one_before(arch):
    kernel = small_kernel(arch, "f16", "mk,nk", split_k=4, persistent=True)
    for function in kernel.ir("loops").split("gpu.func")[1:]:
        setup, awaits, _ = function.partition("rock.await_launch")
        assert bool(awaits) == (arch == "sm_90a")
        assert not (awaits and re.search(r"tma_(load|store)|(vector|memref)\.(masked)?(load|store) %arg", setup))


PLAIN = """
gpu.module @plain {
  gpu.func @reverse(%x: memref<2x64xf32>, %y: memref<2x64xf32>)
      workgroup(%tile: memref<64xf32, #gpu.address_space<workgroup>>) kernel
      attributes {known_block_size = array<i32: 64, 1, 1>, known_grid_size = array<i32: 2, 1, 1>} {
    %one = arith.constant 1 : index
    %thread = gpu.thread_id x
    %block = gpu.block_id x
    %threads = gpu.block_dim x
    %blocks = gpu.grid_dim x
    %value = memref.load %x[%block, %thread] : memref<2x64xf32>
    memref.store %value, %tile[%thread] : memref<64xf32, #gpu.address_space<workgroup>>
    gpu.barrier
    %threads_left = arith.subi %threads, %thread : index
    %column = arith.subi %threads_left, %one : index
    %blocks_left = arith.subi %blocks, %block : index
    %row = arith.subi %blocks_left, %one : index
    %other = memref.load %tile[%column] : memref<64xf32, #gpu.address_space<workgroup>>
    memref.store %other, %y[%row, %thread] : memref<2x64xf32>
    gpu.return
  }
}
"""
X = np.arange(128, dtype=np.float32).reshape(2, 64)


@pytest.mark.parametrize("arch", ["sm_80", "gfx1100"])
def test_a_plain_gpu_module(arch):
    kernel, y = rw.compile_mlir(PLAIN, arch), np.full_like(X, np.nan)
    kernel(X, y)
    assert np.array_equal(y, X[::-1, ::-1])
    assert kernel.binary.startswith(b"\x7fELF") and kernel.resources.shared_bytes == 256
    with pytest.raises(rw.SimulationError) as raised:  # It is compiled as written.
        rw.compile_mlir(PLAIN.replace("gpu.barrier", ""), arch)(X, y)
    assert raised.value.kind in ("race", "uninitialized")


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_printf_in_a_plain_gpu_module(arch, capsys):
    kernel = rw.compile_mlir(PLAIN.replace("gpu.return", 'gpu.printf "%.1f\\n", %value : f32\ngpu.return'), arch)
    kernel(X, X.copy())
    assert sorted(map(float, capsys.readouterr().out.split())) == X.ravel().tolist()
    if arch == "sm_80":
        assert "vprintf" in kernel.asm and kernel.binary.startswith(b"\x7fELF")
    else:
        with pytest.raises(rw.Error, match="printf"):
            _ = kernel.binary


def test_ir_that_cannot_be_compiled():
    with pytest.raises(rw.CompileError, match=r"<string>:12:\d+: error: .*undeclared"):
        rw.compile_mlir(PLAIN.replace("store %value", "store %nothing"), "sm_80")
    with pytest.raises(rw.ArgumentError, match="records no arch"):
        rw.compile_mlir(PLAIN)
    with pytest.raises(rw.ArgumentError, match="gfx942"):
        rw.compile_mlir(small_kernel("gfx942").ir(), "sm_80")
    with pytest.raises(rw.CompileError, match=r"amdgpu\.lds_barrier.* does not exist on gfx908"):
        _ = rw.compile_mlir(PLAIN.replace("gpu.barrier", "amdgpu.lds_barrier"), "gfx908").binary
