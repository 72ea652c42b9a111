"""Each limit of docs/limits.md is the one in the code, and what passes it is refused with its name."""

import re
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.abi import formulas
from rockwise.api import arguments
from rockwise.backend import codegen
from rockwise.cli import files
from rockwise.graph import graph
from rockwise.ir import op_count, text_limits, trial
from rockwise.ir.rules import blockwise, checks, growth, upstream, views
from rockwise.lang import loops
from rockwise.layout import maps, pictures
from rockwise.linalg import constants
from rockwise.simulator import private_memory, work
from rockwise.tuning import store, suite_files

STORE = "memref.store %one, %x[%thread] : memref<64xf32>\n"
PRIVATE = "memref<1000000000xf32, #gpu.address_space<private>>"
STATED = {
    "Characters": text_limits.MAX_TEXT_LENGTH,
    "The N of": text_limits.MAX_RESULT_NUMBER,
    "Seconds of processor time in MLIR": trial.MAX_PARSER_SECONDS,
    "Bytes of memory in MLIR": trial.MAX_PARSER_BYTES,
    "Bytes of a file of IR": files._MAX_SOURCE_BYTES,
    "Bytes of a suite": suite_files._MAX_BYTES,
    "Bytes of a tuning store": store._MAX_BYTES,
    "Nesting of brackets": text_limits.MAX_NESTING,
    "Characters that the aliases": text_limits.MAX_ALIAS_GROWTH,
    "Operators": text_limits.MAX_OPERATORS,
    "Digits": text_limits.MAX_DIGITS,
    "Axes of a type": text_limits.MAX_TYPE_RANK,
    "Bits of an integer": upstream.MAX_INTEGER_BITS,
    "Elements of a vector": upstream.MAX_VECTOR,
    "Terms of a chain": growth.MAX_AFFINE_TERMS,
    "Ops of a module": op_count.MAX_OPS,
    "Scalar ops": growth.MAX_SCALAR_OPS,
    "Trips of one": growth.MAX_UNROLLED,
    "Trips of a nest": growth.MAX_NEST_UNROLLED,
    "Nesting of loops": loops.MAX_SCOPES,
    "Elements of a register": checks.MAX_REGISTERS,
    "Depth of a": blockwise.MAX_DEPTH,
    "Axes of a view": views.MAX_RANK,
    "Maps of a view": maps.MAX_MAPS,
    "Terms of an index": maps.MAX_INDEX_SIZE,
    "Characters of a formula": formulas.MAX_FORMULA_LENGTH,
    "Seconds": codegen.MAX_LLVM_SECONDS,
    "Nodes": graph.MAX_NODES,
    "Arrays": arguments.MAX_ARRAYS,
    "Elements of a constant": constants.MAX_CONSTANT_ELEMENTS,
    "Axes of a tensor": graph.MAX_RANK,
    "Units of work in a call": work.DEFAULT_LIMIT,
    "Units of work in one run": work.DEFAULT_LIMIT // work.WHILE_SHARE,
    "Bytes of a private": private_memory.MAX_PRIVATE_BYTES,
    "Elements of a picture": pictures.MAX_ELEMENTS,
}


def test_the_page_states_the_limits_of_the_code():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*?) \| ([\d,]+) \|", page, re.MULTILINE)
    stated = {max(filter(what.startswith, STATED), key=len): int(limit.replace(",", "")) for what, limit in rows}
    assert stated == STATED and len(rows) == len(STATED)


def module(body="", *, aliases="", note="unit", beside="", arch="sm_80", attributions=""):
    return f"""{aliases}
module attributes {{rock.arch = "{arch}", my.note = {note}}} {{ gpu.module @kernels {{ {beside}
  gpu.func @f(%x: memref<64xf32>) {attributions} kernel
      attributes {{known_block_size = array<i32: 64, 1, 1>, known_grid_size = array<i32: 1, 1, 1>}} {{
    %thread = gpu.thread_id x
    %c0 = arith.constant 0 : index
    %one = arith.constant 1.0 : f32
    {body}
    gpu.return
}} }} }}"""


def chain(first, following, count):
    """Lines that each name the one before: `{0}` stands for its number, and `{1}` for their own."""
    return "\n".join([first, *(following.format(number, number + 1) for number in range(count)), ""])


def shuffles(count):
    """Maps whose composition does not simplify."""
    pair = """#rock.map<"(i: 64) -> (a: 8, b: 8)", ["a, b = Merge{8, 8}(i)"]>,
              #rock.map<"(a: 8, b: 8) -> (i: 64)", ["i = Embed{3, 5}(b, a)"]>"""
    registers = "memref<1xf32, #gpu.address_space<private>>"
    tile = "memref<64xf32, #gpu.address_space<private>>"
    owners = '[#rock.map<"(thread: 64, register: 1) -> (i: 64)", ["i = Unmerge{64, 1}(thread, register)"]>]'
    return module(f"""
    %view = "rock.transform"(%x) {{maps = [{", ".join([pair] * count)}]}} : (memref<64xf32>) -> memref<64xf32>
    %registers = "rock.alloc"() : () -> {registers}
    %tile = "rock.distribute"(%registers) {{maps = {owners}}} : ({registers}) -> {tile}
    "rock.blockwise_load_tile"(%view, %tile) : (memref<64xf32>, {tile}) -> ()
    "rock.blockwise_store_tile"(%tile, %x) : ({tile}, memref<64xf32>) -> ()""")


