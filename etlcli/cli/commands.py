"""The commands and their flags."""

import gc
import os
import signal
import sys
from typing import Any

import click

from etlcli import __version__
from etlcli.cli import data_commands, exchange_commands, flags, serving_commands
from etlcli.cli.terminal import as_text, tell
from etlcli.errors import EtlError


class _Mistake(click.ClickException):
    exit_code = 2


class _Etl(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EtlError as error:
            raise _Mistake(as_text(str(error))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory ({error}); set --memory-limit or --gpu-memory-limit") from None


@click.group(cls=_Etl, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="etl %(version)s")
def etl() -> None:
    """Turn interaction logs into what recommender trainers read, on CPUs or a GPU.

    \b
    etl init clicks.csv -o workflow.yaml
    etl run workflow.yaml clicks.csv -o out
    etl schema out --slot-size-array
    """


def main() -> None:
    # Nothing here multiplies matrices, and OpenBLAS's threads spin while everything else loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job cleans up
    # Imports make objects that live to the end, and scanning them takes a fifth of a small run.
    gc.set_threshold(200_000)
    try:
        etl(prog_name="etl")
    finally:
        gc.freeze()


@etl.command()
@flags.all_of(flags.workflow, flags.inputs, flags.destination, flags.only, flags.layout, flags.how_to_run)
def run(workflow: str, inputs: tuple[str, ...], input_settings: tuple[str, ...], **given: Any) -> None:
    """Fit a workflow and transform the same rows.

    The fitted workflow is written to OUTPUT/_workflow.

    \b
    etl run workflow.yaml 'logs/day_*.parquet' -o train --shuffle --files 8
    """
    from etlcli.cli.reports import summarised
    from etlcli.workflow import jobs

    graph, output = flags.graph_of(workflow, input_settings).restricted_to(given["only"]), flags.destination_in(given)
    settings, layout = flags.settings_in(given), flags.layout_in(given)
    summarised("Wrote", output.path, lambda: jobs.fit(graph, inputs, given["tables"], output, settings, layout))


@etl.command()
@flags.all_of(flags.workflow, flags.inputs, flags.destination, flags.how_to_run)
def fit(workflow: str, inputs: tuple[str, ...], input_settings: tuple[str, ...], **given: Any) -> None:
    """Learn a workflow's vocabularies and statistics.

    \b
    etl fit workflow.yaml train.tsv.gz -o fitted --memory-limit 4GB
    """
    from etlcli.cli.reports import summarised
    from etlcli.workflow import jobs

    graph, output = flags.graph_of(workflow, input_settings), flags.destination_in(given)
    summarised(
        "Fitted", output.path, lambda: jobs.fit(graph, inputs, given["tables"], output, flags.settings_in(given))
    )


@etl.command()
@flags.all_of(flags.fitted, flags.inputs, flags.destination, flags.only)
@click.option("--as", "role", type=click.Choice(["train", "eval", "serve"]), help="The rows' role, where it matters.")
@click.option("--history", metavar="INPUT", multiple=True, help="Past rows for windows to see. They are not written.")
@flags.all_of(flags.layout, flags.how_to_run)
def transform(fitted: str, inputs: tuple[str, ...], input_settings: tuple[str, ...], **given: Any) -> None:
    """Apply a fitted workflow.

    FITTED is the output of `etl fit` or of `etl run`.

    \b
    etl transform fitted s3://logs/day_23 -o s3://features/valid --as eval
    etl transform fitted movies.csv -o catalogue --only movie,genres
    """
    from etlcli.cli.reports import summarised
    from etlcli.workflow import jobs
    from etlcli.workflow.applying import Choices
    from etlcli.workflow.fitted import load_fitted

    loaded, output = load_fitted(fitted, input_settings), flags.destination_in(given)
    choices = Choices(given["role"], given["only"], given["history"], given["tables"])
    settings, layout = flags.settings_in(given), flags.layout_in(given)
    summarised("Wrote", output.path, lambda: jobs.transform(loaded, inputs, choices, output, settings, layout))


@etl.command()
@flags.fitted
@click.option("--json", "as_json", is_flag=True, help="Print the whole schema as JSON.")
@click.option("--slot-size-array", is_flag=True, help="Print only that array, as JSON.")
def schema(fitted: str, as_json: bool, slot_size_array: bool) -> None:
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
@flags.all_of(flags.workflow, flags.inputs, flags.only)
@click.option("--draw", type=click.Choice(["svg", "dot", "mermaid"]), help="Print a drawing of the graph instead.")
def plan(
    workflow: str, inputs: tuple[str, ...], input_settings: tuple[str, ...], draw: str | None, **given: Any
) -> None:
    """Check a workflow against its input, and show what it would do.

    \b
    etl plan workflow.yaml logs/
    etl plan workflow.yaml logs/ --draw svg > graph.svg
    """
    from etlcli.cli.reports import print_plan
    from etlcli.workflow import drawing, jobs

    graph = flags.graph_of(workflow, input_settings).restricted_to(given["only"])
    fitting, serving = jobs.plan(graph, inputs, given["tables"])
    if draw:
        click.echo(getattr(drawing, draw)(drawing.boxes(graph, fitting)))
    else:
        print_plan(graph, fitting, serving)


@etl.command()
@flags.destination
@click.option("--preset", type=click.Choice(["criteo", "movielens", "sessions"]), help="criteo, unless --slot-sizes.")
@click.option("--rows", type=flags.Count(), default="1M", show_default=True)
@click.option(
    "--valid-rows", callback=flags.count_or_none, metavar="N", help="Write OUTPUT/train, and these to OUTPUT/valid."
)
@flags.output_format
@click.option("--keys", type=click.Choice(["int", "string"]), default="int", show_default=True, help="The keys' type.")
@click.option("--slot-sizes", callback=flags.counts, metavar="N,...", help="The distinct keys of each key column.")
@click.option(
    "--multi-hot", callback=flags.counts, metavar="N,...", help="Each slot's longest list; 1 for a plain column."
)
@click.option("--dense", type=click.IntRange(0, 10_000), help="Numeric columns.  [default: 13]")
@click.option("--labels", type=click.IntRange(0, 1000), help="Label columns.  [default: 1]")
@click.option("--alpha", type=click.FloatRange(0, 10), default=1.1, show_default=True, help="Skew; 0 is uniform.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--files", type=click.IntRange(1), help="By default one for each million rows.")
@flags.workers
def generate(**given: Any) -> None:
    """Write synthetic data.

    Parquet has raw keys, and a workflow for them in OUTPUT/_workflow.yaml. The other formats are ready for a trainer,
    with ids below the slot sizes, and by default a quarter as many rows in OUTPUT/valid as in OUTPUT/train.

    \b
    etl generate -o data --preset criteo --keys string --rows 8M
    etl generate -o data --slot-sizes 1M,5000,12 --multi-hot 1,20,1 --dense 4 --format hugectr
    """
    from etlcli.cli.progress import ConsoleProgress
    from etlcli.generate.shapes import choose_shape
    from etlcli.generate.writer import Generation

    output, generation = flags.destination_in(given), flags.taken(Generation, given)
    for folder, rows in generation.write(choose_shape(**given), output, ConsoleProgress()).items():
        tell(f"Wrote {rows:,} rows: {folder}")
    if generation.format == "parquet":
        tell(f"Their workflow is {output.path}/_workflow.yaml.")


@etl.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that makes a shell complete commands, flags and paths.

    \b
    etl completion bash >> ~/.bashrc
    etl completion fish > ~/.config/fish/completions/etl.fish
    """
    from click.shell_completion import shell_complete

    shell_complete(etl, {}, "etl", "_ETL_COMPLETE", f"{shell}_source")


for _command in [*data_commands.COMMANDS, *exchange_commands.COMMANDS, *serving_commands.COMMANDS]:
    etl.add_command(_command)
