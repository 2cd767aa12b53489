"""The commands around a fit: inspect, init, split, decode and check."""

import json
import os
from typing import Any

import click

from etlcli.cli import flags
from etlcli.cli.terminal import tell

DRIFT_EXIT_CODE = 3
_SCHEMA_FILE = ".etl-workflow.schema.json"
"""Beside the workflow, and hidden, so that a folder of data may hold it."""

_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@flags.all_of(flags.plain_inputs, flags.read_as)
@click.option("--columns", callback=flags.names, multiple=True, metavar="SELECTOR,...", help="Only these.")
@_as_json
@click.option("--html", is_flag=True, help="Print one self-contained page, with plots.")
@click.option("--dimension", type=click.IntRange(1), default=64, show_default=True, help="Of float32 embeddings.")
@flags.how_to_run
def inspect(inputs: tuple[str, ...], as_json: bool, html: bool, dimension: int, **given: Any) -> None:
    """Describe each column, or a fitted workflow's vocabularies.

    For a fitted workflow it shows what each freq_threshold or max_size would keep. The output of `etl run` gets both.

    \b
    etl inspect clicks.csv
    etl inspect logs/ --columns 'user_*,price' --json
    etl inspect fitted --dimension 128 --html > vocabularies.html
    """
    from etlcli.cli import descriptions, page
    from etlcli.store import files
    from etlcli.tools import inspecting
    from etlcli.tools.vocabulary_sizes import vocabulary_sizes
    from etlcli.workflow.fitted import fitted_in, load_fitted

    if as_json and html:
        raise click.UsageError("give --json or --html, not both")
    data, home = dict[str, Any](), fitted_in(folder := files.checked(inputs[0])) if len(inputs) == 1 else None
    if home is None or home != folder:
        data |= inspecting.inspect(
            inputs, flags.options_in(given), given["columns"], flags.settings_in(given)
        ).as_data()
    if home is not None:
        data["vocabularies"] = vocabulary_sizes(load_fitted(home), dimension)
    if as_json or html:
        click.echo(json.dumps(data, indent=2) if as_json else page.as_html(", ".join(inputs), data))
    else:
        descriptions.print_inspection(data)


@click.command()
@flags.plain_inputs
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="The workflow file; by default it is printed.")
@click.option("--overwrite", is_flag=True, help="Replace that file, if it is a workflow.")
@click.option("--target", multiple=True, metavar="COLUMN", help="What the model predicts; by default a guess.")
@flags.how_to_run
def init(inputs: tuple[str, ...], output: str | None, overwrite: bool, target: tuple[str, ...], **given: Any) -> None:
    """Write a first workflow for some data.

    It reads all of the input, so for a large log give it one day's files.

    \b
    etl init clicks.csv --target clicked -o workflow.yaml
    etl init movies.dat --input names=movie_id,title,genres --input encoding=latin-1
    """
    from etlcli.store import files
    from etlcli.tools import inspecting, suggesting
    from etlcli.workflow.json_schemas import json_schemas

    if output is not None:
        suggesting.require_replaceable(output := files.checked(output), overwrite)
    inspection = inspecting.inspect(inputs, flags.options_in(given), (), flags.settings_in(given))
    text, notes = suggesting.suggest(inspection, target, output and f"./{_SCHEMA_FILE}")
    for note in notes:
        tell(note)
    if output is None:
        click.echo(text.encode(), nl=False)
        return
    files.make_folder(folder := os.path.dirname(output) or ".", parents=True)
    files.write_bytes(f"{folder}/{_SCHEMA_FILE}", json.dumps(json_schemas()["workflow.schema.json"]).encode())
    files.write_bytes(output, text.encode())
    tell(f"Wrote {output}. Read it, and then: etl run {output} {' '.join(inputs[:3])} -o out")


