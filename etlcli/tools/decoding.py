"""Ids back to the values that they stand for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial

import pyarrow as pa

from etlcli import dtypes
from etlcli.engine.passes import Passes
from etlcli.engine.settings import Settings
from etlcli.engine.transform import write_output
from etlcli.errors import EtlError, suggestion
from etlcli.expr.casts import cast
from etlcli.expr.functions import basic, tuples
from etlcli.expr.nodes import Coalesce, Expr, Input, apply, call
from etlcli.expr.values import Checks, Value, by_element
from etlcli.fields import Field
from etlcli.io import inputs
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.options import InputOptions
from etlcli.io.output import OutputOptions
from etlcli.io.schema import Lineage, OutputSchema
from etlcli.ops.base import Feature
from etlcli.ops.keys import fetched
from etlcli.stats.key_file import KEYS, KeyFile
from etlcli.store import files
from etlcli.tools.reading import engine_over
from etlcli.workflow.fitted import Fitted, load_schema, output_schemas
from etlcli.workflow.planner import Situation


class Decoder:
    def __init__(self, fitted: Fitted, offered: Sequence[str], like: Mapping[str, str]) -> None:
        """`like` names, for a column such as a model's predictions, the workflow's column whose ids it holds."""
        encoded = {x.name: x for x, _ in fitted.plan(fitted.graph, Situation()).outputs if x.vocabulary}
        for name, other in like.items():
            if name not in offered:
                raise EtlError(f'the input has no column "{name}"; {suggestion(name, offered)}')
            if other not in encoded:
                raise EtlError(f'the workflow has no vocabulary for "{other}"; {suggestion(other, encoded)}')
        self.ids = {name: encoded[like.get(name, name)] for name in offered if like.get(name, name) in encoded}
        if not self.ids:
            raise EtlError(
                f"the input has no column that the workflow gives ids from a vocabulary; {suggestion('', encoded)}. "
                "If one goes by another name, say which it is like"
            )
        used = {field.vocabulary for field in self.ids.values()}
        self.tables = {
            x.file: x for x in fitted.manifest.statistics.values() if isinstance(x, KeyFile) and x.file in used
        }

    def outputs(self, fields: Sequence[Field]) -> list[Feature]:
        outputs = [
            x
            for field in fields
            for x in (self._decoded(field) if field.name in self.ids else [Feature(field, Input(field.name))])
        ]
        if len({field.name for field, _ in outputs}) < len(outputs):
            raise EtlError("a member of a combination would take the name of another column; rename that one")
        return outputs

    def _decoded(self, field: Field) -> Iterator[Feature]:
        ids, checks = self.ids[field.name], Checks(f'the column "{field.name}"')
        table = self.tables[ids.vocabulary or ""]
        if not (dtypes.is_number(field.element) or pa.types.is_null(field.element)):
            raise EtlError(f"ids are numbers, but {field.described()}; is it decoded already?")
        first, end = ids.id_offset + table.first_id, ids.id_offset + table.first_id + table.size

        def value(dtype: pa.DataType, member: int | None, given: Value) -> Value:
            x: Expr = Coalesce(cast(given, pa.int64(), checks).expr, 0)
            is_id = ((x >= ids.id_offset) & (x <= end - 1)) | call("equal", x, 0)
            x = checks.require(
                x, is_id, x, f'holds {{value}}, but "{ids.name}" has ids from {ids.id_offset} to {end - 1}'
            )
            key = fetched(table, x - first, KEYS)
            if not table.size:
                return Value(dtype, apply(basic.all_missing, x, dtype))
            return Value(dtype, key if member is None else apply(tuples.member, key, member, dtype))

        members: list[tuple[str, pa.DataType, int | None]] = [
            (f"{field.name}.{name}", dtype, i) for i, (name, dtype) in enumerate(ids.members)
        ]
        for name, dtype, member in members or [(field.name, dtypes.from_name(table.key_type), None)]:
            result = by_element(Value(field.type, Input(field.name)), partial(value, dtype, member))
            yield Feature(Field(name, result.type), result.expr)


def decode(
    fitted: Fitted,
    paths: Sequence[str],
    like: Mapping[str, str],
    options: InputOptions,
    output: Destination,
    settings: Settings,
    layout: OutputOptions,
) -> OutputSchema:
    lineage = fitted.manifest.output.lineage
    with settings.runner() as runner:
        source = inputs.Input(paths, options, list(like))
        _require_own_ids(lineage, source.paths)
        decoder = Decoder(fitted, source.names, like)

        def build(draft: Draft) -> None:
            runner.require_shared([files.absolute(source.paths[0]), fitted.path], [draft.folder, draft.spill])
            fields, engine = engine_over(source, source.names, (), settings, runner, draft, fitted.folder)
            outputs = decoder.outputs(list(fields.values()))
            layout.check(outputs, output.path)
            (passes := Passes(engine)).expect([x for _, x in outputs], {}, 0)
            write_output(passes, outputs, layout, lineage, "decode")

        job = {
            "workflow": [lineage, dict(like), options.model_dump()],
            "output flags": asdict(layout),
            "input": source.fingerprint(),
        }
        read = [*source.paths, fitted.path]
        build_folder(output, job, build, settings.progress, read, settings.spill_dir, not runner.is_local)
    return load_schema(output.path)


def _require_own_ids(lineage: Lineage, paths: Sequence[str]) -> None:
    for folder, schema in output_schemas(paths).items():
        if not any(column.vocabulary for column in schema.columns):
            raise EtlError(f"{folder}: holds no ids from a vocabulary; is it decoded already?")
        lineage.require_ids_of(schema.workflow_id, folder)
