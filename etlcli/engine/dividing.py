"""One pass that writes several outputs of the same columns, each to a folder of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from etlcli import profiling
from etlcli.backends.column import Batch
from etlcli.engine.layout import read_edges
from etlcli.engine.partitions import Partition, partitions_at
from etlcli.engine.passes import Passes
from etlcli.engine.reader import Reader
from etlcli.engine.transform import output_column, require_written
from etlcli.expr.analysis import input_names
from etlcli.io.formats.parquet import Parquet
from etlcli.io.output import OutputOptions, Part, RowStream, Sink
from etlcli.ops.base import Feature
from etlcli.progress import Advance
from etlcli.store import files
from etlcli.store.parcels import Block, coalesced, rows_in
from etlcli.store.spill import Groups, SpillReader, SpillWriter, discard, spilling


@dataclass(frozen=True)
class _Divider:
    reader: Reader
    outputs: Sequence[Sequence[Feature]]
    sinks: Sequence[Sink]
    advance: Advance

    def write(self, number: int, partition: Partition) -> list[dict[str, int]]:
        """Only one file is ever open, so the other outputs' rows wait on disk until the first's are written."""
        workspace, parts, (first, *others) = self.reader.workspace, [Part(number, None)], self.sinks
        with profiling.spent_on(profiling.WRITE):
            with spilling(workspace) as writer:
                blocks = self._first_blocks(partition, writer)
                joined = coalesced(workspace.backend, blocks, first.batch_rows // 2, workspace.batch_bytes // 2)
                written = [first.write(parts, profiling.each_spent_on(profiling.OTHER, map(self._batch, joined)))]
            spilled = SpillReader(writer.paths)
            for shard, sink in enumerate(others):
                rows = RowStream(spilled.read(range(shard, shard + 1), workspace.batch_bytes))
                written.append(sink.write(parts, map(Batch.of, rows.take(None, sink.batch_rows))))
        discard(writer.paths)
        return written

    def _first_blocks(self, partition: Partition, writer: SpillWriter) -> Iterator[Block]:
        backend, schema = self.reader.workspace.backend, self.sinks[0].schema
        for evaluation in self.reader.batches(partition):
            first, *others = ([output_column(evaluation, x, as_codes=True) for x in each] for each in self.outputs)
            self.advance(evaluation.batch.rows)
            del evaluation
            for shard, block in enumerate(others):
                if rows_in(block):
                    writer.add_grouped(backend.to_record_batch(self._batch(block), schema), Groups(None, [shard], [0]))
            yield first
            del first

    def _batch(self, block: Block) -> Batch:
        return Batch(rows_in(block), dict(zip(self.sinks[0].schema.names, block, strict=True)))


def write_divided(passes: Passes, outputs: Mapping[str, Sequence[Feature]]) -> dict[str, int]:
    """As Parquet, under their names. It is fastest if the first is the largest. Returns the rows of each."""
    engine, options, features = passes.engine, OutputOptions(), list(outputs.values())
    roots, folder, journal = [x for each in features for _, x in each], engine.draft.folder, engine.draft.journal
    schema = pa.schema(field.as_arrow() for field, _ in features[0])
    batch_rows = engine.best_batch_rows(input_names(roots))
    kind = Parquet(options.format)
    sinks = [Sink(engine.workspace, f"{folder}/{name}", schema, options, kind, batch_rows) for name in outputs]
    for sink in sinks:
        files.make_folder(sink.folder)
    passes.expect(roots, {}, 0)
    edges = journal.decided("division layout", lambda: read_edges(passes, roots, options, batch_rows, True))
    partitions = partitions_at(engine.dataset, edges)
    with passes.readers("write", roots, partitions) as readers, engine.stage("write") as stage:
        divider = _Divider(readers.of(roots, as_codes=roots), features, sinks, stage.advance)
        tasks = [
            stage.add_once(journal, ["write", number], partition.rows, partial(divider.write, number, partition))
            for number, partition in enumerate(partitions)
        ]
        by_task = stage.compute(tasks)
    counts = {}
    for name, sink, results in zip(outputs, sinks, zip(*by_task, strict=True), strict=True):
        written = {file: rows for result in results for file, rows in result.items()}
        written = written or engine.runner.in_one_process(partial(sink.write, [Part(0, 0)], iter([])))
        require_written(sink.folder, written)
        counts[name] = sum(written.values())
    return counts
