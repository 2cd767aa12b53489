"""Takes over the vocabularies of a saved NVTabular workflow. Its pickle, which holds its graph, is never opened."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etlcli import dtypes
from etlcli.backends.arrow import from_arrow
from etlcli.backends.column import Column
from etlcli.backends.key_index import KeyIndex
from etlcli.engine.folding import Request
from etlcli.engine.settings import Settings
from etlcli.errors import EtlError
from etlcli.expr.functions import tuples
from etlcli.fields import Field
from etlcli.io.discovery import find_files
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.progress import Progress
from etlcli.stats.base import Fit
from etlcli.stats.counts import Counts
from etlcli.stats.key_file import FIRST_UNKNOWN_ID
from etlcli.stats.profile import Profile
from etlcli.stats.ranking import Counted
from etlcli.stats.vocabulary import Vocabulary, write_vocabulary
from etlcli.store import files
from etlcli.store.workspace import Workspace
from etlcli.workflow import jobs
from etlcli.workflow.document import Document
from etlcli.workflow.fitted import load_schema, save_fitted, save_profile
from etlcli.workflow.graph import Graph, build_graph
from etlcli.workflow.planner import make_plan


@dataclass(frozen=True)
class _Saved:
    """One `unique.NAME.parquet`, which is a file or a folder of parts. pandas' index of it holds the ids."""

    name: str
    path: str
    parts: list[files.Entry]
    keys: dict[str, pa.DataType]  # several for a combination
    ids: range
    has_counts: bool

    @classmethod
    def at(cls, path: str) -> "_Saved":
        name = path.rpartition("/")[2].removeprefix("unique.").removesuffix(".parquet")
        parts, runs = [found.entry for found in find_files([path])], list[range]()
        for part in parts:
            with _opened(part) as file:
                schema = file.schema_arrow
                index = (schema.pandas_metadata or {}).get("index_columns", [])
                runs += filter(None, [_ids_in(file, index, part.path)])
        ids = range(runs[0].start, runs[-1].stop) if runs else range(FIRST_UNKNOWN_ID + 1, FIRST_UNKNOWN_ID + 1)
        if ids.start <= FIRST_UNKNOWN_ID:
            raise EtlError(
                f"{path}: counts from {ids.start}, as NVTabular did before 23.06. The ids then also depended on "
                "settings that only the pickle holds, so they cannot be taken over"
            )
        if sum(map(len, runs)) != len(ids):
            raise EtlError(f"{path}: lacks a part, as its ids have a gap")
        keys = {x.name: dtypes.canonical(x.type) for x in schema if x.name not in (f"{name}_size", *index)}
        return cls(name, path, parts, keys, ids, f"{name}_size" in schema.names)

    def blocks(self, workspace: Workspace, types: Sequence[pa.DataType]) -> Iterator[Counted]:
        """`types` are those that the workflow gives the key, or each of its members."""
        backend, seen = workspace.backend, None
        for part in self.parts:
            with _opened(part) as file:
                for batch in file.iter_batches(1 << 20):
                    members = [self._as(batch[name], dtype) for name, dtype in zip(self.keys, types, strict=True)]
                    key = tuples.packed(backend, *members) if len(members) > 1 else members[0]
                    if key.valid is not None and not key.valid.all():
                        raise EtlError(f"{self.path}: has a missing value among its keys")
                    if self.has_counts:
                        yield key.values, from_arrow(batch[f"{self.name}_size"].cast(pa.int64())).array
                        continue
                    # It was supplied, and NVTabular lets such a one repeat a key.
                    seen = seen or KeyIndex(backend, None if key.is_text else key.array.dtype)
                    seen.add(key)
                    yield key.values, np.zeros(len(batch), np.int64)
        if seen and seen.size < len(self.ids):
            raise EtlError(f"{self.path}: has a key twice, so that key has no one id")

    def _as(self, keys: pa.Array, dtype: pa.DataType) -> Column:
        """pandas stores integers that had nulls among them as floats."""
        stored = dtypes.canonical(keys.type)
        if dtypes.key_kind(stored) != dtypes.key_kind(dtype) and not all(map(dtypes.is_number, (stored, dtype))):
            raise EtlError(
                f"{self.path}: has {dtypes.name_of(stored)} keys, but the workflow gives it {dtypes.name_of(dtype)}; "
                "declare the type in input.types"
            )
        try:
            return from_arrow(keys.cast(dtype))
        except pa.ArrowException as error:
            raise EtlError(f"{self.path}: has keys that {dtypes.name_of(dtype)} cannot hold: {error}") from None


