"""The commands around a fit: inspect, init, split, decode and check."""

import json
import os
from typing import Any

import click

from etlcli.cli import flags
from etlcli.cli.terminal import as_text, tell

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
@flags.all_of(flags.fitted, flags.some_inputs(required=False))
@_limit("missing", "Change in the share of missing values.  [default: 0.05]")
@_limit("unknown", "Rise in the share of keys out of vocabulary.  [default: 0.05]")
@_limit("shift", "Distance between the distributions, from 0 to 1.  [default: 0.1]")
@click.option("--ignore", callback=flags.names, multiple=True, metavar="SELECTOR,...", help="Columns not to check.")
@click.option(
    "--format", "reader", type=click.Choice(["hugectr", "hugectr-raw"]), help="Check for this reader instead."
)
@click.option("--slot-size-array", callback=flags.counts, metavar="N,...", help="With --format: the model's.")
@click.option("--nnz", callback=flags.counts, metavar="N,...", help="With --format: each slot's most keys a row.")
@click.option("--key-bytes", type=click.Choice(["4", "8"]), help="With --format: 8 if the model sets i64_input_key.")
@click.option("--labels", type=click.IntRange(0, 10**6), help="With --format: the model's label_dim.")
@click.option("--dense", type=click.IntRange(0, 10**6), help="With --format: its dense_dim.")
@_as_json
@flags.how_to_run
def check(fitted: str, inputs: tuple[str, ...], input_settings: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Hold new data against the fit, and exit with 3 if it has drifted.

    With --format, FITTED is a HugeCTR dataset from any tool, and the exit code is 3 if it breaks the reader's rules.

    \b
    etl check fitted logs/today
    etl check fitted logs/today --max-unknown 0.02 --max-unknown 'user_id=0.3' --ignore session_id --json
    etl check --format hugectr train/_file_list.txt --slot-size-array '[203931, 18598, 4]'
    """
    from etlcli.tools.hugectr_check.findings import Model

    model = flags.taken(Model, given)
    if given["reader"] and not inputs:
        return _check_for_hugectr(given["reader"], fitted, model, as_json)
    if given["reader"] or not inputs or any(value is not None for value in vars(model).values()):
        raise click.UsageError("give FITTED and INPUT, or else --format, one dataset and the model's settings")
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
    return None


def _check_for_hugectr(reader: str, path: str, model: Any, as_json: bool) -> None:
    from etlcli.tools.hugectr_check import parquet, raw

    rows, faults, least = (parquet.check_parquet if reader == "hugectr" else raw.check_raw)(path, model)
    if as_json:
        data = {"rows": rows, "faults": [fault._asdict() for fault in faults], "least_slot_size_array": least}
        click.echo(json.dumps(data, indent=2))
    else:
        for fault in faults:
            click.echo(as_text(str(fault)))
        click.echo(f"{len(faults) or 'No'} fault{'s' * (len(faults) != 1)} in {rows:,} rows.")
        if least:
            click.echo(f"The smallest slot_size_array that holds them: {least}")
    if faults:
        raise click.exceptions.Exit(DRIFT_EXIT_CODE)


COMMANDS = [inspect, init, split, decode, check]
