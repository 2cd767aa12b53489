"""Functions of text and lists. Several take either."""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.expr.analysis import rows_of
from etlcli.expr.casts import cast
from etlcli.expr.functions import aggregates, basic, lists, text
from etlcli.expr.nodes import Coalesce, Expr, Take, apply, call
from etlcli.expr.sql import operators
from etlcli.expr.sql.library.base import Integer, List, Text, by_arrow, for_each, integer, named
from etlcli.expr.sql.operators import BOOL, INTEGER, TEXT, Mismatch, is_whole, need
from etlcli.expr.values import Checks, Value, elements_of, in_lists, is_present, is_true

_SPACES = " \xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
_END = 2**40
"""Past the end of any text or list."""


@named("length", "len", "array_length", "char_length")
def _length(checks: Checks, x: Value) -> Value:
    if pa.types.is_list(x.type):
        return Value(INTEGER, apply(lists.length, x.expr), known_range=(0, 2**31))
    return Value(INTEGER, apply(text.length, need(x, "text", checks).expr), known_range=(0, 2**31))


@for_each({"upper": True, "ucase": True, "lower": False, "lcase": False})
def _case(upper: bool, checks: Checks, x: Text) -> Value:
    return Value(TEXT, apply(text.with_case, x.expr, upper))


@for_each({"trim": "utf8_trim", "ltrim": "utf8_ltrim", "rtrim": "utf8_rtrim"})
def _trim(function: str, checks: Checks, x: Text, characters: str = _SPACES) -> Value:
    return by_arrow(x, function, characters=characters)


@for_each({"lpad": "utf8_lpad", "rpad": "utf8_rpad"})
def _pad(function: str, checks: Checks, x: Text, width: int, character: str) -> Value:
    if not 0 <= width <= 10_000:
        raise Mismatch("pads to a width from 0 to 10,000")
    return _left(checks, by_arrow(x, function, width=width, padding=character), integer(width, x))


@named("replace")
def _replace(checks: Checks, x: Text, old: str, new: str) -> Value:
    return by_arrow(x, "replace_substring", pattern=old, replacement=new) if old else x


def _sliced(x: Value, start: Expr | int, end: Expr | int) -> Value:
    return Value(TEXT, apply(text.sliced, x.expr, start, end))


@named("substring", "substr")
def _substring(checks: Checks, x: Text, start: Integer, count: Integer | None = None) -> Value:
    size = (count or integer(_END, x)).expr
    if start.range[0] > 0 and (count is None or count.range[0] >= 0):
        if start.literal is not None and (length := count.literal if count else _END) is not None:
            return _sliced(x, skipped := min(start.literal - 1, _END), skipped + min(length, _END))
        return _sliced(x, start.expr - 1, start.expr - 1 + size)
    first = call("where", call("less", start.expr, 0), start.expr + _length(checks, x).expr, start.expr - 1)
    ends = (call("maximum", call(pick, first, first + size), 0) for pick in ("minimum", "maximum"))
    return _sliced(x, *ends)


@named("left")
def _left(checks: Checks, x: Text, count: Integer) -> Value:
    return _sliced(x, 0, count.operand)


@named("right")
def _right(checks: Checks, x: Text, count: Integer) -> Value:
    if count.literal is not None:
        return _sliced(x, min(-count.literal or _END, _END), _END)
    return _sliced(x, call("where", call("equal", count.expr, 0), _END, count.expr * -1), _END)


@named("strpos", "instr")
def _position(checks: Checks, x: Text, part: Text) -> Value:
    return Value(INTEGER, apply(text.position, x.expr, part.operand))


@for_each({"starts_with": False, "prefix": False, "ends_with": True, "suffix": True})
def _affix(at_end: bool, checks: Checks, x: Text, part: Text) -> Value:
    return Value(BOOL, apply(text.has_affix, x.expr, part.operand, at_end))


@named("contains", "list_contains", "array_contains", "list_has")
def _contains(checks: Checks, x: Value, part: Value) -> Value:
    if not pa.types.is_list(x.type):
        if x.is_untyped:
            return cast(x, BOOL, checks)
        return Value(BOOL, _position(checks, need(x, "text", checks), need(part, "text", checks)).expr >= 1)
    elements, rows = elements_of(x)
    wanted = (
        Value(part.type, Take(part.expr, rows))
        if part.literal is None
        else Value.constant(part.literal, part.type, rows)
    )
    hits = is_true(operators.compared("equal", elements, wanted, Checks(checks.subject)).expr).cast("int64")
    found = apply(lists.reduced, in_lists(x, Value(INTEGER, hits)).expr, aggregates.total, "") >= 1
    return Value(BOOL, apply(basic.keep_where, found, is_present(part.expr) | (_length(checks, x).expr <= 0)))


