"""Variants that are compiled together, and the keys under which their traces are kept."""

import collections
import dataclasses
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.abi.description import Operand
from rockwise.backend import codegen, tools, versions
from rockwise.base import dtypes, pickling, progress, workers
from rockwise.compiler import compilation, pool
from rockwise.lang import module_builder
from rockwise.layout.expr import variable
from rockwise.runtime.variant import compile_for, compile_together
from support.processes import abort_a_worker_on_24_columns, environment

WITH_NO_GUARD = """
import rockwise as rw
from rockwise.base import workers
from rockwise.compiler import compilation
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.runtime.variant import compile_together

work, launch, parse = [], ModuleBuilder.launch, compilation.parse_module
ModuleBuilder.launch = lambda *x, **y: (work.append(1), launch(*x, **y))[1]
compilation.parse_module = lambda *x, **y: (work.append(1), parse(*x, **y))[1]
kernels = [rw.reduce_kernel((3, 8 * n), 1) for n in range(1, 10)] + [rw.gemm_kernel(64, 64, 64, "f16", "sm_80")]
compile_together([kernel._variants[0] for kernel in kernels], simulated=True)
print(len(work), workers.are_ready())
"""


@pytest.fixture(autouse=True)
def _two_workers_and_no_cache(monkeypatch):
    monkeypatch.setenv("ROCKWISE_COMPILE_WORKERS", "2")
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", "/dev/null/none")


@pytest.fixture
def started():
    workers.run_all([int], pool._modules(), lambda *_: None)


@pytest.fixture
def work(monkeypatch):
    """What this process does itself."""
    counts = collections.Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, **y: (counts.update([name]), function(*x, **y))[1])

    count(module_builder.ModuleBuilder, "launch")
    count(compilation, "run_passes")
    count(codegen, "emit_assembly")
    count(tools, "assemble_ptx")
    return counts


def sums(*lengths):
    return [rw.reduce_kernel((3, length), 1).variants[0] for length in lengths]


def variants_of(kernels):
    return [kernel._variants[0] for kernel in kernels]


def times(factor):
    @rw.kernel(threads=64, arch="sm_80")
    def scaled(x: rl.Input("f32", 64), y: rl.Output("f32", 64)):
        rl.store(rl.load(x) * factor, y)

    return scaled


def test_workers_trace_and_compile_with_no_disk_cache(started, work):
    kernels = sums(8, 16, 16)
    compile_together(variants_of(kernels * 2))
    products = [(kernel.asm, kernel.binary, kernel._variants[0].description) for kernel in kernels]
    assert not work
    assert products == [(kernel.asm, kernel.binary, kernel._variants[0].description) for kernel in sums(8, 16, 16)]


def test_a_users_kernel_is_traced_here_once(started, work):
    kernels, x = [times(2), times(3)], np.random.default_rng(0).standard_normal(64).astype(np.float32)
    compile_together(variants_of(kernels), simulated=True)
    np.testing.assert_array_equal([kernel(x, out=np.full_like(x, np.nan)) for kernel in kernels], [2 * x, 3 * x])
    assert work == {"launch": 2}


def test_a_script_with_no_guard_and_then_a_warm_start(tmp_path):
    (tmp_path / "script.py").write_text(WITH_NO_GUARD)

    def run(seed):
        settings = environment(ROCKWISE_CACHE_DIR=str(tmp_path / "cache"), PYTHONHASHSEED=seed)
        done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=settings, capture_output=True)
        return done.stdout + done.stderr

    assert [run("1"), run("2")] == [b"0 True\n", b"0 False\n"]


def test_a_few_variants_start_no_worker(monkeypatch, work):
    monkeypatch.setattr(workers, "are_ready", lambda: False)
    monkeypatch.setattr(workers, "_server", None)
    compile_together(variants_of(sums(8, 16)), simulated=True)
    monkeypatch.setenv("ROCKWISE_COMPILE_WORKERS", "1")
    compile_together(variants_of(sums(8, 16, 24)), simulated=True)
    assert work["launch"] == 5


