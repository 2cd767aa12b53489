"""Turns the suite's results in docs/figures into the chart and the tables of docs/performance.md."""

import csv
from itertools import groupby
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path("docs")
PEERS = ("DuckDB", "Polars", "cuDF")
FASTER, SLOWER = "#2a78b5", "#d1622b"


def results(device):
    with (DOCS / f"figures/{device}.csv").open() as file:
        return list(csv.DictReader(file))


def ratio_of(row):
    """The best peer's time over etl's."""
    times = [float(row[name]) for name in PEERS if row[name] and not row[name].startswith("over")]
    return min(times) / float(row["call"]) if times else None


def shown(value):
    return value if not value or str(value).startswith("over") else f"{float(value):.2f}"


def tables(rows):
    headings = {
        "small_command": "10,000 rows: command",
        "small_call": "10,000 rows: call",
        "command": "Command",
        "call": "Call",
        **{name: name for name in PEERS},
        "floor": "Floor",
        "ratio": "Ratio",
        "bytes": "Bytes",
    }
    lines = []
    for group, members in groupby(rows, lambda row: row["group"]):
        members = [row | {"ratio": ratio_of(row) or ""} for row in members]
        names = [name for name in headings if any(row[name] for row in members)]
        lines += [f"| {group} | {' | '.join(map(headings.get, names))} |", "|---" * (len(names) + 1) + "|"]
        for row in members:
            cells = {name: shown(row[name]) for name in names}
            cells |= {"ratio": f"**{cells['ratio']}**"} if row["ratio"] and row["ratio"] < 1 else {}
            lines.append(f"| {row['case']} | {' | '.join(cells.values())} |")
        lines.append("")
    return "\n".join(lines)


def chart(rows, path):
    ranked = sorted((ratio, row["case"]) for row in rows if (ratio := ratio_of(row)))
    figure = Figure((10, 0.1 * len(ranked) + 1), layout="constrained")
    half = len(ranked) // 2
    for axes, part in zip(figure.subplots(1, 2), (ranked[half:], ranked[:half]), strict=True):
        ratios, names = zip(*part, strict=True)
        axes.barh(names, [x - 1 for x in ratios], left=1, color=[FASTER if x >= 1 else SLOWER for x in ratios])
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks := [1 / 16, 1 / 4, 1 / 2, 1, 2, 4, 8], ["1/16", "1/4", "1/2", "1", "2", "4", "8"])
        axes.set(xlim=(ticks[0] * 0.8, ticks[-1]), ylim=(-1, len(part)), axisbelow=True)
        axes.tick_params(labelsize=8, left=False)
        axes.grid(axis="x", color="#e4e4e4")
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle("The faster of DuckDB and Polars over etl's time, on two cores. Above 1, etl is faster", size=11)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    page = (DOCS / "performance.md").read_text()
    for device in ("cpu", "gpu"):
        start, end = f"<!-- {device}.csv -->", "<!-- end -->"
        before, rest = page.split(start)
        _, after = rest.split(end, 1)
        page = f"{before}{start}\n\n{tables(results(device))}\n{end}{after}"
    (DOCS / "performance.md").write_text(page)
    chart(results("cpu"), DOCS / "figures/cpu.svg")


if __name__ == "__main__":
    main()
