"""What `pyproject.toml` promises to those who install the package."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_the_bindings_of_cuda_12_and_13_are_both_admitted():
    (bindings,) = (x for x in map(Requirement, PROJECT["dependencies"]) if x.name == "cuda-bindings")
    assert "12.9.4" in bindings.specifier
    assert "13.0.0" in bindings.specifier


def test_the_readme_and_the_classifiers_name_the_pythons_that_are_admitted():
    admitted = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(40)))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"Python\W+(3\.\d+) to (3\.\d+)", readme)) == {(admitted[0], admitted[-1])}
    assert re.findall(r"Python :: (3\.\d+)", "\n".join(PROJECT["classifiers"])) == admitted
