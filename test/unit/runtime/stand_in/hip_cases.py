import collections
import ctypes
import math
import struct
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import rockwise as rw
from rockwise.backend import tools
from rockwise.cli.check import runner
from rockwise.cli.check.cases import cases_for
from rockwise.cli.check.report import heading
from rockwise.runtime.arrays import read_array
from rockwise.runtime.device import first_gpu, open_device
from rockwise.runtime.simulation import target_at
from rockwise.targets.archs import find_arch
from support.archs import RELATIVES
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant

X = np.arange(8, dtype=np.float32)


def kernels_in(code_object):
    """The records of the code object's metadata note, which is all that the real runtime knows of its kernels."""
    msgpack = pytest.importorskip("msgpack")
    owner = code_object.index(struct.pack("<I", 32) + b"AMDGPU\0\0") + 4  # After the note's type.
    (length,) = struct.unpack_from("<I", code_object, owner - 8)
    return msgpack.unpackb(code_object[owner + 8 :][:length])["amdhsa.kernels"]


def test_the_argument_buffer_fits_the_code_objects_metadata(hip):
    kernel = rw.gemm_kernel(dtype="f16", arch="gfx942", batch=None).variants[0]
    (metadata,) = kernels_in(kernel.binary)
    hip.kernels[metadata[".name"]] = "", lambda: None
    batch, m, n, k = 3, 136, 264, 72
    a, b = (rw.to_device(np.zeros(shape, np.float16)) for shape in [(batch, m, k), (batch, k, n)])
    c = kernel(a, b)

    assert ctypes.string_at(hip.images[0], len(kernel.binary)) == kernel.binary
    (launch,), (buffer,) = hip.launches, hip.argument_buffers
    assert np.prod(launch.block) == metadata[".max_flat_workgroup_size"]
    assert launch.shared_bytes + metadata[".group_segment_fixed_size"] == kernel.resources.shared_bytes
    slots = [slot for slot in metadata[".args"] if not slot[".value_kind"].startswith("hidden")]
    assert len(buffer) == slots[-1][".offset"] + slots[-1][".size"] <= metadata[".kernarg_segment_size"]

    # Read as the code object reads it, the buffer holds what the description asks for, in that order.
    values = {"batch": batch, "m": m, "n": n, "k": k, "multiprocessors": 7}
    for name, array in {"a": a, "b": b, "c": c}.items():
        values[name] = array_names(array)
    (described,) = kernel._variants[0].description.launches
    for slot, argument in zip(slots, described.arguments, strict=True):
        found = int.from_bytes(buffer[slot[".offset"] :][: slot[".size"]], "little")
        if hasattr(argument, "array"):
            assert (slot[".value_kind"], found) == ("global_buffer", values[argument.array].address)
        else:
            wanted = eval(argument.value, {**FUNCTIONS, **values})
            assert (slot[".value_kind"], slot[".size"] * 8, found) == ("by_value", argument.bits, wanted)


FUNCTIONS = {
    "ceil_div": lambda x, y: (x + y - 1) // y,
    "reciprocal": lambda x: math.ceil(Fraction(2 ** (31 + math.ceil(math.log2(x))), x)),
    "reciprocal_shift": lambda x: math.ceil(math.log2(x)),
}


def array_names(array):
    _, rows, columns = array.shape
    strides = {"stride0": rows * columns, "stride1": columns, "stride2": 1}
    return SimpleNamespace(address=read_array(array, 0)[0], span=int(np.prod(array.shape)), **strides)


def test_a_code_object_runs_on_its_own_arch_alone(hip):
    with pytest.raises(rw.UnsupportedError, match=r"compiled for gfx90a, .* compile it for gfx942"):
        described_kernel(arch="gfx90a")(rw.to_device(X))


@pytest.mark.parametrize("name", RELATIVES)
def test_a_radeon_gets_its_own_arch(hip, name):
    hip.target = name.encode()
    gpu = open_device(first_gpu())
    assert gpu.arch.name == name and gpu.can_run(gpu.arch) and not gpu.can_run(find_arch(RELATIVES[name]))


def test_a_card_with_less_lds_than_its_arch(hip):
    hip.target = b"gfx950"
    assert open_device(first_gpu()).arch.shared_bytes == 65536


def test_an_unknown_arch_is_named(hip):
    hip.target = b"gfx1030"
    with pytest.raises(rw.UnsupportedError, match="Stand-in GPU is gfx1030, and the AMD archs are gfx908"):
        described_kernel(arch="gfx942")(rw.to_device(X))


def test_more_threads_than_hip_can_count_are_refused(hip):
    kernel = described_kernel(described_variant(replace(DOUBLE_LAUNCH, grid=("67108864", "1", "1"))), arch="gfx942")
    with pytest.raises(rw.UnsupportedError, match="HIP counts threads in 32 bits"):
        kernel(rw.to_device(X))


def test_check_names_the_card_and_sees_a_kernel_that_wrote_nothing(hip, monkeypatch):
    gpu, target = open_device(first_gpu()), target_at(first_gpu())
    assert "Stand-in GPU, 7 multiprocessors" in (text := heading(gpu.arch, gpu))
    assert "HIP 6.4.43482, for gfx942:sramecc+:xnack-" in text
    (case,) = (x for x in cases_for(gpu.arch, small=True) if x.title == "softmax bf16")
    runner.compile_case(case, target)
    monkeypatch.setattr(tools, "_run", None)  # The binary has to come from the cache.
    hip.kernels = collections.defaultdict(lambda: ("", lambda: None))
    status, detail = runner.run_case(case, target)
    assert hip.launches and status == "WRONG" and detail.startswith("12288 of 12288 elements are wrong"), detail
