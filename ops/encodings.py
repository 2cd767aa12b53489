"""Ops that replace a key with a number learnt about it."""

from typing import Annotated, Any, Self

import pyarrow as pa
import pydantic
from pydantic import model_validator

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.functions import aggregates, basic, windows
from etlcli.expr.nodes import Across, Coalesce, Expr, Grouping, Hash, Lookup, Probe, Unfitted, apply, call
from etlcli.expr.values import Value, by_element
from etlcli.fields import Field, Tag
from etlcli.ops.base import Context, Example, Feature, Group, Op, parameter, pending
from etlcli.ops.continuous import FloatType
from etlcli.ops.hashing import modulo
from etlcli.ops.keys import as_one_key, exact, fetched, key_columns, position_in, require_hashable
from etlcli.ops.settings import Names, Seed, listed, setting_for
from etlcli.ops.summary import Summary, measure_field
from etlcli.ops.windows import in_time_order, time_values
from etlcli.stats.counts import Counts
from etlcli.stats.moments import Moments

__all__ = ["CountEncode", "TargetEncoding"]


class TargetEncoding(Op):
    """For each column or group, the smoothed mean of a target among the rows of its key, as `TE_<keys>_<target>`.

    The value is (sum + p_smooth * mean) / (count + p_smooth), where the mean is that of all rows. Train rows leave out
    their own fold, or all but earlier times; other rows use the whole fit, and need no target. Missing targets are not
    counted, missing is a key as any other, and an unseen key gets the mean. It emits only the new columns.
    """

    target: Names = parameter("One or more columns of numbers.")
    target_mean: float | dict[str, float] | None = parameter("Use this as the mean: one, or one for each target.", None)
    kfold: Annotated[int, pydantic.Field(ge=1, le=100)] | None = parameter(
        "The folds; 3 by default. With 1, a train row's value holds its own label.", None
    )
    fold_seed: Seed | None = parameter(
        "A row's fold is a hash of this and its position in the input of the fit; with null, the position mod kfold.",
        42,
    )
    p_smooth: Annotated[float, pydantic.Field(ge=0)] = parameter("The weight of the mean, in rows.", 20.0)
    out_col: Names | None = parameter("Other names for the results: by group, and then by target.", None)
    out_dtype: FloatType = parameter("The type written.", "float32")
    name_sep: str = parameter("Joins a group's column names.", "_")
    drop_folds: bool = parameter("With false, also emit each row's fold as the uint8 column `__fold__`.", True)
    fold_by: Names | None = parameter("Rows that agree in these columns share a fold, as a session's should.", None)
    time: str | None = parameter(
        "In place of folds, encode a train row from strictly earlier times of this column.", None
    )

    example = Example(
        "target: y, kfold: 2, fold_seed: null, p_smooth: 2",
        {"k": ["a", "a", "b", "b"], "y": [1, 1, 0, 0]},
        {"TE_k_y": [0.6667, 0.6667, 0.3333, 0.3333]},
        "[k]",
    )

    @model_validator(mode="after")
    def _check_folds(self) -> Self:
        if self.time and (self.kfold or self.fold_by or not self.drop_folds):
            raise ValueError("has a time, which excludes kfold, fold_by and drop_folds")
        return self

    @property
    def tells_train_from_eval(self) -> bool:
        return super().tells_train_from_eval or self.kfold != 1

    @property
    def _folds(self) -> int:
        return 1 if self.time else self.kfold or 3

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        targets = {name: context.column(name) for name in listed(self.target)}
        for field, x in targets.values():
            context.use_as_target(Feature(field.require_single().require_numeric(), x))
        values = {name: x.cast("float64") for name, (_, x) in targets.items()}
        priors = {name: self._prior(target, context) for name, target in targets.items()}
        fold, results = self._fold(context), []
        for group in map(key_columns, groups):
            if both := [field.name for field, _ in group if field.name in targets]:
                raise EtlError(f'cannot encode the target "{both[0]}" by itself; leave it out of the node\'s columns')
            results += self._encoded(group, values, priors, fold, context)
        if self.out_col is not None:
            if len(names := listed(self.out_col)) != len(results):
                raise EtlError(f"emits {len(results)} columns, but out_col has {len(names)} names")
            results = [Feature(field.renamed(name), x) for name, (field, x) in zip(names, results, strict=True)]
        results += [] if self.drop_folds else [Feature(Field("__fold__", pa.uint8(), False), fold)]
        return [[result] for result in results]

    def _prior(self, target: Feature, context: Context) -> float | Unfitted:
        if self.target_mean is not None:
            return setting_for("target_mean", self.target_mean, target.field.name)
        fit = context.learn(f"mean of {target.field.name}", Moments(), [target])
        return fit if isinstance(fit, Unfitted) else fit.mean

    def _fold(self, context: Context) -> Expr:
        if self.fold_by is None:
            numbers = context.position()
        else:
            members = [context.column(name) for name in listed(self.fold_by)]
            for field, _ in members:
                require_hashable(field.require_single())
            numbers = apply(basic.hash_of_hashes, *(Coalesce(Hash(x), 0) for _, x in members))
        return modulo(numbers if self.fold_seed is None else apply(basic.mixed, numbers, self.fold_seed), self._folds)

    def _encoded(
        self, keys: Group, values: dict[str, Expr], priors: dict[str, float | Unfitted], fold: Expr, context: Context
    ) -> list[Feature]:
        name, folds = self.name_sep.join(field.name for field, _ in keys), self._folds
        summary = Summary(context, name, context.rows, keys, whole_groups=False)
        sums = {
            target: Feature(
                Field(target, pa.list_(pa.float64())),
                summary.folded(
                    target,
                    aggregates.totals_by_fold,
                    (x, fold, folds),
                    aggregates.totals_by_place,
                    2 * folds,
                    width=16 * folds,
                ),
            )
            for target, x in values.items()
        }
        table, key = summary.stored(sums), as_one_key(keys).expr
        is_train, position = context.role == "train", position_in(table, key)
        time = context.column(self.time) if self.time else None
        earlier = (
            in_time_order(context, keys, time_values(time, self.checks).expr, f"{name} earlier", False)
            if time
            else None
        )
        results = []
        for target, x in values.items():
            prior, own = priors[target], fold if is_train and folds > 1 else None
            if waiting := pending([table, prior], [key, *filter(None, [own, earlier if is_train else None])]):
                mean: Expr = waiting
            elif is_train and earlier:
                mean = self._from_earlier(earlier, target, x, prior)
            else:
                mean = Probe(position, table, (target,), aggregates.smoothed_mean, (own, folds, prior, self.p_smooth))
            results.append(
                Feature(Field(f"TE_{name}_{target}", dtypes.from_name(self.out_dtype), False, (Tag.CONTINUOUS,)), mean)
            )
        return results

    def _from_earlier(self, grouping: Grouping, target: str, x: Expr, prior: Any) -> Expr:
        span = (x, grouping.order[0], windows.Span())
        total = Across(grouping, f"sum of {target}", windows.total, (*span, ""))
        count = Across(grouping, f"count of {target}", windows.count, span)
        return call("where", count >= 1, (total + self.p_smooth * prior) / (count + self.p_smooth), prior)


