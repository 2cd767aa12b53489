"""What `inspect` and `check` print, and the wording that the page shares."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from dask.utils import format_bytes

from etlcli.cli.terminal import print_table

if TYPE_CHECKING:
    from etlcli.tools.checking import Report

CHOICE_HEADINGS = ["setting", "ids", "traffic kept", "of new rows", "embeddings"]
_BARS, _ASCII_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_POINTS = {"Numbers and list lengths": ["min", "25%", "50%", "75%", "max", "skew"], "Times": ["min", "50%", "max"]}


def shown(value: Any, width: int = 24) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 or abs(value) > 1e15 else f"{value:.0f}"
    text = str(value)
    return text if len(text) <= width else f"{text[: width - 1]}…"


def percent(share: float) -> str:
    """Never rounded to none or all."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}".replace(".0%", "%")


def distinct(column: dict[str, Any]) -> str:
    return f"{'' if column['exact'] else '~'}{column['distinct']:,}"


def choice_rows(vocabulary: dict[str, Any]) -> list[list[str]]:
    return [
        [
            x["setting"] if x["value"] is None else f"{x['setting']}: {x['value']}",
            f"{x['size']:,}",
            percent(x["traffic"]),
            percent(x["new_traffic"]),
            format_bytes(x["bytes"]),
        ]
        for x in vocabulary["choices"]
    ]


def print_inspection(data: dict[str, Any]) -> None:
    if columns := data.get("columns"):
        print_table(
            f"{data['rows']:,} rows, {len(columns):,} columns",
            ["column", "type", "missing", "distinct", "top 10", "top values"],
            ([x["name"], x["type"], *(_frequencies(x) if "top" in x else [])] for x in columns),
            unbroken=["missing", "distinct", "top 10"],
        )
        spreads = {x["name"]: x for x in columns} | {
            f"len({x['name']})": x["lengths"] for x in columns if "lengths" in x
        }
        for title, points in _POINTS.items():
            rows = [
                [name, *_spread(x, points)]
                for name, x in spreads.items()
                if x.get("quantiles") and isinstance(x["min"], str) == (title == "Times")
            ]
            if rows:
                print_table(title, ["column", *points, "histogram"], rows, unbroken=["histogram"])
        if not all(x.get("exact", True) for x in columns):
            click.echo("~ marks an estimate. That column's quantiles and top values are from a sample.")
    for vocabulary in data.get("vocabularies", ()):
        title = f"{', '.join(vocabulary['columns'])}: {vocabulary['keys']:,} keys, dimension {vocabulary['dimension']}"
        print_table(title, CHOICE_HEADINGS, choice_rows(vocabulary))
    if data.get("vocabularies") == [] and not columns:
        click.echo("The workflow has no vocabularies.")


def _frequencies(column: dict[str, Any]) -> list[str]:
    top = ", ".join(f"{shown(x['value'])} ({percent(x['count'] / column['count'])})" for x in column["top"][:3])
    return [percent(column["missing_share"]), distinct(column), percent(column["top_share"]), top]


def _spread(column: dict[str, Any], points: Sequence[str]) -> list[str]:
    figures = column | {f"{float(key):.0%}": value for key, value in column["quantiles"].items()}
    figures["skew"] = "" if column.get("skewness") is None else f"{column['skewness']:z.1f}"
    counts, bars = column["histogram"]["counts"], _BARS if "utf" in sys.stdout.encoding.lower() else _ASCII_BARS
    histogram = "".join(bars[math.ceil(8 * count / max(*counts, 1))] for count in counts)  # Any value shows.
    return [*(shown(figures[x], 30) for x in points), histogram]


def print_check(report: "Report") -> None:
    findings = [x for x in report.findings if x.drift or x.check == "schema"]
    if findings:
        rows = (
            [
                x.column or "",
                x.check,
                "drift" if x.drift else "note",
                x.message,
                "" if x.limit is None else f"{x.limit:g}",
            ]
            for x in findings
        )
        print_table("Findings", ["column", "check", "", "finding", "limit"], rows, unbroken=["check", "", "limit"])
    failed = sum(x.drift for x in report.findings)
    verdict = f"Drift in {failed} of" if failed else "No drift in"
    click.echo(
        f"{verdict} {len(report.findings)} checks of {report.rows:,} rows against workflow {report.workflow_id}."
    )
