import copy
import hashlib
import json
import os
import random
import struct
import sys
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import rockwise as rw
from rockwise.abi.configs import FusionConfig
from rockwise.abi.description import Pointer, TensorMap, Workspace
from rockwise.c_export.source import c_files
from rockwise.runtime.kernel import saved_form
from support import stand_in_drivers
from support.c_tools import GEMM_V1, examples_in, run
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant
from support.recording_drivers import RecordingCuda

HEADER = "<8sIQ32s"  # As docs/kernel-files.md gives it.
HEADER_BYTES = struct.calcsize(HEADER)


def content_of(path):
    return json.loads(zlib.decompress(path.read_bytes()[HEADER_BYTES:]))


def write_body(path, body):
    path.write_bytes(struct.pack(HEADER, b"ROCKWISE", 1, len(body), hashlib.sha256(body).digest()) + body)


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
        ("name", "\ud800", "name is not Unicode text"),
        ("signature 1 name", "x", "the name x is used twice"),
        ("signature 0 role", "scalar", "the scalar x has a shape"),
        ("signature 0 shape", ["multiprocessors"], "unknown name n|multiprocessors is used twice"),
        ("signature 0 shape", ["n"] * 65, "more axes in an operand than the limit of 64"),
        ("variants 0 guards", ["n" + " " * 4000] * 300, "more characters of formulas than the limit"),
        ("variants 0 description workspaces 0 name", "y", "the name y is used twice"),
        ("variants 0 description launches", [], "has no launches"),
        ("variants 0 description launches 0 entry", 'a"b', "no name for an entry point"),
    ],
)
def test_a_whole_file_with_wrong_content_is_refused(path, place, value, message):
    holder = content = content_of(path)
    *keys, last = [int(key) if key.isdigit() else key for key in place.split()]
    for key in keys:
        holder = holder[key]
    holder[last] = value
    write_body(path, zlib.compress(json.dumps(content).encode()))
    with pytest.raises(rw.ArgumentError, match=f"is invalid: .*{message}"):
        rw.load(path)


@pytest.mark.parametrize(
    "make_body, message",
    [
        (lambda: zlib.compress(bytes(129 << 20), 1), "over the limit of 128 MiB"),
        (lambda: zlib.compress(b"[" + b"[]," * 10**6 + b"0]"), "over the limit of 200000 commas and brackets"),
        (lambda: zlib.compress(b'"' * 10**6), "over the limit of 200000 commas and brackets"),
        (lambda: zlib.compress(b'["\\"]",' * 33 + b"0" + b"]" * 33), "nested deeper than the limit of 32"),
        (lambda: zlib.compress(b"{}")[:-1], "not one whole zlib stream"),
    ],
)
def test_a_body_past_a_limit_is_refused(path, make_body, message):
    write_body(path, make_body())
    with pytest.raises(rw.ArgumentError, match=message):
        rw.load(path)


def test_what_would_not_load_is_not_saved(path):
    before = path.read_bytes()
    with pytest.raises(rw.ArgumentError, match=r"cannot write .* more variants than the limit of 256"):
        described_kernel(*[described_variant()] * 257).save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


ODD_VALUES = [None, True, -1, 0, 3, 2**70, 1.5, float("nan"), [], {}, [[]], "", "n", "x", "x.span", "\0", "é", "n // 0"]
ODD_VALUES += ["scalar", "target", "gfx942", "GemmConfig", "FusionConfig", "*/ #", "-" * 3000 + "1", "(" * 2000]