DOUBLING_CALLS = chain(
    "func.func @g0() { gpu.barrier func.return }",
    "func.func @g{1}() {{ func.call @g{0}() : () -> () func.call @g{0}() : () -> () func.return }}",
    40,
)
DOUBLING_MAPS = chain(
    "%v0 = gpu.block_id x", "%v{1} = affine.apply affine_map<(d0) -> (d0 mod 7 + d0 floordiv 3)>(%v{0})", 40
)
WIDE_MATH = chain(
    "%v0 = vector.broadcast %one : f32 to vector<65536xf32>", "%v{1} = math.sin %v{0} : vector<65536xf32>", 9
)
PAST_A_LIMIT = {
    "deep attribute": (module(aliases=chain("#a0 = [1]", "#a{1} = [#a{0}]", 999), note="#a999"), "that aliases stand"),
    "deep type": (module(aliases=chain("!a0 = i8", "!a{1} =\n  tuple<!a{0}>", 999)), "nest deeper"),
    "deep location": (module(aliases=chain("#a0 = loc(unknown)", '#a{1} = loc("n"(#a{0}))', 999)), "nest deeper"),
    "deep behind comparisons": (module(note="[affine_set<(d0) : (d0 > = 0)>, " * 999), "nest deeper"),
    "deep behind comments": (module(note="[ // \r" * 999), "nest deeper"),
    "doubling attribute": (module(aliases=chain("#a0 = 1", "#a{1} = [#a{0}, #a{0}]", 60)), "aliases in an alias"),
    "doubling function type": (module(aliases=chain("!a0 = i8", "!a{1} = () -> (!a{0}, !a{0})", 60)), "in an alias"),
    "much used alias": (module(aliases=f'#a = "{"x" * 99999}"', note=f"[{'#a, ' * 999}1]"), "aliases spelt out"),
    "signs": (module(note=f"affine_map<(d0) -> ({'- ' * 99999}d0)>"), "more operators than"),
    "divisions": (module(note=f"affine_map<(d0)[s0] -> (d0{' floordiv s0' * 99999})>"), "more operators than"),
    "digits": (module(note="9" * 99999 + " : i999999"), "more digits than"),
    "rank": (module(note=f"memref<{'1x' * 33}f32>"), "more axes than"),
    "integer": (module("%a = arith.index_cast %thread : index to i2048"), "at most 1024 bits"),
    "doubling maps": (module(DOUBLING_MAPS), "compose to \\d+ terms"),
    "long body": (module(f"affine.for %i = 0 to 16000 {{ {STORE * 20} }}"), "'affine.for' op would grow to"),
    "many loops": (module(f"affine.for %i = 0 to 16000 {{ {STORE} }}" * 20), "'gpu.func' op would grow to"),
    "doubling calls": (module("func.call @g40() : () -> ()", beside=DOUBLING_CALLS), "'func.func' op would grow to"),
    "wide math": (module(WIDE_MATH), "scalar ops"),
    "many maps": (shuffles(65), "more maps than"),
    "doubling index": (shuffles(30), "index with more terms than"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_ir_past_a_limit(case):
    text, message = PAST_A_LIMIT[case]
    with pytest.raises(rw.CompileError, match=message) as caught:
        rw.compile_mlir(text, filename="big.mlir")
    assert caught.value.file == "big.mlir" and caught.value.line > 0


def test_ir_just_within_the_limits_runs():
    aliases = chain("#a0 = 1", "#a{1} = [#a{0}]", 190) + f"!many = memref<{'1x' * 32}f32>"
    note = f"[#a190, !many, dense<[{', '.join(['-1.0e-3'] * 999)}]> : vector<999xf32>]"
    nest = "scf.if %true {" * 190 + STORE + "}" * 190
    text = module(f"%true = arith.cmpi sge, %thread, %c0 : index\n{nest}", aliases=aliases, note=note)
    rw.compile_mlir(text)(x := np.full(64, np.nan, np.float32))
    assert (x == 1).all()


def test_an_alias_ends_where_its_value_does():
    text = module(STORE.replace("\n", " loc(#here) ") * 2000, aliases="#here = loc(unknown)").replace("\n", " ")
    assert "memref.store" in rw.compile_mlir(text).ir()


def test_too_many_ops(monkeypatch):
    monkeypatch.setattr(growth, "MAX_OPS", 50)
    with pytest.raises(rw.CompileError, match="holds 57 ops; the limit is 50"):
        rw.compile_mlir(module(STORE * 50))


def test_what_ends_llvm_does_not_end_the_caller():
    body = f"memref.store %one, %p[%thread] : {PRIVATE}\n%y = memref.load %p[%c0] : {PRIVATE}\n"
    kernel = rw.compile_mlir(
        module(body + STORE.replace("%one", "%y"), arch="gfx942", attributions=f"private(%p: {PRIVATE})")
    )
    with pytest.raises(rw.CompileError, match=r"LLVM cannot compile this kernel for gfx942: .*stack frame size"):
        _ = kernel.asm
    with pytest.raises(rw.UnsupportedError, match="private buffer of 4000000000 bytes"):
        kernel(np.zeros(64, np.float32))


def test_llvm_is_stopped(monkeypatch):
    monkeypatch.setattr(codegen, "MAX_LLVM_SECONDS", 1)
    kernel = rw.compile_mlir(module("affine.for %i = 0 to 12000 { memref.store %one, %x[%i] : memref<64xf32> }"))
    with pytest.raises(rw.CompileError, match="LLVM takes over the limit of 1 seconds"):
        _ = kernel.asm


def endless_sum(x, n):
    while True:
        n = n + 1


def endless_view(x, n):
    while True:
        x = x.T


def endless_nest(x, n):
    for _ in rl.loop(n):
        with rl.when(n > 1):
            endless_nest(x, n)


def squared(n, times):
    for _ in range(times):
        n = n * n + 1
    return n


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (endless_sum, "more ops than the limit"),
        (endless_view, "more maps than the limit"),
        (lambda x, n: x.reshape(8, 8, *[1] * 15), "a view of 17 axes; the limit is 16"),
        (endless_nest, "nest deeper than the limit"),
        (lambda x, n: x.tile((squared(n, 1000), 0), (8, 8)), "too long a chain"),
        (lambda x, n: rl.grid(squared(n, 60)), "a formula of up to"),
    ],
)
def test_a_trace_past_a_limit(body, message, monkeypatch):
    monkeypatch.setattr(op_count, "MAX_OPS", 5000)

    @rw.kernel(arch="sm_80", threads=64)
    def kernel(x: rl.InOut("f32", 8, 8), n: int):
        body(x, n)

    with pytest.raises(rw.Error, match=rf"test_limits.py:\d+: .*{message}"):
        kernel.ir()


