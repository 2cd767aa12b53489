"""Writes the graph: by itself or in front of a model, and whole or cut in two for TensorRT."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, compose, helper, version_converter

from etlcli import __version__
from etlcli.errors import EtlError
from etlcli.exports.base import Subject, export
from etlcli.exports.onnx.graph import BOOL, DOUBLE, FLOAT, INT, TEXT, Graph, Step, Tensor, carrier, onnx_type
from etlcli.exports.onnx.translation import Traced, Translation, Unsupported
from etlcli.expr.nodes import Expr, walk
from etlcli.fields import Field
from etlcli.io.folders import Destination
from etlcli.online.transformer import Transformer
from etlcli.ops.base import features_in
from etlcli.serving.tensors import LENGTH, MISSING, Spec, dtype_of, input_specs, model_sources, output_specs
from etlcli.store import files
from etlcli.workflow.plan import Plan

INPUT_PREFIX = "raw."
"""An ONNX graph cannot have an input and an output of one name."""
_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 4}, 9
_MOST_BYTES = 2**31 - 1

_IN_TENSORRT = {
    "Abs", "Add", "And", "Cast", "Ceil", "Concat", "Cos", "Div", "Equal", "Exp", "Expand", "Floor", "Greater",
    "GreaterOrEqual", "Identity", "IsInf", "IsNaN", "Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not",
    "Or", "Pow", "ReduceSum", "Round", "Shape", "Sign", "Sin", "Sqrt", "Squeeze", "Sub", "Tanh", "Where", "Xor",
}  # fmt: skip
"""Of the operators used here, those that TensorRT 10 takes, less the lookups."""
_LARGEST_CENTRE = 4096
"""TensorRT computes doubles as floats, which would lose most digits in taking more than this from a value."""


class _Built:
    def __init__(self, transformer: Transformer) -> None:
        self.graph, self._transformer = Graph(), transformer
        self.inputs: dict[Tensor, Spec] = {}
        if not transformer.inputs:
            raise EtlError("the workflow reads no column, so a graph could not tell how many rows there are")
        specs = {spec.name: spec for spec in input_specs(transformer.inputs)}
        coercions = transformer.coercions()
        fed = {field.name: self._input(field, specs, coercions[field.name].marked) for field in transformer.inputs}
        self._translation, (plan, outputs) = Translation(self.graph, fed, transformer.tables), transformer.plan()
        self._offered = {spec.name: spec for spec in output_specs(transformer.fields)}
        self.features: dict[str, Tensor] = {}
        for field, x in outputs:
            try:
                self._output(field, self._translation.output(x))
            except Unsupported as error:
                raise EtlError(f"{self._op_of(error.node, plan)} cannot be exported to ONNX: {error.reason}") from None
        self.failures = self._translation.failures

    def _input(self, field: Field, specs: Mapping[str, Spec], marked: Sequence[Any]) -> Traced:
        def fed(suffix: str, default: Any = None) -> Tensor:
            spec = specs[field.name + suffix]
            self.inputs[tensor := Tensor(self.graph, INPUT_PREFIX + spec.name, spec.dtype)] = spec
            if default is not None:  # An input with an initializer is optional.
                self.graph.constants[tensor.name] = onnx.numpy_helper.from_array(np.array([[default]]), tensor.name)
            if spec.dtype == carrier(spec.dtype):
                return self.graph.op("Identity", spec.dtype, tensor)
            return self.graph.op("Cast", spec.dtype, tensor, to=onnx_type(INT))

        values = fed("")
        valid = ~fed(MISSING, False).spread_like(values)
        for mark in marked:
            valid = valid & ~self.graph.call("equal", values, mark)
        if not field.is_list:
            return Traced(values, valid)
        longest = self.graph.op("Shape", INT, values, start=1)
        rows = self.graph.op(
            "Concat", INT, self.graph.op("Shape", INT, values, end=1), self.graph.constant([1], INT), axis=0
        )
        lengths = self.graph.op("Expand", INT, self.graph.minimum(fed(LENGTH, 2**31), longest), rows)
        return Traced(values, valid, lengths, True)

    def _output(self, field: Field, x: Traced) -> None:
        graph, dtype = self.graph, dtype_of(field)
        values, blank = x.values.astype(dtype), graph.constant("" if dtype == TEXT else 0, dtype)
        missing = (~x.valid if x.valid else graph.constant(False, BOOL)).spread_like(values)
        if x.valid:
            values = graph.where(missing, np.nan if dtype.kind == "f" else blank, values)
        if (in_range := self._translation.in_range(x)) is not None and x.lengths:
            values, missing = graph.where(in_range, values, blank), missing & in_range
            self.features[field.name + LENGTH] = x.lengths
        self.features |= {field.name: values, field.name + MISSING: missing}

    def _op_of(self, node: Expr, plan: Plan) -> str:
        for path, op, groups in plan.steps:
            if node in set(walk(x for _, x in features_in(groups))):
                return f"{self._transformer.fitted.graph.document.place(path)}: {type(op).__name__}"
        return "the workflow"

    def outputs(self, model: ModelProto | None) -> dict[Spec, Tensor]:
        """As the model takes them, if there is one."""
        if model is None:
            return {spec: self.features[name] for name, spec in self._offered.items()}
        wanted, graph, outputs = _inputs_of(model), self.graph, {}
        sources = model_sources(self._transformer.fields, list(wanted))
        for spec, is_flat in wanted.items():
            parts = [
                self.features[name].astype(spec.dtype if spec.dtype != np.float16 else FLOAT)
                for name in sources[spec.name]
            ]
            whole = parts[0] if len(parts) == 1 else graph.op("Concat", parts[0].dtype, *parts, axis=1)
            outputs[spec._replace(width=0 if is_flat else spec.width)] = (
                graph.op("Squeeze", whole.dtype, whole, graph.constant([1], INT)) if is_flat else whole
            )
        return outputs


def export_onnx(
    subject: Subject, output: Destination, only: Sequence[str], model: str | None, split: bool
) -> list[str]:
    """Returns the names of the graphs' files."""
    built, trained = _Built(Transformer(subject.workflow, only)), None if model is None else _loaded(model)
    graph, outputs = built.graph, built.outputs(trained)
    if split:
        parts = _cut(built, outputs, trained)
    else:
        traps = [
            _trap(graph, failed, f"etl/check {i}: {message}") for i, (failed, message) in enumerate(built.failures)
        ]
        # Every output waits for the checks, so that asking for any one runs them.
        passed = graph.op("Concat", INT, *traps, axis=0) if traps else None
        named = _named(graph, {spec: _after(graph, x, passed) for spec, x in outputs.items()})
        parts = {"model.onnx": _joined(_model(graph, built.inputs, named), trained, list(outputs))}
    for part in parts.values():
        helper.set_model_props(part, {"workflow_id": subject.workflow.manifest.output.workflow_id})

    def write(folder: str, final: str) -> dict[str, Any]:
        for name, part in parts.items():
            files.write_bytes(f"{folder}/{name}", part.SerializeToString(), sync=True)
        ends = {name: {"inputs": part.graph.input, "outputs": part.graph.output} for name, part in parts.items()}
        return {name: {side: [x.name for x in tensors] for side, tensors in own.items()} for name, own in ends.items()}

    export(subject, output, "onnx", write, [model] if model else [])
    return list(parts)


