from fractions import Fraction

import numpy as np
import pyarrow as pa

from etlcli.expr.nodes import Expr, call
from etlcli.fields import Field
from etlcli.ops.base import FittedOp, parameter
from etlcli.stats.quantiles import Quantiles, QuantilesFit


class Winsorize(FittedOp[QuantilesFit]):
    """Hold values within two quantiles of the fit."""

    percent: int = parameter("The share of values to pull in at each end.", 1)

    def output_field(self, field: Field) -> Field:
        return field.require_numeric().with_element(pa.float64())

    def statistic(self, field: Field) -> Quantiles:
        return Quantiles(np.dtype("float64"), (Fraction(self.percent, 100), Fraction(100 - self.percent, 100)))

    def expression(self, x: Expr, field: Field, fit: QuantilesFit) -> Expr:
        low, high = fit.values
        return call("minimum", call("maximum", x.cast("float64"), low), high)
