"""The jobs behind the commands: plan, fit, transform and run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from etlcli import dtypes
from etlcli.engine.engine import Engine
from etlcli.engine.passes import Passes
from etlcli.engine.runner import Runner
from etlcli.engine.sampling import Sampler
from etlcli.engine.settings import Settings
from etlcli.engine.transform import write_output
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.output import OutputOptions
from etlcli.io.schema import OutputSchema
from etlcli.ops.base import Feature
from etlcli.ops.registry import require_installed
from etlcli.stats.vocabulary import Vocabulary
from etlcli.store import files
from etlcli.workflow.applying import Application, Choices
from etlcli.workflow.fitted import WORKFLOW_FOLDER, FitFile, Fitted, load_schema, save_fitted, save_profile
from etlcli.workflow.graph import Graph
from etlcli.workflow.learning import Learning, Takeover
from etlcli.workflow.plan import Plan
from etlcli.workflow.planner import Situation, make_plan
from etlcli.workflow.sources import Rows, Sources


@dataclass(frozen=True)
class Result:
    schema: OutputSchema
    device: str | None  # None if a resumed run found the work done


def plan(graph: Graph, rows: Rows, tables: Mapping[str, Rows]) -> tuple[Plan, Plan]:
    """For the fit, and for serving. The types of undeclared text columns are those of the first rows."""
    sources = Sources.for_fit(graph, rows, tables)
    columns = sources.sampled_fields(make_plan(graph, sources.fields(), {}), certain=False)
    return make_plan(graph, columns, {}), make_plan(graph, columns, {}, Situation("serve", False))


def fit(
    graph: Graph,
    rows: Rows,
    tables: Mapping[str, Rows],
    output: Destination,
    settings: Settings,
    options: OutputOptions | None = None,
    takeover: Takeover | None = None,
) -> Result:
    """Write the fitted workflow, or with `options` the transformed rows, with the workflow in `_workflow`."""
    with settings.runner() as runner:
        sources = Sources.for_fit(graph, rows, tables)
        first = make_plan(graph, sources.fields(), {})
        # Files that disagree, and text where an op needs a number, are refused before any work.
        make_plan(graph, sources.sampled_fields(first, certain=True), {}).passes()
        if options:
            options.check(first.outputs, output.path)
        if takeover:
            takeover.check(graph, first.waiting)

        def build(draft: Draft) -> Engine:
            needed = {name: first.input_columns(name) for name in sources.inputs}
            columns, datasets = sources.read(needed, first, None, settings, runner, draft)
            files.make_folder(folder := f"{draft.folder}/{WORKFLOW_FOLDER}" if options else draft.folder)
            engine = Engine(settings, runner, datasets[""], draft, folder)
            keys = first.key_columns()
            hashed = {
                name: name in keys or dtypes.is_text(dtypes.element(dtype))
                for name, dtype in engine.dataset.types.items()
                if dtypes.is_computable(dtype)
            }
            sampler = Sampler.start(draft.journal, hashed, engine.dataset.rows)
            learning = Learning(engine, datasets, partial(make_plan, graph, columns), {}, sampler)
            if options:
                options.check(learning.plan.outputs, output.path)
            learning.learn(options is not None, takeover)
            outputs, rows_per_input = learning.plan.outputs, engine.dataset.rows_per_input
            has_ids = any(isinstance(fit, Vocabulary) and fit.gives_ids for fit in learning.fits.values())
            seen = sources.inputs[""].contents() if has_ids or learning.plan.depends_on_role else []
            fit_files = [FitFile(fingerprint=x, rows=count) for x, count in zip(seen, rows_per_input, strict=False)]
            fields = [field for field, _ in outputs]
            marks = raw.missing_marks() if (raw := sources.inputs[""].raw) else {}
            schema = save_fitted(folder, graph, columns, learning.fits, fields, engine.dataset.rows, fit_files, marks)
            if options:
                write_output(learning.for_transform(outputs), outputs, options, schema.lineage)
            save_profile(folder, learning.profile())
            return engine

        job = {"workflow": graph.as_data(), "output flags": options and asdict(options)}
        read = [graph.document.name, *(takeover.paths if takeover else ())]
        return built(graph, output, job, sources, read, [], settings, runner, build)


def transform(
    fitted: Fitted, rows: Rows, choices: Choices, output: Destination, settings: Settings, options: OutputOptions
) -> Result:
    lineage = fitted.manifest.output.lineage
    with settings.runner() as runner:
        application = Application(fitted, rows, choices, settings.progress)
        options.check(application.outputs_of(application.first), output.path)

        def build(draft: Draft) -> Engine:
            passes, outputs = applied(application, fitted, settings, runner, draft)
            write_output(passes, outputs, options, lineage)
            return passes.engine

        job = {
            "workflow": [lineage, application.graph.as_data()],
            "role": application.standing.role,
            "output flags": asdict(options),
        }
        return built(fitted.graph, output, job, application.sources, [], [fitted.path], settings, runner, build)


def applied(
    application: Application, fitted: Fitted, settings: Settings, runner: Runner, draft: Draft
) -> tuple[Passes, list[Feature]]:
    """Ready for the pass that computes the outputs: raw files are parsed, and new side tables learnt."""
    columns, datasets = application.sources.read(
        application.needed, application.first, fitted.columns, settings, runner, draft
    )
    engine = Engine(settings, runner, datasets[""], draft, fitted.folder)
    situation = application.standing.situation(fitted, engine.dataset.rows_per_input, engine.history_rows)
    planned = partial(make_plan, application.graph, columns, situation=situation)
    stems = [request.file_stem for request in planned(application.fits).waiting.values()]
    engine.workspace = replace(engine.workspace, fresh=tuple(stems))
    learning = Learning(engine, datasets, planned, application.fits)
    learning.learn(then_transform=False)
    outputs = application.outputs_of(learning.plan)
    return learning.for_transform(outputs), outputs


def built(
    graph: Graph,
    output: Destination,
    job: Mapping[str, Any],
    sources: Sources,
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
        samples = {path.rpartition("/")[0]: files.absolute(path) for path in [*sources.paths, *read_by_tasks]}
        runner.require_shared(list(samples.values()), [draft.folder, draft.spill])
        if graph.plug_ins:
            runner.require(partial(require_installed, graph.plug_ins))
        device = build(draft).workspace.device

    whole_job = {**job, "input": sources.fingerprint()}
    inputs = [*sources.paths, *read_here, *read_by_tasks]
    build_folder(output, whole_job, checked_build, settings.progress, inputs, settings.spill_dir, not runner.is_local)
    return Result(load_schema(output.path), device)
