"""Rewrites the tables and the plots of docs/performance.md from the results of `rockwise bench --json`.

python tools/write_performance_tables.py models=models.json gemm=gemm.json memory=memory.json

Each name is that of a table's marker in the page.
"""

import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parents[1] / "docs"


class Bars(NamedTuple):
    name: str
    theirs: float
    ours: float
    label: str


def markdown(heads: list[str], rows: list[list[str]], words: int) -> list[str]:
    """The first columns hold words, and the others numbers."""
    lines = ["| " + " | ".join(cells) + " |" for cells in (heads, *rows)]
    return [lines[0], "|" + "---|" * words + "--:|" * (len(heads) - words), *lines[1:]]


def kernel_table(results: dict[str, Any]) -> list[str]:
    peers = [peer["name"] for peer in results["rows"][0]["peers"]]
    heads = ["Row", "Problem", *(f"{peer}, µs" for peer in peers), "Rockwise, µs", results["unit"], "Ratio"]
    rows, classes = [], dict[str, list[float]]()
    for row in results["rows"]:
        problem, ours = row["problem"], row["rockwise"][0]
        times = [f"{1e6 * side['seconds']:.1f}" for side in (*row["peers"], ours)]
        rate = "" if problem["group"] == "epilogue" else f"{ours['rate']:.{0 if ours['rate'] > 20 else 2}f}"
        rows.append([problem["name"], row["description"], *times, rate, f"{ours['ratio']:.2f}"])
        classes.setdefault(problem["group"] or "all rows", []).append(ours["ratio"])
    means = (f"{name} {statistics.geometric_mean(ratios):.2f}" for name, ratios in classes.items())
    return [*markdown(heads, rows, 2), "", f"Geometric means: {', '.join(means)}."]


def model_table(results: dict[str, Any]) -> list[str]:
    def milliseconds(seconds: float | None) -> str:
        return "" if seconds is None else f"{1e3 * seconds:.2f}"

    heads = ["Model", "Back end", "Called, ms", "Replayed, ms", "Peak, MiB", "Ratio", "As called"]
    rows = []
    for row in results["rows"]:
        for place, (name, side) in enumerate(row["sides"].items()):
            ratios = [f"{ratio:.2f}" for ratio in side["ratios"].values()] if side["ratios"] else ["", ""]
            times = map(milliseconds, (side["called_seconds"], side["replayed_seconds"]))
            rows.append(["" if place else row["problem"]["name"], name, *times, str(side["peak_bytes"] >> 20), *ratios])
    means = (
        f"{x['best']:.2f} against {peer}, and {x['called']:.2f} as called"
        for peer, x in results["geometric_means"].items()
    )
    return [*markdown(heads, rows, 2), "", f"Geometric means at fixed lengths: {'; '.join(means)}."]


def gemm_bars(results: dict[str, Any]) -> list[Bars]:
    sides = [(row["problem"]["name"], row["library"], row["rockwise"][0]) for row in results["rows"]]
    return [Bars(name, x["rate"], y["rate"], f"{y['rate']:.0f} ({y['ratio']:.2f}x)") for name, x, y in sides]


def model_bars(results: dict[str, Any]) -> list[Bars]:
    ratios = [(row["problem"]["name"], row["sides"]["Inductor"]["ratios"]["best"]) for row in results["rows"]]
    return [Bars(name, 1, ratio, f"{ratio:.2f}x") for name, ratio in ratios]


def plot(title: str, peer: str, rows: list[Bars]) -> str:
    """A pair of bars for each row."""
    left, width, pitch, top = 130, 520, 26, 48
    scale, colours = width / max(max(x.theirs, x.ours) for x in rows), {peer: "#9aa3ad", "Rockwise": "#1f6fb2"}
    parts = [f'<text x="{left}" y="18" font-weight="bold">{escape(title)}</text>']
    for place, (name, colour) in enumerate(colours.items()):
        parts.append(f'<rect x="{left + 90 * place}" y="27" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{left + 90 * place + 14}" y="36">{escape(name)}</text>')
    for place, row in enumerate(rows):
        y, lengths = top + place * pitch, (row.theirs * scale, row.ours * scale)
        parts.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(row.name)}</text>')
        for offset, length, colour in zip((0, 10), lengths, colours.values(), strict=True):
            parts.append(f'<rect x="{left}" y="{y + offset}" width="{length:.1f}" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{left + max(lengths) + 6:.1f}" y="{y + 14}">{row.label}</text>')
    size = f'width="{left + width + 100}" height="{top + pitch * len(rows) + 8}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


def main() -> None:
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, path in (argument.split("=") for argument in sys.argv[1:]):
        results = json.loads(Path(path).read_text())
        card, lines = results["gpu"], kernel_table(results) if "unit" in results else model_table(results)
        copy = f" A copy ran at {speed:.2f} TB/s." if (speed := results.get("copy_speed")) else ""
        table = "\n".join([f"{card}, {results['software']}.{copy}", "", *lines])
        text = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1{table}\n\2", text, flags=re.DOTALL)
        if name == "gemm":
            picture = plot(f"{results['unit']} on {card}", results["rows"][0]["library"]["name"], gemm_bars(results))
            (DOCS / "images" / "gemm-speed.svg").write_text(picture)
        elif name == "models":
            picture = plot(f"Speed beside Inductor's on {card}", "Inductor", model_bars(results))
            (DOCS / "images" / "model-speed.svg").write_text(picture)
    page.write_text(text)


if __name__ == "__main__":
    main()
