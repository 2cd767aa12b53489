"""Which columns go into the batches."""

from collections.abc import Sequence

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.fields import Field, Tag
from etlcli.io.formats.base import as_tensor
from etlcli.io.model_inputs import ModelInputs
from etlcli.ops.base import Feature
from etlcli.progress import Progress
from etlcli.selectors import select


def chosen(
    offered: list[Feature], columns: Sequence[str], targets: Sequence[str], framework: str, progress: Progress
) -> list[Feature]:
    tags = {field.name: field.tags for field, _ in offered}

    def selected(selectors: Sequence[str]) -> set[str]:
        return {name for x in ([selectors] if isinstance(selectors, str) else selectors) for name in select(x, tags)}

    labels, asked = selected(targets), selected(columns)
    if labels:
        # Another target would leak into the features, so it stays only if it is asked for.
        kept = (x for x in offered if x.field.name in labels | asked or Tag.TARGET not in x.field.tags)
        offered = [Feature(x.untagged(Tag.TARGET).tagged([Tag.TARGET] * (x.name in labels)), expr) for x, expr in kept]
    wanted = [x for x in offered if not asked or x.field.name in asked or Tag.TARGET in x.field.tags]
    unfit = [field for field, _ in wanted if not _is_numeric(field)]
    if framework == "torchrec":
        unfit += [field for field in ModelInputs.of([field for field, _ in wanted]).others if _is_numeric(field)]
    for field in (field for field in unfit if field.name in asked | labels):
        raise EtlError(f"a {framework} batch has no place for this column: {field.described()}; Categorify it")
    if len(unfit) == len(wanted):
        raise EtlError("the data has no column of numbers or ids; to transform raw data, give the loader a workflow")
    if unfit:
        progress.warn(f"A {framework} batch has no place for {', '.join(x.name for x in unfit)}; see `columns`.")
    return [as_tensor(feature, "the loader", nan=True) for feature in wanted if feature.field not in unfit]


def _is_numeric(field: Field) -> bool:
    return dtypes.is_computable(field.type) and not dtypes.is_text(field.element) and field.element != pa.null()
