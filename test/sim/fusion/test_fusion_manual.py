"""docs/fusion.md is true."""

import re
from pathlib import Path

import rockwise as rw
from rockwise.graph.tensor import Tensor

PAGE = (Path(__file__).parents[3] / "docs" / "fusion.md").read_text(encoding="utf-8")


def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len(examples) >= 4
    exec("\n".join(examples), {})


def test_the_listed_functions_exist():
    rows = re.findall(r"^\| \w+ \| `([\w ]+)` \|$", PAGE, re.MULTILINE)
    assert len(rows) >= 9
    assert set(" ".join(rows).split()) <= set(rw.__all__)


def test_the_members_of_a_tensor_are_listed():
    table = PAGE.partition("Tensors have the operators")[2].partition("\n## ")[0]
    listed = set(" ".join(re.findall(r"`([\w ]+)[^`]*`", table)).split())
    assert listed == {name for name in dir(Tensor) if not name.startswith("_")} - {"node", "of_input"}
