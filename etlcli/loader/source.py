"""The loader's rows: an output's, or those of raw files as a workflow transforms them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

from etlcli.backends import columns
from etlcli.engine.batching import growth
from etlcli.engine.partitions import even_edges, natural_edges, partitions_at
from etlcli.engine.passes import Passes
from etlcli.engine.runner import Runner
from etlcli.engine.settings import Settings
from etlcli.engine.transform import counted, output_column
from etlcli.errors import EtlError
from etlcli.expr.analysis import input_names, rows_of
from etlcli.expr.nodes import Input, SourceRows
from etlcli.fields import Field, Lengths
from etlcli.io import inputs
from etlcli.io.options import InputOptions
from etlcli.io.schema import Lineage, OutputSchema
from etlcli.ops.base import Feature
from etlcli.store.parcels import Block, rows_in
from etlcli.tools.reading import engine_over, scratch
from etlcli.workflow.applying import Application, Choices
from etlcli.workflow.fitted import Fitted, output_schemas
from etlcli.workflow.jobs import applied

_BUFFER_BYTES, _MOST_BUFFER_ROWS = 256 << 20, 1 << 20
_PARTITIONS_PER_BUFFER = 8

Choose = Callable[[list[Feature]], list[Feature]]


def of_output(
    stack: ExitStack, paths: Sequence[str], settings: Settings, choose: Choose
) -> tuple[Passes, list[Feature], OutputSchema]:
    """Files that etl did not write have no tags and no sizes."""
    source, runner = inputs.Input(paths, InputOptions()), Runner(settings.progress)
    schemas = output_schemas(source.paths)
    schema = max(schemas.values(), key=lambda schema: len(schema.ancestors or ()), default=None)
    for folder, other in schemas.items():
        (schema or other).lineage.require_ids_of(other.workflow_id, folder)
    known = {
        column.name: column.as_field() if column.fixed_length else replace(column.as_field(), lengths=Lengths())
        for column in (schema.columns if schema else ())
    }

    def features(fields: Sequence[Field]) -> list[Feature]:
        return [Feature(replace(known.get(x.name, x), type=x.type), Input(x.name)) for x in fields]

    draft = stack.enter_context(scratch(settings, runner, source))
    fields, engine = engine_over(source, source.names, (), settings, runner, draft)
    outputs = choose(features(list(fields.values())))
    return Passes(engine), outputs, schema or OutputSchema.of(list(fields.values()), engine.dataset.rows, Lineage(""))


def of_raw(
    stack: ExitStack, paths: Sequence[str], settings: Settings, choose: Choose, fitted: Fitted, choices: Choices
) -> tuple[Passes, list[Feature], OutputSchema]:
    application, runner = Application(fitted, paths, choices, settings.progress), Runner(settings.progress)
    source, schema = application.sources.inputs[""], fitted.manifest.output
    for folder, written in output_schemas(source.paths).items():
        is_own = written.workflow_id in (schema.workflow_id, *schema.lineage.ancestors)
        if is_own and any(column.vocabulary for column in written.columns):
            raise EtlError(f"{folder}: is transformed already, so load it without the workflow")
    passes, outputs = applied(
        application, fitted, settings, runner, stack.enter_context(scratch(settings, runner, source))
    )
    return passes, choose(outputs), schema


class Partitions:
    """Runs of rows that follow the files' row groups. Any thread may read any of them, any number of times."""

    def __init__(self, stack: ExitStack, passes: Passes, outputs: Sequence[Feature], buffer_rows: int | None) -> None:
        engine, roots = passes.engine, [x for _, x in outputs]
        gained, copies, _ = growth(roots)
        self.row_bytes = max(engine.row_bytes(input_names(roots)) + gained, 1)
        affordable = 1 << max(_BUFFER_BYTES // self.row_bytes, 1).bit_length() - 1
        self.buffer_rows = buffer_rows or min(affordable, _MOST_BUFFER_ROWS)
        most = max(self.buffer_rows // copies, 1)
        # Reading into a row group decodes its start again, so only one that would overfill the buffer is cut.
        whole = natural_edges(engine.dataset, max(most // _PARTITIONS_PER_BUFFER, 1), 1)
        edges = [0, *(x for a, b in pairwise(whole) for x in even_edges(a, b, max(-((a - b) // most), 1))[1:])]
        edges = [engine.history_rows, *(edge for edge in edges[1:-1] if edge > engine.history_rows), edges[-1]]
        passes.expect(roots, {}, 0)
        self._partitions, self._outputs, rows = partitions_at(engine.dataset, edges), outputs, rows_of(roots[0])
        are_inputs = isinstance(rows, SourceRows)
        self.counts = [x.rows for x in self._partitions] if are_inputs else counted(passes, rows, edges)
        self._reader = stack.enter_context(passes.readers(None, roots, self._partitions)).of(roots)
        self._engine = engine

    def read(self, number: int, start: int, end: int) -> list[Block]:
        """Those of its rows."""
        blocks, at = [], 0
        with self._engine.placing_errors():
            for evaluation in self._reader.batches(self._partitions[number]):
                block = [output_column(evaluation, feature) for feature in self._outputs]
                first, last = max(start - at, 0), min(end - at, rows_in(block))
                if first < last:
                    blocks.append([columns.between(column, first, last) for column in block])
                if (at := at + rows_in(block)) >= end:
                    break
        return blocks
