"""The fitted workflow: a movable folder with a JSON manifest and Parquet vocabularies and tables."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pyarrow as pa
import pydantic
from pydantic import BaseModel, ConfigDict, ValidationError

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.fields import Field
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.schema import SCHEMA_FILE, Lineage, OutputSchema
from etlcli.io.targets import require_complete
from etlcli.progress import Progress
from etlcli.stats.base import Fit
from etlcli.stats.extremes import ExtremesFit
from etlcli.stats.key_file import KeyFile
from etlcli.stats.moments import MomentsFit
from etlcli.stats.profile import Profile
from etlcli.stats.quantiles import QuantilesFit
from etlcli.stats.table import Table
from etlcli.stats.vocabulary import Vocabulary
from etlcli.store import files
from etlcli.workflow.document import Document
from etlcli.workflow.graph import Graph, build_graph
from etlcli.workflow.plan import Plan
from etlcli.workflow.planner import Columns, Situation, make_plan
from etlcli.workflow.seal import require_intact, sealed

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
PROFILE_FILE = "profile.json"
WORKFLOW_FOLDER = "_workflow"
"""Where `etl run` puts the fitted workflow inside its output."""


class FitFile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    fingerprint: str
    rows: int


_FITS = {
    "moments": MomentsFit,
    "extremes": ExtremesFit,
    "quantiles": QuantilesFit,
    "vocabulary": Vocabulary,
    "table": Table,
}


class OtherFit(Fit):
    """A plug-in's own kind of statistic."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"properties": {"kind": {"not": {"enum": list(_FITS)}}}})

    def identity(self) -> object:
        return self.model_dump()


def _kind_of(fit: Any) -> str:
    kind = fit.get("kind") if isinstance(fit, dict) else getattr(fit, "kind", None)
    return kind if isinstance(kind, str) and kind in _FITS else "other"


if TYPE_CHECKING:
    _AnyFit = Fit
else:
    _AnyFit = Annotated[
        reduce(or_, (Annotated[fit, pydantic.Tag(kind)] for kind, fit in (_FITS | {"other": OtherFit}).items())),
        pydantic.Discriminator(_kind_of),
    ]


