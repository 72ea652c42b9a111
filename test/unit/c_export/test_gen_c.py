"""`rockwise gen --emit c` and `rockwise gen file`: the files that they write, and what compilers make of them."""

import os
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from rockwise.abi.description import Integer, Launch, Operand, Pointer
from rockwise.c_export.source import c_files
from rockwise.cli.main import main
from rockwise.runtime.kernel import Kernel, saved_form
from rockwise.targets.archs import find_arch
from support.c_tools import ROOT, compile_c, cuda_include, run, tool
from support.described import DOUBLE_LAUNCH, described_kernel, described_variant

HOSTILE = '../x */ int injected; /* "\\\n#error injected\n??/ %s é'
PLAIN_MLIR = """
gpu.module @m {
  gpu.func @fill(%y: memref<4xf32>) kernel
      attributes {known_block_size = array<i32: 4, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
    %i = gpu.thread_id x
    %one = arith.constant 1.0 : f32
    memref.store %one, %y[%i] : memref<4xf32>
    gpu.return
  }
}
"""


@pytest.fixture
def gen(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    described_kernel().save("double.rock")
    return lambda flags: (main(["gen", *shlex.split(flags)]), *capsys.readouterr())


def files_here():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file() and path.name != "double.rock")


@pytest.mark.parametrize(
    "flags, stem, name",
    [
        ("-o twice", "twice", "twice"),
        ("-o twice.c", "twice", "twice"),
        ("-o twice.h --name other", "twice", "other"),
        ("-o .", "double", "double"),
        ("-o ./ --name int", "int", "int"),
        ("""-o '2 "x".v1'""", '2 "x".v1', "x_2_x_v1"),
    ],
)
def test_the_names_of_files_and_symbols(gen, flags, stem, name):
    assert gen(f"file double.rock --emit c {flags}") == (0, "", "")
    assert files_here() == [f"{stem}.c", f"{stem}.h"]
    assert f"int {name}_launch(const {name}_arguments *" in Path(f"{stem}.h").read_text()
    assert gen(f"file double.rock --emit c --name {name}") == (0, Path(f"{stem}.c").read_text(), "")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("file double.rock --emit c --name a/b -o .", "'a/b' is no name for C"),
        ("file double.rock --name a", "--name is only for --emit c"),
        ("file double.rock --emit c --arch gfx942 -o old", "holds a kernel for sm_90a, not for gfx942"),
        ("file double.rock --emit c -o absent/", "cannot write absent/double.h: No such file"),
        ("file double.rock --emit c -o old", "cannot write old.c: Is a directory"),
        ("file absent.mlir", "cannot read absent.mlir"),
        ("file empty.rock", "not a Rockwise kernel file: it is empty"),
    ],
)
def test_a_failure_changes_no_file(gen, flags, message):
    Path("old.h").write_text("old"), Path("old.c").mkdir(), Path("empty.rock").touch()
    status, output, errors = gen(flags)
    assert (status, output) == (2, "") and message in errors
    assert files_here() == ["empty.rock", "old.h"] and Path("old.h").read_text() == "old"


def test_an_output_keeps_its_mode_and_its_link(gen):
    Path("real.s").touch(0o600), Path("link.s").symlink_to("real.s")
    assert gen("file double.rock --emit asm -o link.s")[0] == gen(f"file double.rock -o {os.devnull}")[0] == 0
    assert Path("link.s").is_symlink() and Path("real.s").read_text() == "// assembly"
    assert Path("real.s").stat().st_mode & 0o777 == 0o600


def test_mlir_text_through_the_real_command(gen):
    Path("fill.mlir").write_bytes(PLAIN_MLIR.replace("\n", "\r\n").encode("utf-8-sig"))
    run(sys.executable, "-m", "rockwise", *shlex.split("gen file fill.mlir --arch sm_80 --emit c -o ."))
    assert "float *arg0; /* inout, f32[4] */" in Path("fill.h").read_text()
    compile_c("-fsyntax-only", "fill.c")
    Path("fill.mlir").write_text(PLAIN_MLIR.replace("%one,", "%two,"))
    status, _, errors = gen("file fill.mlir --arch sm_80 --emit c")
    assert status == 1 and errors.startswith("fill.mlir:7:")


