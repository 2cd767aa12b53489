"""What can be told of expressions without running them."""

from collections.abc import Callable, Container, Iterable
from typing import Any

from etlcli.expr.nodes import (
    Across,
    Apply,
    Cast,
    Check,
    Coalesce,
    Constant,
    Expr,
    Grouping,
    Hash,
    Input,
    IsMissing,
    Lookup,
    Picked,
    Probe,
    Rows,
    SourceRows,
    Take,
    Unfitted,
    Whole,
    walk,
    walk_by,
)


def keeps_values[Marked: Callable[..., Any]](function: Marked) -> Marked:
    """Marks a function whose results are its first column's values, only moved."""
    function.keeps_values = True  # type: ignore[attr-defined]
    return function


def takes_codes[Marked: Callable[..., Any]](function: Marked) -> Marked:
    """Marks a function of each row by itself, which can as well be run once on each distinct text, or set of them."""
    function.takes_codes = True  # type: ignore[attr-defined]
    return function


def leaves_codes[Marked: Callable[..., Any]](function: Marked) -> Marked:
    """Marks a function that only moves its columns' values, or sees which are missing, so that text may be `Coded`."""
    function.leaves_codes = True  # type: ignore[attr-defined]
    return function


class Finder[Node: Expr]:
    """Lists the nodes of one kind under each of many roots.

    Thousands of columns may share rows that depend on all of them, as after Dropna, so those are searched once.
    """

    def __init__(self, kind: type[Node], known: Container[Expr] = ()) -> None:
        self._kind, self._known, self._under = kind, known, dict[Expr, list[Node]]()

    def __call__(self, roots: Iterable[Expr]) -> list[Node]:
        found = []
        for node in walk_by(roots, lambda x: () if isinstance(x, Rows) else x.operands, self._known):
            if isinstance(node, self._kind):
                found.append(node)
            if isinstance(node, Rows):
                if node not in self._under:
                    self._under[node] = self(node.operands)
                found += self._under[node]
        return list(dict.fromkeys(found))


def input_names(roots: Iterable[Expr], known: Container[Expr] = (), table: str | None = None) -> list[str]:
    """Of every source, or of one: a side table, or "" for the input."""
    inputs = (node for node in walk(roots, known) if isinstance(node, Input))
    return list(dict.fromkeys(node.name for node in inputs if table in (None, node.table)))


def table_of(roots: Iterable[Expr]) -> str:
    return next(node.table for node in walk(roots) if isinstance(node, Input | SourceRows))


def rows_of(node: Expr) -> Rows:
    """The rows that a column is of."""
    while True:
        match node:
            case Grouping(regroups=False):
                node = node.parent
            case Rows():
                return node
            case Input():
                return SourceRows(node.table)
            case Unfitted():  # It is never evaluated, so any will do.
                return SourceRows()
            case Take() | Constant():
                node = node.rows
            case Apply(rows=Rows() as rows):
                node = rows
            case _:
                node = next(operand for operand in node.operands if not isinstance(operand, Whole))


def lineage(rows: Rows) -> list[Rows]:
    """The rows, and those that they came from, back to the source."""
    chain = [rows]
    while isinstance(rows, Picked | Grouping):
        chain.append(rows := rows.parent)
    return chain


def copies_in(rows: Rows) -> int:
    """About how many rows one input row can become."""
    copies = 1
    for step in lineage(rows):
        copies *= step.copies if isinstance(step, Picked) else 1
    return copies


def value_operands(node: Expr) -> list[Expr]:
    """Those that its values come from, as against those that choose or arrange its rows."""
    if isinstance(node, Check):
        return [node.operand]
    return [] if isinstance(node, Rows) else [x for x in node.operands if not isinstance(x, Rows)]


def origins(roots: Iterable[Expr]) -> set[Expr]:
    """The columns, read or joined or aggregated, that the values are computed from row by row."""
    found = walk_by(roots, lambda node: [] if isinstance(node, Across | Probe) else value_operands(node))
    return {node for node in found if isinstance(node, Input | Across | Probe)}


def key_names(keys: Iterable[Expr], roots: Iterable[Expr], table: str) -> set[str]:
    """The columns whose values, as they are, are among the `keys`, or are hashed, looked up or grouped by."""
    keys = list(keys)
    for node in walk(roots):
        keys += [node.key] if isinstance(node, Hash | Lookup) else node.by if isinstance(node, Grouping) else []

    def same_values(node: Expr) -> list[Expr]:
        if isinstance(node, Apply | Across):
            kept = getattr(node.function, "keeps_values", False)
            return value_operands(node)[: None if isinstance(node, Apply) else 1] if kept else []
        return [node.operand] if isinstance(node, Cast | Coalesce | Take | Check) else []

    return {node.name for node in walk_by(keys, same_values) if isinstance(node, Input) and node.table == table}


def codable(roots: Iterable[Expr], taking_codes: Container[Expr], known: Container[Expr] = ()) -> set[str]:
    """The inputs that are best read as dictionary codes, since nothing needs each row's bytes as they are."""

    def accepts(node: Expr) -> bool:
        match node:
            case Apply():
                return hasattr(node.function, "takes_codes") or hasattr(node.function, "leaves_codes")
            case Across():  # Rows that go to another task are spelt out.
                return node.grouping.partial and hasattr(node.function, "leaves_codes")
            case Grouping():
                return node.partial
        return isinstance(node, Hash | Lookup | Take | Coalesce | IsMissing)

    nodes = list(walk(roots := list(roots), known))
    others = [x for x in roots if x not in taking_codes]
    for node in (node for node in nodes if not accepts(node)):
        others += [node.operand] if isinstance(node, Check) else node.operands
    plain = walk_by(others, lambda x: [x.operand] if isinstance(x, Take | Coalesce) else [], known)
    return {node.name for node in nodes if isinstance(node, Input)} - {x.name for x in plain if isinstance(x, Input)}


def lookups_by_level(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[list[Lookup]]:
    """Each in a later level than those that its key needs."""
    levels: dict[int, list[Lookup]] = {}
    lookups_in = Finder(Lookup, known)
    for node in lookups_in(roots):
        levels.setdefault(len(lookups_in([node.key])), []).append(node)
    return [levels[depth] for depth in sorted(levels)]


def global_groupings(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Grouping]:
    """Those that need each key's rows from the whole input."""
    return [node for node in walk(roots, known) if isinstance(node, Grouping) and not node.partial]


def uses_position(roots: Iterable[Expr]) -> bool:
    """Whether a value depends on where in the input its row is."""
    values = (x for node in walk(roots) for x in (*getattr(node, "arguments", ()), getattr(node, "operand", None)))
    return any(isinstance(x, Rows) for x in values)