class CountEncode(Op):
    """For each column or group, how often its key came in the fit, as the int64 column `CE_<keys>`.

    It emits only those. An unseen key gets 0, and a missing one the count of missing keys. Lists are counted and
    encoded by element.
    """

    normalize: bool = parameter("Give the share of all keys instead, as float32.", False)
    name_sep: str = parameter("Joins a group's column names.", "_")

    example = Example("", {"k": ["a", "b", "a", None]}, {"CE_k": [2, 1, 2, 1]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        return [[self._encoded(group, context)] for group in groups]

    def _encoded(self, group: Group, context: Context) -> Feature:
        name = self.name_sep.join(field.name for field, _ in group)
        field, key = exact(group[0]) if len(group) == 1 else as_one_key(key_columns(group))
        fit = context.learn(name, Counts(field.require_computable().element, 0, 0, None), [Feature(field, key)])
        dtype = dtypes.with_element(field.type, pa.float32() if self.normalize else pa.int64())
        output = measure_field(field.untagged(Tag.TARGET), f"CE_{name}", dtype, False)
        if isinstance(fit, Unfitted):
            return Feature(output, fit.of(key))
        positions = Value(field.type, Lookup(key, fit, unknown=-1, missing=-2))

        def counts(at: Value) -> Value:
            found = Coalesce(fetched(fit, at.expr, "count"), 0)
            return Value(
                pa.int64(),
                found + call("equal", at.expr, -2).cast("int64") * fit.missing_count if fit.missing_count else found,
            )

        x = by_element(positions, counts).expr
        return Feature(output, x / max(fit.counted, 1) if self.normalize else x)