def test_this_process_compiles_if_no_worker_starts(monkeypatch, work):
    monkeypatch.setattr(workers, "are_ready", lambda: True)
    monkeypatch.setattr(workers, "_server", workers._Server())
    monkeypatch.setattr(workers, "_idle", [])
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    compile_together(variants_of(sums(8, 16, 24)), simulated=True)
    assert work["launch"] == 3


def test_an_error_is_the_one_that_this_process_would_raise(started):
    def unfit():
        @rw.kernel(threads=64, arch="sm_80")
        def rounded(x: rl.Input("f32", 64), y: rl.Output("e8m0", 64)):
            rl.store(rl.load(x).astype("e8m0"), y)

        return rounded

    with pytest.raises(rw.CompileError) as alone:
        _ = unfit().asm
    with pytest.raises(rw.CompileError) as together:
        compile_together(variants_of([*sums(8), unfit()]))
    assert str(together.value) == str(alone.value)


def test_a_crash_fails_only_its_own_variant(started, work):
    kernels = sums(24, 8, 16)
    with pytest.raises(rw.CompileError, match=r"^error: the variant .* ended with status -6$"):
        compile_for(abort_a_worker_on_24_columns, variants_of(kernels))
    assert all(".entry" in kernel.asm for kernel in kernels[1:]) and not work


def test_loaded_kernels_need_no_compiler(tmp_path):
    sums(8)[0].save(tmp_path / "sums.rock")
    program = """
import sys, rockwise as rw
from rockwise.runtime.variant import compile_together
compile_together([rw.load("sums.rock")._variants[0] for _ in range(3)])
print("mlir" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment()) == b"False\n"


@pytest.mark.parametrize(
    ("is_terminal", "patience", "is_shown"), [(True, 0, True), (True, 999, False), (False, 0, False)]
)
def test_only_a_long_compile_on_a_terminal_shows_a_bar(is_terminal, patience, is_shown, started, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    compile_together(variants_of(sums(8, 16)), simulated=True)
    output = capsys.readouterr()
    assert not output.out and ("Compiling kernels" in output.err if is_shown else not output.err)


def test_no_trace_is_kept_once_the_sources_are_edited(work, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setitem(versions._modified, next(iter(versions._modified)), 0)
        sums(8)[0].ir()
    assert sums(8)[0].ir() == sums(8)[0].ir() and work["launch"] == 2


def test_values_that_could_give_different_kernels_have_different_keys():
    x, operand = variable("x", below=4), Operand("x", "f32", ("n",))
    values = [0, False, 0.0, -0.0, "0", b"0", None, "None", (0,), [0], {0}, frozenset({0}), ((0,),), (0, 0), {0: 0}]
    values += [np.float32(0), np.float16(0), dtypes.f16, dtypes.bf16, "f16", x, x + 1, variable("x", below=8)]
    values += [operand, dataclasses.replace(operand, role="output"), dataclasses.astuple(operand), rl.load, rl.store]
    values += [functools.partial(rl.load, 0), functools.partial(rl.load, 1), functools.partial(rl.load, view=0)]
    keys = set(map(pickling.fingerprint, values))
    assert None not in keys and len(keys) == len(values)


def test_a_key_ignores_sharing_the_order_of_a_set_and_what_is_cached():
    fresh, used = variable("x", below=4) + 1, variable("x", below=4) + 1
    hash(used)
    assert list({0, 8}) != list({8, 0})
    assert pickling.fingerprint(({0, 8}, fresh, fresh)) == pickling.fingerprint(({8, 0}, fresh, used))
    copy = pickle.loads(pickling.dumps(used))
    assert "_hash" in vars(used) and "_hash" not in vars(copy) and copy == used


@dataclasses.dataclass(frozen=True)
class Mine:
    number: int


@pytest.mark.parametrize("value", [lambda: 0, sums, Mine(1), object(), sys, functools.wraps(rl.load)(lambda: 0)])
def test_what_another_process_cannot_rebuild_has_no_key(value):
    assert pickling.fingerprint(functools.partial(rl.load, (1, value))) is None
