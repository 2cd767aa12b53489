"""Arithmetic over some columns, as steps that a device may run in one loop."""

from typing import NamedTuple

import numpy as np

FUNCTIONS = {
    "add", "subtract", "multiply", "divide", "negative", "maximum", "minimum", "abs", "log1p", "sqrt",
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isfinite", "isinf", "isnan",
    "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor", "where",
}  # fmt: skip
"""NumPy's. Beside them are cast, coalesce, is_missing, and check, which takes a value, a condition and any excuse."""


class Step(NamedTuple):
    function: str
    operands: tuple[int, ...]  # counting the columns, then the constants, and then the steps
    dtype: np.dtype | None = None  # of a cast


class Formula(NamedTuple):
    steps: tuple[Step, ...]  # the last gives the result
    constants: tuple[int | float, ...]
