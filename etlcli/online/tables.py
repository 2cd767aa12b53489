"""The fitted tables, for the evaluator. Large ones are mapped from the cache, so processes share them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from etlcli.backends.column import Array, Column, Lists, Strings
from etlcli.backends.cpu import kernels
from etlcli.backends.key_index import KeyIndex
from etlcli.engine.resident import Resident, loaded_column, loaded_index
from etlcli.expr.nodes import Expr, Lookup, Probe, Whole, walk
from etlcli.online.cache import mapped
from etlcli.stats.key_file import KEYS, Checksum, KeyFile, in_hex
from etlcli.store.workspace import Workspace

_MAPPED_FROM_BYTES = 1 << 18
_NO_MASK, _NO_OFFSETS, _NO_BYTES = (np.empty(0, dtype) for dtype in (bool, np.int64, np.uint8))


class Stacked:
    """Stands for several vocabularies in a Lookup, whose keys are as many equal runs, end to end."""

    def __init__(self, indexes: Sequence[KeyIndex], first_ids: Sequence[int]) -> None:
        self._indexes = indexes  # The addresses are good for as long as these live.
        self.described = kernels.described([index.table for index in indexes], first_ids)


class Tables(Resident):
    """All that the expressions need is loaded ahead, so a damaged file shows at once, and the folder may go."""

    def __init__(self, folder: str) -> None:
        super().__init__(Workspace.for_reading(folder))
        self._held: dict[object, Any] = {}

    def load(self, roots: Sequence[Expr]) -> None:
        for node in walk(roots):
            if isinstance(node, Lookup):
                self.index(node.table)
            elif isinstance(node, Probe):
                self.columns(node)
            elif isinstance(node, Whole):
                self.whole(node)

    def ids(self, node: Lookup, key: Column) -> Array:
        if not isinstance(table := node.table, Stacked):
            return self.index(table).find(key, table.first_id, node.unknown, node.missing)
        values, found = key.values, np.empty(len(key.values), np.int32)
        if isinstance(values, Strings):
            keys = np.empty(len(found), np.int64), values.offsets, values.data
        else:
            keys = key.array.astype(np.int64, copy=False), _NO_OFFSETS, _NO_BYTES
        valid = _NO_MASK if key.valid is None else key.valid
        kernels.find_in_each(found, table.described, *keys, valid, node.unknown, node.missing)
        return found

    def index(self, table: KeyFile) -> KeyIndex:
        def arrays() -> Mapping[str, Array]:
            index, checksum = loaded_index(self.workspace, table, table.size), Checksum(backend)
            checksum.add(index.values())
            if in_hex(checksum.total) != table.checksum:  # Other workflows find the index in the cache by it.
                raise table.changed(self.workspace.fitted)
            return index.as_arrays()

        backend = self.workspace.backend
        return self._loaded(lambda: KeyIndex.from_arrays(backend, _shared(table, KEYS, "index", arrays)), table.file)

    def _column(self, table: KeyFile, name: str) -> Column:
        def arrays() -> Mapping[str, Array]:
            return _arrays_of(loaded_column(self.workspace, table, name))

        return self._loaded(lambda: _column_of(_shared(table, name, "column", arrays)), table.file, name)

    def _loaded(self, load: Callable[[], Any], *name: object) -> Any:
        return self._held[name] if name in self._held else self._held.setdefault(name, load())


def _shared(table: KeyFile, column: str, kind: str, compute: Callable[[], Mapping[str, Array]]) -> Mapping[str, Array]:
    if table.bytes_of(column) < _MAPPED_FROM_BYTES:
        return compute()
    # An index depends on the keys alone, so it outlasts an update that only counts them.
    content = [table.key_type, table.size, table.checksum] if kind == "index" else [table.model_dump_json(), column]
    try:
        return mapped(repr([kind, *content]), compute)
    except OSError as error:
        warnings.warn(f"Each process will hold its own vocabularies ({error}); set ETL_CACHE_DIR.", stacklevel=2)
        return compute()


def _arrays_of(column: Column) -> dict[str, Array]:
    values, lists = column.values, column.lists
    arrays = {"offsets": values.offsets, "data": values.data} if isinstance(values, Strings) else {"values": values}
    arrays |= {"valid": column.valid, "lists": lists and lists.offsets, "present": lists and lists.valid}
    return {name: array for name, array in arrays.items() if array is not None}


def _column_of(arrays: Mapping[str, Array]) -> Column:
    values = arrays["values"] if "values" in arrays else Strings(arrays["offsets"], arrays["data"])
    lists = Lists(arrays["lists"], arrays.get("present")) if "lists" in arrays else None
    return Column(values, arrays.get("valid"), lists)