def test_no_name_gets_into_the_code_or_out_of_the_folder(gen):
    names = ["class", "class_", "EOF", "errno", "workspace", "int64_t", "é", "ü", "_Bool", "x_strides", "x", "I"]
    signature = [Operand(name, "f16", ("n", "int", f"n + 0 # {HOSTILE.splitlines()[0]}")) for name in names]
    signature += [Operand("n_", "f16", (), "scalar"), Operand("n", "bool", ("restrict",), "output")]
    launch = replace(DOUBLE_LAUNCH, arguments=(*map(Pointer, names), Integer("n_ # \\", 32)))
    variant = described_variant(launch, name=HOSTILE, guards=('n > 0 # "*/ int injected; /*\\',))
    Kernel(HOSTILE, find_arch("sm_90a"), tuple(signature), [variant]).save("double.rock")
    Path("out").mkdir()
    assert gen("file double.rock --emit c -o out") == (0, "", "")
    source, _ = files_here()
    assert re.fullmatch(r"out/\w+\.c", source, re.ASCII)
    Path("user.c").write_text(f'#include <errno.h>\n#include <stdio.h>\n#include "{source}"\nstatic char injected;')
    for language in ("c", "c++"):
        compile_c("-fsyntax-only", "-Wno-unused-variable", "user.c", language=language)


def test_no_name_collides_with_one_of_the_generated_code():
    for arch in ("sm_90a", "gfx942"):
        source = c_files(saved_form(described_kernel(arch=arch)), "mine").source
        stems = re.findall(r"\b(\w+)_(?:launch|arguments|workspace_bytes|load|unload|error_string)\b", source)
        assert set(stems) == {"mine"}


def test_kernels_of_both_vendors_make_one_cpp_program_and_export_only_their_functions(gen):
    bare = described_variant(Launch("bare", ("1", "1", "1"), (1, 1, 1), ()))
    kernels = {"cuda": described_kernel(), "hip": described_kernel(bare, arch="gfx942", signature=())}
    for (name, kernel), language in zip(kernels.items(), ("c", "c++"), strict=True):
        kernel.save("double.rock")
        assert gen(f"file double.rock --emit c -o my_{name}")[0] == 0
        compile_c("-O2", "-Wshadow", "-Wconversion", "-c", f"my_{name}.c", language=language)
        exported = run(tool("nm"), "--defined-only", "--extern-only", f"my_{name}.o").split()[2::3]
        assert exported == [f"my_{name}_{x}" for x in ("error_string", "launch", "load", "unload", "workspace_bytes")]
    includes = '#include "my_cuda.h"\n#include "my_hip.h"\n#include <cuda.h>\n'
    calls = "int both(CUstream on) { my_cuda_arguments a = {}; return my_cuda_launch(&a, on) + my_hip_load(); }"
    Path("user.cpp").write_text(includes + calls)
    compile_c("-isystem", cuda_include(), "-fno-stack-protector", "-c", "user.cpp", language="c++")
    assert run("nm", "--undefined-only", "user.o").split()[1::2] == ["my_cuda_launch", "my_hip_load"]


def test_the_manual_has_the_statuses_of_the_header():
    header, page = c_files(saved_form(described_kernel()), "mine").header, (ROOT / "docs" / "c.md").read_text()
    assert re.findall(r"(ROCKWISE_\w+) = (-?\d+)", header) == re.findall(r"`(ROCKWISE_\w+)` \| (-?\d+)", page)


@pytest.mark.parametrize(
    "operand, meaning",
    [
        (Operand("x", "f32", ("1", "256", "256"), "input", 2, 1), "2, in elements; null means {256, 1}: .* axis 1 "),
        (Operand("x", "f32", ("1", "256", "256"), "input", 1, 1), "2, in elements; null means {1, 256}: .* axis 0 "),
        (Operand("x", "f32", ("n", "4", "8")), "3, in elements; null means {32, 8, 1}: .* axis 2 "),
        (Operand("x", "f32", ("2", "n", "n + 1"), "input", 1), r"null means {\(n \+ 1\) \* n, 1, n}: .* axis 1 "),
    ],
)
def test_the_header_shows_the_layout(operand, meaning):
    kernel = described_kernel(signature=(operand, Operand("y", "f32", ("n",), "output")))
    assert re.search(rf"x_strides; /\* .*{meaning}".replace("{", r"\{"), c_files(saved_form(kernel), "twice").header)
