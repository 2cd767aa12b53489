"""Sizes the embedding tables, and finds settings under which distributed-embeddings (TFDE) and SOK hold them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from etlcli.exports.base import Subject, dimension_of, export
from etlcli.exports.hkv import capacity_for
from etlcli.io.folders import Destination
from etlcli.io.model_inputs import EmbeddingTable
from etlcli.stats.coverage import Coverage
from etlcli.stats.vocabulary import Vocabulary

_STATE = {"sgd": (0, 0), "adagrad": (1, 0), "rowwise-adagrad": (0, 1), "adam": (2, 0)}
"""The floats that an optimizer keeps for each weight, and for each row."""
_THRESHOLDS = [2, 3, 5, 10, 15, 20, 30, 50, 100, 200, 500, 1000, 10_000]
_MOST_GPUS = 4096


class _Shape(NamedTuple):
    rows: int
    dimension: int

    @property
    def elements(self) -> int:
        return self.rows * self.dimension


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_memory: int
    reserve: float  # the share for the dense model, activations and buffers
    optimizer: str

    @property
    def room(self) -> int:
        return int(self.gpu_memory * (1 - self.reserve))

    def bytes_of(self, shape: _Shape) -> int:
        for_weight, for_row = _STATE[self.optimizer]
        return 4 * shape.rows * (shape.dimension * (1 + for_weight) + for_row)

    def by_row(self, shapes: Sequence[_Shape], gpus: int) -> int:
        """The bytes on the fullest GPU, when every table's rows are dealt out to all."""
        return sum(self.bytes_of(_Shape(-(-rows // gpus), dimension)) for rows, dimension in shapes)


def export_embeddings(
    subject: Subject, output: Destination, hardware: Hardware, dimension: int | None
) -> dict[str, Any]:
    tables = subject.tables
    shapes = [_Shape(table.rows, dimension_of(table, dimension)) for table in tables]
    fullest, total = hardware.by_row(shapes, hardware.gpus), sum(map(hardware.bytes_of, shapes))
    enough = range(max(total // max(hardware.room, 1), 1), _MOST_GPUS + 1)
    numbers = {field.name: number for number, table in enumerate(tables) for field in table.columns}
    settings = {
        "gpus": hardware.gpus,
        "optimizer": hardware.optimizer,
        "bytes": total,
        "bytes_per_gpu": fullest,
        "room_per_gpu": hardware.room,
        "fits": fullest <= hardware.room,
        "gpus_needed": next((gpus for gpus in enough if hardware.by_row(shapes, gpus) <= hardware.room), None),
        "smaller": None if fullest <= hardware.room else _smaller(subject, shapes, hardware),
        "inputs": subject.schema.slots,
        "tables": [
            {
                "name": x.name,
                "columns": [c.name for c in x.columns],
                **shape._asdict(),
                "bytes": hardware.bytes_of(shape),
            }
            for x, shape in zip(tables, shapes, strict=True)
        ],
        "tfde": _tfde(tables, shapes, hardware, [numbers[name] for name in subject.schema.slots]),
        "sok": _sok(tables, shapes, hardware),
    }
    return export(subject, output, "embeddings", lambda folder, final: settings)


def _smaller(subject: Subject, shapes: list[_Shape], hardware: Hardware) -> dict[str, Any] | None:
    """The lowest freq_threshold, of some usual ones, under which the tables would fit."""
    coverages: list[list[tuple[Vocabulary, Coverage]]] = []
    for table in subject.tables:
        stored = {field.vocabulary: subject.vocabulary_of(field) for field in table.columns}.values()
        coverages.append(
            [(x, Coverage.of(x, subject.workspace)) for x in stored if isinstance(x, Vocabulary) and x.counted]
        )
    for threshold in _THRESHOLDS:
        dropped = [sum(keys.size - coverage.keys_from(threshold) for keys, coverage in own) for own in coverages]
        fewer = [_Shape(rows - less, dimension) for (rows, dimension), less in zip(shapes, dropped, strict=True)]
        if hardware.by_row(fewer, hardware.gpus) <= hardware.room:
            every = [coverage for own in coverages for _, coverage in own]
            kept = sum(x.traffic(x.keys_from(threshold)) * x.occurrences for x in every)
            return {
                "freq_threshold": threshold,
                "bytes": sum(map(hardware.bytes_of, fewer)),
                "traffic": kept / max(sum(x.occurrences for x in every), 1),
            }
    return None


def _tfde(tables: list[EmbeddingTable], shapes: list[_Shape], hardware: Hardware, inputs: list[int]) -> dict[str, Any]:
    """Tables are cut by column, as seldom as will do. Its slicing by row takes no ragged input."""
    threshold = max(shape.elements for shape in shapes)
    while threshold > 1:
        slices = _slices(shapes, threshold, hardware.gpus)
        if len(slices) >= hardware.gpus and max(_loads(slices, hardware)) <= hardware.room:
            break
        threshold = -(-threshold // 2)
    slices = _slices(shapes, threshold, hardware.gpus)
    loads = _loads(slices, hardware)
    fits = max(loads) <= hardware.room
    layer = {"strategy": "memory_optimized", "column_slice_threshold": threshold, "input_table_map": inputs}
    if not fits:  # What is over this many weights on a GPU goes to the host.
        layer["gpu_embedding_size"] = min(hardware.room * x.elements // hardware.bytes_of(x) for x in slices)
    embeddings = [
        {
            "input_dim": rows,
            "output_dim": dimension,
            "combiner": "sum" if any(x.is_list for x in table.columns) else None,
        }
        for table, (rows, dimension) in zip(tables, shapes, strict=True)
    ]
    return {"fits": fits, "bytes_per_gpu": loads, "embeddings": embeddings, "distributed_embedding": layer}


def _slices(shapes: list[_Shape], threshold: int, gpus: int) -> list[_Shape]:
    """As TFDE cuts them: in a power of two of even parts, but no more than there are GPUs or columns."""
    slices = []
    for rows, dimension in shapes:
        parts = min(1 << (-(-rows * dimension // threshold) - 1).bit_length(), gpus, dimension)
        slices += [_Shape(rows, dimension // parts + (i < dimension % parts)) for i in range(parts)]
    return slices


def _loads(slices: list[_Shape], hardware: Hardware) -> list[int]:
    """As its strategy memory_optimized deals them: the largest first, each to the GPU with the fewest weights."""
    gpus = [(0, 0)] * hardware.gpus
    for shape in sorted(slices, key=lambda shape: -shape.elements):
        elements, size = gpus[0]
        heapq.heapreplace(gpus, (elements + shape.elements, size + hardware.bytes_of(shape)))
    return sorted(size for _, size in gpus)


def _sok(tables: list[EmbeddingTable], shapes: list[_Shape], hardware: Hardware) -> list[dict[str, Any]]:
    """Every table is dealt out by row. The largest become hash tables that overflow to the host, until the rest fit."""
    order, hybrid = sorted(range(len(shapes)), key=lambda i: shapes[i].elements), set[int]()
    while order and hardware.by_row([shapes[i] for i in order], hardware.gpus) > hardware.room:
        hybrid.add(order.pop())
    capacities = {i: capacity_for(-(-shapes[i].rows // hardware.gpus)) for i in hybrid}
    # A weight and each of its optimizer's floats are tables of their own, with 17 bytes of key and score a place.
    copies = 1 + sum(_STATE[hardware.optimizer])
    left = hardware.room - hardware.by_row([shapes[i] for i in order], hardware.gpus)
    gibibytes = max(left // copies - 17 * sum(capacities.values()), 0) // max(len(hybrid), 1) >> 30

    def variable(i: int) -> dict[str, Any]:
        if i not in hybrid:
            return {"class": "Variable", "shape": list(shapes[i]), "arguments": {"mode": "distributed"}}
        sizes = {"init_capacity": capacities[i], "max_capacity": capacities[i], "max_hbm_for_vectors": gibibytes}
        return {
            "class": "DynamicVariable",
            "arguments": {"dimension": shapes[i].dimension, "var_type": "hybrid", **sizes},
        }

    return [{"name": table.name, "combiner": "sum", **variable(i)} for i, table in enumerate(tables)]
