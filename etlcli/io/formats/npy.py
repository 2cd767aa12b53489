"""The arrays that TorchRec's Criteo reader and its DLRM take, a set for each day."""

import io
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from etlcli.fields import Field
from etlcli.io.folders import Draft
from etlcli.io.formats.base import Matrix, MatrixFormat, as_tensors, rounding_warnings
from etlcli.io.model_inputs import ModelInputs
from etlcli.io.schema import OutputSchema
from etlcli.ops.base import Feature
from etlcli.store import files


class CriteoArrays(MatrixFormat):
    default_files = "per-input"

    def adapted(self, outputs: Sequence[Feature]) -> list[Feature]:
        (inputs := ModelInputs.of([field for field, _ in outputs])).require_no_others(self.subject)
        types = [(inputs.labels, _label_type(inputs)), (inputs.dense, pa.float32()), (inputs.slots, pa.int32())]
        return as_tensors(outputs, types, self.subject)

    def warnings(self, fields: Sequence[Field]) -> list[str]:
        return rounding_warnings(ModelInputs.of(fields).dense, self.subject)

    def matrices(self, fields: Sequence[Field], number: int, rows: int) -> list[Matrix]:
        inputs = ModelInputs.of(fields)

        def array(name: str, columns: list[Field], dtype: str) -> Matrix:
            header, width = io.BytesIO(), self.width_of(columns)
            described = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(header, described)
            return Matrix(f"day_{number}_{name}", [x.name for x in columns], width, np.dtype(dtype), header.getvalue())

        if any(field.is_list for field in inputs.slots):
            # Under such names they are cleared away once the output is built.
            sparse = [array(f"{i}.npy{files.PARTIAL_SUFFIX}", [x], "int32") for i, x in enumerate(inputs.slots)]
        else:
            sparse = [array("sparse.npy", inputs.slots, "int32")]
        labels = array("labels.npy", inputs.labels, "int32" if _label_type(inputs) == pa.int32() else "float32")
        return [labels, array("dense.npy", inputs.dense, "float32"), *sparse]

    def finish(self, draft: Draft, schema: OutputSchema, rows_by_file: Mapping[str, int]) -> None:
        """Multi-hot slots go into one uncompressed archive a day, as MLPerf's do."""
        members: dict[str, list[str]] = {}
        for name in (name for name in rows_by_file if name.endswith(files.PARTIAL_SUFFIX)):
            members.setdefault(name.rpartition("_")[0], []).append(name)
        for day, names in members.items():
            path = f"{draft.folder}/{day}_sparse_multi_hot.npz"
            with files.writing(path, sync=True) as local, zipfile.ZipFile(local, "w") as archive:
                for i, name in enumerate(names):
                    archive.write(f"{draft.folder}/{name}", f"{i}.npy")


def _label_type(inputs: ModelInputs) -> pa.DataType:
    """The Criteo arrays have int32, which cannot hold a rating of 3.5."""
    is_real = (pa.types.is_floating(field.element) and "binary" not in field.tags for field in inputs.labels)
    return pa.float32() if any(is_real) else pa.int32()
