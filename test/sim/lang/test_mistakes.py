"""Each mistake gives an error that names its line, in the words of the language, and leaves the process usable."""

import inspect
import math
import re
import textwrap

import numpy as np
import pytest
from mlir import ir

import rockwise as rw
from rockwise import lang as rl
from rockwise.layout.builders import BottomUpBuilder, TopDownBuilder
from rockwise.layout.tiles import blocked

HEADER = """\
@rw.kernel(threads=64, cluster=2)
def kernel(x: rl.Input("f32", "m", "k"), y: rl.Output("f32", 8, 8), z: rl.InOut("f16", 8, 8), n: int, s: float):
    v = x.tile((0, 0), (8, 8))
    t, i = rl.load(v), rl.full((8, 8), 1)
    rl.store(u := t + 1, y)
"""

# The line at fault is marked by `#!`, where there are several.
MISTAKES = {
    "if n > 3: pass": "known only when the kernel runs",
    "range(n)": "known only when the kernel runs",
    "min(n, 3)": "known only when the kernel runs",
    "0 < n < 3": "known only when the kernel runs",
    "math.sqrt(s)": "known only when the kernel runs",
    "[1, 2][n]": "known only when the kernel runs",
    "if t > 0: pass": "use where",
    "max(t, u)": "use where",
    "np.exp(t)": "Tile",
    "np.exp(s)": "exp",
    "sum(t)": "cannot iterate over",
    "t[n]": "only Python integers and their slices",
    "t[8]": "index 8 is out of range",
    "t[::-1]": "positive step",
    "t[4:4]": "cannot be empty",
    "x[::2]": "has no step",
    "x.take(t[0])": "indices must be integers",
    "x.take(i)": "indices along one axis",
    "x.take(i[0]).tile((n, 0), (4, 4))": "only static tiles",
    "x.take(i[0]).reshape(2, 4, x.shape[1])": "make any other view before take",
    "rl.load_scalar(x, 0)": "an index for each axis",
    "rl.concat([t, t[:, :4]], 0)": "cannot join tiles of the shapes",
    "rl.unpack(t, 'u4')": "a tile of integers",
    "rl.unpack(i, 'u3')": "unpack knows",
    "rl.bitcast(t[:, :3], 'f64')": "no multiple of 2",
    "i.astype('u64') + i": "no dtype holds both",
    "rl.scan(t, 0, lambda a, b: a < b)": "must keep its operands' shapes and dtypes",
    "rl.topk(t, 9)": "from 1 to 8",
    "rl.atomic(t, v, method='add')": "it is an input",
    "rl.atomic(t, z, method='or')": "methods of an atomic on f16",
    "rl.atomic(t, z, method='compare_and_swap')": "needs expected=",
    "x.under(BottomUpBuilder(m=x.shape[0], k=n).build())": r"end in the shape \(m, n\), but the view has \(m, k\)",
    "TopDownBuilder(m=s)": "expected an integer",
    "TopDownBuilder(m=n).merge('m', a=n, b=2).build()": r"Merge\{n, 2\}.* does not fit",
    "t @ u": "unsupported operand",
    "t.sum()": "no attribute 'sum'",
    "t == np.ones(8)": "expected a tile or a number",
    "t + v": "is a view; load",
    "v == 0": "is a view; load",
    "y[0] = t": "is a view; load",
    "for row in x: pass": "is a view; load",
    "rl.exp(v)": "expected a tile or a number",
    "for j in rl.loop(n):\n t = t + 1": "binds 't' anew",
    "for j in rl.loop(n):\n t, u = u, t": "binds '[tu]' anew",
    "for j in rl.loop(n):\n n += 1": "binds 'n' anew",
    "c = 0\nfor j in rl.loop(n): #!\n c += 1": "binds 'c' anew",
    "c = [t]\nfor j in rl.loop(n): #!\n c[0] = c[0] + 1": r"binds 'c\[0\]' anew",
    "for j in rl.loop(n):\n t = u\nrl.store(t, y)": "binds 't' anew",
    "for j in rl.loop(n):\n t = t + 1\n" + " rl.store(t, y)\n" * 30: "binds 't' anew",
    "with rl.when(n > 3):\n t = u\nrl.store(t, y)": "binds 't' anew",
    "with rl.when(n > 3):\n v = v.T\nrl.load(v)": "binds 'v' anew",
    "with rl.when(n > 3):\n s = s * 2\nt * s": "binds 's' anew",
    "c = 1\nwith rl.when(n > 3): #!\n c = 2\nt * c": "binds 'c' anew",
    "def steps():\n yield from rl.loop(n) #!\nfor j in steps():\n t = t + 1": "binds 't' anew",
    "for j in list(rl.loop(n)):\n t += 1": "run by a `for`",
    "for j in rl.loop(n):\n break": "cannot leave a loop",
    "for j in rl.loop(n):\n return": "cannot leave a loop",
    "for j in rl.loop(n):\n for k in rl.loop(n):\n  break": "cannot leave a loop",
    "with rl.when(n > 3):\n for j in rl.loop(n):\n  break": "cannot leave a loop",
    "with rl.when(n > 3):\n return\nrl.store(t, y)": "`return` on line",
    "for j in rl.loop(n):\n with rl.when(j > 3): #!\n  continue\n t += 1": "`continue` on line",
    "for j in rl.loop(n):\n w = t + 1\nrl.store(w, y) #!": "loop or branch that has ended",
    "for j in rl.loop(n):\n pass\nrl.load(x.tile((j, 0), (8, 8))) #!": "loop or branch that has ended",
    "with rl.when(n > 3):\n w = rl.shared((8, 8), 'f32')\nrl.store(t, w) #!": "loop or branch that has ended",
    "for j in rl.loop(n):\n with rl.when(j > 1):\n  for k in rl.pipelined(j):\n   rl.sum(t, 2) #!": "axis 2",
    "if rl.when(n > 3): pass": "with when",
    "rl.when(n > 3)": "with when",
    "with rl.when(t > 0):\n rl.sum(t)": "where for a tile",
    "with rl.when(True): pass": "use `if`",
    "with rl.loop(n): pass": "context manager",
    "rl.loop(0, n, 0)": "positive step",
    "rl.loop(s)": "expected an integer",
    "rl.loop(n / 2)": "expected an integer",
    "x.tile((1.5, 0), (8, 8))": "expected an integer",
    "x[i]": "expected an integer",
    "x[None]": "only integers and slices",
    "x[0, 0]": "must leave one",
    "x.tile((0, 0), (n, 8))": "positive Python integers",
    "x.tile((0,), (8, 8))": "has no tile",
    "x.reshape(7, 3)": "cannot reshape",
    "v.reshape(-4, -16)": "cannot reshape",
    "v.permute(0, 0)": "no permutation",
    "v.broadcast_to((8, 16))": "cannot broadcast",
    "t.reshape(3, -1)": "cannot reshape",
    "rl.load(x)": "static shape",
    "rl.load(t)": "takes a view",
    "rl.load(v, like=v)": "takes a register tile",
    "rl.load(x.tile((0, 0), (8, 4)), like=t)": "cannot load",
    "rl.load(v, padding=s)": "Python number",
    "rl.load(v, layout='rows')": "stack of transform maps",
    "rl.load(v, layout=blocked((8, 8), 32, (4, 8), (1, 1)))": "block's threads",
    "rl.load(v, mask=t)": "unexpected keyword",
    "rl.load(x.tile((0, 0), (1024, 1024)))": "registers",
    "rl.full((2**20, 2**20), 0)": "registers",
    "rl.store(t, v)": "it is an input",
    "rl.store(y, t)": "takes a view",
    "rl.store(rl.sum(t), y)": "cannot store",
    "rl.store(v, y)": "load it first",
    "rl.store(rl.load_shared(v), z)": "load it first",
    "rl.store(t, y[0].broadcast_to((8, 8)))": "broadcast",
    "rl.store(t, y, method='min')": "method is",
    "rl.store(t, z, method='add')": "takes global memory of",
    "rl.store(t, rl.prefetch(v)[0])": "prefetched",
    "rl.prefetch(v, depth=0)": "this prefetch needs a depth",
    "rl.prefetch(v, mechanism='dma')": "this prefetch has mechanism",
    "rl.prefetch(y)": "this prefetch loads early from an array that a store writes",
    "rl.fill(v, 0)": "it is an input",
    "rl.fill(rl.shared((512, 512), 'f32'), 0)": "bytes of LDS",
    "a, b = (rl.load_shared(x.tile((0, 0), (256, 128))) for _ in 'ab')\nt += rl.load(a.tile((0, 0), (8, 8)))"
    " + rl.load(b.tile((0, 0), (8, 8)))": "bytes of LDS",
    "rl.shared((8, 0), 'f32')": "positive Python integers",
    "t + rl.full((4, 8), 0)": "do not broadcast",
    "rl.sum(t).assign(t)": "cannot assign",
    "i += 0.5": "in place with values of f32",
    "i /= 2": "in place with values of f32",
    "t & 1": "takes integers",
    "t // 2": "takes integers",
    "s & 1": "type f32",
    "i + 2**40": "not a value of the type i32",
    "t.astype('f33')": "unknown dtype",
    "rl.full((8,), 0.5, 'i32')": "not a value of the type i32",
    "rl.sum(v)": "takes a register tile",
    "rl.sum(t, n)": "axis",
    "rl.reduce(t, 0, max, 0)": "tuple of tiles",
    "rl.reduce((t,), 0, lambda a, b: a[0] + b[0], (0,))": "must return a tuple",
    "rl.reduce((t,), 0, lambda a, b: (max(a[0], b[0]),), (0,))": "known only when the kernel runs",
    "rl.reduce((t,), 0, lambda a, b: rl.sum(t) and a, (0,))": "use where",
    "rl.reduce((t,), 0, lambda a, b: (rl.sum(t), a)[1], (0,))": "only arithmetic",
    "with rl.when(rl.cluster_rank() == 0):\n rl.sum(t, across_cluster=True) #!": "whole cluster",
    "rl.grid(2); rl.grid(2)": "sets its grid once",
    "rl.grid()": "one or more counts",
    "rl.grid(n ^ 1)": "a grid may depend only",
    "rl.tiles(x.shape, (8,))": "two positive sizes",
    "rl.printf('%s', n)": "needs one of",
    "rl.printf('%d', v)": "expected a tile or a number",
    "rl.gemm(t, t, u)": "an accumulator",
}


