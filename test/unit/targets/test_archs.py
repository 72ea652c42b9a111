import re
from pathlib import Path

import pytest

from rockwise.base.errors import ArgumentError
from rockwise.targets.archs import ARCHS, find_arch


@pytest.mark.parametrize("name", ARCHS)
def test_an_arch_is_found_by_its_name_in_any_case_or_by_itself(name):
    assert find_arch(name) is find_arch(name.upper()) is find_arch(ARCHS[name]) is ARCHS[name]
    assert str(ARCHS[name]) == name


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("sm_90", "sm_90a"),
        ("sm90", "sm_90a"),
        (" sm-90A\n", "sm_90a"),
        ("compute_80", "sm_80"),
        ("sm_100", "sm_100"),
        ("sm_103", "sm_100"),
        ("sm100a", "sm_100a"),
        ("sm_120a", "sm_120"),
        ("nvptx64-nvidia-cuda:sm_89", "sm_89"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("amdgcn-amd-amdhsa:gfx942", "gfx942"),
        ("amdgcn-amd-amdhsa--gfx90a:xnack+", "gfx90a"),
    ],
)
def test_usual_spellings(spelling, name):
    assert find_arch(spelling).name == name


@pytest.mark.parametrize("spelling", ["", "sm_70", "sm_9", "sm_900", "gfx90", "gfx9420", "gfx942:fast+", 90, None])
def test_an_unknown_arch_is_refused_with_the_list(spelling):
    with pytest.raises(ArgumentError, match=r"unknown arch .*; the archs are gfx908 .* sm_120"):
        find_arch(spelling)


def test_the_manual_has_the_ptx_version_of_each_arch():
    page = (Path(__file__).parents[3] / "docs" / "targets.md").read_text()
    rows = re.findall(r"^\| (`sm_.*?) \| (\d)\.(\d) \|", page, re.MULTILINE)
    stated = {name: int(major + minor) for names, major, minor in rows for name in re.findall(r"\w+", names)}
    assert stated == {arch.name: arch.ptx_version for arch in ARCHS.values() if arch.vendor == "nvidia"}
