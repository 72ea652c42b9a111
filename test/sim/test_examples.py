"""Runs the examples, and the Python in the pages on the kernel language. Each checks its own results."""

import re
import runpy
from pathlib import Path

import pytest

from rockwise import lang as rl

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", ["first-kernel.md", "language.md"])
def test_page(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py")


def test_every_name_of_the_language_is_documented():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("language.md", "math.md"))
    assert [name for name in rl.__all__ if not re.search(rf"`(rl\.)?{name}[`(]", text)] == []
