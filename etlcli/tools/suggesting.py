"""A first workflow for some data."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError, suggestion
from etlcli.store import files
from etlcli.tools import kinds
from etlcli.tools.inspecting import InspectedColumn, Inspection
from etlcli.tools.kinds import Kind
from etlcli.workflow.document import Document

_MOST_IDS = 10_000_000
_NUMBERED = re.compile(r"(\D+)([1-9]\d{0,8}|0)")
_PLAIN = re.compile(r"(?!(?i:true|false|null|yes|no|on|off|y|n)$)[A-Za-z][\w.]*")
_LEFT_OUT = {
    Kind.PROSE: "free text, which mostly occurs once",
    Kind.EMPTY: "no values",
    Kind.UNUSABLE: "of a type that no op takes",
}
_WITHOUT_BRACKETS = (
    r"""regexp_replace(regexp_replace({col}, '^\[\s*["'']?|["'']?\s*\]$', '', 'g'), """
    r"""'["'']?,\s*["'']?', ',', 'g')"""
)
_YES_NO = {"yes", "no", "y", "n", "t", "f", "true", "false"}


class _Recipe(NamedTuple):
    name: str
    comment: str
    ops: Sequence[Any] = ()
    tags: Sequence[str] = ()


@dataclass
class _Node:
    recipe: _Recipe
    columns: list[str] = field(default_factory=list)


class Suggestion(NamedTuple):
    text: str
    notes: list[str]


def require_replaceable(path: str, overwrite: bool) -> None:
    if not files.exists(path):
        return
    if not overwrite:
        raise EtlError(f"{path}: exists; pass --overwrite to replace it")
    with suppress(EtlError):
        if isinstance(data := Document.read(path).data, dict) and "nodes" in data:
            return
    raise EtlError(f"{path}: is not a workflow, so not even --overwrite replaces it")


def suggest(inspection: Inspection, targets: Sequence[str], schema_path: str | None) -> Suggestion:
    """`schema_path` is that of the JSON Schema, as the workflow file should name it."""
    by_name = {column.field.name: column for column in inspection.columns}
    chosen = [_named(name, by_name) for name in targets] or _guessed_target(inspection)
    nodes, left_out, notes = dict[str, _Node](), dict[str, list[str]](), list[str]()
    if not inspection.rows:
        raise EtlError("the input has no rows to go by")
    if not targets:
        notes.append(f'Took "{chosen[0]}" for the target.' if chosen else "Found no target; --target names one.")
    for column in sorted(inspection.columns, key=lambda column: column.field.name not in chosen):
        name, kind = column.field.name, kinds.kind_of(column)
        if name not in chosen and (reason := _reason_to_leave_out(column, kind, inspection.rows, bool(chosen))):
            left_out.setdefault(reason, []).append(name)
            continue
        recipe = _target(column, kind) if name in chosen else _feature(column, kind)
        nodes.setdefault(repr(recipe[:1] + recipe[2:]), _Node(recipe)).columns.append(name)
        if (twins := kinds.near_twins(column)) and twins[0].strip(" ") != twins[1].strip(" "):
            notes.append(f'"{name}" has both {twins[0]!a} and {twins[1]!a}, which get two ids; Compute can merge them.')
    if not nodes:
        nodes[""] = _Node(_Recipe("copied", "Nothing here makes a feature, so the columns are copied."), list(by_name))
        left_out = {}
    notes += [f"Left out {_flow(_as_selectors(names, list(by_name)))}: {reason}." for reason, names in left_out.items()]
    return Suggestion(_written(inspection, list(nodes.values()), notes, schema_path), notes)


def _named(name: str, columns: dict[str, InspectedColumn]) -> str:
    alike = [name] if name in columns else [other for other in columns if other.casefold() == name.casefold()]
    if len(alike) != 1:
        raise EtlError(f'--target: the input has no column "{name}"; {suggestion(name, columns)}')
    return alike[0]


def _guessed_target(inspection: Inspection) -> list[str]:
    usable = {
        x.field.name.casefold(): x.field.name
        for x in inspection.columns
        if x.values and x.values.count and not x.lengths
    }
    if named := [usable[name] for name in kinds.TARGET_NAMES if name in usable]:
        return named[:1]
    first = inspection.columns[0]  # Click logs without a header start with the label.
    is_label = first.field.name == "column_1" and first.values and set(first.values.examples) == {0, 1}
    return [first.field.name] if is_label and first.values and not first.values.missing else []


def _reason_to_leave_out(column: InspectedColumn, kind: Kind, rows: int, has_target: bool) -> str | None:
    if has_target and column.field.name.casefold() in kinds.TARGET_NAMES[:-1]:  # y is also a coordinate.
        return "named like another outcome, which could give the target away"
    is_unique = column.values and not column.lengths and rows > 50 and column.values.distinct > 0.98 * rows
    is_row_id = (
        kind is Kind.ID and not kinds.entity_of(column.field.name) and (is_unique or column.field.name.lower() == "id")
    )
    return "an id of the row itself, which teaches a model nothing" if has_target and is_row_id else _LEFT_OUT.get(kind)


def _target(column: InspectedColumn, kind: Kind) -> _Recipe:
    values, dtype = column.values, column.field.element
    if values is None or not values.count or dtypes.is_time(dtype):
        raise EtlError(f"--target needs numbers, booleans or text, but {column.field.described()} or has no values")
    comment = "What the model predicts." + (f" {values.missing:,} rows lack it; see Dropna." if values.missing else "")
    seen = set(values.examples) if values.distinct <= 2 else {None}
    if dtypes.is_text(dtype) and {str(x).lower() for x in seen} <= _YES_NO:
        return _Recipe(
            "target", comment, [{"Cast": {"dtype": "bool"}}, {"Cast": {"dtype": "int8"}}], ["target", "binary"]
        )
    if dtypes.is_text(dtype) or (kind is Kind.ID and kinds.entity_of(column.field.name)):
        return _Recipe("target", comment, ["Categorify"], ["target"])
    if seen == {-1, 1}:
        return _Recipe("target", comment, [{"Compute": {"expr": "({col} > 0)::tinyint"}}], ["target", "binary"])
    ops = [{"Cast": {"dtype": "int8"}}] if pa.types.is_boolean(dtype) else []
    return _Recipe("target", comment, ops, ["target", "binary" if seen <= {0, 1} else "regression"])


def _feature(column: InspectedColumn, kind: Kind) -> _Recipe:
    values, name = column.values, column.field.name
    assert values is not None
    if kind is Kind.EMBEDDING:
        return _Recipe("embeddings", "Vectors of one length, kept as they are.", [], ["embedding"])
    if kind is Kind.TIME:
        is_date = pa.types.is_date32(column.field.element) or (kinds.time_layout(column) or "").startswith("date")
        settings: dict[str, Any] = {"parts": ["dayofweek", "month"] if is_date else ["hour", "dayofweek"]}
        settings |= {"unit": unit} if (unit := kinds.time_unit(column)) else {}
        comment = "Parts of the calendar, in UTC. TimeCycles and Recency give numbers instead."
        return _Recipe("dates" if is_date else "times", comment, [{"TimeParts": settings}])
    if kind in (Kind.COUNT, Kind.NUMBER):
        bounds = {"min_value": values.min or 0, "max_value": values.max or 0} if values.infinite else {}
        if kind is Kind.COUNT:
            ops = ["FillMissing", {"Clip": bounds | {"min_value": 0}}, "LogOp", "Normalize"]
            return _Recipe("counts", "Numbers with a long tail, on a log scale. Missing or negative is 0.", ops)
        ops = [*[{"Clip": bounds}] * bool(bounds), "Normalize", "FillMissing"]
        return _Recipe("numbers", "Scaled to unit variance. A missing one becomes the mean.", ops)
    ops = ["Categorify" if values.distinct < _MOST_IDS else {"Categorify": {"max_size": _MOST_IDS}}]
    if (
        (twins := kinds.near_twins(column))
        and twins[0].strip(" ") == twins[1].strip(" ")
        and column.field.type == pa.string()
    ):
        ops.insert(0, {"Compute": {"expr": "trim({col})"}})
    if (separator := kinds.separator_of(column)) == "[":
        ops[-1:-1] = [{"Compute": {"expr": _WITHOUT_BRACKETS}}, {"SplitString": {"sep": ","}}]
    elif separator:
        ops.insert(-1, {"SplitString": {"sep": separator}})
    if separator or column.lengths:
        return _Recipe("lists", "An id for each element. ListSlice can cut or pad them.", ops)
    if entity := kinds.entity_of(name):
        return _Recipe(entity, f"About {values.distinct:,} {entity}s.", ops, [entity, "id"])
    if kind is Kind.ID:
        return _Recipe("ids", "After a fit, `etl inspect` shows what a freq_threshold would save.", ops, ["id"])
    return _Recipe("categories", "An id for each value.", ops)


def _input_section(inspection: Inspection) -> dict[str, Any]:
    section = inspection.options.model_dump(exclude_defaults=True)
    if "names" in section:
        section["names"] = _as_selectors(section["names"], section["names"])
    if len(inspection.delimiters) == 1 and len(inspection.columns) > 1:
        section = {"delimiter": min(inspection.delimiters)} | section
    # Integers stay undeclared: a later 007 is then refused, where int64 would take it for 7.
    types: dict[str, list[str]] = {}
    for column in inspection.columns:
        is_text = column.is_from_text and column.field.type == pa.string()
        if type_name := column.declared or kinds.time_layout(column) or ("string" if is_text else None):
            types.setdefault(type_name, []).append(column.field.name)
    names = [column.field.name for column in inspection.columns]
    declared = {selector: name for name, columns in types.items() for selector in _as_selectors(columns, names)}
    return section | ({"types": declared} if declared else {})


def _as_selectors(names: Sequence[str], offered: Sequence[str]) -> list[str]:
    """With runs of numbered names as ranges."""

    def run_of(item: tuple[int, str]) -> object:
        return (match[1], int(match[2]) - item[0]) if (match := _NUMBERED.fullmatch(item[1])) else item

    selectors = []
    for _, items in groupby(enumerate(names), run_of):
        run = [name for _, name in items]
        is_plain = re.fullmatch(r"[\w .-]+", run[0]) and f"{run[0]}..{run[-1]}" not in offered
        selectors += [f"{run[0]}..{run[-1]}"] if len(run) > 2 and is_plain else run
    return selectors


def _flow(data: Any, in_list: bool = False) -> str:
    """YAML on one line, quoted so that no name can be taken for anything else."""
    if isinstance(data, dict):
        pairs = ", ".join(f"{_flow(key)}: {_flow(value)}" for key, value in data.items())
        return pairs if in_list and len(data) == 1 else f"{{{pairs}}}"
    if isinstance(data, list):
        return f"[{', '.join(_flow(item, True) for item in data)}]"
    if isinstance(data, str) and _PLAIN.fullmatch(data):
        return data
    quoted = json.dumps(data, ensure_ascii=False)
    return "".join(x if x.isprintable() else f"\\U{ord(x):08x}" for x in quoted)


def _written(inspection: Inspection, nodes: list[_Node], notes: list[str], schema_path: str | None) -> str:
    lines = [f"# yaml-language-server: $schema={schema_path}"] if schema_path else []
    lines += [f"# From `etl init`, on {inspection.rows:,} rows. Move a column to another node if it is misjudged."]
    lines += [f"# {note if note.isprintable() else ascii(note)}" for note in notes]
    if section := _input_section(inspection):
        lines += ["input:", *(f"  {key}: {_flow(value)}" for key, value in section.items())]
    lines, names, offered = [*lines, "nodes:"], list[str](), [column.field.name for column in inspection.columns]
    for (name, comment, ops, tags), columns in ((node.recipe, node.columns) for node in nodes):
        alike = sum(other.rstrip("_0123456789") == name for other in names)
        names.append(f"{name}_{alike + 1}" if alike else name)
        parts = {"columns": _as_selectors(columns, offered), "ops": list(ops), "tags": list(tags)}
        lines += [f"  {names[-1]}:  # {comment}", *(f"    {key}: {_flow(x)}" for key, x in parts.items() if x)]
    return "\n".join([*lines, f"output: {_flow(names)}", ""])
