"""Rewrites the generated parts of docs/dialect.md and docs/passes.md: python tools/write_dialect_reference.py

The ops come from the dialect's definition and its comments, and the passes from the pass table and its docstrings.
Whatever stands above a page's marker is written by hand, and is kept.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path

from rockwise.ir.context import dialect_source
from rockwise.ir.dialect import Definition, definitions
from rockwise.passes.base import Pass
from rockwise.passes.pipeline import PIPELINE

DOCS = Path(__file__).parents[1] / "docs"
MARKER = "<!-- tools/write_dialect_reference.py writes the rest of this page. -->\n"

_HEADING_OR_OP = re.compile(
    r"^  // # (?P<heading>.*)|(?P<comment>(?:^  //.*\n)+)  irdl\.operation @(?P<name>\w+)(?P<body>(?s:.*?))^  }",
    re.MULTILINE,
)
_KINDS = {"dense_array": "array<i64>", "any": "scalar or vector"}


def ops_reference() -> Iterator[str]:
    for match in _HEADING_OR_OP.finditer(dialect_source()):
        if match["heading"]:
            yield f"## {match['heading']}"
        else:
            definition = definitions()[f"rock.{match['name']}"]
            yield f"### `{definition.name}`"
            yield re.sub(r"(?m)^  // ?", "", match["comment"]).strip()
            if rows := list(_parts(definition, match["body"])):
                yield _table(["Name", "Role", "Type", "Notes"], rows)
            yield f"Last stage: `{definition.stage}`." + " It is pure." * definition.is_pure


def _parts(op: Definition, body: str) -> Iterator[list[str]]:
    constraints = dict(re.findall(r'(%\w+) = irdl\.(?:base "[!#]builtin\.|is )?([\w.!]+)', body))
    bound = re.findall(r'(\w+)(?::|" =) (?:optional |variadic )?(%\w+)', body)
    types = {name: _KINDS.get(constraints[value], constraints[value]) for name, value in bound}
    types = {name: f"`{kind}`" if "<" in kind else kind for name, kind in types.items()}
    for name, count in op.operands.items():
        effects = [word for word, names in (("read", op.reads), ("written", op.writes)) if name in names]
        yield [f"`{name}`", "operand", types[name], ", ".join([count] * (count != "single") + effects)]
    yield from ([f"`{name}`", "result", types[name], ""] for name in op.results)
    yield from ([f"`{name}`", "region", "", ""] for name in op.regions)
    yield from ([f"`{name}`", "attribute", types[name], "required"] for name in op.required)
    for name, default in op.defaults.items():
        kind = {bool: "unit", int: "integer", float: "float", str: "string", tuple: "array"}[type(default)]
        others = "".join(f", or `{json.dumps(choice)}`" for choice in op.choices.get(name, ())[1:])
        yield [f"`{name}`", "attribute", kind, "off by default" if default is False else _default(default) + others]


def _default(value: object) -> str:
    return f"`{json.dumps(value)}` by default"


def passes_reference() -> Iterator[str]:
    for stage, steps in PIPELINE.items():
        if steps:
            yield f"## To the `{stage}` stage"
            yield "\n".join(f"{number}. {_step(step)}" for number, step in enumerate(steps, 1))
        for each in dict.fromkeys(step for step in steps if isinstance(step, Pass)):
            yield f"### `--{each.flag}`"
            yield inspect.cleandoc(each.__doc__)
            if options := [[f"`{x.name.replace('_', '-')}`", f"`{x.default}`"] for x in dataclasses.fields(each)]:
                yield _table(["Option", "Default"], options)


def _step(step: object) -> str:
    return f"[`--{step.flag}`](#--{step.flag})" if isinstance(step, Pass) else f"Upstream's `{step}`"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def pages() -> dict[Path, str]:
    """What each page should hold."""
    generated = {DOCS / "dialect.md": ops_reference(), DOCS / "passes.md": passes_reference()}
    return {
        path: path.read_text(encoding="utf-8").partition(MARKER)[0] + "\n".join([MARKER, *(f"{x}\n" for x in parts)])
        for path, parts in generated.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
