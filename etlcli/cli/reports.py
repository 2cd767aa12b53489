"""What the commands print."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from etlcli import dtypes
from etlcli.cli.terminal import as_text, print_table, tell
from etlcli.expr.analysis import input_names
from etlcli.fields import Tag
from etlcli.io.schema import HEADINGS, OutputSchema
from etlcli.workflow.drawing import shortened
from etlcli.workflow.graph import INPUT, Graph
from etlcli.workflow.jobs import Result
from etlcli.workflow.plan import Plan
from etlcli.workflow.updating import Growth


def summarised(verb: str, output: str, job: Callable[[], Result]) -> None:
    start = time.monotonic()
    result = job()
    schema, seconds = result.schema, time.monotonic() - start
    where = f" on the {result.device.upper()}" if result.device else ""
    click.echo(f"{verb} {schema.rows:,} rows in {seconds:.1f} s{where}: {output}", err=True)
    click.echo(f"slot_size_array: {schema.slot_size_array}", err=True)
    for column in schema.columns:
        if Tag.CATEGORICAL in column.tags and Tag.TARGET not in column.tags and column.name not in schema.slots:
            message = "is tagged categorical but is not a slot: no op has bounded its ids."
            click.echo(as_text(f'"{column.name}" {message}'), err=True)


def print_schema(schema: OutputSchema) -> None:
    print_table(f"Workflow {schema.workflow_id}, {schema.rows:,} rows", HEADINGS, schema.as_rows())
    click.echo(f"slot_size_array: {schema.slot_size_array}")


def print_embedding_plan(plan: Mapping[str, Any]) -> None:
    def size(count: int) -> str:
        return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:,.2f} MB"

    rows = [(", ".join(x["columns"]), f"{x['rows']:,}", str(x["dimension"]), size(x["bytes"])) for x in plan["tables"]]
    print_table(
        f"Embedding tables, with the state of {plan['optimizer']}", ["columns", "rows", "dimension", "size"], rows
    )
    lines = [
        f"They take {size(plan['bytes'])}, and {size(plan['bytes_per_gpu'])} of the {size(plan['room_per_gpu'])} "
        f"that a GPU has for them: they {'fit' if plan['fits'] else 'do not fit'}."
    ]
    if not plan["fits"] and plan["gpus_needed"]:
        lines.append(f"They would fit on {plan['gpus_needed']} GPUs.")
    if smaller := plan["smaller"]:
        kept = f"which keeps {smaller['traffic']:.1%} of the traffic"
        lines.append(f"They would fit with freq_threshold: {smaller['freq_threshold']}, {kept}.")
    if not plan["tfde"]["fits"]:
        lines.append(f"The settings for TFDE{'' if plan['fits'] else ' and SOK'} put some of them in host memory.")
    click.echo("\n".join(lines))


def print_growth(growths: Sequence[Growth], before: OutputSchema, after: OutputSchema) -> None:
    rows = [
        (", ".join(x.columns), *(f"{n:,}" for n in (x.before, x.after - x.before, x.after, x.size))) for x in growths
    ]
    title = f"Workflow {after.workflow_id}, after {after.rows - before.rows:,} more rows"
    print_table(title, ["columns", "ids before", "new", "ids now", "slot size"], rows)
    click.echo(f"slot_size_array: {after.slot_size_array}")
    for growth in (growth for growth in growths if growth.is_full):
        count = f" The new rows had {growth.left_out:,} of them." if growth.before == growth.after else ""
        tell(f"{', '.join(growth.columns)} is full, so further keys are out of vocabulary.{count}")
    if after.slot_size_array[:-1] != before.slot_size_array[:-1]:
        tell(
            "Slots have grown, which shifts HugeCTR's offsets for the later ones. Categorify's capacity prevents that."
        )


def print_plan(graph: Graph, plan: Plan, serving: Plan) -> None:
    nodes = [
        (
            name,
            ", ".join(node.spec.sources),
            " > ".join(type(op).__name__ for op in node.ops),
            shortened([field.name for field, _ in plan.nodes[name]]),
        )
        for name, node in graph.nodes.items()
    ]
    print_table("Graph", ["node", "from", "ops", "columns"], nodes)
    passes = [
        (f"fit {number}", str(len(requests)), shortened(input_names(x for r in requests.values() for x in r.inputs)))
        for number, requests in enumerate(plan.passes(), 1)
    ]
    print_table(
        "Passes", ["pass", "statistics", "reads"], [*passes, ("transform", "", shortened(input_names(plan.roots)))]
    )
    outputs = [(field.name, dtypes.name_of(field.type), ", ".join(field.tags)) for field, _ in plan.outputs]
    print_table("Output schema", ["column", "type", "tags"], outputs)
    needed = set(serving.request_columns())
    request = [(field.name, dtypes.name_of(field.type)) for field, _ in plan.nodes[INPUT] if field.name in needed]
    print_table("Request schema: the input without what feeds only targets", ["column", "type"], request)