@click.command()
@flags.all_of(flags.plain_inputs, flags.read_as, flags.destination)
@click.option("--fraction", callback=flags.items, multiple=True, metavar="TRAIN,[VALID,]TEST", help="Shares of 1.")
@click.option("--at", callback=flags.items, multiple=True, metavar="[VALID,]TEST", help="The times where they start.")
@click.option(
    "--last", callback=flags.numbers, multiple=True, metavar="N[,M]", help="Each key's rows for valid and test."
)
@click.option("--by", callback=flags.names, multiple=True, metavar="COLUMN,...", help="Split each key's rows apart.")
@click.option("--order", metavar="COLUMN", help="Later rows are held out. Without it, --fraction draws at random.")
@click.option("--keep-together", metavar="COLUMN", help="Rows with one value go to one part, that of their last row.")
@click.option(
    "--min-count", callback=flags.counts_by_name, multiple=True, metavar="COLUMN=N,...", help="Drop rarer keys."
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@flags.how_to_run
def split(inputs: tuple[str, ...], **given: Any) -> None:
    """Split rows into OUTPUT/train, valid and test, before any fit.

    With one cut, there is no valid. Rows keep their order, which also breaks ties.

    \b
    etl split clicks.csv -o parts --fraction 0.8,0.1,0.1 --keep-together session
    etl split clicks.csv -o parts --at 2024-05-01,2024-06-01 --order time
    etl split ratings.csv -o parts --last 1 --by user --order time --min-count user=10,item=10
    """
    from etlcli.tools import splitting

    how, output = flags.taken(splitting.Split, given), flags.destination_in(given)
    counts = splitting.split(inputs, flags.options_in(given), how, output, flags.settings_in(given))
    for name, rows in counts.items():
        tell(f"Wrote {rows:,} rows: {output.path}/{name}")


@click.command()
@flags.all_of(flags.fitted, flags.plain_inputs, flags.destination)
@click.option("--column", "like", callback=flags.pairs, multiple=True, metavar="NAME=LIKE", help="Ids of another name.")
@flags.all_of(flags.layout, flags.how_to_run)
def decode(fitted: str, inputs: tuple[str, ...], like: dict[str, str], **given: Any) -> None:
    """Turn ids back into their values.

    Other columns are copied. The ids for padding, missing and out of vocabulary become missing values.

    \b
    etl decode fitted train -o readable
    etl decode fitted predictions.parquet --column top_items=item_id -o recommendations
    """
    from etlcli.tools import decoding
    from etlcli.workflow.fitted import load_fitted

    options, output = flags.options_in(given), flags.destination_in(given)
    settings, layout = flags.settings_in(given), flags.layout_in(given)
    schema = decoding.decode(load_fitted(fitted), inputs, like, options, output, settings, layout)
    tell(f"Wrote {schema.rows:,} rows: {output.path}")


def _limit(name: str, text: str) -> Any:
    return click.option(f"--max-{name}", name, callback=flags.limits, multiple=True, metavar="[COLUMN=]X", help=text)


@click.command()
@flags.all_of(flags.fitted, flags.plain_inputs)
@_limit("missing", "Change in the share of missing values.  [default: 0.05]")
@_limit("unknown", "Rise in the share of keys out of vocabulary.  [default: 0.05]")
@_limit("shift", "Distance between the distributions, from 0 to 1.  [default: 0.1]")
@click.option("--ignore", callback=flags.names, multiple=True, metavar="SELECTOR,...", help="Columns not to check.")
@_as_json
@flags.how_to_run
def check(fitted: str, inputs: tuple[str, ...], input_settings: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Hold new data against the fit, and exit with 3 if it has drifted.

    \b
    etl check fitted logs/today
    etl check fitted logs/today --max-unknown 0.02 --max-unknown 'user_id=0.3' --ignore session_id --json
    """
    from etlcli.cli.descriptions import print_check
    from etlcli.tools import checking
    from etlcli.workflow.fitted import load_fitted

    limits = checking.Limits({name: given[name] for name in checking.DEFAULT_LIMITS}, given["ignore"])
    report = checking.check(load_fitted(fitted, input_settings), inputs, limits, flags.settings_in(given))
    if as_json:
        click.echo(json.dumps(report.as_data(), indent=2))
    else:
        print_check(report)
    if report.drift:
        raise click.exceptions.Exit(DRIFT_EXIT_CODE)


COMMANDS = [inspect, init, split, decode, check]
