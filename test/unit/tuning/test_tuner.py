"""Tuning on CPU tensors, with stand-ins for graphs, events and kernels. A kernel's `group` says how it behaves."""

import dataclasses
import importlib
import itertools
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import rockwise as rw
from rockwise.base import workers
from rockwise.cli.main import main
from rockwise.compiler import compilation
from rockwise.kernels.family import Buffer
from rockwise.kernels.gemm.calls import kernel_for
from rockwise.kernels.gemm.family import GemmFamily
from rockwise.kernels.gemm.key import GemmKey
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.memory import Device, layout_of
from rockwise.runtime.program import Program
from rockwise.runtime.simulation import Target
from rockwise.runtime.variant import compile_apart
from rockwise.targets.archs import find_arch
from rockwise.tuning import checks, store, tuner
from rockwise.tuning.scratch import Scratch
from support.programs import first_kernel_of

matmul = importlib.import_module("rockwise.api.matmul")
DEVICE = SimpleNamespace(name="Paper GPU", arch=find_arch("sm_90a"), multiprocessors=4)
DEFAULT = rw.GemmConfig(block_m=64, block_n=32, block_k=32, threads=128, stages=2, group=100)
WRONG, IDLE, BROKEN = 1, 2, 3  # Any other group is the kernel's time in microseconds.
FLAGS = "-t f16 -m 24 -n 40 -k 32 -transB=true\n"


@pytest.fixture
def gpu(paper_gpu, monkeypatch):
    gpu = paper_gpu
    gpu.groups, gpu.seen = [], []

    def launcher(scratch, call):
        group = call.kernel.config.group
        a, b, c = (scratch.view(Buffer(x.array, *astuple(x.layout), True)) for x in call.views)

        def launch():
            gpu.clock += group
            gpu.seen += [x.data_ptr() for x in (a, b, c)]
            if group != IDLE:
                c.copy_(a.double() @ b.double() + (group == WRONG))

        return lambda number: launch() if gpu.graph is None else gpu.graph.append(launch)

    def astuple(layout):
        return layout.shape, layout.strides, layout.dtype, layout.device

    def compile_on_paper(variants, on_result):
        for number, variant in enumerate(variants):
            on_result(number, "no luck" if variant.config.group == BROKEN else None)

    monkeypatch.setattr(Scratch, "launcher", launcher)
    monkeypatch.setattr(tuner, "compile_apart", compile_on_paper)
    monkeypatch.setattr(GemmFamily, "configs", lambda *_: [dataclasses.replace(DEFAULT, group=x) for x in gpu.groups])
    return gpu


def tune(gpu, *groups):
    gpu.groups = groups
    (result,) = rw.tune(np.ones((24, 32), np.float16), np.ones((40, 32), np.float16).T)
    return result


def test_the_fastest_right_candidate_wins_and_each_other_has_a_reason(gpu, store_file):
    result = tune(gpu, 100, WRONG, IDLE, BROKEN, 120, 80, 90, 95, 150)
    assert (result.winner.config.group, result.winner.microseconds) == (80, pytest.approx(80))
    reasons = [candidate.rejection for candidate in result.candidates]
    assert reasons[0] == "25.0% slower than the winner" and reasons[3] == "did not compile: no luck"
    assert all(x.startswith("wrong: 960 of 960 elements") for x in reasons[1:3]) and reasons.count(None) == 1
    key = GemmKey(1, 24, 40, 32, "f16", "f16", "mk", "nk", None)
    assert store.read(store_file) == [store.Entry("Paper GPU", "sm_90a", key, result.winner.config, 80.0)]


@pytest.mark.parametrize(("noise", "challenger", "winner"), [(0, 995, 1000), (0, 980, 980), (0.05, 980, 1000)])
def test_a_winner_beats_the_default_by_more_than_the_noise(gpu, noise, challenger, winner):
    gpu.noise = itertools.cycle([1 - noise, 1, 1 + noise])
    result = tune(gpu, 1000, challenger)
    assert result.winner.config.group == winner
    assert winner == challenger or "within the noise" in result.candidates[1].rejection


def test_an_earlier_winner_defends_its_place(gpu):
    assert [tune(gpu, 100, challenger).winner.config.group for challenger in (80, 90, 70)] == [80, 80, 70]


def test_the_callers_arrays_and_random_numbers_are_left_alone(gpu):
    torch, gpu.groups = gpu.torch, (100, 80)
    arrays = [torch.tensor(x) for x in ([[1.0, 2.0]], [[2.0, 0.0], [0.0, 2.0]], [[7.0, 7.0]])]
    before, state = [x.clone() for x in arrays], torch.get_rng_state()
    rw.tune(*arrays[:2], out=arrays[2])
    assert all(map(torch.equal, arrays, before)) and torch.equal(state, torch.get_rng_state())
    assert gpu.seen and not {x.data_ptr() for x in arrays} & set(gpu.seen)


