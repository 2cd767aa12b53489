"""The op reference. `python -m etlcli.workflow.reference > docs/ops.md` writes it."""

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from etlcli.ops.base import Op
from etlcli.ops.registry import OPS

_INTRODUCTION = """\
# Ops

<!-- Written by `python -m etlcli.workflow.reference`, from the ops' code. The examples run as tests. -->

Every op also takes `when`, the [roles](workflows.md#roles) that it applies to. Missing means null or NaN. In Python, an
op's settings can be given by position, in the order below, and there is also [LambdaOp](python.md#functions).
"""
_FAMILIES = {
    "Ids": ("categorical", "hashing", "buckets"),
    "Numbers and missing values": ("continuous", "missing"),
    "Expressions and types": ("sql", "types"),
    "Lists and times": ("lists", "times"),
    "Learnt by key": ("encodings", "similarity"),
    "Across rows": ("groups", "windows", "joins"),
    "Labels": ("labels",),
    "Schema": ("metadata",),
}


@cache
def reference() -> str:
    family_of = {module: family for family, modules in _FAMILIES.items() for module in modules}
    index: dict[str, list[str]] = {family: [] for family in _FAMILIES}
    for name, op in OPS.items():
        index[family_of[op.__module__.rpartition(".")[2]]].append(f"[{name}](#{name.lower()})")
    contents = _table(["For", "Ops"], [[family, ", ".join(links)] for family, links in index.items()])
    return "\n".join([_INTRODUCTION, contents, *map(_section, OPS.values())])


def _section(op: type[Op]) -> str:
    parts = [f"## {op.__name__}\n", f"{inspect.cleandoc(op.__doc__ or '')}\n"]
    if settings := op.model_json_schema()["properties"].keys() - {"when"}:
        fields = {name: field for name, field in op.model_fields.items() if name in settings}
        rows = [
            [
                f"`{name}`",
                f"{field.description}{_choices(op, name)}",
                "required" if field.is_required() else _code(field.default),
            ]
            for name, field in fields.items()
        ]
        parts.append(_table(["Setting", "Meaning", "Default"], rows))
    example = op.example
    assert example is not None
    entry = f"{op.__name__}: {{{example.settings}}}" if example.settings else op.__name__
    parts.append(f"```yaml\n{f'columns: {example.columns}{chr(10)}' if example.columns else ''}ops: [{entry}]\n```\n")
    shown = {"Given": example.given, "Table `t`": example.table, "Gives": example.gives}
    parts.append("".join(f"- {label}: {_columns(data)}\n" for label, data in shown.items() if data))
    return "\n".join(parts)


def _choices(op: type[Op], name: str) -> str:
    """Those that its description leaves unsaid."""

    def options(schema: Any) -> list[str]:
        inner = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else []
        return (
            schema["enum"]
            if isinstance(schema, dict) and "enum" in schema
            else [x for part in inner for x in options(part)]
        )

    found = dict.fromkeys(options(op.model_json_schema()["properties"][name]))
    if all(f"`{option}`" in (op.model_fields[name].description or "") for option in found):
        return ""
    return f" From {', '.join(f'`{option}`' for option in found)}."


def _code(value: Any) -> str:
    return "" if value is None else f"`{json.dumps(value)}`"


def _columns(data: Mapping[str, Sequence[Any]]) -> str:
    return ", ".join(f"`{name} = {json.dumps(values)}`" for name, values in data.items())


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [headings, ["---"] * len(headings), *rows])


if __name__ == "__main__":
    print(reference(), end="")
