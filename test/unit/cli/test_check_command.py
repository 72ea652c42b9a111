"""`rockwise check`, in the simulator."""

import multiprocessing
import platform
import re

import pytest

import rockwise as rw
from rockwise.base.errors import DeviceError
from rockwise.cli import check_command
from rockwise.cli.check import runner
from rockwise.cli.check.cases import Case, cases_for
from rockwise.cli.check.report import anonymous
from rockwise.cli.main import main
from rockwise.fusion import compiled_graph
from rockwise.kernels.families import FAMILIES, family_of
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import find_arch
from support import faulty_cases


def test_it_goes_on_after_each_kind_of_failure(monkeypatch, capfd):
    names = ["crashing", "right", "raising", "wrong"]
    cases = [Case(name, getattr(faulty_cases, name), (2, 8)) for name in names]
    monkeypatch.setattr(check_command, "cases_for", lambda arch, small: cases)
    assert main(["check", "--simulate", "--arch", "gfx1102"]) == 1
    heading, lines, verdict = capfd.readouterr().out.split("\n\n")
    assert f"Rockwise  {rw.__version__}\n" in heading and "gfx1102" in heading and "run in the simulator" in heading
    crashed, right, raised, wrong = (re.split(r"  +", line) for line in lines.splitlines())
    assert crashed[:2] == ["CRASH", "crashing, 2x8"] and "Killed" in crashed[2]
    assert right == ["ok", "right, 2x8", "relative error 0.0e+00"]
    assert raised == ["ERROR", "raising, 2x8", "OSError: cannot read faulty_cases.py"]
    assert wrong[0] == "WRONG" and "of 16 elements are wrong" in wrong[2]
    assert verdict == "FAIL: 1 of 4 cases are right\n"


def test_a_card_whose_arch_stands_in_for_its_own_is_checked_with_both(monkeypatch, capsys):
    target, tried = Target(find_arch("sm_100"), 4, None, find_arch("sm_103a")), []

    def outcomes(cases, target, seconds):
        tried.append((target.arch.name, seconds))
        yield runner.Outcome("TIMEOUT" if target.arch.stand_in else "ok", "")

    for name, value in {"first_gpu": lambda: 0, "open_device": lambda _: None, "target_at": lambda _: target}.items():
        monkeypatch.setattr(check_command, name, value)
    monkeypatch.setattr(check_command, "outcomes", outcomes)
    assert main(["check", "--only", "gemm f64", "--timeout", "7"]) == 1
    assert tried == [("sm_100", 7), ("sm_103a", 7)]
    assert re.search(r"\nok .*\n\nAs sm_103a, .*\nTIMEOUT .*\n\nFAIL: 1 of 2 cases", capsys.readouterr().out)


def test_a_case_that_hangs_is_ended():
    cases, before = [Case("hanging", faulty_cases.hanging, (1,))] * 2, multiprocessing.active_children()
    assert [x.status for x in runner.outcomes(cases, Target(find_arch("gfx942"), 4, None), 0.1)] == ["TIMEOUT"] * 2
    assert set(multiprocessing.active_children()) <= set(before)


def test_the_cases_are_right_and_reach_every_family(monkeypatch):
    """Of cases that differ only in their options, one runs."""
    arch, reached = find_arch("gfx950"), set()
    monkeypatch.setattr(compiled_graph, "family_of", lambda group: reached.add(found := family_of(group)) or found)
    for case in {getattr(case.make, "func", case.make): case for case in cases_for(arch, small=True)}.values():
        assert runner.run_case(case, Target(arch, 4, None)).status == "ok", case
    assert reached == set(FAMILIES)


@pytest.mark.parametrize(
    ("arch", "special"),
    [("gfx942", {"e4m3fnuz", "e5m2fnuz", "tf32"}), ("gfx1200", {"e4m3", "e5m2"}), ("gfx1151", set())],
)
def test_each_arch_gets_the_dtypes_that_it_has(arch, special):
    titles = [case.title.split() for case in cases_for(find_arch(arch), small=False)]
    assert {title[1] for title in titles if title[0] == "gemm"} == {"f64", "f32", "f16", "bf16", "i8"} | special


def test_with_no_gpu_nothing_is_said_to_pass(monkeypatch, capsys):
    def no_gpu():
        raise DeviceError("found no GPU: no driver")

    monkeypatch.setattr(check_command, "first_gpu", no_gpu)
    assert main(["check"]) == 1
    output, errors = capsys.readouterr()
    assert not output and "found no GPU: no driver\nNothing was checked" in errors and "--simulate" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--arch gfx942", "--arch needs --simulate"),
        ("--simulate --arch gfx1030", "unknown arch"),
        ("--simulate --only gemm gem2", "no case starts with 'gem2'; the cases start with pointwise"),
        ("--simulate --timeout 0", "--timeout must be above 0"),
    ],
)
def test_bad_usage(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_no_path_or_host_name_is_reported(monkeypatch):
    monkeypatch.setenv("HOME", "/users/kim lee")
    monkeypatch.setattr(platform, "node", lambda: "node7.example.org")
    text = "/users/kim lee/my work/a.py:3: '/opt/kim/ld.lld' failed in /users/kim lee on node7, at 1/2 of km/kn"
    assert anonymous(text) == "a.py:3: 'ld.lld' failed in ~ on HOST, at 1/2 of km/kn"
