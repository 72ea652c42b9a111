"""Files saved on other systems read the same, and odd names reach no output."""

import io
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.cli.rock_opt import run
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.pictures import draw_owners
from rockwise.layout.tiles import spread
from rockwise.layout.transforms import LayoutError
from rockwise.targets.archs import find_arch

FILL = """\
// A comment, which only a line end closes.
module attributes {rock.arch = "sm_80", rock.name = "fill", rock.workspaces = [{name = "scratch", bytes = "4"}],
                   rock.signature = [{name = "x", dtype = "f32", shape = ["64"], role = "inout"}]} {
  gpu.module @kernels {
    llvm.func @helper() { llvm.return }
    memref.global @table : memref<4xf32, 3>
    gpu.func @entry(%x: memref<64xf32> {rock.argument = {array = "x"}}) kernel
        attributes {known_block_size = array<i32: 64, 1, 1>, rock.grid = ["1", "1", "1"]} {
      %thread = gpu.thread_id x
      %one = arith.constant 1.0 : f32
      memref.store %one, %x[%thread] : memref<64xf32>
      gpu.return
    }
  }
}
"""
SAVED_AS = [("", "\r\n"), ("\ufeff", "\n"), ("\ufeff", "\r\n"), ("", "\r")]
ODD = '../x"> }\n.injected <svg/> */ \\'
ODD_IN_MLIR = "".join(f"\\{byte:02X}" for byte in ODD.encode())


@pytest.mark.parametrize(("mark", "line_end"), SAVED_AS)
def test_compile_mlir_reads_the_same(mark, line_end):
    text = mark + FILL.replace("\n", line_end)
    assert rw.compile_mlir(text).ir("target") == rw.compile_mlir(FILL).ir("target")
    with pytest.raises(rw.CompileError) as caught:
        rw.compile_mlir(text.replace("store %one", "store %two"))
    assert (caught.value.line, caught.value.column) == (11, 20)


@pytest.mark.parametrize(("mark", "line_end"), SAVED_AS)
def test_standard_input_reads_the_same(mark, line_end, monkeypatch, capsys):
    def rock_opt(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return run(["--split-input-file", "--verify-diagnostics", "--mlir-print-debuginfo"]), capsys.readouterr()

    parts = (
        FILL,
        FILL.replace(
            "%one, %x[%thread] : memref<64xf32>", "%two, %x[%thread] : memref<64xf32> // expected-error {{undeclared}}"
        ),
    )
    plain = rock_opt("// -----\n".join(parts))
    assert plain[0] == 0 and "memref.store" in plain[1].out
    assert rock_opt("// -----\n".join(mark + part for part in parts).replace("\n", line_end)) == plain


@pytest.mark.parametrize("name", ["@entry", "@helper", "@table", '"fill"', '"scratch"', '"x"'])
def test_odd_names_in_ir_are_refused(name):
    with pytest.raises(rw.CompileError, match="ASCII identifier") as caught:
        rw.compile_mlir(FILL.replace(name, f'{"@" * name.startswith("@")}"{ODD_IN_MLIR}"'))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["@entry", "@helper", "@table"])
def test_odd_symbols_reach_no_assembly_through_rock_opt(name, tmp_path, capsys):
    (path := tmp_path / "odd.mlir").write_text(FILL.replace(name, f'@"{ODD_IN_MLIR}"'))
    assert run([str(path), "--lower-to=asm"]) == 1
    output, errors = capsys.readouterr()
    assert not output and "ASCII identifier" in errors


def test_a_file_name_is_only_a_location(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path / "cache"))
    assert "injected" not in rw.compile_mlir(FILL, filename=ODD).asm
    assert all(re.fullmatch(r"cache|kernels|[0-9a-f]+(\.entry)?", path.name) for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(("name", "arch"), [(ODD, "sm_80"), (ODD, "gfx942"), ("\u6838", "sm_80"), ("2x", "sm_80")])
def test_the_name_of_a_function_is_made_an_identifier(name, arch):
    def double(x: rl.Input("f32", 64), y: rl.Output("f32", 64)):
        rl.store(rl.load(x) * 2, y)

    double.__name__ = name
    kernel, x = rw.kernel(double, threads=64, arch=arch), np.random.default_rng(0).random(64, np.float32)
    assert re.search(r"gpu\.func @[A-Za-z_]\w*\(", kernel.ir(), re.ASCII) and ".injected" not in kernel.asm
    assert kernel.binary.startswith(b"\x7fELF")
    np.testing.assert_array_equal(kernel(x), 2 * x)


@pytest.mark.parametrize("name", find_arch("sm_80").reserved_names)
def test_a_name_that_ptxas_reserves(name):
    def copy(x: rl.Input("f32", 64), y: rl.Output("f32", 64)):
        rl.store(rl.load(x), y)

    copy.__name__ = name
    assert rw.kernel(copy, threads=64, arch="sm_80").binary.startswith(b"\x7fELF")
    with pytest.raises(rw.CompileError, match=f"7:5: .* '{name}', which the assembler of sm_80 reserves"):
        rw.compile_mlir(FILL.replace("@entry", f"@{name}"))


def test_odd_names_of_sizes_and_dimensions_are_refused():
    with pytest.raises(rw.ArgumentError, match="not an integer formula"):
        rl.Input("f32", ODD)
    with pytest.raises(LayoutError, match="only ASCII letters"):
        TopDownBuilder(**{ODD: 4}).build()


def test_pictures_hold_names_as_text():
    svg = ElementTree.fromstring(draw_owners(ODD, spread((2, 4), 4, 1, 1), (ODD, ODD)).as_svg())
    assert {element.tag.partition("}")[2] for element in svg.iterfind(".//*")} == {"title", "rect", "text", "g"}
    assert svg[0].text == ODD


def test_graphviz_gets_no_name_of_the_user():
    def function(**arrays):
        return arrays[ODD] + 1

    function.__name__ = ODD
    dot = rw.fuse(function).explain(**{ODD: np.ones(4, np.float32)}).to_dot()
    assert "add" in dot and "injected" not in dot
