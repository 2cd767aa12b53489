"""A model repository for Triton: the workflow in its Python backend, and with a model, an ensemble of the two."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import numpy as np

from etlcli.errors import EtlError, how_to_install
from etlcli.exports.base import Subject, export
from etlcli.io.folders import Destination
from etlcli.online.transformer import Transformer
from etlcli.serving.tensors import DATATYPE_OF, DATATYPES, Spec, Tensors, model_sources
from etlcli.serving.triton import SETTINGS_FILE
from etlcli.store import files
from etlcli.workflow.fitted import copy_fitted_files

_ENSEMBLE = "ensemble"


class _Bare(str):
    """An enum's value, which takes no quotes."""


def _text(message: Mapping[str, Any], indent: str = "") -> str:
    """Protobuf's text format. A list is a repeated field."""

    def line(name: str, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{indent}{name} {{\n{_text(value, indent + '  ')}{indent}}}\n"
        if type(value) is str:
            plain = (chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:03o}" for x in value.encode())
            value = f'"{"".join(plain)}"'
        return f"{indent}{name}: {str(value).lower() if isinstance(value, bool) else value}\n"

    return "".join(
        line(name, x) for name, value in message.items() for x in (value if isinstance(value, list) else [value])
    )


def _type_name(dtype: np.dtype) -> _Bare:
    return _Bare(f"TYPE_{DATATYPE_OF[dtype].replace('BYTES', 'STRING')}")


@dataclass(frozen=True)
class _Trained:
    """A model's folder, as Triton takes it."""

    folder: str
    config: Any

    @classmethod
    def at(cls, folder: str) -> "_Trained":
        try:
            from google.protobuf import text_format
            from tritonclient.grpc.model_config_pb2 import ModelConfig
        except (ImportError, RuntimeError):
            raise EtlError(f"--model needs the triton extra: {how_to_install('triton')}") from None
        try:
            config = text_format.Parse(
                Path(folder, "config.pbtxt").read_text(), ModelConfig(), allow_unknown_field=True
            )
        except (OSError, UnicodeError, text_format.ParseError) as error:
            raise EtlError(f"{folder}: is not a Triton model's folder with its config.pbtxt: {error}") from None
        if not config.input or not config.output:
            raise EtlError(f"{folder}/config.pbtxt: must list the model's inputs and outputs")
        return cls(os.path.realpath(folder), config)

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    def copy_to(self, repository: str) -> None:
        for name in files.names_under(self.folder):
            files.make_folder(os.path.dirname(target := f"{repository}/{self.name}/{name}"), parents=True)
            with files.writing(target, sync=True) as local:
                files.download(f"{self.folder}/{name}", local)

    def shape(self, tensor: Any) -> list[int]:
        """With the rows."""
        return [-1] * bool(self.config.max_batch_size) + list(tensor.dims)

    def type_name(self, tensor: Any) -> _Bare:
        return _Bare(tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[tensor.data_type].name)

    def inputs(self) -> dict[Spec, bool]:
        """Each with whether it is [rows] and not [rows, width]."""
        dtypes, wanted = {_type_name(dtype): dtype for dtype in DATATYPES.values()}, {}
        for each in self.config.input:
            if len(shape := self.shape(each)) not in (1, 2) or self.type_name(each) not in dtypes:
                raise EtlError(
                    f'{self.folder}: takes "{each.name}" as {self.type_name(each)} {shape}, which no feature is'
                )
            wanted[Spec(each.name, dtypes[self.type_name(each)], [*shape, 1][1])] = len(shape) == 1
        return wanted


def export_triton(
    subject: Subject, output: Destination, only: Sequence[str], name: str, model: str | None, max_batch_size: int
) -> list[str]:
    """Returns the models' names."""
    tensors, trained = Tensors(Transformer(subject.workflow, only)), None if model is None else _Trained.at(model)
    if trained and len({name, trained.name, _ENSEMBLE}) < 3:
        raise EtlError(f"the workflow, the model and the {_ENSEMBLE} need three names; see --name")
    wanted = trained.inputs() if trained else dict.fromkeys(tensors.outputs, False)
    sources = model_sources(tensors.transformer.fields, list(wanted))
    # With a batch dimension, Triton insists that an answer has as many rows as its request.
    batch = max_batch_size if tensors.transformer.keeps_rows and not any(wanted.values()) else 0

    def described(spec: Spec, batch: int, is_flat: bool = False) -> dict[str, Any]:
        dims = [-1] if is_flat else [-1] * (not batch) + [spec.width]
        return {
            "name": spec.name,
            "data_type": _type_name(spec.dtype),
            "dims": dims,
            **({"optional": True} if spec.is_optional else {}),
        }

    config: dict[str, Any] = {
        "name": name,
        "backend": "python",
        "max_batch_size": batch,
        "input": [
            described(x, batch) | ({"allow_ragged_batch": True} if batch and x.width < 0 else {})
            for x in tensors.inputs
        ],
        "output": [described(spec, batch, is_flat) for spec, is_flat in wanted.items()],
        "instance_group": {"kind": _Bare("KIND_CPU")},
        **({"dynamic_batching": {}} if batch else {}),
        "parameters": {"key": "workflow_id", "value": {"string_value": tensors.transformer.workflow_id}},
    }
    configs = {name: config}
    if trained:
        shared = min(batch, trained.config.max_batch_size)
        configs[_ENSEMBLE] = _ensemble(name, trained, shared) | {
            "input": [described(x, shared) for x in tensors.inputs]
        }
        configs[_ENSEMBLE]["ensemble_scheduling"]["step"][0]["input_map"] = _mapping(x.name for x in tensors.inputs)
    outputs = [
        {"name": x.name, "sources": sources[x.name], "dtype": x.dtype.name, "is_flat": flat}
        for x, flat in wanted.items()
    ]

    def write(folder: str, final: str) -> dict[str, Any]:
        for own, settings in configs.items():
            files.make_folder(f"{folder}/{own}/1", parents=True)
            files.write_bytes(f"{folder}/{own}/config.pbtxt", _text(settings).encode(), sync=True)
            files.write_bytes(f"{folder}/{own}/1/.keep", b"")  # Git and object stores drop an empty folder.
        script = package_files("etlcli.exports.companions") / "triton_model.py"
        files.write_bytes(f"{folder}/{name}/1/model.py", script.read_bytes(), sync=True)
        files.write_json(f"{folder}/{name}/1/{SETTINGS_FILE}", {"only": list(only), "outputs": outputs})
        files.make_folder(f"{folder}/{name}/1/workflow")
        copy_fitted_files(subject.workflow, f"{folder}/{name}/1/workflow")
        if trained:
            trained.copy_to(folder)
        return {"models": list(configs)}

    export(subject, output, "triton", write, [f"{trained.folder}/config.pbtxt"] if trained else [])
    return list(configs)


def _mapping(names: Any, prefix: str = "") -> list[dict[str, str]]:
    return [{"key": name, "value": prefix + name} for name in names]


def _ensemble(name: str, trained: _Trained, batch: int) -> dict[str, Any]:
    features, scores = [x.name for x in trained.config.input], trained.config.output
    steps = [
        {"model_name": name, "model_version": -1, "output_map": _mapping(features, "feature/")},
        {
            "model_name": trained.name,
            "model_version": -1,
            "input_map": _mapping(features, "feature/"),
            "output_map": _mapping(x.name for x in scores),
        },
    ]
    return {
        "name": _ENSEMBLE,
        "platform": "ensemble",
        "max_batch_size": batch,
        "output": [
            {"name": x.name, "data_type": trained.type_name(x), "dims": trained.shape(x)[bool(batch) :]} for x in scores
        ],
        "ensemble_scheduling": {"step": steps},
    }