def _define(tmp_path, source):
    (path := tmp_path / "mine.py").write_text(source)
    scope = {
        "rw": rw,
        "rl": rl,
        "np": np,
        "math": math,
        "blocked": blocked,
        "BottomUpBuilder": BottomUpBuilder,
        "TopDownBuilder": TopDownBuilder,
    }
    exec(compile(source, path, "exec"), scope)
    return scope["kernel"]


@pytest.mark.parametrize("code", MISTAKES, ids=lambda code: code[:60])
def test_mistake(tmp_path, code):
    kernel = _define(tmp_path, HEADER + textwrap.indent(code, "    "))
    line = HEADER.count("\n") + 1 + code[: max(code.find("#!"), 0)].count("\n")
    with pytest.raises(rw.Error, match=rf"^\S*mine.py:{line}:.*{MISTAKES[code]}") as caught:
        kernel.ir("target")
    assert not re.search(r"rock\.|arith\.|memref|vector<|' op |mine.py.*mine.py", str(caught.value))
    with pytest.raises(rw.ArgumentError, match="only inside a kernel"):  # No scope was left open.
        rl.barrier()


@pytest.mark.parametrize(
    ("code", "message"), [("y = rl.load(x)", "never stores to its output"), ("return x", "returns")]
)
def test_results_must_be_stored(tmp_path, code, message):
    kernel = _define(tmp_path, f"@rw.kernel\ndef kernel(x: rl.Input('f32', 8), y: rl.Output('f32', 8)):\n {code}")
    with pytest.raises(rw.ArgumentError, match=f"mine.py:1: kernel {message}"):
        kernel.ir()


