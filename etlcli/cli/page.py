"""`etl inspect` as one HTML page, which runs no script and loads nothing."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from etlcli.cli.descriptions import CHOICE_HEADINGS, choice_rows, distinct, percent, shown
from etlcli.cli.terminal import as_text

_STYLE = """
:root { color-scheme: light dark; --mark: #3b74c4; --faint: #8884 }
body { font: 14px/1.45 system-ui, sans-serif; margin: 2em auto; padding: 0 1em; max-width: 92em }
h1, h2, .top td { overflow-wrap: anywhere } section { overflow-x: auto }
main { display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(min(100%, 28em), 1fr)) }
section { border: 1px solid var(--faint); border-radius: 6px; padding: .8em 1em; min-width: 0 }
h1 { font-size: 1.4em } h2 { font-size: 1.05em; margin: 0 } h3 { font-size: 1em; margin: .8em 0 .2em }
p { margin: .3em 0 } p > small { display: inline-block; margin-right: 1em } small { opacity: .75; font-weight: normal }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: 1px 4px; unicode-bidi: plaintext } th { font-weight: normal; opacity: .75 }
td:first-child, th:first-child { text-align: left } td + td { white-space: nowrap }
svg { width: 100%; display: block; fill: var(--mark) } text { fill: currentColor; font-size: 10px }
polyline { fill: none; stroke: var(--mark); stroke-width: 1.5 } line { stroke: var(--faint) }
td svg { width: 7em; height: .9em; display: inline }
"""
_WIDTH, _HEIGHT = 320, 80


class _Markup(str):
    """Any other string is text."""


def _tag(name: str, *children: Any, **attributes: Any) -> _Markup:
    def markup(child: Any) -> str:
        return child if isinstance(child, _Markup) else escape(as_text(str(child)))

    given = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return _Markup(f"<{name}{given}>{''.join(map(markup, children))}</{name}>")


def as_html(title: str, data: dict[str, Any]) -> str:
    """In ASCII, so that it survives any locale."""
    body = [_tag("h1", title)]
    if "columns" in data:
        summary = _tag("p", f"{data['rows']:,} rows and {len(data['columns']):,} columns. ~ marks an estimate.")
        body += [summary, _tag("main", *(_tag("section", *_column(column)) for column in data["columns"]))]
    if "vocabularies" in data:
        body += [_tag("h1", "Vocabularies"), _tag("main", *map(_vocabulary, data["vocabularies"]))]
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"{_tag('title', f'etl inspect {title}')}<style>{_STYLE}</style>{_tag('body', *body)}</html>"
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]], **attributes: str) -> _Markup:
    head = [_tag("tr", *(_tag("th", heading) for heading in headings))] * bool(headings)
    return _tag("table", *head, *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows), **attributes)


def _column(column: dict[str, Any]) -> Iterator[_Markup]:
    yield _tag("h2", column["name"], " ", _tag("small", column["type"]))
    if "top" not in column:
        yield _tag("p", "No op takes this type.")
        return
    facts = [f"{percent(column['missing_share'])} missing", f"{distinct(column)} distinct"]
    if column["distinct"] >= 100 and column["top_percent_share"] is not None:
        facts.append(f"the top 1% take {percent(column['top_percent_share'])}")
    yield _tag("p", ", ".join(facts))
    yield from _spread(column)
    if column["top"]:
        yield _tag("h3", "Top values")
        yield _table([], (_top_row(x, column) for x in column["top"]), **{"class": "top"})
    if "lengths" in column:
        yield _tag("h3", "List lengths")
        yield from _spread(column["lengths"])


def _top_row(top: dict[str, Any], column: dict[str, Any]) -> list[Any]:
    bar = _tag("rect", width=f"{top['count'] / column['top'][0]['count']:.1%}", height="100%")
    return [shown(top["value"], 80), _tag("svg", bar, aria_hidden="true"), percent(top["count"] / column["count"])]


def _plot(label: str, marks: Iterable[_Markup], left: str, right: str) -> _Markup:
    axis = [
        _tag("line", x2=_WIDTH, y1=_HEIGHT, y2=_HEIGHT),
        _tag("text", left, y=_HEIGHT + 12),
        _tag("text", right, x=_WIDTH, y=_HEIGHT + 12, text_anchor="end"),
    ]
    return _tag("svg", *marks, *axis, viewBox=f"-4 -4 {_WIDTH + 8} {_HEIGHT + 20}", role="img", aria_label=label)


def _spread(column: dict[str, Any]) -> Iterator[_Markup]:
    if not column.get("quantiles"):
        return
    edges, counts = [shown(edge, 30) for edge in column["histogram"]["edges"]], column["histogram"]["counts"]
    step, bars = _WIDTH / len(counts), []
    for i, count in enumerate(counts):
        height = count and max(round(_HEIGHT * count / max(counts), 1), 1.5)  # Any bin with a value shows.
        tip = _tag("title", f"{count:,} from {edges[i]}")
        bars.append(
            _tag("rect", tip, x=round(i * step, 1), y=_HEIGHT - height, width=round(step - 1, 1), height=height)
        )
    yield _plot("Histogram", bars, edges[0], edges[-1])
    figures = {f"{float(key):.0%}": value for key, value in column["quantiles"].items()}
    figures |= {key: column[key] for key in ("mean", "std", "skewness") if column.get(key) is not None}
    yield _tag("p", *(_tag("small", f"{key}: ", _tag("b", shown(value, 30))) for key, value in figures.items()))


def _vocabulary(vocabulary: dict[str, Any]) -> _Markup:
    choices = sorted(vocabulary["choices"], key=lambda choice: choice["size"])
    low, high = choices[0]["size"], choices[-1]["size"]
    points = [
        (round(_WIDTH * math.log(x["size"] / low) / math.log(high / low), 1), round(_HEIGHT * (1 - x["traffic"]), 1))
        for x in choices * (low < high)
    ]
    marks = [_tag("polyline", points=" ".join(f"{x},{y}" for x, y in points)), _tag("text", "all traffic", y=6)]
    marks += [_tag("circle", cx=x, cy=y, r=2.5) for x, y in points]
    return _tag(
        "section",
        _tag("h2", ", ".join(vocabulary["columns"]), " ", _tag("small", f"dimension {vocabulary['dimension']}")),
        *[_plot("Traffic kept, by ids on a log scale", marks, f"{low:,} ids", f"{high:,} ids")] * bool(points),
        _table(CHOICE_HEADINGS, choice_rows(vocabulary)),
    )
