"""The kinds of op. An op's fields are its parameters: they drive validation, the JSON Schema and the reference."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, dataclass_transform

import pydantic
from pydantic import BaseModel, ConfigDict

from etlcli.errors import EtlError, suggestion
from etlcli.expr.nodes import Expr, Grouping, Picked, Rows, Take, Unfitted
from etlcli.expr.values import Checks, Value
from etlcli.fields import Field
from etlcli.stats.base import Fit, Statistic
from etlcli.validation import explained

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass

    from etlcli.ops.chain import Node, Selection
else:
    ModelMetaclass = type(BaseModel)

Role = Literal["train", "eval", "serve"]


class Feature(NamedTuple):
    """A column and how to compute it. A float32 field may be computed as float64; only the output narrows it."""

    field: Field
    expr: Expr

    @property
    def value(self) -> Value:
        return Value(self.field.type, self.expr)


Group = list[Feature]
"""Columns that the workflow nested in one list. Any other column is a group of one."""


class SideTable(NamedTuple):
    name: str
    rows: Rows
    columns: Mapping[str, Feature]

    def column(self, name: str) -> Feature:
        if name not in self.columns:
            raise EtlError(f'finds no column "{name}" in the table "{self.name}"; {suggestion(name, self.columns)}')
        return self.columns[name]


class Context(Protocol):
    """What an op may ask of the planner."""

    rows: Rows
    name: str
    """Of this use of the op, the same in every plan."""

    @property
    def subject(self) -> str:
        """Its place and kind, to put before an error."""

    @property
    def role(self) -> Role: ...

    @property
    def is_fit_input(self) -> bool:
        """Whether the rows are all those of the fit, and no others."""

    def column(self, name: str) -> Feature:
        """From the previous op's result, or else the nearest node before it that has the name in any letter case."""

    def table(self, name: str) -> SideTable: ...

    def position(self) -> Expr:
        """Each row's place in the input of the fit, or in this input if it was not part of that."""

    def learn[FitT: Fit](
        self,
        name: str,
        statistic: Statistic[FitT],
        inputs: Sequence[Feature],
        scope: Literal["op", "workflow", "table"] = "op",
    ) -> FitT | Unfitted:
        """The statistic of the inputs, or a stand-in until it has been learnt.

        In the scope `workflow`, all ops that give the name pool their inputs. In `table`, `--table` learns it anew.
        """

    def move_to(self, rows: Picked | Grouping) -> None:
        """The op's result, and all that follows, is of these rows."""

    def use_as_target(self, feature: Feature) -> None: ...

    def guard(self, check: Callable[[Sequence[Feature], Sequence[Expr]], None]) -> None:
        """Calls `check` with the workflow's outputs and targets, once they are known. It may raise EtlError."""


class Example(NamedTuple):
    """For the reference, and run as a test. Columns are given as lists."""

    settings: str
    given: Mapping[str, Sequence[Any]]
    gives: Mapping[str, Sequence[Any]]
    columns: str = ""  # the node's
    table: Mapping[str, Sequence[Any]] | None = None  # the side table `t`


def parameter(description: str, default: Any = ..., **options: Any) -> Any:
    return pydantic.Field(default, description=description, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(pydantic.Field,))
class _OpClass(ModelMetaclass):
    """For Python: settings may come by position, as in NVTabular, and the class stands for the op without any."""

    def __call__(cls, *values: Any, **settings: Any) -> Any:
        names = [name for name in cls.model_fields if name != "when"]  # type: ignore[attr-defined]
        if len(values) > len(names) or set(names[: len(values)]) & set(settings):
            raise EtlError(f"{cls.__name__} takes {', '.join(names) or 'no settings'}, each at most once")
        settings |= dict(zip(names, values, strict=False))
        settings = {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}
        try:
            return super().__call__(**settings)
        except pydantic.ValidationError as error:
            raise EtlError(explained(error, cls, settings, cls.__name__)[1]) from None  # type: ignore[arg-type]

    def __rrshift__(cls, columns: "Selection") -> "Node":
        return cls().__rrshift__(columns)


class Op(BaseModel, metaclass=_OpClass):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    when: list[Role] | None = pydantic.Field(
        default=None,
        kw_only=True,
        min_length=1,
        description="The roles of the rows that it applies to; all by default.",
    )

    example: ClassVar[Example | None] = None

    @abstractmethod
    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        """Raises EtlError, worded to follow the op's name, for columns that it cannot take."""

    @property
    def tells_train_from_eval(self) -> bool:
        return self.when is not None and ("train" in self.when) != ("eval" in self.when)

    @property
    def drops_rows(self) -> bool:
        return False

    @property
    def tables(self) -> list[str]:
        """The side tables that it names."""
        return []

    @property
    def checks(self) -> Checks:
        return Checks(type(self).__name__)

    def checks_of(self, field: Field) -> Checks:
        return Checks(f'{type(self).__name__} of "{field.name}"')

    def __rrshift__(self, columns: "Selection") -> "Node":
        from etlcli.ops.chain import as_node

        return as_node(columns) >> self


class ColumnOp(Op):
    """Rewrites each column from its own values."""

    @abstractmethod
    def output_field(self, field: Field) -> Field: ...

    @abstractmethod
    def expression(self, x: Expr, field: Field) -> Expr: ...

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        return each(groups, lambda field, x: Feature(self.output_field(field), self.expression(x, field)))


class FittedOp[FitT: Fit](Op):
    """Rewrites each column from its own values and a statistic of them."""

    @abstractmethod
    def output_field(self, field: Field) -> Field: ...

    @abstractmethod
    def statistic(self, field: Field) -> Statistic[FitT]: ...

    @abstractmethod
    def expression(self, x: Expr, field: Field, fit: FitT) -> Expr: ...

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        def rewritten(field: Field, x: Expr) -> Feature:
            output = self.output_field(field)
            fit = context.learn(field.name, self.statistic(field), [Feature(field, x)])
            try:
                return Feature(output, fit.of(x) if isinstance(fit, Unfitted) else self.expression(x, field, fit))
            except EtlError as error:
                raise EtlError(f'of "{field.name}" {error}') from None

        return each(groups, rewritten)


def each(groups: list[Group], rewrite: Callable[[Field, Expr], Feature]) -> list[Group]:
    return [[rewrite(*feature) for feature in group] for group in groups]


def features_in(groups: list[Group]) -> list[Feature]:
    """Each column once, though it may be in several groups."""
    return list({feature.field.name: feature for group in groups for feature in group}.values())


def picked(groups: list[Group], context: Context, rows: Picked) -> list[Group]:
    """Moves on to those rows."""
    context.move_to(rows)
    return each(groups, lambda field, x: Feature(field, Take(x, rows)))


def pending(fits: Sequence[object], needs: Sequence[Expr]) -> Unfitted | None:
    """If any of the statistics is yet to be learnt: a stand-in for a result of them and of `needs`."""
    waiting = [fit for fit in fits if isinstance(fit, Unfitted)]
    return waiting[0].of(*waiting[1:], *needs) if waiting else None