@named("concat")
def _concat(checks: Checks, first: Value, *others: Value) -> Value:
    return _joined(checks, "", first, *others)


@named("concat_ws")
def _joined(checks: Checks, separator: str, first: Value, *others: Value) -> Value:
    parts = [cast(part, TEXT, checks).operand for part in (first, *others)]
    return Value(TEXT, apply(text.concatenated, first.expr, separator, *parts))


@named("string_split", "str_split", "split", "string_to_array")
def _split(checks: Checks, x: Text, separator: str) -> Value:
    if not separator:
        raise Mismatch("needs a separator that is not empty")
    return Value(pa.list_(x.type), apply(text.split, x.expr, separator, False))


@named("split_part")
def _split_part(checks: Checks, x: Text, separator: str, index: Integer) -> Value:
    piece = Coalesce(_element(checks, _split(checks, x, separator), index).expr, "")
    return Value(x.type, apply(basic.keep_where, piece, is_present(x.expr) & is_present(index.expr)))


def like(checks: Checks, x: Text, pattern: str, ignore_case: bool) -> Value:
    if ignore_case:
        x, pattern = _case(False, checks, x), pattern.lower()
    if not (match := re.fullmatch(r"(%*)([^%_]*)(%*)", pattern)):
        return by_arrow(x, "match_like", BOOL, pattern=pattern.replace("\\", "\\\\"))
    part = Value.constant(match[2], TEXT, rows_of(x.expr))
    if match[1] and match[3]:
        return _contains(checks, x, part)
    return (
        _affix(bool(match[1]), checks, x, part)
        if match[1] or match[3]
        else operators.compared("equal", x, part, checks)
    )


@for_each({"regexp_matches": "{}", "regexp_full_match": "^(?:{})$"})
def _matches(frame: str, checks: Checks, x: Text, pattern: str) -> Value:
    return by_arrow(x, "match_substring_regex", BOOL, pattern=frame.replace("{}", pattern))


@named("regexp_replace")
def _regexp_replace(checks: Checks, x: Text, pattern: str, new: str, flags: str = "") -> Value:
    if flags not in ("", "g"):
        raise Mismatch("takes only the flag 'g'; put others in the pattern, as (?i)")
    most = None if flags else 1
    return by_arrow(x, "replace_substring_regex", pattern=pattern, replacement=new, max_replacements=most)


@named("regexp_extract")
def _regexp_extract(checks: Checks, x: Text, pattern: str, group: int = 0) -> Value:
    # The second branch takes the texts without a match, and leaves them empty.
    whole = f"^(?s:.*?)({pattern})(?s:.*)$|^(?s:.*)$"
    return by_arrow(x, "replace_substring_regex", pattern=whole, replacement=f"\\{group + 1}")


@named("list_extract", "list_element", "array_extract")
def _element(checks: Checks, x: Value, index: Integer) -> Value:
    if dtypes.is_text(x.type):
        return _substring(checks, x, index, integer(1, x))
    x = need(x, "a list", checks)
    return Value(x.type.value_type, apply(lists.element_at, x.expr, index.operand))


@named("list_slice", "array_slice")
def _slice(checks: Checks, x: Value, first: int, last: int) -> Value:
    start, end = first - (first > 0), _END if last == -1 else last + (last < 0)
    if dtypes.is_text(x.type):
        return _sliced(x, start, end)
    return x if x.is_untyped else Value(x.type, apply(lists.sliced, need(x, "a list", checks).expr, start, end))


@named("list_reverse", "array_reverse")
def _reverse(checks: Checks, x: List) -> Value:
    return Value(x.type, apply(lists.reverse, x.expr))


@for_each({"list_max": True, "list_min": False})
def _list_extreme(largest: bool, checks: Checks, x: List) -> Value:
    return Value(x.type.value_type, apply(lists.reduced, x.expr, aggregates.extreme, largest))


@for_each(
    {
        "list_count": aggregates.count,
        "list_unique": aggregates.count_distinct,
        "array_unique": aggregates.count_distinct,
    }
)
def _list_count(aggregate: Callable[..., Any], checks: Checks, x: List) -> Value:
    return Value(INTEGER, apply(lists.reduced, x.expr, aggregate))


@for_each({"list_sum": False, "list_avg": True})
def _list_total(mean: bool, checks: Checks, x: List) -> Value:
    elements = elements_of(x)[0]
    elements = need(elements, "an integer" if is_whole(elements) and not mean else "a number", Checks(checks.subject))
    total = apply(lists.reduced, in_lists(x, elements).expr, aggregates.total, f"{checks.subject} has a sum that")
    count = _list_count(aggregates.count, checks, x).expr
    return Value(elements.type, apply(basic.keep_where, total / count if mean else total, count >= 1))
