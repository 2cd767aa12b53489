"""The jobs behind the commands: plan, fit, transform and run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import etlcli
from etlcli.engine.engine import Engine
from etlcli.engine.fit import Kept, bytes_of, fit_pass
from etlcli.engine.parse import parse_text
from etlcli.engine.runner import Runner
from etlcli.engine.settings import Settings
from etlcli.engine.transform import transform_pass
from etlcli.errors import EtlError, suggestion
from etlcli.expr.nodes import input_names
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.inputs import Input
from etlcli.io.options import OptionError
from etlcli.io.parquet_output import OutputOptions
from etlcli.stats.base import Fit
from etlcli.store import files
from etlcli.workflow.fitted import WORKFLOW_FOLDER, Fitted, load_schema, save_fitted
from etlcli.workflow.graph import INPUT, Graph
from etlcli.workflow.plan import Plan, make_plan
from etlcli.workflow.schema import OutputSchema


@dataclass(frozen=True)
class Result:
    schema: OutputSchema
    device: str | None  # None if a resumed run found the work done


def plan(graph: Graph, inputs: Sequence[str]) -> Plan:
    """The types of undeclared text columns are those of the first rows."""
    source = _open(graph, inputs)
    first = make_plan(graph, source.fields(), {})
    return make_plan(graph, source.sampled_fields(first.input_columns(), first.key_columns(), certain=False), {})


def fit(
    graph: Graph, inputs: Sequence[str], output: Destination, settings: Settings, options: OutputOptions | None = None
) -> Result:
    """Write the fitted workflow, or with `options` the transformed rows, with the workflow in `_workflow`."""
    with settings.runner() as runner:
        source = _open(graph, inputs)
        first = make_plan(graph, source.fields(), {})
        columns = first.input_columns()
        # Files that disagree, and text where an op needs a number, are refused before any work.
        make_plan(graph, source.sampled_fields(columns, first.key_columns(), certain=True), {})
        if options:
            options.check([field for field, _ in first.outputs])

        def build(draft: Draft) -> Engine:
            parsed = parse_text(source, columns, first.key_columns(), settings, runner, draft)
            fields = source.fields(columns)
            current = make_plan(graph, fields, {})
            if options:
                options.check([field for field, _ in current.outputs])
            folder = f"{draft.folder}/{WORKFLOW_FOLDER}" if options else draft.folder
            files.make_folder(folder)
            engine = Engine(settings, runner, source.dataset(parsed, fields, columns), draft, folder)
            fits: dict[str, Fit] = {}
            kept: Kept = {}
            passes = len(current.passes())
            for number in range(passes):
                name = "fit" if passes == 1 else f"fit {number + 1}/{passes}"
                learnt, seen = fit_pass(engine, name, current.passes()[0], kept, keep=options is not None)
                fits, kept = fits | learnt, kept | seen
                current = make_plan(graph, fields, fits)
            outputs = [field for field, _ in current.outputs]
            workflow_id = save_fitted(folder, graph, fields, fits, outputs, engine.dataset.rows)
            if options:
                by_expr = {current.requests[key].inputs[i]: runs for (key, i), runs in kept.items()}
                transform_pass(engine, current.outputs, options, by_expr, bytes_of(kept))
                OutputSchema.of(outputs, engine.dataset.rows, workflow_id, options.partition_by).save(draft.folder)
            return engine

        job = {"workflow": graph.as_data(), "output flags": options and asdict(options)}
        return _built(output, job, source, [graph.document.name], [], settings, runner, build)


def transform(
    fitted: Fitted, inputs: Sequence[str], output: Destination, settings: Settings, options: OutputOptions
) -> Result:
    graph, fits, workflow_id = fitted.graph, fitted.manifest.statistics, fitted.manifest.output.workflow_id
    # Selectors resolve against the fit's columns, so a new column in this input changes nothing.
    first = make_plan(graph, fitted.input_fields, fits)
    if first.passes():
        raise EtlError(f'{fitted.path}: is damaged: it lacks the statistic "{next(iter(first.passes()[0]))}"')
    with settings.runner() as runner:
        source = _open(graph, inputs, fitted=True)
        present = _computable_outputs(first, source, settings)
        columns = input_names(expr for field, expr in first.outputs if field.name in present)
        keys = first.key_columns()
        source.expect(fitted.input_fields, keys)
        source.fields(columns)  # Files that disagree are refused before any work.
        options.check([field for field, _ in first.outputs if field.name in present])

        def build(draft: Draft) -> Engine:
            parsed = parse_text(source, columns, keys, settings, runner, draft)
            fields = source.fields_as_fitted(fitted.input_fields, columns, keys)
            outputs = [feature for feature in make_plan(graph, fields, fits).outputs if feature.field.name in present]
            written = [field for field, _ in outputs]
            options.check(written)
            engine = Engine(settings, runner, source.dataset(parsed, fields, columns), draft, fitted.folder)
            transform_pass(engine, outputs, options, {}, 0)
            OutputSchema.of(written, engine.dataset.rows, workflow_id, options.partition_by).save(draft.folder)
            return engine

        job = {"workflow": [workflow_id, graph.as_data()], "output flags": asdict(options)}
        return _built(output, job, source, [], [fitted.path], settings, runner, build)


def _built(
    output: Destination,
    job: Mapping[str, Any],
    source: Input,
    read_here: Sequence[str],
    read_by_tasks: Sequence[str],
    settings: Settings,
    runner: Runner,
    build: Callable[[Draft], Engine],
) -> Result:
    device = None

    def checked_build(draft: Draft) -> None:
        nonlocal device
        # One file of each folder shows whether a worker has the folder.
        samples = {path.rpartition("/")[0]: files.absolute(path) for path in [*source.paths, *read_by_tasks]}
        runner.require_shared(list(samples.values()), [draft.folder, draft.spill])
        device = build(draft).workspace.device

    whole_job = {**job, "input": source.fingerprint(), "version of etl": etlcli.__version__}
    inputs = [*source.paths, *read_here, *read_by_tasks]
    build_folder(output, whole_job, checked_build, settings.progress, inputs, settings.spill_dir, not runner.is_local)
    return Result(load_schema(output.path), device)


def _open(graph: Graph, inputs: Sequence[str], fitted: bool = False) -> Input:
    try:
        return Input(inputs, graph.options, fitted)
    except OptionError as error:
        raise graph.document.error((INPUT, *error.path), str(error)) from None


def _computable_outputs(plan: Plan, source: Input, settings: Settings) -> set[str]:
    """All of them, except targets whose columns the input lacks."""
    offered = set(source.names)
    for name in plan.input_columns(with_targets=False):
        if name not in offered:
            raise EtlError(f'{source.paths[0]}: has no column "{name}"; {suggestion(name, source.names)}')
    present = {field.name for field, expr in plan.outputs if offered.issuperset(input_names([expr]))}
    if not present:
        raise EtlError(f"{source.paths[0]}: has none of the workflow's columns")
    if absent := [field.name for field, _ in plan.outputs if field.name not in present]:
        settings.progress.note(f"The input lacks the target {', '.join(absent)}, so the output does too.")
    return present
