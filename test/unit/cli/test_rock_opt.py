"""`rock-opt`'s exit status and odd inputs. Its passes and printing are tested in test/lit."""

import os
import subprocess
import sys

import pytest

from rockwise.cli.rock_opt import run

GOOD = "func.func @f(%x: i32) -> i32 {\n  return %x : i32\n}\n"
BAD = GOOD.replace("return %x", "return %y")


@pytest.fixture
def rock_opt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(source, *flags):
        (tmp_path / "in.mlir").write_bytes(source.encode() if isinstance(source, str) else source)
        return run(["in.mlir", *flags]), *capsys.readouterr()

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(rock_opt, encoding):
    source = f"{GOOD}// -----\n// expected-error @+2 {{{{undeclared}}}}\n{BAD}"
    flags = "--split-input-file", "--verify-diagnostics"
    plain = rock_opt(source, *flags)
    assert plain[0] == 0 and rock_opt(source.replace("\n", "\r\n").encode(encoding), *flags) == plain


def test_an_error_shows_its_line_and_leaves_no_output_file(rock_opt):
    status, _, errors = rock_opt(f"{GOOD}// -----\n{BAD}", "-split-input-file", "-o", "out.mlir")
    assert status == 1 and not os.path.exists("out.mlir")
    assert errors == "in.mlir:6:10: error: use of undeclared SSA value name\n  return %y : i32\n         ^\n"


def test_an_error_shows_only_a_part_of_a_long_line(rock_opt):
    gap = " " * 10**6
    _, excerpt, caret = rock_opt(BAD.replace("return %y", f"{gap}return %y{gap}"))[2].splitlines()
    assert excerpt.split() == ["...", "return", "%y", "..."] and len(excerpt) < 400
    assert excerpt.index("%y") == caret.index("^")


def test_an_error_quotes_only_a_part_of_a_long_name(rock_opt):
    status, _, errors = rock_opt(f"module attributes {{rock.{'x' * 10**6} = 1}} {{}}")
    assert status == 1 and len(errors) < 5000 and "unknown attribute" in errors and "it may have" in errors


@pytest.mark.parametrize(
    "source, message",
    [
        (BAD, "in.mlir:2:10: error: unexpected error: use of undeclared"),
        ("// expected-error {{oops}}\n" + GOOD, 'in.mlir:1:4: error: expected error "oops" was not produced'),
        ("// expected-error @+1 {{undeclared}}\n" + BAD, 'expected error "undeclared" was not produced'),
        ("// expected-error @+2 {{other words}}\n" + BAD, "unexpected error: use of undeclared"),
        ("// expected-error @next {{undeclared}}\n" + BAD, "cannot read this expectation"),
        ("// expected-note {{see}}\n" + GOOD, "only errors can be expected"),
    ],
)
def test_expectations_that_do_not_hold(rock_opt, source, message):
    status, _, errors = rock_opt(source, "--verify-diagnostics")
    assert status == 1 and message in errors


@pytest.mark.parametrize(
    "source, flags, message",
    [
        (GOOD, ["--canonicalise"], "no pass or option --canonicalise; did you mean --canonicalize?"),
        (GOOD, ["--canonicalize=colour=1"], "cannot use the pass canonicalize: no such option colour"),
        (GOOD, ["--rock-blockwise-gemm-to-threadwise=colour=1"], "has no option 'colour'"),
        (GOOD, ["--pass-pipeline=builtin.module(cse"], "lacks a ')'"),
        (GOOD, ["--pass-pipeline=builtin.module(cse canonicalize)"], "is neither pass{options} nor op(passes)"),
        (GOOD, ["--pass-pipeline=builtin.module(convert-gpu-to-nvvm)"], "restricted to 'gpu.module'"),
        (GOOD, ["--lower-to=sass"], "invalid choice: 'sass'"),
        (GOOD, ["--lower-to=asm", "--cse"], "no pass can follow --lower-to=asm"),
        (GOOD, ["--arch=sm_20"], "unknown arch 'sm_20'"),
        (GOOD, ["other.mlir"], "unrecognized arguments: other.mlir"),
        (GOOD, ["-o", "no/such/folder.mlir"], "cannot write no/such/folder.mlir"),
        (b"//\n// caf\xe9", [], "not UTF-8 text: line 2 has the byte 0xe9"),
        (b"ML\xefR\x0d", [], "is MLIR bytecode"),
    ],
)
def test_bad_usage(rock_opt, source, flags, message):
    status, output, errors = rock_opt(source, *flags)
    assert (status, output) == (2, "") and message in errors


def test_help_lists_every_pass(capsys):
    from rockwise.passes.pipeline import PASSES

    assert run(["--help"]) == 0
    output = capsys.readouterr().out
    assert [name for name in PASSES if f"  --{name}" not in output] == []


def test_an_abort_in_native_code_becomes_an_error():
    program = (
        "import os, resource, sys; from rockwise.cli.failures import supervised;"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); sys.exit(supervised('rock-opt', os.abort))"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert result.returncode == 1 and "stopped with SIGABRT" in result.stderr


def test_a_named_barrier_parses_back_with_its_location(rock_opt):
    source = "func.func @f(%x: i32) {\n  nvvm.barrier id = %x number_of_threads = %x\n  return\n}\n"
    located = rock_opt(source, "--mlir-print-debuginfo")[1]
    assert "loc(" in located and rock_opt(located) == rock_opt(source)
