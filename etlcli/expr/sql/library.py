"""SQL's functions by name. A parameter's annotation says what it takes, and the compiler sees to that."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import pyarrow as pa

from etlcli import dtypes
from etlcli.expr import casts, times
from etlcli.expr.analysis import rows_of
from etlcli.expr.casts import cast
from etlcli.expr.functions import aggregates, basic, lists, text
from etlcli.expr.nodes import Coalesce, Expr, Function, Take, apply, call
from etlcli.expr.sql import operators
from etlcli.expr.sql.intervals import UNITS, as_timestamp
from etlcli.expr.sql.operators import BOOL, FLOAT, INTEGER, TEXT, Mismatch, finite, is_whole, need
from etlcli.expr.values import Checks, Value, elements_of, in_lists, is_present, is_true

Number = Annotated[Value, "a number"]
Integer = Annotated[Value, "an integer"]
Text = Annotated[Value, "text"]
Time = Annotated[Value, "a time"]
List = Annotated[Value, "a list"]
# A plain `str` or `int` is a constant, and a plain `Value` is anything.

FUNCTIONS: dict[str, Callable[..., Value]] = {}

_Builder = TypeVar("_Builder", bound=Callable[..., Value])
_SPACES = " \xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000"
_END = 2**40
"""Past the end of any text or list."""


def _named(*names: str) -> Callable[[_Builder], _Builder]:
    def register(builder: _Builder) -> _Builder:
        FUNCTIONS.update(dict.fromkeys(names, builder))
        return builder

    return register


def _each(variants: dict[str, Any]) -> Callable[[_Builder], _Builder]:
    """One function for each name, with that first argument."""

    def register(builder: _Builder) -> _Builder:
        FUNCTIONS.update({name: partial(builder, variant) for name, variant in variants.items()})
        return builder

    return register


def _integer(literal: int, like: Value) -> Value:
    return Value.constant(literal, INTEGER, rows_of(like.expr))


# Missing values and numbers


@_named("nullif")
def _nullif(checks: Checks, a: Value, b: Value) -> Value:
    return Value(a.type, apply(basic.keep_where, a.expr, ~is_true(operators.compared("equal", a, b, checks).expr)))


@_each({"greatest": "greater", "least": "less"})
def _extreme(beats: Function, checks: Checks, first: Value, *others: Value) -> Value:
    def better(a: Value, b: Value) -> Value:
        wins = is_true(operators.compared(beats, a, b, checks).expr) | ~is_present(b.expr)
        return operators.chosen([wins], [a, b], checks)

    return operators.balanced(better, [first, *others])


@_each({name: name for name in ("floor", "ceil", "trunc")} | {"ceiling": "ceil"})
def _whole(function: Function, checks: Checks, x: Number) -> Value:
    return Value(FLOAT, call(function, x.expr))


@_each({name: name for name in ("exp", "log2", "log10", "sqrt", "sin", "cos", "tan", "tanh")} | {"ln": "log"})
def _real(function: Function, checks: Checks, x: Number) -> Value:
    return finite(call(function, x.expr), checks, f"has no finite {function} of {{value}}", x)


@_named("log")
def _log(checks: Checks, x: Number, y: Number | None = None) -> Value:
    if y is None:
        return _real("log10", checks, x)
    return operators.arithmetic("/", _real("log10", checks, y), _real("log10", checks, x), checks)


@_each({"pow": "**", "power": "**", "mod": "%"})
def _operator(symbol: str, checks: Checks, a: Value, b: Value) -> Value:
    return operators.arithmetic(symbol, a, b, checks)


@_named("xor")
def _xor(checks: Checks, a: Integer, b: Integer) -> Value:
    return operators.arithmetic("xor", a, b, checks)


@_each({name: name for name in ("isnan", "isinf", "isfinite")})
def _test(function: Function, checks: Checks, x: Number) -> Value:
    return Value(BOOL, call(function, x.expr))


@_named("sign")
def _sign(checks: Checks, x: Number) -> Value:
    return Value(pa.int8(), call("sign", x.expr).cast("int8"))


@_named("abs")
def _abs(checks: Checks, x: Value) -> Value:
    if not is_whole(x):
        return Value(FLOAT, call("abs", need(x, "a number", checks).expr))
    if pa.types.is_unsigned_integer(x.type):
        return x
    size = call("abs", need(x, "an integer", checks).expr)
    return Value(INTEGER, checks.require(size, size >= 0, size, "overflows int64 at {value}"))


@_named("round")
def _round(checks: Checks, x: Value, digits: int = 0) -> Value:
    """Halves go away from zero."""
    if abs(digits) > 18:
        raise Mismatch("rounds to at most 18 digits")
    if is_whole(x):
        if digits >= 0:
            return x
        x, step = need(x, "an integer", checks), _integer(10**-digits, x)
        nudged = operators.arithmetic("+", x, Value(INTEGER, call("sign", x.expr) * (step.literal // 2)), checks)
        return operators.arithmetic("*", operators.arithmetic("//", nudged, step, checks), step, checks)
    plain, scale = need(x, "a number", checks).expr, 10.0 ** abs(digits)
    scaled = plain * scale if digits >= 0 else plain / scale
    cut = call("trunc", scaled)
    rounded = cut + call("trunc", (scaled - cut) * 2)
    return Value(
        FLOAT, call("where", call("isfinite", scaled), rounded / scale if digits >= 0 else rounded * scale, plain)
    )


# Text


@_named("length", "len", "array_length", "char_length")
def _length(checks: Checks, x: Value) -> Value:
    if pa.types.is_list(x.type):
        return Value(INTEGER, apply(lists.length, x.expr), known_range=(0, 2**31))
    return Value(INTEGER, apply(text.length, need(x, "text", checks).expr), known_range=(0, 2**31))


@_each({"upper": True, "ucase": True, "lower": False, "lcase": False})
def _case(upper: bool, checks: Checks, x: Text) -> Value:
    return Value(TEXT, apply(text.with_case, x.expr, upper))


def _by_arrow(x: Value, function: str, dtype: pa.DataType = TEXT, **options: Any) -> Value:
    """A bad pattern or layout is found now, and not in the first batch."""
    import pyarrow.compute as pc

    try:
        getattr(pc, function)(pa.array(["" if dtypes.is_text(x.type) else 0], x.type), **options)
    except pa.ArrowException as error:
        raise Mismatch(f"is refused: {error}") from None
    return Value(dtype, apply(text.by_arrow, x.expr, function, options, x.type))


@_each({"trim": "utf8_trim", "ltrim": "utf8_ltrim", "rtrim": "utf8_rtrim"})
def _trim(function: str, checks: Checks, x: Text, characters: str = _SPACES) -> Value:
    return _by_arrow(x, function, characters=characters)


@_each({"lpad": "utf8_lpad", "rpad": "utf8_rpad"})
def _pad(function: str, checks: Checks, x: Text, width: int, character: str) -> Value:
    if not 0 <= width <= 10_000:
        raise Mismatch("pads to a width from 0 to 10,000")
    return _left(checks, _by_arrow(x, function, width=width, padding=character), _integer(width, x))


@_named("replace")
def _replace(checks: Checks, x: Text, old: str, new: str) -> Value:
    return _by_arrow(x, "replace_substring", pattern=old, replacement=new) if old else x


def _sliced(x: Value, start: Expr, end: Expr) -> Value:
    return Value(TEXT, apply(text.sliced, x.expr, start, end))


@_named("substring", "substr")
def _substring(checks: Checks, x: Text, start: Integer, count: Integer | None = None) -> Value:
    size = (count or _integer(_END, x)).expr
    if start.range[0] > 0 and (count is None or count.range[0] >= 0):
        return _sliced(x, start.expr - 1, start.expr - 1 + size)
    first = call("where", call("less", start.expr, 0), start.expr + _length(checks, x).expr, start.expr - 1)
    ends = (call("maximum", call(pick, first, first + size), 0) for pick in ("minimum", "maximum"))
    return _sliced(x, *ends)


@_named("left")
def _left(checks: Checks, x: Text, count: Integer) -> Value:
    return _sliced(x, _integer(0, x).expr, count.expr)


@_named("right")
def _right(checks: Checks, x: Text, count: Integer) -> Value:
    return _sliced(x, call("where", call("equal", count.expr, 0), _END, count.expr * -1), _integer(_END, x).expr)


@_named("strpos", "instr")
def _position(checks: Checks, x: Text, part: Text) -> Value:
    return Value(INTEGER, apply(text.position, x.expr, part.operand))


@_each({"starts_with": False, "prefix": False, "ends_with": True, "suffix": True})
def _affix(at_end: bool, checks: Checks, x: Text, part: Text) -> Value:
    return Value(BOOL, apply(text.has_affix, x.expr, part.operand, at_end))


@_named("contains", "list_contains", "array_contains", "list_has")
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


@_named("concat")
def _concat(checks: Checks, first: Value, *others: Value) -> Value:
    return _joined(checks, "", first, *others)


@_named("concat_ws")
def _joined(checks: Checks, separator: str, first: Value, *others: Value) -> Value:
    parts = [cast(part, TEXT, checks).operand for part in (first, *others)]
    return Value(TEXT, apply(text.concatenated, first.expr, separator, *parts))


@_named("string_split", "str_split", "split", "string_to_array")
def _split(checks: Checks, x: Text, separator: str) -> Value:
    if not separator:
        raise Mismatch("needs a separator that is not empty")
    return Value(pa.list_(x.type), apply(text.split, x.expr, separator, False))


@_named("split_part")
def _split_part(checks: Checks, x: Text, separator: str, index: Integer) -> Value:
    piece = Coalesce(_element(checks, _split(checks, x, separator), index).expr, "")
    return Value(x.type, apply(basic.keep_where, piece, is_present(x.expr) & is_present(index.expr)))


def like(checks: Checks, x: Text, pattern: str, ignore_case: bool) -> Value:
    if ignore_case:
        x, pattern = _case(False, checks, x), pattern.lower()
    if not (match := re.fullmatch(r"(%*)([^%_]*)(%*)", pattern)):
        return _by_arrow(x, "match_like", BOOL, pattern=pattern.replace("\\", "\\\\"))
    part = Value.constant(match[2], TEXT, rows_of(x.expr))
    if match[1] and match[3]:
        return _contains(checks, x, part)
    return (
        _affix(bool(match[1]), checks, x, part)
        if match[1] or match[3]
        else operators.compared("equal", x, part, checks)
    )


@_each({"regexp_matches": "{}", "regexp_full_match": "^(?:{})$"})
def _matches(frame: str, checks: Checks, x: Text, pattern: str) -> Value:
    return _by_arrow(x, "match_substring_regex", BOOL, pattern=frame.replace("{}", pattern))


@_named("regexp_replace")
def _regexp_replace(checks: Checks, x: Text, pattern: str, new: str, flags: str = "") -> Value:
    if flags not in ("", "g"):
        raise Mismatch("takes only the flag 'g'; put others in the pattern, as (?i)")
    most = None if flags else 1
    return _by_arrow(x, "replace_substring_regex", pattern=pattern, replacement=new, max_replacements=most)


@_named("regexp_extract")
def _regexp_extract(checks: Checks, x: Text, pattern: str, group: int = 0) -> Value:
    # The second branch takes the texts without a match, and leaves them empty.
    whole = f"^(?s:.*?)({pattern})(?s:.*)$|^(?s:.*)$"
    return _by_arrow(x, "replace_substring_regex", pattern=whole, replacement=f"\\{group + 1}")


# Lists


@_named("list_extract", "list_element", "array_extract")
def _element(checks: Checks, x: Value, index: Integer) -> Value:
    if dtypes.is_text(x.type):
        return _substring(checks, x, index, _integer(1, x))
    x = need(x, "a list", checks)
    return Value(x.type.value_type, apply(lists.element_at, x.expr, index.operand))


@_named("list_slice", "array_slice")
def _slice(checks: Checks, x: Value, first: int, last: int) -> Value:
    start, end = first - (first > 0), _END if last == -1 else last + (last < 0)
    if dtypes.is_text(x.type):
        return _sliced(x, _integer(start, x).expr, _integer(end, x).expr)
    return x if x.is_untyped else Value(x.type, apply(lists.sliced, need(x, "a list", checks).expr, start, end))


@_named("list_reverse", "array_reverse")
def _reverse(checks: Checks, x: List) -> Value:
    return Value(x.type, apply(lists.reverse, x.expr))


@_each({"list_max": True, "list_min": False})
def _list_extreme(largest: bool, checks: Checks, x: List) -> Value:
    return Value(x.type.value_type, apply(lists.reduced, x.expr, aggregates.extreme, largest))


@_each(
    {
        "list_count": aggregates.count,
        "list_unique": aggregates.count_distinct,
        "array_unique": aggregates.count_distinct,
    }
)
def _list_count(aggregate: Callable[..., Any], checks: Checks, x: List) -> Value:
    return Value(INTEGER, apply(lists.reduced, x.expr, aggregate))


@_each({"list_sum": False, "list_avg": True})
def _list_total(mean: bool, checks: Checks, x: List) -> Value:
    elements = elements_of(x)[0]
    elements = need(elements, "an integer" if is_whole(elements) and not mean else "a number", Checks(checks.subject))
    total = apply(lists.reduced, in_lists(x, elements).expr, aggregates.total, f"{checks.subject} has a sum that")
    count = _list_count(aggregates.count, checks, x).expr
    return Value(elements.type, apply(basic.keep_where, total / count if mean else total, count >= 1))


# Times


@_each({name: name for name in (*times.PARTS, "dayofmonth", "weekofyear", "weekday")})
def _part(name: str, checks: Checks, time: Time) -> Value:
    return Value(INTEGER, times.part(time, times.unit_named(name, times.PARTS)), known_range=(-(2**40), 2**40))


@_named("date_part", "datepart")
def _date_part(checks: Checks, name: str, time: Time) -> Value:
    return _epoch(checks, time) if name.lower() == "epoch" else _part(name, checks, time)


@_named("epoch")
def _epoch(checks: Checks, time: Time) -> Value:
    return Value(FLOAT, times.in_seconds(time.expr, time.type))


@_each({"epoch_ms": "ms", "epoch_us": "us", "epoch_ns": "ns"})
def _ticks(unit: str, checks: Checks, x: Value) -> Value:
    if x.is_untyped:
        return x
    if unit == "ms" and is_whole(x):
        return cast(Value(pa.timestamp("ms"), need(x, "an integer", checks).expr), pa.timestamp("us"), checks)
    return Value(INTEGER, cast(need(x, "a time", checks), pa.timestamp(unit), checks).expr)


@_named("to_timestamp")
def _to_timestamp(checks: Checks, seconds: Value) -> Value:
    micros = operators.arithmetic("*", seconds, _integer(10**6, seconds), checks)
    return Value(pa.timestamp("us", "UTC"), cast(micros, INTEGER, checks, rounding=True).expr)


@_named("date_trunc", "datetrunc")
def _date_trunc(checks: Checks, unit: str, time: Time) -> Value:
    seconds = Value(pa.timestamp("s"), times.truncated(time, times.unit_named(unit, UNITS)))
    return cast(seconds, pa.timestamp("us", getattr(time.type, "tz", None) and "UTC"), checks)


@_named("date_diff", "datediff")
def _date_diff(checks: Checks, unit: str, start: Time, end: Time) -> Value:
    """The boundaries crossed, or the whole weeks."""
    if (unit := times.unit_named(unit, UNITS)) == "week":
        return operators.arithmetic("//", _date_diff(checks, "day", start, end), _integer(7, start), checks)
    a, b = (
        times.months(time) // times.MONTHS[unit] if unit in times.MONTHS else times.whole(time, times.SECONDS[unit])
        for time in (start, end)
    )
    return Value(INTEGER, b - a)


@_named("strptime")
def _strptime(checks: Checks, x: Text, layout: str) -> Value:
    return casts.parsed_time(x, layout, checks)


@_named("strftime")
def _strftime(checks: Checks, time: Time, layout: str) -> Value:
    if unknown := set(re.findall(r"%(.?)", layout)) - set("aAbBdHIjmMpSuUVwWyY%"):
        raise Mismatch(f'has no code "%{min(unknown)}"')
    return _by_arrow(cast(as_timestamp(time, checks), pa.timestamp("s"), checks), "strftime", format=layout)
