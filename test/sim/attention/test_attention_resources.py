"""What the vendors' assemblers make of attention."""

import pytest

import rockwise as rw
from rockwise.base.dtypes import bf16
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.variants import backward_kernel, forward_kernel
from rockwise.targets.archs import find_arch
from support.sweeps import sampled


def kernel_for(arch, size, rows):
    return forward_kernel(find_arch(arch), AttentionSpec(dtype=bf16, head_size=size, value_size=size, rows=rows))


@pytest.mark.parametrize(("size", "rows"), [(128, "some"), (64, "many"), (256, "few")])
def test_hopper_neither_spills_nor_serialises(size, rows):
    kernel = kernel_for("sm_90a", size, rows)
    assert "wgmma" in kernel.asm
    assert "cp.async.bulk.tensor" in kernel.asm
    assert kernel.resources.spill_bytes == 0
    assert "Potential Performance Loss" not in kernel._variants[0].make_build().assembled[1]


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942"])
def test_the_widest_heads_do_not_spill(arch):
    spec = AttentionSpec(dtype=bf16, head_size=576, value_size=512)
    assert [x(find_arch(arch), spec).resources.spill_bytes for x in (forward_kernel, backward_kernel)] == [0, 0]


def test_amd_uses_its_matrix_cores_without_spills():
    kernel = kernel_for("gfx942", 128, "some")
    assert "v_mfma" in kernel.asm
    assert kernel.resources.spill_bytes == 0


@pytest.mark.parametrize("arch", sampled(["sm_80", "sm_90a", "gfx942"], "sm_80"))
@pytest.mark.long
def test_the_parts_of_the_backward_pass_launch_what_the_whole_does(arch):
    whole = backward_kernel(find_arch(arch), AttentionSpec(dtype=bf16, head_size=32, value_size=32))._variants[0]
    parts = [part.description for part in whole.modules(simulated=False)]
    assert len(parts) > 2 and [launch for part in parts for launch in part.launches] == list(whole.description.launches)
    assert {workspace for part in parts for workspace in part.workspaces} == set(whole.description.workspaces)


@pytest.mark.parametrize("size", sampled([64, 128], 64))
@pytest.mark.parametrize("arch", sampled(["sm_80", "sm_100", "sm_100a", "sm_120"], "sm_120"))
def test_an_additive_mask_does_not_spill_with_mma_sync(arch, size):
    assert rw.attention_kernel(heads=8, head_size=size, dtype="bf16", arch=arch, mask="f32").resources.spill_bytes == 0
