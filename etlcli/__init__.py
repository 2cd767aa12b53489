"""ETL and feature engineering for recommender systems."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etlcli import ops
    from etlcli.api.workflow import Workflow
    from etlcli.errors import EtlError
    from etlcli.ops.chain import ColumnSelector

__version__ = "0.1.0"
__all__ = ["ColumnSelector", "EtlError", "Workflow", "ops"]

_HOMES = {"ColumnSelector": "etlcli.ops.chain", "EtlError": "etlcli.errors", "Workflow": "etlcli.api.workflow"}


def __getattr__(name: str) -> Any:
    """Imports late, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'etlcli' has no attribute '{name}'")
    return import_module("etlcli.ops") if name == "ops" else getattr(import_module(_HOMES[name]), name)
