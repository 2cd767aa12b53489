"""A job's input and side tables, each under its table's name, and the input under ""."""

from collections.abc import Iterable, Mapping, Sequence

from etlcli.backends.files import HeldRows
from etlcli.engine.parse import parse_raw
from etlcli.engine.runner import Runner
from etlcli.engine.settings import Settings
from etlcli.errors import EtlError, suggestion
from etlcli.fields import Field
from etlcli.io.folders import Draft
from etlcli.io.inputs import Dataset, Input
from etlcli.io.options import OptionError
from etlcli.selectors import plain_names
from etlcli.workflow.graph import INPUT, Graph
from etlcli.workflow.plan import Plan
from etlcli.workflow.planner import Columns

type Rows = Sequence[str] | HeldRows
"""Paths, or a frame."""


def opened(
    graph: Graph, table: str, rows: Rows, fitted: Sequence[str] | None = None, history: Sequence[str] = ()
) -> Input:
    """After a fit, `fitted` has the names of the columns to read."""
    if table and table not in graph.tables:
        raise EtlError(f'the workflow has no table "{table}"; {suggestion(table, graph.tables)}')
    try:
        options = graph.tables[table].options if table else graph.options
        sought = plain_names([*options.types, *([] if table else graph.input_selectors)]) if fitted is None else fitted
        return Input(rows, options, sought, fitted is not None, history)
    except OptionError as error:
        raise graph.document.error((*(("tables", table) if table else (INPUT,)), *error.path), str(error)) from None


class Sources:
    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self.inputs = inputs

    @classmethod
    def for_fit(cls, graph: Graph, rows: Rows, tables: Mapping[str, Rows]) -> "Sources":
        given = {"": rows, **{name: table.rows for name, table in graph.tables.items()}, **tables}
        return cls({name: opened(graph, name, rows) for name, rows in given.items()})

    @property
    def paths(self) -> list[str]:
        return [path for source in self.inputs.values() for path in source.stored_paths]

    def fields(self) -> Columns:
        """Undeclared columns of text files have no type yet."""
        return {name: source.fields() for name, source in self.inputs.items()}

    def sampled_fields(self, plan: Plan, certain: bool) -> Columns:
        return {
            name: source.sampled_fields(plan.input_columns(name), plan.key_columns(name), certain)
            for name, source in self.inputs.items()
        }

    def read(
        self,
        needed: Mapping[str, list[str]],
        plan: Plan,
        fitted: Columns | None,
        settings: Settings,
        runner: Runner,
        draft: Draft,
    ) -> tuple[dict[str, Sequence[Field]], dict[str, Dataset]]:
        """Parses the `needed` columns of raw files. After a fit, columns get the types that they had in it."""
        fields, datasets = dict(fitted or {}), {}
        for name, source in self.inputs.items():
            columns, keys = needed[name], plan.key_columns(name)
            parsed = parse_raw(source, columns, keys, settings, runner, draft)
            fields[name] = source.fields_as_fitted(fitted[name], columns, keys) if fitted else source.fields(columns)
            datasets[name] = source.dataset(parsed, fields[name], columns)
        return fields, datasets

    def fingerprint(self) -> Iterable[object]:
        return [[name, source.fingerprint()] for name, source in self.inputs.items()]
