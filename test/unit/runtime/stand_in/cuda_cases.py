import ast
import collections
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise.abi.description import Integer, Operand, TensorMap
from rockwise.cli.main import main
from rockwise.runtime.arrays import read_array
from rockwise.runtime.device import first_gpu, open_device
from rockwise.runtime.simulation import target_at
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant
from support.stand_in_drivers import array_at

X = np.arange(8, dtype=np.float32)
AMPERE = ["sm_75", "sm_80", "sm_86", "sm_87"]


@pytest.mark.parametrize(
    "capability, best, runnable",
    [
        ((7, 5), "sm_75", ["sm_75"]),
        ((8, 6), "sm_86", ["sm_75", "sm_80", "sm_86"]),
        ((9, 0), "sm_90a", [*AMPERE, "sm_89", "sm_90a"]),
        ((10, 0), "sm_100", [*AMPERE, "sm_89", "sm_100", "sm_100a"]),
        ((10, 3), "sm_100", [*AMPERE, "sm_89", "sm_100", "sm_103a"]),
        ((12, 1), "sm_121", [*AMPERE, "sm_89", "sm_100", "sm_120", "sm_121"]),
    ],
)
def test_which_archs_a_gpu_runs(cuda, capability, best, runnable):
    cuda.capability = capability
    assert open_device(first_gpu()).arch.name == best
    for arch in rw.archs():
        if arch in runnable:
            np.testing.assert_array_equal(described_kernel(arch=arch)(rw.to_device(X)).numpy(), 2 * X)
        else:
            with pytest.raises(rw.UnsupportedError, match=f"compile it for {best}"):
                described_kernel(arch=arch)(rw.to_device(X))


@pytest.mark.parametrize("capability, specific", [((10, 0), "sm_100a"), ((10, 3), "sm_103a"), ((11, 0), "None")])
def test_the_tuner_and_the_check_know_the_arch_that_sm_100_stands_in_for(cuda, capability, specific):
    cuda.capability = capability
    target = target_at(first_gpu())
    assert (target.arch.name, str(target.specific)) == ("sm_100", specific)


def test_a_gpu_that_is_too_old_is_named(cuda):
    cuda.capability = 7, 0
    with pytest.raises(rw.UnsupportedError, match="Stand-in GPU is sm_70"):
        described_kernel(arch="sm_80")(rw.to_device(X))


@pytest.mark.parametrize(
    "arch, refuses_cubins, start", [("sm_90a", False, b"\x7fELF"), ("sm_90a", True, b"//"), ("sm_80", False, b"//")]
)
def test_ptx_is_loaded_where_the_cubin_cannot_be(cuda, arch, refuses_cubins, start):
    cuda.refuses_cubins = refuses_cubins
    described_kernel(arch=arch)(rw.to_device(X))
    assert [image[: len(start)] for image in cuda.images] == [start]


def test_ptx_is_loaded_where_a_driver_refuses_the_cubin_only_at_its_first_use(cuda):
    cuda.refuses_cubins = cuda.loads_lazily = True
    np.testing.assert_array_equal(described_kernel(arch="sm_90a")(rw.to_device(X)).numpy(), 2 * X)
    assert cuda.images[-1].startswith(b"//")


@pytest.mark.parametrize(
    "version, message",
    [(12020, r"driver is for CUDA 12\.2, and kernels for sm_90a need 12\.4 or later"), (12040, "^cuModuleLoadData")],
)
def test_a_driver_that_is_too_old_for_the_ptx_is_named(cuda, version, message):
    cuda.version, cuda.failures = version, {"cuModuleLoadData": 222}
    with pytest.raises(rw.DeviceError, match=message):
        described_kernel(arch="sm_90a")(rw.to_device(X))


@pytest.mark.parametrize("capability, shared_bytes", [((8, 6), 99 << 10), ((8, 7), 163 << 10), ((8, 8), 99 << 10)])
def test_a_kernel_takes_as_many_stages_as_the_card_has_room_for(cuda, capability, shared_bytes):
    """The last two cards run the code of one arch, and share the disk cache."""
    cuda.capability, cuda.shared_bytes = capability, shared_bytes
    cuda.kernels = collections.defaultdict(lambda: ("", lambda: None))
    gemm = runpy.run_path(str(Path(__file__).parents[4] / "examples" / "gemm.py"))["gemm"]
    a = rw.to_device(np.zeros((256, 256), np.float16))
    gemm(a, a)
    stage_bytes = (128 + 256) * 64 * 2
    assert cuda.launches[0].shared_bytes == shared_bytes // stage_bytes * stage_bytes


