"""TorchRec's table configs, and what its planner needs."""

from typing import Any

from etlcli.exports.base import Subject, dimension_of, export
from etlcli.expr.nodes import Cast, Input, Lookup
from etlcli.fields import Field
from etlcli.io.folders import Destination
from etlcli.stats.vocabulary import Vocabulary
from etlcli.workflow.planner import Situation


def export_torchrec(subject: Subject, output: Destination, dimension: int | None) -> dict[str, Any]:
    _, dense, slots, _ = subject.inputs
    # Its reader of the Criteo arrays names the features by their places.
    names = {x.name: f"cat_{i}" if subject.schema.format == "npy" else x.name for i, x in enumerate(slots)}
    factors = {field.name: _pooling_factor(subject, field) for field in slots}
    if unknown := [name for name, factor in factors.items() if factor is None]:
        subject.progress.warn(f"There is no pooling factor for {', '.join(unknown)}; --data measures it.")
    tables = [
        {
            "name": table.name,
            "num_embeddings": table.rows,
            "embedding_dim": dimension_of(table, dimension),
            "feature_names": [names[field.name] for field in table.columns],
            "pooling_factors": [factors[field.name] for field in table.columns],
        }
        for table in subject.tables
    ]
    widths = [field.width for field in dense]
    settings = {
        "tables": tables,
        "dense_features": [field.name for field in dense],
        "dense_in_features": None if None in widths else sum(filter(None, widths)),
        "num_embeddings_per_feature": ",".join(map(str, subject.schema.slot_size_array)),
    }
    return export(subject, output, "torchrec", lambda folder, final: settings)


def _pooling_factor(subject: Subject, field: Field) -> float | None:
    """Without rows to measure, the fit's count serves for a list that goes straight from the input to its ids."""
    if (measured := subject.mean_length(field)) is not None or (fitted := subject.fitted) is None:
        return measured
    plan = fitted.plan(fitted.graph, Situation())
    x = next(x for output, x in plan.outputs if output.name == field.name)
    x = x.operand if isinstance(x, Cast) else x
    if not (isinstance(x, Lookup) and isinstance(x.key, Input) and isinstance(x.table, Vocabulary)):
        return None
    [request] = (plan.requests[key] for key, fit in fitted.manifest.statistics.items() if fit is x.table)
    return x.table.counted / subject.schema.rows if len(request.inputs) == 1 and subject.schema.rows else None
