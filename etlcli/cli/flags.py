"""The arguments and flags that commands share, and the objects that they become."""

import re
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from etlcli.engine.settings import Settings
    from etlcli.io.folders import Destination
    from etlcli.io.options import InputOptions
    from etlcli.io.output import OutputOptions
    from etlcli.workflow.graph import Graph


MAX_FILES = 100_000


def all_of[Command: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Count(click.ParamType):  # type: ignore[type-arg]
    name = "N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).upper()
        scale = {"K": 10**3, "M": 10**6, "B": 10**9}.get(text[-1:], 1)
        try:
            count = round(float(text[:-1] if scale > 1 else text) * scale)
        except (ValueError, OverflowError):
            count = 0
        return count if count > 0 else self.fail(f"{value!r} is not a count such as 5000, 250K or 8M", param, ctx)


def count_or_none(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    return None if text is None else 0 if text == "0" else Count().convert(text, param, ctx)


def counts(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else [Count().convert(item.strip(), param, ctx) for item in text.strip("[]").split(",")]


def size(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    from dask.utils import parse_bytes

    try:
        if (count := parse_bytes(text)) > 0:
            return count
    except (ValueError, OverflowError):
        pass
    raise click.BadParameter(f"{text!r} is not a size such as 800MB or 2GiB")


def share(ctx: click.Context, param: click.Parameter, text: str) -> float:
    if not 0 <= (value := click.FLOAT(text, param, ctx)) <= 1:  # click's own range lets NaN through.
        raise click.BadParameter("it takes a number from 0 to 1")
    return value


def _files(ctx: click.Context, param: click.Parameter, text: str | None) -> int | str | None:
    return (
        text
        if text in (None, "per-input")
        else click.IntRange(1, MAX_FILES).convert(Count().convert(text, param, ctx), param, ctx)
    )


def names(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for text in texts for name in text.split(",")))


def items(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


def numbers(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    return [click.IntRange(0, 2**31)(item, param, ctx) for item in items(ctx, param, texts)]


def pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    found = [item.rpartition("=") for item in items(ctx, param, texts)]
    if not all(name and value for name, _, value in found):
        raise click.BadParameter(f"it takes {param.metavar}")
    return {name: value for name, _, value in found}


def counts_by_name(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    return {name: Count().convert(text, param, ctx) for name, text in pairs(ctx, param, texts).items()}


def limits(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[tuple[str, float]]:
    """Each with its selector. Those for all columns come first, so that the others win."""
    found = sorted((item.rpartition("=") for item in items(ctx, param, texts)), key=lambda parts: bool(parts[0]))
    return [(name or "*", share(ctx, param, text)) for name, _, text in found]


def _settings_like(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from etlcli.io.options import InputOptions

    return [f"{name}=" for name in InputOptions.model_fields if name.startswith(typed)]


def _gpus(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"all|\d+(,\d+)*", text):
        raise click.BadParameter(f"{text!r} is not `all` or a list such as 0,1")
    return text


def _tables(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    tables: dict[str, list[str]] = {}
    for name, _, path in (text.partition("=") for text in texts):
        if not name or not path:
            raise click.BadParameter("it takes NAME=PATH")
        tables.setdefault(name, []).append(path)
    return tables


PATH = click.Path(readable=False)
"""So that shells complete it. It may also be a glob or a URL."""

workflow = click.argument("workflow", type=PATH)
fitted = click.argument("fitted", type=PATH)


def some_inputs[Command: Callable[..., Any]](required: bool) -> Callable[[Command], Command]:
    return all_of(
        click.argument(
            "inputs", type=PATH, metavar="INPUT..." if required else "[INPUT...]", nargs=-1, required=required
        ),
        click.option(
            "--input",
            "input_settings",
            metavar="KEY=VALUE",
            multiple=True,
            shell_complete=_settings_like,
            help="Override an input setting.",
        ),
    )


plain_inputs: Callable[[Any], Any] = some_inputs(required=True)
read_as = click.option("--workflow", type=PATH, metavar="FILE", help="Read the input as this workflow does.")
inputs = all_of(
    plain_inputs,
    click.option("--table", "tables", callback=_tables, metavar="NAME=PATH", multiple=True, help="Another side table."),
)
only = click.option("--only", callback=names, multiple=True, metavar="NODE,...", help="Compute just these nodes.")
folder: Callable[[Any], Any] = all_of(
    click.option("-o", "--output", "path", type=PATH, metavar="FOLDER", required=True, help="A path or URL to write."),
    click.option("--overwrite", is_flag=True, help="Replace the folder, if etl wrote it."),
)
destination = all_of(
    folder,
    click.option("--resume", is_flag=True, help="Continue a run that was stopped, if there is one."),
)
output_format = click.option(
    "--format",
    type=click.Choice(["parquet", "merlin", "hugectr", "hugectr-raw", "npy", "tfrecord"]),
    default="parquet",
    show_default=True,
)
layout = all_of(
    output_format,
    click.option("--shuffle", is_flag=True, help="Shuffle all rows."),
    click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Of the shuffle."),
    click.option("--files", callback=_files, metavar="N|per-input", help="N even files, or one for each input file."),
    click.option(
        "--partition-by", callback=names, multiple=True, metavar="COLUMN,...", help="Write key=value folders."
    ),
    click.option("--row-group-rows", type=Count(), help="Rows in each row group."),
    click.option("--codec", type=click.Choice(["none", "snappy", "zstd", "gzip", "lz4"]), help="For all columns."),
)
workers = click.option("--workers", type=click.IntRange(1, 1024), help="Threads; by default one for each core.")
how_to_run = all_of(
    click.option("--device", type=click.Choice(["auto", "cpu", "gpu"]), default="auto", show_default=True),
    workers,
    click.option("--batch-rows", type=Count(), help="Rows that a worker holds at once; by default from their width."),
    click.option(
        "--memory-limit", callback=size, metavar="SIZE", help="For each whole process; by default what is free."
    ),
    click.option("--gpu-memory-limit", callback=size, metavar="SIZE", help="The same for the GPU's memory."),
    click.option(
        "--spill-dir", type=PATH, metavar="FOLDER", help="For what memory cannot hold; by default beside the output."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option("--gpus", callback=_gpus, metavar="all|0,1", help="Start a worker on each of these GPUs."),
    click.option("--profile", is_flag=True, help="Show where the time and memory went."),
)


def taken(cls: Any, given: dict[str, Any], **others: Any) -> Any:
    """Make a dataclass from the flags of its fields' names, which leave `given`."""
    return cls(**{field.name: given.pop(field.name) for field in fields(cls) if field.name not in others}, **others)


def destination_in(given: dict[str, Any]) -> "Destination":
    from etlcli.io.folders import Destination

    return taken(Destination, given)


def graph_of(workflow: str, input_settings: tuple[str, ...]) -> "Graph":
    from etlcli.workflow.document import Document
    from etlcli.workflow.graph import build_graph

    return build_graph(Document.read(workflow), input_settings)


def options_in(given: dict[str, Any]) -> "InputOptions":
    from etlcli.workflow.graph import input_options

    return input_options(given.get("workflow"), given["input_settings"])


def layout_in(given: dict[str, Any]) -> "OutputOptions":
    from etlcli.io.output import OutputOptions

    return taken(OutputOptions, given)


def settings_in(given: dict[str, Any]) -> "Settings":
    from etlcli.cli.progress import ConsoleProgress
    from etlcli.engine.settings import Settings

    return taken(Settings, given, progress=ConsoleProgress())
