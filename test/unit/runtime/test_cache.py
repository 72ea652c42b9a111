"""The disk cache: what a later compile is spared, and what must not be served."""

import collections
import dataclasses
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rockwise as rw
from rockwise.backend import tools, versions
from rockwise.base import cache
from rockwise.cli.main import main
from rockwise.compiler import compilation as compiler
from rockwise.targets.archs import ARCHS

PROGRAM = """
import hashlib, sys
import numpy as np
import rockwise as rw
from rockwise.compiler import compilation as compiler
from rockwise import lang as rl

lowered, started, run_passes = [], [], compiler.run_passes
compiler.run_passes = lambda *arguments: (lowered.append(1), run_passes(*arguments))
sys.addaudithook(lambda event, arguments: started.append(1) if event == "subprocess.Popen" else None)

@rw.kernel(arch="gfx942", threads=64)
def double(x: rl.Input("f32", 64), y: rl.Output("f32", 64)):
    rl.store(rl.load(x) * 2, y)

x, norm = np.arange(64, dtype=np.float32), rw.fuse(lambda x: rw.rms_norm(x) + 1)
kernels = [double, *norm.explain(x).kernels, rw.gemm_kernel(64, 64, 64, "f16", "sm_90a")]
kernels.append(rw.compile_mlir(double.ir()))
products = [(k.binary, k.asm, k.resources) for k in kernels], double(x).tolist(), norm(x).tolist()
digest = hashlib.sha256(repr(products).encode()).hexdigest()
print(len(lowered), len(started), "llvmlite.binding" in sys.modules, digest)
"""
X = np.arange(24, dtype=np.float32).reshape(3, 8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def work(monkeypatch):
    counts = collections.Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: (counts.update([name]), function(*arguments))[1])

    count(compiler, "run_passes")
    count(tools, "assemble_ptx")
    return counts


def row_sums():
    return rw.reduce_kernel((3, 8), 1)


def test_a_second_process_lowers_nothing_and_starts_no_program(tmp_path):
    shutil.copytree(Path(rw.__file__).parent, tmp_path / "rockwise")  # To be edited below.
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(*arguments, seed="0"):
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONHASHSEED": seed}, "text": True}
        return subprocess.check_output([sys.executable, *arguments], **options).split()

    first, second = run("program.py", seed="1"), run("program.py", seed="2")
    assert int(first[0]) >= 4 and int(first[1]) >= 4
    assert second == ["0", "0", "False", first[3]]

    show_key = "from rockwise.backend.versions import COMPILER; print(COMPILER)"
    before = run("-c", show_key)
    with (tmp_path / "rockwise/passes/insert_barriers.py").open("a") as file:
        file.write("# An edit.\n")
    assert run("-c", show_key) != before


def test_simulating_needs_no_assembler(work, monkeypatch):
    monkeypatch.setattr(tools, "binary_maker", None)
    assert (row_sums()(X) == X.sum(1)).all() and list(work) == ["run_passes"]


def test_a_captured_constant_is_in_the_key():
    for factor in (2.0, 3.0):
        assert (rw.fuse(lambda x, factor=factor: x * factor)(X) == X * factor).all()


def test_the_compiler_and_the_arch_record_are_in_the_key(work, monkeypatch):
    text = row_sums().ir()

    def lowers():
        work.clear()
        rw.compile_mlir(text)
        return bool(work)

    assert [lowers(), lowers()] == [True, False]
    monkeypatch.setattr(versions, "COMPILER", "another")
    assert lowers()
    find_arch = compiler.find_arch
    monkeypatch.setattr(compiler, "find_arch", lambda name: dataclasses.replace(find_arch(name), ptx_version=86))
    assert ARCHS["sm_90a"].ptx_version != 86 and lowers()


def test_a_new_assembler_repeats_only_its_own_step(work, monkeypatch):
    binary = row_sums().binary
    work.clear()
    monkeypatch.setattr(versions, "version_of", lambda *command: b"another")
    assert row_sums().binary == binary and work == {"assemble_ptx": 1}


def test_a_replaced_program_is_asked_for_its_version_again(tmp_path):
    program = tmp_path / "assembler"
    for version in ("1", "2.0"):
        program.write_text(f"#!/bin/sh\necho {version}\n")
        program.chmod(0o700)
        assert versions.version_of(str(program)) == f"{version}\n".encode()


def test_invalid_ir_fails_each_time_under_its_own_name():
    for name in ("a.mlir", "a.mlir", "b.mlir"):
        with pytest.raises(rw.CompileError, match=f"{name}:1"):
            rw.compile_mlir("nonsense", "sm_90a", filename=name)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: data[:40] + bytes([data[40] ^ 1]) + data[41:],
        lambda data, other: other,
    ],
    ids=["empty", "truncated", "one bit", "misplaced"],
)
def test_a_damaged_entry_is_rebuilt(damage, work):
    asm = row_sums().asm
    contents = {entry.path: entry.path.read_bytes() for entry in cache.entries()}
    whole = list(contents.values())
    for path, other in zip(contents, whole[1:] + whole[:1], strict=True):
        path.write_bytes(damage(contents[path], other))
    work.clear()
    assert row_sums().asm == asm and work
    assert {entry.path: entry.path.read_bytes() for entry in cache.entries()} == contents


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file")
    assert (row_sums()(X) == X.sum(1)).all() and cache.entries() == []


def test_a_read_only_folder_still_serves(work, monkeypatch):
    def refuse(*arguments, **options):  # Permission bits would not stop root.
        raise PermissionError("read-only file system")

    asm = row_sums().asm
    work.clear()
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert row_sums().asm == asm and not work
    assert (row_sums()(X) == X.sum(1)).all()


def test_readers_see_whole_entries_while_others_write_and_evict(monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 256 * 250_000)
    values = {f"00{x:062}": np.random.default_rng(x).bytes(100_000) for x in range(4)}

    def use(key):
        cache.write(key, values[key])
        return [cache.read(other) in (None, value) for other, value in values.items()]

    with ThreadPoolExecutor(4) as pool:
        assert np.all(list(pool.map(use, list(values) * 20)))
    assert {entry.path.suffix for entry in cache.entries()} <= {".entry"}


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 256 * 3500)
    keys, value = [f"00{x:062}" for x in range(4)], np.random.default_rng(0).bytes(1000)
    for key in keys[:3]:
        cache.write(key, value)
    for age, entry in enumerate(sorted(cache.entries(), key=lambda entry: entry.path)):
        os.utime(entry.path, (age, age))
    cache.read(keys[0])
    cache.write(keys[3], value)
    assert [cache.read(key) for key in keys] == [value, None, value, value]


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "rockwise"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder() in (tmp_path / ".cache/rockwise", tmp_path / "Library/Caches/rockwise")


def test_the_command_clears_only_entries(folder, capsys):
    assert main(["cache", "clear"]) == 0 and not folder.exists()
    cache.write(cache.key_of("large"), np.random.default_rng(0).bytes(1 << 19))
    (entry,) = cache.entries()
    others = [folder / "notes.txt", entry.path.with_name("notes.entry"), folder / "kernels" / entry.path.name]
    for path in others:
        path.write_text("mine")
    assert main(["cache"]) == 0
    assert f"folder: {folder}\nentries: 1\nsize: 0.50 MiB\n" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert {path for path in folder.rglob("*") if path.is_file()} == set(others)
