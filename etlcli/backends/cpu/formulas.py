"""Compiles a formula into one loop over the rows, which gives what NumPy would give step by step."""

import hashlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from etlcli.backends import columns
from etlcli.backends.column import Column
from etlcli.backends.compiling import compiled
from etlcli.backends.formula import Formula, Step

_WRAPPING = {"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "negative": "np.uint64(0) - {}"}
"""Done unsigned, since the compiler may assume that signed integers never overflow, and drop a check that they did."""


_SMALL_LOGS = np.log1p(np.arange(4096, dtype=np.float64))


@register_jitable
def log1p_integer(value: int) -> float:
    """Counts are mostly small, and a table is ten times as fast as the logarithm."""
    return _SMALL_LOGS[uint64(value)] if uint64(value) < uint64(len(_SMALL_LOGS)) else math.log1p(value)


class _Unsupported(Exception):
    pass


class _Value(NamedTuple):
    source: str
    dtype: Any  # for a constant, its Python type, which takes on that of the other operand
    masks: frozenset[int] = frozenset()  # the columns that it is missing with


class _Loop(NamedTuple):
    run: Any
    constants: list[tuple[int, np.dtype]]  # which it takes, and as what
    result: _Value


def computed(formula: Formula, given: Sequence[Column], stored: np.dtype | None) -> Column | None:
    if any(not isinstance(x, Column) or x.is_text or x.lists or len(x.values) != len(given[0].values) for x in given):
        return None
    layouts = tuple((x.array.dtype, x.valid is not None) for x in given)
    if (loop := _loop_for(formula.steps, layouts, tuple(map(type, formula.constants)), stored)) is None:
        return None
    try:
        constants = [dtype.type(formula.constants[i]) for i, dtype in loop.constants]
    except OverflowError:
        return None
    result = np.empty(len(given[0].values), loop.result.dtype)
    arrays = [array.view() for x in given for array in (x.array, x.valid) if array is not None]
    for array in arrays:
        array.flags.writeable = False  # so that one compiled form serves
    if loop.run(result, *arrays, *constants):
        return None
    return Column(result, columns.all_of(*(given[i].valid for i in loop.result.masks)))


@cache
def _loop_for(
    steps: tuple[Step, ...], layouts: tuple[tuple[np.dtype, bool], ...], constants: tuple[type, ...], stored: Any
) -> _Loop | None:
    writer = _Writer(layouts, constants)
    try:
        for step in steps:
            writer.add(step)
        if stored is not None:
            writer.add(Step("cast", (len(writer.values) - 1,), stored))
    except (_Unsupported, TypeError):
        return None
    # The text is made of this file's words and of numbers alone. Its digest names it in Numba's cache.
    name = f"formula_{hashlib.sha256(writer.function('').encode()).hexdigest()[:16]}"
    exec(compile(writer.function(name), __file__, "exec"), globals(), made := dict[str, Any]())
    return _Loop(compiled(made[name]), writer.constants, writer.values[-1])


class _Writer:
    def __init__(self, layouts: Sequence[tuple[np.dtype, bool]], constants: Sequence[type]) -> None:
        self._parameters = [f"{kind}{i}" for i, (_, masked) in enumerate(layouts) for kind in "xm"[: 1 + masked]]
        self._lines = [f"{name}_i = {name}[i]" for name in self._parameters]
        self.values = [_Value(f"x{i}_i", dtype, frozenset([i] * masked)) for i, (dtype, masked) in enumerate(layouts)]
        self.values += [_Value(str(i), np.dtype(bool) if kind is bool else kind) for i, kind in enumerate(constants)]
        self.constants: list[tuple[int, np.dtype]] = []

    def function(self, name: str) -> str:
        """It returns whether a check failed."""
        parameters = ", ".join([*self._parameters, *(f"c{i}" for i in range(len(self.constants)))])
        body = "\n        ".join([*self._lines, f"result[i] = {self.values[-1].source}"])
        loop = f"for i in range(len(result)):\n        {body}"
        return f"def {name}(result, {parameters}):\n    failed = False\n    {loop}\n    return failed"

    def add(self, step: Step) -> None:
        source, dtype, masks = self._value_of(step, [self.values[i] for i in step.operands])
        self._lines.append(f"v{len(self.values)} = np.{dtype.type.__name__.replace('bool', 'bool_')}({source})")
        self.values.append(_Value(f"v{len(self.values)}", dtype, masks))

    def _value_of(self, step: Step, operands: list[_Value]) -> _Value:
        x, masks = operands[0], frozenset[int]().union(*(operand.masks for operand in operands))
        match step.function:
            case "cast":
                assert step.dtype is not None
                return _Value(self._as(x, step.dtype), step.dtype, masks)
            case "coalesce":
                return _Value(f"{x.source} if {_present(x)} else {self._as(operands[1], x.dtype)}", x.dtype)
            case "is_missing":
                return _Value(f"not {_present(x)}", np.dtype(bool))
            case "check":
                excuses = "".join(f" | ({each.source} & {_present(each)})" for each in operands[2:])
                self._lines.append(f"failed |= {_present(operands[1])} & (not ({operands[1].source}{excuses}))")
                return x
            case "where":
                dtype = np.result_type(*(y.dtype() if isinstance(y.dtype, type) else y.dtype for y in operands[1:]))
                chosen, other = (self._as(y, dtype) for y in operands[1:])
                return _Value(f"{chosen} if {self._as(x, np.dtype(bool))} else {other}", dtype, masks)
            case "log1p" if x.dtype.kind == "i":
                return _Value(f"log1p_integer({x.source})", np.dtype("float64"), masks)
        *wanted, dtype = getattr(np, step.function).resolve_dtypes((*(y.dtype for y in operands), None))
        kind, arguments = wanted[0].kind, list(map(self._as, operands, wanted))
        # NumPy's logarithm is vectorised, and it has its own ways with mixed signs and with the lowest integer.
        if step.function == "log1p" or len(set(wanted)) > 1 or (step.function == "abs" and kind != "f"):
            raise _Unsupported
        if step.function in _WRAPPING and kind in "iu":
            return _Value(_WRAPPING[step.function].format(*(f"np.uint64({y})" for y in arguments)), dtype, masks)
        return _Value(f"np.{step.function}({', '.join(arguments)})", dtype, masks)

    def _as(self, x: _Value, dtype: np.dtype) -> str:
        if x.source.isdigit():
            self.constants.append((int(x.source), dtype))
            return f"c{len(self.constants) - 1}"
        # Under a missing value there may be a NaN, and to the compiler no integer stands for that.
        if (x.dtype.kind == "f" and dtype.kind in "iu") or np.float16 in (x.dtype, dtype):
            raise _Unsupported
        return f"({x.source} != 0)" if dtype.kind == "b" else f"np.{dtype.name}({x.source})"


def _present(x: _Value) -> str:
    return f"({' & '.join(f'm{i}_i' for i in sorted(x.masks)) or True})"
