"""Rewrites the tables and the plot of docs/performance.md from the results of `rockwise bench --json`.

python tools/write_performance_tables.py gemm=gemm.json memory=memory.json fusions=fusions.json
"""

import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(results: dict[str, Any]) -> str:
    lines = [f"{results['gpu']}, {results['software']}.", ""]
    if results["copy_speed"]:
        lines[0] += f" A copy ran at {results['copy_speed']:.2f} TB/s."
    peers = [peer["name"] for peer in results["rows"][0]["peers"]]
    heads = ["Row", "Problem", *(f"{peer}, µs" for peer in peers), "Rockwise, µs", results["unit"], "Ratio"]
    lines += ["| " + " | ".join(heads) + " |", "|---|---|" + "--:|" * (len(heads) - 2)]
    classes: dict[str, list[float]] = {}
    for row in results["rows"]:
        problem, ours = row["problem"], row["rockwise"][0]
        sizes = problem.get("shape") or [problem[axis] for axis in ("batch", "m", "n", "k")][problem["batch"] == 1 :]
        layouts = f" {problem['a_layout']},{problem['b_layout']}" if "a_layout" in problem else ""
        times = [f"{1e6 * side['seconds']:.1f}" for side in (*row["peers"], ours)]
        rate = "" if problem["group"] == "epilogue" else f"{ours['rate']:.{0 if ours['rate'] > 20 else 2}f}"
        cells = problem["name"], f"{'x'.join(map(str, sizes))} {problem['dtype']}{layouts}", *times, rate
        lines.append("| " + " | ".join([*cells, f"{ours['ratio']:.2f}"]) + " |")
        classes.setdefault(problem["group"] or "all rows", []).append(ours["ratio"])
    means = (f"{name} {statistics.geometric_mean(ratios):.2f}" for name, ratios in classes.items())
    return "\n".join([*lines, "", f"Geometric means: {', '.join(means)}."])


def plot(results: dict[str, Any]) -> str:
    """A pair of bars for each row."""
    rows, left, width, pitch, top = results["rows"], 130, 520, 26, 48
    scale = width / max(side["rate"] for row in rows for side in (row["library"], row["rockwise"][0]))
    colours = {rows[0]["library"]["name"]: "#9aa3ad", "Rockwise": "#1f6fb2"}
    parts = [f'<text x="{left}" y="18" font-weight="bold">{escape(results["unit"])} on {escape(results["gpu"])}</text>']
    for place, (name, colour) in enumerate(colours.items()):
        parts.append(f'<rect x="{left + 90 * place}" y="27" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{left + 90 * place + 14}" y="36">{escape(name)}</text>')
    for place, row in enumerate(rows):
        y, sides = top + place * pitch, (row["library"], row["rockwise"][0])
        parts.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(row["problem"]["name"])}</text>')
        for offset, side, colour in zip((0, 10), sides, colours.values(), strict=True):
            parts.append(
                f'<rect x="{left}" y="{y + offset}" width="{side["rate"] * scale:.1f}" height="10" fill="{colour}"/>'
            )
        end = left + scale * max(side["rate"] for side in sides) + 6
        parts.append(f'<text x="{end:.1f}" y="{y + 14}">{sides[1]["rate"]:.0f} ({sides[1]["ratio"]:.2f}x)</text>')
    size = f'width="{left + width + 100}" height="{top + pitch * len(rows) + 8}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


def main() -> None:
    page = DOCS / "performance.md"
    text = page.read_text()
    for suite, path in (argument.split("=") for argument in sys.argv[1:]):
        results = json.loads(Path(path).read_text())
        text = re.sub(rf"(<!-- {suite} -->\n).*?(<!-- end -->)", rf"\1{table(results)}\n\2", text, flags=re.DOTALL)
        if suite == "gemm":
            (DOCS / "images" / "gemm-speed.svg").write_text(plot(results))
    page.write_text(text)


if __name__ == "__main__":
    main()