@contextmanager
def _opened(entry: files.Entry) -> Iterator[pq.ParquetFile]:
    try:
        with files.open_stream(entry.path, entry.size) as stream:
            yield pq.ParquetFile(stream)
    except pa.ArrowInvalid as error:
        raise EtlError(f"{entry.path}: cannot be read as Parquet: {error}") from None


def _ids_in(file: pq.ParquetFile, index: list[Any], path: str) -> range:
    rows = file.metadata.num_rows
    if len(index) == 1 and isinstance(index[0], dict) and index[0].get("step") == 1:
        return range(index[0]["start"], index[0]["start"] + rows)
    if len(index) == 1 and isinstance(index[0], str):
        ids = file.read([index[0]])[0].to_numpy()
        if ids.dtype.kind in "iu" and (np.diff(ids) == 1).all():
            return range(ids[0], ids[0] + rows) if rows else range(0)
    raise EtlError(f"{path}: has no index of consecutive ids, as NVTabular's vocabularies do")


class _Takeover:
    def __init__(self, folder: str, progress: Progress) -> None:
        found = files.children(f"{folder}/categories") or files.children(folder)
        paths = [
            x.path for x in found if x.path.rpartition("/")[2].startswith("unique.") and x.path.endswith(".parquet")
        ]
        if not paths:
            raise EtlError(f"{folder}: has no categories/unique.*.parquet, as a workflow that NVTabular saved does")
        self.saved = {saved.name: saved for saved in map(_Saved.at, sorted(paths))}
        self.paths, self._progress = [part.path for saved in self.saved.values() for part in saved.parts], progress

    def graph(self, folder: str, input_settings: Sequence[str]) -> Graph:
        """A Categorify for each vocabulary. Those of `single_table` follow each other, and have no buckets."""
        ends = {saved.ids.stop for saved in self.saved.values() if saved.ids}
        nodes, types = {}, dict[str, str]()
        for saved in self.saved.values():
            buckets = 1 if saved.ids.start in ends else saved.ids.start - FIRST_UNKNOWN_ID
            settings: dict[str, Any] = {"num_buckets": buckets} if buckets > 1 else {}
            first, *others = saved.keys
            if others:
                settings |= {"encode_type": "combo", "name_sep": saved.name[len(first) :].partition(others[0])[0]}
            nodes[f"{saved.name}_ids"] = {"columns": [[first, *others]], "ops": [{"Categorify": settings}]}
            wide = {x: pa.int64() if pa.types.is_signed_integer(dtype) else dtype for x, dtype in saved.keys.items()}
            types |= {name: dtypes.name_of(dtype) for name, dtype in wide.items() if dtype != pa.null()}
        return build_graph(
            Document(folder, {"input": {"types": types}, "nodes": nodes, "output": list(nodes)}), input_settings
        )

    def _for(self, key: str, request: Request) -> _Saved | None:
        names = [name for name in self.saved if key.endswith(f"/{name}") and isinstance(request.statistic, Counts)]
        return self.saved[max(names, key=len)] if names else None

    def check(self, graph: Graph, requests: Mapping[str, Request]) -> None:
        if any(getattr(op, "single_table", False) for op in graph.ops):
            raise EtlError("the imported ids have single_table's offsets in them already, so leave that setting out")
        matches = {key: self._for(key, x) for key, x in requests.items() if isinstance(x.statistic, Counts)}
        unused = ", ".join(sorted(self.saved.keys() - {saved.name for saved in matches.values() if saved}))
        for key in (key for key, saved in matches.items() if saved is None):
            if unused:
                raise EtlError(
                    f"{requests[key].subject} has no vocabulary to take over, and these are unused: {unused}"
                )
            self._progress.warn(f"{requests[key].subject} has no vocabulary to take over, and is fitted anew.")
        if unused:
            self._progress.warn(f"The workflow does not use the vocabularies of {unused}.")

    def fits(self, requests: Mapping[str, Request], workspace: Workspace) -> dict[str, Fit]:
        workspace = replace(workspace, device="cpu")
        matches = {key: self._for(key, request) for key, request in requests.items()}
        return {key: self._vocabulary(saved, requests[key], workspace) for key, saved in matches.items() if saved}

    def _vocabulary(self, saved: _Saved, request: Request, workspace: Workspace) -> Vocabulary:
        counts = request.statistic
        assert isinstance(counts, Counts)
        if counts.first_id > saved.ids.start:
            raise EtlError(f"{request.subject} has more num_buckets than {saved.path} has ids for")
        if counts.first_id > FIRST_UNKNOWN_ID + 1:
            self._progress.warn(f'Unknown keys of "{saved.name}" go to other buckets than in NVTabular.')
        if len(types := counts.members or [counts.key_type]) != len(saved.keys):
            raise EtlError(f"{request.subject} has other members than {saved.path}")
        blocks = saved.blocks(workspace, types)
        written = write_vocabulary(workspace, request.file_stem, counts.key_type, saved.ids.start, blocks, 0, 0)
        # A saved workflow does not say how often a key was missing or rare.
        occurrences = {"counted": -written.rare_count, "rare_count": 0}
        return written.model_copy(update=occurrences | {"unused_ids": saved.ids.start - counts.first_id})


