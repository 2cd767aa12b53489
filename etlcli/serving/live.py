"""The workflow that is being served, and what replaces it. A request keeps the version that it began with."""

import logging
import os
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from etlcli.errors import EtlError
from etlcli.online.transformer import Transformer
from etlcli.serving.metrics import Metrics, Tally
from etlcli.serving.tensors import Tensors
from etlcli.store import files
from etlcli.workflow.fitted import MANIFEST_FILE, Fitted, fitted_in, load_fitted

if TYPE_CHECKING:
    from etlcli.serving.following import Follower

log = logging.getLogger("etlcli.serve")

_POLL_SECONDS = 0.5
_RETRY_POLLS = 60


class Version:
    def __init__(self, fitted: Fitted, only: Sequence[str], metrics: Metrics) -> None:
        self.transformer = Transformer(fitted, only)
        self.transformer.warm_up()
        self.tally = Tally(self.transformer, metrics)

    @cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.transformer)


def opened(path: str) -> Fitted:
    """A link is followed once, so that all files come from one folder even if it is moved meanwhile."""
    return load_fitted(path if files.is_remote(path) else os.path.realpath(path))


class Live:
    def __init__(self, path: str, only: Sequence[str], follow: str | None) -> None:
        self.metrics, self._path, self._only, self._topic = Metrics(), path, only, follow
        self._stamp, self._stopped = self._stamped(), threading.Event()
        self.version = Version(opened(path), only, self.metrics)
        self.metrics.workflow.labels(self.version.transformer.workflow_id).set(1)
        self._follower = self._new_follower()
        self._retired: Version | None = None
        self._thread = threading.Thread(target=self._watch, name="etl-reload", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        if self._follower:
            self._follower.close()

    def flush(self) -> None:
        """Requests that began before the last swap may have ended since."""
        for version in filter(None, (self._retired, self.version)):
            version.tally.flush()

    def _stamped(self) -> object:
        """Changes when the folder is replaced, or a link to it is moved."""
        home = fitted_in(self._path)
        entry = home and files.describe(f"{home}/{MANIFEST_FILE}")
        return entry and (entry, files.is_remote(entry.path) or os.path.realpath(entry.path))

    def _new_follower(self) -> "Follower | None":
        if self._topic is None:
            return None
        from etlcli.serving.following import Follower

        return Follower(self._topic, self.metrics)

    def _watch(self) -> None:
        retry_in = -1
        while not self._stopped.wait(_POLL_SECONDS):
            try:
                self.flush()
                self._retired, retry_in = None, retry_in - 1
                if (stamp := self._stamped()) and (stamp != self._stamp or not retry_in):
                    # A folder that is being copied in may have its manifest before its other files.
                    self._stamp, retry_in = stamp, _RETRY_POLLS
                    self._swap(opened(self._path))
                    retry_in = -1
                    if self._follower:
                        self._follower.rewind()
                if self._follower:
                    self._follower.step(self.version.transformer.fitted, self._swap)
            except Exception as error:  # Whatever is wrong with the new one, the old one goes on.
                self.metrics.reloads.labels("rejected").inc()
                kept, is_known = self.version.transformer.workflow_id, isinstance(error, EtlError | OSError)
                log.error("Still serving %s, as its successor is rejected: %s", kept, error, exc_info=not is_known)

    def _swap(self, fitted: Fitted) -> None:
        new = Version(fitted, self._only, self.metrics)
        self._retired, self.version = self.version, new
        self.metrics.workflow.labels(self._retired.transformer.workflow_id).set(0)
        self.metrics.workflow.labels(new.transformer.workflow_id).set(1)
        self.metrics.reloads.labels("swapped").inc()
        log.info("Serving %s.", new.transformer.workflow_id)
