"""Opens an input for a job that has no plan."""

import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from etlcli.engine.engine import Engine
from etlcli.engine.parse import parse_raw
from etlcli.engine.runner import Runner
from etlcli.engine.settings import Settings
from etlcli.errors import EtlError
from etlcli.fields import Field
from etlcli.io.folders import Draft
from etlcli.io.inputs import Input
from etlcli.io.options import InputOptions, Unsettled
from etlcli.store import files
from etlcli.store.journal import Journal


def settled[T](options: InputOptions, job: Callable[[InputOptions], T]) -> T:
    """Runs the job again with any setting that a file turns out to need, where there is a safe one."""
    try:
        return job(options)
    except Unsettled as need:
        given = options.model_dump(exclude_defaults=True)
        if need.settings.keys() <= given.keys():
            raise
        return settled(InputOptions.model_validate(given | dict(need.settings)), job)


@contextmanager
def scratch(settings: Settings, runner: Runner, source: Input) -> Iterator[Draft]:
    """For a job that writes no folder."""
    folder = f"{files.absolute(files.checked(settings.spill_dir or tempfile.gettempdir()))}/etl-{uuid.uuid4().hex}"
    try:
        try:
            files.make_folder(folder, parents=True)
        except OSError as error:
            raise EtlError(f"{folder}: cannot be created: {error.strerror}") from None
        runner.require_shared([files.absolute(path) for path in source.stored_paths[:1]], [folder])
        yield Draft(folder, folder, journal := Journal(f"{folder}/done"), folder, journal)
    finally:
        with suppress(OSError):
            files.remove(folder)


def engine_over(
    source: Input,
    columns: Sequence[str],
    keys: Collection[str],
    settings: Settings,
    runner: Runner,
    draft: Draft,
    fitted: str = "",
) -> tuple[dict[str, Field], Engine]:
    """With every column's field. Without a `fitted` folder, what it learns goes with what it spills."""
    source.fields(columns)  # Files that disagree are refused before any work.
    parsed = parse_raw(source, list(columns), keys, settings, runner, draft)
    fields = source.fields(columns)
    engine = Engine(settings, runner, source.dataset(parsed, fields, columns), draft, fitted or draft.spill)
    return {field.name: field for field in fields}, engine