def test_the_range_of_a_high_power_is_not_worked_out():
    @rw.kernel(arch="sm_80", threads=64)
    def kernel(x: rl.Input("f32", 128), y: rl.Output("f32", 64), n: int):
        rl.store(rl.load(x.tile((squared(n % 3, 60) % 2,), (64,))), y)

    assert "ld.global" in kernel.asm
    with pytest.raises(rw.SimulationError, match="overflow"):  # The power itself is far beyond 64 bits.
        kernel(np.zeros(128, np.float32), 1)


def test_axes_that_cannot_merge_must_fit_a_view():
    with pytest.raises(rw.UnsupportedError, match=r"a view of \d+ axes; the limit is 16"):
        rw.exp(np.ones((2,) * 18, np.float32).transpose(*range(16, -1, -1), 17))


def test_a_fusion_past_a_limit():
    def endless(x):
        while True:
            x = x * x

    for function, x in [(rw.fuse(endless), np.ones(3, np.float32)), (rw.exp, np.ones((1,) * 33, np.float32))]:
        with pytest.raises(rw.UnsupportedError, match=r"up to 20000 nodes, of up to 32 axes"):
            function(x)


@pytest.mark.parametrize("step", [0, -1])
def test_a_loop_that_does_not_advance(step):
    body = f"""%y = memref.load %x[%thread] : memref<64xf32>
    %word = arith.fptosi %y : f32 to i32
    %step = arith.index_cast %word : i32 to index
    scf.for %i = %c0 to %thread step %step {{ {STORE} }}"""
    with pytest.raises(rw.SimulationError, match=f"thread 1 .* endless loop: its step is {step}"):
        rw.compile_mlir(module(body))(np.full(64, step, np.float32))


def test_a_while_loop_gets_a_share_of_the_work():
    loop = f"%true = arith.constant true\nscf.while : () -> () {{ scf.condition(%true) }} do {{ {STORE} scf.yield }}"
    with rw.simulate(work_limit=10**6), pytest.raises(rw.UnsupportedError, match=r"scf.while at \S+ has not ended"):
        rw.compile_mlir(module(loop))(np.zeros(64, np.float32))


@pytest.mark.parametrize(("work_limit", "message"), [(None, "units of work"), (10**18, "too little memory")])
def test_a_workspace_that_no_host_has(work_limit, message):
    text = module(STORE).replace("my.note", f'rock.workspaces = [{{name = "w", bytes = "{2**60}"}}], my.note')
    with rw.simulate(work_limit=work_limit), pytest.raises(rw.UnsupportedError, match=message):
        rw.compile_mlir(text)(np.zeros(64, np.float32))


@pytest.mark.parametrize("read", [files.read_source, suite_files.read_text, store.read])
def test_a_file_with_no_end(read):
    with pytest.raises(rw.ArgumentError, match=r"/dev/zero is over the limit of \d+ MiB"):
        read(Path("/dev/zero"))
