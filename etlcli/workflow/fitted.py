"""The fitted workflow: a movable folder with a JSON manifest and Parquet vocabularies."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pyarrow as pa
import pydantic
from pydantic import BaseModel, ConfigDict, ValidationError

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.fields import Field
from etlcli.io.targets import require_complete
from etlcli.stats.base import Fit
from etlcli.stats.moments import MomentsFit
from etlcli.stats.vocabulary import Vocabulary
from etlcli.store import files
from etlcli.workflow.document import Document
from etlcli.workflow.graph import Graph, build_graph
from etlcli.workflow.schema import SCHEMA_FILE, OutputSchema

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
WORKFLOW_FOLDER = "_workflow"
"""Where `etl run` puts the fitted workflow inside its output."""


class Manifest(BaseModel):
    """The manifest of a fitted workflow."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    format_version: Literal[1]
    workflow: dict[str, Any] = pydantic.Field(description="The workflow, with every default spelt out.")
    input_types: dict[str, str] = pydantic.Field(
        description="Every column of the fit's input, in order. `null` where the type is unknown or no op takes it."
    )
    statistics: dict[str, Annotated[MomentsFit | Vocabulary, pydantic.Field(discriminator="kind")]] = pydantic.Field(
        description="By node, op number and column or group, joined with `/`."
    )
    output: OutputSchema


@dataclass(frozen=True)
class Fitted:
    manifest: Manifest
    graph: Graph
    folder: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{MANIFEST_FILE}"

    @property
    def input_fields(self) -> list[Field]:
        return [Field(name, dtypes.from_name(dtype)) for name, dtype in self.manifest.input_types.items()]


def save_fitted(
    folder: str, graph: Graph, inputs: Sequence[Field], fits: Mapping[str, Fit], outputs: Sequence[Field], rows: int
) -> str:
    """Write the manifest, and return the workflow's id. The vocabularies are in `folder` already."""
    workflow = graph.as_data()
    types = {field.name: _type_name(field.type) for field in inputs}
    identities = {key: fit.identity() for key, fit in fits.items()}
    names = [field.name for field in outputs]
    digest = hashlib.sha256(json.dumps([workflow["nodes"], names, identities], sort_keys=True).encode())
    schema = OutputSchema.of(outputs, rows, digest.hexdigest()[:16])
    manifest = Manifest.model_validate(
        {
            "format_version": FORMAT_VERSION,
            "workflow": workflow,
            "input_types": types,
            "statistics": fits,
            "output": schema,
        }
    )
    _require_vocabularies(manifest, folder)
    files.write_bytes(f"{folder}/{MANIFEST_FILE}", f"{manifest.model_dump_json(indent=2)}\n".encode(), sync=True)
    return schema.workflow_id


def _type_name(dtype: pa.DataType) -> str:
    return dtypes.name_of(dtype if dtypes.is_computable(dtype) else dtypes.with_element(dtype, pa.null()))


def load_fitted(folder: str, input_settings: Sequence[str] = ()) -> Fitted:
    """`folder` is a fitted workflow, or the output of `etl run`."""
    require_complete(folder := files.checked(folder))
    home = next((at for at in (folder, f"{folder}/{WORKFLOW_FOLDER}") if files.exists(f"{at}/{MANIFEST_FILE}")), None)
    if home is None:
        raise EtlError(f"{folder}: is not a fitted workflow; `etl fit` and `etl run` write one")
    path = f"{home}/{MANIFEST_FILE}"
    try:
        data = json.loads(files.read_bytes(path))
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise EtlError(f"{path}: has format version {version}, and this etl reads {FORMAT_VERSION}; upgrade etl")
        manifest = Manifest.model_validate(data)
    except ValueError as error:
        raise _damaged(path, error) from None
    _require_vocabularies(manifest, home)
    return Fitted(manifest, build_graph(Document(path, manifest.workflow), input_settings), files.absolute(home))


def _require_vocabularies(manifest: Manifest, folder: str) -> None:
    for fit in manifest.statistics.values():
        if isinstance(fit, Vocabulary):
            fit.entry(folder)


def load_schema(folder: str) -> OutputSchema:
    """The schema of an output folder or a fitted workflow."""
    require_complete(folder := files.checked(folder))
    if not files.exists(path := f"{folder}/{SCHEMA_FILE}"):
        return load_fitted(folder).manifest.output
    try:
        return OutputSchema.model_validate_json(files.read_bytes(path))
    except ValueError as error:
        raise _damaged(path, error) from None


def _damaged(path: str, error: ValueError) -> EtlError:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return EtlError(f"{path}: is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}")
    return EtlError(f"{path}: is damaged: {error}")