def test_later_calls_use_the_winner_and_a_warm_one_does_not_ask(gpu, monkeypatch):
    configs, place, library = [], Device("cuda"), SimpleNamespace(launched=lambda written: None)
    shapes = [((24, 32), (32, 1)), ((32, 40), (1, 32)), ((24, 40), (40, 1))]
    layouts = tuple(layout_of(*x, matmul.as_dtype("f16"), place) for x in shapes)
    monkeypatch.setattr(matmul, "target_at", lambda _: Target(DEVICE.arch, DEVICE.multiprocessors, DEVICE.name))
    monkeypatch.setattr(matmul, "read_arrays", lambda *_: (library, None, 0, (0, 0, 0), layouts))
    monkeypatch.setattr(Program, "launch", lambda program, *_: configs.append(first_kernel_of(program)))
    rw.matmul(0, 0, out=0)
    winner = tune(gpu, 100, 80).winner.config
    rw.matmul(0, 0, out=0)
    monkeypatch.delattr(store, "tuned_config")
    rw.matmul(0, 0, out=0)
    assert [kernel.config == winner for kernel in configs] == [False, True, True]


@pytest.mark.parametrize(
    ("groups", "status", "verdict", "stored"),
    [
        ((100, 80, BROKEN), 0, "1.250 times as fast as the default", 1),
        ((100, 120), 0, "the default stays", 1),
        ((100, WRONG), 1, "the default stays", 1),
        ((BROKEN, 80), 1, "the default failed", 1),
        ((WRONG, BROKEN), 1, "no candidate was right", 0),
    ],
)
def test_the_command(gpu, tmp_path, capsys, groups, status, verdict, stored):
    gpu.groups, named = groups, tmp_path / "named.json"
    (tmp_path / "flags.txt").write_text(FLAGS)
    assert main(["tune", str(tmp_path / "flags.txt"), "--store", str(named)]) == status
    title, *lines, last = capsys.readouterr().out.splitlines()
    assert title == f"line-1: 24x40x32 f16 to f16 mk,nk: {verdict}" and len(lines) == len(groups)
    assert last == f"stored {stored} of 1 problems in {named}" and len(store.read(named)) == stored


def test_a_terminal_shows_progress(gpu, monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    tune(gpu, 100, 80)
    assert "matmul (1 of 1): checking and timing" in capsys.readouterr().err


def test_workers_compile_the_candidates_and_outlive_a_failure(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKWISE_CACHE_DIR", str(tmp_path))
    configs = [dataclasses.replace(DEFAULT, stages=99), dataclasses.replace(DEFAULT, group=DEFAULT.group + 1), DEFAULT]
    run_all = workers.run_all
    monkeypatch.setattr(GemmFamily, "configs", lambda *_: configs)
    monkeypatch.setattr(tuner, "compile_apart", compile_apart)
    monkeypatch.setattr(workers, "run_all", lambda jobs, *rest: run_all([os.abort, *jobs[1:]], *rest))
    monkeypatch.setattr(compilation, "run_passes", None)
    result = tune(gpu)
    unfit, fatal, last = (candidate.rejection for candidate in result.candidates)
    assert unfit.startswith("did not compile: ArgumentError: the config does not fit")
    assert fatal == "did not compile: the compiler's process ended with status -6" and last is None
    assert kernel_for(result.problem, DEVICE.arch, DEFAULT).binary.startswith(b"\x7fELF")


def test_a_large_product_is_checked_whole_in_pieces(gpu, monkeypatch):
    monkeypatch.setattr(checks, "_PIECE", 200)
    gpu.groups = 100, WRONG
    (result,) = rw.tune(np.ones((3, 25, 32), np.float16), np.ones((3, 32, 41), np.float16))
    assert result.winner is result.default and "3075 of 3075 elements" in result.candidates[1].rejection


def test_a_strided_column_is_stored_under_its_own_key(gpu):
    gpu.groups, x = (100, 80), np.ones((32, 32), np.float16)
    for a, b in [(x, x[:, :1]), (x[:, :1], x[:1])]:
        layouts = read_arrays((a, b), "ab")[-1]
        assert rw.tune(a, b)[0].problem == matmul.key_of_call(layouts, None, None)


def test_without_a_gpu(monkeypatch, capsys):
    a = np.ones((8, 8), np.float16)
    with pytest.raises(rw.DeviceError, match="tuning needs a GPU, and these arrays are on the host"):
        rw.tune(a, a)
    monkeypatch.setitem(
        sys.modules, "torch", SimpleNamespace(__version__="2", cuda=SimpleNamespace(is_available=lambda: False))
    )
    assert main(["tune", "gemm"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["absent.csv"], {}, "cannot read the suite absent.csv"),
        (["gemm"], {"precision": "tf32"}, "a file describes its own problems"),
        (["gemm"], {"candidates": 0}, "candidates must be a positive integer"),
        (["gemm"], {"seconds": float("nan")}, "seconds must be above 0"),
        ([np.ones((2, 3))], {}, "cannot use b"),
        ([np.ones((2, 3))] * 2, {}, "a has k = 3, but b has k = 2"),
        ([np.ones((2, 0)), np.ones((0, 2))], {}, "nothing to tune"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.tune(*arguments, **options)