def test_a_kernel_compiles_after_one_of_its_own_exceptions():
    attempts = iter([0, 1])

    @rw.kernel(threads=32)
    def kernel(x: rl.InOut("i32", 4)):
        divisor = next(attempts)
        for step in rl.loop(3):
            with rl.when(step > 0):
                rl.store(rl.load(x) + 1 // divisor, x)

    with pytest.raises(ZeroDivisionError):
        kernel(x := np.zeros(4, np.int32))
    kernel(x := np.zeros(4, np.int32))
    assert x.tolist() == [2] * 4


def test_a_read_of_lds_that_nothing_wrote():
    @rw.kernel(threads=32)
    def kernel(y: rl.Output("f32", 8)):
        rl.store(rl.load(rl.shared((8,), "f32")), y)

    with pytest.raises(rw.SimulationError, match=f"test_mistakes.py:{inspect.currentframe().f_lineno - 2}"):
        kernel(np.zeros(8, np.float32))


def test_an_error_at_the_start_of_a_loop_leaves_no_location_open():
    """One that stayed open would abort Python as it exits."""

    @rw.kernel(threads=32)
    def kernel(x: rl.InOut("f32", 8, 8)):
        rl.grid(1)
        for origin in rl.tiles(x.shape, (8, 8)):
            rl.store(rl.full((8, 8), 1.0), x.tile(origin, (8, 8)))

    with pytest.raises(rw.ArgumentError, match="sets its grid once"):
        kernel.ir()
    assert ir.Context.current is None