def _trap(graph: Graph, failed: Tensor, message: str) -> Tensor:
    """[0], or an error. ONNX cannot assert, but a runtime names the node whose index is out of range."""
    count = graph.op("ReduceSum", INT, failed.astype(INT), keepdims=0)
    return graph.op("Gather", INT, graph.constant([[0]], INT), count, name=message)


def _after(graph: Graph, x: Tensor, zeros: Tensor | None) -> Tensor:
    if zeros is None:
        return x
    shape = graph.op("Shape", INT, x) + graph.op("ReduceSum", INT, zeros, keepdims=0)
    return graph.op("Reshape", x.dtype, x, shape, allowzero=1)


def _named(graph: Graph, outputs: Mapping[Spec, Tensor]) -> dict[Tensor, Spec]:
    def named(spec: Spec, x: Tensor) -> Tensor:
        if spec.name.startswith(("etl/", INPUT_PREFIX)):
            raise EtlError(f'the column "{spec.name}" has a name that the graph keeps for itself; rename it')
        if spec.dtype == carrier(x.dtype):
            return graph.op("Identity", spec.dtype, x, name=spec.name)
        return graph.op("Cast", spec.dtype, x, name=spec.name, to=onnx_type(spec.dtype))

    return {named(spec, x): spec for spec, x in outputs.items()}


def _cut(built: _Built, outputs: Mapping[Spec, Tensor], trained: ModelProto | None) -> dict[str, ModelProto]:
    graph, failed = built.graph, Spec("failed", BOOL, 1)
    any_failed = None
    for each, _ in built.failures:
        any_failed = each if any_failed is None else any_failed | each
    if any_failed is not None and any(spec.name == failed.name for spec in outputs):
        raise EtlError('the cut graph has an output "failed" of its own; rename that column')
    named = _named(graph, {**outputs, **({failed: any_failed} if any_failed else {})})
    # Ids must be exact, so all that they follow from stays before the cut.
    exact = [x for x in built.features.values() if x.dtype.kind not in "fb"]
    first = {
        step.output.name for step in graph.needed_by([*exact, *(x.output for x in graph.steps if _stays(x, built))])
    }
    _keep_shapes_uncut(built, first)
    if trained is None:
        first |= {step.output.name for step in graph.steps if step.output in named and step.inputs[0].name in first}
    later = [step for step in graph.needed_by(named) if step.output.name not in first]
    crossing = {x.name: x for step in later for x in step.inputs if x.name in first}
    between = {x: Spec(name, carrier(x.dtype), -1) for name, x in crossing.items()}
    early, late = ({x: spec for x, spec in named.items() if (x.name in first) == side} for side in (True, False))
    if not late or (trained and early):
        raise EtlError("nothing would be left after the cut that TensorRT takes; export the graph whole")
    second = _joined(_model(graph, between, late), trained, list(outputs))
    return {"lookups.onnx": _model(graph, built.inputs, early | between), "tensorrt.onnx": second}


