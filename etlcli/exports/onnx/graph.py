"""Builds ONNX nodes from arithmetic with NumPy's rules, so that formulas written for arrays can be traced."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

BOOL, INT, UINT, FLOAT, DOUBLE, TEXT = (np.dtype(x) for x in ("bool", "int64", "uint64", "float32", "float64", "O"))

_OPS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg",
    "maximum": "Max", "minimum": "Min", "abs": "Abs", "sign": "Sign", "floor": "Floor", "ceil": "Ceil", "rint": "Round",
    "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "sin": "Sin", "cos": "Cos", "tanh": "Tanh",
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual", "logical_and": "And", "logical_or": "Or", "logical_not": "Not",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
}  # fmt: skip
_ON_BOOLEANS = {
    "bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "add": "Or", "maximum": "Or", "multiply": "And",
    "minimum": "And",
}  # fmt: skip


def carrier(dtype: np.dtype) -> np.dtype:
    """Runtimes have few kernels for narrow integers."""
    return INT if dtype.kind in "iu" and dtype != UINT else dtype


def onnx_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


class Step(NamedTuple):
    node: NodeProto
    inputs: tuple["Tensor", ...]
    output: "Tensor"


@dataclass(eq=False)
class Graph:
    steps: list[Step] = field(default_factory=list)
    constants: dict[str, TensorProto] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._scalars: dict[tuple[str, str], Tensor] = {}

    def constant(self, values: Any, dtype: np.dtype) -> "Tensor":
        if np.ndim(values) == 0 and (key := (dtype.str, repr(values))) in self._scalars:
            return self._scalars[key]
        array = np.asarray(values, carrier(dtype) if dtype.kind != "f" else dtype)
        tensor = Tensor(self, f"etl/constant{len(self.constants)}", dtype, scale=_scale(array))
        self.constants[tensor.name] = numpy_helper.from_array(array, tensor.name)
        if np.ndim(values) == 0:
            self._scalars[key] = tensor
        return tensor

    def op(self, kind: str, dtype: np.dtype, *inputs: "Tensor", name: str = "", **attributes: Any) -> "Tensor":
        output = Tensor(self, name or f"etl/{len(self.steps)}", dtype)
        domain = "ai.onnx.ml" if kind == "LabelEncoder" else ""
        node = helper.make_node(kind, [x.name for x in inputs], [output.name], output.name, domain=domain, **attributes)
        self.steps.append(Step(node, inputs, output))
        return output

    def call(self, function: str, *arguments: Any) -> "Tensor":
        """As NumPy's function of that name."""
        if function == "where":
            return self.where(*arguments)
        if any(isinstance(x, Tensor) and x.dtype == TEXT for x in arguments):
            same = self.op("Equal", BOOL, *(self._as(x, TEXT) for x in arguments))
            return same if function == "equal" else ~same
        like = [np.empty(0, x.dtype) if isinstance(x, Tensor) else x for x in arguments]
        result = getattr(np, function)(*like).dtype
        common = BOOL if function.startswith("logical") else np.result_type(*like) if result == BOOL else result
        if common == BOOL and function in _ON_BOOLEANS:
            return self.op(_ON_BOOLEANS[function], BOOL, *(self._as(x, BOOL) for x in arguments))
        common = INT if common == BOOL and not function.startswith("logical") else common
        common = FLOAT if common == np.float16 else common
        operands = [self._as(x, common) for x in arguments]
        if function in ("floor", "ceil", "rint", "trunc") and common.kind != "f":
            return operands[0]
        if function in _OPS:
            return self.op(_OPS[function], BOOL if result == BOOL else common, *operands)
        return getattr(self, f"_{function}")(*operands)

    def where(self, condition: "Tensor", chosen: Any, otherwise: Any) -> "Tensor":
        like = [np.empty(0, x.dtype) if isinstance(x, Tensor) else x for x in (chosen, otherwise)]
        dtype = TEXT if any(getattr(x, "dtype", None) == TEXT for x in like) else np.result_type(*like)
        through = INT if dtype in (BOOL, UINT) else dtype  # The runtime has no Where for these two.
        options = (self._as(x, dtype).astype(through) for x in (chosen, otherwise))
        return self.op("Where", through, condition.astype(BOOL), *options).astype(dtype)

    def minimum(self, a: Any, b: Any) -> "Tensor":
        return self.call("minimum", a, b)

    def maximum(self, a: Any, b: Any) -> "Tensor":
        return self.call("maximum", a, b)

    def _as(self, value: Any, dtype: np.dtype) -> "Tensor":
        return value.astype(dtype) if isinstance(value, Tensor) else self.constant(value, dtype)

    def _not_equal(self, a: "Tensor", b: "Tensor") -> "Tensor":
        return ~self.call("equal", a, b)

    def _isnan(self, x: "Tensor") -> "Tensor":
        return self.op("IsNaN", BOOL, x.astype(DOUBLE))

    def _isinf(self, x: "Tensor") -> "Tensor":
        return self.op("IsInf", BOOL, x.astype(DOUBLE))

    def _isfinite(self, x: "Tensor") -> "Tensor":
        return ~(self._isnan(x) | self._isinf(x))

    def _trunc(self, x: "Tensor") -> "Tensor":
        return self.where(x < 0, self.call("ceil", x), self.call("floor", x))

    def _tan(self, x: "Tensor") -> "Tensor":
        return self.call("sin", x) / self.call("cos", x)

    def _log2(self, x: "Tensor") -> "Tensor":
        return self.call("log", x) / float(np.log(2))

    def _log10(self, x: "Tensor") -> "Tensor":
        return self.call("log", x) / float(np.log(10))

    def _log1p(self, x: "Tensor") -> "Tensor":
        """Dividing by what 1 + x really added undoes its rounding."""
        added = (x + 1) - 1
        return self.where(self.call("equal", added, 0), x, self.call("log", x + 1) * (x / added))

    def _divisor(self, b: "Tensor") -> "Tensor":
        """A value under a null is arbitrary, and the runtime must not trap on it. Nor on the least integer by -1."""
        return self.where(self.call("equal", b, 0) | (b.dtype != UINT and self.call("equal", b, -1)), 1, b)

    def _fmod(self, a: "Tensor", b: "Tensor") -> "Tensor":
        if a.dtype.kind == "f":
            return self.op("Mod", a.dtype, a, b, fmod=1)
        return a - self.op("Div", a.dtype, a, b := self._divisor(b)) * b  # The runtime's own goes through floats.

    def _remainder(self, a: "Tensor", b: "Tensor") -> "Tensor":
        rest = self._fmod(a, b)
        return rest if a.dtype == UINT else self.where(self._wraps(rest, b), rest + b, rest)

    def _wraps(self, rest: "Tensor", b: "Tensor") -> "Tensor":
        return self._not_equal(rest, self._as(0, rest.dtype)) & ((rest < 0) ^ (b < 0))

    def _floor_divide(self, a: "Tensor", b: "Tensor") -> "Tensor":
        if a.dtype.kind == "f":
            return self.call("rint", (a - self._remainder(a, b)) / b)
        quotient = self.op("Div", a.dtype, a, self._divisor(b))
        if a.dtype == UINT:
            return quotient
        return self.where(self.call("equal", b, -1), 0 - a, quotient - self._wraps(self._fmod(a, b), b))

    def needed_by(self, outputs: Iterable["Tensor"], given: Iterable["Tensor"] = ()) -> list[Step]:
        wanted, known, steps = {x.name for x in outputs}, {x.name for x in given}, []
        for step in reversed(self.steps):
            if step.output.name in wanted and step.output.name not in known:
                wanted.update(x.name for x in step.inputs)
                steps.append(step)
        return steps[::-1]


