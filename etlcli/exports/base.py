"""What every export starts from, and how it becomes a folder."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files as package_files
from typing import Any

from etlcli.errors import EtlError
from etlcli.fields import Field
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.model_inputs import EmbeddingTable, ModelInputs, embedding_tables
from etlcli.io.schema import SCHEMA_FILE, OutputSchema
from etlcli.progress import Progress
from etlcli.stats.key_file import KeyFile
from etlcli.store import files
from etlcli.store.workspace import Workspace
from etlcli.workflow.fitted import Fitted, fitted_in, load_fitted, load_schema


@dataclass(frozen=True)
class Subject:
    """A fitted workflow, its training rows, or both."""

    fitted: Fitted | None
    data: str | None
    schema: OutputSchema  # the data's, if there is any
    progress: Progress

    @classmethod
    def at(cls, folder: str, data: str | None, progress: Progress) -> "Subject":
        schema = load_schema(folder := files.checked(folder))
        fitted = load_fitted(folder) if fitted_in(folder) else None
        if data is None:
            return cls(fitted, folder if files.exists(f"{folder}/{SCHEMA_FILE}") else None, schema, progress)
        return cls(fitted, data := files.checked(data), schema_of_output(data, schema), progress)

    @cached_property
    def inputs(self) -> ModelInputs:
        return ModelInputs.of(self.schema.fields)

    @cached_property
    def tables(self) -> list[EmbeddingTable]:
        """Those of the slots, under names that any file system and consumer takes."""
        if not self.inputs.slots:
            raise EtlError("the output has no slots, and so no embeddings; Categorify or HashBucket makes them")
        tables = embedding_tables(self.inputs.slots)
        return [x._replace(name=name) for x, name in zip(tables, plain_names(x.name for x in tables), strict=True)]

    @property
    def workflow(self) -> Fitted:
        if self.fitted is None:
            raise EtlError(f"{self.data}: has only rows, and this export needs their fitted workflow")
        return self.fitted

    @property
    def workspace(self) -> Workspace:
        return Workspace.for_reading(self.fitted.folder if self.fitted else "")

    def vocabulary_of(self, field: Field) -> KeyFile | None:
        stored = self.fitted.manifest.statistics.values() if self.fitted else ()
        return next((x for x in stored if isinstance(x, KeyFile) and x.file == field.vocabulary), None)

    def longest(self, field: Field) -> int:
        """The most ids that a row has in this slot."""
        if field.is_list and field.lengths.max is None:
            raise EtlError(f'the lists of "{field.name}" have no known longest; pass the training rows as --data')
        return max(field.lengths.max or 0, 1)

    def mean_length(self, field: Field) -> float | None:
        if field.width is not None:
            return field.width
        return next(column.mean_length for column in self.schema.columns if column.name == field.name)


def schema_of_output(folder: str, like: OutputSchema) -> OutputSchema:
    if not files.exists(f"{folder}/{SCHEMA_FILE}"):
        raise EtlError(f"{folder}: is not an output of `etl run` or `etl transform`")
    if (schema := load_schema(folder)).workflow_id != like.workflow_id:
        raise EtlError(f"{folder}: has the ids of the workflow {schema.workflow_id}, and not of {like.workflow_id}")
    return schema


def plain_names(names: Iterable[str]) -> list[str]:
    """Letters, digits and underscores, and distinct in any letter case."""
    taken: dict[str, str] = {}
    for number, name in enumerate(names):
        plain = re.sub(r"[^A-Za-z0-9_]", "_", name)[:100] or "_"
        while plain.lower() in taken:
            plain += f"_{number}"
        taken[plain.lower()] = plain
    return list(taken.values())


def dimension_of(table: EmbeddingTable, chosen: int | None) -> int:
    """FBGEMM's kernels take multiples of 4."""
    return chosen or -(-table.dimension // 4) * 4


def export(
    subject: Subject,
    output: Destination,
    name: str,
    write: Callable[[str, str], Mapping[str, Any]],
    also_read: Iterable[str] = (),
) -> dict[str, Any]:
    """`write` gets the folder to fill and where that will end up, and returns what goes into `<name>.json`."""
    settings: dict[str, Any] = {"workflow_id": subject.schema.workflow_id}

    def build(draft: Draft) -> None:
        settings.update(write(draft.folder, draft.final))
        files.write_json(f"{draft.folder}/{name}.json", settings)
        if (companion := package_files("etlcli.exports.companions") / f"etl_{name}.py").is_file():
            files.write_bytes(f"{draft.folder}/{companion.name}", companion.read_bytes(), sync=True)

    read = [*also_read, *([subject.fitted.path] if subject.fitted else [])]
    read += [f"{subject.data}/{SCHEMA_FILE}"] if subject.data else []
    build_folder(output, {"export": name}, build, subject.progress, read)
    return settings
