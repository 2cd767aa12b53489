"""The pass that parses an input's raw files: a task for each file, and threads within a large one."""

from collections.abc import Collection
from functools import partial

from etlcli.engine.budget import share_out
from etlcli.engine.runner import Runner
from etlcli.engine.settings import Settings
from etlcli.io.folders import Draft
from etlcli.io.inputs import Input
from etlcli.store.arrow_parts import Stored

_PARSER_BYTES = 32 << 20
"""Arrow's buffers, for each thread."""
_SMALLEST_BLOCK_BYTES = 1 << 17
_MOST_NOTES = 5


def parse_raw(
    source: Input, columns: list[str], keys: Collection[str], settings: Settings, runner: Runner, draft: Draft
) -> dict[str, list[Stored]]:
    """The parts of each raw file. Values of the `keys` columns are told apart exactly."""
    if (raw := source.raw) is None:
        return {}
    from etlcli.io.raw.conversion import Converted

    processes = settings.processes(runner, "cpu")
    budget = share_out(processes, settings.workers, _PARSER_BYTES)
    raw.seen = raw.sampled(columns, source.declared, keys)
    converted: dict[str, Converted] = {}
    waiting, sizes = list(raw.files), source.sizes
    while waiting:
        converter, total = raw.converter(columns, source.declared, keys), sum(sizes[path] for path in waiting) + 1
        estimates = [raw.files[path].estimated_rows for path in waiting]
        rows = None if None in estimates else sum(filter(None, estimates))
        with runner.stage("parse", rows, budget.threads) as stage:
            tasks = []
            for path, estimate in zip(waiting, estimates, strict=True):
                threads = max(min(round(budget.threads * sizes[path] / total), budget.threads // len(processes)), 1)
                # Without an estimate it is compressed, and holds several times its size.
                even = sizes[path] * (8 if estimate is None else 1) // threads + _SMALLEST_BLOCK_BYTES
                size = max(min(budget.batch_bytes // 2, even), 1)
                convert = partial(converter.convert, raw.files[path], draft.spill, size, threads, stage.advance)
                name = ["parse", path, columns, converter.seen]
                tasks.append(stage.add_once(draft.spill_journal, name, estimate or 0, convert))
            converted |= {path: Converted(*result) for path, result in zip(waiting, stage.compute(tasks), strict=True)}
        waiting = raw.stale(converted, keys)
    of_files = [note for path, file in converted.items() for note in [*raw.files[path].notes, *file.notes]]
    for notes in (of_files, raw.notes_on(columns, keys)):
        for note in notes[:_MOST_NOTES] + [f"And {len(notes) - _MOST_NOTES:,} more such."] * (len(notes) > _MOST_NOTES):
            settings.progress.note(note)
    return {path: [Stored(*part) for part in file.parts] for path, file in converted.items()}
