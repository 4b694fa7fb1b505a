"""Turn the JSON of fused_moe.py into the table and the chart of docs/performance.md.

Needs matplotlib and PyTorch, but no GPU.
"""

import argparse
import itertools
import json
import math
from pathlib import Path

import matplotlib
from analysis import Row, headline, shape_means
from matplotlib.figure import Figure
from problem import COMPARISONS, NAMED_SHAPES

# Mid-tones on no background, which show on a white page and on a black one.
INK = "#747c86"
COLORS = ("#3b82d6", "#d9701a", "#1f9e78", "#c45bb0", "#a08c14")
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "font.sans-serif": ["DejaVu Sans"],
    "grid.alpha": 0.25,
    "lines.markersize": 5,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "",  # the same ids in every run
}


def microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def timing(result: Row | None) -> str:
    if result is None:
        return "-"
    return microseconds(result["us"]) if result["correct"] else "wrong"


def table(shapes: dict[str, list[Row]], comparison: str) -> str:
    columns = {"ours": "Ours", **COMPARISONS[comparison].peers}
    header = ["Shape (E, k, H, I)", "Tokens", "Floor", *columns.values(), "Speed-up"]
    lines = [header, ["---"] + ["---:"] * (len(header) - 1)]
    for label, rows in shapes.items():
        title = f"{label} {tuple(NAMED_SHAPES[label])}" if label in NAMED_SHAPES else label
        for row in rows:
            cell = [title if row is rows[0] else "", str(row["tokens"])]
            times = [timing(row["results"].get(name)) for name in columns]
            speedup = f"{row['speedup']:.2f}" if row["speedup"] else "-"
            lines.append([*cell, microseconds(row["floor_us"]), *times, speedup])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def over_floor(row: Row) -> float:
    ours = row["results"].get("ours")
    return ours["us"] / row["floor_us"] if ours and ours["correct"] else math.nan


@matplotlib.rc_context(STYLE)
def draw(shapes: dict[str, list[Row]], comparison: str, caption: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    looks = zip(itertools.cycle(COLORS), itertools.cycle("os^D"))
    for (label, rows), (color, marker) in zip(shapes.items(), looks, strict=False):
        tokens, look = [row["tokens"] for row in rows], {"color": color, "marker": marker}
        left.plot(tokens, [row["speedup"] or math.nan for row in rows], label=label, **look)
        right.plot(tokens, [over_floor(row) for row in rows], **look)
    left.set_title(f"Speed-up over the best {comparison} peer (higher is better)")
    right.set_title("Our time over the floor (lower is better)")
    ticks = sorted({row["tokens"] for rows in shapes.values() for row in rows})
    for axes in (left, right):
        axes.set(xscale="log", xlabel="Tokens")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.axhline(1, color=INK, linestyle="--", linewidth=1)
        axes.grid(axis="y")
    figure.legend(title=caption, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the output of fused_moe.py")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()

    run = json.loads(args.results.read_text())
    shapes: dict[str, list[Row]] = {}
    for row in run["rows"]:
        shapes.setdefault(row["shape"], []).append(row)
    for rows in shapes.values():
        rows.sort(key=lambda row: row["tokens"])
    routing = f"routing with skew {run['skew']}" if run["skew"] else "uniform routing"
    caption = f"{run['machine']['gpu']}, {routing}"
    comparison = run.get("comparison", "exact")
    print(caption)
    for title, speedup in (headline(run["rows"]) | shape_means(run["rows"])).items():
        print(f"{title}: {speedup:.2f}x")
    print(f"\n{table(shapes, comparison)}")
    if args.chart:
        draw(shapes, comparison, caption, args.chart)


if __name__ == "__main__":
    main()