def _keep_shapes_uncut(built: _Built, first: set[str]) -> None:
    """Adds to `first` what uses a shape or a constant that is there, so that only tensors with rows cross the cut."""
    with_rows = {x.name for x in built.inputs}
    for step in built.graph.steps:
        kind, names = step.node.op_type, {x.name for x in step.inputs}
        if kind == "Expand" or (kind not in ("Shape", "Squeeze", "Unsqueeze") and names & with_rows):
            with_rows.add(step.output.name)
    while users := [
        step.output
        for step in built.graph.steps
        if step.output.name not in first and any(x.name in first and x.name not in with_rows for x in step.inputs)
    ]:
        first.update(step.output.name for step in built.graph.needed_by(users))


def _stays(step: Step, built: _Built) -> bool:
    kind, tensors = step.node.op_type, [*step.inputs, step.output]
    return (
        kind not in _IN_TENSORRT
        or any(x in built.inputs or carrier(x.dtype) not in (BOOL, INT, FLOAT, DOUBLE, np.float16) for x in tensors)
        or (kind in ("Add", "Sub") and any(x.scale > _LARGEST_CENTRE for x in step.inputs))
    )


def _model(graph: Graph, inputs: Mapping[Tensor, Spec], outputs: Mapping[Tensor, Spec]) -> ModelProto:
    def described(tensors: Mapping[Tensor, Spec]) -> list[Any]:
        return [
            helper.make_tensor_value_info(x.name, onnx_type(spec.dtype), _shape(spec)) for x, spec in tensors.items()
        ]

    steps = graph.needed_by(outputs, inputs)
    used = dict.fromkeys([*(x.name for step in steps for x in step.inputs), *(x.name for x in inputs)])
    constants, nodes = [graph.constants[name] for name in used if name in graph.constants], [x.node for x in steps]
    if sum(x.ByteSize() for x in constants) + sum(x.ByteSize() for x in nodes) > _MOST_BYTES:
        raise EtlError("the graph would be over ONNX's limit of 2 GiB; set freq_threshold or max_size, or use Triton")
    whole = helper.make_graph(nodes, "etl", described(inputs), described(outputs), constants)
    domains = {"", *(node.domain for node in nodes)}
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items() if domain in domains]
    return helper.make_model(
        whole, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="etl", producer_version=__version__
    )


def _shape(spec: Spec) -> list[Any]:
    """A width of 0 stands for [rows]."""
    return [None, spec.width if spec.width > 0 else None] if spec.width else [None]


def _loaded(path: str) -> ModelProto:
    try:
        return onnx.load(path)
    except FileNotFoundError:
        raise EtlError(f"{path}: no such file") from None
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise EtlError(f"{path}: is not an ONNX model: {error}") from None


def _inputs_of(model: ModelProto) -> dict[Spec, bool]:
    """Each with whether it is [rows] and not [rows, width]."""
    wanted, weights = {}, {each.name for each in model.graph.initializer}
    for each in (each for each in model.graph.input if each.name not in weights):
        dims = each.type.tensor_type.shape.dim
        if len(dims) not in (1, 2):
            raise EtlError(f'the model takes "{each.name}" in {len(dims)} dimensions, and features have 1 or 2')
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type))
        wanted[Spec(each.name, dtype, 1 if len(dims) == 1 else dims[1].dim_value or -1)] = len(dims) == 1
    if not wanted:
        raise EtlError("the model has no inputs")
    return wanted


def _joined(features: ModelProto, trained: ModelProto | None, fed: Sequence[Spec]) -> ModelProto:
    if trained is None:
        return features
    if next(x.version for x in trained.opset_import if x.domain in ("", "ai.onnx")) < _OPSETS[""]:
        try:
            trained = version_converter.convert_version(trained, _OPSETS[""])
        except RuntimeError as error:
            raise EtlError(f"the model cannot be raised to opset {_OPSETS['']}: {error}") from None
    newest: dict[str, int] = {}
    for opset in [*features.opset_import, *trained.opset_import]:
        newest[opset.domain] = max(newest.get(opset.domain, 0), opset.version)
    for part in (features, trained):
        part.ir_version = max(features.ir_version, trained.ir_version)
        part.ClearField("opset_import")
        part.opset_import.extend(helper.make_opsetid(*opset) for opset in newest.items())
    scores = [each.name for each in trained.graph.output]
    trained = compose.add_prefix(trained, "model/")
    for name, each in zip(scores, trained.graph.output, strict=True):  # They keep their names, unless a feature has it.
        if all(name != other.name for other in features.graph.output):
            trained.graph.node.append(helper.make_node("Identity", [each.name], [name]))
            each.name = name
    joined = compose.merge_models(features, trained, [(spec.name, f"model/{spec.name}") for spec in fed])
    joined.ClearField("opset_import")
    joined.opset_import.extend(features.opset_import)
    return joined