def test_more_shared_memory_than_this_gpu_has_is_refused(cuda):
    cuda.capability = 8, 6
    kernel = described_kernel(described_variant(replace(DOUBLE_LAUNCH, shared_bytes=150000)), arch="sm_80")
    with pytest.raises(rw.UnsupportedError, match="needs 150000 bytes of shared memory, and Stand-in GPU has 101376"):
        kernel(rw.to_device(X))


def test_a_launch_under_the_callers_context_pushes_none(cuda):
    kernel, x, y = described_kernel(), rw.to_device(X), rw.to_device(X)
    kernel(x, out=y)
    cuda.contexts, cuda.failures = [1000], {"cuCtxPushCurrent": 1}
    kernel(x, out=y)
    cuda.failures = {}
    assert len(cuda.launches) == 2


def tensor_map_kernel(cuda, dtype, swizzle_bytes):
    cuda.kernels["double"] = ("i", "128s"), lambda *arguments: None
    tensor_map = TensorMap("x", dtype, ("n", "m"), ("x.stride0",), (16, 4), swizzle_bytes)
    variant = described_variant(replace(DOUBLE_LAUNCH, arguments=(Integer("m", 32), tensor_map)))
    return described_kernel(variant, signature=(Operand("x", dtype, ("m", "n"), "inout"),))


@pytest.mark.parametrize(
    "dtype, type_code, swizzle_bytes, swizzle_code",
    [("float16", 6, 128, 3), ("bfloat16", 9, 64, 2), ("float32", 7, 32, 1), ("float8_e4m3fn", 0, 0, 0)],
)
def test_tensor_maps_are_passed_by_value_and_follow_the_array(cuda, dtype, type_code, swizzle_bytes, swizzle_code):
    kernel = tensor_map_kernel(cuda, dtype, swizzle_bytes)
    for x in [rw.to_device(np.zeros((5, 48), dtype)) for _ in range(2)]:
        kernel(x)
        m, tensor_map = cuda.launches[-1].arguments
        expected = type_code, read_array(x, 0)[0], (48, 5), (48 * x.dtype.itemsize,), (16, 4), swizzle_code
        assert (m, ast.literal_eval(tensor_map.rstrip(b"\0").decode())) == (5, expected)


def test_a_tensor_map_that_the_driver_refuses_is_shown(cuda):
    with pytest.raises(rw.DeviceError, match=r"strides=\(7,\).*CUDA_ERROR_INVALID_VALUE: the driver's own words"):
        tensor_map_kernel(cuda, "f16", 128)(rw.to_device(np.zeros((5, 7), np.float16)))


def test_the_run_command_passes_what_the_ptx_declares(cuda, capsys):
    """The stand-in reads the arguments by the PTX's own list, and multiplies what the tensor maps describe."""

    def multiply(*arguments):
        maps = [ast.literal_eval(x.rstrip(b"\0").decode()) for x in arguments if isinstance(x, bytes)]
        a, b, c = (
            array_at(address, np.prod(sizes), np.float16).reshape(sizes[1], sizes[0]) for _, address, sizes, *_ in maps
        )
        c[...] = a.astype(np.float32) @ b.astype(np.float32)

    class AsDeclared(dict):
        def __missing__(self, entry):
            declared = re.findall(r"\.param .*?\.(u32|u64|b8) ", cuda.images[-1].decode().partition(".entry")[2])
            return [{"u32": "i", "u64": "q", "b8": "128s"}[kind] for kind in declared], multiply

    cuda.kernels, cuda.refuses_cubins = AsDeclared(), True
    assert main(["run", "gemm", "-m", "136", "-n", "264", "-k", "72"]) == 0
    assert "for sm_90a\nran on Stand-in GPU (cuda:0)\nPASS" in capsys.readouterr().out


def test_the_run_command_simulates_an_arch_that_the_gpu_lacks(cuda, capsys):
    assert main(["run", "gemm", "-m", "8", "-n", "8", "-k", "8", "--arch", "gfx942"]) == 0
    assert "ran in the simulator, since Stand-in GPU cannot run gfx942" in capsys.readouterr().out