def _scale(array: Any) -> float:
    return float(np.abs(array)) if array.ndim == 0 and array.dtype.kind == "f" else 0.0


def _operator(function: str, is_reflected: bool = False) -> Any:
    return lambda self, other: self.graph.call(function, *((other, self) if is_reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    name: str
    dtype: np.dtype  # as NumPy would have it. The graph holds its `carrier`.
    scale: float = 0.0  # the size of a constant float

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to these.

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __floordiv__, __mod__ = _operator("divide"), _operator("floor_divide"), _operator("remainder")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lt__, __le__, __ge__ = _operator("less"), _operator("less_equal"), _operator("greater_equal")

    def __divmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __invert__(self) -> "Tensor":
        return self.graph.op("Not", BOOL, self.astype(BOOL))

    def __lshift__(self, bits: Any) -> "Tensor":
        return self.graph.op("BitShift", UINT, self, self.graph.constant(bits, UINT), direction="LEFT")

    def __rshift__(self, bits: Any) -> "Tensor":
        return self.graph.op("BitShift", UINT, self, self.graph.constant(bits, UINT), direction="RIGHT")

    def astype(self, dtype: np.dtype) -> "Tensor":
        if carrier(dtype) == carrier(self.dtype):
            return self if dtype == self.dtype else Tensor(self.graph, self.name, dtype)
        return self.graph.op("Cast", dtype, self, to=onnx_type(carrier(dtype)))

    def spread_like(self, other: "Tensor") -> "Tensor":
        return self.graph.op("Expand", self.dtype, self, self.graph.op("Shape", INT, other))
