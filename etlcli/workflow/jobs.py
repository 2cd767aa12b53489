"""The jobs behind the commands: plan, fit, transform and run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.files import ParquetFile
from etlcli.engine.engine import Engine
from etlcli.engine.fit import Kept, fit_pass
from etlcli.engine.settings import Settings
from etlcli.engine.transform import transform_pass
from etlcli.errors import EtlError, suggestion
from etlcli.expr.nodes import input_names
from etlcli.fields import Field
from etlcli.io.folders import new_folder
from etlcli.io.inputs import Dataset, Input
from etlcli.io.options import OptionError
from etlcli.stats.base import Fit
from etlcli.workflow.fitted import WORKFLOW_FOLDER, Fitted, save_fitted
from etlcli.workflow.graph import INPUT, Graph
from etlcli.workflow.plan import Plan, make_plan
from etlcli.workflow.schema import OutputSchema

_KEPT_SHARE_OF_MEMORY = 0.25


@dataclass(frozen=True)
class Result:
    schema: OutputSchema
    device: str


def plan(graph: Graph, inputs: Sequence[str]) -> Plan:
    """The types of undeclared text columns are those of the first rows."""
    source = _open(graph, inputs)
    draft = make_plan(graph, source.fields(), {})
    source.sample(draft.key_columns())
    return make_plan(graph, source.fields(draft.input_columns()), {})


def fit(
    graph: Graph, inputs: Sequence[str], output: Path, overwrite: bool, settings: Settings, and_transform: bool = False
) -> Result:
    """Write the fitted workflow to `output`, or with `and_transform` the rows, with the workflow in `_workflow`."""
    source = _open(graph, inputs)
    draft = make_plan(graph, source.fields(), {})
    columns = draft.input_columns()
    source.fields(columns)  # Files that disagree are refused before any work.
    with new_folder(output, overwrite, [*source.paths, graph.document.name]) as out:
        files = source.load(columns, draft.key_columns(), out.scratch, settings.progress)
        fields = source.fields(columns)
        current = make_plan(graph, fields, {})
        engine = _engine(settings, files, fields, columns)
        folder = out.folder / WORKFLOW_FOLDER if and_transform else out.folder
        folder.mkdir(exist_ok=True)
        room = int(engine.backend.free_memory() * _KEPT_SHARE_OF_MEMORY) if and_transform else 0
        fits: dict[str, Fit] = {}
        kept: Kept = {}
        passes = len(current.passes())
        for number in range(passes):
            name = "fit" if passes == 1 else f"fit {number + 1}/{passes}"
            left = room - 4 * engine.dataset.rows * len(kept)
            learnt, seen = fit_pass(engine, name, current.passes()[0], folder, left)
            fits, kept = fits | learnt, kept | seen
            current = make_plan(graph, fields, fits)
        schema = save_fitted(folder, graph, fields, fits, [field for field, _ in current.outputs], engine.dataset.rows)
        if and_transform:
            by_expr = {current.requests[key].inputs[i]: positions for (key, i), positions in kept.items()}
            transform_pass(engine, current.outputs, out.folder, by_expr)
            schema.save(out.folder)
    return Result(schema, engine.backend.name)


def transform(fitted: Fitted, inputs: Sequence[str], output: Path, overwrite: bool, settings: Settings) -> Result:
    graph, fits = fitted.graph, fitted.manifest.statistics
    source = _open(graph, inputs, fitted=True)
    # Selectors resolve against the fit's columns, so a new column in this input changes nothing.
    draft = make_plan(graph, fitted.input_fields, fits)
    if draft.passes():
        raise EtlError(f'{fitted.path}: is damaged: it lacks the statistic "{next(iter(draft.passes()[0]))}"')
    for name in draft.input_columns(with_targets=False):
        if name not in source.names:
            raise EtlError(f'{source.paths[0]}: has no column "{name}"; {suggestion(name, source.names)}')
    offered = set(source.names)
    present = [field.name for field, expr in draft.outputs if offered.issuperset(input_names([expr]))]
    if not present:
        raise EtlError(f"{source.paths[0]}: has none of the workflow's columns")
    if absent := [field.name for field, _ in draft.outputs if field.name not in present]:
        settings.progress.note(f"The input lacks the target {', '.join(absent)}, so the output does too.")
    columns, keys = input_names(expr for field, expr in draft.outputs if field.name in present), draft.key_columns()
    source.expect({field.name: field.type for field in fitted.input_fields}, keys)
    source.fields(columns)  # Files that disagree are refused before any work.
    with new_folder(output, overwrite, [*source.paths, fitted.path]) as out:
        files = source.load(columns, keys, out.scratch, settings.progress)
        found = {field.name: field for field in source.fields(columns) if field.name in columns}
        fields = [_as_fitted(field, found.get(field.name), keys, source.paths[0]) for field in fitted.input_fields]
        outputs = [feature for feature in make_plan(graph, fields, fits).outputs if feature.field.name in present]
        engine = _engine(settings, files, fields, columns)
        transform_pass(engine, outputs, out.folder, {})
        schema = OutputSchema.of(
            [field for field, _ in outputs], engine.dataset.rows, fitted.manifest.output.workflow_id
        )
        schema.save(out.folder)
    return Result(schema, engine.backend.name)


def _open(graph: Graph, inputs: Sequence[str], fitted: bool = False) -> Input:
    try:
        return Input(inputs, graph.options, fitted)
    except OptionError as error:
        raise graph.document.error((INPUT, *error.path), str(error)) from None


def _engine(settings: Settings, files: list[ParquetFile], fields: Sequence[Field], columns: Sequence[str]) -> Engine:
    types = {field.name: field.type for field in fields}
    return settings.engine_for(Dataset(files, {name: types[name] for name in columns}))


def _as_fitted(fitted: Field, found: Field | None, keys: Collection[str], path: str) -> Field:
    """The type to read a column as: the fit's, or a wider one that gives the same results."""
    if found is None:
        return fitted
    was, now = fitted.element, found.element
    if pa.types.is_null(now):
        return found if pa.types.is_null(fitted.type) else fitted
    if pa.types.is_list(fitted.type) == pa.types.is_list(found.type) or pa.types.is_null(fitted.type):
        if pa.types.is_integer(was) and pa.types.is_integer(now):
            return replace(found, type=dtypes.widen(fitted.type, found.type) or found.type)
        if wide := dtypes.widen(fitted.type, found.type):
            # A key must compare and hash as it did in the fit. The reader refuses a value that the cast would change.
            exact = fitted.name in keys and not pa.types.is_null(was)
            return fitted if exact else replace(found, type=wide)
    raise EtlError(
        f"{path}: {found.described()}, but it was {dtypes.name_of(fitted.type)} in the fit; "
        f"to convert it, pass --input 'types={{{fitted.name}: {dtypes.name_of(fitted.type)}}}'"
    )
