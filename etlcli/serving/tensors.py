"""A workflow's requests and answers as tensors, which have no nulls and no ragged rows.

NAME            [rows, 1], or for lists [rows, longest]
NAME__missing   true where that value is missing; a float may be NaN instead
NAME__length    [rows, 1]: how much of each row of a list counts, or -1 for a missing list
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.arrow import to_arrow
from etlcli.backends.column import Array, Column
from etlcli.errors import EtlError, suggestion
from etlcli.fields import Field
from etlcli.io.model_inputs import ModelInputs
from etlcli.online.transformer import Transformer, Watcher

MISSING, LENGTH = "__missing", "__length"

DATATYPES = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
"""By their names in the KServe protocol."""
DATATYPE_OF = {dtype: name for name, dtype in DATATYPES.items()}


class Spec(NamedTuple):
    name: str
    dtype: np.dtype
    width: int  # -1 if it varies
    is_optional: bool = False

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": DATATYPE_OF[self.dtype], "shape": [-1, self.width]}


def dtype_of(field: Field) -> np.dtype:
    """Times are ticks since 1970."""
    if not dtypes.is_computable(field.type):
        raise EtlError(f"a tensor cannot hold this column: {field.described()}")
    return np.dtype(object) if field.storage is None else field.storage


def input_specs(fields: Sequence[Field]) -> list[Spec]:
    specs = []
    for field in fields:
        width = -1 if field.is_list else 1
        specs += [Spec(field.name, dtype_of(field), width), Spec(field.name + MISSING, np.dtype(bool), width, True)]
        specs += [Spec(field.name + LENGTH, np.dtype("int64"), 1, True)] * field.is_list
    return _distinct(specs)


def output_specs(fields: Sequence[Field]) -> list[Spec]:
    specs = []
    for field in fields:
        dtype, width = dtype_of(field), field.width or -1
        specs.append(Spec(field.name, dtype, width))
        specs += [Spec(field.name + MISSING, np.dtype(bool), width)] * (field.nullable and dtype.kind != "f")
        specs += [Spec(field.name + LENGTH, np.dtype("int64"), 1)] * (width < 0)
    return _distinct(specs)


def _distinct(specs: list[Spec]) -> list[Spec]:
    seen = set[str]()
    for spec in specs:
        if spec.name in seen:
            raise EtlError(f'the column "{spec.name}" has the name of a tensor that goes with another; rename it')
        seen.add(spec.name)
    return specs


def matrices(fields: Sequence[Field]) -> dict[str, list[Field]]:
    """The columns that a model may take side by side, under these names."""
    _, dense, slots, _ = ModelInputs.of(fields)
    groups = {name: group for name, group in (("dense", dense), ("sparse", slots)) if all(x.width for x in group)}
    return {name: group for name, group in groups.items() if group and all(field.name != name for field in fields)}


def model_sources(fields: Sequence[Field], wanted: Sequence[Spec]) -> dict[str, list[str]]:
    """For each input of a model, the outputs that make it. Raises EtlError if it cannot hold them."""
    offered = {spec.name: spec for spec in output_specs(fields)}
    sources = {name: [field.name for field in group] for name, group in matrices(fields).items()}
    sources |= {name: [name] for name in offered}
    sizes = {field.name: field.cardinality for field in fields}
    for name, dtype, width, _ in wanted:
        if name not in sources:
            raise EtlError(f'the model takes "{name}", which the workflow does not give; {suggestion(name, sources)}')
        parts = [offered[source] for source in sources[name]]
        if width not in (-1, given := sum(part.width for part in parts)):
            gives = "any number" if given < 0 else given
            raise EtlError(f'the model takes {width} values a row of "{name}", and the workflow gives {gives}')
        for part in parts:
            holds_ids = (size := sizes.get(part.name)) and dtype.kind in "iu" and size - 1 <= np.iinfo(dtype).max
            is_rounded = dtype.kind == "f" and part.dtype.kind != "O" and not size
            is_exact = part.dtype == dtype or (dtype.kind != "O" and np.can_cast(part.dtype, dtype))
            if not (holds_ids or is_rounded or is_exact):
                raise EtlError(
                    f'the model takes "{name}" as {dtype}, which cannot hold the {part.dtype} of "{part.name}"'
                )
    return {spec.name: sources[spec.name] for spec in wanted}


class Tensors:
    def __init__(self, transformer: Transformer) -> None:
        self.transformer = transformer
        self.inputs, self.outputs = input_specs(transformer.inputs), output_specs(transformer.fields)
        self._known, self._emitted = ({spec.name for spec in specs} for specs in (self.inputs, self.outputs))

    def fields_of(self, given: Mapping[str, Array]) -> dict[str, Any]:
        """As `Transformer.columns` takes them."""
        for name in given.keys() - self._known:
            raise EtlError(f'the workflow has no input "{name}"; {suggestion(name, self._known)}')
        return {field.name: _field(field, given) for field in self.transformer.inputs if field.name in given}

    def answer(self, fields: Mapping[str, Any], watcher: Watcher | None = None) -> dict[str, Array]:
        tensors = {}
        for name, (field, column) in self.transformer.columns(fields, watcher).items():
            values, missing, lengths = rectangle(field, column)
            if missing is not None and name + MISSING not in self._emitted and values.dtype.kind != "f":
                raise EtlError(f'"{name}" has a missing value, which its tensor cannot show')
            tensors[name] = values
            if name + MISSING in self._emitted:
                tensors[name + MISSING] = np.zeros(values.shape, bool) if missing is None else missing
            if name + LENGTH in self._emitted:
                tensors[name + LENGTH] = lengths
        return tensors


def _field(field: Field, given: Mapping[str, Array]) -> Any:
    name, values = field.name, given[field.name]
    if not (values.ndim == 2 if field.is_list else values.ndim and values.shape[1:] in ((), (1,))):
        raise EtlError(
            f'the input "{name}" has the shape {list(values.shape)}, and not [rows, {"length" if field.is_list else 1}]'
        )
    if (missing := given.get(name + MISSING)) is not None:
        if missing.size != values.size or missing.dtype != bool:
            raise EtlError(f'the input "{name}{MISSING}" is BOOL, in the shape of "{name}"')
        values = np.ma.masked_array(values, missing.reshape(values.shape)) if missing.any() else values
    if not field.is_list:
        return values.reshape(-1)
    if (lengths := given.get(name + LENGTH)) is None:
        return values.tolist()
    if (
        lengths.size != len(values)
        or lengths.dtype.kind not in "iu"
        or ((lengths < -1) | (lengths > values.shape[1])).any()
    ):
        raise EtlError(f'the input "{name}{LENGTH}" has an integer from -1 to {values.shape[1]} for each row')
    return [None if n < 0 else row[:n] for row, n in zip(values.tolist(), lengths.ravel().tolist(), strict=True)]


def rectangle(field: Field, column: Column) -> tuple[Array, Array | None, Array | None]:
    """The values, which are missing, and the lists' lengths. What stands for nothing is 0, NaN or empty."""
    values, missing = column.array, None if column.valid is None or column.valid.all() else ~column.valid
    blank: Any = 0
    if column.is_text:
        values, blank = np.array(to_arrow(Column(column.values), pa.binary()).to_pylist(), object), b""
    if missing is not None:
        values = values.copy()
        values[missing] = np.nan if values.dtype.kind == "f" else blank
    if column.lists is None:
        return values[:, None], None if missing is None else missing[:, None], None
    lengths = np.diff(column.lists.offsets).astype(np.int64)
    if field.width and (lengths != field.width).any():
        raise EtlError(f'"{field.name}" was fitted with lists of {field.width} elements, and finds another length')
    filled = np.arange(field.width or max(lengths.max(initial=0), 1)) < lengths[:, None]

    def spread(flat: Array, filler: Any) -> Array:
        matrix = np.full(filled.shape, filler, flat.dtype)
        matrix[filled] = flat
        return matrix

    if column.lists.valid is not None:
        lengths[~column.lists.valid] = -1
    return spread(values, blank), None if missing is None else spread(missing, False), lengths[:, None]
