"""Faults that only `compile_mlir` looks for, faults too large for a lit test, and a quick run of the mutator."""

import subprocess
import sys
from pathlib import Path

import pytest

import rockwise as rw
from rockwise import lang as rl

LAUNCHABLE = """\
module attributes {rock.arch = "gfx942", rock.signature = [{name = "x", dtype = "f32", shape = ["n"]}]} {
  gpu.module @kernels {
    gpu.func @f(%x: memref<?xf32> {rock.argument = {array = "x"}}, %n: index {rock.argument = {value = "n"}}) kernel
        attributes {known_block_size = array<i32: 64, 1, 1>, rock.grid = ["1", "1", "1"]} {
      gpu.return
    }
  }
}
"""


def test_the_sound_module_compiles():
    assert ".amdhsa_kernel f" in rw.compile_mlir(LAUNCHABLE).asm


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("@f(", '@"a b"(', 3, "a name that is an ASCII identifier"),
        (") kernel", ")", 3, "must be a kernel"),
        ('"1", "1", "1"', '"1", "1"', 1, "malformed signature, grid or argument meaning"),
        ('{value = "n"}', '{value = "n +"}', 1, "not an integer formula"),
        ('dtype = "f32", ', "", 1, "malformed signature"),
        ('array = "x"', 'array = "y"', 3, "the array 'y', which is no operand or workspace"),
        ("?xf32>", "?xf16>", 3, "does not match the signature"),
        ("?xf32>", "?xf32, #gpu.address_space<workgroup>>", 3, "only in global memory"),
        ('dtype = "f32"', 'value = "f32"', 1, "has a malformed signature: "),
        ('["n"]', '["n"], batch_axes = 9223372036854775807', 1, "x has 1 axes but 9223372036854775807 batch axes"),
        ('["n"]', '["n"], batch_axes = -1', 1, "x has 1 axes but -1 batch axes"),
        ('["n"]', '["n"], contiguous_axis = 1', 1, "x has no axis 1 to be contiguous"),
        ('["n"]', '["n"], contiguous_axis = -5', 1, "x has no axis -5 to be contiguous"),
        ('["n"]', '["n"], role = "scalar"', 1, "the scalar x has a shape"),
        ('["n"]', '["n", "2 * p"]', 1, "uses the unknown name p"),
        ('["n"]}', '["n"]}, {name = "x", dtype = "f32", shape = []}', 1, "the name x is used twice"),
        ("gpu.return", '"func"() : () -> ()', 5, 'an op is named as "dialect.op"'),
        ("gpu.return", '"gpu." (%n) : (index) -> ()', 5, 'an op is named as "dialect.op"'),
        ("gpu.return", "%a = arith.constant -1.0 : f8E8M0FNU gpu.return", 5, "no negative numbers"),
        (
            "gpu.return",
            "%a = arith.constant 1.0 : f8E8M0FNU\n%b = arith.subf %a, %a : f8E8M0FNU gpu.return",
            6,
            "round",
        ),
        ("gpu.return", "%a = arith.constant dense<[1.0, -3.0e38]> : vector<2xf8E8M0FNU>", 5, "no negative numbers"),
        ("gpu.return", "rock.lds_barrier", 5, "only the generic form"),
        ("gpu.return", "scf.execute_region {" * 300, 5, "brackets nest deeper"),
        ("gpu.return", 'gpu.return loc("\\FF":1:1)', 5, "must spell UTF-8"),
    ],
)
def test_faults_are_located(old, new, line, message):
    with pytest.raises(rw.CompileError, match=message) as caught:
        rw.compile_mlir(LAUNCHABLE.replace(old, new), filename="kernel.mlir")
    assert (caught.value.file, caught.value.line) == ("kernel.mlir", line)


def test_rock_ops_take_no_attributions():
    lds = "memref<4xindex, #gpu.address_space<workgroup>>"
    text = LAUNCHABLE.replace(") kernel", f") workgroup(%lds: {lds}) kernel")
    with pytest.raises(rw.CompileError, match=r"5:\d+: .* takes buffers from rock\.alloc"):
        rw.compile_mlir(text.replace("gpu.return", f'"rock.fill"(%lds, %n) : ({lds}, index) -> () gpu.return'))


def test_a_negative_scale_in_the_language():
    @rw.kernel(arch="sm_80", threads=64)
    def padded(x: rl.Input("e8m0", 60), y: rl.Output("f32", 64)):
        rl.store(rl.load(x.tile((0,), (64,)), padding=-3e38).astype("f32"), y)

    with pytest.raises(rw.ArgumentError, match=r"test_malformed_ir.py:\d+.*not a value of the type f8E8M0FNU"):
        padded.ir("target")


def test_a_module_needs_a_kernel():
    with pytest.raises(rw.CompileError, match="holds no kernel"):
        rw.compile_mlir(LAUNCHABLE.partition("\n")[0] + "}")


def test_text_of_any_length_is_not_parsed():
    with pytest.raises(rw.CompileError, match="characters; the limit is"):
        rw.compile_mlir(" " * (65 << 20), arch="gfx942")


def test_a_very_long_chain_of_index_arithmetic_is_refused():
    chain = "".join(f"%v{i + 1} = arith.addi %v{i}, %n : index\n" for i in range(3000))
    loop = '"rock.pipelined_loop"(%v3000) ({ ^bb0(%step: index): gpu.yield }) : (index) -> ()\n'
    with pytest.raises(rw.CompileError, match="too long a chain") as caught:
        rw.compile_mlir(LAUNCHABLE.replace("gpu.return", f"%v0 = gpu.block_id x\n{chain}{loop}gpu.return"))
    assert caught.value.line == 3006


@pytest.mark.skipif(sys.platform != "linux", reason="the mutator forks")
@pytest.mark.long
def test_mutants_give_a_kernel_or_an_error():
    mutator = [sys.executable, str(Path(__file__).with_name("mutator.py")), "--count=100", "--archs=gfx942"]
    result = subprocess.run(mutator, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    compiled, refused = (int(word) for word in result.stdout.split() if word.isdigit())
    assert compiled and refused