def places_in(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places_in(holder[key])


def mutated_fields(text, draw):
    places = list(places_in(content := json.loads(text)))
    (holder, key), (other, other_key), choice = draw.choice(places), draw.choice(places), draw.randrange(6)
    if choice == 0:
        del holder[key]
    elif choice == 1 and isinstance(holder, list):
        holder.append(holder[key])
    else:
        holder[key] = copy.deepcopy(other[other_key]) if choice == 2 else draw.choice(ODD_VALUES)
    return json.dumps(content).encode()


def mutated_bytes(data, draw):
    start = draw.randrange(len(data))
    return data[:start] + draw.randbytes(draw.randrange(3)) + data[start + draw.randrange(3) :]


def test_a_mutated_file_loads_or_raises_an_error_of_ours(path):
    """Each layer is mutated behind a sound one, so that the checksum does not hide the checks that follow it."""
    gemm = content_of(GEMM_V1)
    for variant in gemm["variants"]:  # Loading does not look into these, which are nearly all of the file.
        variant.update(asm="", binary="AAAA", stages=content_of(path)["variants"][0]["stages"])
    texts, draw, outcomes = [json.dumps(x).encode() for x in (content_of(path), gemm)], random.Random(0), Counter()
    for _ in range(600):
        text, layer = draw.choice(texts), draw.choice(["file", "body", "text", "fields", "fields", "fields"])
        text = (
            mutated_fields(text, draw) if layer == "fields" else mutated_bytes(text, draw) if layer == "text" else text
        )
        write_body(path, mutated_bytes(zlib.compress(text), draw) if layer == "body" else zlib.compress(text))
        if layer == "file":
            path.write_bytes(mutated_bytes(path.read_bytes(), draw))
        try:
            loaded = rw.load(path)
            assert loaded.arch in repr(loaded) and c_files(saved_form(loaded), "mutant").source.isascii()
            outcomes["loaded"] += 1
        except rw.Error as error:
            outcomes[layer] += path.name in str(error)
    assert len(outcomes) == 5 and min(outcomes.values()) > 30


def test_bad_paths(kernel, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(rw.ArgumentError, match="not a regular file"):
        rw.load(tmp_path / "pipe")
    with pytest.raises(rw.ArgumentError, match="null character"):
        rw.load("a\0b")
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


@pytest.mark.parametrize(
    "text, message",
    [("module attributes {a.b = array<index: 1>} {}", "MLIR crashes"), ("module {" * 5000, "brackets nest deeper")],
)
def test_the_ir_of_a_file_cannot_end_the_process(path, text, message):
    content = content_of(path)
    for stage in (stage for variant in content["variants"] for stage in variant["stages"]):
        stage.update(text=text, text_with_locations=text)
    write_body(path, zlib.compress(json.dumps(content).encode()))
    loaded = rw.load(path)
    for use in (lambda: loaded(np.ones(4, np.float32)), lambda: loaded.ir("loops")):
        with pytest.raises(rw.CompileError, match=f"{path.name}:.*{message}"):
            use()


def test_a_size_may_be_a_comparison(path):
    content = content_of(path)
    content["signature"][1]["shape"] = ["2<1"]
    write_body(path, zlib.compress(json.dumps(content).encode()))
    assert rw.load(path)(np.ones(4, np.float32)).shape == (0,)


@pytest.mark.parametrize("k, variant", [(136, "aligned, 32-bit"), (75, "any strides, 64-bit")])
def test_a_file_of_version_1_still_runs(k, variant):
    kernel, generator = rw.load(GEMM_V1), np.random.default_rng(0)
    a, w = (generator.integers(-4, 5, shape).astype(np.float16) for shape in [(9, k), (24, k)])
    with rw.simulate() as simulation:
        c = kernel(a, w.T, out=np.full((9, 24), np.nan, np.float32))
    np.testing.assert_array_equal(c, a.astype(np.float64) @ w.T.astype(np.float64))
    assert kernel.config.split_k == 2 and [launch.variant for launch in simulation.launches] == [variant] * 2


WITHOUT_COMPILER = """
import pathlib, sys
sys.modules.update(mlir=None, llvmlite=None)
import numpy as np
import rockwise as rw
from rockwise.cli.main import main
from support import recording_drivers, stand_in_drivers

folder, kernel = pathlib.Path(sys.argv[1]), rw.load(sys.argv[2])
driver = stand_in_drivers.load(recording_drivers.RecordingCuda, folder)
driver.gpus, driver.variants = 1, kernel._variants
kernel(rw.to_device(np.ones((8, 64), np.float16)), rw.to_device(np.ones((16, 64), np.float16).T))
print([step[1][2] for step in driver.log if step[0] == "launch"], driver.errors, kernel.resources.registers > 0)
print(main(["gen", "file", sys.argv[2], "--emit", "c", "-o", str(folder)]), rw.load(sys.argv[3]).config.scheduler)
for use in (lambda: kernel(np.ones((8, 64), np.float16), np.ones((16, 64), np.float16).T), lambda: kernel.ir("loops")):
    try:
        use()
    except rw.UnsupportedError as error:
        print(error)
"""


def test_loading_running_and_writing_c_need_no_compiler(tmp_path):
    pytest.importorskip("cuda.bindings")
    stand_in_drivers.build(RecordingCuda, tmp_path)
    config = FusionConfig(scheduler="pointwise", threads=64, tile=(1, 64), threads_along=(1, 64), vector=(1, 1))
    described_kernel(described_variant(config=config)).save(tmp_path / "fused.rock")
    command = sys.executable, "-c", WITHOUT_COMPILER, tmp_path, GEMM_V1, tmp_path / "fused.rock"
    *printed, host_call, other_stage = run(*command, PYTHONPATH=os.pathsep.join(sys.path)).splitlines()
    assert printed == ["['gemm', 'gemm_sum'] [] True", "0 pointwise"]
    assert "the simulator, which needs MLIR" in host_call and "does not hold needs MLIR" in other_stage
    assert "int gemm_launch(" in (tmp_path / "gemm.h").read_text()


def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples_in("kernel-files.md", "python")), names := {})
    assert (names["y"] == 64).all() and names["content"]["record"] == "SavedKernel"
