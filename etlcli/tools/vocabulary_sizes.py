"""What each freq_threshold or max_size would keep of a fitted vocabulary, and what its embeddings would take."""

from typing import Any

from etlcli.stats.coverage import Coverage
from etlcli.stats.vocabulary import Vocabulary
from etlcli.store.workspace import Workspace
from etlcli.workflow.fitted import Fitted

_THRESHOLDS = [1, 2, 3, 5, 10, 15, 20, 50, 100, 1000, 10_000]
_SIZES = [10**power for power in range(9, 0, -1)]


def coverage_of(fitted: Fitted, vocabulary: Vocabulary) -> Coverage:
    return Coverage.of(vocabulary, Workspace.for_reading(fitted.folder))


def vocabulary_sizes(fitted: Fitted, dimension: int) -> list[dict[str, Any]]:
    """Only limits tighter than the fit's own, as it has not stored the keys that it left out."""
    columns: dict[str | None, list[str]] = {}
    for column in fitted.manifest.output.columns:
        columns.setdefault(column.vocabulary, []).append(column.name)
    return [
        {"columns": columns[fit.file], **_choices(fit, coverage_of(fitted, fit), dimension)}
        for fit in fitted.manifest.statistics.values()
        if isinstance(fit, Vocabulary) and fit.file in columns
    ]


def _choices(vocabulary: Vocabulary, coverage: Coverage, dimension: int) -> dict[str, Any]:
    def choice(setting: str, value: int | None, keys: int) -> dict[str, Any]:
        size = vocabulary.first_id + keys
        return {
            "setting": setting,
            "value": value,
            "size": size,
            "traffic": coverage.traffic(keys),
            "new_traffic": coverage.new_traffic(keys),
            "bytes": 4 * dimension * size,
        }

    choices = [choice("as fitted", None, vocabulary.size)]
    for threshold in _THRESHOLDS:
        if 0 < (keys := coverage.keys_from(threshold)) < choices[-1]["size"] - vocabulary.first_id:
            choices.append(choice("freq_threshold", threshold, keys))
    for size in _SIZES:
        if 0 < (keys := size - vocabulary.first_id) < vocabulary.size:
            choices.append(choice("max_size", size, keys))
    return {"keys": vocabulary.size, "occurrences": coverage.occurrences, "dimension": dimension, "choices": choices}
