"""GEMMs that sum in tensor memory. ROCKWISE_TEST_SWEEP=1 runs every dtype, layout and shape of instruction."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.kernels.convolution.family import ConvolutionFamily
from rockwise.kernels.gemm.calls import default_config
from rockwise.kernels.gemm.family import GemmFamily
from rockwise.kernels.gemm.key import GemmKey
from rockwise.targets.archs import ARCHS
from sim.gemm.checks import LAYOUTS, assert_is_product, check_product, issuing_loop, kernel_for, operand, poisoned
from support.sweeps import SWEEP

SOME = [
    ("sm_100a", "bf16", "km,kn", 128, 160, {}),
    ("sm_100a", "i8", "mk,nk", 64, 48, {"split_k": 2}),
    ("sm_103a", "e4m3", "mk,kn", 64, 16, {}),  # Its loads go through registers, so it has no issuing warp.
    ("sm_103a", "tf32", "mk,nk", 16, 128, {"swap_operands": True}),
    ("sm_100a", "f16", "mk,kn", 128, 32, {"cluster": 2}),
]
ALL = [
    *itertools.product(["sm_100a"], ["f16", "bf16", "tf32", "e4m3", "e5m2", "i8"], LAYOUTS, [128], [64], [{}]),
    *itertools.product(["sm_103a"], ["f16"], ["mk,nk", "km,kn"], [64, 128], [16, 48, 112, 128, 224, 256], [{}]),
    *(("sm_100a", "f16", "mk,kn", 128, 64, x) for x in ({"loads": "async"}, {"stages": 1}, {"persistent": False})),
    *itertools.product(["sm_100a"], ["bf16", "tf32", "e4m3", "i8"], LAYOUTS, [128], [96], [{"cluster": 2}]),
    *itertools.product(["sm_103a"], ["f16"], ["mk,nk", "km,kn"], [128], [32, 160, 256], [{"cluster": 2}]),
    ("sm_100a", "f16", "km,nk", 32, 128, {"cluster": 2, "cluster_along": "n", "swap_operands": True}),
    *(("sm_100a", "f16", "mk,kn", 128, 64, {"cluster": 2} | x) for x in ({"split_k": 2}, {"persistent": False})),
    # These clusters make no pair.
    *(("sm_100a", "f16", "mk,nk", 128, 64, {"cluster": 2} | x) for x in ({"cluster_along": "n"}, {"loads": "async"})),
    *(("sm_100a", "f16", "mk,nk", m, n, {"cluster": x}) for m, n, x in ((64, 64, 2), (128, 48, 2), (128, 64, 4))),
]


def tcgen05_kernel(arch, dtype, layout, m, n, **config):
    threads = 256 if n > 128 else 128
    tile = {"block_m": m, "block_n": n, "threads": threads, "instruction": "tcgen05", "stages": 2, "persistent": True}
    return kernel_for(arch, dtype, layout, **tile | config)


@pytest.mark.parametrize(("arch", "dtype", "layout", "m", "n", "config"), SOME + ALL * SWEEP)
def test_ragged_products(arch, dtype, layout, m, n, config):
    kernel = tcgen05_kernel(arch, dtype, layout, m, n, **config)
    assert check_product(kernel, 2 * m + 16, n + 16, 272, dtype, layout, sms=1).variant == "aligned, 32-bit"
    assert "tcgen05.mma" in kernel.asm and "mma.sync" not in kernel.asm and kernel.binary.startswith(b"\x7fELF")
    assert kernel.resources.spill_bytes == 0
    if SWEEP:
        check_product(kernel, 16, 16, 16, dtype, layout, batch=(3,), sms=2)
        check_product(kernel, m + 3, n + 5, 77, dtype, layout, offset=1)


def test_a_part_of_a_split_that_has_no_steps_is_zero():
    kernel = tcgen05_kernel("sm_100a", "i8", "mk,nk", 64, 48, split_k=2)
    check_product(kernel, 80, 64, 16, "i8", "mk,nk", sms=1)


def test_an_epilogue_reads_each_accumulator_in_turn():
    x, w, residual = operand((520, 136), "f16"), operand((264, 136), "f16", 1), operand((520, 264), "f32")
    out, _ = poisoned((520, 264), "f32")

    @rw.fuse
    def layer(x, w, residual, out):
        out[...] = rw.relu(rw.matmul(x, w.T, out_dtype="f32")) + residual

    with rw.simulate("sm_100a", multiprocessors=2) as simulation:
        layer(x, w, residual, out)
    exact = np.maximum(x.astype(np.float64) @ w.astype(np.float64).T, 0) + residual
    np.testing.assert_allclose(out, exact, atol=1e-4)
    (launch,) = simulation.launches
    assert "rock.tmem_gemm" in launch.kernel.ir("threadwise")


@pytest.mark.long
def test_epilogues_and_convolutions_in_pairs(monkeypatch):
    pair = rw.GemmConfig(block_m=128, block_n=64, block_k=64, threads=128, stages=3, cluster=2, persistent=True)
    pair = dataclasses.replace(pair, instruction="tcgen05", loads="tma")
    for family in (GemmFamily, ConvolutionFamily):
        monkeypatch.setattr(family, "default_config", lambda *_: pair)
    x, w, residual = operand((600, 200), "f16"), operand((392, 200), "f16", 1), operand((600, 392), "f32")
    images, weights = operand((384, 2, 2, 64), "f16"), operand((128, 2, 2, 64), "f16")

    @rw.fuse
    def layers(x, w, residual, images, weights):
        convolved = rw.conv2d(images.permute(0, 3, 1, 2), weights.permute(0, 3, 1, 2))
        return rw.tanh(rw.matmul(x, w.T, out_dtype="f32")) + residual, convolved

    with rw.simulate("sm_100a", multiprocessors=3) as simulation:
        product, convolved = layers(x, w, residual, images, weights)
    np.testing.assert_allclose(product, np.tanh(x.astype(np.float64) @ w.astype(np.float64).T) + residual, atol=1e-4)
    assert_is_product(convolved.reshape(384, 128), images.reshape(384, -1), weights.reshape(128, -1).T)
    assert sum("tcgen05.mma.cta_group::2" in kernel.asm for kernel in {x.kernel for x in simulation.launches}) == 2


def test_a_kernel_may_use_the_accumulator_between_its_products():
    @rw.kernel(arch="sm_100a", threads=128)
    def halving(a: rl.Input("f16", 64, 48), b: rl.Input("f16", 48, 16), c: rl.Output("f32", 64, 16)):
        rl.grid(1)
        total = rl.accumulator((64, 16), "f16", instruction="tcgen05")
        for step in rl.pipelined(3):
            tiles = rl.prefetch_operands(total, a.tile((0, 16 * step), (64, 16)), b.tile((16 * step, 0), (16, 16)))
            total *= 0.5
            rl.gemm(*tiles, total)
        rl.store(total, c)

    a, b, (c, _) = operand((64, 48), "f16"), operand((48, 16), "f16"), poisoned((64, 16), "f32")
    halving(a, b, out=c)
    assert_is_product(c, a * np.repeat([0.25, 0.5, 1], 16), b)


def test_the_main_loop_of_a_large_gemm_only_issues():
    kernel = rw.gemm_kernel(8192, 8192, 8192, "bf16", "sm_100a", b_layout="nk")
    assert (kernel.config.block_m, kernel.config.block_n) == (128, 256) and kernel.resources.spill_bytes == 0
    main = issuing_loop(kernel)
    assert main.count("tcgen05.mma.cta_group::2") == 4 and main.count("tcgen05.commit") == 2
    assert not re.search(r"tcgen05\.ld|\bbar\.|\bbarrier\.", main)
    assert "columns = 512" in kernel.ir("threadwise")  # Two accumulators.
    assert str(0x10400490) in kernel.asm and str(0x40004040 << 32) in kernel.asm


@pytest.mark.parametrize(
    ("arch", "dtype", "is_used"), [("sm_100", "f16", False), ("sm_100a", "i8", True), ("sm_103a", "i8", False)]
)
def test_it_is_the_default_only_on_an_arch_that_has_it(arch, dtype, is_used):
    config = default_config(GemmKey(1, 4096, 4096, 4096, dtype, "f32", "mk", "nk", None), ARCHS[arch], 148)
    assert (config.instruction == "tcgen05") == is_used


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"block_m": 32}, "tcgen05 takes no tile of 32 x 128"),
        ({"block_k": 16, "occupancy": 3}, "needs 768 columns of tensor memory"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(config, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.gemm_kernel(dtype="f16", arch="sm_100a", config={"instruction": "tcgen05", **config})


class Faults:
    """Each takes one thing from the target stage of a kernel that is right."""

    AFTER, BEFORE = r"\s+nvvm.tcgen05.fence <after>", r"\s+nvvm.tcgen05.fence <before>"
    WAIT, COMMIT = r"nvvm.mbarrier.try_wait.parity .*", r"nvvm.tcgen05.commit (%\w+).*"
    EARLY = r"nvvm.mbarrier.arrive \1 : !llvm.ptr<3>"  # In place of a commit.
    tile, cluster = (64, 16), 1

    def run(self, pattern, replacement, occurrence=0):
        text = tcgen05_kernel("sm_100a", "f16", "mk,nk", *self.tile, block_k=16, cluster=self.cluster).ir("target")
        found = list(re.finditer(pattern, text))
        for match in found[::-1] if occurrence is None else [found[occurrence]]:
            text = text[: match.start()] + match.expand(replacement) + text[match.end() :]
        kernel = rw.compile_mlir(text, "sm_100a")
        check_product(kernel, 3 * self.cluster * self.tile[0] + 8, 16, 64, "f16", "mk,nk", sms=1)

    def fault(self, *change):
        with pytest.raises(rw.SimulationError) as raised:
            self.run(*change)
        return f"{raised.value.kind}: {raised.value}"

    def test_the_kernel_itself_is_right(self):
        self.run(self.COMMIT, r"\g<0>")

    def test_a_read_before_the_commit_arrives(self):
        fault = self.fault(self.COMMIT, self.EARLY, 1)
        assert re.match("race: .* reads columns .* of tensor memory .* no wait for its commit comes first", fault)

    def test_a_slot_that_is_reused_too_early(self):
        fault = self.fault(self.COMMIT, self.EARLY, 0)
        assert re.match(r"race: .* writes byte \d+ of shared memory .*during the read .* in nvvm.tcgen05.mma", fault)

    def test_an_accumulator_that_is_reused_too_early(self):
        fault = self.fault(self.WAIT, "", -2)
        assert re.match("race: .* writes columns .* of tensor memory during the load .* no barrier orders", fault)

    def test_a_warp_that_reaches_for_the_lanes_of_another(self):
        fault = self.fault(f"arith.constant {32 << 16} ", f"arith.constant {16 << 16} ")
        assert re.match("out-of-bounds: .* thread 32 .* lanes 16 to 31 .* its warp has lanes 32 to 63", fault)

    @pytest.mark.parametrize(
        ("pattern", "occurrence", "why"),
        [
            (AFTER, 1, "no tcgen05.fence follows the wait"),
            (BEFORE, 1, "no tcgen05.fence lies between its wait and the barrier"),
            (AFTER, 2, "no tcgen05.fence follows the"),
            (r"nvvm.tcgen05.wait <load>", None, "no wait for it comes first"),
        ],
    )
    def test_a_missing_fence(self, pattern, occurrence, why):
        fault = self.fault(pattern, "", occurrence)
        assert fault.startswith("race") and why in fault

    def test_columns_that_are_not_freed(self):
        fault = self.fault(r"nvvm.tcgen05.dealloc .*", "")
        assert re.match("deadlock: .* leaves without freeing the 64 columns of tensor memory", fault)


class TestFaults(Faults):
    pass


@pytest.mark.long
class TestFaultsOfPairs(Faults):
    EARLY = "\n".join(
        f"%rank{x} = arith.constant {x} : i32\n%peer{x} = nvvm.mapa \\1, %rank{x} : !llvm.ptr<3> -> !llvm.ptr<7>\n"
        f"nvvm.mbarrier.arrive %peer{x} : !llvm.ptr<7>"
        for x in (0, 1)
    )
    tile, cluster = (128, 32), 2

    def test_a_commit_that_leaves_out_the_second_block(self):
        assert self.fault(r"arith.constant 3 : i16", "arith.constant 1 : i16").startswith("deadlock")

    def test_bytes_that_the_second_block_counts_for_itself(self):
        assert self.fault(f"arith.constant {~(1 << 24)} ", "arith.constant -1 ").startswith("deadlock")

    def test_a_product_for_a_single_block(self):
        fault = self.fault("ctaGroup = #nvvm.cta_group<cta_2>", "ctaGroup = #nvvm.cta_group<cta_1>")
        assert re.match("out-of-bounds: .* another cta_group than it has been allocated with", fault)

    def test_columns_that_are_freed_while_the_other_block_reads(self):
        barrier = r"nvvm.cluster.arrive\s+nvvm.cluster.wait"
        fault = self.fault(rf"(?s)(.*){barrier}(.*){barrier}", r"\1nvvm.bar.warp.sync %c-1_i32 : i32\2")
        assert re.match("race: .* frees columns .* of tensor memory during", fault)
