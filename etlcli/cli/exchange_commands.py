"""The commands that hand a fitted workflow to other programs, or take one from them."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from etlcli.cli import flags
from etlcli.cli.serving_commands import model_name
from etlcli.cli.terminal import tell
from etlcli.errors import EtlError, how_to_install

if TYPE_CHECKING:
    from etlcli.exports.base import Subject
    from etlcli.io.folders import Destination


@click.group()
def export() -> None:
    """Write what one trainer or server needs.

    FITTED is a fitted workflow or an output folder.

    \b
    etl export torchrec train -o tables
    etl export embeddings train --gpus 8 --gpu-memory 80GB -o plan
    """


def _dimension_or_auto(ctx: click.Context, param: click.Parameter, text: str) -> int | None:
    return None if text == "auto" else _DIMENSIONS(text, param, ctx)


_DIMENSIONS = click.IntRange(1, 65_536)
_subject = flags.all_of(
    flags.fitted,
    flags.folder,
    click.option("--data", type=flags.PATH, metavar="FOLDER", help="The training rows, if FITTED does not hold them."),
)
_dimension = click.option("--dimension", type=_DIMENSIONS, default=64, show_default=True, help="Of the embeddings.")
_dimensions = click.option(
    "--dimension",
    callback=_dimension_or_auto,
    default="64",
    show_default=True,
    metavar="N|auto",
    help="Of the embeddings; auto gives each table its own, from its rows.",
)
_collection = click.option("--collection", is_flag=True, help="For an embedding collection: tables with local ids.")
_gpus = click.option("--gpus", type=click.IntRange(1, 4096), default=1, show_default=True)


def _opened(given: dict[str, Any]) -> tuple["Subject", "Destination"]:
    from etlcli.cli.progress import ConsoleProgress
    from etlcli.exports.base import Subject
    from etlcli.io.folders import Destination

    subject = Subject.at(given.pop("fitted"), given.pop("data", None), ConsoleProgress())
    return subject, Destination(given.pop("path"), given.pop("overwrite"))


@export.command()
@flags.all_of(_subject, _collection, _dimensions)
@click.option("--eval-data", type=flags.PATH, metavar="FOLDER", help="The rows to evaluate on.")
def hugectr(**given: Any) -> None:
    """HugeCTR's solver, reader and input settings.

    \b
    etl export hugectr train --eval-data valid -o settings
    """
    from etlcli.exports.hugectr import export_hugectr

    subject, output = _opened(given)
    sizes = export_hugectr(subject, output, **given)["slot_size_array"]
    tell(f"Wrote {output.path}/hugectr.json, which etl_hugectr.py there loads. slot_size_array: {sizes}")


@export.command()
@flags.all_of(_subject, _dimensions)
def torchrec(**given: Any) -> None:
    """TorchRec's table configs and pooling factors.

    \b
    etl export torchrec train --dimension 128 -o tables
    """
    from etlcli.exports.torchrec import export_torchrec

    subject, output = _opened(given)
    export_torchrec(subject, output, **given)
    tell(f"Wrote {output.path}/torchrec.json, which etl_torchrec.py there loads.")


@export.command()
@_subject
def keras(**given: Any) -> None:
    """Keras lookups with the same ids, and their frequencies.

    \b
    etl export keras train -o lookups
    """
    from etlcli.exports.keras import export_keras

    subject, output = _opened(given)
    export_keras(subject, output)
    tell(f"Wrote {output.path}/keras.json, which etl_keras.py there loads.")


@export.command()
@flags.all_of(_subject, _dimensions, _gpus)
@click.option("--gpu-memory", callback=flags.size, default="80GB", show_default=True, metavar="SIZE", help="Of each.")
@click.option(
    "--optimizer",
    type=click.Choice(["sgd", "adagrad", "rowwise-adagrad", "adam"]),
    default="adagrad",
    show_default=True,
)
@click.option(
    "--reserve",
    callback=flags.share,
    default="0.2",
    show_default=True,
    metavar="SHARE",
    help="Of each GPU's memory, for all but the embeddings.",
)
def embeddings(**given: Any) -> None:
    """Each table's size, and settings for TFDE and SOK.

    \b
    etl export embeddings fitted --gpus 8 --gpu-memory 80GB --dimension 128 --optimizer adam -o plan
    """
    from etlcli.cli.reports import print_embedding_plan
    from etlcli.exports.embeddings import Hardware, export_embeddings

    print_embedding_plan(export_embeddings(*_opened(given), flags.taken(Hardware, given), **given))


@export.command()
@flags.all_of(_subject, _dimension)
@click.option(
    "--gpu-memory", callback=flags.size, metavar="SIZE", help="What the table may take; by default all it needs."
)
def hkv(**given: Any) -> None:
    """HierarchicalKV's capacity, keys and scores.

    \b
    etl export hkv fitted --dimension 128 --gpu-memory 40GB -o table
    """
    from etlcli.exports.hkv import export_hkv

    subject, output = _opened(given)
    settings = export_hkv(subject, output, **given)
    tell(
        f"Wrote {settings['keys']:,} keys to {output.path}, for a capacity of {settings['options']['max_capacity']:,}."
    )


@export.command()
@flags.all_of(_subject, _dimension, _collection, _gpus)
@click.option("--hit-rate", callback=flags.share, default="0.9", show_default=True, metavar="SHARE", help="Of lookups.")
@click.option("--cache", type=click.Choice(["dynamic", "uvm"]), default="dynamic", show_default=True)
@click.option("--model", default="model", show_default=True, help="Its name in the configuration.")
@click.option("--sparse-file", "sparse_files", multiple=True, metavar="PATH", help="Each table's trained vectors.")
def hps(**given: Any) -> None:
    """HPS's configuration, cache share and hot keys.

    \b
    etl export hps train --hit-rate 0.95 --sparse-file /models/dlrm0_sparse_2000.model -o serving
    """
    from etlcli.exports.hps import Wishes, export_hps

    plan = export_hps(*_opened(given), Wishes(**given))
    click.echo(
        f"A cache of {plan['gpucacheper']:g} of the keys ({plan['cache_bytes'] / 1e6:,.1f} MB) should hit "
        f"{plan['hit_rate']:.1%} of lookups. With the hot keys pinned, it should hit {plan['hot_key_hit_rate']:.1%}."
    )


@export.command()
@flags.all_of(flags.fitted, flags.folder, flags.only, model_name)
@click.option(
    "--model", type=flags.PATH, metavar="FOLDER", help="A Triton model, to follow the workflow in an ensemble."
)
@click.option("--max-batch-size", type=click.IntRange(1, 2**20), default=4096, show_default=True, help="In rows.")
def triton(**given: Any) -> None:
    """A model repository for Triton.

    \b
    etl export triton fitted -o repository
    etl export triton fitted --model models/dlrm -o repository
    """
    from etlcli.exports.triton import export_triton

    subject, output = _opened(given)
    tell(f"Wrote the models {' and '.join(export_triton(subject, output, **given))} to {output.path}.")


@export.command()
@flags.all_of(flags.fitted, flags.folder, flags.only)
@click.option("--model", type=flags.PATH, metavar="FILE", help="A trained ONNX model, to put the graph in front of.")
@click.option("--split", is_flag=True, help="Cut it after the lookups, so that TensorRT takes the rest.")
def onnx(**given: Any) -> None:
    """The workflow as an ONNX graph.

    \b
    etl export onnx fitted -o graph
    etl export onnx fitted --model dlrm.onnx --split -o graphs
    """
    if find_spec("onnx") is None:
        raise EtlError(f"this needs the onnx extra: {how_to_install('onnx')}")
    from etlcli.exports.onnx.export import export_onnx

    subject, output = _opened(given)
    tell(f"Wrote {' and '.join(export_onnx(subject, output, **given))} to {output.path}.")


@click.group("import")
def import_() -> None:
    """Take over what another tool has fitted.

    \b
    etl import nvtabular saved_workflow -o fitted
    """


@import_.command()
@click.argument("folder", type=flags.PATH)
@flags.all_of(flags.some_inputs(required=False), flags.folder)
@click.option("--workflow", type=flags.PATH, metavar="FILE", help="The same graph for etl. Its other ops are fitted.")
@flags.how_to_run
def nvtabular(folder: str, inputs: tuple[str, ...], workflow: str | None, **given: Any) -> None:
    """Take over a saved workflow's vocabularies, with their ids.

    Trained embeddings stay valid. The workflow's pickle is never opened.

    \b
    etl import nvtabular saved_workflow -o fitted
    etl import nvtabular saved_workflow train/ --workflow workflow.yaml -o fitted
    """
    from etlcli.io.folders import Destination
    from etlcli.tools.importing import import_nvtabular

    graph = None if workflow is None else flags.graph_of(workflow, given["input_settings"])
    output, settings = Destination(given["path"], given["overwrite"]), flags.settings_in(given)
    schema = import_nvtabular(folder, graph, given["input_settings"], inputs, output, settings).schema
    tell(f"Wrote {output.path}. slot_size_array: {schema.slot_size_array}")


COMMANDS = [export, import_]
