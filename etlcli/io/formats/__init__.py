"""The formats that an output can have."""

from importlib import import_module
from typing import Literal

from etlcli.io.formats.base import Format

FormatName = Literal["parquet", "merlin", "hugectr", "hugectr-raw", "npy", "tfrecord"]

_CLASSES = {
    "parquet": "parquet.Parquet",
    "merlin": "parquet.ForOldCudf",
    "hugectr": "hugectr.HugeCtrParquet",
    "hugectr-raw": "hugectr.RawAsync",
    "npy": "npy.CriteoArrays",
    "tfrecord": "tfrecord.TfRecord",
}


def format_named(name: FormatName) -> Format:
    module, _, kind = _CLASSES[name].partition(".")
    return getattr(import_module(f"{__name__}.{module}"), kind)(name)
