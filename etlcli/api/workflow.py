"""The class that Python users work with."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack, overload

from etlcli.api import building, frames, transforming
from etlcli.api.running import How, HowAndLayout, Layout, Scratch, options_of, settings_of
from etlcli.api.transforming import Decoding, Transform, Transformed
from etlcli.engine.settings import Settings
from etlcli.errors import EtlError
from etlcli.io.folders import Destination
from etlcli.io.schema import OutputSchema
from etlcli.online.transformer import Transformer
from etlcli.ops.base import Role
from etlcli.ops.chain import Selection, as_node
from etlcli.workflow import drawing, jobs, updating
from etlcli.workflow.applying import Choices
from etlcli.workflow.document import Document, parse_yaml
from etlcli.workflow.fitted import Fitted, copy_fitted, load_fitted
from etlcli.workflow.graph import Graph, build_graph
from etlcli.workflow.planner import Situation
from etlcli.workflow.sources import Rows

type Path = str | os.PathLike[str]
type Paths = Path | Sequence[Path]


class Workflow:
    """A graph of ops, and once it is fitted, what they have learnt.

    Data is a path, glob or URL, a list of those, or an Arrow, pandas, Polars, cuDF, Dask or dask-cudf frame.
    """

    _fitted: Fitted | None = None
    _scratch: Scratch | None = None
    _transformers: dict[tuple[str, ...], Transformer] = {}  # noqa: RUF012 (replaced, and never changed)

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

    def update(
        self, data: Any, *, refit: str | Sequence[str] = (), tables: Mapping[str, Any] | None = None, **how: Unpack[How]
    ) -> Self:
        """A workflow that goes on from this one: new keys get ids after the old ones. This one stays as it is."""
        settings = _on_its_device(settings_of(how), data)
        scratch, staging = Scratch(settings.spill_dir), Scratch(settings.spill_dir)
        nodes, folder = [refit] if isinstance(refit, str) else refit, Destination(f"{scratch.path}/fitted")
        updating.update(self.fitted, _rows_of(data, staging), _tables_of(tables), nodes, folder, settings)
        updated = self._of(self._graph, load_fitted(folder.path, graph=self._graph))
        updated._scratch = scratch
        return updated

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
    def transform[Frame](
        self,
        data: Frame,
        *,
        role: Role | None = None,
        only: str | Sequence[str] = (),
        history: Any = None,
        tables: Mapping[str, Any] | None = None,
        **how: Unpack[How],
    ) -> Frame: ...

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
        choices = Choices(role, [only] if isinstance(only, str) else only, past, _tables_of(tables), 'role="{}"')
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
    def fit_transform[Frame](self, data: Frame, **how: Unpack[How]) -> Frame: ...

    def fit_transform(self, data: Any, **how: Unpack[How]) -> Any:
        return self.fit(data, **how).transform(data, role="train", **how)

    def transform_rows(
        self, rows: Sequence[Mapping[str, Any]], *, only: str | Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        """For serving: the rows have that role, each group must be whole among them, and targets are left out."""
        return self._online(only).rows(rows)

    def transform_arrays(self, arrays: Mapping[str, Any], *, only: str | Sequence[str] = ()) -> dict[str, Any]:
        """The same by column, from NumPy arrays or lists to NumPy arrays. Missing values are masked."""
        return self._online(only).arrays(arrays)

    def _online(self, only: str | Sequence[str]) -> Transformer:
        fitted, nodes = self.fitted, (only,) if isinstance(only, str) else tuple(only)
        if (transformer := self._transformers.get(nodes)) is None or transformer.fitted is not fitted:
            self._transformers = self._transformers | {nodes: (transformer := Transformer(fitted, nodes))}
        return transformer

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the vocabularies for itself."""
        return {name: value for name, value in vars(self).items() if name != "_transformers"}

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


def _tables_of(tables: Mapping[str, Any] | None) -> dict[str, Rows]:
    return {name: frames.as_paths(x) or frames.as_side_table(x, name) for name, x in (tables or {}).items()}


def _paths_of(data: Any, staging: Scratch) -> list[str]:
    if transforming.is_dask(data):
        from dask.base import compute

        return list(compute(*transforming.staged_lazily(data, staging)))
    return frames.as_paths(data) or [transforming.staged(data, staging)]


def _rows_of(data: Any, staging: Scratch) -> Rows:
    """A lazy frame is computed once, to disk, however many passes there are."""
    is_stored = frames.as_paths(data) or transforming.is_dask(data) or transforming.is_polars_lazy(data)
    return _paths_of(data, staging) if is_stored else frames.held(data)
