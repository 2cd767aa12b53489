"""The commands and their flags."""

import gc
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from etlcli.errors import EtlError

if TYPE_CHECKING:
    from etlcli.engine.settings import Settings
    from etlcli.workflow.graph import Graph

_Command = TypeVar("_Command", bound=Callable[..., Any])


class _Mistake(click.ClickException):
    exit_code = 2


class _Etl(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EtlError as error:
            raise _Mistake(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory ({error}); lower --workers or --batch-rows") from None


@click.group(cls=_Etl, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="etlcli", message="etl %(version)s")
def etl() -> None:
    """Turn interaction logs into what recommender trainers read, on CPUs or a GPU.

    \b
    etl generate -o data --preset criteo --rows 1M
    etl run data/_workflow.yaml data -o out
    etl schema out --slot-size-array
    """


def main() -> None:
    # Nothing here multiplies matrices, and OpenBLAS's threads spin while everything else loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job cleans up
    # Imports make objects that live to the end, and scanning them takes a fifth of a small run.
    gc.set_threshold(200_000)
    try:
        etl(prog_name="etl")
    finally:
        gc.freeze()


def _all_of(*decorators: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class _Count(click.ParamType):  # type: ignore[type-arg]
    name = "N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).upper()
        scale = {"K": 10**3, "M": 10**6, "B": 10**9}.get(text[-1:], 1)
        try:
            count = round(float(text[:-1] if scale > 1 else text) * scale)
        except (ValueError, OverflowError):
            count = 0
        return count if count > 0 else self.fail(f"{value!r} is not a count such as 5000, 250K or 8M", param, ctx)


def _counts(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    return (
        None if text is None else [_Count().convert(item.strip(), param, ctx) for item in text.strip("[]").split(",")]
    )


_PATH = click.Path(path_type=Path)
_workflow = click.argument("workflow", type=_PATH)
_fitted = click.argument("fitted", type=_PATH)
_inputs = _all_of(
    click.argument("inputs", metavar="INPUT...", nargs=-1, required=True),
    click.option("--input", "input_settings", metavar="KEY=VALUE", multiple=True, help="Override an input setting."),
)
_output = _all_of(
    click.option("-o", "--output", type=_PATH, required=True, help="The folder to write."),
    click.option("--overwrite", is_flag=True, help="Replace the folder, if etl wrote it."),
)
_workers = click.option("--workers", type=click.IntRange(1, 1024), help="Threads; by default one for each core.")
_how_to_run = _all_of(
    click.option("--device", type=click.Choice(["auto", "cpu", "gpu"]), default="auto", show_default=True),
    _workers,
    click.option("--batch-rows", type=_Count(), help="Rows that a worker holds at once; by default from their width."),
)


def _settings(how: dict[str, Any]) -> "Settings":
    from etlcli.cli.progress import ConsoleProgress
    from etlcli.engine.settings import Settings

    return Settings(**how, progress=ConsoleProgress())


def _graph(workflow: Path, input_settings: tuple[str, ...]) -> "Graph":
    from etlcli.workflow.document import Document
    from etlcli.workflow.graph import build_graph

    return build_graph(Document.read(workflow), input_settings)


@etl.command()
@_all_of(_workflow, _inputs, _output, _how_to_run)
def run(
    workflow: Path, inputs: tuple[str, ...], input_settings: tuple[str, ...], output: Path, overwrite: bool, **how: Any
) -> None:
    """Fit a workflow and transform the same rows.

    The fitted workflow is written to OUTPUT/_workflow.

    \b
    etl run workflow.yaml 'logs/day_*.parquet' -o train
    """
    from etlcli.cli.reports import summarised
    from etlcli.workflow import jobs

    graph = _graph(workflow, input_settings)
    summarised("Wrote", output, lambda: jobs.fit(graph, inputs, output, overwrite, _settings(how), and_transform=True))


@etl.command()
@_all_of(_workflow, _inputs, _output, _how_to_run)
def fit(
    workflow: Path, inputs: tuple[str, ...], input_settings: tuple[str, ...], output: Path, overwrite: bool, **how: Any
) -> None:
    """Learn a workflow's vocabularies and statistics.

    \b
    etl fit workflow.yaml train.tsv.gz -o fitted
    """
    from etlcli.cli.reports import summarised
    from etlcli.workflow import jobs

    graph = _graph(workflow, input_settings)
    summarised("Fitted", output, lambda: jobs.fit(graph, inputs, output, overwrite, _settings(how)))


@etl.command()
@_all_of(_fitted, _inputs, _output, _how_to_run)
def transform(
    fitted: Path, inputs: tuple[str, ...], input_settings: tuple[str, ...], output: Path, overwrite: bool, **how: Any
) -> None:
    """Apply a fitted workflow.

    FITTED is the output of `etl fit` or of `etl run`.

    \b
    etl transform fitted logs/day_23.parquet -o valid
    """
    from etlcli.cli.reports import summarised
    from etlcli.workflow import jobs
    from etlcli.workflow.fitted import load_fitted

    loaded = load_fitted(fitted, input_settings)
    summarised("Wrote", output, lambda: jobs.transform(loaded, inputs, output, overwrite, _settings(how)))


@etl.command()
@_fitted
@click.option("--json", "as_json", is_flag=True, help="Print the whole schema as JSON.")
@click.option("--slot-size-array", is_flag=True, help="Print only that array, as JSON.")
def schema(fitted: Path, as_json: bool, slot_size_array: bool) -> None:
    """Show the columns of a fitted workflow or an output folder.

    \b
    etl schema out --slot-size-array
    """
    from etlcli.cli.reports import print_schema
    from etlcli.workflow.fitted import load_schema

    if as_json and slot_size_array:
        raise click.UsageError("give --json or --slot-size-array, not both")
    loaded = load_schema(fitted)
    if as_json or slot_size_array:
        click.echo(loaded.to_json() if as_json else str(loaded.slot_size_array))
    else:
        print_schema(loaded)


@etl.command()
@_all_of(_workflow, _inputs)
def plan(workflow: Path, inputs: tuple[str, ...], input_settings: tuple[str, ...]) -> None:
    """Check a workflow against its input, and show what it would do.

    \b
    etl plan workflow.yaml logs/
    """
    from etlcli.cli.reports import print_plan
    from etlcli.workflow import jobs

    graph = _graph(workflow, input_settings)
    print_plan(graph, jobs.plan(graph, inputs))


@etl.command()
@_output
@click.option("--preset", type=click.Choice(["criteo", "movielens", "sessions"]), help="criteo, unless --slot-sizes.")
@click.option("--rows", type=_Count(), default="1M", show_default=True)
@click.option("--keys", type=click.Choice(["int", "string"]), default="int", show_default=True, help="The keys' type.")
@click.option("--slot-sizes", callback=_counts, metavar="N,...", help="The distinct keys of each key column.")
@click.option("--multi-hot", callback=_counts, metavar="N,...", help="Each slot's longest list; 1 for a plain column.")
@click.option("--dense", type=click.IntRange(0, 10_000), help="Numeric columns.  [default: 13]")
@click.option("--labels", type=click.IntRange(0, 1000), help="Label columns.  [default: 1]")
@click.option("--alpha", type=click.FloatRange(0, 10), default=1.1, show_default=True, help="Skew; 0 is uniform.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--files", type=click.IntRange(1), help="By default one for each million rows.")
@_workers
def generate(
    output: Path, overwrite: bool, rows: int, seed: int, files: int | None, workers: int | None, **shape: Any
) -> None:
    """Write synthetic Parquet data, and a workflow for it in OUTPUT/_workflow.yaml.

    \b
    etl generate -o data --preset criteo --keys string --rows 8M
    etl generate -o data --slot-sizes 1M,5000,12 --multi-hot 1,20,1 --dense 4
    """
    from etlcli.cli.progress import ConsoleProgress
    from etlcli.generate.shapes import choose_shape
    from etlcli.generate.writer import write_data

    write_data(choose_shape(**shape), rows, seed, files, output, overwrite, workers, ConsoleProgress())
    click.echo(f"Wrote {rows:,} rows to {output}, and their workflow to {output / '_workflow.yaml'}.", err=True)
