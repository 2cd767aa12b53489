"""The class that Python users work with."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias, TypeVar, Unpack, overload

import pyarrow as pa

from etlcli.api import building, frames, transforming
from etlcli.api.running import How, HowAndLayout, Layout, Scratch, options_of, settings_of
from etlcli.api.transforming import Decoding, Transform, Transformed
from etlcli.dtypes import element, is_number
from etlcli.engine.settings import Settings
from etlcli.errors import EtlError
from etlcli.io.folders import Destination
from etlcli.io.schema import OutputSchema
from etlcli.ops.base import Role
from etlcli.ops.chain import Selection, as_node
from etlcli.workflow import drawing, jobs
from etlcli.workflow.applying import Choices
from etlcli.workflow.document import Document, parse_yaml
from etlcli.workflow.fitted import Fitted, copy_fitted, load_fitted
from etlcli.workflow.graph import Graph, build_graph
from etlcli.workflow.planner import Situation
from etlcli.workflow.sources import Rows

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Sequence[Path]
_Frame = TypeVar("_Frame")


class Workflow:
    """A graph of ops, and once it is fitted, what they have learnt.

    Data is a path, glob or URL, a list of those, or an Arrow, pandas, Polars, cuDF, Dask or dask-cudf frame.
    """

    _fitted: Fitted | None = None
    _scratch: Scratch | None = None

    def __init__(
        self, output: Selection, *, input: Mapping[str, Any] | None = None, tables: Mapping[str, Any] | None = None
    ) -> None:
        """`input` and `tables` are as in a workflow file. A table may also be a frame."""
        self._graph = building.graph_of(as_node(output), input or {}, tables or {})

    @classmethod
    def _of(cls, graph: Graph, fitted: Fitted | None = None) -> Self:
        workflow = cls.__new__(cls)
        workflow._graph, workflow._fitted = graph, fitted
        return workflow

    @classmethod
    def from_yaml(cls, source: Path) -> Self:
        """From a file, or from the text itself if that has several lines."""
        if "\n" not in (text := os.fspath(source)):
            return cls._of(build_graph(Document.read(text)))
        return cls._of(build_graph(Document("the workflow", parse_yaml(text, "the workflow"), text)))

    def to_yaml(self) -> str:
        return building.as_yaml(self._graph)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """A fitted workflow, or the output of a run. Its files must stay while it is in use."""
        fitted = load_fitted(os.fspath(folder))
        return cls._of(fitted.graph, fitted)

    def save(self, folder: Path, *, overwrite: bool = False) -> None:
        fitted = self.fitted
        building.require_portable(self._graph, "save the workflow")
        copy_fitted(fitted, Destination(os.fspath(folder), overwrite))

    def fit(self, data: Any, **how: Unpack[How]) -> Self:
        """Learn from the data alone, forgetting any earlier fit. Returns a copy that a later fit leaves as it is."""
        settings = _on_its_device(settings_of(how), data)
        scratch, staging = Scratch(settings.spill_dir), Scratch(settings.spill_dir)
        jobs.fit(self._graph, _rows_of(data, staging), {}, Destination(folder := f"{scratch.path}/fitted"), settings)
        self._fitted, self._scratch = load_fitted(folder, graph=self._graph), scratch
        return copy.copy(self)

    def run(
        self, data: Any, output: Path, *, overwrite: bool = False, resume: bool = False, **given: Unpack[HowAndLayout]
    ) -> Self:
        """Fit, and write the same rows to a folder, as `etl run` does. It is faster than the two steps."""
        building.require_portable(self._graph, "store the workflow in the output; use fit and then transform")
        layout: Any = {name: value for name, value in given.items() if name in Layout.__annotations__}
        how: Any = {name: value for name, value in given.items() if name not in layout}
        settings, folder = _on_its_device(settings_of(how), data), Destination(os.fspath(output), overwrite, resume)
        staging = Scratch(settings.spill_dir)
        jobs.fit(self._graph, _rows_of(data, staging), {}, folder, settings, options_of(layout))
        self._fitted, self._scratch = load_fitted(folder.path, graph=self._graph), None
        return copy.copy(self)

    @overload
    def transform(
        self,
        data: Paths,
        *,
        role: Role | None = None,
        only: str | Sequence[str] = (),
        history: Any = None,
        tables: Mapping[str, Any] | None = None,
        **how: Unpack[How],
    ) -> Transformed: ...

    @overload
    def transform(
        self,
        data: _Frame,
        *,
        role: Role | None = None,
        only: str | Sequence[str] = (),
        history: Any = None,
        tables: Mapping[str, Any] | None = None,
        **how: Unpack[How],
    ) -> _Frame: ...

    def transform(
        self,
        data: Any,
        *,
        role: Role | None = None,
        only: str | Sequence[str] = (),
        history: Any = None,
        tables: Mapping[str, Any] | None = None,
        **how: Unpack[How],
    ) -> Any:
        """A frame gives a frame of its kind, lazy if it is lazy. Paths give a `Transformed`, to write or to collect."""
        settings = settings_of(how)
        staging = None if history is None else Scratch(settings.spill_dir)
        past = [] if staging is None else _paths_of(history, staging)
        given = {name: frames.as_paths(x) or frames.as_side_table(x, name) for name, x in (tables or {}).items()}
        choices = Choices(role, [only] if isinstance(only, str) else only, past, given, 'role="{}"')
        owners = self._scratch, staging
        return Transform(self.fitted, choices, _on_its_device(settings, data), owners).of(data)

    def decode(self, data: Any, *, columns: Mapping[str, str] | None = None, **how: Unpack[How]) -> Any:
        """Ids back to their values, in data of any kind that `transform` takes. Reserved ids become missing.

        `columns` names, for a column such as a model's predictions, the workflow's column whose ids it holds.
        """
        settings = _on_its_device(settings_of(how), data)
        return Decoding(self.fitted, Choices(), settings, self._scratch, columns or {}).of(data)

    @overload
    def fit_transform(self, data: Paths, **how: Unpack[How]) -> Transformed: ...

    @overload
    def fit_transform(self, data: _Frame, **how: Unpack[How]) -> _Frame: ...

    def fit_transform(self, data: Any, **how: Unpack[How]) -> Any:
        return self.fit(data, **how).transform(data, role="train", **how)

    def transform_rows(
        self, rows: Sequence[Mapping[str, Any]], *, only: str | Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        """For serving: the rows have that role, each group must be whole among them, and targets are left out."""
        fitted = self.fitted
        graph = fitted.graph.restricted_to(only := [only] if isinstance(only, str) else only)
        for op in (op for op in graph.ops if op.drops_rows and op.when is None):
            raise EtlError(
                f"{type(op).__name__} drops rows, so a request could go without its answer; say which roles it is for, "
                "as in `when: [train, eval]`"
            )
        plan, types = fitted.plan(graph, Situation("serve", False)), {x.name: x.type for x in fitted.columns[""]}
        request = pa.table({name: _coerced(rows, name, types.get(name)) for name in plan.request_columns()})
        targets = {field.name for field, _ in plan.outputs if "target" in field.tags}
        result = self.transform(request, role="serve", only=only, workers=1)
        return result.drop_columns([name for name in result.column_names if name in targets]).to_pylist()

    @property
    def schema(self) -> OutputSchema:
        return self.fitted.manifest.output

    @property
    def slot_size_array(self) -> list[int]:
        return self.schema.slot_size_array

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise EtlError("the workflow is not fitted; call fit first, even if its ops learn nothing but the columns")
        return self._fitted

    def __repr__(self) -> str:
        state = f"fitted as {self.schema.workflow_id}" if self._fitted else "not fitted"
        return f"<Workflow of {', '.join(self._graph.output)}, {state}>"

    def _repr_html_(self) -> str:
        plan = self._fitted.plan(self._graph, Situation()) if self._fitted else None
        picture = f'<div style="overflow-x: auto">{drawing.svg(drawing.boxes(self._graph, plan))}</div>'
        return picture + (self.schema._repr_html_() if self._fitted else "<p>Not fitted yet.</p>")


def _on_its_device(settings: Settings, data: Any) -> Settings:
    is_on_gpu = type(getattr(data, "_meta", data)).__module__.startswith("cudf")
    return replace(settings, device="gpu") if is_on_gpu and settings.device == "auto" else settings


def _paths_of(data: Any, staging: Scratch) -> list[str]:
    if transforming.is_dask(data):
        from dask.base import compute

        return list(compute(*transforming.staged_lazily(data, staging)))
    return frames.as_paths(data) or [transforming.staged(data, staging)]


def _rows_of(data: Any, staging: Scratch) -> Rows:
    """A lazy frame is computed once, to disk, however many passes there are."""
    is_stored = frames.as_paths(data) or transforming.is_dask(data) or transforming.is_polars_lazy(data)
    return _paths_of(data, staging) if is_stored else frames.held(data)


def _field_of(value: Any, name: str) -> Any:
    """`user.id` may come under that name, or nested."""
    if isinstance(value, list):
        return [_field_of(item, name) for item in value]
    if value is None:
        return None
    outer, _, inner = name.partition(".")
    if not isinstance(value, Mapping):
        raise EtlError(f'the rows have {value!r:.60} where an object with the field "{outer}" belongs')
    return value.get(name) if name in value or not inner else _field_of(value.get(outer), inner)


def _coerced(rows: Sequence[Mapping[str, Any]], name: str, dtype: pa.DataType | None) -> pa.Array:
    if rows and not any(name in row or name.partition(".")[0] in row for row in rows):
        raise EtlError(f'the rows have no field "{name}"; give it as None if it is missing')
    values = [_field_of(row, name) for row in rows]
    try:
        array = pa.array(values, pa.uint64() if dtype == pa.uint64() else None, from_pandas=True)
        # Numbers may be wider than the fit's, and the transform sees to them.
        keeps = (
            dtype is None or pa.types.is_null(dtype) or (is_number(element(dtype)) and is_number(element(array.type)))
        )
        return array if keeps else array.cast(dtype)
    except (pa.ArrowException, OverflowError) as error:
        raise EtlError(f'the field "{name}" cannot be read as {dtype}: {error}') from None
