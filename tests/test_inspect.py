import datetime
import json
import math
import os
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from helpers import Refused, close, etl, one_node
from scipy import stats

from etlcli.stats import description

HOSTILE = ["<script>document.title='ran'</script>", '"><img src=x onerror=alert(1)>', "[red]a[/red]\x1b[31m\u202e"]


def inspected(job, *inputs, flags=()):
    data = json.loads(etl("inspect", *map(job.file, inputs), "--json", *job.flags, *flags).stdout)
    return data | {column["name"]: column for column in data.get("columns", ())}


def test_every_figure_is_exact(job):
    random = np.random.default_rng(0)
    numbers, keys = random.exponential(size=60).round(1), [f"key number {x}" for x in random.zipf(1.5, 60)]
    table = {"x": [*numbers, None, math.nan], "k": [*keys, None, None]}
    data = inspected(job, {name: x[:20] for name, x in table.items()}, {name: x[20:] for name, x in table.items()})
    x, k, ranked = data["x"], data["k"], sorted(Counter(keys).items(), key=lambda item: (-item[1], item[0]))
    assert (data["rows"], x["missing"], x["missing_share"], x["distinct"]) == (62, 2, 2 / 62, len(set(numbers)))
    expected = [numbers.min(), numbers.max(), numbers.mean(), numbers.std(ddof=1), stats.skew(numbers)]
    assert close([x[name] for name in ("min", "max", "mean", "std", "skewness")], expected)
    assert x["quantiles"] == {q: np.quantile(numbers, float(q), method="inverted_cdf") for q in x["quantiles"]}
    assert x["histogram"]["counts"] == np.histogram(numbers, x["histogram"]["edges"])[0].tolist()
    assert [(top["value"], top["count"]) for top in k["top"]] == ranked[:10]
    assert (k["distinct"], k["exact"], k["top_percent_share"]) == (len(ranked), True, ranked[0][1] / 60)


def test_lists_times_large_ids_and_odd_columns(job):
    days = [datetime.date(2024, 1, day) for day in (3, 1, 2)]
    odd = pa.array([[[1]], None, []])
    table = {"l": [[1, None, 1], None, []], "t": days, "id": [2**62 + 1, 1, 1], "odd": odd, "none": [None] * 3}
    data = inspected(job, table | {"f": [math.inf, 1.0, 3.0], "b": [True, False, True]})
    lists, lengths = data["l"], data["l"]["lengths"]
    assert (lists["missing"], lists["missing_elements"], lists["distinct"], lengths["min"], lengths["max"]) == (
        1,
        1,
        1,
        0,
        3,
    )
    assert (data["t"]["min"], data["t"]["quantiles"]["0.5"], data["id"]["max"]) == (
        "2024-01-01",
        "2024-01-02",
        2**62 + 1,
    )
    assert data["odd"] == {"name": "odd", "type": "list<list<int64>>"} and data["none"]["missing_share"] == 1
    assert (data["f"]["infinite"], data["f"]["mean"], data["b"]["top"][0]) == (1, 2, {"value": True, "count": 2})


def test_estimates_are_close_and_the_same_however_it_runs(one_job, monkeypatch):
    monkeypatch.setattr(description, "EXACT_UP_TO", 100_000)
    random = np.random.default_rng(1)
    keys = np.where(random.random(400_000) < 0.2, 7, random.integers(0, 2**40, 400_000))
    file = one_job.file({"k": keys, "s": pa.array(keys).cast(pa.string())}, row_group_size=50_000)
    data, again = inspected(one_job, file), inspected(one_job, file, flags=["--workers", 5, "--batch-rows", "7K"])
    for name in ("k", "s"):
        assert not data[name]["exact"] and close(again[name], data[name])
        assert abs(data[name]["distinct"] / len(set(keys)) - 1) < 0.03
        assert [str(top["value"]) for top in data[name]["top"]] == ["7"] and abs(data[name]["top_share"] - 0.2) < 0.01
    assert abs((keys <= data["k"]["quantiles"]["0.75"]).mean() - 0.75) < 0.01
    assert close([data["k"]["max"], data["k"]["skewness"]], [int(keys.max()), float(stats.skew(keys))])


def test_text_without_a_header_and_chosen_columns(one_job):
    file = one_job.text("7\tab\n9\t\n")
    assert [x["name"] for x in inspected(one_job, file, flags=["--columns", "*2"])["columns"]] == ["column_2"]
    workflow = one_job.text(one_node(names=["a", "b"], types={"a": "string"}))
    assert inspected(one_job, file, flags=["--workflow", workflow])["a"]["type"] == "string"
    with pytest.raises(Refused, match='no column "z"'):
        inspected(one_job, file, flags=["--columns", "z"])


def test_what_each_limit_would_keep_is_what_a_fit_with_it_keeps(one_job):
    keys, later = (np.random.default_rng(seed).zipf(1.3, 20_000) for seed in (2, 3))
    [vocabulary] = inspected(one_job, one_job.fit(one_node("Categorify"), keys), flags=["--dimension", 16])[
        "vocabularies"
    ]
    assert {choice["setting"] for choice in vocabulary["choices"]} == {"as fitted", "freq_threshold", "max_size"}
    for choice in vocabulary["choices"][::3]:
        setting = f"{choice['setting']}: {choice['value']}" if choice["value"] else ""
        out = one_job.run(one_node(f"Categorify: {{{setting}}}"), keys)
        assert [choice["size"]] == out.sizes and choice["bytes"] == 64 * out.sizes[0]
        assert choice["traffic"] == pytest.approx(np.mean(np.array(out["x"]) > 2))
        assert abs(choice["new_traffic"] - np.mean(np.array(one_job.transform(out.folder, later)["x"]) > 2)) < 0.015


def test_values_stay_text_in_the_terminal(one_job):
    shown = etl("inspect", one_job.file({HOSTILE[2]: [HOSTILE[2]] * 2, "n": [1, 2]}), *one_job.flags).stdout
    assert shown.count("[red]a[/red]\\x1b[31m") == 2 and "\x1b" not in shown and "\u202e" not in shown and "██" in shown


@pytest.mark.slow
def test_the_page_in_a_browser(one_job):
    if not (browser := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    table = {HOSTILE[0]: [HOSTILE[0], HOSTILE[0], HOSTILE[1], "é" * 500], "n": [1, 1, 2, 3], "k": [5, 5, 6, 7]}
    workflow = "nodes: {a: {exclude: [k]}, k: {columns: [k], ops: [Categorify]}}\noutput: [a, k]"
    path = one_job.text(etl("inspect", one_job.run(workflow, table).folder, "--html", *one_job.flags).stdout, ".html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page(viewport={"width": 400, "height": 800})
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()] and not complaints and page.title().startswith("etl inspect")
        assert page.locator("script, img").count() == 0 and page.get_by_text(HOSTILE[1], exact=True).is_visible()
        assert page.locator("h2").first.inner_text() == f"{HOSTILE[0]} string"
        bars = page.get_by_role("img", name="Histogram").first.locator("rect").all()
        heights = [bar.bounding_box()["height"] for bar in bars]
        assert heights == pytest.approx([2 * heights[1], heights[2], heights[2]]) and heights[2] > 20
        assert page.get_by_role("img", name="Traffic kept").locator("circle").count() == 2
        assert page.get_by_role("row", name="freq_threshold: 2").inner_text().split("\t")[1:3] == ["4", "50%"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
