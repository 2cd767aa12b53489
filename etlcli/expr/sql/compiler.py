"""From sqlglot's tree to a typed expression."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import and_
from typing import Annotated, Any, get_args, get_origin

import pyarrow as pa
from sqlglot import exp

from etlcli import dtypes
from etlcli.errors import EtlError, suggestion
from etlcli.expr import times
from etlcli.expr.casts import cast
from etlcli.expr.functions import basic, lists
from etlcli.expr.nodes import Constant, Expr, Function, Rows, Take, apply, call
from etlcli.expr.sql import intervals, library, operators
from etlcli.expr.sql.operators import BOOL, FLOAT, INTEGER, TEXT, UNSIGNED, Mismatch, need
from etlcli.expr.sql.parse import MAX_DEPTH, parse
from etlcli.expr.values import Checks, Value, elements_of, in_lists, is_present, is_true

_ARITHMETIC: dict[type, str] = {
    exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.IntDiv: "//", exp.Mod: "%", exp.Pow: "**",
    exp.BitwiseAnd: "&", exp.BitwiseOr: "|",
}  # fmt: skip
_COMPARISONS: dict[type, Function] = {
    exp.EQ: "equal", exp.NEQ: "not_equal", exp.LT: "less", exp.LTE: "less_equal", exp.GT: "greater",
    exp.GTE: "greater_equal",
}  # fmt: skip
_TYPES = {
    "BOOLEAN": "bool", "TINYINT": "int8", "SMALLINT": "int16", "INT": "int32", "BIGINT": "int64", "UTINYINT": "uint8",
    "USMALLINT": "uint16", "UINT": "uint32", "UBIGINT": "uint64", "FLOAT": "float32", "DOUBLE": "float64",
    "TEXT": "string", "VARCHAR": "string", "DATE": "date32", "TIMESTAMP": "timestamp[us]",
    "TIMESTAMPNTZ": "timestamp[us]", "DATETIME": "timestamp[us]", "TIMESTAMPTZ": "timestamp[us, tz=UTC]",
}  # fmt: skip
_LAZY = ("coalesce", "ifnull", "try", "pi", "list_transform", "array_transform", "list_filter", "array_filter")

FUNCTION_NAMES = sorted([*library.FUNCTIONS, *_LAZY, "if"])


def compile_sql(sql: str, column: Callable[[str], Value], rows: Rows, subject: str) -> Value:
    """`column` resolves a name, and `subject` starts the errors that rows can cause."""
    checks = Checks(f'{subject} "{sql[:80]}"')
    result = _Compiler(column, rows, checks).value(parse(sql))
    if not pa.types.is_floating(dtypes.element(result.type)):
        return result
    is_number = ~call("isnan", result.expr)
    return Value(result.type, checks.require(result.expr, is_number, result.expr, "gives NaN, from an infinity"))


@dataclass(frozen=True)
class _Compiler:
    column: Callable[[str], Value]
    rows: Rows
    checks: Checks
    depth: int = 0

    def value(self, node: exp.Expr) -> Value:
        if self.depth > MAX_DEPTH:
            raise EtlError(f"has an expression that is nested over {MAX_DEPTH} deep; compute it in steps")
        try:
            return replace(self, depth=self.depth + 1)._value(node)
        except Mismatch as error:
            raise EtlError(f'cannot compute "{node.sql("duckdb")[:120]}": it {error}') from None

    def _value(self, node: exp.Expr) -> Value:
        checks, arguments = self.checks, node.args
        match node:
            case exp.Paren():
                return self.value(node.this)
            case exp.Column() | exp.Identifier():
                return self.column(".".join(part.name for part in getattr(node, "parts", [node])))
            case exp.Literal() | exp.Boolean() | exp.Null():
                return self._literal(node, 1)
            case exp.Neg() if node.this.is_number and isinstance(node.this, exp.Literal):
                return self._literal(node.this, -1)
            case exp.Neg():
                return operators.arithmetic("*", self.value(node.this), self._constant(-1), checks)
            case _ if type(node) in _ARITHMETIC:
                return self._arithmetic(_ARITHMETIC[type(node)], node.this, node.expression)
            case _ if type(node) in _COMPARISONS:
                return operators.compared(_COMPARISONS[type(node)], *self._pair(node), checks)
            case exp.NullSafeNEQ():
                return operators.is_distinct(*self._pair(node), checks)
            case exp.NullSafeEQ():
                return Value(BOOL, ~operators.is_distinct(*self._pair(node), checks).expr)
            case exp.Not():
                return Value(BOOL, ~self._condition(node.this).expr)
            case exp.And() | exp.Or():
                return self._connected(list(node.flatten()), isinstance(node, exp.And))
            case exp.Is() if isinstance(node.expression, exp.Null):
                return self._negated(node, Value(BOOL, ~is_present(self.value(node.this).expr)))
            case exp.Is() if isinstance(node.expression, exp.Boolean):
                condition = self._condition(node.this).expr
                return self._negated(node, Value(BOOL, is_true(condition if node.expression.this else ~condition)))
            case exp.Between() if not arguments.get("symmetric"):
                x, low, high = (self.value(arguments[key]) for key in ("this", "low", "high"))
                bounds = (operators.compared("less_equal", *pair, checks).expr for pair in ((low, x), (x, high)))
                return Value(BOOL, operators.both(*bounds))
            case exp.In() if node.expressions:
                return operators.is_in(self.value(node.this), list(map(self.value, node.expressions)), checks)
            case exp.In() if arguments.get("field"):
                return self._call("contains", [arguments["field"], node.this])
            case exp.Like() | exp.ILike():
                x, pattern = need(self.value(node.this), "text", checks), self._fixed(node.expression, str)
                return self._negated(node, library.like(checks, x, pattern, isinstance(node, exp.ILike)))
            case exp.RegexpLike():
                return self._call("regexp_matches", [node.this, node.expression])
            case exp.DPipe():
                parts = [cast(self.value(part), TEXT, checks) for part in node.flatten()]
                varying = [part for part in parts if part.literal is None] or parts[:1]
                whole = operators.balanced(and_, [is_present(part.expr) for part in varying])
                return Value(TEXT, apply(basic.keep_where, library.FUNCTIONS["concat"](checks, *parts).expr, whole))
            case exp.Case():
                return self._case(node.this, arguments["ifs"], arguments.get("default"))
            case exp.If():
                return self._case(None, [node], arguments.get("false"))
            case exp.Cast():
                lenient = replace(checks, lenient=True) if isinstance(node, exp.TryCast) else checks
                return cast(self.value(node.this), _type_of(node.to), lenient, rounding=True)
            case exp.Bracket() if len(node.expressions) == 1:
                return self._indexed(node.this, node.expressions[0])
            case exp.Extract():
                return self._call("date_part", [exp.Literal.string(node.this.name), node.expression])
            case exp.Substring():
                given = [node.this, arguments.get("start") or exp.Literal.number(1), arguments.get("length")]
                return self._call("substring", list(filter(None, given)))
            case exp.Trim():
                name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(arguments.get("position") or "", "trim")
                return self._call(name, list(filter(None, [node.this, node.expression])))
            case exp.StrPosition():
                return self._call("strpos", [node.this, arguments["substr"]])
            case exp.Anonymous():
                return self._call(node.name.lower(), node.expressions)
        raise Mismatch("is not among the SQL that etl takes, which works on one row at a time and has no clock")

    def _pair(self, node: exp.Expr) -> tuple[Value, Value]:
        return self.value(node.this), self.value(node.expression)

    def _condition(self, node: exp.Expr) -> Value:
        return need(self.value(node), "a condition", self.checks)

    def _negated(self, node: exp.Expr, value: Value) -> Value:
        return Value(BOOL, ~value.expr) if node.args.get("negate") else value

    def _unless(self, skipped: Expr | None) -> "_Compiler":
        return self if skipped is None else replace(self, checks=self.checks.unless(skipped))

    def _constant(self, literal: Any) -> Value:
        if isinstance(literal, int) and not isinstance(literal, bool):
            if -(2**63) <= literal < 2**64:
                return Value.constant(literal, INTEGER if literal < 2**63 else UNSIGNED, self.rows)
            raise Mismatch("has an integer of over 64 bits")
        return Value.constant(literal, {bool: BOOL, float: FLOAT, str: TEXT}[type(literal)], self.rows)

    def _literal(self, node: exp.Expr, sign: int) -> Value:
        if isinstance(node, exp.Null):
            return Value(pa.null(), apply(basic.all_missing, Constant(0, dtypes.storage(BOOL), self.rows), pa.null()))
        if isinstance(node, exp.Boolean) or node.is_string:
            return self._constant(node.this)
        try:
            return self._constant(sign * (int(node.this) if node.this.isdigit() else float(node.this)))
        except ValueError:
            raise Mismatch("is not a number") from None

    def _fixed(self, node: exp.Expr, kind: type) -> Any:
        if type(literal := self.value(node).literal) is not kind:
            raise Mismatch(f"needs {'a text in quotes' if kind is str else 'a whole number'} in place of {node.sql()}")
        return literal

    def _arithmetic(self, symbol: str, left: exp.Expr, right: exp.Expr) -> Value:
        left, right = (right, left) if symbol == "+" and isinstance(left, exp.Interval) else (left, right)
        if symbol in ("+", "-") and isinstance(right, exp.Interval) and right.unit:
            count = cast(self.value(right.this), INTEGER, self.checks)
            interval = intervals.Interval(count, times.unit_named(right.unit.name, intervals.UNITS))
            return intervals.shifted(symbol, self.value(left), interval, self.checks)
        a, b = self.value(left), self.value(right)
        if dtypes.is_time(a.type) or dtypes.is_time(b.type):
            return intervals.of_dates(symbol, a, b, self.checks)
        if symbol in ("&", "|") and not operators.is_whole(a, b):
            raise Mismatch("needs integers")
        return operators.arithmetic(symbol, a, b, self.checks)

    def _connected(self, nodes: Sequence[exp.Expr], every: bool) -> Value:
        """A later condition cannot fail for a row that an earlier one has settled."""
        half = len(nodes) // 2
        if not half:
            return self._condition(nodes[0])
        first = self._connected(nodes[:half], every).expr
        rest = self._unless(is_true(~first if every else first))._connected(nodes[half:], every).expr
        return Value(BOOL, (operators.both if every else operators.either)(first, rest))

    def _case(self, subject: exp.Expr | None, branches: Sequence[exp.Expr], default: exp.Expr | None) -> Value:
        conditions, values = list[Expr](), list[Value]()
        compared = subject and self.value(subject)
        for branch in branches:
            rest = self._unless(apply(basic.any_true, *conditions) if conditions else None)
            if compared:
                condition = operators.compared("equal", compared, rest.value(branch.this), rest.checks).expr
            else:
                condition = rest._condition(branch.this).expr
            conditions.append(condition)
            values.append(rest._unless(~is_true(condition)).value(branch.args["true"]))
        values.append(self._unless(apply(basic.any_true, *conditions)).value(default or exp.Null()))
        return operators.chosen(conditions, values, self.checks)

    def _coalesce(self, nodes: Sequence[exp.Expr]) -> Value:
        present: list[Expr] = []
        values = []
        for node in nodes:
            values.append(self._unless(apply(basic.any_true, *present) if present else None).value(node))
            present.append(is_present(values[-1].expr))
        return operators.chosen(present[:-1], values, self.checks)

    def _indexed(self, whole: exp.Expr, index: exp.Expr) -> Value:
        if not isinstance(index, exp.Slice):
            return self._call("list_extract", [whole, index])
        if index.args.get("step"):
            raise Mismatch("has a step")
        first, last = index.this or exp.Literal.number(1), index.expression or exp.Neg(this=exp.Literal.number(1))
        return self._call("list_slice", [whole, first, last])

    def _by_element(self, whole: exp.Expr, function: exp.Expr, keep: bool) -> Value:
        if not isinstance(function, exp.Lambda) or len(function.expressions) != 1:
            raise Mismatch("needs a function such as `lambda x: x + 1`")
        x = need(self.value(whole), "a list", self.checks)
        elements, rows = elements_of(x)

        def column(name: str) -> Value:
            if name == function.expressions[0].name:
                return elements
            outer = self.column(name)
            return Value(outer.type, Take(outer.expr, rows))

        checks = replace(self.checks, skipped=self.checks.skipped and Take(self.checks.skipped, rows))
        inner = replace(self, column=column, rows=rows, checks=checks)
        if keep:
            return Value(x.type, apply(lists.filtered, x.expr, inner._condition(function.this).expr))
        if pa.types.is_list((result := inner.value(function.this)).type):
            raise Mismatch("gives lists of lists")
        return in_lists(x, result)

    def _call(self, name: str, nodes: Sequence[exp.Expr]) -> Value:
        match name, nodes:
            case ("coalesce", [_, *_]) | ("ifnull", [_, _]):
                return self._coalesce(nodes)
            case "try", [node]:
                return replace(self, checks=replace(self.checks, lenient=True)).value(node)
            case "pi", []:
                return self._constant(math.pi)
            case "list_transform" | "array_transform" | "list_filter" | "array_filter", [whole, function]:
                return self._by_element(whole, function, name.endswith("filter"))
        if name not in FUNCTION_NAMES:
            raise EtlError(f'has no function "{name}"; {suggestion(name, FUNCTION_NAMES)}')
        try:
            signature = inspect.signature(builder := library.FUNCTIONS[name])
            signature.bind(self.checks, *nodes)
        except (KeyError, TypeError):
            raise Mismatch(f"gives {name} the wrong number of arguments") from None
        kinds = [parameter.annotation for parameter in signature.parameters.values()][1:]
        return builder(
            self.checks, *(self._argument(node, kinds[min(i, len(kinds) - 1)]) for i, node in enumerate(nodes))
        )

    def _argument(self, node: exp.Expr, annotation: Any) -> Any:
        if annotation in (str, int):
            return self._fixed(node, annotation)
        if annotation is Value:
            return self.value(node)
        annotated = annotation if get_origin(annotation) is Annotated else get_args(annotation)[0]
        return need(self.value(node), get_args(annotated)[1], self.checks)


def _type_of(node: exp.DataType) -> pa.DataType:
    if node.this.name == "ARRAY":
        return pa.list_(_type_of(node.expressions[0]))
    if node.this.name not in _TYPES:
        raise Mismatch(
            "casts to a type that etl lacks; it has integers, FLOAT, DOUBLE, BOOLEAN, VARCHAR, DATE and TIMESTAMP"
        )
    return dtypes.from_name(_TYPES[node.this.name])
