"""What a process holds in memory of the fitted tables. Of a vocabulary that may be a prefix: its most frequent keys."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from etlcli.backends import coded, columns, keys
from etlcli.backends.column import Array, Column
from etlcli.backends.key_index import KeyIndex
from etlcli.expr.nodes import Lookup, Probe, Whole
from etlcli.stats.key_file import KeyFile
from etlcli.store.workspace import Workspace

_BYTES_PER_KEY = 40


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


_LOADED: dict[tuple[object, ...], _Slot] = {}


def hot_sizes(vocabularies: Iterable[KeyFile], room: int) -> dict[str, int]:
    """The keys to hold of each, by file. Small ones are whole, and large ones share what is left."""

    def cost(vocabulary: KeyFile) -> int:
        return _BYTES_PER_KEY * vocabulary.size + 3 * vocabulary.text_bytes

    waiting = sorted({vocabulary.file: vocabulary for vocabulary in vocabularies}.values(), key=cost)
    sizes = {}
    for i, vocabulary in enumerate(waiting):
        share = min(cost(vocabulary), max(room, 0) // (len(waiting) - i))
        sizes[vocabulary.file] = vocabulary.size * share // max(cost(vocabulary), 1)
        room -= share
    return sizes


class Resident:
    """A read-only cache: a worker that lacks an entry makes the same one. By itself it holds every table whole."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def ids(self, node: Lookup, key: Column) -> Array:
        return self.hot_ids(node, key, node.table.size, node.unknown)

    def hot_ids(self, node: Lookup, key: Column, size: int, unknown: int) -> Array:
        # A worker outlives a killed client, and the resumed run may hold another number of keys.
        index = self._loaded(lambda: loaded_index(self.workspace, node.table, size), node.table.file, size)
        return index.find(key, node.table.first_id, unknown, node.missing)

    def columns(self, node: Probe) -> list[Column]:
        return [self._column(node.table, name) for name in node.columns]

    def whole(self, node: Whole) -> Column:
        def computed() -> Column:
            backend = self.workspace.backend
            return node.function(
                backend, columns.decoded(backend, self._column(node.table, node.column)), *node.arguments
            )

        return self._loaded(computed, node.table.file, node.column, node.function, node.arguments)

    def _column(self, table: KeyFile, name: str) -> Column:
        def loaded() -> Column:
            backend, column = self.workspace.backend, loaded_column(self.workspace, table, name)
            is_small = _BYTES_PER_KEY * table.rows + 2 * table.bytes_of(name) <= self.workspace.batch_bytes
            gains = backend.has_codes and is_small and column.is_text and column.lists is None
            return coded.encoded(backend, column) if gains else column

        return self._loaded(loaded, table.file, name)

    def _loaded[T](self, load: Callable[[], T], *name: object) -> T:
        slot = _LOADED.setdefault((self.workspace.spill, self.workspace.device, *name), _Slot())
        with slot.lock:
            if slot.value is None:
                with self.workspace.backend.task_scope():  # Other tasks use it before this one ends.
                    slot.value = load()
            return slot.value


def loaded_column(workspace: Workspace, table: KeyFile, name: str) -> Column:
    return table.read_columns(workspace, [name], range(table.rows))[0]


def loaded_index(workspace: Workspace, vocabulary: KeyFile, size: int) -> KeyIndex:
    """Of its first keys."""
    backend, parts = workspace.backend, list(vocabulary.read(workspace, range(size)))
    values = keys.concatenate(backend, parts) if parts else backend.xp.empty(0, np.int64)
    del parts
    return KeyIndex.of(backend, values)


def forget(spill: str) -> None:
    """Drop what one run has loaded, known by its spill folder."""
    for key in [key for key in list(_LOADED) if key[0] == spill]:
        _LOADED.pop(key, None)
