"""The part of each vocabulary that a process holds in memory. Ids rise as counts fall, so it is a prefix."""

import threading
from collections.abc import Iterable

import numpy as np

from etlcli.backends import keys
from etlcli.backends.key_index import KeyIndex
from etlcli.stats.vocabulary import Checksum, Vocabulary
from etlcli.store.workspace import Workspace

_BYTES_PER_KEY = 40


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.index: KeyIndex | None = None


_LOADED: dict[tuple[str, str, int], _Slot] = {}


def hot_sizes(vocabularies: Iterable[Vocabulary], room: int) -> dict[str, int]:
    """The keys to hold of each, by file. Small ones are whole, and large ones share what is left."""

    def cost(vocabulary: Vocabulary) -> int:
        return _BYTES_PER_KEY * vocabulary.size + 3 * vocabulary.text_bytes

    waiting = sorted({vocabulary.file: vocabulary for vocabulary in vocabularies}.values(), key=cost)
    sizes = {}
    for i, vocabulary in enumerate(waiting):
        share = min(cost(vocabulary), max(room, 0) // (len(waiting) - i))
        sizes[vocabulary.file] = vocabulary.size * share // max(cost(vocabulary), 1)
        room -= share
    return sizes


def hot_index(workspace: Workspace, vocabulary: Vocabulary, size: int) -> KeyIndex:
    """A read-only cache: a worker that lacks an entry makes the same one."""
    # A worker outlives a killed client, and the resumed run may hold another number of keys.
    slot = _LOADED.setdefault((workspace.spill, vocabulary.file, size), _Slot())
    with slot.lock:
        if slot.index is None:
            backend = workspace.backend
            with backend.task_scope():  # Other tasks use it before this one ends.
                parts = list(vocabulary.read(workspace, range(size)))
                values = keys.concatenate(backend, parts) if parts else backend.xp.empty(0, np.int64)
                del parts
                if size == vocabulary.size:  # Otherwise those who spill the rest check it.
                    (checksum := Checksum(backend)).add(values)
                    vocabulary.verify(workspace, checksum.total)
                slot.index = KeyIndex.of(backend, values)
        return slot.index


def forget(spill: str) -> None:
    """Drop what one run has loaded, known by its spill folder."""
    for key in [key for key in list(_LOADED) if key[0] == spill]:
        del _LOADED[key]
