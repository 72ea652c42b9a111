import hashlib
import json
import os
import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest

import rockwise as rw
from rockwise.runtime.description import Pointer, TensorMap, Workspace
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant

HEADER = "<8sIQ32s"  # As docs/kernel-files.md gives it.
HEADER_BYTES = struct.calcsize(HEADER)


@pytest.fixture
def kernel():
    arguments = (*DOUBLE_LAUNCH.arguments, Pointer("sums"), TensorMap("x", "f32", ("n",), (), (32,), 128))
    launch = replace(DOUBLE_LAUNCH, arguments=arguments, cluster=2, shared_bytes=1024)
    fast = described_variant(launch, name="fast", guards=("n % 4 == 0",), workspaces=(Workspace("sums", "n", True),))
    return described_kernel(fast, described_variant())


@pytest.fixture
def path(kernel, tmp_path):
    kernel.save(tmp_path / "double.rock")
    return tmp_path / "double.rock"


def test_round_trip(kernel, path):
    loaded = rw.load(path)
    assert repr(loaded) == repr(kernel)
    for ours, theirs in zip(kernel._variants, loaded._variants, strict=True):
        for name in ("guards", "description", "asm", "binary", "resources", "config"):
            assert getattr(theirs, name) == getattr(ours, name)
        assert (theirs.ir("blockwise"), theirs.ir("target")) == ("// blockwise", "// target")
    loaded.save(path.with_name("again.rock"))
    assert path.with_name("again.rock").read_bytes() == path.read_bytes()
    assert sorted(os.listdir(path.parent)) == ["again.rock", "double.rock"]


def test_no_changed_byte_and_no_cut_goes_unnoticed(path):
    data = path.read_bytes()
    for index in [*range(HEADER_BYTES + 2), len(data) // 2, len(data) - 1]:
        for damaged in (data[:index], data[:index] + bytes([data[index] ^ 4]) + data[index + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(rw.ArgumentError, match=path.name):
                rw.load(path)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda data: b"", "not a Rockwise kernel file: it is empty"),
        (lambda data: b"\x7fELF" + data, "not a Rockwise kernel file"),
        (lambda data: data[:20], "truncated: it ends within its header"),
        (lambda data: data[:-9], r"truncated: its body has \d+ of \d+ bytes"),
        (lambda data: data + b"\n", "damaged: its checksum does not match"),
        (lambda data: data[:8] + b"\x63" + data[9:], "format version 99, .* upgrade Rockwise"),
    ],
)
def test_damage_is_named(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(rw.ArgumentError, match=message):
        rw.load(path)


@pytest.mark.parametrize(
    "place, value, message",
    [
        ("arch", "sm_20", "unknown arch 'sm_20'"),
        ("variants", [], "it has no variants"),
        ("colour", 1, "unknown field 'colour'"),
        ("signature 0 role", "both", r"signature\[0\].role is 'both'"),
        ("variants 0 guards 0", "len(n)", "not an integer formula"),
        ("variants 0 guards 0", "p > 1", "unknown name p"),
        ("variants 0 binary", "not base64!", "binary is not base64"),
        ("variants 0 config", {"record": "Path"}, "config has the unknown type 'Path'"),
        ("variants 0 description launches 0 block", [64, 32, 1], "sm_90a has no block of"),
        ("variants 0 description launches 0 cluster", True, "cluster is True, where int belongs"),
        ("variants 0 description launches 0 arguments 0 array", "z", "unknown array 'z'"),
        ("variants 0 description launches 0 arguments 4 box", [512], "has no tensor map"),
    ],
)
def test_a_whole_file_with_wrong_content_is_refused(path, place, value, message):
    holder = content = json.loads(zlib.decompress(path.read_bytes()[HEADER_BYTES:]))
    *keys, last = [int(key) if key.isdigit() else key for key in place.split()]
    for key in keys:
        holder = holder[key]
    holder[last] = value
    body = zlib.compress(json.dumps(content).encode())
    path.write_bytes(struct.pack(HEADER, b"ROCKWISE", 1, len(body), hashlib.sha256(body).digest()) + body)
    with pytest.raises(rw.ArgumentError, match=f"is invalid: .*{message}"):
        rw.load(path)


def test_bad_paths(kernel, tmp_path):
    with pytest.raises(rw.ArgumentError, match=r"cannot read .* No such file"):
        rw.load(tmp_path / "absent.rock")
    with pytest.raises(rw.ArgumentError, match=r"cannot write .* No such file"):
        kernel.save(tmp_path / "absent" / "double.rock")
    with pytest.raises(rw.ArgumentError, match="not a regular file"):
        kernel.save(tmp_path)
    with pytest.raises(rw.ArgumentError, match="must be a str or a Path, not a bytes"):
        rw.load(b"ROCKWISE")


@pytest.fixture(scope="module")
def saved_gemm(tmp_path_factory):
    gemm = rw.gemm_kernel(n=24, dtype="f16", arch="sm_80", out_dtype="f32").variants[0]
    gemm.save(path := tmp_path_factory.mktemp("saved") / "gemm.rock")
    return gemm, path


def test_a_saved_gemm_is_the_same_kernel(saved_gemm):
    gemm, path = saved_gemm
    loaded = rw.load(path)
    assert (loaded.config, loaded.asm, loaded.binary) == (gemm.config, gemm.asm, gemm.binary)
    assert loaded.ir("threadwise") == gemm.ir("threadwise")  # This stage is not in the file.
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-4, 5, shape).astype(np.float16) for shape in [(9, 16), (16, 24)])
    c = loaded(a, b, out=np.full((9, 24), np.nan, np.float32))
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))


def test_loading_and_the_runtimes_need_no_compiler(saved_gemm):
    gemm, path = saved_gemm
    program = (
        "import sys; sys.modules.update(mlir=None, llvmlite=None); import rockwise as rw; rw.to_device;"
        f"kernel = rw.load({str(path)!r}); print(kernel.config, kernel.resources, len(kernel.binary))"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (result.stderr, result.stdout) == ("", f"{gemm.config} {gemm.resources} {len(gemm.binary)}\n")
