"""Output folders that are complete or visibly absent, and the drafts that a killed run resumes from.

.OUT.etl-partial/ATTEMPT/job.json    what is being run, and where it spills
                         new/        becomes OUT
                         done/       the journal
"""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from etlcli import __version__
from etlcli.errors import EtlError
from etlcli.io.targets import Target, target_at
from etlcli.progress import Progress
from etlcli.store import files
from etlcli.store.journal import Journal


@dataclass(frozen=True)
class Destination:
    path: str
    overwrite: bool = False
    resume: bool = False


@dataclass(frozen=True)
class Draft:
    folder: str  # becomes the output
    final: str  # where that will be
    journal: Journal
    spill: str  # removed when the process ends in any way that it can see coming
    spill_journal: Journal  # of the work whose results are in there

    def within(self, name: str) -> "Draft":
        """For one of several outputs, each in a folder of its own."""
        files.make_folder(f"{self.folder}/{name}")
        journal, spill_journal = self.journal.within(name), self.spill_journal.within(name)
        return Draft(f"{self.folder}/{name}", f"{self.final}/{name}", journal, self.spill, spill_journal)


def build_folder(
    destination: Destination,
    job: Mapping[str, Any],
    build: Callable[[Draft], None],
    progress: Progress,
    inputs: Iterable[str] = (),
    spill_dir: str | None = None,
    share_spill: bool = False,
) -> None:
    """`job` holds, as JSON data under names for the user, all that the result depends on."""
    target = target_at(files.checked(destination.path))
    target.refuse_to_hold(inputs)
    digests = {name: _digest(part) for name, part in {**job, "version of etl": __version__}.items()}
    if destination.resume and target.job() == _digest(digests) and not _attempts(target):
        progress.note(f"{target.given} is complete already.")
        return None
    if not destination.resume:
        target.require_replaceable(destination.overwrite)
    with target.locked():
        attempts = _attempts(target)
        target.recover()
        if destination.resume and target.job() == _digest(digests):
            return _remove(target, attempts)
        attempt = _resumable(target, attempts, digests) if destination.resume else None
        if attempt is None:
            target.require_replaceable(destination.overwrite)
            if target.is_exclusive:
                _remove(target, attempts)
        else:
            progress.note("Resuming.")
        overwrite = destination.overwrite or (attempt is not None and attempts[attempt]["overwrite"])
        name = attempt or uuid.uuid4().hex[:12]
        folder = f"{target.work}/{name}"
        spill = _spill_folder(folder, name, spill_dir, share_spill)
        if attempt and attempts[attempt]["spill"] != spill:
            _remove_spill(name, attempts[attempt])
        record = {"job": digests, "spill": spill, "overwrite": overwrite}
        files.make_folder(folder)
        files.write_bytes(f"{folder}/job.json", json.dumps(record).encode())
        try:
            _build_and_publish(target, name, record, build)
        except EtlError:
            if not attempt:  # A mistake, unlike a fault, is not mended by trying again.
                _remove(target, {name: record})
            raise
        except BaseException:
            progress.note("Stopped. The same command with --resume continues from what is finished.")
            raise
        return _remove(target, _attempts(target))


def _build_and_publish(target: Target, name: str, record: Mapping[str, Any], build: Callable[[Draft], None]) -> None:
    folder, spill = f"{target.work}/{name}", record["spill"]
    try:
        for needed in (f"{folder}/new", spill):
            try:
                files.make_folder(needed, parents=True)
            except OSError as error:
                raise EtlError(f"{needed}: cannot be created: {error.strerror}") from None
        journal = Journal(f"{folder}/done")
        if (names := journal.result(built := journal.note("built"))) is None:
            build(Draft(f"{folder}/new", target.path, journal, spill, Journal(f"{spill}/done")))
            names = files.names_under(f"{folder}/new")
            files.remove(f"{folder}/new", [name for name in names if name.endswith(files.PARTIAL_SUFFIX)])
            built.write(names := [name for name in names if not name.endswith(files.PARTIAL_SUFFIX)])
        target.publish(name, names, _digest(record["job"]), record["overwrite"])
    finally:
        with suppress(OSError):
            files.remove(spill)


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def _spill_folder(attempt_folder: str, name: str, spill_dir: str | None, shared: bool) -> str:
    if spill_dir is None:
        spill_dir = tempfile.gettempdir() if files.is_remote(attempt_folder) and not shared else attempt_folder
    # Spill files are not flushed to the disk, so those from before a restart cannot be trusted.
    return f"{files.absolute(files.checked(spill_dir))}/etl-{name}-{psutil.boot_time():.0f}"


def _attempts(target: Target) -> dict[str, dict[str, Any]]:
    attempts = {}
    for entry in files.children(target.work):
        if entry.kind == "directory":
            try:
                record = json.loads(files.read_bytes(f"{entry.path}/job.json"))
            except (FileNotFoundError, ValueError):
                record = {}
            attempts[entry.path.rpartition("/")[2]] = record
    return attempts


def _resumable(target: Target, attempts: Mapping[str, Mapping[str, Any]], digests: Mapping[str, str]) -> str | None:
    """None if nothing had begun."""
    begun = {name: record["job"] for name, record in attempts.items() if record}
    for name, job in begun.items():
        if job == digests:
            return name
    for job in begun.values():
        changed = " and ".join(part for part in digests if job.get(part) != digests[part])
        raise EtlError(f"{target.given}: cannot resume, as the {changed} changed; run without --resume to start again")
    return None


def _remove(target: Target, attempts: Mapping[str, Mapping[str, Any]]) -> None:
    for name, record in attempts.items():
        _remove_spill(name, record)
        # First, so that a half-removed attempt is never resumed.
        files.remove(f"{target.work}/{name}", ["job.json"])
        files.remove(f"{target.work}/{name}")


def _remove_spill(name: str, record: Mapping[str, Any]) -> None:
    if record.get("spill", "").rpartition("/")[2].startswith(f"etl-{name}-"):  # and never any other folder
        files.remove(record["spill"])