class Manifest(BaseModel):
    """The manifest of a fitted workflow."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    format_version: Literal[1]
    workflow: dict[str, Any] = pydantic.Field(description="The workflow, with every default spelt out.")
    input_types: dict[str, str] = pydantic.Field(
        description="Every column of the fit's input, in order. `null` where the type is unknown or no op takes it."
    )
    table_types: dict[str, dict[str, str]] = pydantic.Field(description="The same for each side table.")
    missing_marks: dict[str, list[str]] = pydantic.Field(
        description="By input column, the texts that the fit read as missing. Requests are read in the same way."
    )
    fit_files: list[FitFile] = pydantic.Field(
        description="The files of the fit and its updates in order, if it has vocabularies or roles matter to it."
    )
    statistics: dict[str, _AnyFit] = pydantic.Field(
        description="By node, op number and column or group, joined with `/`; a shared vocabulary by `/` and its name."
    )
    output: OutputSchema
    sha256: str = pydantic.Field("", description="Of the other fields, in order, as compact ASCII JSON.")


@dataclass(frozen=True, eq=False)
class Fitted:
    manifest: Manifest
    graph: Graph
    folder: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{MANIFEST_FILE}"

    @cached_property
    def columns(self) -> Columns:
        return {
            table: [Field(name, dtypes.from_name(dtype)) for name, dtype in types.items()]
            for table, types in {**self.manifest.table_types, "": self.manifest.input_types}.items()
        }

    def plan(self, graph: Graph, situation: Situation) -> Plan:
        """Of the workflow or a part of it, for the columns of the fit."""
        if (key := (tuple(graph.output), situation)) not in self._plans:
            plan = make_plan(graph, self.columns, self.manifest.statistics, situation)
            for lacking in plan.waiting:
                raise EtlError(f'{self.path}: is damaged: it lacks the statistic "{lacking}"')
            self._plans[key] = plan
        return self._plans[key]

    def profile(self) -> Profile:
        try:
            data = json.loads(files.read_bytes(path := f"{self.folder}/{PROFILE_FILE}"))
            return Profile.model_validate(require_intact(data))
        except FileNotFoundError:
            raise EtlError(f"{path}: this profile of the fitted workflow is missing") from None
        except (ValueError, RecursionError) as error:
            raise _damaged(path, error) from None

    def read_columns(self, graph: Graph) -> list[str]:
        """Those of the input that the workflow, or that part of it, uses."""
        return self.plan(graph, Situation("eval", False)).input_columns()

    @cached_property
    def _plans(self) -> dict[object, Plan]:
        return {}


def save_fitted(
    folder: str,
    graph: Graph,
    columns: Columns,
    fits: Mapping[str, Fit],
    outputs: Sequence[Field],
    rows: int,
    fit_files: list[FitFile],
    missing_marks: Mapping[str, list[str]],
    ancestors: Sequence[str] = (),
) -> OutputSchema:
    """Write the manifest, and return its schema. The vocabularies and tables are in `folder` already."""
    workflow = graph.as_data()
    types = {table: {field.name: _type_name(field.type) for field in fields} for table, fields in columns.items()}
    identities = {key: fit.identity() for key, fit in fits.items()}
    names = [field.name for field in outputs]
    digest = hashlib.sha256(json.dumps([workflow["nodes"], names, identities, *ancestors], sort_keys=True).encode())
    schema = OutputSchema.of(outputs, rows, Lineage(digest.hexdigest()[:16], ancestors))
    manifest = Manifest.model_validate(
        {
            "format_version": FORMAT_VERSION,
            "workflow": workflow,
            "input_types": types.pop(""),
            "table_types": types,
            "missing_marks": missing_marks,
            "fit_files": fit_files,
            "statistics": {key: fit.model_dump() for key, fit in fits.items()},
            "output": schema,
        }
    )
    _require_files(manifest, folder)
    files.write_bytes(f"{folder}/{MANIFEST_FILE}", sealed(manifest, indent=2), sync=True)
    return schema


def save_profile(folder: str, profile: Profile) -> None:
    files.write_bytes(f"{folder}/{PROFILE_FILE}", sealed(profile), sync=True)


def _type_name(dtype: pa.DataType) -> str:
    return dtypes.name_of(dtype if dtypes.is_computable(dtype) else dtypes.with_element(dtype, pa.null()))


def load_fitted(folder: str, input_settings: Sequence[str] = (), graph: Graph | None = None) -> Fitted:
    """`folder` is a fitted workflow, or the output of `etl run`. `graph` is its workflow, if the caller has that."""
    manifest, home = _load_manifest(folder)
    graph = graph or build_graph(Document(f"{home}/{MANIFEST_FILE}", manifest.workflow), input_settings)
    return Fitted(manifest, graph, files.absolute(home))


def fitted_in(folder: str) -> str | None:
    """The folder itself or its `_workflow`, whichever is a fitted workflow."""
    return next((at for at in (folder, f"{folder}/{WORKFLOW_FOLDER}") if files.exists(f"{at}/{MANIFEST_FILE}")), None)


def _load_manifest(folder: str) -> tuple[Manifest, str]:
    """With the folder that it is in."""
    require_complete(folder := files.checked(folder))
    if (home := fitted_in(folder)) is None:
        raise EtlError(f"{folder}: is not a fitted workflow; `etl fit` and `etl run` write one")
    manifest = parsed_manifest(files.read_bytes(path := f"{home}/{MANIFEST_FILE}"), path)
    _require_files(manifest, home)
    return manifest, home


def parsed_manifest(content: bytes, path: str) -> Manifest:
    try:
        data = json.loads(content)
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise EtlError(f"{path}: has format version {version}, and this etl reads {FORMAT_VERSION}; upgrade etl")
        return Manifest.model_validate(require_intact(data))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from None


def copy_fitted(fitted: Fitted, output: Destination) -> None:
    def build(draft: Draft) -> None:
        copy_fitted_files(fitted, draft.folder)

    build_folder(output, {"workflow": fitted.manifest.output.workflow_id}, build, Progress(), [fitted.path])


def copy_fitted_files(fitted: Fitted, target: str) -> None:
    stored = key_files(fitted.manifest.statistics)
    copy_files([*(each.file for each in stored), PROFILE_FILE, MANIFEST_FILE], fitted.folder, target)


def key_files(fits: Mapping[str, Fit]) -> list[KeyFile]:
    return [each for fit in fits.values() if isinstance(fit, KeyFile) for each in fit.with_others]


def copy_files(names: Iterable[str], source: str, target: str) -> None:
    for name in names:
        files.make_folder(f"{target}/{name}".rpartition("/")[0])
        with files.writing(f"{target}/{name}", sync=True) as local:
            files.download(f"{source}/{name}", local)


def _require_files(manifest: Manifest, folder: str) -> None:
    for each in key_files(manifest.statistics):
        each.entry(folder)


def load_schema(folder: str) -> OutputSchema:
    """The schema of an output folder or a fitted workflow."""
    require_complete(folder := files.checked(folder))
    if not files.exists(path := f"{folder}/{SCHEMA_FILE}"):
        return _load_manifest(folder)[0].output
    try:
        return OutputSchema.model_validate_json(files.read_bytes(path))
    except ValueError as error:
        raise _damaged(path, error) from None


def output_schemas(paths: Sequence[str]) -> dict[str, OutputSchema]:
    """Of the outputs that these files are in."""
    folders = {re.sub(r"(/[^/]*=[^/]*)*$", "", path.rpartition("/")[0] or ".") for path in paths}
    return {folder: load_schema(folder) for folder in sorted(folders) if files.exists(f"{folder}/{SCHEMA_FILE}")}


def _damaged(path: str, error: Exception) -> EtlError:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return EtlError(f"{path}: is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}")
    return EtlError(f"{path}: is damaged: {error}")
