"""The packages are layers. Imports inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "python").rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            yield from (name if (name := f"{node.module}.{x.name}") in MODULES else node.module for x in node.names)


IMPORTS = {module: set(imports_of(path)) for module, path in MODULES.items()}


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_imports_point_up_the_table_of_packages():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## The packages")[2].partition("## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    rows = {name: row for row, cell in enumerate(cells) for name in re.findall(r"\w+", cell)}
    rows[""] = rows["api"] + 0.5  # The names that `rockwise` itself exports.

    def row_of(module):
        return rows[[*module.split("."), ""][1]]

    pairs = [(module, other) for module, others in IMPORTS.items() for other in others if module != "rockwise.__main__"]
    assert not [(module, other) for module, other in pairs if row_of(other) > row_of(module)]


def test_library_kernels_use_only_the_public_language():
    """Beside it they have the builder, assumptions and workspaces, for several launches and variants."""
    package = ROOT / "python" / "rockwise"
    for path in (*(package / "kernels").rglob("*.py"), *(package / "ops").glob("*.py")):
        text = path.read_text()
        imported = set(re.findall(r"^ *from (mlir|rockwise\.(?:ir|passes|lang\.\w+))\b", text, re.MULTILINE))
        assert imported <= {f"rockwise.lang.{x}" for x in ("assumptions", "module_builder", "workspaces")}, path
        assert not re.findall(r"\._(?:distribution|registers|holding|empty|in|viewed|resolved|buffer)\b", text), path
