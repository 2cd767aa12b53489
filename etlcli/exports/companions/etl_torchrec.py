"""TorchRec's objects for the tables that torchrec.json describes.

bags = EmbeddingBagCollection(tables(), device=torch.device("meta"))
planner = EmbeddingShardingPlanner(topology, batch_size, constraints=constraints())
"""

import json
from pathlib import Path
from typing import Any

from torchrec import EmbeddingBagConfig
from torchrec.distributed.planner.types import ParameterConstraints

SETTINGS = json.loads(Path(__file__).with_name("torchrec.json").read_text())


def tables(**more: Any) -> list[Any]:
    """Keyword arguments go to every table."""
    names = ("name", "num_embeddings", "embedding_dim", "feature_names")
    return [EmbeddingBagConfig(**{name: table[name] for name in names} | more) for table in SETTINGS["tables"]]


def constraints(**more: Any) -> dict[str, Any]:
    """A table with a list that was not measured is left to the planner's default."""
    return {
        table["name"]: ParameterConstraints(pooling_factors=list(map(float, table["pooling_factors"])), **more)
        for table in SETTINGS["tables"]
        if None not in table["pooling_factors"]
    }
