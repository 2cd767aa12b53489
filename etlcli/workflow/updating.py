"""`etl update`: new keys get ids after the old ones, and all else stays as it was unless it is to be fitted again."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from etlcli.engine.engine import Engine
from etlcli.engine.folding import Request
from etlcli.engine.settings import Settings
from etlcli.errors import EtlError, suggestion
from etlcli.expr.analysis import input_names, table_of
from etlcli.io.folders import Destination, Draft
from etlcli.stats.base import Fit
from etlcli.stats.continued import Continued
from etlcli.stats.counts import Counts
from etlcli.stats.key_file import KeyFile
from etlcli.stats.vocabulary import Vocabulary
from etlcli.workflow import jobs
from etlcli.workflow.deltas import write_delta
from etlcli.workflow.fitted import PROFILE_FILE, FitFile, Fitted, copy_files, key_files, load_fitted, save_fitted
from etlcli.workflow.learning import Learning
from etlcli.workflow.plan import Plan
from etlcli.workflow.planner import Columns, Situation, make_plan
from etlcli.workflow.sources import Rows, Sources, opened


class Growth(NamedTuple):
    columns: list[str]
    before: int  # ids in use
    after: int
    size: int  # of the slot
    is_full: bool
    left_out: int  # how many more of all the keys counted are out of vocabulary


def update(
    fitted: Fitted,
    rows: Rows,
    tables: Mapping[str, Rows],
    refit: Sequence[str],
    output: Destination,
    settings: Settings,
) -> list[Growth]:
    graph, manifest, growing = fitted.graph, fitted.manifest, _vocabularies(fitted)
    renewed = _renewed(fitted, refit, tables)
    if not growing and not renewed:
        raise EtlError("the workflow has no vocabulary to go on with; name what to fit again with --refit")
    _require_room(fitted, growing)
    frozen = {key: fit for key, fit in manifest.statistics.items() if key not in growing and key not in renewed}
    # The new rows come after those of the fit, which gives them their folds and their negatives.
    situation = Situation("train", False, (0,), (manifest.output.rows,))

    def planned(columns: Columns, fits: Mapping[str, Fit]) -> Plan:
        plan = make_plan(graph, columns, fits, situation, is_fit=True)
        requests = {key: _continued(x, manifest.statistics.get(key), fitted.folder) for key, x in plan.requests.items()}
        return replace(plan, requests=requests)

    first = planned(fitted.columns, frozen)
    learnt = [x for request in first.waiting.values() for x in request.inputs]
    with settings.runner() as runner:
        needed = {name: input_names(learnt, table=name) for name in ["", *tables]}
        sources = Sources({name: opened(graph, name, {"": rows, **tables}[name], x) for name, x in needed.items()})
        for name, source in sources.inputs.items():
            source.expect(fitted.columns[name])
            for column in (column for column in needed[name] if column not in source.names):
                raise EtlError(f'{source.paths[0]}: has no column "{column}"; {suggestion(column, source.names)}')

        def build(draft: Draft) -> Engine:
            columns, datasets = sources.read(needed, first, fitted.columns, settings, runner, draft)
            engine = Engine(settings, runner, datasets[""], draft, draft.folder)
            seen = zip(sources.inputs[""].contents(), engine.dataset.rows_per_input, strict=True)
            new_files = [FitFile(fingerprint=fingerprint, rows=count) for fingerprint, count in seen]
            _require_uncounted(fitted, sources.inputs[""].paths, new_files)
            copy_files([*(each.file for each in key_files(frozen)), PROFILE_FILE], fitted.folder, draft.folder)
            learning = Learning(engine, datasets, lambda fits: planned(columns, fits), frozen)
            learning.learn(then_transform=False)
            fields = [field for field, _ in make_plan(graph, columns, learning.fits).outputs]
            offsets = {(column.name, column.id_offset or 0) for column in manifest.output.columns}
            if changed := {(field.name, field.id_offset) for field in fields} ^ offsets:
                raise EtlError(f'the new rows would add, drop or move the column "{min(changed)[0]}"; fit anew')
            ancestors = [*manifest.output.lineage.ancestors, manifest.output.workflow_id]
            fits = manifest.statistics | learning.fits  # A vocabulary that no output needs any more stays.
            idle = {key: fit for key, fit in fits.items() if key not in learning.fits}
            copy_files([each.file for each in key_files(idle)], fitted.folder, draft.folder)
            total, counted = manifest.output.rows + engine.dataset.rows, manifest.fit_files + new_files
            save_fitted(draft.folder, graph, columns, fits, fields, total, counted, manifest.missing_marks, ancestors)
            write_delta(fitted, load_fitted(draft.folder, graph=graph))
            return engine

        job = {"workflow": [manifest.output.workflow_id, graph.as_data(), sorted(renewed)]}
        jobs.built(graph, output, job, sources, [], [fitted.path], settings, runner, build)
    return _growths(fitted, load_fitted(output.path, graph=graph))


def _vocabularies(fitted: Fitted) -> dict[str, Vocabulary]:
    return {key: x for key, x in fitted.manifest.statistics.items() if isinstance(x, Vocabulary) and x.gives_ids}


def _continued(request: Request, earlier: Fit | None, folder: str) -> Request:
    """A file keeps its name, which the plan could otherwise give to another."""
    request = replace(request, file_stem=earlier.stem) if isinstance(earlier, KeyFile) else request
    if isinstance(earlier, Vocabulary) and earlier.gives_ids and isinstance(counts := request.statistic, Counts):
        return replace(request, statistic=Continued(**vars(counts), earlier=earlier, earlier_folder=folder))
    return request


def _renewed(fitted: Fitted, nodes: Sequence[str], tables: Mapping[str, Rows]) -> set[str]:
    """The statistics to learn from the new rows alone, or from a new side table."""
    graph, growing = fitted.graph, _vocabularies(fitted)
    requests = {x: r for x, r in fitted.plan(graph, Situation()).requests.items() if x in fitted.manifest.statistics}
    sources = {key: table_of(request.inputs) for key, request in requests.items()}
    renewed = {key for key, request in requests.items() if request.refreshed and sources[key] in tables}
    for table in set(tables) - {sources[key] for key in renewed}:
        raise EtlError(f'no join here reads the table "{table}"; a vocabulary keeps the ids that it was fitted with')
    for name in nodes:
        graph.restricted_to([name])
        prefixes = tuple(f"{name}/{i}/" for i in range(len(graph.nodes[name].ops)))
        if not (own := {key for key in requests if key.startswith(prefixes) and not sources[key]} - growing.keys()):
            raise EtlError(f'--refit: the node "{name}" learns nothing from the rows but ids, and those never move')
        renewed |= own
    return renewed


def _require_room(fitted: Fitted, growing: Mapping[str, Vocabulary]) -> None:
    """Vocabularies that lie end to end cannot grow without moving the ids after them."""
    columns = {column.vocabulary: column for column in fitted.manifest.output.columns if column.id_range}
    requests = fitted.plan(fitted.graph, Situation()).requests
    for key, vocabulary in growing.items():
        if (column := columns.get(vocabulary.file)) and not vocabulary.is_full:
            end = (column.id_offset or 0) + vocabulary.first_id + vocabulary.size
            if any(other.id_range == column.id_range and other.id_offset == end for other in columns.values()):
                raise EtlError(f"{requests[key].subject} is in a single_table, so it needs a capacity to grow")
    ordered = sorted(growing.values(), key=lambda x: x.first_id)
    for before, after in pairwise(ordered):
        if after.unused_ids and after.first_id == before.first_id + before.size:
            raise EtlError("the imported vocabularies lie end to end in one table, so they have no room to grow")


def _require_uncounted(fitted: Fitted, paths: Sequence[str], new: Sequence[FitFile]) -> None:
    counted = {file.fingerprint: "a file that this workflow has counted already" for file in fitted.manifest.fit_files}
    for path, file in zip(paths, new, strict=True):
        if file.rows and file.fingerprint in counted:
            raise EtlError(f"{path}: has the content of {counted[file.fingerprint]}, and would be counted twice")
        counted[file.fingerprint] = path


def _growths(before: Fitted, after: Fitted) -> list[Growth]:
    growths, old = [], _vocabularies(before)
    for key, new in _vocabularies(after).items():
        columns = [column for column in after.manifest.output.columns if column.vocabulary == new.file]
        used = old[key].first_id + old[key].size, new.first_id + new.size
        size = max((column.cardinality or 0 for column in columns), default=used[1])
        names = [column.name for column in columns] or [key.rpartition("/")[2]]
        growths.append(Growth(names, *used, size, new.is_full, new.rare_count - old[key].rare_count))
    return growths