def import_nvtabular(
    folder: str,
    graph: Graph | None,
    input_settings: Sequence[str],
    inputs: Sequence[str],
    output: Destination,
    settings: Settings,
) -> jobs.Result:
    """With `inputs`, all but the vocabularies is fitted on them."""
    takeover = _Takeover(folder := files.checked(folder), settings.progress)
    if graph is None:
        settings.progress.warn("Only Categorify is taken over. For other ops and joint groups, pass --workflow.")
    elif not inputs:
        raise EtlError("--workflow needs the INPUT to fit its other ops on")
    workflow = graph or takeover.graph(folder, input_settings)
    if inputs:
        return jobs.fit(workflow, inputs, {}, output, settings, takeover=takeover)

    def build(draft: Draft) -> None:
        types = {name: dtypes.from_name(dtype) for name, dtype in workflow.options.types.items()}
        names = dict.fromkeys(name for saved in takeover.saved.values() for name in saved.keys)
        typed = {"": [Field(name, types.get(name, pa.null())) for name in names]}
        takeover.check(workflow, requests := make_plan(workflow, typed, {}).waiting)
        fits = takeover.fits(requests, Workspace.for_reading(draft.folder))
        outputs = [field for field, _ in make_plan(workflow, typed, fits).outputs]
        # Nothing says whether a column holds keys or lists of them, so either will do.
        members = {name for saved in takeover.saved.values() if len(saved.keys) > 1 for name in saved.keys}
        untyped = [field if field.name in members else Field(field.name, pa.null()) for field in typed[""]]
        save_fitted(draft.folder, workflow, {"": untyped}, fits, outputs, 0, [], {})
        save_profile(draft.folder, Profile(rows=0, columns={}))

    build_folder(output, {"workflow": workflow.as_data()}, build, settings.progress, takeover.paths)
    return jobs.Result(load_schema(output.path), None)
