"""The commands that serve a workflow and keep it current."""

import re
from typing import Any

import click

from etlcli.cli import flags
from etlcli.cli.terminal import tell


def _model_name(ctx: click.Context, param: click.Parameter, text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", text):
        raise click.BadParameter("it takes letters, digits, _, . and -")
    return text


model_name = click.option("--name", callback=_model_name, default="etl", show_default=True, help="The model's.")


@click.command()
@flags.all_of(flags.fitted, flags.only, model_name)
@click.option("--host", default="127.0.0.1", show_default=True, help="It has no authentication, and no TLS.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8000, show_default=True)
@click.option("--workers", type=click.IntRange(1, 1024), default=1, show_default=True, help="Processes.")
@click.option("--max-request-size", callback=flags.size, default="8MiB", show_default=True, metavar="SIZE")
@click.option("--follow", metavar="kafka://HOST:PORT/TOPIC", help="Apply the deltas that `etl update` publishes.")
def serve(**given: Any) -> None:
    """Serve a fitted workflow over HTTP, as JSON rows and by the KServe v2 protocol.

    When FITTED is replaced, or a link to it is moved, the new workflow is swapped in.

    \b
    etl serve fitted --port 8000
    etl serve current --workers 4 --follow kafka://broker:9092/features
    """
    from etlcli.serving import server

    server.serve(server.Serving(**given))


@click.command()
@flags.all_of(flags.fitted, flags.inputs, flags.destination)
@click.option(
    "--refit", callback=flags.names, multiple=True, metavar="NODE,...", help="Fit these on the new rows alone."
)
@click.option("--publish", metavar="kafka://HOST:PORT/TOPIC", help="Send the delta to the servers that follow this.")
@flags.how_to_run
def update(fitted: str, inputs: tuple[str, ...], input_settings: tuple[str, ...], **given: Any) -> None:
    """Give new keys ids after the old ones, which never move.

    Other statistics stay as they are.

    \b
    etl update monday logs/tuesday -o tuesday
    etl update monday logs/tuesday -o tuesday --refit dense --publish kafka://broker:9092/features
    """
    from etlcli.cli.reports import print_growth
    from etlcli.serving import kafka
    from etlcli.workflow import updating
    from etlcli.workflow.fitted import load_fitted

    topic, earlier = given["publish"] and kafka.Topic.at(given["publish"]), load_fitted(fitted, input_settings)
    output, settings = flags.destination_in(given), flags.settings_in(given)
    growths = updating.update(earlier, inputs, given["tables"], given["refit"], output, settings)
    updated = load_fitted(output.path)
    print_growth(growths, earlier.manifest.output, updated.manifest.output)
    if topic:
        tell(f"Sent its delta of {kafka.publish(updated, topic):,} bytes to {topic.url}.")


COMMANDS = [serve, update]
