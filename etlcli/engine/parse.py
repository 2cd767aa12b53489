"""The pass that turns an input's text files into Parquet, a task for each file."""

from collections.abc import Collection
from functools import partial

from etlcli.engine.budget import share_out
from etlcli.engine.runner import Runner
from etlcli.engine.settings import Settings
from etlcli.io.folders import Draft
from etlcli.io.inputs import Input

_PARSER_BYTES = 64 << 20
"""DuckDB's buffers, for each thread."""


def parse_text(
    source: Input, columns: list[str], keys: Collection[str], settings: Settings, runner: Runner, draft: Draft
) -> dict[str, list[str]]:
    """The Parquet files for each text file. Values of the `keys` columns are told apart exactly."""
    if (text := source.text) is None:
        return {}
    from etlcli.io.text_input import ParsedFile

    budget = share_out(settings.processes(runner, "cpu"), settings.workers, _PARSER_BYTES)
    parsed: dict[str, ParsedFile] = {}
    waiting = list(text.files)
    while waiting:
        parser = text.parser(columns, source.declared, keys)
        threads = max(budget.threads // len(waiting), 1) if runner.is_local else 1
        estimates = [text.files[path].estimated_rows for path in waiting]
        with runner.stage(
            "parse", None if None in estimates else sum(filter(None, estimates)), budget.threads
        ) as stage:
            tasks = []
            for path, rows in zip(waiting, estimates, strict=True):
                parse = partial(parser.parse, text.files[path], draft.spill, budget.batch_bytes, threads, stage.advance)
                tasks.append(stage.add_once(draft.spill_journal, ["parse", path, parser.inferred], rows or 0, parse))
            parsed |= {path: ParsedFile(*result) for path, result in zip(waiting, stage.compute(tasks), strict=True)}
        waiting = text.stale(parsed)
    return {path: file.parts for path, file in parsed.items()}
