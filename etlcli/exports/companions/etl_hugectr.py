"""HugeCTR's objects for the data that hugectr.json describes. Keyword arguments add to its settings, or replace them.

model = hugectr.Model(solver(batchsize=8192, vvgpu=[[0]]), reader(), optimizer)
model.add(input_layer())
"""

import json
from pathlib import Path
from typing import Any

import hugectr

SETTINGS = json.loads(Path(__file__).with_name("hugectr.json").read_text())


def solver(**more: Any) -> Any:
    return hugectr.CreateSolver(**{**SETTINGS["solver"], **more})


def reader(**more: Any) -> Any:
    settings = dict(SETTINGS["reader"])
    settings["data_reader_type"] = getattr(hugectr.DataReaderType_t, settings["data_reader_type"])
    settings["check_type"] = getattr(hugectr.Check_t, settings["check_type"])
    if "async_param" in settings:
        settings["async_param"] = hugectr.AsyncParam(**settings["async_param"])
    return hugectr.DataReaderParams(**{**settings, **more})


def input_layer() -> Any:
    """Its tops are `label`, `dense`, and `sparse` or, for an embedding collection, one for each slot."""
    settings = dict(SETTINGS["input"])
    sparse = [hugectr.DataReaderSparseParam(**each) for each in settings.pop("data_reader_sparse_param_array")]
    return hugectr.Input(**settings, data_reader_sparse_param_array=sparse)


def lookups() -> dict[str, Any]:
    """For `EmbeddingCollectionConfig.embedding_lookup`, which also needs a `top_name`."""
    configs = {}
    for table in SETTINGS["tables"]:
        config = hugectr.EmbeddingTableConfig(table["name"], table["max_vocabulary_size"], table["ev_size"])
        configs.update(dict.fromkeys(table["bottom_names"], config))
    names = [each["top_name"] for each in SETTINGS["input"]["data_reader_sparse_param_array"]]
    return {"table_config": [configs[name] for name in names], "bottom_name": names, "combiner": ["sum"] * len(names)}
