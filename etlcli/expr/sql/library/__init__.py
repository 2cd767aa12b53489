"""SQL's functions by name. Importing a family enters its functions."""

from etlcli.expr.sql.library import numbers, sequences, times
from etlcli.expr.sql.library.base import FUNCTIONS
from etlcli.expr.sql.library.sequences import like

__all__ = ["FUNCTIONS", "like", "numbers", "sequences", "times"]
