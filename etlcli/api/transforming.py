"""A fitted workflow applied to each kind of data."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import pyarrow as pa
import pyarrow.parquet as pq

from etlcli.api import frames
from etlcli.api.frames import Library
from etlcli.api.running import Layout, Scratch, options_of
from etlcli.backends import load_backend
from etlcli.backends.files import HeldRows
from etlcli.engine.settings import Settings
from etlcli.fields import Field
from etlcli.io.folders import Destination
from etlcli.io.options import InputOptions
from etlcli.io.output import part_name
from etlcli.io.schema import OutputSchema
from etlcli.progress import Progress
from etlcli.store import files
from etlcli.tools.decoding import Decoder, decode
from etlcli.workflow import jobs
from etlcli.workflow.applying import Choices
from etlcli.workflow.direct import Direct
from etlcli.workflow.fitted import Fitted
from etlcli.workflow.planner import Situation
from etlcli.workflow.roles import standing_of

if TYPE_CHECKING:
    import pandas
    import polars


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__") and hasattr(data, "_meta")


def is_polars_lazy(data: Any) -> bool:
    return hasattr(data, "sink_parquet")


def staged(frame: Any, scratch: Scratch) -> str:
    """As a Parquet file, for the passes of a job."""
    path = f"{scratch.path}/{uuid.uuid4().hex}.parquet"
    if is_polars_lazy(frame):
        frame.sink_parquet(path)
    elif frames.library_of(frame) == "cudf":
        frame.to_parquet(path, index=False)
    else:
        pq.write_table(frames.as_arrow(frame), path, use_dictionary=False, compression="none")
    return path


def staged_lazily(frame: Any, scratch: Scratch) -> list[Any]:
    from dask.delayed import delayed

    return [delayed(partial(staged, scratch=scratch))(part) for part in frame.to_delayed()]


def _read(library: Library, paths: list[str], steady: bool = False) -> Any:
    if library == "cudf":
        import cudf

        return cudf.read_parquet(paths)
    return frames.from_arrow(library, pa.concat_tables(pq.ParquetFile(path).read() for path in paths), steady)


@dataclass(frozen=True)
class Transform:
    fitted: Fitted
    choices: Choices
    settings: Settings
    owner: object  # keeps the fitted workflow's folder there

    def to_folder(self, paths: list[str], output: Destination, layout: Layout) -> OutputSchema:
        return jobs.transform(self.fitted, paths, self.choices, output, self.settings, options_of(layout)).schema

    def to_files(self, paths: list[str], scratch: Scratch, layout: Layout) -> list[str]:
        self.to_folder(paths, Destination(folder := f"{scratch.path}/{uuid.uuid4().hex}"), layout)
        return sorted(f"{folder}/{name}" for name in files.names_under(folder) if name.endswith(".parquet"))

    def of(self, data: Any) -> Any:
        """A frame gives a frame of its kind, and paths a `Transformed`."""
        if paths := frames.as_paths(data):
            return Transformed(self, paths)
        if is_dask(data):
            return self.of_dask(data)
        return self.of_polars_lazy(data) if is_polars_lazy(data) else self.of_frame(data)

    def of_frame(self, frame: Any, steady: bool = False) -> Any:
        library = frames.library_of(frame)
        if self.choices.history or self.choices.tables:
            scratch, known = Scratch(self.settings.spill_dir), self._with_role(frame, recognise=True)
            return _read(library, known.to_files([staged(frame, scratch)], scratch, {}), steady)
        device = self.settings.device if self.settings.device != "auto" else "gpu" if library == "cudf" else "cpu"
        direct = self._direct(frames.held(frame))
        batches = direct.batches(device, self.settings.workers, self.settings.batch_rows)
        result = frames.from_batches(library, load_backend(device), batches, direct.schema, steady)
        if library in ("pandas", "cudf") and direct.keeps_rows:
            result.index = frame.index
        return result.combine_chunks().to_batches()[0] if isinstance(frame, pa.RecordBatch) and len(result) else result

    def of_polars_lazy(self, frame: Any) -> Any:
        import polars

        known, direct = self._planned(polars.DataFrame(schema=frame.collect_schema()))
        schema = frames.from_arrow("polars", direct.schema.empty_table()).schema
        return frame.map_batches(known.of_frame, schema=schema, streamable=known._is_row_wise(direct))

    def of_dask(self, frame: Any) -> Any:
        import dask.config
        import dask.dataframe as dd
        from dask.delayed import delayed

        # An empty column of objects has no type, and neither has a column of a partition without values.
        (known, direct), library = self._planned(frame._meta), frames.library_of(frame._meta)
        meta = frames.from_arrow(library, direct.schema.empty_table(), steady=True)
        if known._is_row_wise(direct):
            meta.index = frame._meta.index if direct.keeps_rows else meta.index
            function = partial(known.of_frame, steady=True)
            return frame.map_partitions(
                function, meta=meta, enforce_metadata=False, clear_divisions=not direct.keeps_rows
            )
        scratch = Scratch(self.settings.spill_dir)
        paths = delayed(partial(known.to_files, scratch=scratch, layout={"files": "per-input"}))(
            staged_lazily(frame, scratch)
        )
        parts = [delayed(partial(_read_part, library, i, scratch))(paths) for i in range(frame.npartitions)]
        with dask.config.set({"dataframe.convert-string": False}):  # It fails on cuDF's lists.
            return dd.from_delayed(parts, meta, verify_meta=False)

    def _direct(self, held: HeldRows) -> Direct:
        return Direct.transform(self.fitted, held, self.choices, self.settings.progress)

    def _is_row_wise(self, direct: Direct) -> bool:
        return direct.is_row_wise and not self.choices.history and not self.choices.tables

    def _planned(self, empty: Any) -> tuple["Transform", Direct]:
        known = self._with_role(empty, recognise=False)
        held = frames.held(empty)
        if self.choices.history:  # It may have the columns that only earlier rows need.
            needed = set(self.fitted.plan(self.fitted.graph, Situation("eval", False)).request_columns())
            untyped = {x.name: pa.null() for x in self.fitted.columns[""] if x.name in needed}
            held = replace(held, types=untyped | dict(held.types))
        return known, Direct.transform(self.fitted, held, replace(known.choices, history=(), tables={}), Progress())

    def _with_role(self, frame: Any, recognise: bool) -> "Transform":
        """Settled now, since the rows will be seen in parts, or in another form."""
        held, choices = frames.held(frame), self.choices
        graph, contents = self.fitted.graph.restricted_to(choices.only), lambda: [held.content() if recognise else ""]
        standing = standing_of(self.fitted, graph, held.types, contents, choices.role, choices.role_option)
        return replace(self, choices=replace(choices, role=standing.role))


@dataclass(frozen=True)
class Decoding(Transform):
    like: Mapping[str, str]

    def to_folder(self, paths: list[str], output: Destination, layout: Layout) -> OutputSchema:
        return decode(self.fitted, paths, self.like, InputOptions(), output, self.settings, options_of(layout))

    def _direct(self, held: HeldRows) -> Direct:
        decoder, fields = Decoder(self.fitted, list(held.types), self.like), [Field(*x) for x in held.types.items()]
        return Direct(self.fitted, held, decoder.outputs(fields), fields, self.settings.progress)

    def _planned(self, empty: Any) -> tuple[Transform, Direct]:
        return self, self._direct(frames.held(empty))


def _read_part(library: Library, number: int, scratch: Scratch, paths: list[str]) -> Any:
    return _read_file(library, scratch, next(path for path in paths if path.endswith(part_name(number))))


class Transformed:
    """Files that are yet to be transformed. Each method runs the transform."""

    def __init__(self, transform: Transform, paths: list[str]) -> None:
        self._transform, self._paths = transform, paths

    def to_parquet(
        self, path: Any, *, overwrite: bool = False, resume: bool = False, **layout: Unpack[Layout]
    ) -> OutputSchema:
        """Write an output folder, as `etl transform` does."""
        return self._transform.to_folder(self._paths, Destination(os.fspath(path), overwrite, resume), layout)

    write = to_parquet
    """The same, for any `format`."""

    def to_arrow(self) -> pa.Table:
        return self._collected("pyarrow")

    def to_pandas(self) -> "pandas.DataFrame":
        return self._collected("pandas")

    def to_polars(self) -> "polars.DataFrame":
        return self._collected("polars")

    def to_cudf(self) -> Any:
        return self._collected("cudf")

    def to_dask(self, gpu: bool = False) -> Any:
        """A Dask or dask-cudf frame over the transformed rows, which are on disk for as long as it lives."""
        import dask.dataframe as dd

        scratch = Scratch(self._transform.settings.spill_dir)
        library: Library = "cudf" if gpu else "pandas"
        paths = self._transform.to_files(self._paths, scratch, {})
        meta = frames.from_arrow(library, pq.read_schema(paths[0]).empty_table(), steady=True)
        return dd.from_map(partial(_read_file, library, scratch), paths, meta=meta, enforce_metadata=False)

    def _collected(self, library: Library) -> Any:
        scratch = Scratch(self._transform.settings.spill_dir)
        return _read(library, self._transform.to_files(self._paths, scratch, {}))


def _read_file(library: Library, scratch: Scratch, path: str) -> Any:
    return _read(library, [path], steady=True)
