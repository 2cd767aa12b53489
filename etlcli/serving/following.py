"""Applies the deltas of a topic in the order of their lineage, each once, however they arrive."""

import hashlib
import io
import logging
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from etlcli.errors import EtlError
from etlcli.io.schema import Lineage
from etlcli.online.cache import cached_folder
from etlcli.serving.kafka import HEADER, Label, Topic, library
from etlcli.serving.metrics import Metrics
from etlcli.workflow.deltas import apply_deltas, names_in
from etlcli.workflow.fitted import MANIFEST_FILE, Fitted, load_fitted, parsed_manifest

log = logging.getLogger("etlcli.serve")

_MESSAGES_AT_ONCE = 64


class Follower:
    """It commits no offsets: what has been applied follows from the workflow that is served."""

    def __init__(self, url: str, metrics: Metrics) -> None:
        self._topic, self._metrics = Topic.at(url), metrics
        self._consumer = self._topic.client(
            "Consumer", {"group.id": "etl-serve", "enable.auto.commit": False, "auto.offset.reset": "earliest"}
        )
        self._scratch = tempfile.TemporaryDirectory(prefix="etl-")
        self._parts: dict[str, dict[int, bytes]] = {}
        self._waiting: dict[str, Label] = {}  # whole ones, by the id that each gives
        self._reported: set[str] = set()
        self.rewind()

    def rewind(self) -> None:
        self._parts, self._waiting = {}, {}
        self._consumer.assign([library().TopicPartition(self._topic.name, 0, library().OFFSET_BEGINNING)])

    def close(self) -> None:
        self._consumer.close()
        self._scratch.cleanup()

    def step(self, served: Fitted, swap: Callable[[Fitted], None]) -> None:
        lineage = served.manifest.output.lineage
        while messages := self._consumer.consume(_MESSAGES_AT_ONCE, 0.05):
            for message in messages:
                self._take(message, lineage)
        chain, last = list[Label](), lineage.workflow_id
        while label := next((x for x in self._waiting.values() if x.parent == last), None):
            chain.append(self._waiting.pop(last := label.workflow_id))
        self._report_gap(last)
        if chain:
            self._apply(served, chain, swap)

    def _apply(self, served: Fitted, chain: list[Label], swap: Callable[[Fitted], None]) -> None:
        """A backlog in one go. If that fails, then as far as the one at fault, and those after it wait."""

        def build(target: Path) -> None:
            with tempfile.TemporaryDirectory(dir=self._scratch.name) as folder:
                unpacked = [self._unpacked(label, Path(folder, str(i))) for i, label in enumerate(chain)]
                apply_deltas(served, unpacked, target)

        try:
            identity = ["deltas", served.manifest.output.workflow_id, *(label.sha256 for label in chain)]
            swap(load_fitted(str(cached_folder(repr(identity), build))))
        except Exception:
            if len(chain) == 1:
                raise
            self._waiting[chain[-1].workflow_id] = chain[-1]
            self._apply(served, chain[:-1], swap)
        else:
            for label in chain:
                self._path(label).unlink(missing_ok=True)

    def _path(self, label: Label) -> Path:
        return Path(self._scratch.name, hashlib.sha256(label.sha256.encode()).hexdigest())

    def _take(self, message: Any, lineage: Lineage) -> None:
        if message.error():
            return self._report(f"{self._topic.url}: {message.error().str()}")
        try:
            label = Label.model_validate_json(dict(message.headers() or ()).get(HEADER) or b"")
        except ValidationError:
            return self._report(f"{self._topic.url}: has messages that are not deltas.")
        applied = [*lineage.ancestors, lineage.workflow_id]
        if label.first != applied[0]:
            return self._report(f"{self._topic.url}: has deltas for {label.first}, which is not what is served.")
        if label.workflow_id not in applied and label.workflow_id not in self._waiting:
            (parts := self._parts.setdefault(label.sha256, {}))[label.part] = message.value() or b""
            if all(part in parts for part in range(label.parts)):
                self._path(label).write_bytes(b"".join(parts[part] for part in range(label.parts)))
                del self._parts[label.sha256]
                self._waiting[label.workflow_id] = label
        return None

    def _unpacked(self, label: Label, folder: Path) -> str:
        content, place = self._path(label).read_bytes(), f"the delta to {label.workflow_id}"
        if hashlib.sha256(content).hexdigest() != label.sha256 or not zipfile.is_zipfile(io.BytesIO(content)):
            raise EtlError(f"{place} is damaged")
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if MANIFEST_FILE not in archive.namelist() or any(x.compress_type for x in archive.infolist()):
                raise EtlError(f"{place} is not one that etl wrote")
            manifest = parsed_manifest(archive.read(MANIFEST_FILE), place)
            if (manifest.output.workflow_id, (manifest.output.ancestors or [])[-1:]) != (
                label.workflow_id,
                [label.parent],
            ):
                raise EtlError(f"{place} holds another workflow than its header says")
            archive.extractall(folder, names_in(manifest) & set(archive.namelist()))
        return str(folder)

    def _report_gap(self, served: str) -> None:
        self._metrics.gap.set(bool(self._waiting))
        for label in (label for label in self._waiting.values() if label.parent not in self._waiting):
            self._report(
                f"There is a gap: the delta to {label.workflow_id} follows {label.parent}, and {served} is served."
            )

    def _report(self, problem: str) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            log.error("%s", problem)
