"""Makes the readers of a pass: which columns each reads, and how large its batches may be."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from etlcli.engine.engine import Engine, Growth
from etlcli.engine.exchange import Stored
from etlcli.engine.reader import Cold, KeptIds, Reader, Runs
from etlcli.engine.sampling import Sampler
from etlcli.expr.analysis import codable, copies_in, input_names, lineage, rows_of
from etlcli.expr.evaluate import uses_of
from etlcli.expr.fusion import fusions_in
from etlcli.expr.nodes import Across, Apply, Expr, Grouping, Lookup, Probe, walk


@dataclass
class Readers:
    engine: Engine
    stored: list[tuple[Stored, dict[Expr, int]]]
    remembered: dict[str, Runs]
    sampler_for: Callable[[Sequence[str]], Sampler | None]
    to_remember: dict[str, Runs] = field(default_factory=dict)
    kept: dict[Lookup, KeptIds] = field(default_factory=dict)
    cold: dict[Lookup, Cold] = field(default_factory=dict)

    @property
    def known(self) -> set[Expr]:
        return {*self.kept, *(node for _, nodes in self.stored for node in nodes)}

    def of(self, roots: Sequence[Expr], counted: Sequence[Expr] = (), as_codes: Sequence[Expr] = ()) -> Reader:
        """Roots that are only `counted` in hash tables, or otherwise wanted `as_codes`, may stay dictionary codes."""
        engine, known = self.engine, self.known
        uses, columns = uses_of(roots, known), input_names(roots, known)
        stored = [(stored, nodes) for stored, nodes in self.stored if any(node in uses for node in nodes)]
        batch_rows = engine.batch_rows(input_names(roots), input_names(counted), growth(roots, known))
        # Groups may be few and far between, so they are counted out in place of the input's rows.
        of_groups, everything = are_of_groups(roots), max(engine.dataset.rows, 1)
        most_results, batch_rows = (batch_rows, everything) if of_groups else (sys.maxsize, batch_rows)
        cuts = cuts_at(marks_of(each for each, _ in stored), most_results, engine.workspace.batch_bytes)
        coded = set() if cuts else codable(roots, {*counted, *as_codes}, known)
        remembered = {name: self.remembered[name] for name in columns if name in self.remembered}
        columns = [name for name in columns if name not in remembered]
        to_remember = {x: self.to_remember.pop(x) for x in columns if x in self.to_remember}
        reading = engine.reading(columns, coded - remembered.keys(), batch_rows)
        cold = {node: each for node, each in self.cold.items() if node in uses}
        uses.update(cold.keys())
        kept = {node: runs for node, runs in self.kept.items() if node in uses}
        fusions = fusions_in(roots, known, uses) if engine.is_worth_fusing else {}
        return Reader(
            engine.workspace,
            reading,
            uses,
            fusions,
            cuts,
            stored,
            kept,
            cold,
            remembered,
            to_remember,
            self.sampler_for(columns),
        )


def growth(roots: Sequence[Expr], known: Iterable[Expr] = ()) -> Growth:
    nodes = list(walk(roots, set(known)))
    gained = sum(node.width for node in nodes if isinstance(node, Apply))
    for node in (node for node in nodes if isinstance(node, Probe)):
        gained += sum(map(node.table.bytes_of, node.columns)) // max(node.table.rows, 1)
    aggregated = sum(node.width or 8 for node in nodes if isinstance(node, Across) and node.grouping.partial)
    return Growth(gained, max((copies_in(rows_of(root)) for root in roots), default=1), aggregated)


def are_of_groups(roots: Sequence[Expr]) -> bool:
    return all(any(isinstance(x, Grouping) and not x.partial for x in lineage(rows_of(root))) for root in roots)


def marks_of(results: Iterable[Stored]) -> list[tuple[int, float, float]]:
    results = list(results)
    return sorted((row, rows / len(results), size) for stored in results for row, rows, size in stored.marks())


def cuts_at(marks: Sequence[tuple[int, float, float]], most_rows: int, most_bytes: int) -> list[int]:
    cuts, rows, size = list[int](), 0.0, 0.0
    for row, more_rows, more_bytes in marks:
        if rows and (rows + more_rows > most_rows or size + more_bytes > most_bytes) and row > (cuts or [0])[-1]:
            cuts.append(row)
            rows = size = 0
        rows, size = rows + more_rows, size + more_bytes
    return cuts
